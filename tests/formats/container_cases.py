"""Small checkpoints in each container, each made once."""

import json
import re
import subprocess
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import containers, families
from support.checkpoints import SMALL, edit_tensors, make_checkpoint
from support.containers import LINEAR
from support.locations import BUILD
from support.logits import mixed_script, random_tokens

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
WIDE |= {"num_attention_heads": 4, "head_dim": 32, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
WIDE |= {"tie_word_embeddings": False}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 64}
ROUTED = EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": []}
HYBRID = {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
HYBRID |= {"linear_conv_kernel_dim": 4, "partial_rotary_factor": 0.25}
SHARED = {"shared_expert_intermediate_size": 64}
QWEN2 = {"model_type": "qwen2", **SMALL, **WIDE}
GEMMA4 = WIDE | EXPERTS | {"layer_types": [families.SLIDING, families.FULL], "global_head_dim": 64}
GEMMA4 |= {"num_kv_shared_layers": 0}
GPT2 = {"n_embd": 128, "n_head": 4, "n_layer": 2, "n_positions": 64, "n_ctx": 64}

MODELS = {
    "dense": QWEN2,
    "ragged": QWEN2 | {"intermediate_size": 160},  # its last groups and blocks are short
    "odd": QWEN2 | {"intermediate_size": 150, "hidden_size": 256},
    "tied": QWEN2 | {"tie_word_embeddings": True},
    "mixtral": families.MIXTRAL | WIDE | {"intermediate_size": 64, "num_experts_per_tok": 2},
    "routed": families.QWEN3_MOE | WIDE | ROUTED,
    "next": families.QWEN3_NEXT | WIDE | HYBRID | ROUTED | SHARED,
    "hybrid": families.QWEN3_5_MOE | WIDE | HYBRID | EXPERTS | SHARED,
    "gemma3": families.GEMMA3 | WIDE | {"tie_word_embeddings": True},
    "gemma4": families.GEMMA4_ROUTED | GEMMA4 | {"tie_word_embeddings": True},
    "gpt_oss": families.GPT_OSS | WIDE | families.MXFP4 | {"intermediate_size": 96},
    "gpt2": {"model_type": "gpt2", "vocab_size": 331, "layer_norm_epsilon": 1e-5, **GPT2},
}
MODELS["stacked"] = MODELS["routed"]
MODELS["wrapped"] = families.wrapped(MODELS["hybrid"]) | {"tie_word_embeddings": False}
MODELS["wrapped"]["vision_config"] = families.QWEN_TOWER | {"out_hidden_size": 128}


def by_input(module):
    """As in GPTQ, modules that read the same input have the same order."""
    return zlib.crc32(re.sub(r"\.([qkv]|gate|up)_proj", "", module).encode())


def by_module(module):
    return zlib.crc32(module.encode())


def by_layer(path, _):
    """Q and K are alike and V is not; gate and up differ, and so do the table and the head."""
    widths = {"v_proj": 6, "up_proj": 3, "embed_tokens": 8, "lm_head": 5}
    name = path.rpartition(".")[2]
    return {"bits": widths[name], "group_size": 32} if name in widths else name != "o_proj"


def unlike_experts(path, _):
    """The shared expert, its gate's row, the router and the down matrices each go their own way."""
    widths = {"expert_gate": 0, "shared": 8, "switch_mlp.gate": 4, "mlp.gate": 6, "down": 5}
    for word, bits in (widths | {"in_proj_a": 0}).items():
        if word in path:
            return bits > 0 and {"bits": bits, "group_size": 64}
    return True


def mixed_precision(module):
    return "FP8" if "attn" in module else "NVFP4"


def compressed(kind, bits, strategy, **more):
    numbers = "float" if re.match("float|..fp", kind) else "int"
    settings = {"kind": f"{kind}-quantized", "num_bits": bits, "type": numbers}
    return "compressed", settings | {"strategy": strategy} | more


def mlx(**options):
    return "mlx", options


def gptq(**options):
    return "gptq", options


MX = {"group_size": 32, "scale_dtype": "uint8", "zp_dtype": "uint8"}
NV = {"group_size": 16, "scale_dtype": "float8_e4m3fn", "zp_dtype": "float8_e4m3fn"}
ALL = {"chosen": re.compile(f"{LINEAR.pattern}|lm_head|embed_"), "targets": ("Linear", "Embedding")}
STACKS = re.compile(f"{LINEAR.pattern}|experts")
AFFINE = "uint4_g64_bf16_offset"
NVFP4 = "e2m1_g16_e4m3"

# The model, the writer with its options, and the formats that must result.
CASES = {
    "mlx-2": ("dense", mlx(bits=2, group=32), "uint2_g32_bf16_offset"),
    "mlx-3": ("dense", mlx(bits=3, group=128), "uint3_g128_bf16_offset"),
    "mlx-4-tied": ("tied", mlx(), AFFINE),
    "mlx-8": ("ragged", mlx(bits=8, group=64), "uint8_g64_bf16_offset"),
    "mlx-by-layer": (
        "dense",
        mlx(predicate=by_layer),
        " ".join([AFFINE, *(f"uint{bits}_g32_bf16_offset" for bits in (3, 5, 6, 8))]),
    ),
    "mlx-mxfp4": ("dense", mlx(mode="mxfp4"), "mxfp4"),
    "mlx-mxfp8": ("dense", mlx(mode="mxfp8"), "e4m3_g32_e8m0"),
    "mlx-nvfp4": ("routed", mlx(mode="nvfp4", global_scale=True), f"{NVFP4} uint8_g64_bf16_offset"),
    "mlx-mixtral": ("mixtral", mlx(), AFFINE),
    "mlx-next": ("next", mlx(), f"{AFFINE} uint8_g64_bf16_offset"),
    "mlx-unlike-experts": (
        "wrapped",
        mlx(predicate=unlike_experts),
        " ".join(f"uint{bits}_g64_bf16_offset" for bits in (4, 5, 6, 8)),
    ),
    "mlx-floats": ("wrapped", mlx(mode=None), ""),
    "mlx-gemma3": ("gemma3", mlx(), AFFINE),
    "mlx-gemma4": ("gemma4", mlx(), f"{AFFINE} uint8_g64_bf16_offset"),
    "mlx-gpt_oss": ("gpt_oss", mlx(), f"{AFFINE} mxfp4 uint8_g64_bf16_offset"),
    "mlx-gpt2": ("gpt2", mlx(), AFFINE),
    "awq": ("dense", ("awq", {}), "uint4_g128_f16_zero"),
    "awq-hybrid": ("hybrid", ("awq", {"group": 32}), "uint4_g32_f16_zero"),
    "gptq": ("ragged", gptq(), "uint4_g128_f16"),
    "gptq-2-v2": ("dense", gptq(bits=2, group=16, sym=False, version=2), "uint2_g16_f16_zero"),
    "gptq-2-v1": ("dense", gptq(bits=2, group=16, sym=False), "uint2_g16_f16_zero"),
    "gptq-8-rows": ("ragged", gptq(bits=8, group=-1, sym=False), "uint8_g128_f16_zero"),
    "gptq-8-ordered": ("dense", gptq(bits=8, group=256, order=by_input), "uint8_g128_f16"),
    "gptq-orders": ("ragged", gptq(group=64, sym=False, order=by_module), "uint4_g64_f16_zero"),
    "gptq-routed": (
        "routed",
        gptq(
            group=32,
            order=by_input,
            version=2,
            dynamic={r"+:.*layers\.1\..*(v|down)_": {"bits": 8}},
        ),
        "uint4_g32_f16 uint8_g32_f16",
    ),
    "fp8": ("dense", ("fp8", {"block": (64, 128)}), "e4m3_g128_f32"),
    "fp8-tensor": ("ragged", ("fp8", {"block": None}), "e4m3_g128_f32"),
    "fp8-powers": ("dense", ("fp8", {"block": (32, 32), "scale_fmt": "ue8m0"}), "e4m3_g32_e8m0"),
    "fp8-stacked": ("stacked", ("fp8", {"block": (64, 32), "chosen": STACKS}), "e4m3_g32_f32"),
    "modelopt": ("hybrid", ("modelopt", {"algorithm": mixed_precision}), f"{NVFP4} e4m3_g128_f32"),
    "modelopt-side-file": (
        "ragged",
        ("modelopt", {"algorithm": mixed_precision, "side_file": True}),
        f"{NVFP4} e4m3_g128_f32",
    ),
    "ct-int4": ("dense", compressed("pack", 4, "group", group_size=128, **ALL), "uint4_g128_bf16"),
    "ct-int4-zeros": (
        "routed",
        compressed("pack", 4, "group", group_size=32, symmetric=False),
        "uint4_g32_bf16_zero",
    ),
    "ct-int3-zeros": (
        "ragged",
        compressed("pack", 3, "channel", symmetric=False, **ALL),
        "uint3_g128_bf16_zero",
    ),
    "ct-int4-tensor": (
        "dense",
        compressed("pack", 4, "tensor", symmetric=False),
        "uint4_g128_bf16_zero",
    ),
    "ct-int8-packed": ("ragged", compressed("pack", 8, "channel"), "uint8_g128_bf16"),
    "ct-int8": ("dense", compressed("int", 8, "channel", symmetric=False), "uint8_g128_bf16_zero"),
    "ct-fp8-tensor": ("dense", compressed("float", 8, "tensor"), "e4m3_g128_bf16"),
    "ct-fp8-channel": ("ragged", compressed("float", 8, "channel"), "e4m3_g128_bf16"),
    "ct-fp8-block": (
        "ragged",
        compressed("float", 8, "block", block_structure=[128, 128]),
        "e4m3_g128_bf16",
    ),
    "ct-nvfp4": ("dense", compressed("nvfp4-pack", 4, "tensor_group", **NV), NVFP4),
    "ct-mxfp4": ("dense", compressed("mxfp4-pack", 4, "group", **MX), "mxfp4"),
    "ct-mxfp8": ("dense", compressed("mxfp8", 8, "group", **MX), "e4m3_g32_e8m0"),
    "bnb-nf4-nested": ("dense", ("bitsandbytes", {"kind": "nf4", "nested": True}), "nf4_g64_f32"),
    "bnb-fp4": (
        "ragged",
        ("bitsandbytes", {"kind": "fp4", "nested": False}),
        "fp4_g32_f32 fp4_g64_f32",
    ),
}
LIBRARIES = {"mlx": "mlx_lm", "compressed": "compressed_tensors", "bitsandbytes": "bitsandbytes"}


@dataclass
class Made:
    folder: Path
    decoded: dict
    routed: bool


def coarse_norms(tensors):
    """MLX adds 1 to some norms in bfloat16, which these survive."""
    return {
        name: (tensor.clamp(-0.9, 1.9) * 32).round() / 32 if "norm" in name else tensor
        for name, tensor in tensors.items()
    }


class Shelf:
    def __init__(self, folder):
        self.folder = folder
        self.made = {}

    def floats(self, model):
        folder = self.folder / "floats" / model
        if not folder.exists():
            make_checkpoint(folder, MODELS[model], stacked=model in ("stacked", "wrapped"))
            if model in ("next", "wrapped"):
                edit_tensors(folder, coarse_norms)
            if model == "gpt2":  # as it is published
                edit_tensors(folder, lambda old: {n.partition(".")[2]: old[n] for n in old})
        return folder

    def __getitem__(self, name):
        if name not in self.made:
            model, (writer, options), _ = CASES[name]
            pytest.importorskip(LIBRARIES.get(writer, "torch"))
            write = getattr(containers, f"write_{writer}")
            decoded = write(self.floats(model), self.folder / name, **options)
            self.made[name] = Made(self.folder / name, decoded, families.is_routed(MODELS[model]))
        return self.made[name]


def needs_a_library(name):
    return CASES[name][1][0] in LIBRARIES


def cases(names):
    """The libraries take long to import, so the run under sanitizers goes without them."""
    return [pytest.param(name, marks=[pytest.mark.slow] * needs_a_library(name)) for name in names]


def short_script():
    return mixed_script(random_tokens(330, 30, 1), random_tokens(330, 16, 2))


def run_inspect(path, *options):
    command = [BUILD / "tine", "inspect", path, "--json", "--device", "ref", *options]
    return subprocess.run(command, capture_output=True, text=True)


def inspect(path, *options):
    done = run_inspect(path, *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(path, *options):
    done = run_inspect(path, *options)
    assert done.returncode == 1 and "Sanitizer" not in done.stderr, done.stderr
    return done.stderr
