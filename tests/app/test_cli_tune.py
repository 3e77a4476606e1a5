"""tine tune and the tuning modes, on the real back ends."""

import json
import signal

import pytest
from support.checkpoints import SMALL, make_checkpoint
from support.logits import targets_of
from tiny_model import as_json, write

# Wide enough to be sliced, with a window, grouped heads and a vocabulary that is no whole tile.
CONFIG = SMALL | {
    "model_type": "qwen2",
    "vocab_size": 9001,
    "hidden_size": 256,
    "intermediate_size": 1200,
    "num_attention_heads": 4,
    "use_sliding_window": True,
    "sliding_window": 200,
    "max_window_layers": 2,
    "dtype": "bfloat16",
}
MIXTURE = SMALL | {
    "model_type": "qwen3_moe",
    "hidden_size": 64,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "dtype": "bfloat16",
}
LIMITS = ["--context", 400, "--prefill-chunk", 24]


@pytest.fixture
def config(tine, tmp_path):
    (tine.home / ".cache" / "tine").unlink()
    return write(tmp_path / "config only", {"config.json": as_json(CONFIG)})


def profiles(tine):
    return sorted((tine.home / ".cache" / "tine").glob("*"))


def is_sorted(value):
    return not isinstance(value, dict) or (
        list(value) == sorted(value) and all(map(is_sorted, value.values()))
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tune_measures_every_key_and_saves_it(tine, config, device):
    targets_of(device)
    result = tine("tune", config, "--json", "--device", device, "--batch", 3, *LIMITS)
    assert "tuning: 50%" in result.stderr and "left out" not in result.stderr
    report = json.loads(result.stdout)
    (path,) = profiles(tine)
    stored = json.loads(path.read_text())
    assert str(path) == report["profile"] and path.suffix == ".json" and is_sorted(stored)
    assert stored["identity"]["device"] == report["device_name"]
    assert {"linear", "gate_up", "batched_prefill"} <= {key["family"] for key in report["keys"]}
    for key in report["keys"]:
        times = {item["name"]: item["seconds"] for item in key["candidates"]}
        assert key["source"] == "measured" and all(seconds > 0 for seconds in times.values())
        assert key["share"] == pytest.approx(key["limit_s"] / times[key["chosen"]])
        assert stored["keys"][f"{key['family']} {key['key']}"]["choice"] == key["chosen"]
    assert [(step["sequences"], step["tokens"]) for step in report["steps"]] == [
        (1, 1),
        (4, 1),
        (1, 32),
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_experts_and_routing_are_tuned_and_remembered(tine, config, device):
    targets_of(device)
    write(config, {"config.json": as_json(MIXTURE)})
    result = tine("tune", config, "--json", "--device", device, "--batch", 2, *LIMITS)
    assert "left out" not in result.stderr
    keys = json.loads(result.stdout)["keys"]
    assert all(key["source"] == "measured" for key in keys)
    shape = "experts=12 top_k=3 width=64 inner=96 format=bf16 silu"
    ours = {f"{key['family']} {key['key']}": key for key in keys if "experts=" in key["key"]}
    routing = [f"routing {shape} routes={routes}" for routes in [8, 16, 32, 64, 128]]
    assert list(ours) == [f"experts {shape}", *routing]
    for text, key in ours.items():
        kernels = {item["name"].split()[0] for item in key["candidates"] if item["seconds"] > 0}
        sorting = {"sorted_apart", "sorted", "grouped"} if text in routing else set()
        assert kernels == {"unsorted"} | sorting
        assert key["fallback"].startswith("unsorted") == (text != routing[-1])  # 96 routes, not 48

    (path,) = profiles(tine)
    stored = json.loads(path.read_text())
    assert all(stored["keys"][text]["choice"] == key["chosen"] for text, key in ours.items())
    for text in ours:
        stored["keys"][text]["choice"] = "retired"
    path.write_text(json.dumps(stored))
    words = ["bench", config, "--device", device, "--batch", 2, "--prompt", 30, "--generate", 1]
    warnings = tine(*words, "--repeat", 1, *LIMITS).stderr
    assert all(f"{text}: the profile's choice, retired," in warnings for text in ours)
    stored = json.loads(path.read_text())
    assert all(stored["keys"][text]["choice"] != "retired" for text in ours)


def test_tune_prints_tables(tine, config):
    shown = tine("tune", config, "--device", "cpu", "--batch", 1, "--context", 16).stdout
    for words in ["gate_up in=256 out=1200", "  * ", "source: measured; ", "prefill of 8"]:
        assert words in shown
    assert "nothing to tune" in tine("tune", config, "--device", "ref").stdout


def test_an_interrupt_keeps_what_was_measured(tine, config):
    process = tine.start("tune", config, "--device", "cpu")
    while b"tuning: 10%" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == -signal.SIGINT
    assert '"choice"' in profiles(tine)[0].read_text()


def test_only_startup_writes_a_profile(tine, config, tmp_path):
    words = ["bench", config, "--device", "cpu", "--prompt", 4, "--generate", 0, "--repeat", 1]
    for mode in ["off", "cached"]:
        tine(*words, "--tuning", mode)
        assert not profiles(tine)
    tine(*words)
    (path,) = profiles(tine)
    written = path.stat().st_ino
    tine(*words)
    assert path.stat().st_ino == written
    tine(*words, env={"XDG_CACHE_HOME": tmp_path / "elsewhere"})
    assert (tmp_path / "elsewhere" / "tine" / path.name).exists()
    assert "startup, cached or off" in tine.fails(*words, "--tuning", "fast", status=2)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_measuring_leaves_no_trace_in_the_answer(tine, config, tiny, device):
    targets_of(device)
    make_checkpoint(config, CONFIG)
    write(config, {"tokenizer.json": (tiny / "tokenizer.json").read_bytes()})
    words = ["run", config, "hello " * 20, "--raw", "--seed", 1, "--max-tokens", 20, "--json"]
    words += ["--logprobs", 2, "--device", device, *LIMITS]
    assert tine.lines(*words) == tine.lines(*words, "--tuning", "cached")
