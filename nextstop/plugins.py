"""A user's own Python files. They run only when the user names them, never because a run or a spec does."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from datamodules.errors import UsageError


class Plugin(NamedTuple):
    module: ModuleType
    source: bytes
    """As it was when it was imported."""


loaded: dict[Path, Plugin] = {}
"""The plugins of this process."""


def load_plugins(paths: Iterable[str | Path]) -> None:
    """Imports each file once. Its config classes and feature functions register themselves."""
    for path in (Path(path).resolve() for path in paths):
        if path in loaded:
            continue
        spec = importlib.util.spec_from_file_location(f"nextstop_plugin_{len(loaded)}_{path.stem}", path)
        if not path.is_file() or not spec or not spec.loader:
            raise UsageError(f"The plugin {path} is not a Python file.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        loaded[path] = Plugin(module, path.read_bytes())
