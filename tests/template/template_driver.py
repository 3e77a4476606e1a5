"""The C driver, and transformers as its oracle, behind one way of calling."""

import functools
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.locations import BUILD

INVALID_ARGUMENT, BAD_FILE, UNSUPPORTED = 1, 3, 4
TOKENS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Answer:
    status: int
    text: str = ""
    origins: str = ""
    error: str = ""
    nanoseconds: int = 0
    eos_token: str = ""
    has_template: bool = False

    def origins_of(self, pattern):
        """The set of origins, "1" for the request, of all the bytes that `pattern` matches."""
        matches = re.finditer(pattern.encode(), self.text.encode())
        return set("".join(self.origins[match.start() : match.end()] for match in matches))


class Driver:
    def __init__(self, scratch, environment=None):
        self.scratch = Path(scratch)
        self.process = subprocess.Popen(
            [BUILD / "template_driver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (environment or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def ask(self, **command):
        self.process.stdin.write(json.dumps(command).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, "the driver crashed"
        return Answer(**json.loads(line))

    def load(self, folder):
        return self.ask(folder=str(folder))

    def use(self, template):
        config = json.dumps(TOKENS | {"chat_template": template})
        (self.scratch / "tokenizer_config.json").write_text(config)
        assert self.load(self.scratch).status == 0
        return self

    def render(self, messages=HELLO, **fields):
        return self.ask(request={"messages": messages, **fields})

    def evaluate(self, template, **variables):
        return self.use(template).render(chat_template_kwargs=variables)


@functools.cache
def plain_tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **TOKENS)


def oracle(template, messages=HELLO, chat_template_kwargs=None, **fields):
    """What transformers renders, or the exception that it raises."""
    fields = {"add_generation_prompt": True} | fields | (chat_template_kwargs or {})
    try:
        return plain_tokenizer().apply_chat_template(
            messages, chat_template=template, tokenize=False, **fields
        )
    except Exception as error:
        return error


def assert_matches(answer, expected, context=""):
    if isinstance(expected, str):
        assert (answer.error, answer.text) == ("", expected), context
        assert len(answer.origins) == len(expected.encode())
        return
    assert answer.status != 0, f"transformers raises {expected!r}: {context}"
    if type(expected).__name__ == "TemplateError":  # from raise_exception
        assert re.split(r"[\x00-\x1f\x7f-\x9f]", str(expected))[0][:200] in answer.error, context
