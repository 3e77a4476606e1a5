"""Keeps `tine serve` busy with good, bad and vanishing clients, and watches its memory.

It fails on a crash, a 5xx, an unexpected status, a leaked page, or memory that goes on growing.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from programs import BUILD
from servers import HOST, Server, serving

CHAT = "/v1/chat/completions"
WORDS = ["river", "stone", "naïve", "港", "🦦", "<|im_end|>", "x += 1", "\n\n", '"', "2027"]
GROWTH_ALLOWED = 0.02  # from the second quarter of the run to the last
BAD_BODIES = [
    b"",
    b"{",
    b"[" * 50000,
    b'{"messages": 7}',
    b'{"messages": [{"role": "user", "content": "\xff"}]}',
    b'{"messages": [{"role": "user", "content": "a"}], "temperature": -1}',
    b'{"messages": [{"role": "user", "content": "a"}], "logit_bias": {"-3": 1}}',
    json.dumps({"messages": [{"role": "user", "content": "a b " * 50000}]}).encode(),
]


def chat_body(dice: random.Random, stream: bool) -> bytes:
    system = " ".join(random.Random(dice.randrange(8)).choices(WORDS, k=60))
    question = " ".join(dice.choices(WORDS, k=dice.randrange(40)))
    request: dict[str, Any] = {
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": question}],
        "max_tokens": dice.randrange(1, 40),
        "stream": stream,
    }
    extras: list[dict[str, Any]] = [
        {"n": 2},
        {"stop": ["e"]},
        {"logprobs": True, "top_logprobs": 3},
        {"seed": 1},
        {},
    ]
    return json.dumps(request | dice.choice(extras)).encode()


def post(server: Server, body: bytes) -> tuple[int, bytes]:
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", CHAT, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


def vanish(server: Server, dice: random.Random) -> None:
    """Leaves in mid-request, in the queue, or in mid-answer."""
    body = chat_body(dice, dice.random() < 0.5)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    whole = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    with socket.create_connection((HOST, server.port)) as connection:
        connection.sendall(whole if dice.random() < 0.8 else whole[: dice.randrange(len(whole))])
        time.sleep(dice.choice([0, 0.01, 0.3, 3]))


def one_visit(server: Server, dice: random.Random) -> str:
    kind = dice.choices(["whole", "streamed", "bad", "vanished"], [3, 3, 2, 2])[0]
    if kind == "vanished":
        vanish(server, dice)
        return kind
    body = dice.choice(BAD_BODIES) if kind == "bad" else chat_body(dice, kind == "streamed")
    status, answer = post(server, body)
    if status == 429:
        time.sleep(0.5)
        return "turned away"
    ending = {"whole": b'"usage"', "streamed": b"data: [DONE]", "bad": b'"error"'}[kind]
    sound = status == (400 if kind == "bad" else 200) and ending in answer
    sound = sound and (kind == "bad" or b'{"error"' not in answer)
    return kind if sound else f"FAULT: {kind} got {status}"


def visit_until(server: Server, seed: int, end: float) -> Counter[str]:
    dice = random.Random(seed)
    outcomes: Counter[str] = Counter()
    while time.monotonic() < end and server.process.poll() is None:
        try:
            outcomes[one_visit(server, dice)] += 1
        except (OSError, http.client.HTTPException) as error:
            outcomes[f"FAULT: {error!r}"] += 1
    return outcomes


def resident_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) * 1024 / 1e6


def gauges_left(server: Server) -> list[str]:
    pattern = r"^tine_(?:requests_running|requests_waiting|kv_used_tokens)\S* (\S+)$"
    values = re.findall(pattern, server.get("/metrics")[1], re.MULTILINE)
    return values if len(values) != 3 or any(map(float, values)) else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a chat model")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--cache-size", default="100MB", help="small, so that it fills early")
    options = parser.parse_args()
    command = (options.tine, "serve", options.model, "--cache-size", options.cache_size)
    with serving(*command) as server, ThreadPoolExecutor(options.clients) as pool:
        end = time.monotonic() + options.seconds
        visits = [pool.submit(visit_until, server, seed, end) for seed in range(options.clients)]
        memory = []
        for _ in range(20):
            time.sleep(options.seconds / 20)
            memory.append(resident_megabytes(server))
        outcomes = sum((visit.result() for visit in visits), Counter[str]())
        time.sleep(2)
        left = gauges_left(server)
    print(dict(outcomes), "\nresident MB:", *(f"{size:.0f}" for size in memory))
    faults = [outcome for outcome in outcomes if outcome.startswith("FAULT")]
    faults += [f"still running, waiting or holding KV: {left}"] if left else []
    faults += [f"exit status {server.process.returncode}"] if server.process.returncode else []
    if max(memory[15:]) > (1 + GROWTH_ALLOWED) * max(memory[5:10]):
        faults.append("memory grew")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
