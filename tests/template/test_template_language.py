"""The language itself, against jinja2 as transformers sets it up. It needs no corpus."""

import itertools
import random
import re
import struct

import pytest
from template_chats import AWKWARD, TEXTS
from template_driver import UNSUPPORTED, assert_matches, oracle

pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")

VARIABLES = {
    "s": " Héllo, wOrld-ß  it's\n<b> ",
    "n": None,
    "xs": [3, 1, 2],
    "ws": ["b", "A", "a", "C"],
    "d": {"b": 1, "A": [1.5, None], "items": "own", "pop": 2},
    "people": [{"n": "Bo", "age": 3, "t": {"k": 1}}, {"n": "al", "age": 3}, {"n": "Cy", "age": 1}],
    "tool": AWKWARD,
    "wide": {f"key{i}": i for i in range(40)},
}

# A template a line; an indented line goes on from the one before it.
STATEMENTS = r"""
a⏎  {% if true %}⏎  b⏎  {% endif %}⏎c⏎
  {# note #}⏎a {# x #} b⏎ {#- y -#} c {#+ z +#}⏎d
a  {%- if true -%}  b  {%+ endif +%}⏎ {{- 1 -}} ⏎ {{+ 2 }}⏎⏎
 {{ 1 }} {% if true %} {% endif %}⏎	{%+ if true %}x{% endif %}
a⏎  {% raw %}⏎{{ x }} {% if %}⏎  {% endraw %}⏎b {%- raw -%} c {%- endraw -%} d
{ {{ {'a': {'b': 1}} }} } {{ '}}' }} {{ "%}" }} {
{{ 'a\n\t\x41\u00e9\U0001F9A6\101\q\\\'' "b\"" 'c\⏎d\é' }}
{{ 1_000 }} {{ 0x1F }} {{ 0b11 }} {{ 0o17 }} {{ 1e3 }} {{ 1_0.5E-2 }} {{ people.0.t.k }} {{ 00 }}
{{ 1, 2 }} {{ (1,) }} {{ () }} {{ [1, 2,] }} {{ {1: 2, 1.0: 3, (1, 'a'): none,} }}
{{ -2 ** 2 }} {{ 2 ** 3 ** 2 }} {{ 1 + 2 * 3 }} {{ 1 ~ 2 * 3 }} {{ -xs[0] | abs }} {{ - - 1 }}
{{ not 1 == 2 }} {{ 1 < 2 < 2 }} {{ not n and 0 or 'x' }} {{ 1 not in xs }} {{ not not s }}
{{ 1 if n }}|{{ 1 if n else 2 if n else 3 }}|{{ (1 if n) is defined }}|{{ 1 if s if n else 4 }}
{{ 4 is divisibleby 2 }} {{ 1 is in xs }} {{ n is not none or 1 is eq(1) }} {{ 1 + 1 is odd }}
{% for x in xs %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}
    {% endfor %}
{% for x in xs %}{{ loop.first }}{{ loop.last }}{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}
{% for x in ws %}{{ loop.cycle(1, 2) }}{{ loop.changed(x | lower) }}{{ loop['length'] }}
    {% endfor %}
{% for x in xs if x > 1 %}{{ x }}{{ loop.last }}{{ loop.length }}{% else %}no{% endfor %}
{% for x in u %}a{% else %}no{% endfor %}{% for x in xs %}{% break %}{% else %}cut{% endfor %}
{% for x in xs %}{% for y in [] %}{% else %}{% continue %}{% endfor %}{{ x }}{% endfor %}
{% for x in xs %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}a{% endfor %}
{% set a = namespace(b=0) %}{% for x in xs if not a.b %}{{ x }}{% set a.b = 1 %}{% endfor %}
{% for a, (b, c) in [(1, 'xy'), [2, (3, 4)]] %}{{ a }}{{ b }}{{ c }}{% endfor %}
{% for x in xs %}{% for y in xs if loop.first %}{{ y }}{% endfor %}{% endfor %}
{% for x in [1, [2, [3]]] recursive %}{{ loop(x) if x is iterable else loop.depth }}{% endfor %}
{% for k in wide %}{{ wide[k] }}{% endfor %}{% for c in 'né🦦' %}{{ c }}.{% endfor %}
{% set a = 1 %}{% for x in xs %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}{{ x }}
{% for x in xs %}{% if x == 3 %}{% set a = 1 %}{% endif %}[{{ a }}]{% endfor %}
{% for x in [1] %}[{{ s }}]{% endfor %}{% set s = 1 %}
{% for x in [1] %}[{{ s }}]{% endfor %}{% if n %}{% set s = 1 %}{% endif %}
{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}{% set s = s | trim %}{{ s }}
{% set a %} x{{ 1 }}{% set b = 2 %} {% endset %}[{{ a }}
    {{ b }}]{% set c | trim %} y {% endset %}{{ c }}
{% filter upper | replace('A', 'b') %}a{{ s }}{% endfilter %}
{% with a = 1, s = s | length %}{{ a }}{{ s }}{% endwith %}{{ a }}
{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}[{{ a }}]
{% macro m(a, b=a ~ 'x', c=3) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ m(1) }}{{ m(c=1) }}
    {{ m(1, u) }}
{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, k=3) }}{{ m(*xs, **d) }}{{ m() }}
{% macro m(i) %}{{ i }}{{ m(i - 1) if i }}{{ late }}{% endmacro %}{% set late = '.' %}{{ m(40) }}
{% macro m() %}[{{ x }}]{% endmacro %}{% for x in xs %}{{ m() }}{% endfor %}
{% macro m(a) %}<{{ caller(a) }}>{% endmacro %}{% call(b) m(1) %}{{ b }}{{ s }}{% endcall %}
{% set a = namespace() %}{% for x in ws %}{% macro m() %}{{ x }}{% endmacro %}
    {% set a.m = m %}{{ a.m() }}{% endfor %}
{% set a = namespace({'b': ''}, c=[]) %}{% for w in ws %}{% set a.b = w + a.b + w %}
    {% set a.c = a.c + [w ~ 1] %}{% endfor %}{{ a.b }}{{ a['c'] }}
{% set a = s ~ 1 ~ 2 %}{% set b = a + 'x' %}{% set c = a + 'y' %}{{ 'p' + a }}{{ 'q' + a }}
    {{ b }}{{ c }}
{% set a = namespace(b='') %}{% macro m(x) %}{% set a.b = a.b ~ x %}{% endmacro %}
    {% for x in xs %}{{ m(x) }}{% endfor %}{{ a.b }}
{% set g = xs | select %}{{ g | first }}{{ 1 in g }}{{ g | list }}{{ g | list }}{{ 1 if g }}
{% set j = joiner('|') %}{% set c = cycler(1, 2) %}{% for x in xs %}{{ j() }}{{ c.next() }}
    {{ c.current }}{% endfor %}
{{ d.items is callable }} {{ d['items'] }} {{ d.pop is defined }} {{ d['pop'] }}
    {{ xs.append is defined }}
{{ dict(d, z=1) }} {{ dict([(1, 2)]) }} {{ range(5, 0, -2) | list }} {{ range(9)[1::3] | list }}
{{ '<' + '<' | safe + '"' }} {{ '<' ~ '<' | safe }} {{ [s | e] }} {{ s | e | e }}
    {{ s | e | forceescape }}
{% if n %}{{ 1 | nosuch }}{% endif %}{{ 1 is nosuch if n else 2 }}
{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ bos_token }} {{ pad_token is defined }}
{{ strftime_now('%Y é %%') }} {{ strftime_now('%B %b %A %-d%z%Z %') | length > 9 }}
{{ tool | tojson }} {{ tool }} {{ tool | tojson(indent=2, sort_keys=true) }}
    {{ [[], {}] | tojson(indent=0) }}
{{ tool | tojson(true, '	', (',', ':')) }}
    {{ {1: 2, none: 1e999, false: (1,), 1.5: '🦦'} | tojson(true) }}
{{ '%s|%5s|%-5s|%.2s|%r|%%' % (1, 'é', n, 'abc', 'x') }} {{ '%(b)s' % d }} {{ '%s' % xs }}
{{ '%d|%03d|%+d|%x|%.2f|%8.3e|%g|%05d' | format(1.9, 7, 1, 255, 2.675, 12345.678, 1e-5, -3) }}
{{ '{} {{}} {!r} {k}'.format(1, 'a', k=n) }} {{ '{1}{0}'.format(1, 2) }}
{{ '{:>4}|{:*<4}|{:^5}|{:04d}|{:+.1f}|{:.1%}|{:.2}|{:6}'
    .format('é', 1, 'ab', -5, 2, 0.5, 'abc', 1.5) }}
{{ people | map(attribute='t.k', default=0) | list }} {{ people | join('/', attribute='n') }}
{{ people | selectattr('age', '>', 1) | map(attribute='n') | map('replace', 'o', 'x') | list }}
{{ people | rejectattr('t') | list }} {{ people | selectattr('t', 'defined') | first }}
{{ people | sort(attribute='age,n') }} {{ people | sort(true, attribute='age') }}
{{ people | unique(attribute='age') | list }} {{ people | sum('age', 1) }}
    {{ people | max(attribute='n') }}
{% if %}{% endif %}
{% if n %}
{% endif %}
{% for x in xs %}{% endif %}
{% break %}
{% set 1 = 2 %}
{% set s.a = 1 %}
{% set a, b = xs %}
{% macro m(a=1, b) %}{% endmacro %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{% for x in [] %}{{ 1 | nosuch }}{% endfor %}
{% include 'x' %}
{% do xs.append(1) %}
{{ xs.append(1) }}
{{ d.update(a=1) }}
{{ d.get('z', default=1) }}
{{ '{:+}'.format('a') }}
{{ raise_exception('No ' ~ s) }}
{{ u.a }}
{{ 'open }}
{{ (1 }}
{{ 1 2 }}
{{ 1 ? 2 }}
{{ 01 }}
{{ dict(a=1, 2) }}
{# open.
"""
STATEMENT_LIST = STATEMENTS.strip("\n").replace("\n    ", "").split("\n")

