"""Character classes and regular expressions mean what they do to the tokenizers library."""

import functools
import random
import unicodedata

import pytest
import sample_text
from shapes import LLAMA3_PATTERN, tiny, transparent
from tokenizer_driver import Refused
from tokenizers import Regex
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre


@functools.cache
def characters():
    """Unicode 14, thinned where a long stretch is all alike."""
    if unicodedata.unidata_version > "15":
        known = unicodedata.ucd_3_2_0.category
    else:
        known = unicodedata.category
    return [
        c
        for c in map(chr, range(0x110000))
        if known(c) not in ("Cn", "Cs")
        and (known(c) not in ("Lo", "Co", "So") or unicodedata.decomposition(c) or ord(c) % 64 == 0)
    ]


def check(tine, library, texts):
    tine.load(library.to_str())
    for text, encoding in zip(texts, library.encode_batch_fast(texts), strict=True):
        assert tine.encode(text) == encoding.ids, ascii(text)


STEPS = {
    "NFC": (norm.NFC(), None, "a\u0345{}\u0334"),
    "NFKC": (norm.NFKC(), None, "{}가"),
    "NFKD": (norm.NFKD(), None, "{}"),
    "StripAccents": (norm.StripAccents(), None, "{}"),
    "Nmt": (norm.Nmt(), None, "{}"),
    "Bert": (norm.BertNormalizer(), None, "{}"),
    "BertPreTokenizer": (None, pre.BertPreTokenizer(), "a{}"),
    "Whitespace": (None, pre.Whitespace(), "a{}"),
    "Digits": (None, pre.Digits(), "a{}"),
    "ByteLevel": (None, pre.ByteLevel(), "a{0}1{0}.{0}"),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_character(tine, name):
    normalizer, pre_tokenizer, form = STEPS[name]
    parts = [form.format(c) for c in characters()]
    texts = ["".join(parts[at : at + 64]) for at in range(0, len(parts), 64)]
    check(tine, transparent(normalizer, pre_tokenizer), texts)


PATTERNS = [
    LLAMA3_PATTERN,
    r" ?[^(\s|[.,!?…。，、।۔،])]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t)?",
    r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+| ?[\p{P}\p{S}]+[\r\n]*",
    r"[一-龥぀-ゟ゠-ヿ]+|\s+$",
    *[r"\s", r"[^\S\n]+", r"\w+", r"[\w-]+", r"\W", r"\B.", r"\d+", r"\h+", r"\v", r"\R"],
    *[r"\p{Han}+", r"\p{^Han}", r"[\p{Katakana}\p{Greek}]+", r"\u4e2d|\x41|\x{301}"],
    *[r"^.", r".$", r"^", r"\A.|.\z", r".\Z", r"(?m:a.)", r"(?i)k|b", r"(?<=a)b|(?<!a)c"],
    *[r"a{,2}", r"\d{1,2}+", r"(ab|c){2}+", r"a{2}?b", r"a{1,2}?", r"a{|a{,}", r"a++b", r"[]a]"],
    *[r"[.a.]", r"(?>a|ab)c", r"(a|b)\1", r"\p{Alpha}+"],
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_regular_expression(tine, pattern):
    rng = random.Random(5)
    texts = [sample_text.odd(rng, 60) for _ in range(20)]
    texts += ["".join(sample_text.ODDITIES), "a\nb\r\nK\n", "a{,}]aab cabc ba"]
    check(tine, transparent(None, pre.Split(Regex(pattern), "isolated")), texts)


@pytest.mark.parametrize("part", ["[a&&b]", "[[:alpha:]]", "[a[^b]]", r"[\W]", r"\K", "a(?i)b|c"])
def test_syntax_that_would_change_meaning_is_refused(tine, part):
    split = {"type": "Split", "pattern": {"Regex": part}, "behavior": "Isolated"}
    with pytest.raises(Refused, match="pre_tokenizer: Split: pattern .* is not supported"):
        tine.load(tiny(pre_tokenizer=split))
