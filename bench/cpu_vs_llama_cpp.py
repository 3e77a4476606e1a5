"""Tine's cpu back end beside llama.cpp, on a GGUF file or on random weights of a config's shapes.

The two take turns, so that both meet the same machine, and each ratio is the median of the rounds'.
llama.cpp runs with flash attention, and should be a native build. Its figures leave sampling out.
"""

import argparse
import hashlib
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from programs import BUILD, run_json

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
Speeds = dict[str, float]

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
TYPES = {
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "float16": gguf.GGMLQuantizationType.F16,
    "float32": gguf.GGMLQuantizationType.F32,
}
RANDOM_NUMBERS = 1_000_003  # a prime, so that rows differ though the numbers repeat


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def kv_heads(config: Config) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def layer_shapes(config: Config) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * head_size(config)
    keys = kv_heads(config) * head_size(config)
    projections = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    shapes: Shapes = {f"{name}.weight": (rows, width) for name, rows in projections.items()}
    shapes |= {
        "attn_norm.weight": (width,),
        "attn_output.weight": (width, queries),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }
    if config["model_type"] == "qwen2":
        shapes |= {f"{name}.bias": (rows,) for name, rows in projections.items()}
    if config["model_type"] == "qwen3":
        shapes |= {f"attn_{name}_norm.weight": (head_size(config),) for name in "qk"}
    return shapes


def tensor_shapes(config: Config) -> Shapes:
    table = (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"token_embd.weight": table, "output_norm.weight": (config["hidden_size"],)}
    if not config.get("tie_word_embeddings"):
        shapes["output.weight"] = table
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes(config).items()}
    return shapes


def write_gguf(path: Path, config: Config) -> None:
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]], use_temp_file=True)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(kv_heads(config))
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    kind = TYPES[config.get("dtype") or config.get("torch_dtype") or "float32"]
    numbers = np.random.default_rng(0).normal(0, 0.02, RANDOM_NUMBERS).astype(np.float32)
    stored = gguf.quantize(numbers, kind).view(np.uint8)
    for name, shape in tensor_shapes(config).items():
        if len(shape) == 1:
            writer.add_tensor(name, numbers[: shape[0]] + np.float32("norm" in name))
        else:
            row_bytes = shape[1] * len(stored) // RANDOM_NUMBERS
            writer.add_tensor(name, np.resize(stored, (shape[0], row_bytes)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_tine(options: argparse.Namespace) -> Speeds:
    names = ("threads", "prompt", "generate", "depth")
    settings = [part for name in names for part in (f"--{name}", getattr(options, name))]
    command = ("bench", options.model, "--device", "cpu", "--repeat", 1, "--json")
    result = run_json(options.tine, *command, *settings)
    return {phase: result[f"{phase}_tok_s"] for phase in ("prefill", "decode")}


def time_llama_cpp(options: argparse.Namespace, model: Path) -> Speeds:
    common = ("-m", model, "-t", options.threads, "-fa", "on", "-r", 1, "-o", "json")
    phases = {
        "prefill": ("-p", options.prompt, "-n", 0),
        "decode": ("-p", 0, "-n", options.generate, "-d", options.depth),
    }
    return {
        phase: run_json(options.llama_bench, *common, *phases[phase])[0]["avg_ts"]
        for phase in wanted_phases(options)
    }


def wanted_phases(options: argparse.Namespace) -> list[str]:
    lengths = {"prefill": options.prompt, "decode": options.generate}
    return [phase for phase, length in lengths.items() if length > 0]


def compare(options: argparse.Namespace, model: Path) -> None:
    rounds = [(time_tine(options), time_llama_cpp(options, model)) for _ in range(options.rounds)]
    print(f"{'tokens/s':<10}{'Tine':>10}{'llama.cpp':>12}{'ratio':>8}  each round's")
    for phase in wanted_phases(options):
        ours = statistics.median(tine[phase] for tine, _ in rounds)
        theirs = statistics.median(peer[phase] for _, peer in rounds)
        ratios = [tine[phase] / peer[phase] for tine, peer in rounds]
        each = " ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{phase:<10}{ours:>10.1f}{theirs:>12.1f}{statistics.median(ratios):>8.2f}  {each}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a .gguf file, or a model's config.json")
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--folder", type=Path, help="keep a config's GGUF here, for the next run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=512, help="0 skips prefill")
    parser.add_argument("--generate", type=int, default=64, help="0 skips decode")
    parser.add_argument("--depth", type=int, default=0, help="tokens cached before decode")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.model.suffix == ".gguf":
        compare(options, options.model)
        return
    text = options.model.read_bytes()
    config = json.loads(text)
    if config.get("model_type") not in ARCHITECTURES:
        sys.exit(f"{options.model}: model_type must be one of {', '.join(ARCHITECTURES)}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        model = folder / f"random-{hashlib.sha256(text).hexdigest()[:16]}.gguf"
        if not model.exists():
            partial = model.with_suffix(".partial")
            write_gguf(partial, config)
            partial.rename(model)
        compare(options, model)


if __name__ == "__main__":
    main()
