"""The files that embedding, scoring and images need, and their arrival in an older cache."""

import pytest
from mock_hub import NAME
from test_hub_cache import OFFLINE, RUN, their_files, their_snapshot
from tiny_model import CONFIG, FILES, as_json


def module(kind, path):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


MODULES = [
    module("Transformer", ""),
    module("Pooling", "1_Pooling"),
    module("Dense", "heads/dense"),
    module("Normalize", "3_Normalize"),
]
PIPELINE = {
    "modules.json": as_json(MODULES),
    "sentence_bert_config.json": b"{}",
    "config_sentence_transformers.json": b"{ }",
    "1_Pooling/config.json": b"pooling",
    "heads/dense/config.json": b"dense",
    "heads/dense/model.safetensors": b"dense weights",
}
PROCESSOR = {"preprocessor_config.json": b"{  }", "processor_config.json": b"{   }"}
COPIES = {
    "onnx/config.json": b"a",
    "onnx/model.onnx": b"b",
    "openvino/openvino_model.bin": b"c",
    "heads/dense/pytorch_model.bin": b"d",
    "heads/dense/onnx/config.json": b"e",
}


def test_pull_fetches_the_tasks_files_and_no_copies(tine, hub):
    hub.publish(FILES | PIPELINE | PROCESSOR | COPIES)
    folder = tine.cache / tine("pull", NAME).stdout.removesuffix("\n")
    assert sorted(hub.downloads()) == sorted(FILES | PIPELINE | PROCESSOR)
    assert all((folder / name).read_bytes() == data for name, data in PIPELINE.items())


def test_a_module_cannot_leave_the_snapshot(tine, hub):
    outside = {"modules.json": as_json([module("Pooling", "../up")]), "../up/config.json": b"x"}
    hub.publish(FILES | outside)
    assert "../up/config.json" in tine.fails("pull", NAME)
    assert list(tine.home.rglob("up")) == []


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    ("config", "extra", "missing"),
    [
        ({"architectures": ["BertModel"]}, PIPELINE, [*PIPELINE]),
        ({"architectures": ["Qwen3ForCausalLM"]}, PIPELINE, [*PIPELINE]),
        ({}, PIPELINE, ["heads/dense/model.safetensors"]),
        ({}, PIPELINE, ["1_Pooling/config.json"]),
        ({"vision_config": {}}, PROCESSOR, [*PROCESSOR]),
    ],
)
def test_an_older_cache_is_completed(tine, hub, config, extra, missing, listed):
    files = FILES | extra | {"config.json": as_json(CONFIG | config | {"model_type": "unknown"})}
    hub.publish(files)
    if listed:
        their_snapshot(hub, tine.cache, ignore_patterns=missing)
        hub.requests.clear()
    else:
        their_files(hub, tine.cache, {*files, "special_tokens_map.json"} - {*missing})
    tine.fails(*RUN)
    assert sorted(hub.downloads()) == sorted(missing)


def test_a_cached_model_serves_text_offline_without_its_processor(tine, hub):
    hub.publish(FILES | PROCESSOR)
    their_snapshot(hub, tine.cache, ignore_patterns=[*PROCESSOR])
    assert "will take no images" in tine(*RUN, env=OFFLINE).stderr
