"""Keys, Host and Origin, the choice of model, and what the log and the listing give away."""

import secrets

import pytest
from app.tine_program import Tine

from app import tiny_model

LONG = "All happy families are alike. " * 7


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def refusal(tmp_path):
    """What a server that will not start says."""
    return lambda *words, status=1: (
        Tine(tmp_path)("serve", *words, "--port", 0, "--device", "cpu", status=status).stderr
    )


def test_it_listens_on_loopback_unless_it_has_a_key(server, refusal, tiny):
    assert server.url.startswith("http://127.0.0.1:")
    for host in ("0.0.0.0", "::"):
        assert "an API key is needed" in refusal(tiny, "--host", host)


def test_beyond_loopback_any_numeric_host_will_do(serve, tiny):
    key = secrets.token_hex()
    own = serve(tiny, "--host", "0.0.0.0", "--api-key", key)
    assert own.complete(bearer(key) | {"Host": "192.0.2.1:8000"}).status == 200
    assert own.complete(bearer(key) | {"Host": "other.example"}).status == 403


def test_keys_from_flags_a_file_and_the_environment(serve, tiny, tmp_path):
    listed = tmp_path / "keys.txt"
    listed.write_bytes(b"\xef\xbb\xbfsk-file1\r\n\r\n# the second team\r\n sk-file2 \r\n")
    words = ["--api-key", "sk-flag", "--api-key-file", listed]
    own = serve(tiny, *words, env={"TINE_API_KEY": "sk-env1, sk-env2"})

    def cached(key, **body):
        usage = own.complete(bearer(key), prompt=LONG, **body).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for key in ("sk-flag", "sk-file1", "sk-file2", "sk-env1", "sk-env2"):
        assert cached(key) == 0
        assert cached(key) > len(LONG) / 2
    assert cached("sk-flag", cache_salt="pepper") == 0
    assert cached("sk-flag", cache_prompt=False) == cached("sk-flag", cache_prompt=False) == 0
    assert own.complete({"x-api-key": "sk-flag"}).status == 200
    for headers in ({}, bearer(""), bearer("sk-fla"), bearer("sk-flags"), bearer("#")):
        reply = own.complete(headers)
        assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")
    paths = ("/health", "/ready", "/metrics", "/v1/models")
    assert [own.ask(path).status for path in paths] == [200, 200, 401, 401]

    own.ask("/happy%1b%0a?key=sk-flag", headers=bearer("sk-flag"))
    own.complete(bearer("sk-flag"), model="happy", stop=["happy", 1])
    own.stop()
    assert "210 prompt tokens" in own.log
    assert [secret for secret in ("sk-", "happy", "\x1b") if secret in own.log] == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\r\n# none yet\r\n", "holds no key"),
        ("sk-secret".encode("utf-16"), "save it as UTF-8"),
        (b"sk-secret and more", "no spaces"),
        (None, "No such file"),
    ],
)
def test_a_bad_key_file_stops_the_start(refusal, tiny, tmp_path, content, cause):
    if content:
        (tmp_path / "keys").write_bytes(content)
    message = refusal(tiny, "--api-key-file", tmp_path / "keys")
    assert cause in message
    assert "sk-secret" not in message


def test_other_faults_at_the_start(refusal, server, tiny, tmp_path):
    assert "printable" in refusal(tiny, "--api-key=")
    assert "sk-secret" not in refusal(tiny, "--apikey=sk-secret", status=2)
    assert "No such file" in refusal(tmp_path / "absent")
    assert "--name" in refusal(tiny, tiny)
    assert "a scheme" in refusal(tiny, "--allow-origin", "app.example", status=2)
    assert "a size such as" in refusal(tiny, "--memory", "8 cows", status=2)
    assert "in use" in Tine(tmp_path).fails("serve", tiny, "--port", server.port)


def test_foreign_hosts_and_origins(serve, tiny):
    own = serve(tiny, "--allow-host", "llm.example", "--allow-origin", "https://app.example/")

    def status(**headers):
        return own.ask("/v1/models", headers=headers).status

    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:80", "[::1]", "llm.example:4"):
        assert status(Host=host) == 200, host
    for host in ("other.example", "localhost.example", "127.0.0.1.example:80", "192.0.2.1", ""):
        assert status(Host=host) == 403, host
    assert status(Origin=own.url) == 200
    for origin in ("null", "http://app.example", "https://app.example.org", "http://localhost:1"):
        assert status(Origin=origin) == 403, origin
    listed = {"Origin": "https://app.example"}
    assert own.complete(listed).headers["Access-Control-Allow-Origin"] == "https://app.example"


def test_a_preflight_needs_no_key(serve, tiny):
    own = serve(tiny, "--api-key", "k", "--allow-origin", "https://app.example")
    headers = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
    reply = own.ask("/v1/completions", method="OPTIONS", headers=headers)
    assert (reply.status, reply.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    reply = own.ask("/v1/completions", method="OPTIONS", headers={"Origin": "https://b.example"})
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)


def test_several_models_share_a_port_and_a_budget(serve, refusal, tiny, endless):
    words = [tiny, f"{endless}/", "--name", "org/first", "--context", 256, "--batch", 2]
    own = serve(*words, "--memory", "40MB")
    assert [model.id for model in own.client.models.list()] == ["org/first", "endless"]
    assert own.client.models.retrieve("org/first").max_model_len == 256
    assert str(tiny.parent) not in own.ask("/v1/models").text
    assert own.complete(model="endless").json["model"] == "endless"
    assert own.metric("steps_total", model="org/first") == 0
    assert own.complete().status == 400
    for name in (str(tiny), "org/other"):
        reply = own.complete(model=name)
        assert (reply.status, reply.error["code"]) == (404, "model_not_found")
    alone = serve(tiny, "--batch", 2, "--memory", "40MB").metric("kv_capacity_tokens")
    assert alone / 2 < own.metric("kv_capacity_tokens") < alone
    assert "do not fit together" in refusal(*words, "--memory", "300kB")


def test_seeded_weights(serve, refusal, tiny, tmp_path):
    bare = serve(tiny / "config.json")
    assert "random weights" in bare.log
    reply = bare.complete(prompt=[1, 2], ignore_eos=True, echo=True, logprobs=1).json
    assert reply["choices"][0]["logprobs"]["tokens"][:2] == ["token_id:1", "token_id:2"]
    assert reply["usage"]["completion_tokens"] == 4
    for refused in (bare.complete(), bare.chat(), bare.ask("/detokenize", {"tokens": [1]})):
        assert (refused.status, "needs a tokenizer" in refused.text) == (400, True)
    files = tiny_model.without(tiny_model.FILES, "model.safetensors")
    hollow = tiny_model.write(tmp_path / "hollow", files)
    assert "--random-weights" in refusal(hollow)
    assert serve(hollow, "--random-weights").chat().status == 200
