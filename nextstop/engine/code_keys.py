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
from nextstop.plugins import loaded_plugins
from zoo.config import ModelConfig
from zoo.contract import class_at

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("datamodules", "zoo", "ranking", "nextstop")
LIBRARIES = ("numpy", "torch", "pytorch-lightning", "transformers", "lightgbm", "catboost")
LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
ANNOTATORS = ("__annotate__", "__annotate_func__")
"""Python's functions for deferred annotations. They reach a class's dunder data, where pydantic keeps addresses."""


def code_key(config: ModelConfig) -> str:
    """A fingerprint of the toolkit, its numeric libraries, the plugins, and all user code that the model reaches."""
    roots: list[object] = list(loaded_plugins.values())
    for reference in config.code():
        is_built_in = isinstance(reference, str) and _is_toolkit(reference)
        if not is_built_in:
            roots.append(class_at(reference))
    user_code = _UserCode()
    texts = [text for root in roots for text in user_code.describe_root(root)]
    return fingerprint({}, toolkit_key(), *texts)


@cache
def toolkit_key() -> str:
    """A fingerprint of the toolkit and its libraries. It is cached, as a process keeps the code that it imported."""
    sources = [path for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))]
    return fingerprint({}, *map(metadata.version, LIBRARIES), *map(_text_of, sources))


class _UserCode:
    """Describes classes, functions and modules, with all that they refer to, as text that is the same in every process.

    It reads the code in memory, since a notebook's has no file, and a file may have changed since it was imported.
    """

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}
        """By id. The values are kept alive, so that their ids are not reused."""

    def describe_root(self, value: object) -> Iterator[str]:
        """Like `describe`, but a model from an installed package also counts by the source of its module."""
        module = inspect.getmodule(value)
        if module and not _is_toolkit(module.__name__) and _is_installed(module.__name__):
            yield _text_of(Path(inspect.getfile(module)))
        yield from self.describe(value)

    def describe(self, value: object) -> Iterator[str]:
        """Texts for a value and, recursively, its parts. A mutable value is described only once."""
        if isinstance(value, str | bytes | int | float | Path | None):
            yield repr(value)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            yield fingerprint({"": np.asarray(value)})
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(self.describe(element)) for element in value)
        elif isinstance(value, tuple):
            for element in value:
                yield from self.describe(element)
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            for part in _parts_of(value):
                yield from self.describe(part)


def _parts_of(value: object) -> list[object]:
    """What decides how a value behaves. A library's own classes and functions count by their names."""
    match value:
        case list():
            return value
        case dict():
            return list(value.items())
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, *_imported_by(value)]
        case FunctionType() if _is_user_code(value.__module__):
            used = [value.__globals__.get(name) for name in _names_in(value.__code__)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, *used]
        case CellType():
            return [] if value == CellType() else [value.cell_contents]
        case type() if _is_user_code(value.__module__):
            return [*value.__bases__, *_members(value)]
        case ModuleType() if _is_user_code(value.__name__):
            return _members(value)
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
        case ModuleType():
            return [value.__name__]
        case type():
            return [value.__module__, value.__qualname__]
        case _ if hasattr(value, "__wrapped__"):  # such as a static method, or a function under a library's decorator
            return [value.__wrapped__]
        case FunctionType():
            return [value.__module__, value.__qualname__]
        case _:
            return [type(value), *_state_of(value)]


def _state_of(value: object) -> list[object]:
    """What pickle would keep of a value, such as a duration, a pattern or a DataFrame."""
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # a lock, an open file and the like, each with an error of its own
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _members(owner: type | ModuleType) -> list[object]:
    """The attributes of a class or module, without dunder data such as `__file__`."""
    return [
        (name, value)
        for name, value in vars(owner).items()
        if not name.startswith("__") or (isinstance(value, FunctionType) and name not in ANNOTATORS)
    ]


def _names_in(code: CodeType) -> list[str]:
    """The global and attribute names that the code uses, nested functions included."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]


def _imported_by(code: CodeType) -> list[str]:
    """The source of the user's modules that a function imports only when it runs."""
    texts = []
    for instruction in dis.get_instructions(code):
        module = instruction.argval
        if instruction.opname != "IMPORT_NAME" or not module or module == "__main__" or _is_toolkit(module):
            continue
        files = _source_files(module.partition(".")[0])
        texts += [_text_of(file) for file in files if not str(file).startswith(LIBRARY_FOLDERS)]
    return texts


def _source_files(name: str) -> list[Path]:
    """The files of a top-level module or package, found without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return [file for folder in spec.submodule_search_locations for file in sorted(Path(folder).rglob("*.py"))]
    if spec.has_location and spec.origin:
        return [Path(spec.origin)]
    return []


def _is_user_code(module: str | None) -> bool:
    return not module or not (_is_toolkit(module) or _is_installed(module))


def _is_toolkit(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def _is_installed(module: str) -> bool:
    """Whether the module belongs to the standard library or to an installed package."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and file.startswith(LIBRARY_FOLDERS)


def _text_of(path: Path) -> str:
    return path.read_bytes().decode("latin-1")
