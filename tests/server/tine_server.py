"""Runs `tine serve` on a free loopback port, and talks to it with and without a client library."""

import http.client
import json
import signal
import socket
import time

import openai
from app.tine_program import PATIENCE, Tine
from prometheus_client.parser import text_string_to_metric_families

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "ignore_eos": True}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def request_bytes(body, path="/v1/completions", version="1.1", headers=""):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    return f"{head}{headers}\r\n".encode() + data


def read_until(connection, marker=None):
    """What comes until `marker` has, or until the server closes the connection."""
    received = bytearray()
    while marker is None or marker not in received:
        try:
            data = connection.recv(1 << 16)
        except ConnectionResetError:
            data = b""
        if not data:
            assert marker is None, received[-500:]
            break
        received += data
    return bytes(received)


class Reply:
    def __init__(self, response):
        self.status, self.headers = response.status, response.headers
        self.text = response.read().decode()

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        *events, last, nothing = self.text.split("\n\n")
        assert (last, nothing) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


class Server:
    def __init__(self, home, *words, env=None, awaits_ready=True):
        self.log_file = home / "log"
        usual = ["--port", 0, "--tuning", "off", "--threads", 1, "--device", "cpu"]
        with self.log_file.open("wb") as log:
            self.process = Tine(home).start("serve", *usual, *words, env=env, stderr=log)
        self.url = self.process.stdout.readline().decode().strip()
        assert self.url, self.log
        self.port = int(self.url.rpartition(":")[2])
        self.sockets = []
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )
        if awaits_ready:
            wait_until(lambda: "ready at" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for connection in self.sockets:
            connection.close()
        try:
            self.stop()
        finally:
            self.process.kill()
            self.process.communicate()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.await_exit()

    def await_exit(self):
        assert self.process.wait(PATIENCE) == 0, self.log
        assert "Sanitizer" not in self.log, self.log

    @property
    def log(self):
        return self.log_file.read_text()

    def ask(self, path, body=None, method=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, data, headers or {})
            return Reply(connection.getresponse())
        finally:
            connection.close()

    def complete(self, headers=None, **body):
        body = {"prompt": "Hello", "max_tokens": 4} | body
        return self.ask("/v1/completions", body, headers=headers)

    def chat(self, **body):
        return self.ask("/v1/chat/completions", {"messages": HELLO, "max_tokens": 4} | body)

    def connect(self, data=b"", receive_buffer=None):
        connection = socket.socket()
        self.sockets.append(connection)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def metric(self, name, **labels):
        """Summed over the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.ask("/metrics").text)
            for sample in family.samples
            if sample.name == f"tine_{name}" and labels.items() <= sample.labels.items()
        )

    def await_load(self, running, waiting=0):
        names = ("requests_running", "requests_waiting")
        wait_until(lambda: tuple(map(self.metric, names)) == (running, waiting))
