"""Each family's vectors and scores against transformers, on checkpoints that are all random."""

import numpy as np
import pytest
from support.checkpoints import edit_json, edit_tensors, randomise
from support.logits import DEVICES, distances, targets_of
from support.retrieval_models import (
    BERT,
    GTE,
    MODERNBERT,
    QWEN3,
    ROBERTA,
    XLM_ROBERTA,
    feed,
    make_model,
    pooling,
    sentences,
    write_json,
    write_pipeline,
    write_tokenizer,
)

pytestmark = pytest.mark.slow

# RoBERTa gives a typed padding token a position of its own, and a decoder's classifier looks past
# one at the end.
TEXTS = [*sentences([1, 5, 37, 62, 70, 115, 8, 15, 21, 2, 9, 44]), "w3 <pad> w4 </s> w5 <pad>"]
QUERY = "w7 w8 w9 w10 w11"
CLASSIFIER = "AutoModelForSequenceClassification"
RAW_SCORES = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
BIASED = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
RESPELT = {key: value for key, value in MODERNBERT.items() if "rope" not in key} | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 70.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}

# The class that is saved, and the pooling; None is no modules.json.
EMBEDDERS = {
    "bert-mean": (BERT, "AutoModel", "mean"),
    "bert-pretraining-cls": (BERT, "AutoModelForPreTraining", "cls"),
    "roberta-masked-bare": (ROBERTA, "AutoModelForMaskedLM", None),
    "xlm-roberta-last": (XLM_ROBERTA, "AutoModel", "lasttoken"),
    "modernbert-masked-bare": (MODERNBERT, "AutoModelForMaskedLM", None),
    "modernbert-respelt-cls": (RESPELT | BIASED, "AutoModel", "cls"),
    "qwen3-last": (QWEN3, "AutoModel", "lasttoken"),
    "qwen3-causal-mean": (QWEN3, "AutoModelForCausalLM", "mean"),
}
RERANKERS = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "modernbert-cls": MODERNBERT,
    "modernbert-mean": MODERNBERT | BIASED | {"classifier_pooling": "mean"},
    "llama": QWEN3 | {"model_type": "llama"},
}


def load(folder, maker):
    import transformers

    return getattr(transformers, maker).from_pretrained(folder).eval()


def both_precisions(model, compute):
    """What `compute` makes of the model in float32, and the error of that in bfloat16."""
    import torch

    buffers = {name: data for name, data in model.named_buffers() if "inv_freq" in name}
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)
        for name, data in buffers.items():  # they stay float32 in a model that is loaded so
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, data)
        with torch.no_grad():
            results.append(torch.stack(compute(model)).float().numpy())
    return results[0], distances(results[1], results[0])


def inputs_of(encoding, config):
    import torch

    inputs = {"input_ids": torch.tensor([encoding.ids])}
    if config["model_type"] == "bert":
        inputs["token_type_ids"] = torch.tensor([encoding.type_ids])
    return inputs


def check(actual, oracle, device):
    exact, rounded_error = oracle
    shares = distances(np.array(actual), exact) / (1e-4 if device == "ref" else 2 * rounded_error)
    assert shares.max() <= 1, shares


def vectors(tine, folder, device="ref"):
    targets_of(device)
    lines = tine.lines("embed", folder, "--device", device, "--tuning", "off", feed=feed(TEXTS))
    return [line["embedding"] for line in lines]


def scores(tine, folder, device, texts=TEXTS):
    """As one row, since the error of a lone number near zero says nothing."""
    targets_of(device)
    words = ("rerank", folder, QUERY, "--device", device, "--tuning", "off")
    return [[line["score"] for line in tine.lines(*words, feed=feed(texts))]]


def oracle_scores(model, tokenizer, config):
    import torch

    pairs = [inputs_of(tokenizer.encode(QUERY, text), config) for text in TEXTS]
    return both_precisions(model, lambda run: [torch.cat([run(**x).logits[0] for x in pairs])])


