"""Whole pipelines against sentence-transformers: real models, and random ones that it saves."""

import json

import numpy as np
import pytest
from support.checkpoints import edit_json
from support.locations import download
from support.logits import distances, targets_of
from support.retrieval_models import (
    BERT,
    QWEN3,
    feed,
    make_model,
    pooling,
    sentences,
    write_json,
    write_pipeline,
)
from tokenizers import processors

pytestmark = pytest.mark.slow

PROSE = [
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "",
    "  Kraków's CAFÉ — naïve 𩸽 東京は日本の首都です。 Привет,\tмир! ",
    "a [SEP] typed [MASK] by </s> hand <pad> [PAD] <mask>",
    "The river rose, and the town moved its market up the hill. " * 60,
]
TEXTS = [*sentences([1, 6, 19, 40]), "W3 W4 </s> w5"]
PROMPTS = {"query": "w1 w2 w3 ", "passage": "w9 "}
PAIR_TEMPLATE = (
    "<s> {% for m in messages if m.role == 'system' %}{{ m.content }} w20 {% endfor %}"
    "{{ messages | selectattr('role', 'eq', 'query') | map(attribute='content') | first }} w21 "
    "{{ messages | selectattr('role', 'eq', 'document') | map(attribute='content') | first }} </s>"
    "{% if add_generation_prompt %} w22 w23{% endif %}"
)


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def embed(tine, folder, texts, *options, device="ref"):
    lines = tine.lines("embed", folder, "--device", device, *options, feed=feed(texts))
    return np.array([line["embedding"] for line in lines])


def rerank(tine, folder, query, texts, *options, device="ref"):
    lines = tine.lines("rerank", folder, query, "--device", device, *options, feed=feed(texts))
    return np.array([line["score"] for line in lines])


def in_float32(maker, folder, **options):
    return maker(str(folder), device="cpu", model_kwargs={"dtype": "float32"}, **options)


def assert_same(actual, expected):
    assert distances(np.atleast_2d(actual), np.atleast_2d(expected)).max() < 1e-4


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_vectors(tine, library, name, device):
    targets_of(device)
    folder = download(name)
    expected = in_float32(library.SentenceTransformer, folder).encode(PROSE, batch_size=1)
    actual = embed(tine, folder, PROSE, "--truncate", "--tuning", "off", device=device)
    lengths = np.linalg.norm(actual, axis=1), np.linalg.norm(expected, axis=1)
    assert ((actual * expected).sum(axis=1) / lengths[0] / lengths[1]).min() >= 0.9999
    assert lengths[0] == pytest.approx(lengths[1], rel=0.01)