# Each of these is tried on each of the values, as `v`, and pairs as `v` and `w`.
VALUES = """u n true 0 -7 2.5 '' s 'ab' '12' xs ws [] (1,2) d {} range(3) d.keys() d.items()"""
OPERATORS = ["+", "-", "*", "/", "//", "%", "~", "==", "<", ">=", "in", "and", "or"]
FILTERS = """abs batch(2,0)|list capitalize center(9) count default('x') d('x',true) dictsort
dictsort(true,reverse=true) escape first float indent indent(2,true,true) indent('>') int int(9)
items|list join join(',') last length list lower map('string')|list max min(true) reject|list
replace('a','xx') replace('','-',2) reverse|list round round(1,'ceil') safe select('string')|list
sort sort(true,true) string sum title tojson tojson(indent=1) trim trim('ba') truncate(9,leeway=0)
truncate(5,true,'',0) unique|list upper wordcount"""
TESTS = """boolean callable defined escaped false float integer iterable lower mapping none number
sequence string true undefined upper sameas(none) sameas(false) ne(0) in(xs)"""
ACCESSES = """[0] [-1] [9] [-9] ['b'] .b [n] [xs] [1:]|list [:-1]|list [::-1]|list [-9:9:2]|list
[2:1]|list [5:0:-2]|list [::0] .get('b') .get('z',1) .values() .count('a') .index('b') ()"""
METHODS = """capitalize() center(8,'*') count('') count('e',2) endswith(('x','r')) find('e')
find('',99) rfind('e',0,-2) isalnum() isalpha() isdigit() islower() isspace() isupper() join(ws)
ljust(7) rjust(7,'é') lower() upper() title() lstrip() rstrip() strip() strip('\\n<') split()
split(none,1) rsplit(none,1) split('n') rsplit('n',1) split(sep='>',maxsplit=1) split('')
splitlines() splitlines(true) partition('n') rpartition('n') removeprefix('<t') removesuffix('y')
replace('n','é',1) replace('','.') startswith('e',1) zfill(8)"""


