"""Answers through the real client, against `tine run`, the tokenizers library and transformers."""

import json
import time

import openai
import pytest
from app.tine_program import Tine
from support.locations import CHAT_MODEL, download
from tine_server import HELLO

from app import tiny_model

SAMPLED = {"temperature": 20, "seed": 7, "max_tokens": 24}


def ids_of(text):
    return tiny_model.TOKENIZER.encode(text).ids


@pytest.fixture
def run(tiny, tmp_path):
    """The text, the tokens and the lines of `tine run`."""

    def answer(*words, **settings):
        options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        usual = ["--json", "--device", "ref", "--tuning", "off"]
        lines = Tine(tmp_path).lines("run", tiny, "Hello", *usual, *words, *options)
        return "".join(x["text"] for x in lines), [x["token"] for x in lines[:-1]], lines

    return answer


def test_a_chat_streamed_and_not_equals_the_command_line(server, run):
    text, tokens, (*_, last) = run(**SAMPLED)
    request = {"model": "any name", "messages": HELLO, **SAMPLED}
    whole = server.client.chat.completions.create(**request)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", text)
    assert (choice.finish_reason, whole.model) == (last["finish"], "tiny")
    counts = (last["prompt_tokens"], len(tokens))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts

    stream = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, finish, usage = stream
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(x.choices[0].delta.content or "" for x in [*chunks, finish]) == text
    assert {x.choices[0].finish_reason for x in chunks} == {None}
    assert finish.choices[0].finish_reason == last["finish"]
    assert (usage.choices, usage.usage.total_tokens) == ([], sum(counts))
    assert len({x.id for x in [*chunks, finish, usage]}) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.8},
        {"repetition_penalty": 50},
        {"presence_penalty": -30},
        {"frequency_penalty": -30},
        {"seed": 0},
    ],
    ids=str,
)
def test_each_sampling_field_arrives(server, run, setting):
    base = SAMPLED | {"temperature": 4, "return_token_ids": True}
    _, tokens, _ = run("--raw", **SAMPLED | {"temperature": 4} | setting)
    assert server.complete(**base | setting).json["choices"][0]["token_ids"] == tokens


def test_null_is_unset_and_unknown_fields_are_ignored(server):
    unset = dict.fromkeys(["top_p", "stop", "n", "tools", "stream", "logprobs", "logit_bias"])
    harmless = {"user": "x", "chat_id": 3, "tools": [], "top_k": -1, "typical_p": 1, "stop": ""}
    harmless |= {"response_format": {"type": "text"}, "tool_choice": "auto", "modalities": ["text"]}
    harmless |= {"dynatemp_range": 0, "top_n_sigma": -1, "n_predict": -1}
    plain = server.chat(**SAMPLED).json["choices"]
    assert server.chat(**SAMPLED, **unset).json["choices"] == plain
    assert server.chat(**SAMPLED, **harmless).json["choices"] == plain


def test_the_operator_sets_defaults(serve, tiny, run):
    own = serve(tiny, "--device", "ref", "--temperature", 20, "--seed", 7, "--max-tokens", 24)
    assert own.complete(max_tokens=None).json["choices"][0]["text"] == run("--raw", **SAMPLED)[0]
    assert own.complete(max_tokens=30, ignore_eos=True).json["usage"]["completion_tokens"] == 30


