"""Each family through llama.cpp's converter and quantiser, against transformers on the weights that
the gguf package decodes.

Nothing here knows how the converter moves numbers about. Each number of a matrix has its own place
in its low bits, so the float32 GGUF file itself says where each decoded number belongs.
"""

import json
import shutil

import gguf
import numpy as np
import pytest
from support import families, llama_cpp
from support.checkpoints import SMALL, edit_json, edit_tensors, make_checkpoint
from support.families import FULL, LINEAR, SLIDING, is_routed
from support.logits import DEVICES, Reference, mixed_script, random_tokens, targets_of

pytestmark = [llama_cpp.needs_source, pytest.mark.slow]

PLACES = (1 << 22) - 1
# K-quants need multiples of 256; the quantiser gives the narrower matrices other types.
WIDE = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 64}
WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
DENSE = SMALL | WIDE | {"rope_theta": 500.0}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA = {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"linear_conv_kernel_dim": 4, "layer_types": [LINEAR, FULL], "mtp_num_hidden_layers": 1}
DELTA |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA = WIDE | {"query_pre_attn_scalar": 64}
GEMMA4 = WIDE | {
    "global_head_dim": 128,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "beta_fast": 4.0, **ORIGINAL}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 24, "long_factor": list(range(1, 25))}

# name: (config.json, the quantiser's preset)
CASES = {
    "llama": (
        DENSE
        | {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
        | {"rope_scaling": LLAMA3 | ORIGINAL},
        "Q4_K_M",
    ),
    "mixtral": (families.MIXTRAL | DENSE | {"num_experts_per_tok": 2}, "Q3_K_M"),
    "qwen2": (DENSE | {"model_type": "qwen2", "rope_scaling": YARN}, "Q4_1"),
    "qwen3": (DENSE | {"model_type": "qwen3", "tie_word_embeddings": True}, "Q2_K"),
    "qwen3_moe": (families.QWEN3_MOE | DENSE | EXPERTS, "IQ4_XS"),
    "qwen3_next": (families.QWEN3_NEXT | WIDE | DELTA | SHARED, "Q5_K_M"),
    "qwen3_5": (families.QWEN3_5 | WIDE | DELTA, "Q4_0"),
    "qwen3_5_moe": (families.QWEN3_5_MOE | WIDE | DELTA | SHARED, "Q4_K_M"),
    "gemma2": (families.GEMMA2 | GEMMA, "Q5_0"),
    "gemma3": (
        families.GEMMA3 | GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6},
        "IQ4_NL",
    ),
    "gemma4-routed": (
        families.GEMMA4_ROUTED
        | GEMMA4
        | {"layer_types": [SLIDING, FULL], "moe_intermediate_size": 64, "num_kv_shared_layers": 0},
        "Q6_K",
    ),
    "gemma4-sharing": (
        families.GEMMA4_SHARING
        | GEMMA4
        | {"num_hidden_layers": 5, "hidden_size_per_layer_input": 32}
        | {"num_global_key_value_heads": None, "vocab_size_per_layer_input": 331},
        "Q8_0",
    ),
    "gpt_oss": (
        families.GPT_OSS
        | DENSE
        | {"num_experts_per_tok": 3, "rope_scaling": YARN | {"truncate": False}},
        "MXFP4_MOE",
    ),
    "phi3": (
        DENSE
        | {"model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 20}
        | {"rope_scaling": LONGROPE, **ORIGINAL},
        "Q5_1",
    ),
    "gpt2": (
        {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_layer": 1, "vocab_size": 331}
        | {"n_ctx": 128, "n_positions": 128, "layer_norm_epsilon": 1e-3},
        "Q4_K_M",
    ),
}
COUNTED_TOKENS = {"model": {"vocab": [0] * 331}, "added_tokens": []}  # by Gemma's converter
SCRIPT = mixed_script(random_tokens(330, 60, 1), random_tokens(330, 24, 2))


def is_matrix(name, tensor):
    return tensor.ndim > 1 and "conv1d" not in name and not name.endswith("bias")


def mark_places(tensors):
    count = 0
    for name, tensor in tensors.items():
        if is_matrix(name, tensor):
            bits = tensor.numpy().view(np.uint32).reshape(-1)
            bits[:] = bits & ~np.uint32(PLACES) | np.arange(count, count + len(bits))
            count += len(bits)
    assert count <= PLACES
    return tensors


def add_draft_head(tensors):
    """The converter makes one more layer of it."""
    norm = tensors["model.norm.weight"]
    return tensors | {
        f"mtp.{name}.weight": norm.clone() for name in ("norm", "layers.0.input_layernorm")
    }


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

    root = tmp_path_factory.mktemp("converted")
    for name, (config, _) in CASES.items():
        edit_tensors(make_checkpoint(root / name, config, "float32"), mark_places)
        if "mtp_num_hidden_layers" in config:
            edit_tensors(root / name, add_draft_head)
        edit_json(root / name / "config.json", architectures=[classes[config["model_type"]]])
        (root / name / "tokenizer.json").write_text(json.dumps(COUNTED_TOKENS))
    llama_cpp.convert([root / name for name in CASES])
    return root


def reference_for(path, folder, config):
    reference = Reference(folder, SCRIPT, is_routed(config))
    reference.folder = path
    return reference


@pytest.fixture(scope="module", params=CASES)
def quantised(request, converted):
    config, preset = CASES[request.param]
    folder = shutil.copytree(converted / request.param, converted / f"{request.param}-{preset}")
    path = folder / "quantised.gguf"
    llama_cpp.run("llama-quantize", folder / "f32.gguf", path, preset, 1)
    floats = {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder / "f32.gguf").tensors}
    decoded = np.full(PLACES + 1, np.nan, np.float32)
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            places = floats[tensor.name].view(np.uint32) & PLACES
            decoded[places] = gguf.dequantize(tensor.data, tensor.tensor_type)
    assert np.isfinite(decoded).sum() > 100_000

    def dequantise(tensors):
        for name, tensor in tensors.items():
            if is_matrix(name, tensor):
                numbers = tensor.numpy()
                found = decoded[numbers.view(np.uint32) & PLACES]
                np.copyto(numbers, found, where=~np.isnan(found))
        return tensors

    edit_tensors(folder, dequantise)
    return reference_for(path, folder, config)


@pytest.mark.parametrize("device", DEVICES)
def test_quantised(quantised, device):
    quantised.check(device, targets_of(device)[:1])


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "qwen3_next", "gemma4-routed", "gpt2"])
def test_floats_that_the_converter_moves(converted, name):
    reference_for(converted / name / "f32.gguf", converted / name, CASES[name][0]).check("ref")