def check(driver, template, **variables):
    answer = driver.evaluate(template, **variables)
    assert_matches(answer, oracle(template, chat_template_kwargs=variables), template)


@pytest.mark.parametrize("template", STATEMENT_LIST)
def test_statements(driver, template):
    check(driver, template.replace("⏎", "\n"), **VARIABLES)


def check_on_values(driver, expression, choices):
    """One template takes its values by index, so that each side compiles it once."""
    listed = ", ".join(VALUES.split())
    template = f"{{% set v, w = [{listed}][i], [{listed}][j] %}}{{{{ {expression} }}}}"
    driver.use(template)
    for i, j in choices:
        variables = VARIABLES | {"i": i, "j": j, "people": 0, "tool": 0, "wide": 0}
        answer = driver.render(chat_template_kwargs=variables)
        # Tine may refuse by name to print or to compare a range or a view of a dict.
        if answer.status != UNSUPPORTED or max(i, j) < VALUES.split().index("range(3)"):
            expected = oracle(template, chat_template_kwargs=variables)
            assert_matches(answer, expected, (VALUES.split()[i], VALUES.split()[j]))


@pytest.mark.parametrize("operator", OPERATORS)
def test_operators(driver, operator):
    count = VALUES.split().index("d.keys()")  # views are sets to Python's operators
    check_on_values(driver, f"v {operator} w", itertools.product(range(count), repeat=2))


@pytest.mark.parametrize(
    "ending",
    [f"|{each}" for each in FILTERS.split()]
    + [f" is {each}" for each in TESTS.split()]
    + ACCESSES.split(),
)
def test_filters_tests_and_accesses(driver, ending):
    check_on_values(driver, "v" + ending, ((i, 0) for i in range(len(VALUES.split()))))


@pytest.mark.parametrize("method", METHODS.split())
def test_string_methods(driver, method):
    template = f"{{% for text in texts %}}{{{{ [text.{method}] }}}}{{% endfor %}}"
    check(driver, template, texts=[*TEXTS, "-12", "ǆﬁ ᾳ ΑΣ' Σ", "UP 1"], ws=["a", "b"])


