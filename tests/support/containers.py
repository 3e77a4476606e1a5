"""Writes a float checkpoint again in each quantised container, with that container's own library
where there is a light one. Each writer gives the weights as the library decodes them, by the names
that transformers has, and leaves a float32 checkpoint of those for the oracle."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from support.checkpoints import DEQUANTISED, torch_device
from support.families import FOUR_BITS
from support.locations import BUILD

LINEAR = re.compile(r"layers\.\d+\.(?!router).*(_proj(_qkvz?|_z)?|\.w[123])\.weight")


@dataclass
class Decoded:
    format: str
    numbers: np.ndarray
    size: int


def tine_weights(folder, quantize=0):
    """What Tine makes of each tensor that it holds quantised."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "weights")
        command = [BUILD / "dump_weights", folder, output, str(quantize)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        numbers = np.fromfile(output, np.float32)
    weights = {}
    for name, kind, count, size in map(str.split, done.stdout.splitlines()):
        weights[name] = Decoded(kind, numbers[: int(count)], int(size))
        numbers = numbers[int(count) :]
    return weights


def read(folder):
    from safetensors.torch import load_file

    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def write(folder, config, tensors):
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def rewrite(source, target, scheme, pack, chosen=LINEAR):
    """`pack` takes a module's name and weight, and gives its tensors and the decoded weight."""
    config, floats = read(source)
    stored, decoded = dict(floats), {}
    for name in filter(chosen.search, floats):
        module = name.removesuffix(".weight")
        tensors, decoded[name] = pack(module, stored.pop(name))
        stored |= {module + ending: tensor for ending, tensor in tensors.items()}
    write(target, config | {"quantization_config": scheme}, stored)
    write(target / DEQUANTISED, config, floats | decoded)
    return decoded


def write_mlx(source, target, bits=None, group=None, mode="affine", predicate=None, **options):
    """As mlx_lm.convert does. Its weights are by its own names."""
    import mlx.core as mx
    import torch
    from mlx_lm import utils

    def floats(array):
        return np.array(array.astype(mx.float32))

    model, config = utils.load_model(source)
    before = {path: layer.weight for path, layer in model.named_modules() if "weight" in layer}
    if mode:
        model, config = utils.quantize_model(
            model, config, group, bits, mode=mode, quant_predicate=predicate, **options
        )
    utils.save_model(target, model)
    utils.save_config(config, target / "config.json")

    # MLX stacks, splits and renames tensors, so each row is recognised by what it holds.
    decoded, rows = {}, {}
    for path, layer in model.named_modules():
        if "scales" in layer:
            weight = floats(dequantise_mlx(layer))
            decoded[f"{path}.weight"] = torch.from_numpy(weight)
            width = weight.shape[-1]
            if before[path].shape == weight.shape:
                keys = (hash(row.tobytes()) for row in floats(before[path]).reshape(-1, width))
                rows |= zip(keys, weight.reshape(-1, width), strict=True)
    plain, tensors = read(source / DEQUANTISED if (source / DEQUANTISED).is_dir() else source)
    for name, tensor in tensors.items():
        transposed = ".c_" in name and tensor.dim() == 2
        matrix = (tensor.T if transposed else tensor).float().contiguous()
        for row in matrix.view(-1, matrix.shape[-1]).numpy():
            row[:] = rows.get(hash(row.tobytes()), row)
        tensors[name] = matrix.T if transposed else matrix
    write(target / DEQUANTISED, plain, tensors)
    return decoded


def dequantise_mlx(layer):
    import mlx.core as mx

    settings = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
    if layer.mode == "affine":
        factors = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
        return mx.dequantize(layer.weight, *factors, **settings)
    settings["dtype"] = mx.float32
    if "global_scale" not in layer:
        return mx.dequantize(layer.weight, layer.scales, **settings)
    experts = zip(layer.weight, layer.scales, layer.global_scale, strict=True)
    return mx.stack(
        [mx.dequantize(*own, global_scale=outer, **settings) for *own, outer in experts]
    )


def write_four_bits(source, target):
    """MLX's usual container, embeddings included, without MLX and fast enough for real widths."""
    import torch

    scheme = FOUR_BITS["quantization_config"]

    def pack(_, weight):
        groups = weight.to(torch_device()).unflatten(1, (-1, scheme["group_size"]))
        biases = groups.amin(2, keepdim=True)
        scales = (groups.amax(2, keepdim=True) - biases) / 15
        codes = ((groups.float() - biases) / scales).round().clamp(0, 15)
        pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).flatten(1).byte().cpu()
        factors = {".scales": scales[..., 0].cpu(), ".biases": biases[..., 0].cpu()}
        decoded = (codes * scales + biases).flatten(1).cpu()
        return {".weight": pairs.view(torch.uint32)} | factors, decoded

    return rewrite(source, target, scheme, pack, re.compile(r"(_proj|embed_tokens|head)\.weight"))


