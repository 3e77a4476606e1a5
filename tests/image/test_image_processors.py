"""Patch rows against transformers' image processors, and settings that must be refused."""

import json

import numpy as np
import pytest
from drawings import drawing, drive, saved

QWEN = {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}
HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.4, 0.3]}
GEMMA3 = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}}
GEMMA4 = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}
SHAPES = [(1, 1), (3, 7), (20, 28), (12, 36), (64, 48), (131, 75), (90, 411), (600, 3), (2, 400)]


def patches(folder, settings, layout, shapes=SHAPES, name="preprocessor_config.json"):
    (folder / name).write_text(json.dumps(settings))
    return drive(folder, ["patches", folder, *layout], [saved(drawing(*shape)) for shape in shapes])


def assert_rows(result, expected):
    np.testing.assert_array_equal(np.frombuffer(result["bytes"], np.float32), expected.ravel())
    assert result["tokens"] <= result["most_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        HALVES | {"size": {"shortest_edge": 256, "longest_edge": 4096}},
        {"min_pixels": 1000, "max_pixels": 1100, "resample": 2, "do_rescale": False},
        {"size": {"shortest_edge": 64, "longest_edge": 99}, "min_pixels": 16, "max_pixels": 6000},
    ],
)
def test_qwen(tmp_path, settings):
    from transformers import Qwen2VLImageProcessorPil

    results = patches(tmp_path, QWEN | settings, (4, 2, 2, 0))
    usual = {"size": dict(Qwen2VLImageProcessorPil.size)}  # it would write to the class's own
    oracle = Qwen2VLImageProcessorPil(**usual | QWEN | settings)
    for shape, result in zip(SHAPES, results, strict=True):
        expected = oracle(drawing(*shape), return_tensors="np")
        assert_rows(result, expected["pixel_values"])
        assert result["tokens"] == expected["image_grid_thw"].prod() // 4


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"resample": 3, "image_mean": 0.2, "image_std": 0.7}])
def test_gemma3(tmp_path, settings):
    from transformers import Gemma3ImageProcessorPil

    results = patches(tmp_path, GEMMA3 | settings, (4, 3, 1, 0))
    oracle = Gemma3ImageProcessorPil.from_pretrained(tmp_path)
    for shape, result in zip(SHAPES, results, strict=True):
        planes = oracle(drawing(*shape), return_tensors="np")["pixel_values"][0]
        assert_rows(result, planes.reshape(3, 4, 3, 4, 4, 3, 4).transpose(1, 4, 2, 5, 0, 3, 6))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [HALVES, HALVES | {"do_normalize": True}])
def test_gemma4(tmp_path, settings):
    from transformers import Gemma4ImageProcessorPil

    whole = {"image_processor": GEMMA4 | settings}
    (tmp_path / "preprocessor_config.json").write_text("{}")
    results = patches(tmp_path, whole, (4, 3, 1, 1), name="processor_config.json")
    oracle = Gemma4ImageProcessorPil.from_pretrained(tmp_path)
    for shape, result in zip(SHAPES, results, strict=True):
        expected = oracle(drawing(*shape), return_tensors="np")
        places = expected["image_position_ids"][0]
        x, y = places[places[:, 0] >= 0].T
        order = np.lexsort((x, y, x // 3, y // 3))
        assert_rows(result, expected["pixel_values"][0][order])
        assert result["places"] == places[order].tolist()
        assert result["tokens"] == expected["num_soft_tokens_per_image"][0]


def test_an_image_of_whole_blocks_keeps_its_pixels(tmp_path):
    settings = QWEN | {"min_pixels": 1, "do_normalize": False, "do_rescale": False}
    (result,) = patches(tmp_path, settings, (4, 2, 2, 0), [(24, 16)])
    pixels = np.asarray(drawing(24, 16)).reshape(2, 2, 4, 3, 2, 4, 3, 1).repeat(2, axis=-1)
    assert_rows(result, pixels.transpose(0, 3, 1, 4, 6, 7, 2, 5))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "preprocessor_config.json: image_processor_type"),
        ({"image_processor_type": "CLIPImageProcessor"}, '"CLIPImageProcessor", but Tine has'),
        (QWEN | {"resample": 1}, "resample is 1"),
        (QWEN | {"do_resize": False}, "do_resize is false"),
        (QWEN | {"patch_size": 0}, "patch_size"),
        (QWEN | {"image_std": [1, 0, 1]}, "image_std must be"),
        (QWEN | {"image_mean": [1, 1]}, "image_mean must be"),
        (GEMMA3 | {"size": {"shortest_edge": 9}}, "size.width"),
        (QWEN, "201 by 1 pixels, but for this model one side may be at most 200 times"),
    ],
)
def test_refusals_say_why(tmp_path, settings, cause):
    (result,) = patches(tmp_path, settings, (4, 2, 1, 0), [(201, 1)])
    assert cause in result["error"]
