"""The program in a fresh home folder, a mock Hub, and a tiny checkpoint."""

import pytest
import tiny_model
from mock_hub import MockHub
from tine_program import Tine


@pytest.fixture(scope="session")
def shared_profiles(tmp_path_factory):
    """Without these, every test would begin by tuning."""
    return tmp_path_factory.mktemp("profiles")


@pytest.fixture
def tine(tmp_path, shared_profiles):
    home = tmp_path / "chez Zoé"
    (home / ".cache").mkdir(parents=True)
    (home / ".cache" / "tine").symlink_to(shared_profiles)
    return Tine(home)


@pytest.fixture
def hub(tine):
    with MockHub() as server:
        server.publish(tiny_model.FILES)
        tine.use(server)
        yield server


@pytest.fixture
def tiny(tmp_path):
    return tiny_model.write(tmp_path / "petit modèle", tiny_model.FILES)
