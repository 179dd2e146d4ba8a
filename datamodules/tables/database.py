"""DuckDB, which parses files and sorts rows within a fixed amount of memory.

A query's text is always our own. Paths, names and values are bound as parameters.
"""

import atexit
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.utils import disk
from datamodules.utils.threads import thread_count

if TYPE_CHECKING:
    import duckdb

MEMORY_LIMIT = "640MB"
"""What does not fit goes to temporary files."""
MAX_THREADS = 4
"""Each needs a share of that memory."""


def batches(
    query: str,
    parameters: Mapping[str, object],
    size: int,
    explain: Callable[[str], UsageError],
    **tables: pa.Table,
) -> Iterator[pa.RecordBatch]:
    """A query's rows, `size` at a time. `explain` turns DuckDB's message on a faulty file into ours."""
    import duckdb

    with _database(os.getpid(), min(thread_count(), MAX_THREADS)).cursor() as cursor:
        cursor.execute("SET enable_progress_bar = false")  # which it would print in a notebook
        for name, table in tables.items():
            cursor.register(name, table)
        try:
            yield from cursor.sql(query, params=parameters).to_arrow_reader(size)
        except (duckdb.Error, OSError) as error:
            raise explain(str(error)) from None
        except RuntimeError as error:  # DuckDB wraps Ctrl-C in one
            raise error.__cause__ or error from None


def sorted_order(keys: Sequence[np.ndarray]) -> np.ndarray:
    """The indices that sort by the first of these arrays, then by the next, and at last by index."""
    size = len(keys[0])
    narrowest = np.min_scalar_type(size)  # short rows sort quicker
    index = disk.joined(np.arange(piece.start, piece.stop, dtype=narrowest) for piece in disk.pieces(size))
    rows = pa.table({f"key{number}": values for number, values in enumerate([*keys, index])})
    query = f"SELECT {rows.column_names[-1]} FROM unsorted ORDER BY {', '.join(rows.column_names)}"
    pieces = batches(query, {}, disk.PIECE, _cannot_sort, unsorted=rows)
    return disk.joined(piece[0].to_numpy(zero_copy_only=False, writable=True) for piece in pieces)


def _cannot_sort(message: str) -> UsageError:
    return UsageError(f"The events cannot be sorted in {tempfile.gettempdir()}: {message.splitlines()[0]}")


@cache
def _database(process: int, threads: int) -> "duckdb.DuckDBPyConnection":
    """One for each process, since starting it takes longer than reading a small file."""
    import duckdb

    settings = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_file_cache": False,
        "arrow_lossless_conversion": True,
        "arrow_large_buffer_size": True,
        "memory_limit": MEMORY_LIMIT,
        "threads": threads,
        "temp_directory": str(Path(tempfile.gettempdir(), f"nextstop-{secrets.token_hex(8)}")),
    }
    database = duckdb.connect(config=settings)  # type: ignore[arg-type]
    atexit.register(database.close)
    return database
