import pytest

from nextstop.plugins import loaded_plugins


@pytest.fixture(autouse=True)
def forget_plugins():
    """Loaded plugins are part of every stage's key, so one test's would keep the next from resuming a command."""
    yield
    loaded_plugins.clear()
