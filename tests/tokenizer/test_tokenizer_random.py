"""Seeded random pipelines on random strings, against the tokenizers library."""

import functools
import json
import random

import pytest
import sample_text
from shapes import BYTE_TOKENS, LLAMA3_PATTERN, added, decode_without_control
from support.locations import download
from tokenizers import Tokenizer, normalizers

BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
PATTERNS = [
    *({"String": text} for text in [" ", "a", "ab", "aa", "▁", "."]),
    *({"Regex": text} for text in [r"\s+", r" {2,}", r"\w+", r"[ab]", r"\d|c", LLAMA3_PATTERN]),
]
EMPTY_MATCHES = [{"String": ""}, {"Regex": r"a*"}, {"Regex": r"\b"}, {"Regex": r"(?=b)|c"}]


@functools.cache
def charsmap():
    path = download("google-t5/t5-small", weights=False) / "tokenizer.json"
    return json.loads(path.read_bytes())["normalizer"]


def flags(rng, *names):
    return {name: rng.random() < 0.5 for name in names}


def bare(*types):
    return [{"type": name} for name in types]


def sequence(rng, key, make_step):
    steps = [make_step(rng) for _ in range(rng.randrange(4))]
    return {"type": "Sequence", key: steps} if len(steps) > 1 else steps[0] if steps else None


def metaspace(rng):
    new = {"prepend_scheme": rng.choice(["always", "first", "never"]), **flags(rng, "split")}
    old = {"add_prefix_space": True}
    return {"type": "Metaspace", "replacement": "▁", **rng.choice([new, new, old])}


def byte_level(rng):
    return {"type": "ByteLevel", **flags(rng, "add_prefix_space", "trim_offsets", "use_regex")}


def replace(rng):
    content = rng.choice(["", " ", "▁", "ba"])
    return {"type": "Replace", "pattern": rng.choice(PATTERNS), "content": content}


