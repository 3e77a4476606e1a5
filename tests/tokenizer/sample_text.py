"""Seeded text for the tokenizer's tests and benchmark."""

import functools
import itertools
import random
import sysconfig
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics


def span(first, last):
    characters = map(chr, range(first, last + 1))
    return [c for c in characters if unicodedata.category(c) != "Cn"]


# The characters of a script, and what goes between its words.
SCRIPTS = [
    (list("etaoinshrdlucmfwypeaoiéèüößñçåłőșğİ"), " "),
    (list("nghtcaiou") * 9 + span(0x1EA0, 0x1EF9), " "),
    (span(0x3AC, 0x3CE), " "),
    (span(0x430, 0x44F), " "),
    (span(0x5D0, 0x5EA), " "),
    (span(0x627, 0x63A) + span(0x641, 0x650), " "),
    (span(0x915, 0x939) + span(0x93E, 0x94D), " "),
    (span(0xB85, 0xBCD), " "),
    (span(0xE01, 0xE39), ""),
    (span(0x3041, 0x3093) + span(0x30A1, 0x30F3) + span(0x4E00, 0x4E3F), ""),
    (span(0x4E00, 0x5DFF), ""),
    (span(0xAC00, 0xD7A3)[::14], " "),
]

ODDITIES = [
    *" \t\n\r\x0b\x0c\x00\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u2028\u3000",
    *"\u200b\u200d\ufeff\ufffd",
    *"▁Ġ½²Ⅷ٣ﬁßẞſİıΣǅÅ㍿㋿ﷺ™ｶﾞ𩸽🦦\u0301\u0323\u0345\u1100\u1161\u11a7\u11a8\u0958\u0f73\ue000",
    *"-_.,!?'\"$+<>|#()。、«—",
    *["  ", "   ", "\r\n", "\r\n\r\n", " \n ", "...", "0000000", "20270102", "3.14", "aaaaa"],
    *["'s", "'S", "'ſ", "WE'LL", "n't", " do not", "parseHTTPHeader", "Krako\u0301w", "Kraków"],
    *["👩‍👩‍👧", "🇳🇿🇵", "☺️", "ＡＢ１", "##", "<0x41>", "</s>", "<s>", "<unk>", " <mask> ", "[SEP]"],
    *["<|endoftext|>", "<|im_end|>", "<extra_id_7>", "＜/s＞"],
]


def cut(text, size):
    return text.encode()[:size].decode(errors="ignore")


def prose(size):
    """English: Python's own reference manual."""
    return cut("\n".join(dict.fromkeys(topics.values())), size)


def code(size):
    """Python's own library."""
    text = ""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if len(text) < size:
            text += path.read_text(encoding="utf-8")
    return cut(text, size)


@functools.cache
def scripts(size):
    """Sentences of made-up words in twelve scripts, with frequencies that follow Zipf's law."""
    rng = random.Random(1)
    ranks = range(1, 20_001)
    weights = list(itertools.accumulate(1 / rank for rank in ranks))
    words = {}
    sentences = []
    while size > 0:
        script = rng.randrange(len(SCRIPTS))
        letters, between = SCRIPTS[script]
        sentence = []
        for rank in rng.choices(ranks, cum_weights=weights, k=rng.randint(3, 14)):
            if (script, rank) not in words:
                length = rng.randint(1, 9 if len(letters) < 300 else 3)
                words[script, rank] = "".join(rng.choices(letters, k=length))
            sentence.append(words[script, rank])
        sentences.append(
            between.join(sentence).capitalize() + rng.choice([". ", ", ", "?\n", "。"])
        )
        size -= len(sentences[-1].encode())
    return "".join(sentences)


def odd(rng, count):
    """Awkward characters and fragments, among a few plain ones."""
    plain = ["a", "b", "c", "ab", "A", "é", "中", "1", " ", " ", "the"]
    return "".join(rng.choice(rng.choice([ODDITIES, plain])) for _ in range(count))


@functools.cache
def mixture(size):
    """At least `size` bytes, of all the kinds above."""
    parts = [prose(size // 5), code(size // 3), odd(random.Random(2), size // 25)]
    return "".join(parts) + scripts(size - len("".join(parts).encode()))