def test_floats_print_as_in_python(driver):
    rng = random.Random(1)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(2000)]
    floats = [each for each in floats if each - each == 0]
    floats += [2.0**power for power in range(-1074, 1024)] + [
        10.0**power for power in range(-9, 24)
    ]
    check(driver, "{{ floats }}{{ floats | tojson }}", floats=[*floats, -0.0, 0.1 + 0.2, 1 / 3])


def test_characters_change_case_and_print_as_in_python(driver):
    """Unicode 3.2's characters, which every version of Python and of utf8proc knows."""
    from unicodedata import ucd_3_2_0

    known = [chr(code) for code in range(0x10000)]
    known = [each for each in known if ucd_3_2_0.category(each) not in ("Cn", "Cs", "Co", "Lo")]
    template = (
        "{% for c in text %}{{ [c.upper(), c.lower(), c.title(), c.isspace()] }}\n{% endfor %}"
    )
    answer = driver.evaluate(template, text="".join(known))
    expected = oracle(template, chat_template_kwargs={"text": "".join(known)})
    assert answer.text.split("\n") == expected.split("\n")


def test_random_whitespace_control(driver):
    rng = random.Random(2)

    def tag(opener, inside, closer, closing_signs=("", "", "-", "+")):
        gap = "".join(rng.choices(["", " ", "\t", "\n", "\r\n", "x", "\u00a0"], k=3))
        return (
            gap
            + opener
            + rng.choice(["", "", "-", "+"])
            + inside
            + rng.choice(closing_signs)
            + closer
        )

    for _ in range(200):
        inner = [tag("{{", " 1 ", "}}", ("", "-")), tag("{#", " c ", "#}")]
        inner.append(tag("{%", " raw ", "%}", ("", "-")) + tag("{%", " endraw ", "%}"))
        body = "".join(rng.sample(inner, 2))
        ending = rng.choice(["", "\n", "\n\n", " \n"])
        check(driver, tag("{%", " if true ", "%}") + body + tag("{%", " endif ", "%}") + ending)


def random_block(rng, depth):
    name, other = rng.choices("abc", k=2)
    if depth == 0 or rng.random() < 0.45:
        return rng.choice(
            [f"[{{{{ {name} }}}}]", f"{{% set {name} = {other} ~ {rng.randrange(9)} %}}"]
        )
    opener, closer = rng.choice(
        [
            (f"{{% if {name} %}}", "{% endif %}"),
            (f"{{% if not {name} %}}{{% else %}}", "{% endif %}"),
            (f"{{% for {name} in [1, 2] %}}", "{% endfor %}"),
            (f"{{% for x in [1, 2] if {name} %}}{{% else %}}", "{% endfor %}"),
            (f"{{% with {name} = {other} %}}", "{% endwith %}"),
            (f"{{% set {name} %}}", "{% endset %}"),
            (f"{{% macro m({name}) %}}", "{% endmacro %}{{ m(7) }}"),
        ]
    )
    return opener + "".join(random_block(rng, depth - 1) for _ in range(3)) + closer


def test_random_scopes(driver):
    rng = random.Random(3)
    for _ in range(150):
        check(driver, "".join(random_block(rng, 2) for _ in range(4)), a="A", b="B")


def damaged(rng):
    """A statement with a word or a symbol dropped, or swapped for one from another."""
    chosen, other = (re.findall(r"\w+|.", line) for line in rng.choices(STATEMENT_LIST, k=2))
    chosen[rng.randrange(len(chosen))] = rng.choice(["", *other])
    return "".join(chosen).replace("⏎", "\n")


def test_damaged_templates_render_or_fail_alike(driver):
    rng = random.Random(4)
    for template in (damaged(rng) for _ in range(400)):
        answer = driver.evaluate(template, **VARIABLES)
        if answer.status != UNSUPPORTED:
            assert_matches(answer, oracle(template, chat_template_kwargs=VARIABLES), template)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("{{ 1 | wordwrap }}", "the filter 'wordwrap'"),
        ("{% if true %}{{ 1 | nosuch }}{% endif %}", "the filter 'nosuch'"),
        ("{{ [1] | map('nosuch') | list }}", "the filter 'nosuch'"),
        ("{{ 1 is nosuch }}", "the test 'nosuch'"),
        ("{{ 'a'.swapcase() }}", "the method 'swapcase'"),
        ("{{ 'a'.nosuch() }}", "'nosuch'"),
        ("{{ nosuch() }}", "'nosuch' is undefined"),
        ("{% extends 'a' %}", "the tag 'extends'"),
        ("{{ 2 ** 64 }}", "beyond 64 bits"),
    ],
)
def test_what_is_unknown_is_named_with_its_line(driver, source, name):
    error = driver.evaluate("one\n{# two\n#}" + source + "\n\n{{ 5 }}").error
    assert "line 3: " in error and name in error
