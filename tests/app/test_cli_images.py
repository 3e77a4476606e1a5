"""Image files on the command line and in a chat."""

import pytest
from support import towers
from test_cli_run import prompt_length, say

BRIEFLY = ("--json", "--max-tokens", 1, "--temperature", 0, "--logprobs", 0, "--tuning", "off")
FRAME = 2  # the tokens around an image's own


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    config = towers.qwen(towers.QWEN3_VL, deepstack_visual_indexes=[1])
    return towers.make_tower_checkpoint(tmp_path_factory.mktemp("seeing"), config)


@pytest.fixture(autouse=True)
def photos(tine):
    wide = towers.picture_file(32, 16, "JPEG")
    files = {"wide.jpg": wide, "l'été 2.webp": towers.picture_file(16, 24, "WEBP")}
    for name, data in (files | {"cut.jpg": wide[:-40]}).items():
        (tine.home / name).write_bytes(data)


@pytest.mark.slow
def test_images_go_before_the_prompt_in_order(tine, seeing):
    images = ("--image", "wide.jpg", "--image", "l'été 2.webp")
    chat = tine.lines("run", seeing, "--system", "s", *images, *BRIEFLY, feed=b"hi\n")
    text = f"<s>system:s</s><s>user:{towers.WRITTEN['Qwen3VL'] * 2}hi</s><s>assistant:"
    assert tine.lines("run", seeing, text, "--raw", *images, *BRIEFLY) == chat
    assert tine.lines("run", seeing, text, "--raw", *images[2:], *images[:2], *BRIEFLY) != chat
    cut = tine.fails("run", seeing, "hi", *images, "--image", "cut.jpg", *BRIEFLY)
    assert "cut.jpg: the JPEG file cannot be read" in cut


@pytest.mark.slow
def test_a_chat_takes_images_in_any_turn(tine, seeing):
    silent = ("--logit-bias", "257=1000")
    with tine.on_terminal("run", seeing, "--image", "wide.jpg", *BRIEFLY, *silent) as terminal:
        terminal.until("> ")
        first = prompt_length(say(terminal, "a"))
        assert "No such file" in say(terminal, "/image none.png")
        say(terminal, "/image cut.jpg")
        assert "cut.jpg was dropped" in say(terminal, "a")
        second = prompt_length(say(terminal, "a"))
        say(terminal, "/image l\\'été\\ 2.webp ")
        assert prompt_length(say(terminal, "a")) - second == second - first + 2 * 3 + FRAME
        say(terminal, "/clear")
        assert prompt_length(say(terminal, "a")) == first - 4 * 2 - FRAME
        terminal.type("\x04")
        terminal.until_exit()


def test_refusals_name_the_file(tine, tiny):
    assert "none.png: No such file" in tine.fails("run", tiny, "hi", "--image", "none.png")
    url = "https://images.invalid/a.png"
    assert "download it first" in tine.fails("run", tiny, "hi", "--image", url)
    blind = tine.fails("run", tiny, "hi", "--image", "wide.jpg")
    assert "wide.jpg: " in blind and "tower" in blind


def test_a_chat_outlives_an_image_that_its_model_refuses(tine, tiny):
    with tine.on_terminal("run", tiny, *BRIEFLY) as terminal:
        terminal.until("> ")
        assert "next message" in say(terminal, "/image l'été 2.webp")
        assert "l'été 2.webp was dropped" in say(terminal, "a")
        assert prompt_length(say(terminal, "a")) > 0
        terminal.type("\x04")
        terminal.until_exit()
