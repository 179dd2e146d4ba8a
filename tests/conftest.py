import pytest

from datamodules.utils import disk
from nextstop.plugins import loaded_plugins


@pytest.fixture(autouse=True)
def forget_plugins():
    """Loaded plugins are part of every stage's key, so one test's would keep the next from resuming a command."""
    yield
    loaded_plugins.clear()


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes a small log go the way of a large one: in many pieces, and mapped from disk."""
    monkeypatch.setattr(disk, "PIECE", 97)
    monkeypatch.setattr(disk, "MOST_IN_MEMORY", 512)
