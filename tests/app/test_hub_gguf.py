"""GGUF models on the Hub: picking one by its tag, and listing and removing each."""

import huggingface_hub
import pytest
from mock_hub import NAME
from support import gguf_files
from tiny_model import FILES

OFFLINE = {"HF_HUB_OFFLINE": "1"}
OPTIONS = ("hello", "--max-tokens", 8, "--temperature", 0, "--device", "ref")
SPLIT = [f"Q8_0/tiny-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    names = ["tiny-Q4_K_M", "tiny.q4_k", "tiny-BF16", "mmproj-tiny-F16", "a-Q5_0", "b-Q5_0"]
    for seed, name in enumerate(names):
        gguf_files.write(root / f"{name}.gguf", seed=seed)
    (root / "Q8_0").mkdir()
    gguf_files.write(root / "Q8_0" / "tiny-Q8_0.gguf", seed=9, split_max_tensors=4)
    return root


@pytest.fixture
def files(hub, folder):
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    found = dict(sorted(found.items())) | {"config.json": FILES["config.json"]}
    hub.publish(found)
    return found


@pytest.mark.parametrize(
    ("tag", "fetched"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":Q4_K", ["tiny.q4_k.gguf"]),
        (":q8_0@main", SPLIT),
        (":b-Q5_0", ["b-Q5_0.gguf"]),
        (":tiny-BF16.gguf", ["tiny-BF16.gguf"]),
    ],
)
def test_a_tag_fetches_one_model_and_then_needs_no_network(tine, hub, folder, files, tag, fetched):
    expected = tine("run", folder / fetched[0], *OPTIONS).stdout
    assert tine("run", NAME + tag, *OPTIONS).stdout == expected
    assert hub.downloads() == fetched
    hub.requests.clear()
    assert tine("run", NAME + tag, *OPTIONS).stdout == expected
    assert tine.json("inspect", NAME + tag, "--json")["family"] == "llama"
    assert not hub.requests


@pytest.mark.parametrize(("tag", "cause"), [("F16", "fits no"), ("Q5_0", "fits several")])
def test_a_tag_that_picks_nothing_lists_the_choices(tine, hub, files, tag, cause):
    message = tine.fails("pull", f"{NAME}:{tag}")
    assert cause in message
    assert message.rstrip().endswith("one of Q8_0, a-Q5_0, b-Q5_0, BF16, Q4_K_M, q4_k")
    assert not hub.downloads()


def test_with_no_tag(tine, hub, files):
    hub.publish({name: files[name] for name in ("a-Q5_0.gguf", "mmproj-tiny-F16.gguf")})
    assert tine("pull", NAME).stdout.endswith("/a-Q5_0.gguf\n")
    hub.publish({name: files[name] for name in ("a-Q5_0.gguf", "tiny-BF16.gguf")})
    assert "TAG is one of Q5_0, BF16" in tine.fails("pull", NAME)
    commit = hub.publish(files | FILES)
    assert tine("pull", NAME).stdout.endswith(f"/{commit}\n")
    assert tine("pull", f"{NAME}:BF16").stdout.endswith("/tiny-BF16.gguf\n")


def test_a_split_set_that_lacks_a_file(tine, hub, files):
    hub.publish({name: files[name] for name in SPLIT[:2]})
    assert f"names {SPLIT[2]}, which the repository lacks" in tine.fails("pull", NAME)
    assert not hub.downloads()


@pytest.mark.parametrize("command", ["inspect", "tokenize"])
def test_a_look_does_not_download_the_weights(tine, hub, files, command):
    assert "`tine pull` fetches" in tine.fails(command, NAME)
    assert not hub.downloads()


def test_a_file_that_huggingface_hub_fetched(tine, hub, files):
    path = huggingface_hub.hf_hub_download(
        NAME, "tiny-BF16.gguf", cache_dir=tine.cache, endpoint=hub.url, token=False
    )
    expected = tine("run", path, *OPTIONS).stdout
    assert tine("run", f"{NAME}:bf16", *OPTIONS, env=OFFLINE).stdout == expected
    assert tine.json("list", "--json")["folder"] == path


def test_each_is_listed_and_removed_alone(tine, files):
    def listed():
        return {line["name"]: line["bytes"] for line in tine.lines("list", "--json")}

    tine("pull", f"{NAME}:Q8_0")
    tine("pull", f"{NAME}:a-Q5_0")
    kept = {f"{NAME}:a-Q5_0": len(files["a-Q5_0.gguf"])}
    assert listed() == kept | {f"{NAME}:Q8_0": sum(len(files[name]) for name in SPLIT)}
    assert "not in the cache" in tine.fails("rm", f"{NAME}:BF16")
    tine("rm", f"{NAME}:Q8_0")
    assert listed() == kept
    assert len(list(tine.cache.glob("models--*/blobs/*"))) == 1
    tine("run", *kept, *OPTIONS, env=OFFLINE)
    tine("rm", *kept)
    assert not list(tine.cache.glob("models--*"))
