"""tine run on a tiny model: prompts, sampling options, output forms and the chat."""

import json
import math

import pytest
from tiny_model import CONTEXT, END, TOKENIZER

ENDLESS = ("--logit-bias", f"{END}=-inf")
GREEDY = ("--temperature", 0)


def ids(text):
    return TOKENIZER.encode(text).ids


def always(character):
    return ("--logit-bias", f"{ids(character)[0]}=500")


def chat_length(*turns):
    text = "".join(f"<s>{role}:{content}</s>" for role, content in turns)
    return len(ids(text + "<s>assistant:"))


def tokens(tine, tiny, *options):
    lines = tine.lines("run", tiny, "hello", "--json", "--max-tokens", 24, *ENDLESS, *options)
    return [line["token"] for line in lines[:-1]]


def test_plain_and_json_give_the_same_text(tine, tiny):
    words = ("run", tiny, "hello", "--seed", 1, "--temperature", 9, "--max-tokens", 40, *ENDLESS)
    lines, plain = tine.lines(*words, "--json"), tine(*words)
    assert plain.stdout == "".join(line["text"] for line in lines) + "\n"
    assert plain.stderr == ""
    assert (len(lines), lines[-1]["finish"], lines[-1]["generated_tokens"]) == (41, "length", 40)


@pytest.mark.parametrize(
    ("words", "length"),
    [
        (["hi"], chat_length(("user", "hi"))),
        (["hi", "--system", "be brief"], chat_length(("system", "be brief"), ("user", "hi"))),
        (["</s>"], chat_length(("user", "four"))),
        (["</s>", "--raw"], 1),
        (["--raw", "--", "--json"], 6),
    ],
)
def test_what_the_model_is_given(tine, tiny, words, length):
    lines = tine.lines("run", tiny, "--json", "--max-tokens", 1, *words)
    assert lines[-1]["prompt_tokens"] == length


def test_a_piped_prompt_saved_on_windows(tine, tiny):
    words = ("run", tiny, "--json", "--logprobs", 0, "--max-tokens", 2, *GREEDY)
    piped = tine.lines(*words, feed="\ufeffné\r\nhier\r\n".encode())
    assert piped == tine.lines(*words, "né\nhier")


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        (b"", "no prompt"),
        (b"a\0b", "NUL"),
        (b"caf\xe9", "not UTF-8"),
        ("hi".encode("utf-16"), "UTF-16"),
    ],
)
def test_bad_piped_prompts(tine, tiny, feed, cause):
    assert cause in tine.fails("run", tiny, feed=feed)


def test_a_model_with_no_template(tine, tiny):
    (tiny / "chat_template.jinja").unlink()
    words = ("run", tiny, "hello", "--max-tokens", 4, *GREEDY)
    plain, raw = tine(*words), tine(*words, "--raw")
    assert "no chat template" in plain.stderr
    assert (raw.stdout, raw.stderr) == (plain.stdout, "")
    assert "--system needs a chat template" in tine.fails(*words, "--system", "s")


