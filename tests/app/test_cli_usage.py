"""Help, strict parsing and exit statuses."""

import re

import pytest
from support.locations import ROOT

COMMANDS = ["run", "serve", "tokenize", "inspect", "bench", "pull", "list", "rm"]


def test_version(tine):
    assert re.fullmatch(r"tine \d+\.\d+\.\d+\n", tine("--version").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_the_manual_agree(tine, command):
    assert f"\n  {command} " in tine("--help").stdout
    text = tine(command, "--help").stdout
    assert text.startswith(f"Usage: tine {command} ")
    assert max(map(len, text.splitlines())) <= 100
    manual = (ROOT / "docs" / "commands.md").read_text()
    assert [name for name in re.findall(r"^  (--\S+)", text, re.M) if name not in manual] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Usage: tine COMMAND"),
        ("fly", 'unknown command "fly"'),
        ("--version now", "takes no arguments"),
        ("run", "run needs MODEL"),
        ("run m two words", '"words" is one argument too many'),
        ("list all", '"all" is one argument too many'),
        ("run m --colour", "unknown option --colour"),
        ("run m --temp 1", "unknown option --temp"),
        ("run m -x", "unknown option -x"),
        ("tokenize m --seed 1", "unknown option --seed"),
        ("run m --seed", "--seed needs a value"),
        ("run m --raw=1", "--raw takes no value"),
        ("run m --seed -1", "--seed takes a whole number"),
        ("run m --seed 9223372036854775808", "--seed takes a whole number"),
        ("run m --max-tokens 4k", 'not "4k"'),
        ("run m --max-tokens=", "--max-tokens takes"),
        ("run m --context 4294967297", "--context takes"),
        ("run m --threads 0", "from 1 to"),
        ("run m --temperature nan", "--temperature takes a number from 0"),
        ("run m --temperature 0,7", "--temperature takes"),
        ("run m --top-p 1.5", "from 0 up to 1"),
        ("run m --repetition-penalty 0", "above 0"),
        ("run m --device tpu", "auto, cpu, cuda or ref"),
        ("run m --memory 0", "--memory takes a size"),
        ("run m --memory 1e9", "--memory takes a size"),
        ("run m --memory 99999999TB", "--memory takes a size"),
        ("serve m --max-body 1GB", "up to 268.4 MB"),
        ("run m --stop=", "--stop takes some text"),
        ("run m --logit-bias 5", "a token id and a bias"),
        ("run m --logit-bias 5=inf", "a token id and a bias"),
        ("run m --logprobs 21 --json", "from 0 to 20"),
        ("run m --logprobs 1", "--logprobs needs --json"),
        ("run m --raw --system s", "--raw skips"),
        ("bench m --prompt 0 --generate 0", "nothing to time"),
        ("bench m --batch 0", "--batch takes"),
    ],
)
def test_bad_command_lines(tine, line, cause):
    assert cause in tine.fails(*line.split(), status=2)


@pytest.mark.parametrize("line", ["--version", "run --help", "run M hi", "tokenize M", "inspect M"])
def test_a_failed_write_fails_the_command(tine, tiny, line):
    words = [tiny if word == "M" else word for word in line.split()]
    with open("/dev/full", "wb") as full:
        assert "standard output: No space left" in tine.fails(*words, stdout=full)


def test_a_file_is_no_folder(tine, tiny):
    assert "name the checkpoint's folder" in tine.fails("run", tiny / "config.json", "hi")
    assert "or its config.json" in tine.fails("inspect", tiny / "model.safetensors")
