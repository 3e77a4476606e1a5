"""The program and both examples on SmolLM2 and GPT-2."""

import runpy
import subprocess
import sys

import pytest
from support.locations import BUILD, CHAT_MODEL, ROOT, download
from tokenizers import Tokenizer

GPT2 = "openai-community/gpt2"
QUESTION = "What is the capital of France? Answer in one sentence."
LIBRARY = BUILD / "libtine.so"
PYTHON_EXAMPLE = ROOT / "examples" / "chat.py"

needs_plain_library = pytest.mark.skipif(
    LIBRARY.exists() and b"__asan_init" in LIBRARY.read_bytes(),
    reason="Python cannot load a library that is built with AddressSanitizer",
)


@pytest.fixture
def smol(tine):
    """SmolLM2 by its name, in the cache that huggingface_hub filled."""
    folder = download(CHAT_MODEL)
    tine.env["HF_HUB_CACHE"] = str(folder.parents[2])
    return folder


@needs_plain_library
def test_the_library_and_the_program_give_the_same_ids(tine, smol):
    words = ("run", CHAT_MODEL, QUESTION, "--json", "--temperature", 0, "--tuning", "off")
    *lines, end = tine.lines(*words)
    events = list(runpy.run_path(PYTHON_EXAMPLE)["chat"](str(LIBRARY), str(smol), QUESTION))
    assert [line["token"] for line in lines] == [token for token, _ in events if token >= 0]
    assert "Paris" in "".join(piece for _, piece in events)
    assert end["finish"] == "stop"


@pytest.mark.parametrize(
    "command",
    [
        [BUILD / "example_chat"],
        pytest.param([sys.executable, PYTHON_EXAMPLE, LIBRARY], marks=needs_plain_library),
    ],
    ids=["c", "python"],
)
def test_examples(smol, tmp_path, command):
    folder = tmp_path / "mon modèle"
    failed = subprocess.run([*command, folder, QUESTION], capture_output=True, text=True)
    assert (failed.returncode, str(folder) in failed.stderr) == (1, True)
    folder.symlink_to(smol)
    assert "Paris" in subprocess.check_output([*command, folder, QUESTION], text=True)


def test_gpt2_continues_text(tine):
    words = ("run", download(GPT2), "one, two, three, four,", "--temperature", 0, "--max-tokens", 3)
    result = tine(*words)
    assert result.stdout == " five, six\n"
    assert "no chat template" in result.stderr


def test_tokenize_and_inspect_by_name(tine, smol):
    text = "Kraków's <|im_end|> 2027\r\n"
    expected = Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text).ids
    assert tine.json("tokenize", CHAT_MODEL, feed=text.encode())["tokens"] == expected
    info = tine.json("inspect", CHAT_MODEL, "--json")
    assert (info["parameters"], info["formats"], info["has_weights"]) == (134515008, "bf16", True)
