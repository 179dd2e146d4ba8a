"""A fingerprint of the code that fits a model. It is part of a stage's key, so changed code never gets old weights."""

import copyreg
import dis
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType

import numpy as np

from datamodules.utils.hashing import fingerprint
from nextstop import plugins
from zoo.config import ModelConfig
from zoo.contract import class_at

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("datamodules", "zoo", "ranking", "nextstop")
LIBRARIES = ("numpy", "torch", "pytorch-lightning", "transformers", "lightgbm", "catboost")
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_key(config: ModelConfig) -> str:
    """Covers the toolkit, its numeric libraries, the plugins, and all the user's code that the model reaches."""
    named = [thing for thing in config.code() if not (isinstance(thing, str) and _is_toolkit(thing))]
    reader = _UserCode()
    roots = [*plugins.loaded.values(), *map(class_at, named)]
    own = [text for thing in roots for text in reader.describe_root(thing)]
    return fingerprint({}, toolkit_key(), *own)


@cache
def toolkit_key() -> str:
    """Worked out once, because a process keeps the code that it imported."""
    sources = [path for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))]
    return fingerprint({}, *map(metadata.version, LIBRARIES), *map(_text_of, sources))


class _UserCode:
    """Describes classes, functions and modules, with all that they refer to, in words that do not vary by process.

    It reads the code in memory, since a notebook's has no file, and a file may have changed since it was imported.
    """

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}
        """It holds on to each thing, so that no later one gets the same id."""

    def describe_root(self, thing: object) -> Iterator[str]:
        """A model from an installed package of the user's counts by the text of its module."""
        module = inspect.getmodule(thing)
        if module and not _is_toolkit(module.__name__) and _is_installed(module.__name__):
            yield _text_of(Path(inspect.getfile(module)))
        yield from self.describe(thing)

    def describe(self, thing: object) -> Iterator[str]:
        if isinstance(thing, str | bytes | int | float | Path | None):
            yield repr(thing)
        elif isinstance(thing, np.ndarray | np.generic) and thing.dtype != object:
            yield fingerprint({"": np.asarray(thing)})
        elif isinstance(thing, set | frozenset):
            yield from sorted("".join(self.describe(element)) for element in thing)
        elif isinstance(thing, tuple):
            yield from (text for element in thing for text in self.describe(element))
        elif id(thing) not in self.seen:
            self.seen[id(thing)] = thing
            yield from (text for part in _parts_of(thing) for text in self.describe(part))


def _parts_of(thing: object) -> list[object]:
    """What decides how a thing behaves. A library's own classes and functions count by their names."""
    match thing:
        case list():
            return thing
        case dict():
            return list(thing.items())
        case CodeType():
            return [thing.co_code, thing.co_consts, thing.co_names, *_imported_by(thing)]
        case FunctionType() if _is_users(thing.__module__):
            used = [thing.__globals__.get(name) for name in _names_in(thing.__code__)]
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, thing.__closure__, *used]
        case CellType():
            return [] if thing == CellType() else [thing.cell_contents]
        case type() if _is_users(thing.__module__):
            return [*thing.__bases__, *_members(thing)]
        case ModuleType() if _is_users(thing.__name__):
            return _members(thing)
        case property():
            return [thing.fget]
        case cached_property():
            return [thing.func]
        case ModuleType():
            return [thing.__name__]
        case type():
            return [thing.__module__, thing.__qualname__]
        case _ if hasattr(thing, "__wrapped__"):  # such as a static method, or a function under a library's decorator
            return [thing.__wrapped__]
        case FunctionType():
            return [thing.__module__, thing.__qualname__]
        case _:
            return [type(thing), *_state_of(thing)]


def _state_of(value: object) -> list[object]:
    """What pickle would keep of a value, such as a duration, a pattern or a DataFrame."""
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # a lock, an open file and the like, each with an error of its own
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _members(owner: type | ModuleType) -> list[object]:
    """Less what Python and pydantic keep there, such as the path of the file."""
    return [
        (name, value)
        for name, value in vars(owner).items()
        if not name.startswith("__") or isinstance(value, FunctionType)
    ]


def _names_in(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]


def _imported_by(code: CodeType) -> list[str]:
    """The text of the user's modules that a function imports only when it runs."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME" and step.argval]
    specs = [
        importlib.util.find_spec(name.partition(".")[0])
        for name in names
        if name != "__main__" and not _is_toolkit(name)
    ]
    texts = []
    for spec in filter(None, specs):
        folders = spec.submodule_search_locations or []
        files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
        files += [Path(spec.origin)] if spec.has_location and spec.origin and not folders else []
        texts += [_text_of(file) for file in files if not str(file).startswith(INSTALLED)]
    return texts


def _is_users(module: str | None) -> bool:
    return not module or not (_is_toolkit(module) or _is_installed(module))


def _is_toolkit(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or (module != "__main__" and file.startswith(INSTALLED))


def _text_of(path: Path) -> str:
    return path.read_bytes().decode("latin-1")
