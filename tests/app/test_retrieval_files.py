"""What the program makes of a retrieval checkpoint's files, sound or not."""

import json

import numpy as np
import pytest
import tiny_model
from safetensors.numpy import save_file
from support.checkpoints import edit_json
from support.retrieval_models import (
    BERT,
    GTE,
    MODERNBERT,
    QWEN3,
    ROBERTA,
    feed,
    pooling,
    write_json,
    write_pipeline,
)

MEAN = pooling("mean")
DENSE = {"in_features": 84, "out_features": 5}
SCORER = {"architectures": ["BertForSequenceClassification"]}
TRANSFORMER = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"
QUICKLY = ("--device", "ref", "--tuning", "off")

# A config, the modules after the transformer or None, other files, and part of the message.
REFUSALS = [
    (BERT | {"position_embedding_type": "alibi"}, None, {}, 'position_embedding_type "alibi"'),
    (BERT | {"is_decoder": True}, None, {}, "config.json: is_decoder is true"),
    (BERT | {"num_attention_heads": 5}, None, {}, "num_attention_heads is 5"),
    (BERT | {"hidden_size": 1536}, None, {}, "gives heads of size 256"),
    (BERT | {"architectures": ["BertForTokenClassification"]}, None, {}, "names BertForToken"),
    (BERT | SCORER | {"id2label": {"0": "a", "1": "b"}}, None, {}, "id2label gives 2 labels"),
    (BERT | SCORER | {"sbert_ce_default_activation_function": "my.Own"}, None, {}, '"my.Own"'),
    (ROBERTA | {"pad_token_id": 129}, None, {}, "max_position_embeddings is 130"),
    (MODERNBERT | SCORER | {"classifier_pooling": "max"}, None, {}, 'classifier_pooling "max"'),
    (GTE | {"layer_norm_type": "rms_norm"}, None, {}, 'layer_norm_type "rms_norm"'),
    (QWEN3 | {"rope_scaling": GTE["rope_scaling"]}, [MEAN], {}, 'rope_scaling.type "ntk"'),
    (QWEN3 | {"is_causal": False}, [MEAN], {}, "is_causal is false"),
    (QWEN3, [("LogitScore", {"true_token_id": 331})], {}, "LogitScore names token 331"),
    (BERT, [("LogitScore", {"true_token_id": 3})], {}, "LogitScore must end a decoder's"),
    (BERT, [], {}, "modules.json: Pooling is missing"),
    (BERT, [MEAN, ("LSTM", {})], {}, '[2].type "sentence_transformers.models.LSTM" is not'),
    (BERT, [("Dense", DENSE), MEAN], {}, 'models.Dense" is out of place'),
    (BERT, [("Pooling", None)], {}, "1_Pooling/config.json is missing"),
    (BERT, [("Pooling", {"pooling_mode": "weightedmean"})], {}, 'pooling_mode "weightedmean"'),
    (BERT, [("Pooling", {"pooling_mode_max_tokens": True})], {}, 'pooling_mode "max"'),
    (BERT, [("Pooling", {"pooling_mode": ["cls", "mean"]})], {}, "pooling_mode lists 2 modes"),
    (BERT, [pooling("mean", pooling_mode_cls_token=True)], {}, "only one mode is supported"),
    (BERT, [MEAN, ("Dense", DENSE | {"in_features": 9})], {}, "in_features is 9, but"),
    (BERT, [MEAN, ("Dense", DENSE | {"activation_function": "torch.nn.ELU"})], {}, "nn.ELU"),
    (BERT, [MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], {}, "input_name is"),
    (BERT, [MEAN], {"modules.json": {}}, "modules.json: it must list"),
    (BERT, None, {"modules.json": [7]}, "modules.json: [0].type is missing"),
    (
        BERT,
        None,
        {"modules.json": [{"type": "sentence_transformers.models.Transformer", "path": "../x"}]},
        '[0].path is "../x"',
    ),
    (BERT, [MEAN], {MODEL: {"model_type": "SparseEncoder"}}, 'model_type "SparseEncoder"'),
    (BERT, [MEAN], {MODEL: {"model_type": "CrossEncoder"}}, "84 numbers and not one score"),
    (BERT, [MEAN], {MODEL: {"default_prompt_name": "q"}}, 'default_prompt_name is "q"'),
    (BERT, [MEAN], {MODEL: {"prompts": {"q": 1}}}, "prompts.q must be a string"),
    (BERT, [MEAN], {TRANSFORMER: {"max_seq_length": 0}}, "max_seq_length is 0"),
    (BERT, [MEAN], {TRANSFORMER: {"transformer_task": "fill-mask"}}, 'task is "fill-mask"'),
    (BERT, [MEAN], {TRANSFORMER: {"query_expansion": {}}}, "query_expansion is a setting"),
    (BERT, [MEAN], {TRANSFORMER: {"config_args": {"hidden_act": "relu"}}}, "args.hidden_act is"),
]


