"""Checkpoints made by transformers, with every parameter random."""

import json
import math

DEQUANTISED = "dequantised"  # a folder inside a quantised checkpoint, with the oracle's copy
NORMS_THAT_ADD_ONE = ("Gemma2", "Gemma3", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe")

SMALL = {
    "vocab_size": 331,
    "hidden_size": 84,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def torch_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def random_values(noise, name, owner):
    """Shapes unit noise into values under which the tensor has a marked effect."""
    kind = type(owner).__name__
    if name.endswith("bias") or kind.removesuffix("RMSNorm") in NORMS_THAT_ADD_ONE:
        return 0.3 * noise
    if name.endswith("A_log"):  # some heads forget within a token, and some hardly do
        return 2 * noise - 2
    if name.endswith("conv1d.weight"):
        # Large taps leave queries and keys mostly positive. Where their product is near zero, the
        # norm after it magnifies any rounding, and two runs' errors there differ by chance alone.
        return 2 * noise
    if name.endswith("sinks"):
        return 2 + noise
    if noise.dim() == 1:
        scale = len(noise) ** 0.5 if name.endswith("router.scale") else 1
        # Gemma 4 leaves the scaling of attention's scores to this norm.
        scale = len(noise) ** -0.5 if kind == "Gemma4RMSNorm" and "k_norm" in name else scale
        return scale * (1 + 0.3 * noise)
    if kind == "GptOssExperts":  # gates and ups large enough to be clamped
        return noise * (5 if name.endswith("gate_up_proj") else 0.1) / noise.shape[1] ** 0.5
    stored_transposed = ".c_" in name
    return noise / noise.shape[0 if stored_transposed else -1] ** 0.5


def randomise(model, seed, device="cpu"):
    """Default initialisation leaves norms at one and biases at zero, which hides faults."""
    import torch

    generator = torch.Generator(device).manual_seed(seed)
    buffers = [item for item in model.named_buffers() if item[0].endswith("layer_scalar")]
    for name, tensor in [*model.named_parameters(), *buffers]:
        noise = torch.randn(tensor.shape, generator=generator, device=device)
        tensor.data = random_values(noise, name, model.get_submodule(name.rpartition(".")[0]))


def pack_experts(model, seed):
    """Gives the model's tensors with random MXFP4 experts of the same spread, and leaves it with
    what transformers decodes from those."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator(model.device).manual_seed(seed)
    drawn = {"generator": generator, "dtype": torch.uint8, "device": model.device}
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = tensors.pop(name)
        experts, columns, rows = weight.shape
        scale = 127 + round(math.log2(weight[0].float().std().item() / 3))
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), **drawn)
        scales = torch.randint(scale - 2, scale + 2, blocks.shape[:-1], **drawn)
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return tensors


def make_checkpoint(
    folder, config, dtype="bfloat16", shard_size="10GB", seed=0, stacked=False, device="cpu"
):
    """Saves a random model, with `config` as its config.json exactly as it is spelt. With
    `stacked`, tensors are named as transformers holds them, and not as it publishes them."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = {**config, "torch_dtype": dtype}
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    plain_folder = folder if plain == config else folder / DEQUANTISED
    plain_folder.mkdir(parents=True, exist_ok=True)
    (plain_folder / "config.json").write_text(json.dumps(plain))
    maker = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    with torch.device("meta"):
        model = maker.from_config(AutoConfig.from_pretrained(plain_folder))
    model.to_empty(device=device).tie_weights()
    randomise(model, seed, device)
    model.to(getattr(torch, dtype))
    if plain != config:
        save_file(pack_experts(model, seed), folder / "model.safetensors")
    model.save_pretrained(plain_folder, max_shard_size=shard_size, save_original_format=not stacked)
    (plain_folder / "config.json").write_text(json.dumps(plain))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_tensors(folder, edit):
    """Replaces the tensors of a checkpoint in one file by what `edit` makes of them."""
    from safetensors.torch import load, save_file

    path = folder / "model.safetensors"
    save_file(edit(load(path.read_bytes())), path, metadata={"format": "pt"})


def edit_json(path, **changes):
    """Sets fields of a JSON file; `...` removes one."""
    merged = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))
