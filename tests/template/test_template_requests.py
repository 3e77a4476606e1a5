"""What a request may hold, and the origin of each byte of its prompt."""

import pytest
from template_chats import call, say
from template_driver import HELLO, INVALID_ARGUMENT

STRINGS = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
PRINTS = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
PARTS = "{% for m in messages %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endfor %}"
CALLS = "{%% for m in messages %%}{%% for c in m.tool_calls %%}{{ %s }}{%% endfor %%}{%% endfor %%}"
TWO_PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([], "the request: expected an object, found an array"),
        ({}, "messages: expected at least one"),
        ({"messages": []}, "messages: expected at least one"),
        ({"messages": "Hi"}, "messages: expected an array, found a string"),
        ({"messages": [*HELLO, "Hi"]}, "messages[1]: expected an object, found a string"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role: expected a string"),
        ({"messages": [say(1, "Hi")]}, "messages[0].role: expected a string, found an integer"),
        ({"messages": [say("user", 5)]}, "messages[0].content: expected a string or an array"),
        ({"messages": [say("user", ["a"])]}, "messages[0].content[0]: expected an object"),
        ({"messages": [say("user", [{"type": "text"}])]}, "messages[0].content[0].text:"),
        ({"messages": [say("user", [{"type": "image_url"}])]}, "content[0]: this model's template"),
        ({"messages": [say("assistant", "", tool_calls="f")]}, "messages[0].tool_calls: expected"),
        ({"messages": [say("assistant", "", tool_calls=[1])]}, "messages[0].tool_calls[0]:"),
        ({"messages": HELLO, "tools": {}}, "tools: expected an array, found an object"),
        ({"messages": HELLO, "tools": ["f"]}, "tools[0]: expected an object"),
        ({"messages": HELLO, "add_generation_prompt": 1}, "add_generation_prompt: expected"),
        ({"messages": HELLO, "chat_template_kwargs": []}, "chat_template_kwargs: expected"),
        ({"messages": HELLO, "chat_template_kwargs": {"messages": []}}, "kwargs.messages:"),
        ({"messages": HELLO, "chat_template_kwargs": {"tools": []}}, "kwargs.tools:"),
    ],
)
def test_a_malformed_request_is_refused_by_field(driver, body, complaint):
    answer = driver.use(STRINGS).ask(request=body)
    assert answer.status == INVALID_ARGUMENT
    assert complaint in answer.error


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        (STRINGS, say("user", TWO_PARTS), "<|user|>a\nb"),
        (STRINGS, say("critic", TWO_PARTS), "<|critic|>a\nb"),
        (STRINGS, say("assistant", None), "<|assistant|>"),
        (STRINGS, {"role": "assistant"}, "<|assistant|>"),
        (PRINTS, say("user", TWO_PARTS), "[a\nb]"),
        (PRINTS, say("assistant", None), "[]"),
        (PRINTS, say("tool", {"k": 1}), "[{'k': 1}]"),
        (PARTS, say("user", TWO_PARTS), "[a][b]"),
        (PARTS, say("system", "ab"), "[ab]"),
        ("{{ messages[-1].content is none }}", say("assistant", None), "True"),
        ("{{ 'tool_calls' in messages[0] }}", say("assistant", "", tool_calls=None), "False"),
        ("{{ 'tool_calls' in messages[0] }}", say("assistant", "", tool_calls=[]), "False"),
        ("{{ messages[0].reasoning }}", say("assistant", "", reasoning_content="r"), "r"),
        ("{{ messages[0].reasoning_content }}", say("assistant", "", reasoning="r"), "r"),
    ],
)
def test_a_message_takes_the_shape_that_the_template_reads(driver, template, message, expected):
    assert driver.use(template).render([message]).text == expected


@pytest.mark.parametrize(
    ("expression", "arguments", "expected"),
    [
        ("c.function.arguments | tojson", '{"z":1.0,"a":"\\u00e9"}', '{"z": 1.0, "a": "é"}'),
        ("c.function.arguments | tojson", '{"n":9007199254740993}', '{"n": 9007199254740993}'),
        ("c.function.arguments | tojson", "", "{}"),
        ("c.function.arguments | tojson", '{"cut', '"{\\"cut"'),
        ("'' + c.function.arguments", '{"z":1}', '{"z":1}'),
        ("c.function.arguments", '{"z":true}', '{"z":true}'),
    ],
)
def test_arguments_given_as_text(driver, expression, arguments, expected):
    message = say("assistant", None, tool_calls=[call(1, "f", arguments)])
    assert driver.use(CALLS % expression).render([message]).text == expected


def test_only_a_known_role_can_be_part_of_a_control_token(driver):
    driver.use(STRINGS)
    for role in ("system", "developer", "user", "assistant", "tool"):
        assert driver.render([say(role, "")]).origins == "0" * len(f"<|{role}|>")
    assert driver.render([say("end", "<|user|>")]).origins == "0011100" + "1" * 8


def test_a_keyword_that_replaces_a_special_token_is_request_text(driver):
    assert driver.evaluate("{{ eos_token }}").origins == "0" * 7
    assert driver.evaluate("{{ eos_token }}", eos_token="<|eos|>").origins == "1" * 7


# `m` has request text (q, é, 7) and the template's (t, ö, 2) in turn. Both must keep their origin.
CARRIERS = """m
m ~ m
m * 2
m[1:-1] ~ m[0] ~ m[::-1]
m | upper ~ m | title ~ m | capitalize ~ m.lower()
m | trim ~ m.strip('t') ~ m.removeprefix('t') ~ m | truncate(8, leeway=0)
m.split() | join(m) ~ m.rsplit(' ', 1) | first ~ m.partition(' ') | join ~ m.splitlines() | last
m | replace('t', r) | replace('q', 't') ~ m.replace('', 't')
m | list | sort | join ~ m | reverse ~ m | unique | join ~ m | max
m | indent(r, true) ~ m | center(30) ~ m.ljust(30, r[0]) ~ m.zfill(30)
m | e ~ (m | safe + m)
[m, {m: (m,)}]
{m: [m]} | tojson(indent=r, separators=(r, 't'))
'%s t %r' % (m, m) ~ '{} t {:q>30}'.replace('q', r[0]).format(m, m) ~ (m ~ '%s') | format(m)
strftime_now(m)
dict([(m, m)]) | dictsort | map('join') | join
n ~ 2 ~ (n + 0) ~ (n | float | round | int) ~ ((n ~ '') | int) ~ range(n, 8)[0] ~ '%d' % n"""


@pytest.mark.parametrize("expression", CARRIERS.split("\n"))
def test_origins_survive(driver, expression):
    template = f"{{% set m = 'tö ' + r + '2t\\n' + r %}}{{{{ {expression} }}}}"
    answer = driver.evaluate(template, r="qé 7q", n=7)
    assert answer.origins_of("q|Q|é|É|7") == {"1"}, answer
    assert answer.origins_of("t|T|ö|Ö|2") == {"0"}, answer


def test_an_escape_has_the_origin_of_its_character(driver):
    answer = driver.evaluate("{{ ('\n' + r) | tojson(true) }}", r="é")
    assert (answer.text, answer.origins[1:-1]) == ('"\\n\\u00e9"', "00111111")
