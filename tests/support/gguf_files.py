"""A Llama of a few kilobytes, written by the gguf package."""

import gguf
import numpy as np

WIDTH = 64
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)
TOKENS = [*gguf.vocab.bytes_to_unicode().values(), "ab", "<s>", "</s>", "<|im_end|>"]
BOS, EOS, TURN_END = 257, 258, 259


def usual_keys(width):
    return {
        "llama.block_count": 1,
        "llama.context_length": 256,
        "llama.embedding_length": width,
        "llama.feed_forward_length": 32,
        "llama.attention.head_count": width // 32,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [1] * 257 + [3] * 3,
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": TEMPLATE,
    }


def usual_tensors(width=WIDTH, seed=0):
    shapes = {"token_embd": (len(TOKENS), width), "output_norm": (width,)}
    shapes |= {f"blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate": (32, width), "blk.0.ffn_up": (32, width)}
    shapes |= {"blk.0.ffn_down": (width, 32), "blk.0.attn_norm": (width,)}
    shapes |= {"blk.0.ffn_norm": (width,)}
    random = np.random.default_rng(seed)
    return {
        f"{name}.weight": random.normal(0, 0.4, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write(path, keys=None, tensors=None, width=WIDTH, seed=0, architecture="llama", **options):
    """`keys` and `tensors` change the usual ones, and `...` removes one. A tensor may be a pair of
    bytes and their type. Gives the files that were written."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (usual_keys(width) | (keys or {})).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (usual_tensors(width, seed) | (tensors or {})).items():
        if tensor is not ...:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    paths = writer.format_shard_names(path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return paths