def round_groups(weight, groups, bits, symmetric):
    """Codes, zero points and float16 scales, for columns in the given groups."""
    import torch

    top = 2**bits - 1
    parts = [weight[:, groups == group].float() for group in range(groups.max() + 1)]
    low = torch.stack([part.amin(1).clamp(max=0) for part in parts], 1)
    high = torch.stack([part.amax(1).clamp(min=0) for part in parts], 1)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = (weight.float() / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes.long(), zeros.long(), scales, (codes - zeros[:, groups]) * scales[:, groups]


def words_of(codes, bits, order=None):
    """Packs each row's codes into int32 words, the lowest bits first."""
    import torch

    codes = codes.reshape(len(codes), -1, 32 // bits)
    return ((codes[..., order] if order else codes) << torch.arange(0, 32, bits)).sum(-1).int()


def write_gptq(source, target, bits=4, group=128, sym=True, version=1, order=None, dynamic=None):
    """Rounds to nearest. `order` gives a seed for the shuffle of each module's columns."""
    import torch

    def pack(module, weight):
        own = next((s for key, s in (dynamic or {}).items() if re.match(key[2:], module)), {})
        width = own.get("bits", bits)
        columns = weight.shape[1]
        groups = torch.arange(columns) // (columns if group < 0 else own.get("group_size", group))
        if order:
            shuffle = torch.Generator().manual_seed(order(module))
            groups = groups[torch.randperm(columns, generator=shuffle)]
        codes, zeros, scales, decoded = round_groups(weight, groups, width, sym)
        return {
            ".qweight": words_of(codes, width).T,
            ".qzeros": words_of(zeros.T - int(version == 1), width),
            ".scales": scales.T,
            ".g_idx": groups.int(),
        }, decoded

    scheme = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    scheme |= {"desc_act": bool(order), "checkpoint_format": ["gptq", "gptq_v2"][version - 1]}
    return rewrite(source, target, scheme | {"dynamic": dynamic}, pack)


def write_awq(source, target, group=128):
    """Rounds to nearest."""
    import torch

    def pack(_, weight):
        groups = torch.arange(weight.shape[1]) // group
        codes, zeros, scales, decoded = round_groups(weight, groups, 4, symmetric=False)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        packed = {".qweight": words_of(codes.T, 4, order), ".qzeros": words_of(zeros.T, 4, order)}
        return packed | {".scales": scales.T}, decoded

    scheme = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return rewrite(source, target, scheme | {"zero_point": True}, pack)


def write_fp8(source, target, block=(128, 128), scale_fmt="float", chosen=LINEAR):
    import torch
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    owner = SimpleNamespace(quantization_config=config)

    def pack(module, weight):
        tensors = Fp8Quantize(owner)._quantize_one("" if weight.dim() == 3 else ".weight", weight)
        return tensors, Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)

    return rewrite(source, target, config.to_dict(), pack, chosen)


def write_modelopt(source, target, algorithm, side_file=False):
    """`algorithm` gives each module's."""
    import torch

    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])
    layers = {}

    def pack(module, weight):
        layers[module] = {"quant_algo": algorithm(module)}
        weight = weight.float()
        unused = {".input_scale": torch.tensor(0.5)}
        if algorithm(module) == "FP8":
            scale = weight.abs().max() / 448
            codes = (weight / scale).to(torch.float8_e4m3fn)
            return {".weight": codes, ".weight_scale": scale} | unused, codes.float() * scale
        groups = weight.unflatten(1, (-1, 16))
        outer = weight.abs().max() / (6 * 448)
        scales = (groups.abs().amax(2) / (6 * outer)).to(torch.float8_e4m3fn)
        steps = (scales.float() * outer)[..., None]
        codes = ((groups / steps)[..., None] - values).abs().argmin(-1)
        pairs = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).byte()
        tensors = {".weight": pairs, ".weight_scale": scales, ".weight_scale_2": outer}
        return tensors | unused, (values[codes] * steps).flatten(1)

    scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    decoded = rewrite(source, target, None if side_file else scheme, pack)
    if side_file:
        (target / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    return decoded


def compressed_factors(weight, arguments):
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rows, columns = arguments.block_structure or {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
    }.get(arguments.strategy, (1, arguments.group_size))
    padding = (0, -weight.shape[1] % columns, 0, -len(weight) % rows)
    blocks = torch.nn.functional.pad(weight, padding).unflatten(1, (-1, columns))
    blocks = blocks.unflatten(0, (-1, rows))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if arguments.strategy == "tensor":
        low, high = low[0], high[0]
    factors = {}
    if arguments.strategy == "tensor_group":
        factors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, arguments, *factors.values())
    return factors | {"weight_scale": scale, "weight_zero_point": zero}


def write_compressed(source, target, kind, chosen=LINEAR, targets=("Linear",), **arguments):
    """`kind` is the config's format."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, dequantize

    scheme = QuantizationScheme(targets=list(targets), weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(kind)

    def pack(_, weight):
        state = compressed_factors(weight, scheme.weights) | {"weight": weight}
        tensors = compressor.compress(state, scheme)
        scale = tensors["weight_scale"]
        if "weight_global_scale" in tensors:  # the compressor would decode it in bfloat16
            codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape).float()
            outer = tensors["weight_global_scale"]
            decoded = dequantize(codes, scale.float(), args=scheme.weights, global_scale=outer)
        else:
            exact = tensors | {"weight_scale": scale.float() if scale.itemsize > 1 else scale}
            decoded = compressor.decompress(exact, scheme)["weight"].float()
        return {f".{name}": tensor for name, tensor in tensors.items()}, decoded

    ignored = [] if chosen.search("lm_head.weight") else ["re:.*head$"]
    config = QuantizationConfig(config_groups={"all": scheme}, format=kind, ignore=ignored)
    return rewrite(source, target, config.model_dump(mode="json"), pack, chosen)


def write_bitsandbytes(source, target, kind, nested):
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from transformers import BitsAndBytesConfig

    def pack(_, weight):
        codes, state = quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
        tensors = {f".weight.{name}": part for name, part in state.as_dict(packed=True).items()}
        state.dtype = torch.float32
        return tensors | {".weight": codes}, dequantize_4bit(codes, state)

    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    with torch.compiler.set_stance("force_eager"):
        return rewrite(source, target, config.to_dict(), pack)
