"""Times one step of a Qwen3 model in PyTorch, on random bfloat16 weights, and prints JSON.

It is as fast as plain PyTorch gets: projections are joined, the cache is static, a layer is
compiled on both sides of attention, and on a GPU the whole step is one CUDA graph. Attention is by
flash or by cuDNN, whichever makes the faster step.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Model:
    """Named as in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    tie_word_embeddings: bool


@dataclass(frozen=True)
class Step:
    """Each of `batch` sequences adds `rows` tokens, and then has `length`. Either one token is
    decoded, or a whole prompt is read."""

    batch: int
    rows: int
    length: int


class Layer(NamedTuple):
    attention_norm: Tensor
    query_key_value: Tensor
    query_norm: Tensor
    key_norm: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    keys: Tensor  # these two by sequence, head, position and channel
    values: Tensor


class Places(NamedTuple):
    positions: Tensor
    cosines: Tensor  # these two by row, 1 and pair
    sines: Tensor


def noise(*shape: int) -> Tensor:
    """Of a spread that keeps a product's result as large as its input."""
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=shape[-1] ** -0.5)


def ones(width: int) -> Tensor:
    return torch.ones(width, dtype=torch.bfloat16)


def random_layer(model: Model, step: Step) -> Layer:
    hidden, head = model.hidden_size, model.head_dim
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    return Layer(
        attention_norm=ones(hidden),
        query_key_value=noise((heads + 2 * kv_heads) * head, hidden),
        query_norm=ones(head),
        key_norm=ones(head),
        output=noise(hidden, heads * head),
        mlp_norm=ones(hidden),
        gate_up=noise(2 * model.intermediate_size, hidden),
        down=noise(hidden, model.intermediate_size),
        keys=noise(step.batch, kv_heads, step.length, head),
        values=noise(step.batch, kv_heads, step.length, head),
    )


def places_of(model: Model, step: Step) -> Places:
    positions = torch.arange(step.length - step.rows, step.length)
    frequencies = model.rope_theta ** -(torch.arange(0, model.head_dim, 2) / model.head_dim)
    angles = positions[:, None, None] * frequencies
    return Places(positions, angles.cos().bfloat16(), angles.sin().bfloat16())


def normed(rows: Tensor, weight: Tensor, model: Model) -> Tensor:
    return functional.rms_norm(rows, weight.shape, weight, model.rms_norm_eps)


def rotated(heads: Tensor, places: Places) -> Tensor:
    half = heads.shape[-1] // 2
    real, imaginary = heads[..., :half], heads[..., half:]
    turned = (
        real * places.cosines - imaginary * places.sines,
        real * places.sines + imaginary * places.cosines,
    )
    return torch.cat(turned, dim=-1)


def before_attention(stream: Tensor, layer: Layer, places: Places, model: Model) -> Tensor:
    """Writes the cache, and gives the queries. They are flat, since the compiler would leave any
    stride on an axis of length 1, and the attention libraries are particular."""
    joined = normed(stream, layer.attention_norm, model) @ layer.query_key_value.T
    counts = [model.num_attention_heads, model.num_key_value_heads, model.num_key_value_heads]
    queries, keys, values = joined.view(*stream.shape[:2], -1, model.head_dim).split(counts, dim=2)
    keys = rotated(normed(keys, layer.key_norm, model), places)
    layer.keys[:, :, places.positions] = keys.transpose(1, 2)
    layer.values[:, :, places.positions] = values.transpose(1, 2)
    return rotated(normed(queries, layer.query_norm, model), places).flatten()


def attend(queries: Tensor, layer: Layer, step: Step) -> Tensor:
    by_head = queries.view(step.batch, step.rows, -1, layer.keys.shape[-1]).transpose(1, 2)
    heads = functional.scaled_dot_product_attention(
        by_head, layer.keys, layer.values, is_causal=step.rows > 1, enable_gqa=True
    )
    return heads.transpose(1, 2).flatten().view(step.batch, step.rows, -1)


