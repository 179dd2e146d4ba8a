"""What a run is asked: the checks of its queries and arguments, and the messages about them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError, unknown
from datamodules.events import Queries
from datamodules.items.table import read_item_list
from datamodules.options import TIME, DataOptions
from datamodules.tables.sources import DataSource, is_frame
from datamodules.tables.values import is_list, text_of
from datamodules.vocabulary import NO_ITEM, Vocabulary
from nextstop.settings import flag_name

Histories = Sequence[Any] | Mapping[Any, Sequence[Any]]
type ItemList = Iterable[Any] | Path | pd.DataFrame | None
"""Item ids, a single one, or a file or a table of them."""


def is_log(data: object) -> TypeGuard[DataSource | None]:
    """Whether this is a table or its files. A list of texts is a history, so several files must be `Path`s."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(entry, Path) for entry in data)
    return data is None or isinstance(data, str | Path) or is_frame(data)


def check_keywords(flags: Mapping[str, Any], *own_keywords: str) -> None:
    """Refuses a keyword that is no column flag. The hint may also name one of the method's `own_keywords`."""
    for name in flags:
        if name not in DataOptions.model_fields:
            raise unknown("keyword", name, [*own_keywords, *DataOptions.model_fields])


def refuse_table_flags(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if value is not None:
            raise UsageError(f"{flag_name(name)} says how a table is read, and a list of items is none.")


def check_fields(queries: Queries, needs: list[str]) -> None:
    """Refuses queries that lack a field that the model needs."""
    history = queries.history
    present = {*history.columns, *history.traits}
    present |= {f"coming.{name}" for name in queries.coming}
    if history.timed:
        present.add(TIME)
    missing = sorted(set(needs) - present)
    if missing:
        raise UsageError(
            f"This run needs fields that the queries lack: {', '.join(missing)}. Give it data like its training "
            "data, where `coming.` fields stand in a last row of each sequence that has no item."
        )


def without_times(queries: Queries) -> Queries:
    """The same queries, with only the order of their events."""
    schema = queries.history.schema.model_copy(update={"clock": "none"})
    history = replace(queries.history, schema=schema, times=queries.history.positions)
    coming = {name: values for name, values in queries.coming.items() if name != TIME}
    return replace(queries, history=history, coming=coming)


def tell_of_unknown_items(queries: Queries, tell: Callable[[str], None]) -> None:
    history = queries.history
    n_known = history.piecewise(lambda piece: piece.count_each(piece.items != NO_ITEM))
    n_skipped = len(history) - n_known.sum()
    if n_skipped:
        tell(f"Skipped {n_skipped:,} of {len(history):,} history items, which the run does not know.")
    n_empty = len(queries) - np.count_nonzero(n_known)
    if n_empty:
        tell(f"{n_empty:,} of {len(queries):,} histories hold no known item, and get popular items.")


def tell_of_short_lists(items: np.ndarray, k: int, tell: Callable[[str], None]) -> None:
    """An empty list has no row in the long form, so its query would otherwise vanish unnoticed."""
    n_queries, width = items.shape
    n_short = n_queries if width < k else np.count_nonzero(items[:, -1] == NO_ITEM)
    if n_short:
        n_empty = np.count_nonzero(items[:, 0] == NO_ITEM)
        of_them = f", and {n_empty:,} of them empty" if n_empty else ""
        tell(f"{n_short:,} of {n_queries:,} lists are shorter than {k:,}{of_them}: no other item may be offered.")


def type_of_listed_items(histories: Mapping[Any, Sequence[Any]]) -> pa.DataType | None:
    """Lists of integers are answered with integers. Other lists say nothing of a type: any id may be given as text."""
    items = [item for history in histories.values() for item in history]
    are_integers = all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in items)
    return pa.int64() if items and are_integers else None


def item_mask(
    vocabulary: Vocabulary, allowed: ItemList, excluded: ItemList, tell: Callable[[str], None] | None = None
) -> np.ndarray | None:
    """Mask of the items that may be recommended, from lists of raw ids. None if there are no lists."""

    def known_codes(item_list: ItemList, name: str) -> np.ndarray:
        ids = ids_in(item_list, name)
        codes = vocabulary.encode(ids)
        unknown_rows = np.flatnonzero(codes == NO_ITEM)
        if tell and len(unknown_rows):
            example = ids[unknown_rows[0]]
            tell(f"The run does not know {len(unknown_rows):,} of {len(ids):,} {name} ids, such as {example!r}.")
        return codes[codes != NO_ITEM]

    if allowed is None and excluded is None:
        return None
    mask = np.full(len(vocabulary), allowed is None)
    if allowed is not None:
        mask[known_codes(allowed, "allowed")] = True
    if excluded is not None:
        mask[known_codes(excluded, "excluded")] = False
    return mask


def ids_in(given: ItemList, name: str) -> list[str]:
    """The item ids as text. `name` is the argument's, for the error message."""
    if isinstance(given, Path) or is_frame(given):
        return read_item_list(given)
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if isinstance(given, Mapping) or any(is_list(item) or isinstance(item, bool | np.bool_) for item in ids):
        raise UsageError(f"`{name}` takes one list of item ids, for all queries.")
    return list(map(text_of, ids))


def by_id(histories: Histories) -> Mapping[Any, Sequence[Any]]:
    """The histories as a mapping. Lists are numbered from 0, and a flat list is one history."""
    if isinstance(histories, Mapping | pd.Series):
        return dict(histories.items())
    is_single = not len(histories) or np.isscalar(histories[0])
    return dict(enumerate([histories] if is_single else histories))
