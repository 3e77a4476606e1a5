"""Times the corpus's templates beside jinja2's compiled ones, with no parsing on either side.

Run with: PYTHONPATH=tests python tests/template/template_speed.py
"""

import statistics
import tempfile
import timeit

from support.locations import CORPUS
from template_chats import AWKWARD, long_chat
from template_driver import TOKENS, Driver
from transformers.utils.chat_template_utils import _compile_jinja_template

CHATS = {"10 messages, 2 KB": (10, 200, 20), "2,000 messages, 10 MB": (2000, 5000, 1)}
MODELS = ["Qwen3-0.6B", "Qwen3.5-4B", "Llama-3.1-8B-Instruct", "gpt-oss-20b", "gemma-4-31B-it"]


def measure(driver, source, messages, repeat):
    request = {"messages": messages, "tools": [AWKWARD], "add_generation_prompt": True}
    compiled = _compile_jinja_template(source)
    answers = [driver.use(source).ask(request=request, repeat=repeat) for _ in range(3)]
    assert answers[0].text == compiled.render(request | TOKENS)
    rounds = timeit.repeat(lambda: compiled.render(request | TOKENS), number=repeat, repeat=3)
    ours = statistics.median(answer.nanoseconds for answer in answers) / 1e6
    return ours, statistics.median(rounds) / repeat * 1e3


def main():
    print("| template | chat | Tine, ms | jinja2, ms |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, Driver(scratch) as driver:
        for label, (count, characters, repeat) in CHATS.items():
            for model in MODELS:
                source = next(CORPUS.glob(f"templates/*--{model}.jinja")).read_text()
                ours, theirs = measure(driver, source, long_chat(count, characters), repeat)
                places = 3 if repeat > 1 else 0
                print(f"| {model} | {label} | {ours:,.{places}f} | {theirs:,.{places}f} |")


if __name__ == "__main__":
    main()