def normalizer(rng):
    bert = flags(rng, "clean_text", "handle_chinese_chars", "lowercase")
    return rng.choice(
        [
            *bare("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "ByteLevel"),
            {"type": "BertNormalizer", "strip_accents": rng.choice([None, True, False]), **bert},
            {"type": "Strip", **flags(rng, "strip_left", "strip_right")},
            {"type": "Prepend", "prepend": "▁"},
            replace(rng),
            dict(charsmap()),
        ]
    )


def pre_tokenizer(rng):
    behavior = {"behavior": rng.choice(BEHAVIORS)}
    pattern = rng.choice(PATTERNS + EMPTY_MATCHES)
    return rng.choice(
        [
            *bare("BertPreTokenizer", "Whitespace", "WhitespaceSplit"),
            *[{"type": "Split", "pattern": pattern, **behavior, **flags(rng, "invert")}] * 3,
            *[metaspace(rng)] * 2,
            byte_level(rng),
            {"type": "Digits", **flags(rng, "individual_digits")},
            {"type": "Punctuation", **behavior},
            {"type": "CharDelimiterSplit", "delimiter": rng.choice("a é")},
        ]
    )


def decoder(rng):
    return rng.choice(
        [
            *bare("Fuse", "ByteFallback"),
            byte_level(rng),
            metaspace(rng),
            replace(rng),
            {"type": "WordPiece", "prefix": "##", **flags(rng, "cleanup")},
            {"type": "BPEDecoder", "suffix": "</w>"},
            {"type": "Strip", "content": rng.choice(" a▁"), "start": rng.randrange(3), "stop": 0},
        ]
    )


def post_processor(rng):
    ends = {"cls": ["x", 1], "sep": ["y", 2]}
    pieces = [{"SpecialToken": {"id": "x", "type_id": 0}}] * rng.randrange(3)
    pieces.insert(rng.randint(0, len(pieces)), {"Sequence": {"id": "A", "type_id": 0}})
    special = {"x": {"id": "x", "ids": [2, 1], "tokens": ["y", "x"]}}
    template = {"single": pieces, "pair": [], "special_tokens": special}
    step = rng.choice(
        [
            byte_level(rng),
            {"type": "BertProcessing", **ends},
            {"type": "RobertaProcessing", **ends, **flags(rng, "trim_offsets", "add_prefix_space")},
            {"type": "TemplateProcessing", **template},
        ]
    )
    return rng.choice([None, step, {"type": "Sequence", "processors": [byte_level(rng), step]}])


def alphabet(rng):
    """Tokens for most characters, and perhaps for most bytes."""
    characters = sorted({*sample_text.odd(rng, 150), *"abc ▁ĠÃ©"})
    return ["<unk>", *characters, *rng.sample(BYTE_TOKENS, rng.choice([0, 240, 256]))]


def pieces(rng, count):
    text = sample_text.odd(rng, 300).replace(" ", rng.choice(" ▁"))
    starts = [rng.randrange(len(text)) for _ in range(count)]
    return [text[start : start + rng.randint(2, 4)] for start in starts]


def numbered(tokens):
    return {token: i for i, token in enumerate(dict.fromkeys(tokens))}


def bpe(rng):
    prefix, suffix = rng.choice(["", "", "##"]), rng.choice(["", "", "</w>"])
    forms = [(before, after) for before in ("", prefix) for after in ("", suffix)]
    tokens = alphabet(rng)
    tokens += [b + c + a for c in tokens if len(c) == 1 for b, a in forms]
    common = [b + c + a for c in "abc ▁Ġ1" for b, a in forms]
    merges = []
    for _ in range(150):
        left, right = (rng.choice(common[: rng.randint(1, len(common))]) for _ in range(2))
        if right.startswith(prefix):
            merges.append([left, right])
            common.append(left + right[len(prefix) :])
    if rng.random() < 0.3:
        rng.shuffle(merges)
    if rng.random() < 0.5:
        merges = [" ".join(merge) for merge in merges if " " not in "".join(merge)]
    return {
        "type": "BPE",
        "vocab": numbered(tokens + common + pieces(rng, 30)),
        "merges": merges,
        "unk_token": rng.choice([None, "<unk>"]),
        "continuing_subword_prefix": prefix or None,
        "end_of_word_suffix": suffix or None,
        **flags(rng, "fuse_unk", "byte_fallback", "ignore_merges"),
    }


def wordpiece(rng):
    prefix = rng.choice(["##", "##", ""])
    tokens = alphabet(rng) + pieces(rng, 100)
    return {
        "type": "WordPiece",
        "vocab": numbered(tokens + [prefix + token for token in tokens if rng.random() < 0.9]),
        "unk_token": "<unk>",
        "continuing_subword_prefix": prefix,
        "max_input_chars_per_word": rng.choice([4, 100]),
    }


def unigram(rng):
    tokens = numbered(alphabet(rng) + pieces(rng, 200))
    vocab = [[token, -rng.choice([rng.uniform(0, 12), rng.randint(1, 4)])] for token in tokens]
    return {"type": "Unigram", "vocab": vocab, "unk_id": 0, **flags(rng, "byte_fallback")}


def added_tokens(rng, description):
    """None normalises to nothing or to the same as another: the library's result is undefined."""
    normalize = (Tokenizer.from_str(json.dumps(description)).normalizer or NO_CHANGE).normalize_str
    contents = rng.sample(["</s>", "<s>", "<unk>", "ab", "the", "thea", "A", "é", "中", "1 "], 4)
    distinct = {normalize(content): content for content in contents}
    names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return [added(c, 0, **flags(rng, *names)) for form, c in distinct.items() if form.strip()]


NO_CHANGE = normalizers.Sequence([])


def pipeline(rng):
    description = {
        "normalizer": sequence(rng, "normalizers", normalizer),
        "pre_tokenizer": sequence(rng, "pretokenizers", pre_tokenizer),
        "model": rng.choice([bpe, bpe, wordpiece, unigram])(rng),
        "post_processor": post_processor(rng),
        "decoder": sequence(rng, "decoders", decoder),
    }
    return {**description, "added_tokens": added_tokens(rng, description)}


def check_pipeline(tine, seed):
    rng = random.Random(seed)
    description = json.dumps(pipeline(rng))
    library = Tokenizer.from_str(description)
    size = tine.load(description)
    assert size == library.get_vocab_size()
    texts = [sample_text.odd(rng, rng.choice([1, 3, 8, 40])) for _ in range(15)]
    for text in [*texts, "".join(rng.choices("aabc ", k=200))]:
        assert tine.encode(text) == library.encode(text).ids, (seed, text)
        ids = library.encode(text).ids + rng.choices(range(size + 2), k=3)
        if "ByteFallback" in description:  # broken runs are test_tokenizer_stream.py's
            ids = [i for i in ids if not is_high_byte(library.id_to_token(i))]
        assert tine.decode(ids) == library.decode(ids, skip_special_tokens=False), (seed, ids)
        assert tine.decode(ids, keep_control=False) == decode_without_control(library, ids), seed


def is_high_byte(token):
    return any(byte in (token or "") for byte in BYTE_TOKENS[128:])


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_random_pipelines(tine, first_seed):
    for seed in range(first_seed, first_seed + 100):
        check_pipeline(tine, seed)
