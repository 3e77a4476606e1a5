"""Each tower against transformers, from image files to logits."""

import json
import re
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from support import containers, families, towers
from support.checkpoints import DEQUANTISED, edit_json, edit_tensors
from support.locations import BUILD
from support.logits import (
    DEVICES,
    MOST_DIVERGENCE,
    Reference,
    distances,
    divergences,
    load_oracle,
    targets_of,
)
from support.towers import IMAGE_TOKEN, SEES_AHEAD, gemma3, gemma4, message, picture, qwen

pytestmark = pytest.mark.slow

ANSWER = [77] * 6
CHAT = [
    message("user", "Which is it?", picture(97, 61), picture(30, 75, "JPEG"), "Look at both."),
    message("assistant", "The first."),
    message("user", "And ", picture(41, 8, "WEBP"), "this?"),
]
WHOLE_CODES = {"hidden_size": 96, "intermediate_size": 64}
CASES = {
    "qwen3_vl": qwen(towers.QWEN3_VL, deepstack_visual_indexes=[0, 1], **WHOLE_CODES),
    "qwen3_vl_moe": qwen(towers.QWEN3_VL_MOE, deepstack_visual_indexes=[1]),
    "qwen3_5": qwen(towers.with_axes(families.QWEN3_5, [2, 2, 1])),
    "qwen3_5_moe": qwen(families.QWEN3_5_MOE),
    "gemma3": gemma3(families.GEMMA3),
    "gemma4": gemma4(families.GEMMA4 | SEES_AHEAD, standardize=True),
    "gemma4_edge": gemma4(families.GEMMA4_SHARING | {"pad_token_id": 9}, use_clipped_linears=True),
}

WIDE = {"hidden_size": 1152, "intermediate_size": 4304}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16}
WIDE_TEXT = {"hidden_size": 2048, "intermediate_size": 1024, "num_hidden_layers": 2}
WIDE_TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
WIDE_GEMMA4 = families.GEMMA4 | WIDE_TEXT | {"sliding_window": 512, "global_head_dim": 512}
WIDE_GEMMA4["layer_types"] = [families.SLIDING, families.FULL]
REAL_GEMMA4 = {"patch_size": 16, "position_embedding_size": 10240}
ALL_TOKENS = {"vision_soft_tokens_per_image": 280}
REAL_CASES = {
    "real_qwen3_vl": qwen(
        towers.with_axes(towers.QWEN3_VL | WIDE_TEXT | {"head_dim": 128}, [24, 20, 20]),
        **WIDE,
        depth=1,
        num_heads=16,
        patch_size=16,
        num_position_embeddings=2304,
        deepstack_visual_indexes=[0],
    ),
    "real_gemma3": gemma3(
        families.GEMMA3 | WIDE_TEXT | {"sliding_window": 1024, "query_pre_attn_scalar": 256},
        256,
        **WIDE,
        num_attention_heads=16,
        patch_size=14,
        image_size=896,
    ),
    "real_gemma4": ALL_TOKENS
    | gemma4(WIDE_GEMMA4 | SEES_AHEAD, **WIDE, **HEADS, **REAL_GEMMA4, head_dim=72),
    "real_gemma4_edge": ALL_TOKENS
    | gemma4(
        WIDE_GEMMA4,
        **REAL_GEMMA4,
        hidden_size=768,
        intermediate_size=3072,
        num_attention_heads=12,
        num_key_value_heads=12,
        head_dim=64,
        use_clipped_linears=True,
    ),
}
REAL_CHAT = [message("user", picture(290, 170), "What is in this picture, and where?")]


