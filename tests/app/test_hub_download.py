"""tine pull against a mock Hub: what it fetches, and how it copes with faults."""

import resource
import shutil
import ssl
import subprocess
import threading
import time
from pathlib import Path

import pytest
from mock_hub import NAME, MockHub, blob_name
from tiny_model import FILES, as_json, sharded, without

WEIGHTS = "model.safetensors"
SIZE = len(FILES[WEIGHTS])
UNWANTED = dict.fromkeys(
    [
        "README.md",
        "pytorch_model.bin",
        "onnx/model.onnx",
        "onnx/config.json",
        "consolidated.safetensors",
    ],
    b"unwanted",
)


def pull(tine, name=NAME, **options):
    """The files of the pulled snapshot."""
    folder = Path(tine("pull", name, **options).stdout.removesuffix("\n"))
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def weight_ranges(hub):
    return [request.range for request in hub.requests if request.path.endswith(WEIGHTS)]


def has_weight_blob(tine):
    return any(tine.cache.glob(f"*/blobs/{blob_name(WEIGHTS, FILES[WEIGHTS])}"))


@pytest.mark.parametrize("files", [FILES, sharded(FILES)], ids=["single", "sharded"])
def test_only_needed_files_are_fetched(tine, hub, files):
    wanted = files | {"additional_chat_templates/tool use é?#.jinja": b"{{ tools }}"}
    hub.publish(UNWANTED | wanted)
    assert pull(tine) == wanted
    assert sorted(hub.downloads()) == sorted(wanted)


SIDE_FILES = {
    "hf_quant_config.json": ({"quantization": {"quant_algo": "NVFP4"}}, "e2m1_g16_e4m3"),
    "quantize_config.json": ({"bits": 4, "group_size": 32, "sym": True}, "uint4_g32_f16"),
}


@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_quantisation_beside_the_config_is_fetched_and_sized(tine, hub, name):
    scheme, weight_format = SIDE_FILES[name]
    files = FILES | {name: as_json(scheme)}
    hub.publish(files)
    assert weight_format in tine.json("inspect", NAME, "--json")["formats"]
    assert hub.downloads() == ["config.json", name]
    assert pull(tine) == files


def test_progress_is_a_plain_line_for_each_file(tine, hub):
    lines = tine("pull", NAME).stderr.splitlines()
    assert len(lines) == len(FILES)
    assert lines[-1] == f"tine: downloading {WEIGHTS} ({SIZE / 1000:.1f} kB)"


def test_progress_is_a_bar_on_a_terminal(tine, hub):
    hub.faults[WEIGHTS] = ["drop", lambda: time.sleep(0.15) or "drop"]
    with tine.on_terminal("pull", NAME) as terminal:
        assert "[############" in terminal.until_exit()


def test_revisions(tine, hub):
    first = hub.refs["main"]
    changed = FILES | {"chat_template.jinja": b"new"}
    hub.publish(changed, ref="refs/pr/1")
    assert pull(tine, f"{NAME}@refs/pr/1") == changed
    assert pull(tine, f"{NAME}@{first}") == FILES
    assert [p.name for p in tine.cache.glob("*/refs/**/*") if p.is_file()] == ["1"]
    assert "no such revision" in tine.fails("pull", f"{NAME}@v9")


def test_a_push_during_a_pull_does_not_mix_commits(tine, hub):
    hub.faults["config.json"] = [lambda: hub.publish(FILES | {WEIGHTS: b"newer"})]
    assert pull(tine) == FILES


def test_pull_refreshes_and_fetches_only_what_changed(tine, hub):
    pull(tine)
    changed = FILES | {"chat_template.jinja": b"new"}
    hub.publish(changed)
    hub.requests.clear()
    assert pull(tine) == changed
    assert hub.downloads() == ["chat_template.jinja"]


