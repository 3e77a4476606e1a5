"""Embedding and reranking, through the real clients, beside a model that generates."""

import numpy as np
import openai
import pytest
from app.tiny_encoder import LIMIT, WIDTH, make_texts, score, vector
from tine_server import HELLO, Server, read_until, request_bytes, wait_until

from app import tiny_encoder, tiny_model

TEXTS = make_texts(40)
SCORES = [score("fig", text) for text in TEXTS]
RANKS = [int(index) for index in np.argsort(SCORES)[::-1]]
LONG = "c" * 70


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny_encoder.write_damaged_embedder(tmp_path_factory.mktemp("models") / "embedder")


@pytest.fixture(scope="module")
def server(tiny, embedder, tmp_path_factory):
    reranker = tiny_encoder.write_reranker(embedder.with_name("reranker"))
    models = (tiny, embedder, reranker, "--device", "ref", "--max-body", "100k")
    with Server(tmp_path_factory.mktemp("home"), *models) as running:
        yield running


@pytest.fixture(scope="module")
def sluggish(tmp_path_factory):
    """With seeded weights, it is so large that no test sees the end of many texts."""
    folder = tiny_encoder.write_embedder(tmp_path_factory.mktemp("models") / "sluggish")
    config = tiny_encoder.CONFIG | {"num_hidden_layers": 8, "intermediate_size": 1024}
    (folder / "config.json").write_bytes(tiny_model.as_json(config))
    return folder, "--random-weights", "--device", "ref", "--prefill-chunk", LIMIT


def embed(server, **body):
    return server.ask("/v1/embeddings", {"model": "embedder", "input": "fig"} | body)


def rerank(server, **body):
    return server.ask(
        "/v1/rerank", {"model": "reranker", "query": "fig", "documents": TEXTS} | body
    )


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 5}])
def test_openai_gets_vectors_in_order(server, options):
    reply = server.client.embeddings.create(model="embedder", input=TEXTS, **options)
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    expected = [vector(text, options.get("dimensions")) for text in TEXTS]
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-4)
    assert reply.usage.prompt_tokens == sum(2 + len(text.replace(" ", "")) for text in TEXTS)


def test_floats_and_base64_hold_the_same_bits_alone_and_in_company(server):
    alone = embed(server, unknown_field=1).json["data"][0]["embedding"]
    beside = server.client.embeddings.create(model="embedder", input=[*TEXTS, "fig"]).data[-1]
    assert np.float32(alone).tolist() == beside.embedding


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"prompt_name": "query"}, vector("q: fig")),
        ({"input": LONG, "truncate": True}, vector(LONG)),
        ({"input": LONG, "truncate_prompt_tokens": 9}, vector(LONG, limit=9)),
    ],
)
def test_prompts_and_truncation(server, body, expected):
    np.testing.assert_allclose(
        embed(server, **body).json["data"][0]["embedding"], expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("ask", "body", "field", "message"),
    [
        (embed, {"input": ["a", LONG]}, "input", "input[1]: the input has 72 tokens"),
        (embed, {"input": [[1, 2]]}, "input", "check_embedding_ctx_length=False"),
        (embed, {"input": [1, 2]}, "input", "token ids"),
        (embed, {"input": ["a", None]}, "input", "input[1]: expected a string"),
        (embed, {"input": []}, "input", "from 1 to 2048"),
        (embed, {"input": ["a"] * 2049}, "input", "from 1 to 2048"),
        (embed, {"input": ["a"] * 2048, "encoding_format": "float"}, None, "the answer is over"),
        (embed, {"dimensions": WIDTH + 1}, "dimensions", f"from 1 to {WIDTH}"),
        (embed, {"encoding_format": "int8"}, "encoding_format", "base64"),
        (embed, {"prompt_name": "other"}, None, "it has query"),
        (embed, {"model": "tiny"}, "model", "/v1/chat/completions"),
        (embed, {"model": "reranker"}, "model", "/v1/rerank"),
        (rerank, {"model": "embedder"}, "model", "/v1/embeddings"),
        (rerank, {"query": None}, "query", "expected a string"),
        (rerank, {"documents": ["a", LONG]}, "documents", "documents[1]: the input has 76 tokens"),
        (rerank, {"documents": [{"image": "a"}]}, "documents", "documents[0] must be"),
        (rerank, {"query": "a" * 3000, "truncate": True}, "documents", "counted for each"),
        (rerank, {"top_n": 0}, "top_n", "whole number"),
        (rerank, {"rank_fields": ["title"]}, "rank_fields", "not supported"),
    ],
)
def test_a_bad_request_gets_a_400_that_says_why(server, ask, body, field, message):
    reply = ask(server, **body)
    assert (reply.status, reply.error["param"]) == (400, field)
    assert message in reply.error["message"]
    assert ask(server).status == 200


