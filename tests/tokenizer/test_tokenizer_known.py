"""Real tokenizers, and the shapes of others, against the tokenizers library."""

import random

import pytest
import sample_text
from shapes import SHAPES, decode_without_control, shape
from support.locations import CHAT_MODEL, download
from tokenizers import Tokenizer

REAL = [
    CHAT_MODEL,
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
]
CASES = [
    "",
    " ",
    "ok</s> river",
    "ok</s>river",
    "ok </s> river",
    "</s>ok",
    "Kraków Krako\u0301w",
    "parseHTTPHeader 20270102 WE'LL\r\n\r\n",
    "𩸽🦦",
    " ".join(f"x{c * n}" for c in "0.!a-" for n in range(1, 24)),  # ties between Unigram paths
]


def check(tine, library, long_text):
    rng = random.Random(3)
    texts = [*CASES, *(sample_text.odd(rng, rng.randint(1, 9)) for _ in range(200)), long_text]
    for text, encoding in zip(texts, library.encode_batch_fast(texts), strict=True):
        ids = encoding.ids
        assert tine.encode(text) == ids, text[:100]
        assert tine.decode(ids) == library.decode(ids, skip_special_tokens=False), text[:100]
    for text in CASES:
        assert tine.encode(text, False) == library.encode(text, add_special_tokens=False).ids
        ids = library.encode(text).ids
        assert tine.decode(ids, keep_control=False) == decode_without_control(library, ids)


@pytest.mark.parametrize("name", REAL)
def test_real_tokenizer_on_a_megabyte(tine, name):
    folder = download(name, weights=False)
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tine.load_folder(folder) == library.get_vocab_size()
    check(tine, library, sample_text.mixture(1 << 20))


@pytest.mark.parametrize("name", SHAPES)
def test_shape(tine, name):
    library = Tokenizer.from_str(shape(name))
    assert tine.load(shape(name)) == library.get_vocab_size()
    check(tine, library, sample_text.mixture(200_000))
    for token in ["</s>", "<|im_end|>", "a", "no such token"]:
        expected = library.token_to_id(token)
        assert tine.find(token) == (-1 if expected is None else expected)