def test_real_scores(tine, library):
    folder = download("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [(PROSE[0], text) for text in PROSE]
    expected = in_float32(library.CrossEncoder, folder).predict(pairs, batch_size=1)
    actual = rerank(tine, folder, PROSE[0], PROSE, "--truncate", "--tuning", "off", device="cpu")
    assert actual == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("mode", ["mean", "cls"])
def test_a_pipeline_as_it_is_saved_today(tine, library, tmp_path, mode):
    import torch
    from sentence_transformers.sentence_transformer import modules

    make_model(tmp_path / "base", BERT, "AutoModel")
    torch.manual_seed(0)
    stages = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=24),
        modules.Pooling(84, mode, include_prompt=False),
        modules.Dense(84, 50),
        modules.Normalize(),
        modules.Dense(50, 50, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dense(50, 33, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    folder = tmp_path / "saved"
    options = {"prompts": PROMPTS, "default_prompt_name": "passage", "truncate_dim": 30}
    library.SentenceTransformer(modules=stages, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    model = in_float32(library.SentenceTransformer, folder)
    assert_same(embed(tine, folder, TEXTS, "--truncate"), model.encode(TEXTS))
    for name in ("query", "document"):
        actual = embed(tine, folder, TEXTS, "--truncate", "--prompt-name", name)
        assert_same(actual, model.encode(TEXTS, prompt_name=name))
    cut = model.encode(TEXTS, prompt="", truncate_dim=7, normalize_embeddings=True)
    assert_same(embed(tine, folder, TEXTS, "--truncate", "--prompt", "", "--dimensions", 7), cut)
    message = tine.fails("embed", folder, feed=feed(TEXTS[3:4]))
    assert "has 43 tokens" in message and "is 24 tokens" in message


def test_the_oldest_layout_with_lower_case_and_a_cut_at_the_start(tine, library, tmp_path):
    inner = tmp_path / "0_Transformer"
    make_model(inner, BERT, "AutoModel")
    write_pipeline(tmp_path, pooling("mean"), ("Normalize", None))
    listed = json.loads((tmp_path / "modules.json").read_text())
    write_json(tmp_path / "modules.json", [listed[0] | {"path": inner.name}, *listed[1:]])
    write_json(inner / "sentence_bert_config.json", {"max_seq_length": 16, "do_lower_case": True})
    edit_json(inner / "tokenizer_config.json", truncation_side="left", model_max_length=10)
    expected = in_float32(library.SentenceTransformer, tmp_path).encode(TEXTS)
    assert_same(embed(tine, tmp_path, TEXTS, "--truncate"), expected)


def test_a_decoder_embeds_plain_text_or_a_chat(tine, library, tmp_path):
    tokenizer = make_model(tmp_path, QWEN3, "AutoModel")
    tokenizer.post_processor = processors.TemplateProcessing("$A <pad>", None, [("<pad>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=30)
    write_pipeline(tmp_path, pooling("lasttoken"), ("Normalize", None))
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": PROMPTS})
    options = ("--truncate", "--prompt-name", "query")
    expected = in_float32(library.SentenceTransformer, tmp_path).encode_query(TEXTS)
    assert_same(embed(tine, tmp_path, TEXTS, *options), expected)

    (tmp_path / "modules.json").unlink()
    inferred = in_float32(library.SentenceTransformer, tmp_path, prompts=PROMPTS)
    inferred.save(str(tmp_path / "chat"), create_model_card=False)
    chat = in_float32(library.SentenceTransformer, tmp_path / "chat")
    assert_same(embed(tine, tmp_path / "chat", TEXTS[:4], *options), chat.encode_query(TEXTS[:4]))


def test_a_cross_encoder_of_either_age(tine, library, tmp_path):
    import torch

    old, new = tmp_path / "old", tmp_path / "new"
    make_model(old, BERT, "AutoModelForSequenceClassification")
    edit_json(old / "tokenizer_config.json", model_max_length=32)
    query = sentences([20], seed=1)[0]
    pairs = [(query, text) for text in TEXTS]

    def check(folder):
        expected = in_float32(library.CrossEncoder, folder).predict(pairs)
        assert_same(rerank(tine, folder, query, TEXTS, "--truncate"), expected)

    check(old)
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": torch.nn.Tanh()}
    in_float32(library.CrossEncoder, old, **options).save(str(new), create_model_card=False)
    check(new)
    edit_json(old / "config.json", sbert_ce_default_activation_function="torch.nn.Identity")
    edit_json(old / "tokenizer_config.json", model_input_names=...)  # so it gives no segments
    check(old)


def test_a_decoder_reranks_through_its_own_template(tine, library, tmp_path):
    import torch
    from sentence_transformers.cross_encoder import modules

    base, folder = tmp_path / "base", tmp_path / "saved"
    make_model(base, QWEN3, "AutoModelForCausalLM")
    (base / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    chat = {"chat_template": {"add_generation_prompt": True}}
    transformer = modules.Transformer(
        str(base), transformer_task="text-generation", max_seq_length=30, processing_kwargs=chat
    )
    options = {"prompts": PROMPTS, "default_prompt_name": "query"}
    library.CrossEncoder(
        modules=[transformer, modules.LogitScore(300, 41)],
        activation_fn=torch.nn.Identity(),
        device="cpu",
        **options,
    ).save(str(folder), create_model_card=False)
    expected = in_float32(library.CrossEncoder, folder).predict([("w7", x) for x in TEXTS[:4]])
    assert_same(rerank(tine, folder, "w7", TEXTS[:4], "--truncate"), expected)
    typed, unknown = rerank(tine, folder, "w7", ["w5 </s> w6", "w5 nonsense w6"])
    assert typed == unknown
