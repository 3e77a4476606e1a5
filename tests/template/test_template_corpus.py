"""Every real template in the corpus, against transformers."""

import copy
import json
import re

import pytest
from support.locations import CORPUS, needs_corpus
from template_chats import (
    AWKWARD,
    call,
    chosen_requests,
    long_chat,
    random_request,
    result,
    say,
    tool,
)
from template_driver import assert_matches, oracle

PATHS = sorted((CORPUS / "templates").glob("*.jinja"))
pytestmark = [needs_corpus, pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)]

REQUESTS = [*chosen_requests(), *map(random_request, range(30))]
CALL = call(1, "awkward", {"zeta": 1.0, "alpha": "two"})

# What a reading of each template says, stated apart from the trials that Tine learns it by.
KNOWS_ONLY_PARTS = "SmolVLM"
JOINS_ARGUMENTS_AS_TEXT = "deepseek"
PRINTS_NO_CALLS = "SmolLM3|SmolVLM|2.5-VL|Cohere|gemma-[23]|granite|Meta-Llama-3-|Phi-3|v0.2"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def readable(path, request):
    """The request in the shapes that the template at `path` can read."""
    request = copy.deepcopy(request)
    for message in request["messages"]:
        if KNOWS_ONLY_PARTS in path.name and isinstance(message["content"], str):
            message["content"] = parts(message["content"])
    return request


def check(driver, path, request, equivalent=None):
    for _ in range(2):  # some templates print the date, which may change in between
        answer = driver.ask(request=request)
        expected = oracle(path.read_text(), **readable(path, equivalent or request))
        if answer.text == expected:
            break
    assert_matches(answer, expected, request)
    return answer


def with_text_arguments(request):
    request = copy.deepcopy(request)
    for message in request["messages"]:
        for made in message.get("tool_calls", []):
            made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
    return request


def test_requests_render_or_fail_as_in_transformers(driver, path):
    driver.use(path.read_text())
    rendered = sum(check(driver, path, request).status == 0 for request in REQUESTS)
    assert rendered > len(REQUESTS) / 5


def test_arguments_may_come_as_text(driver, path):
    driver.use(path.read_text())
    for request in REQUESTS:
        as_text = with_text_arguments(request)
        if as_text != request:
            check(
                driver, path, as_text, as_text if JOINS_ARGUMENTS_AS_TEXT in path.name else request
            )


def tool_round(path, **contents):
    contents = {"user": "Go", "calls": "", "tool": "12", "assistant": "Done"} | contents
    messages = [say("system", contents["system"])] if "system" in contents else []
    messages += [say("user", contents["user"])]
    if "calls" in contents.get("with", ""):
        messages += [say("assistant", contents["calls"], tool_calls=[CALL])]
        messages += [result(CALL, contents["tool"])]
    messages += [say("assistant", contents["assistant"]), say("user", "Again")]
    request = {"messages": messages, "tools": [AWKWARD]}
    return with_text_arguments(request) if JOINS_ARGUMENTS_AS_TEXT in path.name else request


@pytest.mark.parametrize("role", ["system", "user", "assistant", "calls", "tool"])
def test_content_may_be_parts_or_null(driver, path, role):
    """Transformers' own bytes where they make sense; otherwise those of the equivalent string."""
    driver.use(path.read_text())

    def request(content):
        calls = {"with": "calls"} if role in ("calls", "tool") else {}
        return tool_round(path, **calls, **{role: content})

    def render(content):
        return oracle(path.read_text(), **readable(path, request(content)))

    given = parts("ONE", "TWO")
    direct = str(render(given))
    sensible = "ONE" in direct and "TWO" in direct and not re.search("""['"]text['"]:""", direct)
    check(driver, path, request(given), request(given if sensible else "ONE\nTWO"))

    direct = render(None)
    sensible = isinstance(direct, str) and direct.count("None") == str(render("")).count("None")
    check(driver, path, request(None), request(None if sensible else ""))


def test_reasoning_may_have_either_name(driver, path):
    driver.use(path.read_text())

    def request(*names):
        thought = say("assistant", "Hi", **dict.fromkeys(names, "why"))
        return {"messages": [say("user", "Go"), thought], "tools": [AWKWARD]}

    for name in ("reasoning", "reasoning_content"):
        check(driver, path, request(name), request("reasoning", "reasoning_content"))


def test_origins(driver, path):
    """The mark is in no template, and neither escapes nor a change of case alter its digits."""
    mark = "7319 7319"
    made = call(1, mark, {mark: mark, "list": [mark, {mark: mark}]}) | {"id": mark}
    schema = {"type": "string", "description": mark, "enum": [mark], "default": mark, mark: mark}
    tools = [tool(mark, mark, {mark: schema, "odd": {"type": mark, "description": ""}}, [mark])]
    tools = [tool(mark, mark, {mark: schema}, [mark])] if "Hermes" in path.name else tools
    keywords = dict.fromkeys(["model_identity", "date_string", "thinking_budget_note"], mark)
    keywords["documents"] = [{"doc_id": mark, "text": mark}]
    user = say("user", mark, name=mark)
    thought = say("assistant", f"<think>{mark}</think>{mark}", reasoning=mark, thinking=mark)
    chats = [
        [say("system", mark), user],
        [say("user", parts(mark, mark)), thought],
        [user, say(mark, mark)],
        [user, say("assistant", None, tool_calls=[made]), result(made, mark), thought, user],
    ]
    source = path.read_text()
    driver.use(source)
    requests = [
        with_text_arguments({"messages": chat, "chat_template_kwargs": keywords, **fields})
        for chat in chats
        for fields in ({}, {"tools": tools})
    ]
    answers = [driver.ask(request=request) for request in requests]
    assert set().union(*(answer.origins_of("7319") for answer in answers)) == {"1"}
    control = (
        r"<\|[^<>]*>|<[a-z_]+\|>|<｜[^<>]*>|\[/?[A-Z_]+\]|<(start|end)_of_\w+>|<seed:\w+>|\[e~\["
    )
    assert set().union(*(answer.origins_of(control) for answer in answers)) == {"0"}
    if not re.search(PRINTS_NO_CALLS + "|Kimi", path.name):
        assert answers[-1].status == 0, answers[-1].error


def test_a_long_chat_stays_within_the_bounds(driver, path):
    driver.use(path.read_text())
    messages = long_chat(2000, 40)
    if re.search(PRINTS_NO_CALLS + "|Kimi", path.name):
        messages = [each for each in messages[1:] if len(each) == 2]
    answer = driver.ask(request=with_text_arguments({"messages": messages, "tools": [AWKWARD]}))
    assert answer.status == 0, answer.error
    assert answer.text.count("Some words") >= 1800
