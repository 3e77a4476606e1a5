"""Small tokenizers, made by the tokenizers library, in the shapes of well-known ones."""

import functools
import json

import sample_text
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
CONTROL = ["<unk>", "<s>", "</s>"]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def training_lines():
    return sample_text.mixture(60_000).splitlines(keepends=True)


def with_bos():
    return processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


@functools.cache
def byte_fallback_model():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = norm.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(Regex("▁+[^▁]*"), "isolated")
    trainer = trainers.BpeTrainer(
        vocab_size=2500, limit_alphabet=400, special_tokens=CONTROL + BYTE_TOKENS
    )
    tokenizer.train_from_iterator(training_lines(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def byte_fallback(normalizer, pre_tokenizer, strips=True, normalized=False):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer(models.BPE(*byte_fallback_model(), **options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = with_bos()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strips)
    tokenizer.add_special_tokens([AddedToken(t, normalized=normalized) for t in CONTROL])
    return tokenizer


def llama2(normalized=False):
    normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    return byte_fallback(normalizer, None, normalized=normalized)


def mistral():
    return byte_fallback(None, pre.Metaspace(prepend_scheme="first", split=False))


def phi3():
    tokenizer = llama2()
    tokenizer.add_special_tokens([AddedToken("<|im_end|>", rstrip=True, normalized=False)])
    return tokenizer


def gemma():
    split = pre.Split(" ", "merged_with_previous")
    tokenizer = byte_fallback(norm.Replace(" ", "▁"), split, strips=False)
    runs = [character * count for character in "\n▁" for count in range(2, 9)]
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ["\n", *runs]])
    return tokenizer


def byte_level(pattern, ignore_merges):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(pattern), "isolated"), spell])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2500, initial_alphabet=pre.ByteLevel.alphabet(), special_tokens=CONTROL
    )
    tokenizer.train_from_iterator(training_lines(), trainer)
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


def llama3():
    tokenizer = byte_level(LLAMA3_PATTERN, ignore_merges=True)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), with_bos()])
    description = json.loads(tokenizer.to_str())
    del description["model"]["merges"][-500:]  # so that some tokens are reached only as a whole
    return Tokenizer.from_str(json.dumps(description))


def qwen():
    tokenizer = byte_level(LLAMA3_PATTERN.replace("{1,3}", ""), ignore_merges=False)
    tokenizer.normalizer = norm.NFC()
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


SHAPES = {
    "llama2": llama2,
    "llama2-normalized": functools.partial(llama2, normalized=True),
    "mistral": mistral,
    "phi3": phi3,
    "gemma": gemma,
    "llama3": llama3,
    "qwen": qwen,
}


@functools.cache
def shape(name):
    """The text of its tokenizer.json."""
    return SHAPES[name]().to_str()


def tiny(vocab="abc", **parts):
    """A tokenizer.json of single characters, as a dict, with the given parts."""
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(vocab)}, "merges": []}
    return {"model": model, **parts}


def added(content, id, **flags):
    """An entry of added_tokens."""
    names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return {"id": id, "content": content, **dict.fromkeys(names, False), **flags}


def transparent(normalizer=None, pre_tokenizer=None):
    """A tokenizer whose ids show every byte after normalising, and where each word ends."""
    alphabet = sorted(pre.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(alphabet + [c + "</w>" for c in alphabet])}
    tokenizer = Tokenizer(models.BPE(vocab, [], end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizer
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([pre_tokenizer, spell]) if pre_tokenizer else spell
    return tokenizer


def control_ids(library):
    return {i for i, token in library.get_added_tokens_decoder().items() if token.special}


def decode_without_control(library, ids):
    """The library's own skipping misses a control token that the normaliser changes."""
    control = control_ids(library)
    return library.decode([i for i in ids if i not in control], skip_special_tokens=False)
