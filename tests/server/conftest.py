"""Tiny checkpoints, a server that tests share, and a way to start one's own."""

import contextlib

import pytest
from tine_server import Server

from app import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("models") / "tiny", tiny_model.FILES)


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """Its context is so long that no test sees the end of an answer."""
    config = tiny_model.as_json(tiny_model.CONFIG | {"max_position_embeddings": 400_000})
    files = tiny_model.FILES | {"config.json": config}
    return tiny_model.write(tmp_path_factory.mktemp("models") / "endless", files)


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), tiny, "--device", "ref") as running:
        yield running


@pytest.fixture
def serve(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(
            Server(tmp_path_factory.mktemp("home"), *words, **options)
        )
