"""`read_log`, the entry point that reads any supported source into a log."""

from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.items.table import with_items
from datamodules.layout import layouts
from datamodules.logs.log import Log
from datamodules.logs.request import LogRequest
from datamodules.options import Column, DataOptions
from datamodules.tables.files import DataSource
from datamodules.vocabulary import Vocabulary


def read_log(
    source: DataSource | None,
    options: DataOptions = DataOptions(),  # noqa: B008
    columns: Mapping[str, Column] = {},
    *,
    items: DataSource | None = None,
    vocabulary: Vocabulary | None = None,
    remembered: Collection[str] = (),
) -> Log:
    """Reads a table, a file of lines, a contest's folder or, for None, the built-in synthetic trips.

    `items` is the item table of a new run. `LogRequest` describes the other arguments.
    """
    for name, given in (("data", source), ("items", items)):
        if not isinstance(given, str | Path | pd.DataFrame | None):
            raise UsageError(f"The {name} must be a path or a pandas DataFrame, not a {type(given).__name__}.")
    request = LogRequest(source, options, columns, vocabulary, remembered)
    layout = next(layout for layout in layouts().values() if layout.recognises(request))
    log = layout.read(request)
    pa.default_memory_pool().release_unused()  # NumPy could not reuse what Arrow keeps
    return log if items is None else with_items(log, items)
