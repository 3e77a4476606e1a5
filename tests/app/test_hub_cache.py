"""The cache: sharing it with huggingface_hub, using it with no network, listing and removing."""

import contextlib
import json
import os
import shutil

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError
from mock_hub import NAME
from tiny_model import CONFIG, FILES, as_json, sharded, without

RUN = ("run", NAME, "hello", "--max-tokens", 4, "--temperature", 0)
FOLDER = "models--acme--tiny"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def their_snapshot(hub, cache, **options):
    return huggingface_hub.snapshot_download(
        NAME, cache_dir=cache, endpoint=hub.url, token=False, **options
    )


def their_files(hub, cache, names):
    """As transformers does it: file by file, which leaves no listing."""
    for name in names:
        with contextlib.suppress(EntryNotFoundError):
            huggingface_hub.hf_hub_download(
                NAME, name, cache_dir=cache, endpoint=hub.url, token=False
            )
    hub.requests.clear()


def layout(folder):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return json.loads(path.read_bytes()) if path.parent.name == "trees" else path.read_bytes()

    return {path.relative_to(folder): content(path) for path in folder.rglob("*") if path.is_file()}


def test_the_layout_is_that_of_huggingface_hub(tine, hub, tmp_path):
    hub.publish(sharded(FILES) | {"additional_chat_templates/tools.jinja": b"x"})
    tine("pull", NAME)
    their_snapshot(hub, tmp_path / "theirs")
    assert layout(tine.cache / FOLDER) == layout(tmp_path / "theirs" / FOLDER)


def test_huggingface_hub_reads_our_cache(tine, hub):
    folder = tine("pull", NAME).stdout.removesuffix("\n")
    hub.requests.clear()
    assert their_snapshot(hub, tine.cache, local_files_only=True) == folder
    assert their_snapshot(hub, tine.cache) == folder
    assert hub.downloads() == []
    scan = huggingface_hub.scan_cache_dir(tine.cache)
    assert (scan.warnings, [repo.repo_id for repo in scan.repos]) == ([], [NAME])


@pytest.mark.parametrize("filler", ["pull", "snapshot", "files"])
def test_a_cached_model_needs_no_request(tine, hub, tiny, filler):
    if filler == "pull":
        tine("pull", NAME)
    elif filler == "snapshot":
        their_snapshot(hub, tine.cache)
    else:
        their_files(hub, tine.cache, [*FILES, "special_tokens_map.json"])
    hub.publish(FILES | {"model.safetensors": b"newer"})
    hub.requests.clear()
    result = tine(*RUN)
    assert (result.stderr, hub.requests) == ("", [])
    assert result.stdout == tine("run", tiny, *RUN[2:]).stdout


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    "missing",
    [
        ["config.json", "generation_config.json", "model-1.safetensors"],
        ["model-2.safetensors"],
        ["chat_template.jinja"],
    ],
)
def test_a_partial_cache_is_completed_at_its_own_commit(tine, hub, missing, listed):
    files = sharded(FILES)
    hub.publish(files)
    if listed:
        their_snapshot(hub, tine.cache, ignore_patterns=missing)
    else:
        their_files(hub, tine.cache, without(files, *missing))
    hub.publish(FILES | {"model.safetensors": b"newer"})
    hub.requests.clear()
    assert "no chat template" not in tine(*RUN).stderr
    assert sorted(hub.downloads()) == missing


def test_offline(tine, hub):
    assert "HF_HUB_OFFLINE is set" in tine.fails(*RUN, env=OFFLINE)
    assert hub.requests == []
    tine("tokenize", NAME)
    assert "config.json: a download is needed" in tine.fails(*RUN, env=OFFLINE)


def test_a_usable_cache_with_no_listing_works_when_the_hub_does_not(tine, hub):
    their_files(hub, tine.cache, FILES)
    hub.commits.clear()
    assert "using the cached files" in tine(*RUN).stderr
    assert len(hub.requests) == 1
    assert "using the cached files" in tine(*RUN, env=OFFLINE).stderr


