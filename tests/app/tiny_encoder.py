"""A BERT of one layer as an embedder and as a reranker, and what each should give, by numpy."""

import math
import string

import numpy as np
from app.tiny_model import as_json
from safetensors.numpy import save
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH = 32
LIMIT = 24  # the embedder's, which is below the positions that both have
POSITIONS = 64
PROMPTS = {"query": "q: "}
WORDS = ["[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase, *string.digits]
CONFIG = {
    "model_type": "bert",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": POSITIONS,
    "vocab_size": 2 * len(WORDS),
}
LAYER = "encoder.layer.0."


def make_tokenizer():
    pieces = WORDS + [f"##{word}" for word in WORDS]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")  # so a stray CR would count
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer


def make_tensors():
    tables = {"word": CONFIG["vocab_size"], "position": POSITIONS, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    products = [f"attention.self.{name}" for name in ("query", "key", "value")]
    products += [f"{name}.dense" for name in ("attention.output", "intermediate", "output")]
    for name in [LAYER + name for name in products] + ["pooler.dense"]:
        shapes |= {f"{name}.weight": (WIDTH, WIDTH), f"{name}.bias": (WIDTH,)}
    for name in ("embeddings", f"{LAYER}attention.output", f"{LAYER}output"):
        shapes |= {f"{name}.LayerNorm.{part}": (WIDTH,) for part in ("weight", "bias")}
    shapes |= {"classifier.weight": (1, WIDTH), "classifier.bias": (1,)}
    random = np.random.default_rng(0)
    return {
        name: random.normal("LayerNorm.weight" in name, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def linear(rows, name):
    return rows @ TENSORS[f"{name}.weight"].T + TENSORS[f"{name}.bias"]


def norm(rows, name):
    rows = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    return rows * TENSORS[f"{name}.LayerNorm.weight"] + TENSORS[f"{name}.LayerNorm.bias"]


def encode(*texts, limit):
    TOKENIZER.enable_truncation(limit)
    encoding = TOKENIZER.encode(*texts)
    ids = {"word": encoding.ids, "position": range(len(encoding)), "token_type": encoding.type_ids}
    rows = sum(TENSORS[f"embeddings.{name}_embeddings.weight"][list(ids[name])] for name in ids)
    rows = norm(rows.astype(np.float64), "embeddings")
    q, k, v = (linear(rows, f"{LAYER}attention.self.{name}") for name in ("query", "key", "value"))
    weights = np.exp(q @ k.T / math.sqrt(WIDTH))
    mixed = linear(weights / weights.sum(1, keepdims=True) @ v, f"{LAYER}attention.output.dense")
    rows = norm(rows + mixed, f"{LAYER}attention.output")
    inner = linear(rows, f"{LAYER}intermediate.dense")
    inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
    return norm(rows + linear(inner, f"{LAYER}output.dense"), f"{LAYER}output")


def vector(text, dimensions=None, limit=LIMIT):
    mean = encode(text, limit=limit).mean(0)[:dimensions]
    return mean / np.linalg.norm(mean) if dimensions else mean


def score(query, document, limit=POSITIONS):
    pooled = np.tanh(linear(encode(query, document, limit=limit)[0], "pooler.dense"))
    return 1 / (1 + math.exp(-linear(pooled, "classifier")[0]))


def make_texts(count, longest=20):
    random = np.random.default_rng(1)
    letters = list(string.ascii_lowercase + " " * 6)
    return ["".join(random.choice(letters, random.integers(1, longest))) for _ in range(count)]


def write_embedder(folder, tensors=None):
    (folder / "pool").mkdir(parents=True)
    body = {name: TENSORS[name] for name in TENSORS if "classifier" not in name}
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pool"}]
    files = {
        "config.json": CONFIG,
        "modules.json": [m | {"type": f"sentence_transformers.{m['type']}"} for m in modules],
        "pool/config.json": {"pooling_mode": "mean"},
        "sentence_bert_config.json": {"max_seq_length": LIMIT},
        "config_sentence_transformers.json": {"prompts": PROMPTS},
    }
    return write(folder, files, body | (tensors or {}))


def write_damaged_embedder(folder):
    """The word "7" has no finite vector."""
    name = "embeddings.word_embeddings.weight"
    table = TENSORS[name].copy()
    table[WORDS.index("7")] = np.nan
    return write_embedder(folder, {name: table})


def write_reranker(folder):
    folder.mkdir(parents=True)
    config = CONFIG | {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
    tensors = {("" if "classifier" in name else "bert.") + name: TENSORS[name] for name in TENSORS}
    return write(folder, {"config.json": config}, tensors)


def write(folder, files, tensors):
    for name, value in files.items():
        (folder / name).write_bytes(as_json(value))
    make_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "model.safetensors").write_bytes(save(tensors))
    return folder


TOKENIZER = make_tokenizer()
TENSORS = make_tensors()
