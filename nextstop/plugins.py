"""A user's own Python files. They run only when the user names them, never because a run or a spec does."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from datamodules.errors import UsageError


class Plugin(NamedTuple):
    """An imported plugin file."""

    module: ModuleType
    source: bytes
    """The file's content at the time of the import."""


loaded_plugins: dict[Path, Plugin] = {}
"""The plugins of this process."""


def load_plugins(paths: Iterable[str | Path]) -> None:
    """Imports each file once. Its config classes and feature functions register themselves."""
    for given in paths:
        path = Path(given).resolve()
        if path in loaded_plugins:
            continue
        spec = importlib.util.spec_from_file_location(f"nextstop_plugin_{len(loaded_plugins)}_{path.stem}", path)
        if not path.is_file() or not spec or not spec.loader:
            raise UsageError(f"The plugin {path} is not a Python file.")
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
        loaded_plugins[path] = Plugin(module, path.read_bytes())
