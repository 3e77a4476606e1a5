"""Random checkpoints with a vision tower, a tokenizer and a processor, and chats about images."""

import base64
import importlib.util
import io
import json
import sys

import numpy as np
from support import families
from support.checkpoints import SMALL, edit_tensors, make_checkpoint

# These follow the 256 bytes. The Gemmas' go by the Qwens' spelling too.
SPECIAL = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "boi_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "eoi_token": "<|vision_end|>",
}
IMAGE_TOKEN = 259
WRITTEN = {
    "Qwen3VL": "<|vision_start|><|image_pad|><|vision_end|>",
    "Gemma3": "<|vision_start|>",
    "Gemma4": "<|image_pad|>",
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
LONG = {"max_position_embeddings": 2048}
SIZES = {"hidden_size": 72, "intermediate_size": 52}


def qwen(text, **vision):
    tower = SIZES | {"depth": 3, "num_heads": 3, "patch_size": 4, "num_position_embeddings": 36}
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text | LONG,
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]} | vision,
        "image_token_id": IMAGE_TOKEN,
    }


def gemma3(text, tokens=49, **vision):
    tower = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 4, "vision_use_head": False}
    return {
        "model_type": "gemma3",
        "text_config": text | LONG,
        "vision_config": tower | {"patch_size": 4, "image_size": 56} | vision,
        "image_token_index": IMAGE_TOKEN,
        "mm_tokens_per_image": tokens,
    }


def gemma4(text, **vision):
    tower = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    tower |= {"head_dim": 20, "patch_size": 4, "position_embedding_size": 210}
    return {
        "model_type": "gemma4",
        "text_config": text | LONG,
        "vision_config": tower | vision,
        "image_token_id": IMAGE_TOKEN,
    }


def with_axes(text, sections, key="rope_parameters"):
    return text | {key: {"rope_type": "default", "rope_theta": 50, "mrope_section": sections}}


QWEN3_VL = with_axes({"model_type": "qwen3_vl_text", **SMALL, "head_dim": 32}, [7, 5, 4])
QWEN3_VL_MOE = with_axes(
    {"model_type": "qwen3_vl_moe_text", **SMALL, **families.EXPERTS, "head_dim": 32},
    [6, 5, 5],
    "rope_scaling",
)
SEES_AHEAD = {"use_bidirectional_attention": "vision"}


def processor_settings(config):
    """The processor's name, and its image processor's settings."""
    vision = config["vision_config"]
    if config["model_type"] == "gemma3":
        size = {"height": vision["image_size"], "width": vision["image_size"]}
        return "Gemma3", {"image_processor_type": "Gemma3ImageProcessor", "size": size}
    patch = {"patch_size": vision["patch_size"]}
    if config["model_type"] == "gemma4":
        tokens = {"max_soft_tokens": config.get("vision_soft_tokens_per_image", 70)}
        return "Gemma4", {"image_processor_type": "Gemma4ImageProcessor", **patch, **tokens}
    size = {"shortest_edge": 256, "longest_edge": 1 << 24}
    return "Qwen3VL", {"image_processor_type": "Qwen2VLImageProcessor", **patch, "size": size}


def write_companions(folder, config):
    """The files of the tokenizer, the template and the processor."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    name, settings = processor_settings(config)
    whole = {"image_seq_length": config.get("mm_tokens_per_image", 280)}
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", WRITTEN[name]))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text(json.dumps(whole))


def settle_tower(tensors):
    """Gives a marked effect to the tower's tensors that `randomise` passes over or misjudges."""
    import torch

    generator = torch.Generator().manual_seed(1)
    for name, tensor in sorted(tensors.items()):
        noise = torch.randn(tensor.shape, generator=generator)
        sign = -1 if name.endswith("_min") else 1
        if name.endswith(("input_min", "input_max")):  # alike where modules share their input
            values = noise * 0 + sign * (1.4 + 0.2 * sign)
        elif name.endswith(("output_min", "output_max")):
            values = sign * (1.2 + 0.2 * noise)
        elif name.endswith(("std_bias", "std_scale")):
            values = 1 + (5 if name.endswith("bias") else 0.3) * noise
        elif name.endswith(("patch_embed.proj.weight", "patch_embedding.weight")):
            values = noise / noise[0].numel() ** 0.5
        elif "pos_embed" in name or "position_embedding" in name:
            values = noise / 2
        else:
            continue
        tensor.copy_(values)
    return tensors


def make_tower_checkpoint(folder, config):
    make_checkpoint(folder, config)
    edit_tensors(folder, settle_tower)
    write_companions(folder, config)
    return folder


def load_processor(folder):
    """Transformers' own, less its parts for video and sound, which need other packages."""
    import transformers
    from transformers.models.gemma4 import image_processing_pil_gemma4 as by_pillow

    if not importlib.util.find_spec("torchvision"):  # Gemma 4's imports two names that both have
        sys.modules[by_pillow.__name__.replace("_pil_", "_")] = by_pillow
    config = json.loads((folder / "config.json").read_text())
    name, settings = processor_settings(config)
    kind = getattr(transformers, f"{name}Processor")
    kind = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    unused = dict.fromkeys(["audio_token", "boa_token", "eoa_token", "pad_token"], "<unused>")
    parts = {
        "image_processor": getattr(transformers, f"{settings['image_processor_type']}Pil")(
            **settings
        ),
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), **SPECIAL, **unused
        ),
        "chat_template": (folder / "chat_template.jinja").read_text(),
    }
    if name == "Gemma3":
        return kind(**parts, image_seq_length=config["mm_tokens_per_image"])
    absent = ["video_processor", "feature_extractor"] if name == "Gemma4" else ["video_processor"]
    return kind(**parts, **dict.fromkeys(absent))


def picture_file(width, height, kind="PNG"):
    """A file of coarse noise, so that blocks of patches differ."""
    from PIL import Image

    random = np.random.default_rng([width, height])
    coarse = Image.fromarray(random.integers(256, size=(7, 9, 3), dtype=np.uint8))
    file = io.BytesIO()
    coarse.resize((width, height), Image.Resampling.BICUBIC).save(file, kind)
    return file.getvalue()


def picture(width, height, kind="PNG"):
    """Such a file, as a part of a message."""
    data = base64.b64encode(picture_file(width, height, kind)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind.lower()};base64,{data}"}}


def message(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def processed(folder, messages):
    """The model's inputs for a chat, by transformers' processor."""
    from transformers.image_utils import load_image

    processor = load_processor(folder)
    images = [
        load_image(part["image_url"]["url"])
        for turn in messages
        for part in turn["content"]
        if "image_url" in part
    ]
    bare = [
        message(turn["role"], *(part.get("text", {"type": "image"}) for part in turn["content"]))
        for turn in messages
    ]
    text = processor.apply_chat_template(bare, add_generation_prompt=True)
    return processor(text=[text], images=[images], return_tensors="pt")
