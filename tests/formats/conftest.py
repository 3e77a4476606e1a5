"""Checkpoints that several files of tests share."""

import pytest
from container_cases import Shelf


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("containers"))
