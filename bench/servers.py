"""Starts OpenAI-compatible servers on loopback, and times streamed completions from them."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

HOST = "127.0.0.1"


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(HOST, self.port, timeout=600)

    def get(self, path: str) -> tuple[int, str]:
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextlib.contextmanager
def serving(*command: object, ready: str = "/ready") -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        words = [*map(str, command), "--host", HOST, "--port", str(port)]
        server = Server(port, subprocess.Popen(words, stdout=log, stderr=log))
        try:
            while server.process.poll() is None:
                with contextlib.suppress(ConnectionError):
                    if server.get(ready)[0] == 200:
                        yield server
                        return
                time.sleep(0.1)
            log.seek(0)
            sys.exit(f"{command[0]} did not start:\n{log.read().decode()}")
        finally:
            server.process.terminate()
            server.process.wait()


@dataclass
class Timing:
    """By the monotonic clock."""

    sent: float
    chunks: list[float]
    usage: dict[str, Any]


def events(server: Server, prompt: list[int], tokens: int) -> Iterator[bytes]:
    """The JSON of each chunk of a greedy answer."""
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    body = json.dumps(request)
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                sys.exit(f"the server answered {response.status}: {response.read().decode()}")
            for line in response:
                if line.startswith(b"data: {"):
                    yield line.removeprefix(b"data: ")


def complete(server: Server, prompt: list[int], tokens: int) -> Timing:
    """An answer of exactly so many tokens. Only its last chunks are parsed."""
    timing = Timing(time.monotonic(), [], {})
    for event in events(server, prompt, tokens):
        timing.chunks.append(time.monotonic())
        if b'"completion_tokens"' in event:
            timing.usage = json.loads(event)["usage"]
    if timing.usage.get("completion_tokens") != tokens:
        sys.exit(f"asked for {tokens} tokens, and the usage was {timing.usage}")
    return timing
