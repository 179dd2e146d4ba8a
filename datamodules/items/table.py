"""Files about the items themselves: the table of `--items`, and plain lists of ids."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import UNDATED, Arrays, Events, Queries
from datamodules.items.column_types import content_of
from datamodules.logs.ids import PLACEHOLDERS
from datamodules.logs.log import Log
from datamodules.tables.column_roles import ITEMS, find, is_row_number, listed
from datamodules.tables.part import NoRows
from datamodules.tables.sources import DataSource, is_frame, label_of
from datamodules.tables.table import open_table
from datamodules.tables.text import about
from datamodules.tables.time_scales import NO_TIME
from datamodules.tables.times import read_times
from datamodules.tables.values import labels, text_of, texts
from datamodules.utils import disk
from datamodules.utils.arrays import padded
from datamodules.vocabulary import NO_ITEM, Vocabulary

ID_NAMES = [*(name for name in ITEMS if name.endswith("id")), "item", "id"]
"""Names that surely mean the item's id. One such as `city` may also be an attribute."""
AVAILABLE_FROM = "available_from"
TITLE_NAMES = [owner + word for word in ("title", "name") for owner in ("", "item", "product", "movie", "city", "poi")]


class _ItemTable(NamedTuple):
    """What `--items` says, with one entry of each array for each of `ids`."""

    ids: np.ndarray
    content: Arrays
    titles: np.ndarray | None
    available_from: np.ndarray | None
    notes: list[str]
    rows: pd.DataFrame
    """As they were read, with the column of ids first."""


def with_items(log: Log, source: DataSource) -> Log:
    """Adds the items' content, and the items that have no events."""
    with about(_label(source)):
        table = _described(_rows_of(source, log), log)
    return _with_table(log, table, Vocabulary.of(np.concatenate([log.vocabulary.ids, table.ids])))


def with_more_items(log: Log, source: DataSource | None) -> Log:
    """A run's log, whose vocabulary may have grown, with the rows of `source` in place of those items' older ones."""
    if source is None:
        return _with_room_for_new_items(log)
    with about(_label(source)):
        rows = _rows_of(source, log)
        table = _described(rows if log.item_table is None else _merged_rows(log.item_table, rows), log)
    blank = replace(log, events=replace(log.events, content={}), titles=log.titles[:0])
    return _with_table(replace(blank, queries=Queries(blank.events)), table, log.vocabulary.extended(table.ids))


def _with_room_for_new_items(log: Log) -> Log:
    """The items that the table does not list get no content, title or date."""
    n_items = len(log.vocabulary)
    return replace(log, events=log.events.widened(n_items), titles=padded(log.titles, n_items, ""))


def _with_table(log: Log, table: _ItemTable, vocabulary: Vocabulary) -> Log:
    codes = vocabulary.encode(log.vocabulary.ids)
    schema = log.events.schema.model_copy(update={"n_items": len(vocabulary)})
    content = {name: by_code(rows, log.vocabulary.ids, vocabulary) for name, rows in log.events.content.items()}
    content |= {name: by_code(rows, table.ids, vocabulary) for name, rows in table.content.items()}
    if table.titles is not None:
        log = replace(log, titles=by_code(table.titles, table.ids, vocabulary))
    dates = None
    if table.available_from is not None or not content:
        dates = np.full(len(vocabulary), UNDATED)
        dates[vocabulary.encode(table.ids)] = UNDATED if table.available_from is None else table.available_from

    def recoded(old: Events) -> Events:
        return replace(old, schema=schema, items=disk.taken(codes, old.items), content=content, available_from=dates)

    events = recoded(log.events)
    history = log.queries.history
    queries = replace(log.queries, history=events if history is log.events else recoded(history))
    notes = log.notes + table.notes
    log = replace(log, events=events, vocabulary=vocabulary, queries=queries, notes=notes)
    return replace(log, has_item_table=True, item_table=table.rows)


def read_item_list(source: DataSource) -> list[str]:
    """The ids in a table's item column, or in a file with one on each line. There may be none."""
    with about(label_of(source)), suppress(NoRows), open_table(source, ID_NAMES) as table:
        column = find(table.columns, *ID_NAMES)
        if column is None and len(table.columns) == 1:
            (column,) = table.columns
        if column is not None:
            return list(labels(table.frame([column])[column]).texts)
        if is_frame(source):
            raise UsageError(f"The columns are {listed(table.columns)}. Pass one of them, or name it item_id.")
        raise table.no_header("Give one id on each line, in quotes if it holds a comma, or name their column item_id.")
    return []