def test_a_failed_refresh_keeps_the_older_commit(tine, hub):
    pull(tine)
    first = hub.refs["main"]
    hub.publish(FILES | {WEIGHTS: b"newer"})
    hub.faults[WEIGHTS] = [400]
    tine.fails("pull", NAME)
    assert next(tine.cache.glob("*/refs/main")).read_text() == first


def test_pull_repairs_a_cut_blob(tine, hub):
    pull(tine)
    next(tine.cache.glob(f"*/snapshots/*/{WEIGHTS}")).write_bytes(b"cut")
    assert pull(tine) == FILES


def test_drops_are_resumed_for_as_long_as_they_make_progress(tine, hub):
    hub.faults[WEIGHTS] = ["drop"] * 7 + ["short", 503]
    assert pull(tine) == FILES
    assert weight_ranges(hub)[:2] == [None, f"bytes={SIZE * 6 // 10}-"]


def test_the_next_run_resumes(tine, hub):
    hub.faults[WEIGHTS] = ["drop", 400]
    assert "HTTP 400" in tine.fails("pull", NAME)
    assert not has_weight_blob(tine)
    hub.requests.clear()
    assert pull(tine) == FILES
    assert weight_ranges(hub) == [f"bytes={SIZE * 6 // 10}-"]
    assert not any(tine.cache.rglob("*.incomplete"))


def test_a_server_that_ignores_range(tine, hub):
    hub.ignores_range = True
    hub.faults[WEIGHTS] = ["drop", "drop"]
    assert pull(tine) == FILES


def test_retries_end(tine, hub):
    hub.faults[WEIGHTS] = [503] * 20
    assert f"{WEIGHTS}: the server answered HTTP 503" in tine.fails("pull", NAME)
    assert len(weight_ranges(hub)) == 5


@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
def test_a_flipped_byte(tine, hub, file):
    hub.faults[file] = ["flip"] * 3
    assert f"{file}: the download does not match its checksum" in tine.fails("pull", NAME)
    assert not any(tine.cache.rglob("*.incomplete"))
    assert not any(tine.cache.rglob(file))
    assert pull(tine) == FILES


@pytest.mark.parametrize("faults", [["long"], ["drop", "wrong range"]])
def test_other_bytes_than_were_asked_for(tine, hub, faults):
    hub.faults[WEIGHTS] = faults
    assert "other bytes than were asked for" in tine.fails("pull", NAME)
    assert pull(tine) == FILES


def test_the_token_stays_with_the_first_host(tine, hub):
    with MockHub() as storage:
        storage.publish(FILES)
        storage.faults[WEIGHTS] = ["drop"]
        hub.storage, hub.token = storage, "hf_secret"
        assert pull(tine, env={"HF_TOKEN": "hf_secret"}) == FILES
    assert {request.authorization for request in hub.requests} == {"Bearer hf_secret"}
    assert [request.authorization for request in storage.requests] == [None, None]
    assert weight_ranges(storage)[1] == f"bytes={SIZE * 6 // 10}-"


@pytest.mark.parametrize(
    ("variables", "file"),
    [
        ({}, ".cache/huggingface/token"),
        ({"HF_HOME": "~/hf"}, "hf/token"),
        ({"HF_TOKEN_PATH": "key"}, "key"),
    ],
)
def test_token_files(tine, hub, variables, file):
    hub.token = "hf_secret"
    (tine.home / file).parent.mkdir(parents=True, exist_ok=True)
    (tine.home / file).write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    assert "gated" in tine.fails("pull", NAME, env=variables | {"HF_TOKEN": "hf_wins"})
    tine("pull", NAME, env=variables)


def test_a_token_cannot_add_a_header(tine, hub):
    message = tine.fails("pull", NAME, env={"HF_TOKEN": "hf_secret\r\nRange: bytes=1-"})
    assert "HF_TOKEN does not hold a token" in message
    assert "hf_secret" not in message
    assert hub.requests == []


