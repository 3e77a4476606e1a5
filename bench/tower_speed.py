"""Times vision towers at their real shapes, with random weights, in Tine and in transformers.

Each is given the config.json of a multimodal model, whose text model is cut down to a stub. Both
sides are timed from a resized image on the host to the rows for the text model; Tine's time also
has the making of patches, and the copy of those rows back to the host. It prints the medians.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from programs import BUILD, run_json

Config = dict[str, Any]
IMAGE_TOKEN = 100
STUB_LAYERS = 6  # enough for DeepStack, and for a layer of each type


def with_stub(config: Config) -> Config:
    text = config["text_config"] | {
        "num_hidden_layers": STUB_LAYERS,
        "vocab_size": 256,
        "vocab_size_per_layer_input": 256,
        "intermediate_size": 64,
        "moe_intermediate_size": 32,
        "num_kv_shared_layers": 0,
    }
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:STUB_LAYERS]
    dropped = ("quantization", "quantization_config", "audio_config")
    kept = {key: value for key, value in config.items() if key not in dropped}
    token = "image_token_index" if "image_token_index" in config else "image_token_id"
    return kept | {"text_config": text, token: IMAGE_TOKEN}


def processor_settings(config: Config) -> Config:
    """As the families publish them, as far as sizes go."""
    vision = config["vision_config"]
    if config["model_type"] == "gemma3":
        size = {"height": vision["image_size"], "width": vision["image_size"]}
        return {"image_processor_type": "Gemma3ImageProcessor", "size": size}
    if config["model_type"] == "gemma4":
        return {"image_processor_type": "Gemma4ImageProcessor"}
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": vision["patch_size"],
        "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
    }


def time_transformers(
    folder: Path, settings: Config, image: Image.Image, dtype: str, options: argparse.Namespace
) -> tuple[float, int]:
    """The median seconds, and the image's tokens."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(options.device):
        model = transformers.AutoModel.from_config(config, dtype=getattr(torch, dtype)).eval()
    processor = getattr(transformers, f"{settings['image_processor_type']}Pil")(**settings)
    made = processor(image, return_tensors="pt")
    names = {"pixel_values", "image_grid_thw", "image_position_ids"} & set(made)
    seconds = []
    for _ in range(1 + options.rounds):
        start = time.perf_counter()
        inputs = {name: made[name].to(options.device) for name in names}
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        with torch.inference_mode():
            rows = model.get_image_features(**inputs, return_dict=True).pooler_output[0]
        if options.device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), len(rows)


def time_tine(folder: Path, quantize: bool, options: argparse.Namespace) -> tuple[float, int]:
    words = [options.device, int(quantize), options.threads, folder / "image.png", IMAGE_TOKEN]
    result = run_json(BUILD / "tower_speed", folder, *words, options.rounds)
    assert result["runs"] == 1 + options.rounds
    return statistics.median(result["seconds"]), result["tokens"]


def row_for(path: Path, image: Image.Image, options: argparse.Namespace) -> list[str]:
    config = with_stub(json.loads(path.read_text()))
    settings = processor_settings(config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        image.save(folder / "image.png")
        results = [time_tine(folder, quantize, options) for quantize in (False, True)]
        results += [time_transformers(folder, settings, image, d, options) for d in options.dtypes]
    (tokens,) = {tokens for _, tokens in results}
    return [path.stem, str(tokens), *(f"{1000 * seconds:.1f}" for seconds, _ in results)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", nargs=2, type=int, default=[1024, 768], metavar=("W", "H"))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtypes", nargs="+", help="transformers'; default: the device's usual")
    options = parser.parse_args()
    options.dtypes = options.dtypes or ["bfloat16" if options.device == "cuda" else "float32"]
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)
    noise = np.random.default_rng(0).integers(256, size=(*options.size[::-1], 3), dtype=np.uint8)
    peers = [f"transformers {dtype}, ms" for dtype in options.dtypes]
    headings = ["tower", "tokens", "Tine, ms", "Tine int8, ms", *peers]
    print("|", " | ".join(headings), "|")
    print("|---|" + "---:|" * (len(headings) - 1))
    for path in options.configs:
        print("|", " | ".join(row_for(path, Image.fromarray(noise), options)), "|", flush=True)


if __name__ == "__main__":
    main()
