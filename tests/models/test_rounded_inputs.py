"""What a real model loses when kernels round its activations to 8 bits."""

import pytest
from support.locations import CHAT_MODEL, download
from support.logits import MOST_DIVERGENCE, divergences, mixed_script, tine_logits

QUANTIZE = {"int8": 1, "int4": 2}  # tine_quantize

TEXT = """<|im_start|>user
A ferry leaves every 40 minutes from 6:20. When is the first one after nine?<|im_end|>
<|im_start|>assistant
The ferries leave at 6:20, 7:00, 7:40, 8:20, 9:00 and 9:40, so the first one after nine o'clock is
at 9:40. If you would rather not count by hand, a short loop finds it:

    minutes = 6 * 60 + 20
    while minutes <= 9 * 60:
        minutes += 40

Boats are often late in winter, so it is worth asking at the harbour office.<|im_end|>"""


@pytest.mark.slow
@pytest.mark.parametrize("quantize", QUANTIZE)
@pytest.mark.parametrize("name", [CHAT_MODEL, "openai-community/gpt2"])
def test_a_real_model(name, quantize):
    """A few channels of the input to GPT-2's head are hundreds of times the rest."""
    from tokenizers import Tokenizer

    folder = download(name)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    script = mixed_script(tokens, tokens[:20])
    script.quantize = QUANTIZE[quantize]
    rounds = tine_logits(folder, "cpu", script)
    assert rounds.rounded == {"estimates"}
    # The other round has the same weights in float32 arithmetic, which test_kernels holds to `ref`.
    loss = divergences(rounds["estimates"], rounds["unrounded"]).mean()
    print(f"mean KL: {loss:.6f}")
    assert 0 < loss < MOST_DIVERGENCE