def test_a_gated_model_before_and_after_access(tine, hub):
    hub.token = "hf_secret"
    assert "accept its terms on its page on the Hub, and set HF_TOKEN" in tine.fails("pull", NAME)
    assert "check that your token" in tine.fails("pull", NAME, env={"HF_TOKEN": "hf_other"})
    assert pull(tine, env={"HF_TOKEN": "hf_secret"}) == FILES


@pytest.mark.parametrize(("token", "code"), [("", 401), ("hf_secret", 404)])
def test_an_unknown_model(tine, hub, token, code):
    message = tine.fails("pull", "other/model", env={"HF_TOKEN": token})
    assert f"HTTP {code}" in message
    assert "private or gated" in message
    assert not tine.cache.exists()


def test_a_repository_with_no_safetensors(tine, hub):
    hub.publish(without(FILES, WEIGHTS) | UNWANTED)
    assert "reads only safetensors" in tine.fails("pull", NAME)
    assert not set(hub.downloads()) & set(UNWANTED)


ESCAPE = "../../../../outside"


@pytest.mark.parametrize(
    "where", ["commit", "git hash", "lfs hash", "template", "shard", "absolute"]
)
def test_served_names_cannot_leave_the_cache(tine, hub, where):
    if where == "commit":
        hub.claimed_commit = ESCAPE
    elif where == "git hash":
        hub.listed_as["config.json"] = {"oid": ESCAPE}
    elif where == "lfs hash":
        hub.listed_as[WEIGHTS] = {"lfs": {"oid": ESCAPE}}
    elif where == "template":
        hub.publish(FILES | {f"additional_chat_templates/../{ESCAPE}.jinja": b"x"})
    else:
        shard = f"{ESCAPE if where == 'shard' else tine.home / 'outside'}.safetensors"
        index = as_json({"weight_map": {"w": shard}})
        hub.publish(sharded(FILES) | {"model.safetensors.index.json": index, shard: b"x"})
    message = tine.fails("pull", NAME).splitlines()[-1]
    assert "hash" in message or "model's folder" in message
    assert not any(tine.home.parent.rglob("outside*"))


def test_two_pulls_at_once_download_each_file_once(tine, hub):
    asked, released = threading.Event(), threading.Event()
    hub.faults[WEIGHTS] = [lambda: asked.set() or released.wait(60) and None]
    first = tine.start("pull", NAME)
    assert asked.wait(60)
    second = tine.start("pull", NAME)
    assert b"waiting for another download" in second.stderr.readline()
    released.set()
    assert first.communicate()[0] == second.communicate()[0]
    assert (first.returncode, second.returncode) == (0, 0)
    assert sorted(hub.downloads()) == sorted(FILES)


def test_weights_larger_than_the_disk_are_refused_at_once(tine, hub):
    hub.listed_as[WEIGHTS] = {"size": 2 * shutil.disk_usage(tine.home).total}
    assert "set HF_HUB_CACHE to a folder on another disk" in tine.fails("pull", NAME)
    assert WEIGHTS not in hub.downloads()


def test_a_write_that_fails_midway(tine, hub):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, SIZE // 2))

    assert ".incomplete: File too large" in tine.fails("pull", NAME, preexec_fn=limit_files)
    assert not has_weight_blob(tine)
    assert pull(tine) == FILES
    assert weight_ranges(hub) == [None, f"bytes={SIZE // 2}-"]


def test_certificates_are_checked_against_the_named_bundle(tine, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(tls) as secure, MockHub() as plain:
        secure.publish(FILES)
        tine.use(secure)
        assert "certificate" in tine.fails("pull", NAME)
        secure.storage = plain
        assert WEIGHTS in tine.fails("pull", NAME, env={"SSL_CERT_FILE": certificate})
        assert plain.requests == []
        secure.storage = None
        assert pull(tine, env={"CURL_CA_BUNDLE": certificate}) == FILES