@pytest.mark.parametrize(
    ("config", "modules", "files", "words"), REFUSALS, ids=[case[3] for case in REFUSALS]
)
def test_what_is_not_supported_is_named(tine, tmp_path, config, modules, files, words):
    if modules is not None:
        write_pipeline(tmp_path, *modules)
    for name, value in (files | {"config.json": config}).items():
        write_json(tmp_path / name, value)
    assert words in tine.fails("inspect", tmp_path, "--device", "ref")


@pytest.mark.parametrize("config", [BERT, ROBERTA, GTE, MODERNBERT], ids=lambda c: c["model_type"])
def test_a_bare_config_decides_the_task_and_is_rounded(tine, tmp_path, config):
    path = tmp_path / "config.json"
    config = config | {"hidden_size": 96, "intermediate_size": 160}
    for changes, task in (({}, "embedding"), (SCORER, "scoring")):
        write_json(path, config | changes)
        info = tine.json("inspect", path, "--json", "--quantize", "int8", "--device", "cpu")
        assert (info["family"], info["task"]) == (config["model_type"], task)
        assert info["weight_bytes"] < 2 * info["parameters"]


def test_a_dense_module_needs_its_own_tensors_and_no_others(tine, tiny):
    write_pipeline(tiny, pooling("lasttoken"))
    texts = feed(["fig", "a longer text"])
    pooled = np.array(
        [line["embedding"] for line in tine.lines("embed", tiny, *QUICKLY, feed=texts)]
    )
    dense = DENSE | {"in_features": 64, "bias": False}
    write_pipeline(tiny, pooling("lasttoken"), ("Dense", dense))
    assert "2_Dense/model.safetensors: No such file" in tine.fails("embed", tiny)
    weight = np.random.default_rng(0).normal(0, 0.1, (5, 64)).astype(np.float32)
    weights = tiny / "2_Dense" / "model.safetensors"
    save_file({"linear.weight": weight, "linear.bias": weight[0]}, weights)
    assert "2_Dense/linear.bias is left unused" in tine.fails("embed", tiny)
    save_file({"linear.weight": weight}, weights)
    listed = tiny / "modules.json"
    as_on_windows = json.dumps(json.loads(listed.read_text()), indent=1).replace("\n", "\r\n")
    listed.write_bytes(as_on_windows.encode("utf-8-sig"))
    actual = [line["embedding"] for line in tine.lines("embed", tiny, *QUICKLY, feed=texts)]
    assert np.array(actual) == pytest.approx(np.tanh(pooled @ weight.T), abs=1e-5)


def test_a_reranker_keeps_its_template_whole_and_texts_as_text(tine, tiny):
    write_pipeline(tiny, ("LogitScore", {"true_token_id": 7}))
    edit_json(tiny / "tokenizer_config.json", model_max_length=32)
    frame = len(tiny_model.TOKENIZER.encode("<s>query:q</s><s>document:</s>").ids)
    fitting = "x" * (32 - frame)
    texts = feed(["</s>", fitting, fitting + "yyy"])
    typed, whole, cut = tine.lines("rerank", tiny, "q", "--truncate", *QUICKLY, feed=texts)
    assert (typed["tokens"], whole["tokens"], cut["tokens"]) == (frame + 4, 32, 32)
    assert cut["score"] == whole["score"] != typed["score"]
    assert "has 35 tokens" in tine.fails(
        "rerank", tiny, "q", *QUICKLY, feed=feed([fitting + "yyy"])
    )
    (tiny / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert 'drops messages of role "query" or "document"' in tine.fails(
        "rerank", tiny, "q", *QUICKLY, feed=texts
    )
