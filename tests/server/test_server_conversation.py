"""Long conversations with models that can resume only from a snapshot."""

import os

import pytest
from support.locations import CORPUS, needs_corpus

from app import tiny_model

SLACK = 64 + 48  # a page, and what a template puts between two messages
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}
# In each a snapshot takes 64 KB or so, which is as much as a thousand tokens' pages.
CONFIGS = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
    "windowed": {
        "model_type": "gemma4_text",
        "sliding_window": 129,
        "head_dim": 128,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
}
DROPS_OLD_THINKING = """
{%- set state = namespace(asked=0) %}
{%- for m in messages if m.role == "user" %}{% set state.asked = m.content %}{% endfor %}
{%- for m in messages %}<s>{{ m.role }}:
    {%- if m.content == state.asked %}{% set state.fresh = true %}{% endif %}
    {%- if state.fresh and m.reasoning_content %}[think]{{ m.reasoning_content }}[/]{% endif %}
    {{- m.content or "" }}{{ tools | tojson if loop.first and tools }}
    {%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>
{%- endfor %}<s>assistant:[think]"""
TEMPLATES = ["Qwen--Qwen3.5-4B", "google--gemma-4-31B-it", "openai--gpt-oss-20b"]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "Where"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "read", "description": "Reads. " * 40, "parameters": PARAMETERS},
    }
]


def say(role, topic, length):
    return {"role": role, "content": (f"{topic} and so on, " * length)[:length] + "."}


def tool_turn(turn):
    function = {"name": "read", "arguments": f'{{"path": "{turn}"}}'}
    call = {"id": f"call{turn}", "type": "function", "function": function}
    thought = say("assistant", f"Thought {turn}", 70 + turn)["content"]
    return [
        {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": [call]},
        say("tool", f"File {turn}", 100 + 3 * turn) | {"tool_call_id": call["id"]},
    ]


class Client:
    def __init__(self, serve, folder, kind, template, *options):
        files = tiny_model.without(tiny_model.FILES, "model.safetensors") | {
            "config.json": tiny_model.as_json(SIZES | CONFIGS[kind]),
            "chat_template.jinja": template.encode(),
        }
        self.server = serve(tiny_model.write(folder, files), "--random-weights", *options)
        self.prompts = [[]]

    def missed(self, messages, **settings):
        """Sends a chat. Of the tokens that it shares with an earlier one, how many are computed."""
        body = {"messages": messages, "tools": TOOLS, "tool_choice": "none"}
        tokens = self.server.ask("/tokenize", body).json["tokens"]
        shared = max(len(os.path.commonprefix([tokens, each])) for each in self.prompts)
        self.prompts.append(tokens)
        usage = self.server.chat(**body, **settings).json["usage"]
        assert usage["prompt_tokens"] == len(tokens)
        return shared - usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, None) for kind in CONFIGS]
    + [pytest.param("hybrid", name, marks=needs_corpus) for name in TEMPLATES],
)
def test_twenty_tool_turns_compute_only_the_changed_tail(serve, tmp_path, kind, name):
    """The cache has room for a fraction of the snapshots, so those that matter must stay."""
    template = (CORPUS / "templates" / f"{name}.jinja").read_text() if name else DROPS_OLD_THINKING
    client = Client(serve, tmp_path / kind, kind, template, "--cache-size", "2MB")
    system = say("system", "Rules", 2000 if name else 8000)
    messages = [system, say("user", "Task", 150)]
    client.missed(messages)
    for turn in range(20):
        messages += tool_turn(turn)
        if turn in (2, 18):
            messages += [say("assistant", f"Done {turn}", 90), say("user", f"More {turn}", 90)]
        assert client.missed(messages) < SLACK, turn
        client.server.chat(messages=[say("user", f"Title {turn}", 200)])
        assert client.server.metric("cache_bytes") <= 2e6
    assert client.missed([system, say("user", "Another task", 150)]) < SLACK


def test_a_page_that_ends_in_the_opened_thinking_is_not_the_only_snapshot(serve, tmp_path):
    client = Client(serve, tmp_path / "hybrid", "hybrid", DROPS_OLD_THINKING)
    for length in range(300, 364, 4):
        messages = [say("user", f"Of {length}", length)]
        client.missed(messages)
        messages += [say("assistant", "Done", 50), say("user", "More", 50)]
        assert client.missed(messages) < SLACK, length


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_chat_seen_once_can_be_edited_at_a_late_message(serve, tmp_path, kind):
    client = Client(serve, tmp_path / kind, kind, DROPS_OLD_THINKING)
    messages = [say("system", "Rules", 500)]
    messages += [say(("user", "assistant")[i % 2], f"{i} words", 60) for i in range(101)]
    client.missed(messages)
    pages = len(client.prompts[-1]) * 2 * 16 * 2
    assert client.server.metric("cache_bytes") < pages + 16 * 75e3
    for kept in (1, 91, 95, 99):
        assert client.missed([*messages[:kept], say("user", "Instead", 100)]) < SLACK, kept


def test_room_for_three_more_states_is_enough_for_a_chat(serve, tmp_path):
    """Nothing that follows a prompt is sent again, so its snapshot must outlast the answer's."""
    start = (serve, tmp_path / "hybrid", "hybrid", DROPS_OLD_THINKING, "--context", "4096")
    pages, state = 4096 * 64, 71680
    memory = int(Client(*start).server.metric("device_bytes")) + pages + 4 * state
    client = Client(*start, "--memory", str(memory))
    messages = [say("system", "Rules", 300)]
    for turn in range(6):
        messages += [say(role, f"{turn} {role}", 120) for role in ("user", "assistant")]
        messages.append(say("user", f"Question {turn}", 120))
        missed = client.missed(messages, max_tokens=150, ignore_eos=True)
        assert missed < SLACK, turn
        messages.append(say("assistant", f"Answer {turn}", 20))


@pytest.mark.parametrize("kind", CONFIGS)
def test_snapshots_for_edits_do_not_evict_those_for_next_turns(serve, tmp_path, kind):
    client = Client(serve, tmp_path / kind, kind, DROPS_OLD_THINKING, "--cache-size", "2MB")
    messages = [say("user", "Task", 500)]
    client.missed(messages)
    for chat in range(3):
        client.missed([say(("user", "assistant")[i % 2], f"{chat} {i}", 130) for i in range(15)])
    assert client.missed([*messages, say("assistant", "Done", 50), say("user", "More", 50)]) < SLACK
