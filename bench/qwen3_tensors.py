"""The names and shapes of a Qwen3 checkpoint's tensors, for benchmarks that write one."""

from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]


def matrices(config: Config) -> Iterator[tuple[int, str, str, int, int]]:
    """Each one's layer, its names in transformers and in GGUF, its rows and its columns."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    for layer in range(config["num_hidden_layers"]):
        yield layer, "self_attn.q_proj", "attn_q", queries, hidden
        yield layer, "self_attn.k_proj", "attn_k", keys, hidden
        yield layer, "self_attn.v_proj", "attn_v", keys, hidden
        yield layer, "self_attn.o_proj", "attn_output", hidden, queries
        yield layer, "mlp.gate_proj", "ffn_gate", inner, hidden
        yield layer, "mlp.up_proj", "ffn_up", inner, hidden
        yield layer, "mlp.down_proj", "ffn_down", hidden, inner


def norms(config: Config) -> Iterator[tuple[str, str, int]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    yield "model.norm", "output_norm", hidden
    for layer in range(config["num_hidden_layers"]):
        own, theirs = f"model.layers.{layer}", f"blk.{layer}"
        yield f"{own}.input_layernorm", f"{theirs}.attn_norm", hidden
        yield f"{own}.post_attention_layernorm", f"{theirs}.ffn_norm", hidden
        yield f"{own}.self_attn.q_norm", f"{theirs}.attn_q_norm", head
        yield f"{own}.self_attn.k_norm", f"{theirs}.attn_k_norm", head
