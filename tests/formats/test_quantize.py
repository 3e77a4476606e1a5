"""Float checkpoints that are rounded as they load."""

from dataclasses import replace

import numpy as np
import pytest
from container_cases import inspect, refusal, short_script
from support.checkpoints import DEQUANTISED
from support.containers import read, tine_weights, write
from support.locations import CHAT_MODEL, download
from support.logits import DEVICES, Reference, targets_of

INT8, INT4 = 1, 2
EIGHT, SIX, FOUR = (f"uint{bits}_g32_f16" for bits in (8, 6, 4))


def test_routers_and_gates_stay_float_and_the_head_keeps_more_bits(shelf):
    folder = shelf.floats("hybrid")
    weights = tine_weights(folder, INT4)
    kept = ("mlp.gate.", "expert_gate", "in_proj_a", "in_proj_b")
    for name, tensor in read(folder)[1].items():
        stays = tensor.dim() != 2 or any(word in name for word in kept)
        expected = None if stays else EIGHT if name == "lm_head.weight" else FOUR
        assert (weights[name].format if name in weights else None) == expected, name
    stored, bare = (
        inspect(path, "--quantize", "int4") for path in (folder, folder / "config.json")
    )
    assert stored["formats"] == bare["formats"]
    assert stored["weight_bytes"] == pytest.approx(bare["weight_bytes"], rel=0.01)


def test_a_width_that_is_no_multiple_of_32_stays_float(shelf):
    weights = tine_weights(shelf.floats("odd"), INT4)
    assert weights["model.layers.0.mlp.up_proj.weight"].format == FOUR
    head = weights["lm_head.weight"]
    exact = read(shelf.floats("odd"))[1]["lm_head.weight"].float().numpy().ravel()
    assert head.format == SIX and np.abs(head.numbers - exact).max() < np.abs(exact).max() / 32
    assert "model.layers.0.mlp.down_proj.weight" not in weights


def test_a_quantised_checkpoint_is_refused(shelf):
    folder = shelf["awq"].folder
    for path in (folder, folder / "config.json"):
        assert "q_proj.weight is already uint4_g128_f16_zero" in refusal(path, "--quantize", "int8")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model", "quantize"), [("next", INT4), ("tied", INT8)])
def test_logits_are_those_of_the_rounded_weights(shelf, tmp_path, model, quantize, device):
    import torch

    targets = targets_of(device)[-1:]
    config, tensors = read(shelf.floats(model))
    write(tmp_path, config, tensors)
    for name, weight in tine_weights(tmp_path, quantize).items():
        tensors[name] = torch.from_numpy(weight.numbers).view_as(tensors[name])
    write(tmp_path / DEQUANTISED, config, tensors)
    script = replace(short_script(), quantize=quantize)
    Reference(tmp_path, script, routed=model == "next").check(device, targets)


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "peer"), [(INT8, "Q8_0"), (INT4, "Q4_0")])
def test_trained_weights_lose_less_than_in_llama_cpps_format(tmp_path, quantize, peer):
    gguf = pytest.importorskip("gguf")
    config, tensors = read(download(CHAT_MODEL))
    tensors = {n: t[:2048] for n, t in tensors.items() if ".layers." not in n or ".0." in n}
    tensors["model.layers.0.mlp.up_proj.weight"][0] = 0
    write(tmp_path, config | {"num_hidden_layers": 1, "vocab_size": 2048}, tensors)
    kind = gguf.GGMLQuantizationType[peer]
    weights = tine_weights(tmp_path, quantize)
    assert len(weights) == 8
    for name, weight in weights.items():
        exact = tensors[name].float().numpy().ravel()
        theirs = gguf.dequantize(gguf.quantize(exact, kind), kind)
        assert np.linalg.norm(weight.numbers - exact) < np.linalg.norm(theirs - exact), name
