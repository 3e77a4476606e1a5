"""Where images go in each kind of prompt, against transformers' processors and by hand."""

import base64
import json
import subprocess

import pytest
from drawings import drawing, image_part, raw_png, saved
from support.locations import BUILD, CORPUS, needs_corpus
from tokenizers import Tokenizer, decoders, models

GEMMA3 = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
GEMMA3 |= {"image_token": "<image_soft_token>"}
GEMMA4 = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA4 |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
QWEN_SIZES = {"patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
# By processor: the tokens that its tokenizer names, its placeholder, and its settings.
FAMILIES = {
    "Qwen2VL": ({}, "<|image_pad|>", QWEN_SIZES),
    "Gemma3": (GEMMA3, "<start_of_image>", {}),
    "Gemma4": (GEMMA4, "<|image|>", {"max_soft_tokens": 70}),
}
TEMPLATE = """{% for m in messages %}<s>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
{% if part.type == 'text' %}{{ part.text }}{% elif m.role == 'user' %}PLACEHOLDER{% endif %}\
{% endfor %}{% endif %}{% endfor %}<s>"""
SMALL, WIDE = saved(drawing(16, 8)), saved(drawing(24, 16), "JPEG")


def checkpoint(folder, family, template=None):
    """Its tokens are letters, but newlines merge, as Gemma's do."""
    named, placeholder, settings = FAMILIES[family]
    merges = [("\n", "\n"), ("\n\n", "\n"), ("\n\n", "\n\n")]
    pieces = [chr(code) for code in range(128)] + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.decoder = decoders.Fuse()
    others = ["<s>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
    tokenizer.add_special_tokens([*others, *named.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    images = {"image_processor_type": f"{family}ImageProcessor"} | settings
    files = {
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "pad_token": "<s>",
            "extra_special_tokens": named,
        },
        "processor_config.json": {"image_processor": images, "image_seq_length": 3},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    template = template or TEMPLATE.replace("PLACEHOLDER", placeholder)
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def encode(folder, images=(), most_pixels=1000, **prompt):
    """`images` are pairs of a file and its message."""
    for i, (data, _) in enumerate(images):
        (folder / str(i)).write_bytes(data)
    request = prompt | {"images": [(str(folder / str(i)), at) for i, (_, at) in enumerate(images)]}
    words = [BUILD / "prompt_driver", folder, str(most_pixels), json.dumps(request)]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def tokenize(folder, messages, *options):
    words = [BUILD / "tine", "tokenize", folder, "--chat", *options]
    request = json.dumps({"messages": messages})
    return subprocess.run(words, input=request, capture_output=True, text=True)


def text(words):
    return {"type": "text", "text": words}


def chat(*parts, role="user"):
    return json.dumps({"messages": [{"role": role, "content": parts}]})


def their_processor(folder, family):
    import transformers

    kinds = {"Qwen2VL": "Qwen3VL", "Gemma3": "Gemma3", "Gemma4": "Gemma4"}

    class WithoutVideo(getattr(transformers, f"{kinds[family]}Processor")):
        def check_argument_for_proper_class(self, *_):
            """A video processor would need torchvision."""

    absent = {"Qwen2VL": ["video_processor"], "Gemma4": ["video_processor", "feature_extractor"]}
    images = getattr(transformers, f"{family}ImageProcessorPil")
    return WithoutVideo(
        image_processor=images(**FAMILIES[family][2]),
        tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        chat_template=(folder / "chat_template.jinja").read_text(),
        **dict.fromkeys(absent.get(family, [])),
        **({"image_seq_length": 3} if family == "Gemma3" else {}),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "template"),
    [(family, None) for family in FAMILIES]
    + [
        pytest.param(*case, marks=needs_corpus)
        for case in [
            ("Qwen2VL", "Qwen--Qwen3-VL-2B-Instruct"),
            ("Qwen2VL", "Qwen--Qwen3.5-4B"),
            ("Qwen2VL", "Qwen--Qwen3.6-35B-A3B"),
            ("Gemma3", "google--gemma-3-4b-it"),
            ("Gemma4", "google--gemma-4-E2B-it"),
        ]
    ],
)
def test_the_ids_are_the_processors(tmp_path, family, template):
    if family == "Gemma4":
        pytest.importorskip("torchvision", reason="Gemma 4's processor needs torchvision")
    source = template and (CORPUS / "templates" / f"{template}.jinja").read_text()
    checkpoint(tmp_path, family, source)
    first, second, third = (image_part(data) for data in (SMALL, WIDE, saved(drawing(9, 40))))
    messages = [
        {"role": "user", "content": [first, second, text("\nWhich?")]},
        {"role": "assistant", "content": [text("Both.")]},
        {"role": "user", "content": [text("And\n"), third]},
    ]
    ours = json.loads(tokenize(tmp_path, messages).stdout)
    theirs = their_processor(tmp_path, family).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True
    )
    assert ours["tokens"] == list(theirs["input_ids"][0])


@pytest.mark.slow
def test_tokenize_scales_images_down_if_that_is_asked(tmp_path):
    checkpoint(tmp_path, "Qwen2VL")
    messages = [{"role": "user", "content": [image_part(saved(drawing(40, 24))), text("a")]}]
    ours = json.loads(tokenize(tmp_path, messages, "--max-image-tokens", "7").stdout)
    processor = their_processor(tmp_path, "Qwen2VL")
    processor.image_processor.size["longest_edge"] = 7 * 8 * 8
    theirs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True
    )
    assert ours["tokens"] == list(theirs["input_ids"][0])
    assert ours["tokens"].count(PAD) == 3 * 2


@pytest.mark.parametrize(
    ("family", "runs"),
    [
        ("Qwen2VL", ["<|image_pad|>" * count for count in (2, 6)]),
        ("Gemma3", [f"\n\n<start_of_image>{'<image_soft_token>' * 3}<end_of_image>\n\n"] * 2),
        ("Gemma4", [f"<|image>{'<|image|>' * count}<image|>" for count in (55, 60)]),
    ],
)
def test_every_kind_of_prompt_gives_the_same(tmp_path, family, runs):
    tokenizer = checkpoint(tmp_path, family)
    named, placeholder, _ = FAMILIES[family]
    layout = "<s>user\n{}a<s>assistant\nb<s>user\n{}c<s>"
    expected = tokenizer.encode(layout.format(*runs)).ids
    token = tokenizer.token_to_id(named.get("image_token", placeholder))
    starts = [at for at, id in enumerate(expected) if id == token != expected[at - 1]]
    single = [id for at, id in enumerate(expected) if id != token or at in starts]
    turns = [
        {"role": "user", "content": [{"type": "image"}, text("a")]},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": [image_part(WIDE), text("c")]},
    ]
    images = [(SMALL, 0), (WIDE, 2)]
    results = [
        encode(tmp_path, images, messages=[("user", "a"), ("assistant", "b"), ("user", "c")]),
        encode(tmp_path, images[:1], chat_json=json.dumps({"messages": turns})),
        encode(tmp_path, images, text=layout.format(placeholder, placeholder)),
        encode(tmp_path, images, tokens=expected),
        encode(tmp_path, images, tokens=single),
    ]
    for result in results:
        assert result["tokens"] == expected
        assert [(start, size) for start, _, size in result["runs"]] == [
            (starts[0], len(SMALL)),
            (starts[1], len(WIDE)),
        ]
        assert sum(count for _, count, _ in result["runs"]) == expected.count(token)
    # A later chat may differ from just after an image, where its question starts.
    a, c = expected.index(ord("a")), expected.index(ord("c"))
    assert sorted(results[0]["boundaries"]) == [a, a + 1, c, c + 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_typed_placeholder_stays_text(tmp_path, family):
    checkpoint(tmp_path, family)
    named, placeholder, _ = FAMILIES[family]
    typed = f"{placeholder} {named.get('image_token')}"
    result = encode(tmp_path, [(SMALL, 0)], messages=[("user", typed)])
    assert len(result["runs"]) == 1
    assert result["tokens"][-len(typed) - 1 : -1] == list(typed.encode())


def test_the_ways_to_write_a_data_url(tmp_path):
    checkpoint(tmp_path, "Qwen2VL")
    for data in [WIDE, WIDE + b"\0", WIDE + b"\0\0"]:
        urls = [
            "data:;base64," + base64.b64encode(data).decode(),
            "DATA:image/gif;name=a;BASE64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
            "data:image/jpeg;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        ]
        parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
        parts.append({"type": "image_url", "image_url": urls[0]})
        runs = encode(tmp_path, chat_json=chat(*parts))["runs"]
        assert [run[1:] for run in runs] == [[6, len(data)]] * 4


def test_a_part_is_what_it_holds(tmp_path):
    """As in Qwen's templates, which look at a part's keys."""
    template = """{% for part in messages[0].content %}\
{{ '<|image_pad|>' if 'image_url' in part or part.type == 'image' else part.text }}{% endfor %}"""
    checkpoint(tmp_path, "Qwen2VL", template)
    untyped = {"image_url": image_part(SMALL)["image_url"]}
    dumped = {"image_url": None, "type": "text", "text": "a"}
    result = encode(tmp_path, chat_json=chat(untyped, dumped))
    assert result["tokens"] == [PAD, PAD, ord("a")]
    assert result["runs"] == [[0, 2, len(SMALL)]]


def at_url(url):
    return chat(text("a"), {"type": "image_url", "image_url": {"url": url}})


HELLO = [("user", "a"), ("user", "b")]
PAD = 134


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"chat_json": at_url("cat.png")}, "messages[0].content[1]: the URL must hold the image"),
        ({"chat_json": at_url("https://images.invalid/a;base64,AAAA")}, "fetches no URL"),
        ({"chat_json": at_url("data:image/png,AAAAAAAA")}, "must hold the image"),
        ({"chat_json": at_url("data:;base64,AA%A")}, "not base64: see byte 3"),
        ({"chat_json": at_url("data:;base64,")}, "the image is empty"),
        ({"chat_json": at_url(7)}, "it has no image"),
        ({"chat_json": chat({"type": "image"})}, "it has no image"),
        ({"chat_json": chat(text(None))}, "content[0].text: expected a string"),
        ({"chat_json": chat({"type": "input_audio"})}, 'of type "input_audio"'),
        ({"chat_json": chat({"image": "cat.png"})}, 'it has "image", but only'),
        ({"chat_json": chat(text("a") | {"video": "a.mp4"})}, 'it has "video", but only'),
        ({"chat_json": chat(image_part(SMALL) | text("a"))}, 'it has "image_url", but only'),
        ({"chat_json": chat({"type": "video", "text": "a"})}, 'of type "video"'),
        ({"chat_json": chat(image_part(SMALL), role="system")}, "the chat template wrote 0"),
        (
            {"chat_json": chat(image_part(raw_png(40, 26)))},
            "40 by 26 pixels, and the limit is 1000",
        ),
        ({"chat_json": chat(*[image_part(raw_png(8, 8))] * 257)}, "at most 256 images"),
        ({"chat_json": chat(text("a")), "images": [(SMALL, 0)]}, "images[0]: the chat has no"),
        ({"messages": HELLO, "images": [(SMALL, 2)]}, "images[0]: its message is 2"),
        ({"messages": HELLO, "images": [(SMALL, 1), (SMALL, 0)]}, "images[1]: its message is 0"),
        ({"messages": HELLO, "images": [(SMALL, 0), (b"a", 0)]}, "images[1]: the image is not"),
        ({"text": "<|image_pad|>" * 2, "images": [(SMALL, 0)]}, "the prompt has 2"),
        ({"tokens": [PAD] * 3, "images": [(SMALL, 0)]}, "takes 2 tokens, but its run in the"),
    ],
)
def test_refusals_say_why(tmp_path, prompt, cause):
    assert checkpoint(tmp_path, "Qwen2VL").token_to_id("<|image_pad|>") == PAD
    assert cause in encode(tmp_path, **prompt)["error"]


def test_tokenising_without_a_sound_processor(tmp_path):
    checkpoint(tmp_path, "Gemma3")
    messages = [{"role": "user", "content": [image_part(SMALL)]}]
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert "image_token does not name" in tokenize(tmp_path, messages).stderr
    assert tokenize(tmp_path, [{"role": "user", "content": "a"}]).returncode == 0
    (tmp_path / "processor_config.json").unlink()
    assert json.loads(tokenize(tmp_path, messages).stdout)["text"] == "<s>user\n<start_of_image><s>"
