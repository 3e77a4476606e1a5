"""Images in chats, on a model with a tower and on one without."""

import base64
import json

import pytest
from support import towers
from support.towers import message, picture, picture_file
from tine_server import Server

CONFIG = towers.qwen(towers.QWEN3_VL, deepstack_visual_indexes=[1])
GREEDY = {"temperature": 0, "logprobs": True, "max_tokens": 2}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    towers.write_companions(folder, CONFIG)
    limits = ("--max-image-pixels", 20_000, "--max-image-tokens", 24)
    with Server(tmp_path_factory.mktemp("home"), folder, "--random-weights", *limits) as running:
        yield running


def inline(data):
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def logprobs(server, *parts, **options):
    reply = server.chat(messages=[message("user", *parts)], **GREEDY, **options)
    return [entry["logprob"] for entry in reply.json["choices"][0]["logprobs"]["content"]]


def test_tokenize_and_usage_count_what_the_model_sees(seeing):
    messages = [
        message("user", picture(32, 16, "JPEG"), "a <|image_pad|>", picture(16, 24, "WEBP")),
        message("assistant", "b"),
        message("user", picture(128, 48)),
    ]
    answer = seeing.client.chat.completions.create(
        model="any", messages=messages, max_tokens=1, extra_body={"return_token_ids": True}
    )
    tokens = seeing.ask("/tokenize", {"messages": messages}).json["tokens"]
    assert tokens.count(towers.IMAGE_TOKEN) == 4 * 2 + 2 * 3 + 24
    assert (answer.usage.prompt_tokens, answer.prompt_token_ids) == (len(tokens), tokens)


def test_the_answer_follows_the_pixels_and_not_the_file(seeing):
    alone = {"cache_prompt": False}
    first = logprobs(seeing, picture(32, 16), "a", **alone)
    assert logprobs(seeing, inline(picture_file(32, 16) + b"\0"), "a", **alone) == first
    assert logprobs(seeing, picture(31, 16), "a", **alone) != first


def test_a_body_the_size_of_several_photos(seeing):
    padded = inline(picture_file(16, 16, "JPEG") + bytes(13 << 20))
    assert seeing.chat(messages=[message("user", padded)], max_tokens=1).status == 200


def test_bad_images_get_a_400_and_the_next_request_works(seeing, tmp_path):
    whole = picture_file(40, 40)
    (tmp_path / "a.png").write_bytes(whole)
    urls = [f"{seeing.url}/health", f"file://{tmp_path}/a.png", f"{tmp_path}/a.png"]
    cases = [({"type": "image_url", "image_url": {"url": url}}, "fetches no URL") for url in urls]
    cases += [
        (inline(whole[: len(whole) // 2]), "the PNG file cannot be read"),
        (inline(picture_file(200, 101)[:50]), "200 by 101 pixels, and the limit is 20000"),
    ]
    for part, cause in cases:
        for stream in (False, True):
            reply = seeing.chat(messages=[message("user", "a", part)], stream=stream)
            assert reply.status == 400
            assert reply.error["message"].startswith("messages[0].content[1]: ")
            assert cause in reply.error["message"]
    assert "/health" not in seeing.log
    assert logprobs(seeing, inline(whole))


def test_a_model_of_text_says_so(server):
    reply = server.chat(messages=[message("user", picture(16, 16))])
    assert reply.status == 400
    assert "tower" in reply.error["message"]
