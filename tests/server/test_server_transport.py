"""Clients that leave, stall or crowd in; probes, metrics and the drain."""

import contextlib
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from safetensors.numpy import save
from tine_server import ENDLESS, HELLO, read_until, request_bytes, wait_until

from app import tiny_model

LONG_PREFILL = {"prompt": "a" * 390_000, "max_tokens": 1}
BULKY = ENDLESS | {"logprobs": 20, "n": 16}
SHORT = {"prompt": "a", "max_tokens": 2}


def test_paths_and_methods(server):
    assert server.ask("/nowhere").error["code"] == "unknown_url"
    assert server.ask("/v1/models?beta=true").status == 200
    for method in ("GET", "DELETE", "BREW"):
        reply = server.ask("/v1/completions", method=method)
        assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    head = server.connect(b"HEAD /health HTTP/1.1\r\n\r\n")
    assert read_until(head).endswith(b"\r\n\r\n")
    assert read_until(server.connect(b"this is not HTTP at all\r\n\r\n")).split()[1] == b"400"


def test_ways_to_send_a_request(server):
    streamed = SHORT | {"stream": True}
    closing = request_bytes(SHORT, headers="Connection: close\r\n")
    pipelined = server.connect(request_bytes(streamed) + request_bytes(SHORT))
    pipelined.sendall(closing)
    assert read_until(pipelined).count(b"200 OK") == 3

    old = request_bytes(streamed, version="1.0", headers="Connection: keep-alive\r\n")
    answer = read_until(server.connect(old))
    assert answer.endswith(b"data: [DONE]\n\n")
    assert b"Content-Length" not in answer

    head, gap, body = request_bytes(SHORT, headers="Expect: 100-continue\r\n").partition(
        b"\r\n\r\n"
    )
    expecting = server.connect(head + gap)
    read_until(expecting, b"100 Continue")
    expecting.sendall(body)
    read_until(expecting, b'"usage"')

    head = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    read_until(server.connect(head + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)), b'"usage"')


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(serve, endless, stream):
    own = serve(endless, "--batch", 1)
    for body, progress in [(ENDLESS, "generated_tokens_total"), (LONG_PREFILL, "kv_used_tokens")]:
        running = own.connect(request_bytes(body | {"stream": stream}))
        own.await_load(running=1)
        queued = own.connect(request_bytes(ENDLESS | {"stream": stream}))
        own.await_load(running=1, waiting=1)
        queued.close()
        own.await_load(running=1)
        assert own.metric(progress) > 0
        running.close()
        own.await_load(running=0)
        assert own.metric("kv_used_tokens") == 0
    assert own.metric("answers_total", ending="cancelled") == 4
    for _ in range(20):  # these leave while a worker has them
        own.connect(request_bytes(ENDLESS | {"stream": stream})).close()
    wait_until(lambda: own.metric("http_responses_total", status="499") == 24)
    assert own.complete().status == 200


def test_a_full_queue(serve, endless):
    own = serve(endless, "--batch", 2, "--queue", 4)
    seated = [own.connect(request_bytes(ENDLESS)) for _ in range(6)]
    own.await_load(running=2, waiting=4)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: own.complete(), range(44)))
    assert {(reply.status, reply.headers["Retry-After"]) for reply in replies} == {(429, "1")}
    assert own.ask("/health").status == 200
    assert own.complete(n=7).status == 400
    for connection in seated:
        connection.close()
    own.await_load(running=0)
    assert own.complete(prompt=["fine", ""], n=3).status == 400
    assert own.complete(n=6).status == 200


def test_busy_workers_do_not_delay_a_refusal(serve, tmp_path):
    slow = b"{% for i in range(500) %}{% for j in range(1000) %}{% endfor %}{% endfor %}a"
    folder = tiny_model.write(tmp_path, tiny_model.FILES | {"chat_template.jinja": slow})
    own = serve(folder, "--batch", 1, "--queue", 1)
    crowd = [own.connect(request_bytes({"messages": HELLO}, "/tokenize")) for _ in range(60)]
    assert b"429" in {read_until(connection, b"\r\n").split()[1] for connection in crowd}
    assert own.complete().status == 200


def test_concurrent_answers_equal_those_alone(server):
    def answer(seed):
        body = {"prompt": f"{seed} " * 30, "seed": seed, "temperature": 20, "max_tokens": 40}
        return [event["choices"] for event in server.complete(**body, stream=True).events]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(answer, range(16))) == list(map(answer, range(16)))


