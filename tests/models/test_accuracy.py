"""Each family's logits against transformers, at every position, through prefill and decode."""

import shutil

import pytest
from support.checkpoints import SMALL, edit_json, make_checkpoint, randomise, torch_device
from support.containers import write_four_bits
from support.families import corpus_config
from support.locations import CHAT_MODEL, download, needs_corpus
from support.logits import DEVICES, Reference, Script, mixed_script, random_tokens, targets_of

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
GPT2 = {"model_type": "gpt2", "vocab_size": 331, "n_embd": 90, "n_head": 5, "n_layer": 3}


def small(family, **fields):
    return {"model_type": family, **SMALL, **fields}


def longrope(pairs, **fields):
    short = [1 + 0.1 * pair for pair in range(pairs)]
    return {"short_factor": short, "long_factor": [2 + pair for pair in range(pairs)], **fields}


# name: (config.json, stored type, shard size). Scripts run to 200 tokens, past each window and
# each original length; their second sequence stays within LongRoPE's.
CASES = {
    "llama": (small("llama", rms_norm_eps=1e-3), "bfloat16", "10GB"),
    "llama-biases-linear": (
        small(
            "llama",
            attention_bias=True,
            mlp_bias=True,
            hidden_act="gelu",
            num_key_value_heads=None,
            rope_scaling={"type": "linear", "factor": 2.5},
        ),
        "float16",
        "100KB",
    ),
    "llama3-old-spelling": (
        small("llama", head_dim=64, tie_word_embeddings=True, rope_theta=5e5, rope_scaling=LLAMA3),
        "bfloat16",
        "10GB",
    ),
    "llama3-new-spelling": (
        small("llama", rope_parameters={**LLAMA3, "rope_theta": 500.0}),
        "float32",
        "200KB",
    ),
    "mistral-window": (small("mistral", sliding_window=37, head_dim=22), "bfloat16", "10GB"),
    "mistral-no-window": (
        small("mistral", sliding_window=None, num_key_value_heads=1),
        "float16",
        "10GB",
    ),
    "qwen2-unused-window-yarn": (
        small(
            "qwen2", sliding_window=16, max_window_layers=0, rope_scaling={"type": "yarn", **YARN}
        ),
        "bfloat16",
        "10GB",
    ),
    "qwen2-late-window": (
        small("qwen2", use_sliding_window=True, sliding_window=16, max_window_layers=2),
        "float32",
        "10GB",
    ),
    "qwen3": (small("qwen3", tie_word_embeddings=True, rope_theta=1e6), "bfloat16", "10GB"),
    "qwen3-layer-types-yarn": (
        small(
            "qwen3",
            head_dim=24,
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=70,
            layer_types=["sliding_attention", "full_attention", "sliding_attention"],
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "beta_fast": 8,
                "beta_slow": 2,
                "mscale": 1.5,
                "mscale_all_dim": 0.5,
                "truncate": False,
                **YARN,
            },
        ),
        "bfloat16",
        "10GB",
    ),
    "phi3-window": (small("phi3", sliding_window=50), "bfloat16", "10GB"),
    "phi3-longrope": (
        small(
            "phi3", original_max_position_embeddings=64, rope_scaling=longrope(7, type="longrope")
        ),
        "bfloat16",
        "10GB",
    ),
    "phi3-partial-longrope": (
        small(
            "phi3",
            hidden_size=96,
            partial_rotary_factor=0.75,
            tie_word_embeddings=True,
            original_max_position_embeddings=100,
            rope_parameters=longrope(6, rope_type="longrope", attention_factor=1.3),
        ),
        "float16",
        "10GB",
    ),
    "gpt2": ({**GPT2, "n_positions": 200}, "float32", "10GB"),
    "gpt2-scaled-by-layer": (
        {
            **GPT2,
            "n_inner": 77,
            "activation_function": "relu",
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
        },
        "bfloat16",
        "100KB",
    ),
}


def small_script():
    return mixed_script(random_tokens(330, 200, 1), random_tokens(330, 40, 2))


@pytest.fixture(scope="module", params=CASES)
def reference(request, tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp(request.param), *CASES[request.param])
    return Reference(folder, small_script())