def test_choices_are_streams_with_growing_seeds(server):
    prompts = ["Hello", ids_of("Bye")]
    alone = [
        server.complete(**SAMPLED | {"prompt": prompts[i // 2], "seed": 7 + i}).json["choices"][0]
        for i in range(4)
    ]
    together = server.complete(prompt=prompts, n=2, **SAMPLED).json
    assert together["choices"] == [choice | {"index": i} for i, choice in enumerate(alone)]
    assert together["usage"]["prompt_tokens"] == len("HelloBye")
    texts = [""] * 4
    for event in server.complete(prompt=prompts, n=2, stream=True, **SAMPLED).events:
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == [choice["text"] for choice in alone]


def test_a_chat_is_read_once_for_all_its_choices(server):
    alone = [server.chat(**SAMPLED | {"seed": 7 + i}).json["choices"][0] for i in range(3)]
    together = server.chat(**SAMPLED, n=3).json["choices"]
    assert together == [choice | {"index": i} for i, choice in enumerate(alone)]

    def seconds(n):
        start = time.monotonic()
        assert server.chat(n=n, max_tokens=0, padding=[0] * 300_000).status == 200
        return time.monotonic() - start

    assert seconds(256) < 20 * seconds(1)


def test_how_answers_end(server):
    def outcome(**body):
        reply = server.complete(temperature=0, **body).json
        (choice,) = reply["choices"]
        return choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]

    only_x = {ids_of("x")[0]: 500}
    ending = only_x | {tiny_model.END: 1000}
    assert outcome(logit_bias=only_x) == ("xxxx", "length", 4)
    assert outcome(logit_bias=only_x, max_completion_tokens=2) == ("xx", "length", 2)
    assert outcome(logit_bias=only_x, max_tokens=None, n_predict=2) == ("xx", "length", 2)
    assert outcome(logit_bias=only_x, stop="xx") == ("", "stop", 2)
    assert outcome(logit_bias=only_x, stop=["xy"]) == ("xxxx", "length", 4)
    assert outcome(logit_bias=ending) == ("", "stop", 1)
    assert outcome(logit_bias=ending, min_tokens=2) == ("xx", "stop", 3)
    assert outcome(logit_bias=ending, ignore_eos=True)[1:] == ("length", 4)
    assert outcome(logit_bias=only_x, prompt="a" * 255, max_tokens=10**30) == ("x", "length", 1)
    assert outcome(max_tokens=0) == ("", "length", 0)


def test_a_prompt_that_is_too_long(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.completions.create(model="", prompt="a" * 300, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert "300 tokens" in caught.value.message
    assert "maximum context length is 256 tokens" in caught.value.message


def test_what_a_benchmark_client_needs(server):
    events = server.chat(
        messages=[{"role": "user", "content": ""}],
        **SAMPLED,
        min_tokens=24,
        ignore_eos=True,
        return_token_ids=True,
        stream=True,
        stream_options={"include_usage": True},
    ).events
    assert ["usage" in event for event in events] == [False] * 25 + [True]
    assert [len(event["choices"][0]["token_ids"]) for event in events[:-1]] == [1] * 24 + [0]
    assert events[0]["prompt_token_ids"] == ids_of("<s>user:</s><s>assistant:")


def test_echo_scores_every_token_as_transformers_does(server, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    text = 'Zoé said "🦦" and left. ' * 4
    tokens = ids_of(text)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([tokens])).logits[0]
    expected = logits.log_softmax(-1)
    server.complete(prompt=tokens)  # so that the prefix cache holds it
    for max_tokens, bias in [(1, {tiny_model.END: 1000}), (0, {})]:
        (choice,) = server.client.completions.create(
            model="", prompt=[tokens], echo=True, logprobs=2, max_tokens=max_tokens, logit_bias=bias
        ).choices
        scored = tokens[1:] + [tiny_model.END] * max_tokens
        first, *values = choice.logprobs.token_logprobs
        assert (choice.text, first, choice.logprobs.top_logprobs[0]) == (text, None, None)
        wanted = [expected[i, token].item() for i, token in enumerate(scored)]
        assert values == pytest.approx(wanted, abs=2e-3)
        for row, listed in zip(expected, choice.logprobs.top_logprobs[1:], strict=False):
            best = sorted(listed.values(), reverse=True)[:2]
            assert best == pytest.approx(row.topk(2).values.tolist(), abs=2e-3)
        assert choice.logprobs.tokens[:5] == ["Z", "o", r"bytes:\xc3", r"bytes:\xa9", " "]
        assert choice.logprobs.text_offset[4:7] == [3, 4, 5]
        assert choice.logprobs.text_offset[len(tokens) :] == [len(text)] * max_tokens


def test_offsets_in_an_echo_that_the_tokenizer_normalises(serve, tmp_path):
    from tokenizers import normalizers

    tokenizer = tiny_model.make_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    files = tiny_model.FILES | {"tokenizer.json": tokenizer.to_str().encode()}
    own = serve(tiny_model.write(tmp_path, files))
    reply = own.complete(prompt="Zoe\u0301 RAN on", echo=True, logprobs=0, max_tokens=1)
    assert reply.json["choices"][0]["logprobs"]["text_offset"] == [0, 1, 2, 2, *range(4, 12)]


@pytest.mark.parametrize("stop", [None, "</s>", "xxy"])
def test_offsets_pass_over_tokens_that_are_not_in_the_text(server, stop):
    bias = dict.fromkeys(ids_of("x<s></s>"), 10_000)
    body = SAMPLED | {"temperature": 1000, "logit_bias": bias, "top_k": 3, "ignore_eos": True}
    (choice,) = server.complete(**body, logprobs=0, stop=stop).json["choices"]
    tokens = choice["logprobs"]["tokens"]
    assert set(tokens) == {"x", "<s>", "</s>"}
    assert choice["logprobs"]["text_offset"] == [tokens[:i].count("x") for i in range(len(tokens))]


def test_an_id_that_pads_the_vocabulary_has_no_text(serve, tmp_path):
    config = tiny_model.as_json(tiny_model.CONFIG | {"vocab_size": 320})
    files = tiny_model.without(tiny_model.FILES, "model.safetensors") | {"config.json": config}
    own = serve(tiny_model.write(tmp_path, files), "--random-weights")
    tokens = [*ids_of("a"), 300, *ids_of("b")]
    (choice,) = own.complete(prompt=tokens, echo=True, logprobs=0, max_tokens=0).json["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["a", "token_id:300", "b"])
    assert own.ask("/detokenize", {"tokens": [300]}).json == {"prompt": ""}


def test_a_whole_context_is_scored_on_a_small_budget(serve, endless):
    own = serve(endless, "--memory", "2MB", "--batch", 2, "--prefill-chunk", 64)
    context = own.ask("/v1/models").json["data"][0]["max_model_len"]
    assert context < 10_000
    reply = own.complete(prompt="a" * (context - 1), echo=True, logprobs=1, max_tokens=1, n=2)
    for choice in reply.json["choices"]:
        first, *values = choice["logprobs"]["token_logprobs"]
        assert (first, len(values)) == (None, context - 1)
        assert max(values) <= 0


def test_chat_logprobs(server, run):
    *lines, _ = run(**SAMPLED, logprobs=3)[2]
    request = {"model": "", "messages": HELLO, "logprobs": True, "top_logprobs": 3, **SAMPLED}
    (choice,) = server.client.chat.completions.create(**request).choices
    entries = choice.logprobs.content
    assert [x.logprob for x in entries] == pytest.approx([x["logprob"] for x in lines])
    assert {len(x.top_logprobs) for x in entries} == {3}
    spelt = bytes(byte for x in entries if len(x.bytes) == 1 for byte in x.bytes)
    assert spelt.decode(errors="replace") == choice.message.content
    chunks = list(server.client.chat.completions.create(**request, stream=True))[:-1]
    assert [x.choices[0].logprobs.content[0] for x in chunks] == entries


def test_tokenize_and_back(server):
    text = "Kraków\0</s>🦦"
    reply = server.ask("/tokenize", {"prompt": text}).json
    assert reply == {"count": len(ids_of(text)), "max_model_len": 256, "tokens": ids_of(text)}
    assert server.ask("/detokenize", {"tokens": ids_of(text)}).json == {"prompt": text}
    typed = server.ask("/tokenize", {"messages": [{"role": "user", "content": "</s>"}]}).json
    assert typed["tokens"].count(tiny_model.END) == 1


def test_template_arguments_and_added_tokens(serve, tmp_path):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny_model.make_tokenizer()
    specials = [("<s>", 256), ("</s>", 257)]
    tokenizer.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=specials)
    files = tiny_model.FILES | {
        "tokenizer.json": tokenizer.to_str().encode(),
        "chat_template.jinja": b"{{ word or raise_exception('no word') }}",
    }
    own = serve(tiny_model.write(tmp_path / "m", files))
    assert own.chat(chat_template_kwargs={"word": "four"}).json["usage"]["prompt_tokens"] == 4
    refused = own.chat()
    assert refused.status == 400
    assert "no word" in refused.text
    assert str(tmp_path) not in refused.text
    for adds in (True, False):
        reply = own.ask("/tokenize", {"prompt": "</s>b", "add_special_tokens": adds})
        assert reply.json["tokens"] == tokenizer.encode("</s>b", add_special_tokens=adds).ids


@pytest.mark.slow
def test_a_real_model(serve):
    own = serve(download(CHAT_MODEL), "--threads", 2, "--batch", 2)
    assert [model.id for model in own.client.models.list()] == [CHAT_MODEL]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with own.client.chat.completions.stream(
        model=CHAT_MODEL, messages=question, temperature=0, max_tokens=20
    ) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.content


DEEP = b'{"prompt": ' + b"[" * 50_000 + b"]" * 50_000 + b"}"
WIDE = json.dumps({"prompt": "a", "padding": [{}] * 200_000}).encode()


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/tokenize"])
def test_bad_bodies(server, path):
    for body in [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"{}\0x", b"{}", DEEP, WIDE]:
        reply = server.ask(path, body)
        assert (reply.status, reply.error["type"]) == (400, "invalid_request_error"), body[:20]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [-3]},
        {"prompt": [258]},
        {"prompt": [1, "a"]},
        {"prompt": []},
        {"prompt": ""},
        {"prompt": ["fine", 7]},
        {"prompt": ["a"] * 257},
        {"logit_bias": {"258": 1}},
        {"logit_bias": {"-3": 1}},
        {"logit_bias": {"1": "x"}},
        {"temperature": -1},
        {"temperature": "hot"},
        {"temperature": float("nan")},
        {"top_p": 1e300},
        {"max_tokens": -1},
        {"max_tokens": 1.5},
        {"n": 0},
        {"n": 257},
        {"seed": 2**64},
        {"stop": ["a\0"]},
        {"stop": ["a"] * 65},
        {"logprobs": 21},
        {"stream": "yes"},
        {"model": 4},
        {"best_of": 2},
        {"suffix": "end"},
        {"stop_token_ids": [3]},
        {"n_predict": -3},
        {"dynatemp_range": 0.5},
        {"top_n_sigma": 1},
        {"top_logprobs": 2},
    ],
    ids=lambda body: str(body)[:30],
)
def test_a_bad_field_is_named(server, body):
    reply = server.complete(**body)
    assert reply.status == 400
    assert next(iter(body)) in reply.error["message"]
    assert server.complete().status == 200


@pytest.mark.parametrize(
    "body",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"modalities": ["text", "audio"]},
        {"guided_regex": "a+"},
        {"top_logprobs": 2},
        {"messages": []},
        {"messages": [{"content": "no role"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"chat_template_kwargs": {"messages": []}},
    ],
    ids=lambda body: str(body)[:30],
)
def test_a_chat_field_that_cannot_be_honoured_is_named(server, body):
    reply = server.chat(**body)
    assert reply.status == 400
    assert next(iter(body)) in reply.error["message"]