def test_damaged_weights_fail_the_request_and_not_the_server(serve, tmp_path):
    tensors = tiny_model.TENSORS | {"model.norm.weight": np.full(tiny_model.WIDTH, np.nan, "f")}
    own = serve(tiny_model.write(tmp_path, tiny_model.FILES | {"model.safetensors": save(tensors)}))
    reply = own.complete()
    assert (reply.status, reply.error["type"]) == (500, "server_error")
    with pytest.raises(openai.APIError, match="not finite"):
        list(own.client.completions.create(model="", prompt="a", stream=True))
    assert own.metric("answers_total", ending="error") == 2
    assert own.ask("/health").status == 200


def test_heartbeats_in_a_long_prefill(serve, endless):
    own = serve(endless, "--heartbeat", 0.1)
    waiting = own.connect(request_bytes(LONG_PREFILL | {"stream": True}))
    assert b"data:" not in read_until(waiting, b": waiting\n\n")


def test_limits_on_size(serve, endless):
    own = serve(endless, "--max-body", "64KiB")
    assert own.complete(padding="a" * 65_000).status == 200
    assert own.complete(padding="a" * 3_000_000).status == 413
    assert own.ask("/v1/completions", BULKY).error["code"] == "answer_too_large"
    for start in (
        request_bytes(ENDLESS),
        b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
    ):
        flooding = own.connect(start)
        with contextlib.suppress(ConnectionError):
            flooding.sendall(b"1" * 1_000_000)
        assert read_until(flooding) == b""
    own.await_load(running=0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", ["echo", "return_token_ids"])
def test_copies_of_a_prompt_count_towards_the_answer(serve, endless, field, stream):
    own = serve(endless, "--max-body", "64KiB")
    body = {"prompt": "a" * 2000, "max_tokens": 0, "stream": stream, field: True}
    assert own.complete(**body, n=16).status == 200
    refused = own.complete(**body, n=256)
    assert (refused.status, refused.error["code"]) == (400, "answer_too_large")
    assert own.metric("answers_total") == 16


def test_decoded_text_counts_towards_the_answer(serve, tmp_path):
    tokenizer = tiny_model.TOKENIZER.to_str().replace("<s>", "x" * 2000).encode()
    folder = tiny_model.write(tmp_path, tiny_model.FILES | {"tokenizer.json": tokenizer})
    own = serve(folder, "--max-body", "64KiB")
    assert own.ask("/detokenize", {"tokens": [256] * 100}).json == {"prompt": "x" * 200_000}
    assert own.ask("/detokenize", {"tokens": [256] * 200}).error["code"] == "answer_too_large"
    assert own.complete(prompt=[256] * 200, echo=True).error["code"] == "answer_too_large"


def test_an_answer_that_is_too_large_only_once_it_is_written(serve, tiny):
    own = serve(tiny, "--max-body", "4KiB")
    assert own.complete(n=256, max_tokens=0).error["code"] == "answer_too_large"


@pytest.mark.parametrize("limit", [("--max-body", "64KiB"), ("--client-timeout", 0.5)])
def test_a_client_that_stops_reading(serve, endless, limit):
    own = serve(endless, *limit)
    own.connect(request_bytes(BULKY | {"stream": True}), receive_buffer=4096)
    assert own.complete().status == 200
    wait_until(lambda: own.metric("answers_total", ending="cancelled") == 16)


def test_slow_senders_time_out_and_slow_answers_do_not(serve, endless):
    own = serve(endless, "--client-timeout", 0.5)
    own.connect(request_bytes(ENDLESS))
    silent = own.connect()
    trickling = own.connect(b"GET /health HTTP/1.1\r\n")
    with pytest.raises(ConnectionError):
        for _ in range(400):
            trickling.sendall(b"a")
            time.sleep(0.05)
    assert read_until(silent) == b""
    assert own.metric("requests_running") == 1


def test_idle_connections_make_way(serve, endless):
    own = serve(endless, "--max-connections", 4)
    own.connect(request_bytes(ENDLESS))
    own.await_load(running=1)
    idle = [own.connect() for _ in range(10)]
    assert read_until(idle[0]) == b""
    assert own.metric("requests_running") == 1


def test_answers_leave_a_connection_for_probes(serve, endless):
    own = serve(endless, "--max-connections", 4)
    for count in range(1, 4):
        own.connect(request_bytes(ENDLESS))
        own.await_load(running=count)
    assert own.complete().error["code"] == "queue_full"
    assert own.ask("/health").status == 200


def test_unfinished_bodies_are_bounded_together(serve, endless):
    own = serve(endless, "--max-body", "1MB")
    largest = own.connect(request_bytes({"prompt": "a" * 999_000})[:-1])
    for _ in range(20):
        with contextlib.suppress(ConnectionError):
            own.connect(request_bytes({"prompt": "a" * 900_000})[:-1])
    assert read_until(largest) == b""
    assert own.complete().status == 200


def test_pipelined_bodies_are_bounded_too(serve, endless):
    own = serve(endless, "--max-body", "1MB", "--batch", 2)
    blockers = [own.connect(request_bytes(ENDLESS)) for _ in range(2)]
    own.await_load(running=2)

    def pipeline():
        unfinished = request_bytes({"prompt": "a" * 900_000})[:-1]
        return own.connect(request_bytes(SHORT) + request_bytes(ENDLESS) + unfinished)

    early = [pipeline() for _ in range(16)]
    own.await_load(running=2, waiting=16)
    for blocker in blockers:
        blocker.close()
    for connection in early:
        read_until(connection, b"}}}")
    own.await_load(running=2, waiting=14)
    late = [pipeline() for _ in range(4)]
    assert select.select(early + late, [], [], 10)[0], "none was closed"


def test_unread_answers_are_bounded_together(serve, endless):
    own = serve(endless, "--max-body", "2MB")
    body = {"prompt": "a" * 240_000, "echo": True, "n": 32, "max_tokens": 0}
    request = request_bytes(body, headers="Connection: close\r\n")
    unread = [own.connect(request, receive_buffer=1 << 16) for _ in range(14)]
    wait_until(lambda: own.metric("answers_total") == 32 * len(unread))
    assert {b'"usage"' in read_until(connection) for connection in unread} == {False, True}


def test_metrics(serve, tiny):
    own = serve(tiny, "--name", 'a "b" \\c')
    usages = [own.complete(prompt="a" * 200, ignore_eos=True).json["usage"] for _ in range(2)]
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    expected = {
        "prompt_tokens_total": 400,
        "cached_tokens_total": cached,
        "generated_tokens_total": 8,
        "answers_total": 2,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 6,
        "kv_usage_ratio": 0,
    }
    assert cached > 0
    assert {name: own.metric(name, model='a "b" \\c') for name in expected} == expected
    assert own.metric("answer_duration_seconds_bucket", le="+Inf") == 2
    uncached = serve(tiny, "--cache-size", 0)
    for _ in range(2):
        uncached.complete(prompt="a" * 200)
    assert uncached.metric("cached_tokens_total") == 0


def test_alive_but_not_ready_while_loading(serve):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        own = serve("org/name", env=env | {"HF_HUB_OFFLINE": 0}, awaits_ready=False)
        assert [own.ask(path).status for path in ("/health", "/ready")] == [200, 503]
        assert own.complete().error["code"] == "loading"
        assert own.metric("ready") == 0
        own.stop()


def test_a_drain_lets_answers_end(serve, endless):
    own = serve(endless, "--batch", 1)
    blocker = own.connect(request_bytes(ENDLESS))
    own.await_load(running=1)
    queued = own.connect(request_bytes(SHORT))
    own.await_load(running=1, waiting=1)
    own.connect()
    own.process.send_signal(signal.SIGTERM)
    wait_until(lambda: own.ask("/ready").status == 503)
    assert own.ask("/health").status == 200
    assert own.complete().error["code"] == "draining"
    blocker.close()
    assert b'"usage"' in read_until(queued)
    own.await_exit()


def test_a_drain_has_a_time_limit(serve, endless):
    own = serve(endless, "--drain-timeout", 0.2)
    collected = own.connect(request_bytes(LONG_PREFILL))
    stream = own.client.completions.create(model="", **LONG_PREFILL, stream=True)
    wait_until(lambda: own.metric("requests_running") + own.metric("requests_waiting") == 2)
    own.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="stopping"):
        list(stream)
    assert read_until(collected).split()[1] == b"503"
    own.await_exit()