@pytest.fixture(scope="module", params=EMBEDDERS)
def embedder(request, tmp_path_factory):
    config, maker, mode = EMBEDDERS[request.param]
    folder = tmp_path_factory.mktemp("embedder")
    tokenizer = make_model(folder, config, maker)
    if mode:
        write_pipeline(folder, pooling(mode))
    rows = {"cls": slice(1), "lasttoken": slice(-1, None)}.get(mode, slice(None))
    inputs = [inputs_of(tokenizer.encode(text), config) for text in TEXTS]
    return folder, both_precisions(
        load(folder, "AutoModel"),
        lambda model: [model(**x).last_hidden_state[0, rows].mean(0) for x in inputs],
    )


@pytest.mark.parametrize("device", DEVICES)
def test_vectors(tine, embedder, device):
    folder, oracle = embedder
    check(vectors(tine, folder, device), oracle, device)


@pytest.fixture(scope="module", params=RERANKERS)
def reranker(request, tmp_path_factory):
    config = RERANKERS[request.param]
    folder = tmp_path_factory.mktemp("reranker")
    tokenizer = make_model(folder, config | RAW_SCORES, CLASSIFIER)
    return folder, oracle_scores(load(folder, CLASSIFIER), tokenizer, config)


@pytest.mark.parametrize("device", DEVICES)
def test_scores(tine, reranker, device):
    folder, oracle = reranker
    check(scores(tine, folder, device), oracle, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scaling", [{}, {"mixed_b": 0.6}], ids=["ntk", "mixed"])
def test_gte_scores(tine, tmp_path, scaling, device):
    import torch
    from gte_model import Gte
    from safetensors.torch import save_file

    config = GTE | RAW_SCORES | {"architectures": ["NewForSequenceClassification"]}
    config["rope_scaling"] = GTE["rope_scaling"] | scaling
    model = Gte(config)
    randomise(model, 0)
    save_file(model.to(torch.bfloat16).state_dict(), tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", config)
    oracle = oracle_scores(model, write_tokenizer(tmp_path, config), config)
    check(scores(tine, tmp_path, device), oracle, device)


def qwen3_prompt(query, document):
    """As the model's card has it."""
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        f"answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["tied", "untied", "converted"])
def test_qwen3_reranker_with_a_template_that_takes_no_pair(tine, tmp_path, form, device):
    import torch
    from tiny_model import make_tokenizer

    converted = form == "converted"
    maker = CLASSIFIER if converted else "AutoModelForCausalLM"
    config = QWEN3 | {"max_position_embeddings": 512, "tie_word_embeddings": form == "tied"}
    make_model(tmp_path, config, maker)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    if not converted:
        write_pipeline(tmp_path, ("LogitScore", {"true_token_id": 300, "false_token_id": 41}))
    texts = sentences([1, 2, 3, 4, 9, 20, 6, 5])
    prompts = [torch.tensor([tokenizer.encode(qwen3_prompt(QUERY, text)).ids]) for text in texts]

    def compute(model):
        logits = [model(prompt).logits[0] for prompt in prompts]
        return [torch.stack([x[0] if converted else x[-1, 300] - x[-1, 41] for x in logits])]

    probabilities = np.array(scores(tine, tmp_path, device, texts))
    log_odds = np.log(probabilities / (1 - probabilities))
    check(log_odds, both_precisions(load(tmp_path, maker), compute), device)


def test_old_names_and_stored_buffers_change_nothing(tine, tmp_path):
    import torch

    make_model(tmp_path, BERT, "AutoModel")
    expected = vectors(tine, tmp_path)

    def old_name(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    buffer = {"bert.embeddings.position_ids": torch.arange(130)[None]}
    edit_tensors(tmp_path, lambda tensors: {old_name(n): x for n, x in tensors.items()} | buffer)
    edit_json(tmp_path / "config.json", architectures=...)
    assert vectors(tine, tmp_path) == expected
    edit_json(tmp_path / "config.json", num_hidden_layers=2)
    assert "bert.encoder.layer.2.attention.output.LayerNorm.beta is left unused" in tine.fails(
        "inspect", tmp_path
    )
