"""Logits from Tine and from transformers, and the accuracy bounds between them."""

import functools
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.locations import BUILD

DEVICES = ["ref", "cpu", "cuda"]
UNSUPPORTED = 4


@functools.cache
def probe(device):
    return subprocess.run([BUILD / "dump_logits", device], capture_output=True, text=True)


def targets_of(device):
    """The instruction sets that can be forced here. Skips the test if the device is missing."""
    found = probe(device)
    if found.returncode == UNSUPPORTED:
        pytest.skip(f"{device}: {found.stderr.strip()}")
    assert found.returncode == 0, found.stderr
    return found.stdout.split() or [None]


@dataclass
class Script:
    """Each step is a list of (sequence, rows, how many of the last rows' logits are wanted)."""

    sequences: list
    steps: list

    def wanted(self):
        """(sequence, position) of each output, in order."""
        lengths = [0] * len(self.sequences)
        places = []
        for sequence, rows, count in (entry for step in self.steps for entry in step):
            lengths[sequence] += rows
            places += [(sequence, lengths[sequence] - back) for back in range(count, 0, -1)]
        return places


def mixed_script(long, short):
    """Every position of two sequences: in chunks, beside each other, and one at a time."""
    first = len(long) * 2 // 5
    steps = [[(0, first, first)], [(0, first, first), (1, 9, 9)], [(0, 1, 1), (1, 2, 2)]]
    together = min(len(short) - 11, 5)
    rest = len(short) - 11 - together
    steps += [[(0, 1, 1), (1, 1, 1)]] * together + ([[(1, rest, rest)]] if rest else [])
    steps += [[(0, 1, 1)]] * (len(long) - 2 * first - 1 - together)
    return Script([long, short], steps)


def random_tokens(vocabulary, count, seed):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def tine_logits(folder, device, script, target=None):
    with tempfile.TemporaryDirectory() as scratch:
        script_path, output = Path(scratch, "script.json"), Path(scratch, "logits")
        script_path.write_text(json.dumps(vars(script)))
        command = [BUILD / "dump_logits", folder, device, script_path, output]
        done = subprocess.run(
            command + ([target] if target else []), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return np.fromfile(output, np.float32).reshape(len(script.wanted()), -1)


def load_oracle(folder, dtype="float32"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    multimodal = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    model, report = loader.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")


def oracle_logits(folder, script, dtype):
    import torch

    model = load_oracle(folder, dtype)
    places = script.wanted()
    rows = {}
    for index, tokens in enumerate(script.sequences):
        positions = [position for sequence, position in places if sequence == index]
        output = model(
            torch.tensor([tokens], device=model.device),
            logits_to_keep=torch.tensor(positions, device=model.device),
            use_cache=False,
        )
        logits = output.logits[0].float().cpu().numpy()
        rows |= {(index, position): row for position, row in zip(positions, logits, strict=True)}
    return np.stack([rows[place] for place in places])


def distances(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


class Reference:
    """What transformers makes of a script, in float32 and in bfloat16."""

    def __init__(self, folder, script):
        self.folder = folder
        self.script = script
        self.exact = oracle_logits(folder, script, "float32")
        self.rounded_error = distances(oracle_logits(folder, script, "bfloat16"), self.exact)

    def check(self, device, targets=None):
        bound = 1e-4 if device == "ref" else 2 * self.rounded_error
        for target in targets or targets_of(device):
            error = distances(tine_logits(self.folder, device, self.script, target), self.exact)
            share = error / bound
            worst = int(np.argmax(share))
            report = (
                f"{device} {target or ''}: error {error[worst]:.2g} is {share[worst]:.2f} of the "
                f"bound at (sequence, position) {self.script.wanted()[worst]}"
            )
            print(report)
            assert np.all(share <= 1), report
