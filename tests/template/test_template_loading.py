"""Which files give the templates and the special tokens, against transformers' own loading."""

import json
import shutil
import subprocess

import pytest
from support.locations import CHAT_MODEL, download
from template_chats import TOOLS, random_request
from template_driver import BAD_FILE, HELLO, UNSUPPORTED, Driver, oracle, plain_tokenizer

CONFIG, MAP, JINJA = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
EXTRA = "additional_chat_templates/"
SHOW = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ boi }}|{{ add_bos_token }}"


def named(*names):
    return {"chat_template": [{"name": name, "template": f"list {name}"} for name in names]}


def write(folder, files):
    for name, content in files.items():
        data = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {},
        {CONFIG: {"chat_template": "config"}},
        {CONFIG: named("rag", "default", "tool_use")},
        {CONFIG: named("default", "rag")},
        {CONFIG: named("tool_use")},
        {CONFIG: named("default", "tool_use"), JINJA: "file"},
        {CONFIG: {"chat_template": "config"}, "chat_template.json": {"chat_template": "old"}},
        {CONFIG: {"chat_template": "config"}, EXTRA + "tool_use.jinja": "tools"},
        {CONFIG: {"chat_template": "config"}, EXTRA + "notes.txt": "notes"},
        {JINJA: "file", EXTRA + "tool_use.jinja": "tools"},
        {JINJA: "file", EXTRA + "default.jinja": "extra"},
        {JINJA: SHOW, CONFIG: {"eos_token": "e", "bos_token": None, "add_bos_token": True}},
        {JINJA: SHOW, CONFIG: {"eos_token": {"__type": "AddedToken", "content": "e"}}},
        {JINJA: SHOW, CONFIG: {"image_token": "i", "extra_special_tokens": {"boi": "b"}}},
        {JINJA: SHOW, CONFIG: {"eos_token": "e"}, MAP: {"eos_token": {"content": "map"}}},
        {JINJA: SHOW, CONFIG: {"eos_token": "e", "bos_token": "b"}, MAP: {"bos_token": None}},
        {JINJA: SHOW, CONFIG: {"added_tokens_decoder": {}}, MAP: {"eos_token": "map"}},
    ],
)
def test_the_same_files_win_as_in_transformers(driver, tmp_path, files):
    plain_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    reference = type(plain_tokenizer()).from_pretrained(write(tmp_path, files))
    loaded = driver.load(tmp_path)
    assert loaded.has_template == (reference.chat_template is not None)
    assert loaded.eos_token == (reference.eos_token or "")
    for tools in (None, [], TOOLS):
        answer = driver.render(tools=tools)
        try:
            assert answer.text == reference.apply_chat_template(HELLO, tools, tokenize=False)
        except ValueError:
            assert answer.status == UNSUPPORTED and "chat template" in answer.error


def test_a_processors_template_is_the_last_resort(driver, tmp_path):
    driver.load(write(tmp_path, {"chat_template.json": {"chat_template": "old"}}))
    assert driver.render().text == "old"


def test_a_real_model(driver):
    from transformers import AutoTokenizer

    folder = download(CHAT_MODEL, weights=False)
    reference = AutoTokenizer.from_pretrained(folder)
    assert driver.load(folder).eos_token == reference.eos_token
    for messages in (random_request(seed)["messages"] for seed in range(20)):
        expected = reference.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        assert driver.render(messages).text == expected


@pytest.mark.parametrize("name", [JINJA, CONFIG])
def test_files_saved_on_windows(driver, tmp_path, name):
    clean = "{% if true %}\n  a\n  {% endif %}\n{{ 'b\nc' }}\n"
    saved = clean.replace("\n", "\r\n")
    if name == CONFIG:
        saved = json.dumps({"chat_template": saved}, indent=2).replace("\n", "\r\n")
    driver.load(write(tmp_path, {name: "\ufeff" + saved}))
    assert driver.render().text == oracle(clean) == "  a\nb\nc"


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({JINJA: "a\n{% if %}"}, "chat_template.jinja: line 2: expected an expression"),
        ({JINJA: "a".encode("utf-16")}, "chat_template.jinja is UTF-16"),
        ({JINJA: "a" * (2 << 20)}, "the limit is 1048576"),
        ({JINJA: "version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({CONFIG: {"chat_template": 5}}, "tokenizer_config.json: chat_template: expected a string"),
        ({"chat_template.json": "{"}, "chat_template.json: bad JSON"),
    ],
)
def test_a_bad_template_fails_only_when_it_is_rendered(driver, tmp_path, files, complaint):
    assert driver.load(write(tmp_path, files)).status == 0
    answer = driver.render()
    assert answer.status == BAD_FILE and complaint in answer.error


def test_a_bad_config_fails_the_load(driver, tmp_path):
    assert "tokenizer_config.json: bad JSON" in driver.load(write(tmp_path, {CONFIG: "{"})).error


def test_the_locale_changes_nothing(tmp_path):
    source = write(tmp_path, {"comma.def": LOCALE}) / "comma.def"
    if shutil.which("localedef"):  # it warns of the categories left out, and so exits with 1
        subprocess.run(["localedef", "-c", "-i", source, tmp_path / "comma"], capture_output=True)
    if not (tmp_path / "comma" / "LC_TIME").exists():
        pytest.skip("localedef cannot make a locale here")
    template = "{{ 1.5 }} {{ x | tojson }} {{ '%.1f' % '2.5' | float }} {{ strftime_now('%b') }}"
    # With LOCPATH set, glibc's newlocale leaks its copy of the path.
    environment = {"LOCPATH": str(tmp_path), "LC_ALL": "comma", "ASAN_OPTIONS": "detect_leaks=0"}
    with Driver(tmp_path, environment) as driver:
        assert driver.evaluate(template, x=0.25).text == oracle(template, x=0.25)


LOCALE = f"""LC_NUMERIC
decimal_point ","
thousands_sep ""
grouping -1
END LC_NUMERIC
LC_TIME
abmon {";".join(['"Mon"'] * 12)}
END LC_TIME
"""
