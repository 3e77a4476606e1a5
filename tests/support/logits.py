"""Logits from Tine and from transformers, and the accuracy bounds between them."""

import functools
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import DEQUANTISED, torch_device
from support.locations import BUILD

DEVICES = ["ref", "cpu", "cuda"]
UNSUPPORTED = 4
FEWEST_FOR_A_MEDIAN = 16
ORACLE_CHUNK = 4096  # in float32, attention may hold a score for every pair of tokens
MOST_DIVERGENCE = 0.005  # for a path that rounds activations or the KV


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
    quantize: int = 0  # these two as in tine_load_options
    kv_type: int = 0

    def wanted(self):
        """(sequence, position) of each output, in order."""
        lengths = [0] * len(self.sequences)
        places = []
        for sequence, rows, count in (entry for step in self.steps for entry in step):
            lengths[sequence] += rows
            places += [(sequence, lengths[sequence] - back) for back in range(count, 0, -1)]
        return places

    def kinds(self):
        """The kind of step that each output comes from. Lone sequences count apart, since their
        depths call for different kernels."""
        kinds = []
        for step in self.steps:
            decode = f"lone decode of {step[0][0]}" if len(step) == 1 else "batched decode"
            kind = decode if all(rows == 1 for _, rows, _ in step) else "prefill"
            kinds += [kind] * sum(count for _, _, count in step)
        return np.array(kinds)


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


class Rounds(dict):
    """Logits by the name of their round. In those of `rounded`, a kernel rounded its input."""

    def __init__(self, lines, logits):
        super().__init__(zip((line.removesuffix(" *") for line in lines), logits, strict=True))
        self.rounded = {line.removesuffix(" *") for line in lines if line.endswith(" *")}


def tine_logits(folder, device, script, target=None):
    """A round for the estimates, and one for each forced candidate."""
    with tempfile.TemporaryDirectory() as scratch:
        script_path, output = Path(scratch, "script.json"), Path(scratch, "logits")
        script_path.write_text(json.dumps(vars(script)))
        command = [BUILD / "dump_logits", folder, device, script_path, output]
        done = subprocess.run(
            command + ([target] if target else []), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        names = done.stdout.splitlines()
        rounds = np.fromfile(output, np.float32).reshape(len(names), len(script.wanted()), -1)
        return Rounds(names, rounds)


def load_oracle(folder, dtype="float32"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.backends.cudnn.allow_tf32 = False
    folder = folder / DEQUANTISED if (folder / DEQUANTISED).is_dir() else folder
    config = AutoConfig.from_pretrained(folder)
    loader = (
        AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    )
    options = {"experts_implementation": "eager"}
    if config.model_type in ("gemma2", "gpt_oss"):  # sdpa leaves out soft caps and sinks
        options["attn_implementation"] = "eager"
    model, report = loader.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False).to(torch_device())


def oracle_logits(folder, script, dtype):
    import torch

    model = load_oracle(folder, dtype)
    places = script.wanted()
    rows = {}
    for index, tokens in enumerate(script.sequences):
        cache = None
        for start in range(0, len(tokens), ORACLE_CHUNK):
            end = start + ORACLE_CHUNK
            own = [place for place in places if place[0] == index and start <= place[1] < end]
            kept = [position - start for _, position in own]
            output = model(
                torch.tensor([tokens[start:end]], device=model.device),
                logits_to_keep=torch.tensor(kept, dtype=torch.long, device=model.device),
                past_key_values=cache,
                use_cache=len(tokens) > ORACLE_CHUNK,
            )
            cache = output.past_key_values
            rows |= zip(own, output.logits[0].float().cpu().numpy(), strict=True)
    return np.stack([rows[place] for place in places])


def distances(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def divergences(actual, expected):
    """The KL divergence from each row of the expected logits, in nats."""

    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    wanted = log_softmax(expected)
    return (np.exp(wanted) * (wanted - log_softmax(actual))).sum(axis=1)


class Reference:
    """What transformers makes of a script, in float32 and in bfloat16."""

    def __init__(self, folder, script, routed=False):
        self.folder = folder
        self.script = script
        self.routed = routed
        self.exact = oracle_logits(folder, script, "float32")
        self.rounded_error = distances(oracle_logits(folder, script, "bfloat16"), self.exact)

    def shares(self, device, error):
        """Each share of its bound that the error takes, by where it is."""
        if device == "ref" or not self.routed:
            shares = error / (1e-4 if device == "ref" else 2 * self.rounded_error)
            places = (f"(sequence, position) {place}" for place in self.script.wanted())
            return dict(zip(places, shares, strict=True))
        # A near tie may pick another expert, so the median counts. It is also taken over each kind
        # of step, or a kernel that only a few of the positions pass through could be wrong unseen.
        usual = np.median(self.rounded_error)
        shares = {"the median": np.median(error) / (2 * usual)}
        kinds = self.script.kinds()
        for kind in np.unique(kinds):
            rows = kinds == kind
            if rows.sum() >= FEWEST_FOR_A_MEDIAN:
                bound = 2 * max(usual, np.median(self.rounded_error[rows]))
                shares[f"the median of {kind}"] = np.median(error[rows]) / bound
        return shares

    def check(self, device, targets=None):
        for target in targets or targets_of(device):
            rounds = tine_logits(self.folder, device, self.script, target)
            for name, logits in rounds.items():
                assert np.isfinite(logits).all(), f"{device} {target or ''} {name}: not finite"
                if name in rounds.rounded:
                    average = np.median if self.routed else np.mean
                    shares = {"KL": average(divergences(logits, self.exact)) / MOST_DIVERGENCE}
                else:
                    shares = self.shares(device, distances(logits, self.exact))
                worst = max(shares, key=shares.get)
                report = (
                    f"{device} {target or ''}: the error is {shares[worst]:.2f} of the bound at "
                    f"{worst}, with {name}"
                )
                print(report)
                assert shares[worst] <= 1, report