def test_seeds(tine, tiny):
    first, again, other = (tokens(tine, tiny, "--temperature", 9, "--seed", s) for s in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("cut", [("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1)])
def test_each_cut_can_leave_only_the_best_token(tine, tiny, cut):
    assert tokens(tine, tiny, "--temperature", 9, *cut) == tokens(tine, tiny, *GREEDY)


@pytest.mark.parametrize(
    ("penalty", "count"),
    [(("--presence-penalty", 1000), 1), (("--frequency-penalty", 200), 3)],
)
def test_penalties_on_the_answer(tine, tiny, penalty, count):
    assert tokens(tine, tiny, *GREEDY, *always("x"), *penalty).count(ids("x")[0]) == count


def test_the_repetition_penalty_turns_from_seen_tokens(tine, tiny):
    assert len(set(tokens(tine, tiny, *GREEDY, "--repetition-penalty", 1000))) == 24
    assert len(set(tokens(tine, tiny, *GREEDY, "--repetition-penalty", 0.001))) < 24


def test_stop_strings(tine, tiny):
    words = ("run", tiny, "hi", "--json", *always("x"), "--stop", "never", "--stop", "xxx")
    lines = tine.lines(*words, "--stop", "nor this")
    assert (lines[-1]["finish"], lines[-1]["generated_tokens"]) == ("stop", 3)
    assert "".join(line["text"] for line in lines) == ""


def test_logprobs(tine, tiny):
    line, _ = tine.lines("run", tiny, "hi", "--json", "--logprobs", 3, "--max-tokens", 1, *GREEDY)
    top = line["top_logprobs"]
    assert (top[0]["token"], top[0]["logprob"]) == (line["token"], line["logprob"])
    assert top[0]["logprob"] > top[1]["logprob"] > top[2]["logprob"]
    assert sum(math.exp(entry["logprob"]) for entry in top) <= 1
    for entry in top:
        assert entry["text"] == TOKENIZER.decode([entry["token"]], skip_special_tokens=False)


def test_the_end_of_the_context(tine, tiny):
    words = ("run", tiny, "--raw", "--context", 8, *always("x"))
    cut = tine(*words, "hello", "--max-tokens", 9)
    assert cut.stdout == "xxx\n"
    assert "cut: the context of 8 tokens is full" in cut.stderr
    assert tine(*words, "hello", "--max-tokens", 3).stderr == ""
    assert "context" in tine.fails(*words, "too long")


def test_control_characters_are_escaped_on_a_terminal_only(tine, tiny):
    words = ("run", tiny, "hi", "--max-tokens", 2, *always("\x1b"))
    assert tine(*words).stdout == "\x1b\x1b\n"
    with tine.on_terminal(*words) as terminal:
        assert terminal.until_exit().endswith("\\u001b\\u001b\r\n")


def test_eight_bit_controls_are_escaped_too(tine, tiny):
    first, second = ids("\x9b")
    biases = ("--logit-bias", f"{first}=500", "--logit-bias", f"{second}=250")
    words = ("run", tiny, "hi", "--max-tokens", 2, *biases, "--presence-penalty", 1000)
    assert tine(*words).stdout == "\x9b\n"
    with tine.on_terminal(*words) as terminal:
        assert terminal.until_exit().endswith("\\u009b\r\n")


def say(terminal, keys):
    """What a chat shows in reply, up to its next prompt."""
    terminal.type(keys + "\n")
    terminal.until("\n")
    return terminal.until("> ")


def prompt_length(shown):
    return json.loads(shown.splitlines()[-2])["prompt_tokens"]


def test_a_chat_remembers_overflows_and_clears(tine, tiny):
    system, answer = ("system", "s"), ("assistant", "xx")
    words = ("run", tiny, "--json", "--system", "s", "--max-tokens", 2, *always("x"))
    with tine.on_terminal(*words, "--context", 80) as terminal:
        terminal.until("> ")
        turns = [system, ("user", "né")]
        assert prompt_length(say(terminal, "né")) == chat_length(*turns)
        assert "that message was not added" in say(terminal, "a" * 40)
        turns += [answer, ("user", "b")]
        assert prompt_length(say(terminal, "b")) == chat_length(*turns)
        assert "cleared" in say(terminal, "/clear")
        assert prompt_length(say(terminal, "\x1b[A" * 3)) == chat_length(system, ("user", "a" * 40))
        terminal.type("\x04")
        terminal.until_exit()


def test_a_pasted_passage_is_one_message(tine, tiny):
    with tine.on_terminal("run", tiny, "--json", "--max-tokens", 1, *always("x")) as terminal:
        terminal.until("\x1b[?2004h")
        terminal.until("> ")
        shown = say(terminal, "fix: \x1b[200~if né:\r\tgo()\r\n\rend\x1b[201~?")
        assert prompt_length(shown) == chat_length(("user", "fix: if né:\n\tgo()\n\nend?"))
        terminal.type("\x04")
        terminal.until_exit()


def test_ctrl_c_drops_a_line_or_stops_an_answer(tine, tiny):
    config = tiny / "config.json"
    config.write_text(config.read_text().replace(f": {CONTEXT},", ": 100000,"))
    with tine.on_terminal("run", tiny, "--json", *always("x")) as terminal:
        terminal.until("> ")
        terminal.type("dropped\x03go\n")
        terminal.until('"x"')
        terminal.type("\x03")
        shown = terminal.until("> ")
        assert f'"cancelled", "prompt_tokens": {chat_length(("user", "go"))},' in shown
        terminal.type("\x04")
        terminal.until_exit()
