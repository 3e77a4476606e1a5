"""A hostile template fails with the bound's name, and a long chat costs in proportion.

The driver's stack is 256 KB. Work is counted in the interpreter's steps rather than timed: it
charges for every byte that it copies, so a quadratic render of these sizes would reach the bound.
"""

import pytest
from template_chats import say


def repeated(start, change, turns="i in range(20000)", end=""):
    loop = f"{{% for {turns} %}}{{% set ns.x = {change} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{end}"


DEEP = 20000
HOSTILE = {
    "nesting and recursion": [
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{% macro m(a=m()) %}{% endmacro %}{{ m() }}",
        "{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        "{{ " + "(" * DEEP + "1" + ")" * DEEP + " }}",
        "{{ " + "[" * DEEP + "]" * DEEP + " }}",
        "{{ " + "not " * DEEP + "1 }}",
        "{{ " + "-" * DEEP + "1 }}",
        "{{ 1" + " is eq [1" * DEEP + "]" * DEEP + " }}",
        "{{ 1" + " if 0 else 1" * DEEP + " }}",
        "{{ 1" + "|abs" * DEEP + " }}",
        "{% if 1 %}" * DEEP + "{% endif %}" * DEEP,
        "{% set " + "(" * DEEP + "a" + ")" * DEEP + " = 1 %}",
        repeated("[]", "[ns.x]", end="{{ ns.x }}"),
        repeated("{}", "{1: ns.x}", end="{{ ns.x | tojson }}"),
        repeated("[]", "[ns.x]", end="{{ ns.x == [ns.x] }}"),
        repeated("()", "(ns.x,)", end="{{ {ns.x: 1} }}"),
    ],
    "numbers in a range": ["{{ range(10 ** 12) | list }}", "{{ range(100001) | length }}"],
    "MB of text": [
        "{{ 'ab' * 10 ** 15 }}",
        "{{ 'a' | center(10 ** 15) }}",
        "{{ '%999999999999s' % 1 }}",
        "{{ [1] | tojson(indent=10 ** 10) }}",
        "{% set a = 'a' * 10 ** 6 %}{% for i in range(99) %}{{ a }}{% endfor %}",
    ],
    "MB of memory": [
        repeated("'ab'", "ns.x + ns.x"),
        repeated("[1]", "ns.x + ns.x"),
        "{{ ('a' * 3 * 10 ** 7) | list }}",
    ],
    "steps": [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        repeated("[]", "[ns.x, ns.x]", "i in range(60)", "{{ ns.x[0] == ns.x[1] }}"),
        "{% set a = 'a' * 10 ** 6 %}{% for i in range(99999) %}{{ 'b' in a }}{% endfor %}",
    ],
}


@pytest.mark.parametrize(
    ("bound", "template"),
    [(bound, template) for bound, templates in HOSTILE.items() for template in templates],
    ids=lambda text: text[:40],
)
def test_a_bound_stops_the_render(driver, bound, template):
    error = driver.evaluate(template).error
    assert "line 1: the limit" in error and bound in error
    assert driver.evaluate("{{ 1 + 1 }}").text == "2"


def test_long_chains_are_not_deep(driver):
    assert driver.evaluate("{{ 0" + " + 1" * DEEP + " }}").text == str(DEEP)
    branches = "{% if 0 %}" + "{% elif 0 %}" * DEEP + "{% else %}last{% endif %}"
    assert driver.evaluate(branches).text == "last"


def test_a_macro_can_walk_deep_json(driver):
    nested = "end"
    for _ in range(40):
        nested = [nested]
    template = """{% macro m(v) %}{% if v is string %}{{ v }}{% else %}
        {%- for x in v %}{{ '<' + m(x) }}{% endfor %}{% endif %}{% endmacro %}{{ m(nested) }}"""
    assert driver.evaluate(template, nested=nested).text == "<" * 40 + "end"


def test_a_wide_object_is_not_searched_key_by_key(driver):
    wide = {f"{i:06}": 1 for i in range(50000)}
    assert driver.evaluate("{% for k in d %}{{ d[k] }}{% endfor %}", d=wide).text == "1" * 50000


@pytest.mark.parametrize(
    ("start", "change", "expect"),
    [
        ("''", "ns.x + '<' + m.content + '>'", lambda texts: f"<{'><'.join(texts)}>"),
        ("''", "m.content ~ ns.x", lambda texts: "".join(reversed(texts))),
        ("[]", "ns.x + [m.content + '.']", lambda texts: str([text + "." for text in texts])),
    ],
)
def test_ten_megabytes_gathered_piece_by_piece(driver, start, change, expect):
    texts = [f"{i:04} " * 1000 for i in range(2000)]
    driver.use(repeated(start, change, "m in messages", "{{ ns.x }}"))
    answer = driver.render([say("user", text) for text in texts])
    assert answer.error == ""
    same = answer.text == expect(texts)  # pytest would take minutes to show the difference
    assert same


@pytest.mark.parametrize(
    "body",
    [
        "{% set a = big ~ i %}{% set ns.x = ns.x + 1 %}",
        "{% if big ~ i %}{% set ns.x = ns.x + 1 %}{% set ns.y = [i] %}{% endif %}",
        "{% set ns.x = ns.x + (big ~ i).startswith('a') %}{% set ns.y = [i] %}",
    ],
)
def test_leftovers_are_freed(driver, body):
    """Together they come to more than the bound on memory."""
    loop = f"{{% for i in range(2000) %}}{body}{{% endfor %}}"
    template = f"{{% set ns = namespace(x=0) %}}{loop}{{{{ ns.x }}}}"
    assert driver.evaluate(template, big="a" * 150000).text == "2000"