def by_code(rows: np.ndarray, ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """Reorders the rows of `ids` by item code. The vocabulary's other items get zeros, or the empty text."""
    codes = vocabulary.encode(ids)
    filler = "" if rows.dtype == object else 0
    placed = np.full((len(vocabulary), *rows.shape[1:]), filler, rows.dtype)
    placed[codes[codes != NO_ITEM]] = rows[codes != NO_ITEM]
    return placed


def _label(source: DataSource) -> str:
    return "items" if is_frame(source) else label_of(source)


def _merged_rows(stored: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """The added rows, after the stored ones of other items. A column whose type differs becomes text."""
    key = stored.columns[0]
    names = {name: find(stored.columns, name) or name for name in added.columns[1:]}
    added = added.rename(columns={added.columns[0]: key, **names})
    lacking = [name for name in stored.columns if name not in added and not is_row_number(name)]
    if lacking:
        raise UsageError(f"The run's item table has the column {lacking[0]!r}, and this one does not.")
    stored = stored[~texts(stored[key]).isin(texts(added[key]))]
    unlike = [name for name in added if name in stored and added[name].dtype != stored[name].dtype]
    parts = [part.assign(**{name: texts(part[name]) for name in unlike}) for part in (stored, added)]
    return pd.concat(parts, ignore_index=True).rename(lambda row: row + 1).rename_axis("row")


def _described(table: pd.DataFrame, log: Log) -> _ItemTable:
    """What the rows say. The log's item ids are only compared with the table's, and affect no vector."""
    options = log.options
    logged = log.vocabulary.ids
    key = table.columns[0]
    found = labels(table[key]).without(PLACEHOLDERS)
    own = Vocabulary.of(found.texts)
    described = np.count_nonzero(own.encode(logged) != NO_ITEM)
    if not described:
        raise UsageError(f"No id in {key!r} ({listed(own.ids, 3)}) is an item of the log ({listed(logged, 3)}).")
    has_id = found.codes >= 0
    date_column = find(table.columns, AVAILABLE_FROM)
    describing = [(name, column) for name, column in table.items() if name not in (key, date_column)]
    columns = [column[has_id] for name, column in describing if not is_row_number(str(name))]
    owners = own.encode(found.texts)[found.codes[has_id]]
    parts, used = content_of(columns, owners, len(own), options)
    title = find(table.columns, *TITLE_NAMES)
    titles = texts(table[title][has_id]).groupby(owners).max().to_numpy(object) if title else None
    dates = _available_from(table[date_column][has_id], owners, len(own), log) if date_column else None
    note = f"--items describes {described:,} of the log's {len(logged):,} items, and {len(own) - described:,} more"
    notes = [f"{note}: {used}." if parts else f"{note}, but no two items have anything in common."]
    if len(own) > described and dates is None:
        notes.append(f"Validation offers no item before its first event, unless a column {AVAILABLE_FROM} dates it.")
    if options.text_model and "text" not in parts:
        notes.append("--text-model is not used: --items has no column of text, such as a title or a description.")
    if len(own) < len(owners):
        notes.append(f"--items has {len(owners):,} rows for {len(own):,} items. The rows of one item are merged.")
    return _ItemTable(own.ids, parts, titles, dates, notes, table)


def _rows_of(source: DataSource, log: Log) -> pd.DataFrame:
    """The table, with the column of ids first.

    One without a header is taken only if its first cell is a number or an item of the log.
    """
    names = [name for name in (log.options.item, *ID_NAMES, *ITEMS) if name and not name.isdecimal()]
    with open_table(source, names) as table:
        first_cell = text_of(table.head.iat[0, 0])
        if table.numbered and not first_cell.isdecimal() and first_cell not in log.vocabulary.ids:
            raise table.no_header("Name the column of ids item_id.")
        key = table.columns[0] if table.numbered else find(table.columns, *names)
        if key is None or len(table.columns) < 2:
            raise UsageError(f"The columns are {listed(table.columns)}. It needs item_id and at least one more.")
        table.require([key])
        rows = table.frame()
    return rows.iloc[:, np.argsort(rows.columns != key, kind="stable")]


def _available_from(column: pd.Series, owners: np.ndarray, size: int, log: Log) -> np.ndarray | None:
    """Each item's earliest date, or UNDATED. None if the column is empty."""
    times = read_times(column, log.options)
    clock = log.events.schema.clock
    given = times.values != NO_TIME
    if not given.any():
        return None
    if times.clock != clock:
        wanted = {"date": "dates", "counter": "plain numbers", "none": "no times"}[clock]
        raise UsageError(f"{column.name!r} must count time as the log does, which has {wanted}. Mend it, or drop it.")
    earliest = pd.Series(times.values[given]).groupby(owners[given]).min()
    return earliest.reindex(range(size), fill_value=UNDATED).to_numpy()
