"""tine embed and tine rerank, and the other commands on their models."""

import json
import subprocess

import numpy as np
import pytest
from app.tiny_encoder import LIMIT, POSITIONS, WIDTH, make_texts, score, vector
from mock_hub import NAME
from support.locations import BUILD

from app import tiny_encoder

EXACT = ("--device", "ref")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny_encoder.write_embedder(tmp_path_factory.mktemp("models") / "embedder")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return tiny_encoder.write_reranker(tmp_path_factory.mktemp("models") / "reranker")


def lines_of(texts, end="\n"):
    return "".join(text + end for text in texts).encode()


def assert_vectors(lines, expected, bound=1e-4):
    assert [line["index"] for line in lines] == list(range(len(expected)))
    distances = np.linalg.norm(np.array([line["embedding"] for line in lines]) - expected, axis=1)
    assert (distances <= bound * np.linalg.norm(expected, axis=1)).all()


def test_each_line_gets_its_vector_with_the_default_options(tine, embedder):
    texts = ["", *make_texts(60)]
    lines = tine.lines("embed", embedder, feed=lines_of(texts))
    assert_vectors(lines, [vector(text) for text in texts], bound=0.02)
    assert [line["tokens"] for line in lines] == [2 + len(t.replace(" ", "")) for t in texts]


def test_a_windows_file_of_several_blocks_reads_as_a_clean_one(tine, embedder, tmp_path):
    """A word of over 100 letters is one unknown token."""
    texts = ["a", "", "z" * 300, "d"]
    file = tmp_path / "texts.txt"
    file.write_bytes(b"\xef\xbb\xbf" + lines_of(texts * 1100, "\r\n") + b"z" * 1_200_000)
    with file.open("rb") as stream:
        lines = tine.lines("embed", embedder, "--dimensions", 3, *EXACT, stdin=stream, feed=None)
    assert_vectors(lines, [vector(text, 3) for text in texts] * 1100 + [vector("z" * 300, 3)])


def test_a_line_is_answered_before_the_next_is_sent(tine, embedder):
    with tine.start("embed", embedder, *EXACT, bufsize=0) as process:
        for index in range(2):
            process.stdin.write(b"fig\n")
            assert json.loads(process.stdout.readline())["index"] == index
    assert process.returncode == 0


def test_prompts_go_before_each_text(tine, embedder):
    for option, value, prefix in (("--prompt-name", "query", "q: "), ("--prompt", "x ", "x ")):
        lines = tine.lines("embed", embedder, option, value, *EXACT, feed=b"fig\n")
        assert_vectors(lines, [vector(prefix + "fig")])
    assert "it has query" in tine.fails("embed", embedder, "--prompt-name", "other", *EXACT)


def test_a_long_line_is_refused_unless_it_may_be_cut_or_the_context_is_raised(tine, embedder):
    texts = ["a", "b", "c" * 40, "d"]
    refused = tine("embed", embedder, *EXACT, feed=lines_of(texts), status=1)
    assert "line 3: the input has 42 tokens" in refused.stderr and f"is {LIMIT}" in refused.stderr
    assert_vectors([*map(json.loads, refused.stdout.splitlines())], [vector("a"), vector("b")])
    for options, limit in ((["--truncate"], LIMIT), (["--context", POSITIONS], POSITIONS)):
        lines = tine.lines("embed", embedder, *options, *EXACT, feed=lines_of(texts))
        assert_vectors(lines, [vector(text, limit=limit) for text in texts])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (b"caf\xe9\n", "line 1: the text is not"),
        ("fig\n".encode("utf-16"), "UTF-16"),
        ("fig\n".encode("utf-16-le"), "UTF-16"),
        ("fig\n".encode("utf-16-be"), "UTF-16"),
        (b"fig\rplum\r", "CR alone"),
        (b"a" * (17 << 20), "line 1 is over the limit of 16 MiB"),
    ],
    ids=["latin-1", "utf-16", "utf-16-le", "utf-16-be", "cr", "endless"],
)
def test_input_that_is_not_lines_of_utf8_is_refused(tine, embedder, feed, message):
    assert message in tine.fails("embed", embedder, *EXACT, feed=feed)


def test_a_result_that_is_not_finite_is_an_error(tine, tmp_path):
    damaged = tiny_encoder.write_damaged_embedder(tmp_path / "damaged")
    result = tine("embed", damaged, *EXACT, feed=b"a\n7\nb\n", status=1)
    assert "line 2: the model's result is not finite" in result.stderr
    assert_vectors([json.loads(result.stdout)], [vector("a")])


def test_rerank_scores_each_line_or_lists_the_best(tine, reranker):
    texts = make_texts(30)
    expected = [score("fig", text) for text in texts]
    lines = tine.lines("rerank", reranker, "fig", *EXACT, feed=lines_of(texts))
    assert [line["score"] for line in lines] == pytest.approx(expected, abs=1e-5)
    best = tine.lines("rerank", reranker, "--top", 4, *EXACT, feed=lines_of(["fig", *texts]))
    order = np.argsort(expected)[::-1][:4]
    assert [(line["index"], line["text"]) for line in best] == [(i, texts[i]) for i in order]
    assert "line 2: " in tine.fails("rerank", reranker, *EXACT, feed=lines_of(["fig", "a" * 70]))
    assert "there is no query" in tine.fails("rerank", reranker, *EXACT)


def test_a_command_refuses_a_model_for_another_task(tine, tiny, embedder, reranker):
    assert "for generation, not for embedding" in tine.fails("embed", tiny)
    assert "for embedding, not for scoring" in tine.fails("rerank", embedder, "fig")
    assert "for scoring, not for generation" in tine.fails("run", reranker, "fig")
    assert "no decoding" in tine.fails("bench", embedder, "--generate", 4)


def test_a_hub_model_for_another_task_is_refused_before_its_weights_are_fetched(tine, hub):
    assert "for generation, not for embedding" in tine.fails("embed", NAME)
    assert not list(tine.cache.rglob("model.safetensors"))


def test_inspect_gives_the_task_and_no_kv(tine, embedder, reranker):
    keys = ("task", "dimensions", "context", "kv_bytes_per_token", "fits")
    for model, expected in (
        (embedder / "config.json", ("embedding", WIDTH, LIMIT)),
        (embedder, ("embedding", WIDTH, LIMIT)),
        (reranker, ("scoring", 1, 64)),
    ):
        info = tine.json("inspect", model, "--json")
        assert tuple(info[key] for key in keys) == (*expected, 0, True)
        assert info["needed_bytes"] == info["weight_bytes"] + info["work_bytes"]


@pytest.mark.slow
def test_bench_times_inputs(tine, reranker):
    report = tine.json("bench", reranker, "--json", "--prompt", 10, "--batch", 7, "--repeat", 1)
    assert (report["task"], report["prompt"], report["batch"]) == ("scoring", 10, 7)
    assert report["prefill_tok_s"] == pytest.approx(10 * report["inputs_s"])
    assert report["query_ms"] > 0


def test_the_example_prints_cosines(embedder):
    command = [BUILD / "example_embed", embedder, "fig", "plum"]
    cosine, text = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert text == b"plum"
    assert float(cosine) == pytest.approx(vector("fig", WIDTH) @ vector("plum", WIDTH), abs=0.01)