class Conversation(Reference):
    """What transformers makes of a chat and its answer, wherever text is to be predicted."""

    def __init__(self, folder, chat, routed=False):
        self.chat = chat
        self.routed = routed
        inputs = towers.processed(folder, chat)
        tokens = inputs["input_ids"][0].tolist() + ANSWER
        self.positions = [i for i, token in enumerate(tokens[1:]) if token != IMAGE_TOKEN]
        self.script = SimpleNamespace(
            wanted=lambda: [(0, position) for position in self.positions],
            kinds=lambda: np.array(["prefill"] * len(self.positions)),
        )
        self.exact = self.oracle(folder, inputs, "float32")
        self.rounded_error = distances(self.oracle(folder, inputs, "bfloat16"), self.exact)

    def oracle(self, folder, inputs, dtype):
        import torch

        model = load_oracle(folder, dtype)
        inputs = {key: value for key, value in inputs.items() if key != "attention_mask"}
        for key in {"input_ids", "token_type_ids", "mm_token_type_ids"} & set(inputs):
            answer = torch.tensor([ANSWER]) * (key == "input_ids")
            inputs[key] = torch.cat([inputs[key], answer], dim=1)
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        output = model(**{key: value.to(model.device) for key, value in inputs.items()})
        return output.logits[0, self.positions].float().cpu().numpy()

    def logits(self, folder, device, scratch, prefill_chunk=0, quantize=0):
        """Those of a cold run, and the same with the last ones from a second, cached run."""
        script = {"chat": json.dumps({"messages": self.chat}), "token": ANSWER[0]}
        script |= {"max_tokens": len(ANSWER), "prefill_chunk": prefill_chunk, "quantize": quantize}
        (scratch / "script.json").write_text(json.dumps(script))
        command = [BUILD / "dump_answers", folder, device, scratch / "script.json", scratch / "out"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        cold, cached = map(json.loads, done.stdout.splitlines())
        images = sum("image_url" in part for turn in self.chat for part in turn["content"])
        assert cold["positions"] == self.positions
        assert cached["positions"] == self.positions[-len(ANSWER) :]
        assert cold["tower_runs"] == cached["tower_runs"] == images
        assert cached["cached"] > 0
        rows = np.fromfile(scratch / "out", np.float32).reshape(-1, self.exact.shape[1])
        first, again = np.split(rows, [len(self.positions)])
        return first, np.concatenate([first[: -len(again)], again])

    def check_answers(self, folder, device, scratch, **options):
        for logits in self.logits(folder, device, scratch, **options):
            shares = self.shares(device, distances(logits, self.exact))
            worst = max(shares, key=shares.get)
            print(f"{device}: the error is {shares[worst]:.2f} of the bound at {worst}")
            assert all(share <= 1 for share in shares.values())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a case's folder and conversation, which are made on first use."""
    kept = {}

    def get(name):
        if name not in kept:
            config = (CASES | REAL_CASES)[name]
            folder = towers.make_tower_checkpoint(tmp_path_factory.mktemp(name), config)
            chat = CHAT if name in CASES else REAL_CHAT
            kept[name] = folder, Conversation(folder, chat, families.is_routed(config))
        return kept[name]

    return get


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_logits(made, tmp_path, name, device):
    targets_of(device)
    folder, conversation = made(name)
    for chunk in (0, 19):
        conversation.check_answers(folder, device, tmp_path, prefill_chunk=chunk)


@pytest.mark.parametrize(
    ("name", "device"), [("real_qwen3_vl", "cpu"), *((name, "cuda") for name in REAL_CASES)]
)
def test_logits_at_real_widths(made, tmp_path, name, device):
    targets_of(device)
    folder, conversation = made(name)
    conversation.check_answers(folder, device, tmp_path)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_tower_grows_for_a_larger_image(made, tmp_path, device):
    """It starts with room for 4,096 patches."""
    targets_of(device)
    folder, _ = made("qwen3_5")
    chat = [message("user", picture(20, 20), picture(272, 248), "Which is larger?")]
    Conversation(folder, chat).check_answers(folder, device, tmp_path)


def copy_of(made, name, tmp_path):
    folder, conversation = made(name)
    return shutil.copytree(folder, tmp_path / "copy"), conversation


def inspect(folder, *options):
    command = [BUILD / "tine", "inspect", folder, "--json", "--device", "cpu", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def as_mlx(tensors):
    """mlx-vlm's names, and its convolutions, which have their channels last."""
    return {
        re.sub(r"^(model\.)?visual\.", "vision_tower.", name): (
            tensor.movedim(1, -1).contiguous() if tensor.dim() > 3 else tensor
        )
        for name, tensor in tensors.items()
    }


def with_experts_turned(tensors):
    """The layout that transformers did not save: it takes either."""
    return {
        name: tensor.mT.contiguous() if tensor.dim() == 3 else tensor
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize(
    ("name", "edit"),
    [("qwen3_5", as_mlx), ("gemma3", as_mlx), ("qwen3_vl_moe", with_experts_turned)],
)
def test_other_layouts(made, tmp_path, name, edit):
    folder, conversation = copy_of(made, name, tmp_path)
    edit_tensors(folder, edit)
    conversation.check_answers(folder, "ref", tmp_path)


def test_a_quantised_tower(made, tmp_path):
    """In MLX's container, whose converter may take the table of positions too."""
    import torch

    def pack(_, weight):
        groups = torch.arange(weight.shape[1]) // 32
        codes, zeros, scales, _ = containers.round_groups(weight, groups, 4, symmetric=False)
        biases = (-zeros * scales).half()
        words = containers.words_of(codes, 4).view(torch.uint32)
        decoded = codes * scales[:, groups].float() + biases[:, groups].float()
        return {".weight": words, ".scales": scales, ".biases": biases}, decoded

    folder, _ = copy_of(made, "qwen3_vl", tmp_path)
    before = inspect(folder)["tower_weight_bytes"]
    chosen = re.compile(r"visual.*(qkv|attn\.proj|fc\d|pos_embed)\.weight")
    containers.rewrite(made("qwen3_vl")[0], folder, {"bits": 4, "group_size": 32}, pack, chosen)
    assert inspect(folder)["tower_weight_bytes"] < before / 2
    assert (folder / DEQUANTISED).is_dir()
    Conversation(folder, CHAT).check_answers(folder, "ref", tmp_path)


@pytest.mark.parametrize("device", DEVICES)
def test_quantize_takes_the_tower_to_8_bits(made, tmp_path, device):
    targets_of(device)
    folder, conversation = made("qwen3_vl")
    floats, eight, four = (
        inspect(folder, *options)["tower_weight_bytes"]
        for options in ([], ["--quantize", "int8"], ["--quantize", "int4"])
    )
    assert four == eight < 0.6 * floats
    logits, _ = conversation.logits(folder, device, tmp_path, quantize=1)
    assert divergences(logits, conversation.exact).mean() < MOST_DIVERGENCE


def without(pattern):
    def edit(tensors):
        return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}

    return lambda folder: edit_tensors(folder, edit)


def doubled(pattern):
    def edit(tensors):
        return {name: tensor * (1 + (pattern in name)) for name, tensor in tensors.items()}

    return lambda folder: edit_tensors(folder, edit)


def with_vision(**changes):
    def edit(folder):
        vision = json.loads((folder / "config.json").read_text())["vision_config"]
        edit_json(folder / "config.json", vision_config=vision | changes)

    return edit


def with_processor(**changes):
    return lambda folder: edit_json(folder / "preprocessor_config.json", **changes)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("qwen3_vl", without("visual"), "none of the vision tower's tensors"),
        ("qwen3_vl", without(r"blocks\.1\.norm2\.bias"), "blocks.1.norm2.bias is missing"),
        ("qwen3_vl", with_vision(depth=2), "blocks.2.attn.proj.bias is left unused"),
        ("qwen3_vl", with_vision(hidden_act="mish"), 'vision_config.hidden_act "mish" is not'),
        ("qwen3_vl", with_processor(patch_size=8), "patches of 8 pixels"),
        ("gemma3", with_processor(size={"height": 9, "width": 9}), "49 tokens of 9 by 9"),
        ("gemma3", lambda folder: (folder / "preprocessor_config.json").unlink(), "has no prep"),
        ("gemma4_edge", doubled("k_proj.input_max"), "clip the input that they share"),
    ],
)
def test_a_model_with_an_unusable_tower_serves_text(made, tmp_path, name, damage, cause):
    def run(folder, *words):
        options = ["--device", "ref", "--max-tokens", "8", "--temperature", "0"]
        command = [BUILD / "tine", "run", folder, *words, *options]
        return subprocess.run(command, capture_output=True, text=True, errors="replace")

    folder, _ = copy_of(made, name, tmp_path)
    damage(folder)
    assert cause in inspect(folder)["why_no_images"]
    text = run(folder, "Hello", "--raw")
    assert (text.returncode, text.stdout) == (0, run(made(name)[0], "Hello", "--raw").stdout)
    (tmp_path / "a.png").write_bytes(towers.picture_file(9, 9))
    refused = run(folder, "What?", "--image", tmp_path / "a.png")
    assert refused.returncode != 0 and cause in refused.stderr
