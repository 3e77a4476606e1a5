"""Random embedding and reranking checkpoints, and the files of their pipelines."""

import json
import random

from support.checkpoints import SMALL, randomise
from tokenizers import Tokenizer, models, pre_tokenizers, processors

CONTROL = ["<s>", "<pad>", "</s>", "<unk>"]
WORDS = [f"w{number}" for number in range(SMALL["vocab_size"] - len(CONTROL))]
SIZES = SMALL | {"max_position_embeddings": 130, "pad_token_id": 1, "num_labels": 1}
ENCODER = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}

BERT = ENCODER | {"model_type": "bert"}
ROBERTA = ENCODER | {"model_type": "roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5}
XLM_ROBERTA = ROBERTA | {"model_type": "xlm-roberta", "hidden_act": "gelu_new"}
MODERNBERT = ENCODER | {"model_type": "modernbert", "num_hidden_layers": 4, "local_attention": 16}
MODERNBERT |= {"global_rope_theta": 900.0, "local_rope_theta": 30.0}
MODERNBERT |= {"cls_token_id": 0, "sep_token_id": 2}
GTE = ENCODER | {"model_type": "new", "position_embedding_type": "rope", "type_vocab_size": 1}
GTE |= {"rope_theta": 200.0, "rope_scaling": {"type": "ntk", "factor": 8.0}}
QWEN3 = SIZES | {"model_type": "qwen3", "head_dim": 24}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def sentences(lengths, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=length)) for length in lengths]


def write_tokenizer(folder, config):
    """One of whole words, framed as the family's own is."""
    vocabulary = {token: index for index, token in enumerate(CONTROL + WORDS)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(CONTROL)
    has_segments = config["model_type"] == "bert"
    framer = processors.BertProcessing if has_segments else processors.RobertaProcessing
    if "num_key_value_heads" not in config:
        tokenizer.post_processor = framer(("</s>", 2), ("<s>", 0))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * has_segments
    settings = {"tokenizer_class": "TokenizersBackend", "model_input_names": inputs}
    named = {"pad_token": "<pad>", "sep_token": "</s>"}
    write_json(folder / "tokenizer_config.json", settings | named)
    return tokenizer


def make_model(folder, config, maker, seed=0):
    """Saves a random model of a class such as "AutoModel" in bfloat16, with its tokenizer and with
    `config` exactly as it is spelt."""
    import torch
    import transformers

    write_json(folder / "config.json", config)
    model = getattr(transformers, maker).from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    randomise(model, seed)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    return write_tokenizer(folder, config)


def write_pipeline(folder, *modules, package="sentence_transformers.models"):
    """Lists a Transformer and then `modules`, each a class and its config or None."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": f"{package}.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"{package}.{kind}"})
        if config is not None:
            write_json(folder / path / "config.json", config)
    write_json(folder / "modules.json", listed)


def pooling(mode, **fields):
    """In the older spelling, which has a flag for each mode."""
    flags = {"cls": "cls_token", "mean": "mean_tokens", "lasttoken": "lasttoken"}
    config = {f"pooling_mode_{flag}": name == mode for name, flag in flags.items()}
    return "Pooling", config | {"word_embedding_dimension": SMALL["hidden_size"]} | fields


def feed(lines):
    return "".join(f"{line}\n" for line in lines).encode()
