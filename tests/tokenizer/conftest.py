"""One driver for each test."""

import pytest
from tokenizer_driver import Driver


@pytest.fixture
def tine(tmp_path):
    driver = Driver(tmp_path)
    yield driver
    driver.close()
