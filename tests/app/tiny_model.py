"""A Llama of a few kilobytes with a byte tokenizer, for tests that do not care what it says."""

import json

import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 256
WIDTH = 64
END = 257
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "vocab_size": 258,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": END,
    "torch_dtype": "float32",
}


def make_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def make_tensors():
    square = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = {"embed_tokens": (CONFIG["vocab_size"], WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.0.{name}": (WIDTH, WIDTH) for name in square}
    shapes |= {f"layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": random.normal(0, 0.4, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def as_json(value):
    return json.dumps(value).encode()


def sharded(files):
    """The same files, with the weights in two shards and an index."""
    names = sorted(TENSORS)
    shards = {"model-1.safetensors": names[::2], "model-2.safetensors": names[1::2]}
    index = {"weight_map": {name: shard for shard in shards for name in shards[shard]}}
    return (
        without(files, "model.safetensors")
        | {"model.safetensors.index.json": as_json(index)}
        | {shard: save({name: TENSORS[name] for name in shards[shard]}) for shard in shards}
    )


def without(files, *names):
    return {name: data for name, data in files.items() if name not in names}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


TOKENIZER = make_tokenizer()
TENSORS = make_tensors()
FILES = {
    "config.json": as_json(CONFIG),
    "generation_config.json": as_json({"eos_token_id": END}),
    "tokenizer_config.json": as_json({"eos_token": "</s>"}),
    "chat_template.jinja": TEMPLATE.encode(),
    "tokenizer.json": TOKENIZER.to_str().encode(),
    "model.safetensors": save(TENSORS),
}
