"""Checkpoints made by transformers, with every parameter random."""

import json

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


def randomise(model, seed):
    """Default initialisation leaves norms at one and biases at zero, which hides faults."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            noise *= 0.3
        elif parameter.dim() == 1:
            noise = 1 + 0.3 * noise
        else:
            stored_transposed = ".c_" in name
            noise /= parameter.shape[0 if stored_transposed else 1] ** 0.5
        parameter.data = noise


def make_checkpoint(folder, config, dtype="bfloat16", shard_size="10GB", seed=0):
    """Saves a random model, with `config` as its config.json exactly as it is spelt."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    written = json.dumps({**config, "torch_dtype": dtype})
    (folder / "config.json").write_text(written)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.to_empty(device="cpu").tie_weights()
    randomise(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    (folder / "config.json").write_text(written)
    return folder


def edit_json(path, **changes):
    """Sets fields of a JSON file; `...` removes one."""
    merged = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))
