"""Output files. Each is written whole or not at all, and never in the place of an input."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from datamodules.errors import UsageError
from datamodules.tables.text import about
from datamodules.utils.files import drafting

_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


def check_output(out: str | Path, input_files: Iterable[Path]) -> None:
    """Refuses an output that is one of the input files, under whichever name."""
    target = _target(out)
    if target.is_dir():
        raise UsageError(f"The output {out} is a folder. Name a file.")
    if not target.is_file():
        return
    for file in input_files:
        if file.exists() and file.samefile(target):
            raise UsageError(f"The output {out} would replace the input {file}. Choose another name.")


def write_text(out: str | Path, text: str) -> None:
    with writing(out) as file:
        file.write(text.encode())


def write_parquet(out: str | Path, table: pa.Table | pd.DataFrame) -> None:
    write_parquet_pieces(out, iter([pa.table(table)]))


def write_parquet_pieces(out: str | Path, pieces: Iterator[pa.Table], categories: list[str] | None = None) -> None:
    """Writes the pieces as they come. There must be at least one.

    Only the columns in `categories` get a dictionary. To try one for every column doubles the time.
    """
    with writing(out) as file:
        if file.isatty():
            raise UsageError("Parquet is not for a terminal. Name a file, or use a pipe.")
        first = next(pieces)
        with pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=categories or False) as writer:
            for piece in chain([first], pieces):
                writer.write_table(piece)


@contextmanager
def writing(out: str | Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `out` once it is written whole."""
    with about(out):
        if _is_stream(Path(out)):
            with Path(out).open("ab") as stream:  # appending keeps what `>>` was meant to keep
                yield stream
            return
        target = _target(out)
        if target.exists() and not os.access(target, os.W_OK):  # renaming would get around that
            raise UsageError("The file is read-only.")
        with drafting(target) as draft, draft.open("xb") as file:
            if target.exists():
                _copy_permissions(target, draft)
            yield file


def _target(out: str | Path) -> Path:
    """The file that is replaced: a link stays a link, and `missing/../file` is `file`."""
    return Path(os.path.realpath(out))


def _is_stream(out: Path) -> bool:
    """Whether this is a device, a pipe or a file that the shell has opened, none of which can be replaced."""
    return bool(_DESCRIPTOR.fullmatch(str(out))) or (out.exists() and not out.is_file())


def _copy_permissions(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # only a member of the group may do so
            os.chown(new, -1, old.stat().st_gid)
    with suppress(OSError):  # some file systems have no modes
        shutil.copymode(old, new)
