"""Each container's weights against its library's, and the logits that follow from them."""

import json
import re
import subprocess

import numpy as np
import pytest
from container_cases import CASES, LIBRARIES, Shelf
from support.containers import tine_weights
from support.locations import BUILD
from support.logits import DEVICES, Reference, mixed_script, random_tokens


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("containers"))


@pytest.mark.parametrize("name", CASES)
def test_weights_are_the_librarys(shelf, name):
    made = shelf[name]
    weights = tine_weights(made.folder)
    assert {weight.format for weight in weights.values()} == set(CASES[name][2].split())
    assert len(weights) == len(made.decoded)
    for tensor, expected in made.decoded.items():
        actual = weights[re.sub(r"switch_mlp|experts\.switch_glu", "experts", tensor)].numbers
        np.testing.assert_array_equal(actual, expected.flatten().numpy(), tensor)


@pytest.mark.parametrize("name", CASES)
def test_logits(shelf, name):
    made = shelf[name]
    script = mixed_script(random_tokens(330, 30, 1), random_tokens(330, 16, 2))
    Reference(made.folder, script, made.routed).check("ref")