@pytest.mark.parametrize("device", DEVICES)
def test_family(reference, device):
    reference.check(device)


@pytest.mark.parametrize("device", DEVICES)
def test_text_model_inside_a_multimodal_one(tmp_path, device):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    targets_of(device)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = LlavaConfig(
        text_config=small("llama", rope_scaling=dict(LLAMA3)),
        vision_config={**vision, "model_type": "clip_vision_model", "num_attention_heads": 1},
        image_token_index=330,
    )
    model = LlavaForConditionalGeneration(config)
    randomise(model, 0)
    model.bfloat16().save_pretrained(tmp_path)
    Reference(tmp_path, small_script()).check(device)


def test_rotary_parameters_by_layer_type(tmp_path):
    """transformers' Qwen3 cannot read these, so the oracle has the same ones spelt flat."""
    config = CASES["qwen3-layer-types-yarn"][0] | {"layer_types": ["sliding_attention"] * 3}
    reference = Reference(make_checkpoint(tmp_path, config), small_script())
    by_type = {
        "full_attention": {"rope_theta": 7.0},
        "sliding_attention": config["rope_parameters"],
    }
    edit_json(tmp_path / "config.json", rope_parameters=by_type)
    reference.check("ref")


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    make_checkpoint(tmp_path, small("llama"))
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    Reference(tmp_path, small_script()).check("ref")


def test_the_bound_can_fail(tmp_path):
    reference = Reference(make_checkpoint(tmp_path, CASES["mistral-window"][0]), small_script())
    edit_json(tmp_path / "config.json", sliding_window=38)
    for device in ["ref", "cpu"]:
        with pytest.raises(AssertionError, match="of the bound"):
            reference.check(device)


TEXT = """The ferry left Kraków Street at 07:45, twelve minutes late, with 214 passengers, three
bicycles and a crate of lemons on board. "We'll make it up on the straight," said the pilot.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    return (ordered[middle] + ordered[~middle]) / 2

Il pleuvait sur le port, et personne ne regardait la mer. 港には雨が降っていた。"""


@pytest.fixture(scope="module", params=[CHAT_MODEL, "openai-community/gpt2"])
def real_reference(request):
    from tokenizers import Tokenizer

    folder = download(request.param)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    return Reference(folder, mixed_script(tokens, tokens[40:60]))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_real_model(real_reference, device):
    real_reference.check(device)


PREFILL_CHUNK = 2048


def benchmarked_script(prompt, batch):
    """The steps of `tine bench`: prompts in whole chunks, with one output each, then decode."""
    sequences = [random_tokens(150000, prompt + 6, seed) for seed in range(batch)]
    chunks = [min(PREFILL_CHUNK, prompt - start) for start in range(0, prompt, PREFILL_CHUNK)]
    steps = [[(index, rows, 1)] for index in range(batch) for rows in chunks]
    return Script(sequences, steps + [[(index, 1, 1) for index in range(batch)]] * 6)


@needs_corpus
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "weights", "device", "sizes"),  # each size is a prompt's length and a batch
    [
        ("Qwen--Qwen3-0.6B", "bf16", "cpu", [(512, 1)]),
        ("Qwen--Qwen3-0.6B", "bf16", "cuda", [(2048, 1), (2048, 8)]),
        ("Qwen--Qwen3-4B", "bf16", "cuda", [(2048, 1), (2048, 32), (32768, 1)]),
        ("Qwen--Qwen3-4B", "4-bit", "cuda", [(2048, 1)]),
    ],
)
def test_benchmarked_plans_at_real_widths(tmp_path, model, weights, device, sizes):
    targets_of(device)
    config = corpus_config(model) | {"num_hidden_layers": 2}
    make_checkpoint(tmp_path, config, device=torch_device())
    folder = tmp_path
    if weights == "4-bit":
        folder = tmp_path / weights
        write_four_bits(tmp_path, folder)
    for prompt, batch in sizes:
        Reference(folder, benchmarked_script(prompt, batch)).check(device)
    shutil.rmtree(tmp_path)
