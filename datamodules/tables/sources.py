"""What a user may hand over as data, and the files that a path stands for."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, Protocol, TypeGuard, runtime_checkable
from urllib.parse import unquote

import pandas as pd

from datamodules.errors import UsageError

_NO_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|changelog|synthetic)\b(\.(txt|md|rst|html|pdf))?$", re.IGNORECASE)
"""The start of a name that a folder's reader passes over."""
RUN_MARKERS = ("run.json", "study.json", "backtest.json")
"""A folder with one of these holds a run, a sweep or a backtest, which may lie beside its data."""
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@runtime_checkable
class ArrowFrame(Protocol):
    """A frame of Polars, Arrow or any other library that has the Arrow stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type DataSource = str | Path | Sequence[str | Path] | pd.DataFrame | ArrowFrame


def is_frame(source: object) -> TypeGuard[pd.DataFrame | ArrowFrame]:
    """A series or a chunked array has the stream interface too, and a `dtype` or `type` in place of columns."""
    is_column = hasattr(type(source), "dtype") or hasattr(type(source), "type")
    return isinstance(source, pd.DataFrame | ArrowFrame) and not is_column


def paths_of(source: object) -> list[Path]:
    """The paths that a source consists of. A frame has none."""
    given = source if isinstance(source, list | tuple) else [source]
    paths = [Path(path) for path in given if isinstance(path, str | Path)]
    return paths if len(paths) == len(given) else []


def check_source(name: str, source: object) -> None:
    if hasattr(type(source), "collect"):
        raise UsageError(f"The {name} is a lazy frame. Call .collect() on it, or pass the path of its files.")
    if not is_frame(source) and not paths_of(source):
        kinds = "a path, a list of paths, or a frame of pandas, Polars or Arrow"
        raise UsageError(f"The {name} must be {kinds}, not a {type(source).__name__}.")


def label_of(source: object) -> str:
    """What to call a source in an error: a path as the user gave it."""
    paths = paths_of(source)
    if not paths:
        return "DataFrame"
    return str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"


def files_in(path: Path) -> list[Path]:
    """The file itself, or the data files of a folder or a glob, in the natural order of their names."""
    if path.is_dir():
        return sorted(_walk(path), key=natural_order)
    if path.exists() or not glob.has_magic(str(path)):
        return [path]
    pattern = path.expanduser()
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=natural_order)  # noqa: PTH207
    wanted = [match for match in matches if all(is_data(part) or part in pattern.parts for part in match.parts)]
    return [file for match in wanted for file in files_in(match)]


def is_data(name: str) -> bool:
    """Whether a file or folder of this name is read with the others. `_SUCCESS`, `.DS_Store` and `README` are not."""
    return not _NO_DATA.match(name)


def natural_order(path: PurePath) -> list[str]:
    """A key by which `part-2` comes before `part-10`."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def partitions_of(file: PurePath, given: PurePath) -> dict[str, str]:
    """The columns that stand in the names of folders such as `day=2024-05-01`, below the path that was given."""
    pairs = [folder.split("=", 1) for folder in file.parent.parts if "=" in folder and folder not in given.parts]
    return {unquote(name): "" if value == _NO_PARTITION else unquote(value) for name, value in pairs}


def _walk(folder: Path) -> Iterator[Path]:
    if (folder / "_delta_log").is_dir():
        raise UsageError(f"{folder} is a Delta table, whose files hold deleted rows too. Export it, or pass a frame.")
    for path in folder.iterdir():
        is_run = path.suffix == ".partial" or any((path / name).is_file() for name in RUN_MARKERS)
        if is_data(path.name) and not is_run:
            yield from _walk(path) if path.is_dir() else [path]
