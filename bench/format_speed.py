"""Times one Qwen3 model in each weight format, with random weights, and prints a table.

A container that a config can describe is seeded by `tine bench`. GGUF, and GPTQ with act-order,
are written as files, one at a time.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from programs import BUILD, run_json
from qwen3_tensors import Config, matrices, norms
from safetensors.numpy import save_file

Maker = Callable[[Config, Path], list[object]]
RANDOM = np.random.default_rng(0)

# Where a block of each type has its float16 scales.
SCALE_PLACES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}


def random_blocks(kind: str, rows: int, columns: int) -> np.ndarray:
    numbers, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    pool = RANDOM.integers(256, size=(4099, size), dtype=np.uint8)
    for place in SCALE_PLACES[kind]:
        pool[:, place : place + 2] = np.array([1e-4], np.float16).view(np.uint8)
    return np.resize(pool, (rows, columns // numbers * size))


def is_finer(layer: int, layers: int) -> bool:
    """The layers whose values and down products Q4_K_M keeps in Q6_K."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def write_gguf(kind: str, config: Config, folder: Path) -> list[object]:
    path, layers = folder / "model.gguf", config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    def add(name: str, rows: int, columns: int, finer: bool) -> None:
        own = kind if kind != "Q4_K_M" else "Q6_K" if finer else "Q4_K"
        blocks = random_blocks(own, rows, columns)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[own])

    add("token_embd", config["vocab_size"], config["hidden_size"], True)
    for layer, _, name, rows, columns in matrices(config):
        finer = name in ("attn_v", "ffn_down") and is_finer(layer, layers)
        add(f"blk.{layer}.{name}", rows, columns, finer)
    for _, name, width in norms(config):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return [path]


def write_config(scheme: Config | None, config: Config, folder: Path) -> list[object]:
    key = "quantization_config" if scheme and "quant_method" in scheme else "quantization"
    (folder / "config.json").write_text(json.dumps(config | ({key: scheme} if scheme else {})))
    return [folder]


def write_act_order(config: Config, folder: Path) -> list[object]:
    """Products that share an input share its order, as GPTQ leaves them."""
    pool = RANDOM.integers(-(2**31), 2**31, size=1 << 20, dtype=np.int32)
    table = (RANDOM.standard_normal(1 << 20) / 32).astype(np.float16)
    tensors: dict[str, np.ndarray] = {
        f"{name}.weight": np.ones(width, np.float16) for name, _, width in norms(config)
    }
    tensors["model.embed_tokens.weight"] = np.resize(
        table, (config["vocab_size"], config["hidden_size"])
    )
    for layer, name, _, rows, columns in matrices(config):
        groups = np.random.default_rng(columns).permutation(columns) // 128
        module = f"model.layers.{layer}.{name}"
        tensors[f"{module}.qweight"] = np.resize(pool, (columns // 8, rows))
        tensors[f"{module}.qzeros"] = np.full((columns // 128, rows // 8), 0x77777777, np.int32)
        tensors[f"{module}.scales"] = np.full((columns // 128, rows), 0.003, np.float16)
        tensors[f"{module}.g_idx"] = groups.astype(np.int32)
    save_file(tensors, folder / "model.safetensors")
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
    return write_config(scheme, config, folder)


def quantise(kind: str, config: Config, folder: Path) -> list[object]:
    return [*write_config(None, config, folder), "--quantize", kind]


def bitsandbytes(kind: str) -> Config:
    return {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}


SCHEMES: dict[str, Config | None] = {
    "bf16": None,
    **{f"MLX {bits}-bit": {"bits": bits, "group_size": 64} for bits in (2, 3, 4, 5, 6, 8)},
    "MLX MXFP4": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    "MLX MXFP8": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
    "GPTQ 4-bit": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "GPTQ 8-bit": {"quant_method": "gptq", "bits": 8, "group_size": 128},
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "NF4": bitsandbytes("nf4"),
    "FP4": bitsandbytes("fp4"),
}

MAKERS: dict[str, Maker] = {
    **{name: partial(write_config, scheme) for name, scheme in SCHEMES.items()},
    "GPTQ act-order": write_act_order,
    **{kind: partial(quantise, kind) for kind in ("int8", "int4")},
    **{kind: partial(write_gguf, kind) for kind in [*SCALE_PLACES, "Q4_K_M"]},
}


def measure(name: str, config: Config, tine: Path, options: list[str]) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        model = MAKERS[name](config, Path(folder))
        found: Config = run_json(tine, "bench", *model, "--json", *options)
    return found


def print_row(name: str, runs: list[Config]) -> None:
    size, prefill, decode, share = (
        statistics.median(run[key] for run in runs)
        for key in ("weight_bytes", "prefill_tok_s", "decode_tok_s", "decode_share")
    )
    print(
        f"| {name} | {size / 1e6:,.0f} | {prefill:,.0f} | {decode:.0f} | {share:.0%} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to tine bench.")
    parser.add_argument("config", type=Path, help="of a Qwen3 model with tied embeddings")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--formats", nargs="+", choices=MAKERS, default=list(MAKERS))
    parser.add_argument("--rounds", type=int, default=1, help="the formats take turns")
    options, others = parser.parse_known_args()
    config = json.loads(options.config.read_text())
    print("| format | weights, MB | prefill | decode | of its limit |")
    print("|---|---:|---:|---:|---:|")
    runs: dict[str, list[Config]] = {name: [] for name in options.formats}
    for _ in range(options.rounds):
        for name, own in runs.items():
            own.append(measure(name, config, options.tine, others))
            if len(own) == options.rounds:
                print_row(name, own)


if __name__ == "__main__":
    main()