@pytest.mark.parametrize("damaged", ["refs/main", "trees/*"])
def test_damaged_records_are_fetched_again(tine, hub, damaged):
    tine("pull", NAME)
    record = next((tine.cache / FOLDER).glob(damaged))
    sound = record.read_bytes()
    record.write_text("../..")
    tine(*RUN)
    assert record.read_bytes() == sound


def test_each_command_fetches_only_its_part(tine, hub):
    assert not tine.json("inspect", NAME, "--json")["has_weights"]
    assert hub.downloads() == ["config.json"]
    tine("tokenize", NAME)
    assert hub.downloads()[1:] == ["tokenizer_config.json", "chat_template.jinja", "tokenizer.json"]
    assert not tine.json("bench", NAME, "--json", "--prompt", 2, "--generate", 0)["random_weights"]
    assert tine.json("inspect", NAME, "--json")["has_weights"]


@pytest.mark.parametrize(
    ("command", "files", "cause"),
    [
        (RUN, FILES | {"config.json": as_json({"model_type": "mamba"})}, "mamba"),
        (("bench", NAME), FILES | {"config.json": as_json({"model_type": "mamba"})}, "mamba"),
        (RUN, without(FILES, "tokenizer.json"), "tokenizer.json"),
        (
            RUN,
            FILES
            | {
                "config.json": as_json(
                    CONFIG
                    | {"hidden_size": 65536, "num_attention_heads": 512, "num_hidden_layers": 200}
                )
            },
            "the budget on",
        ),
    ],
)
def test_a_useless_model_is_refused_before_its_weights(tine, hub, command, files, cause):
    hub.publish(files)
    assert cause in tine.fails(*command).splitlines()[-1]
    assert "model.safetensors" not in hub.downloads()


def test_a_folder_wins_over_a_hub_name(tine, hub, tiny):
    shutil.copytree(tiny, tine.home / NAME)
    tine(*RUN)
    assert hub.requests == []


def test_mistyped_paths(tine, hub):
    for path in ["./models/tiny", "a/b/c", "tiny", "acme/config.json", "my models/tiny"]:
        assert f"{path}: No such file or directory" in tine.fails("inspect", path)
    assert hub.requests == []
    assert "models/tiny is no local folder" in tine.fails("inspect", "models/tiny")


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HF_HUB_CACHE": "c/"}, "c"),
        ({"HF_HOME": "", "HF_HUB_CACHE": ""}, ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(tine, hub, variables, cache):
    tine("pull", NAME, env=variables)
    assert list(tine.home.rglob("refs")) == [tine.home / cache / FOLDER / "refs"]


def test_list(tine, hub):
    assert tine("list").stdout == ""
    tine("tokenize", NAME)
    (tine.cache / "datasets--acme--words").mkdir()
    assert "weights not downloaded" in tine("list").stdout
    tine("pull", NAME)
    files = [path for path in (tine.cache / FOLDER).rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files if not path.is_symlink())
    assert tine("list").stdout.split() == [NAME, f"{size / 1000:.1f}", "kB"]
    assert tine.json("list", "--json") == {
        "name": NAME,
        "bytes": size,
        "has_weights": True,
        "folder": str(tine.cache / FOLDER),
    }


def test_rm_deletes_nothing_outside_the_model(tine, hub, tiny):
    tine("pull", NAME)
    (tine.cache / FOLDER / "blobs" / "folder").symlink_to(tiny)
    (tine.cache / FOLDER / "blobs" / "file").symlink_to(tiny / "config.json")
    (tine.cache / "models--acme--linked").symlink_to(tiny)
    (tine.cache / f"{FOLDER}-2").mkdir()
    for name in ["..", "acme/..", "acme/tiny/..", "acme/", "", "acme--tiny", f"{NAME}@main", tiny]:
        tine.fails("rm", name)
    tine("rm", NAME)
    tine("rm", "acme/linked")
    assert sorted(path.name for path in tine.cache.iterdir()) == [".locks", f"{FOLDER}-2"]
    assert sorted(path.name for path in tiny.iterdir()) == sorted(FILES)
    assert "is not in the cache" in tine.fails("rm", NAME)
