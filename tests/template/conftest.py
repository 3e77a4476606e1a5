"""One driver for each file of tests."""

import pytest
from template_driver import Driver


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with Driver(tmp_path_factory.mktemp("checkpoint")) as running:
        yield running