def test_a_chat_with_an_embedder_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings") as refusal:
        server.client.chat.completions.create(model="embedder", messages=HELLO)
    assert refusal.value.code == "wrong_task"
    tasks = {model.id: model.task for model in server.client.models.list()}
    assert tasks == {"tiny": "generation", "embedder": "embedding", "reranker": "scoring"}


def test_a_result_that_is_not_finite_fails_only_its_request(server):
    before = server.metric("answers_total", ending="error")
    reply = embed(server, input=["a", "7"])
    assert reply.status == 500 and "not finite" in reply.error["message"]
    assert server.metric("answers_total", ending="error") == before + 1
    assert embed(server).status == server.ask("/health").status == 200


def test_jinas_shape_has_every_document_best_first(server):
    reply = rerank(server, documents=[{"text": text} for text in TEXTS]).json
    assert reply["results"] == [
        {
            "index": i,
            "relevance_score": pytest.approx(SCORES[i], abs=1e-5),
            "document": {"text": TEXTS[i]},
        }
        for i in RANKS
    ]
    assert reply["usage"]["total_tokens"] == sum(6 + len(text.replace(" ", "")) for text in TEXTS)
    (cut,) = rerank(server, documents=[LONG], max_tokens_per_doc=20).json["results"]
    assert cut["relevance_score"] == pytest.approx(score("fig", LONG, limit=20), abs=1e-5)


@pytest.mark.slow
def test_coheres_clients(server):
    import cohere
    import httpx

    with httpx.Client(trust_env=False) as http:
        for kind in (cohere.Client, cohere.ClientV2):
            client = kind(api_key="none", base_url=server.url, httpx_client=http)
            reply = client.rerank(model="reranker", query="fig", documents=TEXTS, top_n=3)
            assert [(each.index, each.relevance_score) for each in reply.results] == [
                (i, pytest.approx(SCORES[i], abs=1e-5)) for i in RANKS[:3]
            ]


def test_the_operator_may_truncate_and_ask_for_a_key(serve, embedder):
    server = serve(embedder, embedder, "--name", "other", "--truncate", "--api-key", "none")
    assert embed(server).status == 401
    assert server.client.embeddings.create(model="other", input=LONG).usage.total_tokens == LIMIT
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.embeddings.create(model="other", input=LONG, extra_body={"truncate": False})
    assert refusal.value.code == "context_length_exceeded"


def test_a_large_request_lets_others_by_until_it_is_left_or_drained(serve, sluggish):
    server = serve(*sluggish, "--batch", 1, "--queue", 1, "--drain-timeout", 0)
    large = request_bytes({"input": ["a" * 20] * 2048}, "/v1/embeddings")
    first = server.connect(large)
    server.await_load(1)
    assert embed(server).status == 200
    second = server.connect(large)
    server.await_load(2)
    assert embed(server).status == 429
    first.close()
    server.await_load(1)
    wait_until(lambda: server.metric("answers_total", ending="cancelled") == 1)
    assert embed(server).status == 200
    server.stop()
    assert b"draining" in read_until(second)
