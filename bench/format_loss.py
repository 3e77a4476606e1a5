"""Each format's bits per weight, and its KL divergence from the float model, on SmolLM2-135M.

usage: format_loss.py [NAME...]

Formats are written as in the tests, and decoded by Tine's dump_weights, so the build needs
-DTINE_TESTS=ON. transformers then runs those weights in float32. Prints a Markdown table.
"""

import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import containers  # noqa: E402
from support.locations import CHAT_MODEL, download  # noqa: E402

PASSAGES, LENGTH = 4, 256

Weights = dict[str, containers.Decoded]
Maker = Callable[[Path], Weights]


def at_load(quantize: int) -> Maker:
    return partial(containers.tine_weights, quantize=quantize)


def stored(writer: Callable[..., object], **options: object) -> Maker:
    def make(source: Path) -> Weights:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
            writer(source, Path(scratch), **options)
            weights: Weights = containers.tine_weights(Path(scratch))
            return weights

    return make


def compressed(kind: str, bits: int, numbers: str, strategy: str, **more: object) -> Maker:
    settings = {"num_bits": bits, "type": numbers, "strategy": strategy, **more}
    return stored(containers.write_compressed, kind=f"{kind}-quantized", **settings)


def as_llama_cpp(kind: str) -> Maker:
    """llama.cpp keeps a tied head in Q6_K or, at a width such as this model's, in Q8_0."""

    def make(source: Path) -> Weights:
        import gguf

        weights = {}
        for name, tensor in containers.read(source)[1].items():
            if tensor.dim() == 2:
                own = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else kind]
                blocks = gguf.quantize(tensor.float().numpy(), own)
                weights[name] = containers.Decoded(kind, gguf.dequantize(blocks, own), blocks.size)
        return weights

    return make


FORMATS: dict[str, Maker] = {
    "`--quantize int8`": at_load(1),
    "`--quantize int4`": at_load(2),
    "Q8_0": as_llama_cpp("Q8_0"),
    "Q4_0": as_llama_cpp("Q4_0"),
    **{f"MLX {bits}-bit": stored(containers.write_mlx, bits=bits) for bits in (8, 6, 5, 4, 3, 2)},
    **{
        f"MLX {mode.upper()}": stored(containers.write_mlx, mode=mode)
        for mode in ("mxfp8", "mxfp4", "nvfp4")
    },
    "AWQ": stored(containers.write_awq, group=64),
    "GPTQ 8-bit": stored(containers.write_gptq, bits=8),
    "GPTQ 4-bit": stored(containers.write_gptq),
    "compressed-tensors INT8": compressed("int", 8, "int", "channel"),
    "compressed-tensors INT4": compressed("pack", 4, "int", "group", group_size=64),
    "FP8, by block": compressed("float", 8, "float", "block", block_structure=[128, 128]),
    "FP8, by channel": compressed("float", 8, "float", "channel"),
    "ModelOpt FP8": stored(containers.write_modelopt, algorithm=lambda _: "FP8"),
    "ModelOpt NVFP4": stored(containers.write_modelopt, algorithm=lambda _: "NVFP4"),
    "bitsandbytes NF4": stored(containers.write_bitsandbytes, kind="nf4", nested=True),
    "bitsandbytes FP4": stored(containers.write_bitsandbytes, kind="fp4", nested=True),
}


def passages(folder: Path) -> torch.Tensor:
    """The starts of the longest topics in the manual that comes with Python."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = sorted(topics.values(), key=len)[-PASSAGES:]
    return torch.tensor([tokenizer(text[:4000])["input_ids"][:LENGTH] for text in texts])


def log_probabilities(model: Any, tokens: torch.Tensor) -> list[torch.Tensor]:
    return [model(row[None]).logits[0].log_softmax(-1) for row in tokens]


def main() -> None:
    folder = download(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_(False)
    floats = containers.read(folder)[1]
    tokens = passages(folder)
    expected = log_probabilities(model, tokens)
    print("| format | bits in the layers | bits in the embedding | KL |\n|---|---:|---:|---:|")
    for name in sys.argv[1:] or FORMATS:
        weights = FORMATS[name](folder)
        for key, parameter in model.named_parameters():
            numbers = torch.from_numpy(weights[key].numbers) if key in weights else floats[key]
            parameter.copy_(numbers.view_as(parameter))
        pairs = zip(expected, log_probabilities(model, tokens), strict=True)
        loss = sum((p.exp() * (p - q)).sum().item() for p, q in pairs) / tokens.numel()
        table = weights.pop("model.embed_tokens.weight", None)
        table_bits = 8 * table.size / table.numbers.size if table else 16
        count = sum(weight.numbers.size for weight in weights.values())
        bits = 8 * sum(weight.size for weight in weights.values()) / count
        print(f"| {name} | {bits:.2f} | {table_bits:.2f} | {loss:#.3g} |", flush=True)


if __name__ == "__main__":
    main()
