"""Each container's weights against its library's, and the logits that follow from them."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from container_cases import CASES, cases, inspect, refusal, short_script
from support.containers import read, tine_weights, write
from support.locations import BUILD
from support.logits import Reference, targets_of

# A model's way through the loader counts here. Formats are for the tests of kernels.
RUN_ON_REF = [name for name in CASES if CASES[name][0] not in ("dense", "ragged")]
RUN_EVERYWHERE = ["mlx-by-layer", "mlx-unlike-experts", "gptq-orders", "gptq-routed", "modelopt"]
RUN_EVERYWHERE += ["mlx-gpt2"]

# Their configs do not say which layers stay float, or what the orders are.
NOT_IN_THE_CONFIG = ["mlx-by-layer", "mlx-unlike-experts", "gptq-orders", "gptq-routed"]


@pytest.mark.parametrize("name", cases(CASES))
def test_weights_are_the_librarys(shelf, name):
    made = shelf[name]
    weights = tine_weights(made.folder)
    assert {weight.format for weight in weights.values()} == set(CASES[name][2].split())
    assert len(weights) == len(made.decoded)
    for tensor, expected in made.decoded.items():
        actual = weights[re.sub(r"switch_mlp|experts\.switch_glu", "experts", tensor)].numbers
        # That one divides by its global scale, where Tine multiplies by the inverse.
        tolerance = 2**-22 if name == "ct-nvfp4" else 0
        np.testing.assert_allclose(actual, expected.flatten(), tolerance, err_msg=tensor)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_size_is_the_files_with_weights_or_without(shelf, name):
    folder = shelf[name].folder
    stored = inspect(folder)
    assert stored["weight_bytes"] < 1.1 * (folder / "model.safetensors").stat().st_size
    if name not in NOT_IN_THE_CONFIG:
        (folder / "bare").mkdir()
        for config in folder.glob("*config.json"):
            (folder / "bare" / config.name).symlink_to(config)
        bare = inspect(folder / "bare")
        assert bare["parameters"] == stored["parameters"]
        assert bare["weight_bytes"] == pytest.approx(stored["weight_bytes"], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RUN_ON_REF if name not in RUN_EVERYWHERE])
def test_logits_of_each_family(shelf, name):
    Reference(shelf[name].folder, short_script(), shelf[name].routed).check("ref")


@pytest.mark.parametrize("device", ["ref", "cpu", "cuda"])
@pytest.mark.parametrize("name", cases(RUN_EVERYWHERE))
def test_logits_of_unlike_parts(shelf, name, device):
    targets = targets_of(device)[-1:]
    Reference(shelf[name].folder, short_script(), shelf[name].routed).check(device, targets)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["gptq-orders", "gptq-routed"])
def test_products_of_unlike_parts_are_tuned(shelf, tmp_path, name, device):
    targets_of(device)
    words = ["tune", shelf[name].folder, "--device", device, "--context", "32", "--batch", "1"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([BUILD / "tine", *words], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "left out" not in done.stderr, done.stderr
    assert "first_column=" in done.stdout


@pytest.mark.parametrize("name", cases(["awq", "fp8", "fp8-powers", "gptq", "gptq-8-ordered"]))
def test_logits_on_the_gpu(shelf, name):
    targets = targets_of("cuda")
    Reference(shelf[name].folder, short_script()).check("cuda", targets)


def test_symmetric_gptq_under_the_wrong_version(shelf, tmp_path):
    for name, version in [("gptq", "gptq_v2"), ("gptq-routed", "gptq")]:
        config, tensors = read(shelf[name].folder)
        config["quantization_config"] |= {"checkpoint_format": version, "quant_method": "GPTQ"}
        write(tmp_path / name, config, tensors)
        weights = tine_weights(tmp_path / name)
        for tensor, expected in shelf[name].decoded.items():
            np.testing.assert_array_equal(weights[tensor].numbers, expected.flatten())


def test_gptq_that_only_quantize_config_describes(shelf, tmp_path):
    made = shelf["gptq-orders"]
    config, tensors = read(made.folder)
    scheme = config.pop("quantization_config")
    write(tmp_path, config, tensors)
    assert "qweight is quantised, but the config has no" in refusal(tmp_path)
    older = {key: scheme[key] for key in ("bits", "group_size", "desc_act", "sym")}
    (tmp_path / "quantize_config.json").write_text(json.dumps(older))
    weights = tine_weights(tmp_path)
    for tensor, expected in made.decoded.items():
        np.testing.assert_array_equal(weights[tensor].numbers, expected.flatten())


@pytest.mark.slow
def test_mlx_reads_the_awq_checkpoint_alike(shelf):
    """The AWQ writer is the tests' own, so another library's reader vouches for it."""
    utils = pytest.importorskip("mlx_lm.utils")
    import mlx.core as mx

    made = shelf["awq"]
    stored = mx.load(str(made.folder / "model.safetensors"))
    stored |= {name: stored[name].astype(mx.float32) for name in stored if "scales" in name}
    tensors, settings = utils._transform_awq_weights(
        stored, read(made.folder)[0]["quantization_config"]
    )
    for name, expected in made.decoded.items():
        parts = (tensors[name.replace("weight", part)] for part in ("weight", "scales", "biases"))
        np.testing.assert_array_equal(np.array(mx.dequantize(*parts, **settings)), expected)
