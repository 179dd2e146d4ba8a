"""`read_log`, the entry point that reads any supported source into a log."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack

import pyarrow as pa

from datamodules.items.table import with_items
from datamodules.layout import layouts
from datamodules.logs.log import Log
from datamodules.logs.request import LogRequest
from datamodules.options import Column, DataOptions
from datamodules.tables.sources import DataSource, check_source
from datamodules.vocabulary import Vocabulary


def read_log(
    source: DataSource | None,
    options: DataOptions = DataOptions(),  # noqa: B008
    columns: Mapping[str, Column] = {},
    *,
    items: DataSource | None = None,
    vocabulary: Vocabulary | None = None,
    remembered: Collection[str] = (),
    is_update: bool = False,
) -> Log:
    """Reads a table in files or a frame, lines of items, a contest's folder or, for None, the built-in synthetic trips.

    `items` is the item table of a new run. `LogRequest` describes the other arguments.
    """
    for name, given in (("data", source), ("items", items)):
        if given is not None:
            check_source(name, given)
    with ExitStack() as resources:
        request = LogRequest(source, options, columns, vocabulary, remembered, resources, is_update)
        layout = next(layout for layout in layouts().values() if layout.recognises(request))
        log = layout.read(request)
    pa.default_memory_pool().release_unused()  # NumPy could not reuse what Arrow keeps
    return log if items is None else with_items(log, items)