def after_attention(stream: Tensor, attended: Tensor, layer: Layer, model: Model) -> Tensor:
    stream = stream + attended @ layer.output.T
    gates, ups = (normed(stream, layer.mlp_norm, model) @ layer.gate_up.T).chunk(2, dim=-1)
    return stream + (functional.silu(gates) * ups) @ layer.down.T


# Attention is a library's kernel in any case. Left outside, it can change without a compilation.
COMPILED_BEFORE = torch.compile(before_attention, fullgraph=True, dynamic=False)
COMPILED_AFTER = torch.compile(after_attention, fullgraph=True, dynamic=False)


class Decoder:
    def __init__(self, model: Model, step: Step) -> None:
        self.model = model
        self.step = step
        self.places = places_of(model, step)
        self.tokens = torch.randint(model.vocab_size, (step.batch, step.rows))
        self.embeddings = noise(model.vocab_size, model.hidden_size)
        self.layers = [random_layer(model, step) for _ in range(model.num_hidden_layers)]
        self.norm = ones(model.hidden_size)
        self.head = self.embeddings if model.tie_word_embeddings else noise(*self.embeddings.shape)

    def logits(self) -> Tensor:
        stream = functional.embedding(self.tokens, self.embeddings)
        for layer in self.layers:
            queries = COMPILED_BEFORE(stream, layer, self.places, self.model)
            attended = attend(queries, layer, self.step)
            stream = COMPILED_AFTER(stream, attended, layer, self.model)
        return normed(stream[:, -1], self.norm, self.model) @ self.head.T

    def next_tokens(self) -> Tensor:
        return self.logits().argmax(dim=-1)


def stopwatch(decoder: Decoder) -> Callable[[], float]:
    """Gives a function that takes a step and returns its seconds."""

    def on_cpu() -> float:
        start = time.monotonic()
        decoder.next_tokens()
        return time.monotonic() - start

    if not decoder.tokens.is_cuda:
        return on_cpu
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoder.next_tokens()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def on_gpu() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return on_gpu


def usable_attention(model: Model, step: Step) -> list[str]:
    """Runs two layers with each kind, and so compiles all that the whole model needs."""
    decoder = Decoder(replace(model, num_hidden_layers=2, vocab_size=1), step)
    usable = []
    for name, backend in ATTENTION.items():
        try:
            with sdpa_kernel(backend):
                decoder.next_tokens().tolist()
            usable.append(name)
        except RuntimeError as failure:
            print(f"PyTorch with {name} attention: {str(failure)[:500]}", file=sys.stderr)
    return usable


def step_seconds(decoder: Decoder, attention: str, repeat: int) -> float:
    with sdpa_kernel(ATTENTION[attention]):
        for _ in range(WARM_UP_STEPS):
            decoder.next_tokens()
        timed_step = stopwatch(decoder)
        return statistics.median(timed_step() for _ in range(repeat))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompt", type=int, default=0, help="time this prefill, and not decode")
    parser.add_argument("--depth", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeat", type=int, default=15)
    parser.add_argument(
        "--pause", action="store_true", help="once compiled, print an empty line and wait for one"
    )
    options = parser.parse_args()
    config = json.loads(options.config.read_text())
    model = Model(**{name: config[name] for name in Model.__annotations__})
    step = Step(options.batch, options.prompt or 1, options.prompt or options.depth)
    torch.set_grad_enabled(False)
    torch.set_default_device(options.device)
    kinds = usable_attention(model, step)
    if not kinds:
        sys.exit("PyTorch cannot run this step")
    if options.pause:
        print(flush=True)
        input()
    decoder = Decoder(model, step)
    tokens = step.batch * step.rows
    rates = {kind: tokens / step_seconds(decoder, kind, options.repeat) for kind in kinds}
    print(json.dumps({"tok_s": max(rates.values()), "by_attention": rates}), flush=True)


if __name__ == "__main__":
    main()
