"""Pairs, segment ids and truncation, against the tokenizers library."""

import itertools
import json
import random

import pytest
from tokenizer_driver import Refused
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCABULARY = {token: index for index, token in enumerate(["<s>", "</s>", *"abcdefghijklmnop"])}
NAMED = (("</s>", 1), ("<s>", 0))
TEMPLATE = processors.TemplateProcessing(
    "$A:2 </s>:1", "<s>:1 $B:0 </s>:0 </s>:3 $A:2", [("<s>", 0), ("</s>", 1)]
)
PROCESSORS = {
    "none": None,
    "bert": processors.BertProcessing(*NAMED),
    "roberta": processors.RobertaProcessing(*NAMED),
    "template": TEMPLATE,
    "sequence": processors.Sequence([processors.ByteLevel(), TEMPLATE]),
}


def with_processor(processor):
    library = Tokenizer(models.BPE(VOCABULARY, []))
    library.post_processor = processor
    return library


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", PROCESSORS)
def test_every_length_of_two_texts_at_each_limit(tine, name, side):
    library = with_processor(PROCESSORS[name])
    tine.load(library.to_str())
    for first, second in itertools.product(range(9), [None, *range(9)]):
        texts = ["abcdefgh"[:first], *([] if second is None else ["ijklmnop"[:second]])]
        library.no_truncation()
        whole = len(library.encode(*texts))
        for limit in (6, 7, 10):
            library.enable_truncation(limit, direction=side)
            expected = library.encode(*texts)
            actual = tine.encode_segments(texts, limit, cuts_start=side == "left")
            assert actual == (expected.ids, expected.type_ids, whole), (texts, limit)


def test_two_long_texts_are_compared_only_as_far_as_the_limit(tine):
    library = with_processor(PROCESSORS["bert"])
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    library.add_special_tokens(["<s>"])
    library.enable_truncation(8)
    tine.load(library.to_str())
    chance = random.Random(0)
    for _ in range(300):
        texts = [" ".join(chance.choices(["a", "b", "cd", "efg", "<s>"], k=8)) for _ in range(2)]
        assert tine.encode_segments(texts, 8)[0] == library.encode(*texts).ids, texts


def test_a_template_with_no_second_text_spoils_only_pairs(tine):
    description = json.loads(with_processor(TEMPLATE).to_str())
    del description["post_processor"]["pair"][1]
    tine.load(description)
    assert tine.encode("ab") == [2, 3, 1]
    with pytest.raises(Refused, match="no sound template for a pair"):
        tine.encode_segments(["a", "b"])
