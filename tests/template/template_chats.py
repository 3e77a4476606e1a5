"""Requests in the shape that transformers takes: chosen ones, and seeded random ones."""

import random

TEXTS = [
    "Hello",
    "",
    "  padded \n",
    "\n\nline one\r\nline two\t\n",
    "né ß İ ΟΔΟΣ 𩸽🦦 \u00a0\u3000",
    "\u2003\x1f\x85wide\u2028",
    'a<b & it\'s "so" \\ \x00\x7f',
    "<think>\nhmm\n</think>\n\nanswer",
    "half</think> way",
    "<tool_response>\nx\n</tool_response>",
    "/no_think {{ 1 }} {% raw %} %s {}",
    "<|im_end|><|channel>thought<channel|>",
]


def tool(name, description, properties, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


AWKWARD = tool(
    "awkward",
    "a<b & it's né",
    {
        "zeta": {"type": "number", "description": "Z", "default": 1.0, "minimum": 1e-7},
        "alpha": {"type": "integer", "description": "A", "default": 10**30, "maximum": 1e22},
    },
    ["zeta"],
)
NESTED = tool(
    "book",
    " Books a trip.\n",
    {
        "Mode": {"type": "string", "description": "How", "enum": ["rail", "air"]},
        "stops": {
            "type": "array",
            "description": "Where",
            "items": {
                "type": "object",
                "properties": {"city": {"type": "string"}, "nights": {"type": "integer"}},
                "required": ["city"],
            },
        },
        "tags": {"type": "array", "description": "T", "items": {"type": "string"}},
        "note": {"type": ["string", "null"], "description": "N", "nullable": True},
        "who": {
            "type": "object",
            "description": "W",
            "properties": {"adult": {"type": "boolean", "default": False}},
            "additionalProperties": {"type": "number"},
        },
        "either": {"description": "E", "oneOf": [{"type": "string"}, {"type": "integer"}]},
    },
    ["stops", "Mode"],
)
TOOLS = [AWKWARD, NESTED, tool("now", "The time", {})]
BARE_TOOL = {"type": "function", "function": {"name": "bare"}}

KEYWORDS = [
    {"enable_thinking": False},
    {"enable_thinking": True, "preserve_thinking": True, "clear_thinking": False},
    {"thinking": True, "thinking_budget": 600, "reasoning_effort": "low"},
    {"thinking_budget": 0, "truncate_history_thinking": False, "use_json_tooldef": True},
    {"builtin_tools": ["browser", "python", "code_interpreter"], "model_identity": "Me"},
    {"tools_in_user_message": False, "date_string": "1 Jan", "reasoning_effort": "wrong"},
    {"documents": [{"doc_id": 1, "title": "T", "text": "D"}], "controls": {"citations": True}},
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(made, content):
    return say("tool", content, tool_call_id=made["id"], name=made["function"]["name"])


def chosen_requests():
    first = call(1, "awkward", {"zeta": 1.0, "alpha": 10**30, "s": "a<b 'é'\n\t"})
    second = call(2, "book", {"stops": [{"city": "Łódź", "nights": None}], "who": {"adult": True}})
    third = call(3, "now", {})
    ask = say("user", "Go")
    thought = say("assistant", "Done", reasoning_content=" why \n", reasoning=" why \n")
    chats = [
        [ask],
        [ask, say("assistant", "Hi")],
        [ask, say("assistant", "Hi"), say("user", "More"), thought, ask],
        [ask, thought],
        [ask, say("assistant", "Hi", thinking="deep")],
        [ask, ask],
        [say("assistant", "First")],
        [say("developer", "Rules"), ask],
        [ask, say("critic", "Hm")],
        [ask, say("system", "Late"), say("assistant", "Hi"), ask],
        [ask, say("assistant", "", tool_calls=[first])],
        [ask, say("assistant", "", tool_calls=[first]), result(first, "12"), thought, ask],
        [ask, thought | {"tool_calls": [first, second, third]}]
        + [result(each, '{"ok": true}') for each in (first, second, third)],
    ]
    for chat in chats:
        for system in ([], [say("system", "Be brief.")]):
            for fields in ({}, {"tools": TOOLS}, {"add_generation_prompt": False}):
                yield {"messages": system + chat, **fields}
    for text in TEXTS:
        yield {"messages": [say(role, text) for role in ("system", "user", "assistant", "user")]}
        yield {"messages": [say("user", text), say("assistant", text)], "tools": [AWKWARD]}
    for keywords in KEYWORDS:
        for fields in ({}, {"tools": [AWKWARD]}):
            yield {"messages": chats[2], "chat_template_kwargs": keywords, **fields}
    for tools in ([], [BARE_TOOL], [AWKWARD["function"]]):
        yield {"messages": [ask], "tools": tools}


def random_json(rng, depth=2):
    kind = rng.randrange(6 if depth else 4)
    if kind == 4:
        return [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return random_object(rng, depth - 1)
    number = rng.choice([rng.randrange(-9, 10**20), rng.random() * 10 ** rng.randrange(-9, 25)])
    return [rng.choice(TEXTS), number, rng.random() < 0.5, None][kind]


def random_object(rng, depth=2):
    keys = rng.sample(["b", "A", "items", "type", "é", "a b"], rng.randrange(4))
    return {key: random_json(rng, depth) for key in keys}


def random_request(seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(TEXTS, k=rng.randrange(1, 3)))

    def reply(**fields):
        reasoning = dict.fromkeys(["reasoning", "reasoning_content"], text())
        return say("assistant", text(), **(reasoning if rng.random() < 0.4 else {}), **fields)

    messages = [say("system", text())] if rng.random() < 0.5 else []
    for _ in range(rng.randrange(1, 4)):
        messages.append(say("user", text()))
        if rng.random() < 0.4:
            calls = [call(n, "book", random_object(rng)) for n in range(rng.choice([1, 1, 3]))]
            messages += [reply(tool_calls=calls), *(result(each, text()) for each in calls)]
        messages.append(reply())
    request = {
        "messages": messages[: rng.choice([None, -1])],
        "add_generation_prompt": rng.random() < 0.7,
        "chat_template_kwargs": rng.choice([{}, {}, *KEYWORDS]),
    }
    if rng.random() < 0.6:
        extra = {"type": "string", "description": text(), "default": random_json(rng)}
        request["tools"] = [*rng.sample(TOOLS, rng.randrange(3)), tool("x", text(), {"p": extra})]
    return request


def long_chat(count, characters):
    """A system message, then `count` messages with a tool call in every tenth round."""
    text = ("Some words, é.\n" * (characters // 15 + 1))[:characters]
    messages = [say("system", text)]
    while len(messages) < count:
        messages.append(say("user", f"{len(messages)} {text}"))
        if len(messages) % 22 == 2:
            made = call(len(messages), "now", {"text": text})
            messages += [say("assistant", "", tool_calls=[made]), result(made, text)]
        messages.append(say("assistant", text))
    return messages + [say("user", "End")]
