"""Reads files of recommendations and of answers: the long form, and the contests' own."""

import re

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.layout import layouts, submissions
from datamodules.results.top_lists import LONG
from datamodules.tables.column_roles import ITEMS, SESSIONS, USERS, find, listed, normalised
from datamodules.tables.files import DataSource, read_table
from datamodules.tables.headers import is_numbered, no_header
from datamodules.tables.text import about
from datamodules.tables.values import bad_cell, labels, numbers, place_of, texts, whole_numbers

_QUERY_NAMES = ["sequenceid", *SESSIONS, *USERS, "queryid", "query", "id"]
_ANSWER_NAMES = [*ITEMS, "target", "answer", "truth", "label"]


def read_recommendations(source: DataSource) -> pd.DataFrame:
    """The long form, from itself, a contest's submission or lines of `id item item ...`. Scores may be NaN."""
    with about(_name(source)):
        headed = [name for form in submissions().values() if form.has_header for name in form.columns]
        table = read_table(source, [*_QUERY_NAMES, *ITEMS, "rank", "score", *headed], lines=True)
        item = None if is_numbered(table) else find(table.columns, *ITEMS)
        frame = _from_long(table, item) if item else _from_wide(table)
        for column, what in (("rank", "rank"), ("item_id", "item")):
            if (again := frame.duplicated(["sequence_id", column])).any():
                row = frame[again].iloc[0]
                place = f"{frame.index.name} {row.name}"
                raise UsageError(f"{row['sequence_id']!r} has the {what} {row[column]} again on {place}.")
    order = np.lexsort((frame["rank"], frame["sequence_id"].factorize()[0]))
    return frame.iloc[order].reset_index(drop=True)


def read_truth(source: DataSource) -> pd.DataFrame:
    """Each query's true item, as sequence_id and item_id. A contest's answers may have further columns."""
    with about(_name(source)):
        table = read_table(source, [*_QUERY_NAMES, *_ANSWER_NAMES], lines=True)
        if is_numbered(table):
            table = _without_heading(table)
            names = {len(layout.answer_columns): list(layout.answer_columns) for layout in layouts().values()}
            if len(table.columns) not in names:
                raise no_header(table, "Name the columns sequence_id and item_id.")
            table = table.set_axis(names[len(table.columns)], axis=1)
        item = find(table.columns, *_ANSWER_NAMES)
        sequence = find(table.columns, *_QUERY_NAMES)
        if len(table.columns) == 2 and (item or sequence):
            (other,) = table.columns.drop(item or sequence)
            sequence, item = sequence or other, item or other
        if not sequence or not item:
            raise UsageError(f"The columns are {listed(table.columns)}. Name two of them sequence_id and item_id.")
        frame = pd.DataFrame({"sequence_id": _ids(table[sequence]), "item_id": _ids(table[item])})
        for layout in layouts().values():
            frame = frame.assign(**layout.answer_fields(table))
        if (again := frame["sequence_id"].duplicated()).any():
            raise bad_cell(table[sequence], again, "already has an answer. Give each query one.")
    return frame.reset_index(drop=True)


def _name(source: DataSource) -> object:
    return "DataFrame" if isinstance(source, pd.DataFrame) else source


def _from_long(table: pd.DataFrame, item: str) -> pd.DataFrame:
    """Without ranks the scores give the order, and without scores the rows do."""
    sequence, rank, score = (find(table.columns, *names) for names in (_QUERY_NAMES, ["rank"], ["score"]))
    if not sequence:
        raise UsageError(f"The columns are {listed(table.columns)}. Name one of them sequence_id.")
    ids = _ids(table[sequence])
    scores = pd.Series(numbers(table[score]) if score else np.nan, table.index)
    if rank:
        ranks = whole_numbers(table[rank], 1)
    else:
        by_query = scores.fillna(-np.inf).groupby(ids.array, sort=False)
        ranks = by_query.rank(method="first", ascending=False).to_numpy(np.int64)
    return pd.DataFrame({"sequence_id": ids, "rank": ranks, "item_id": _ids(table[item]), "score": scores})


def _from_wide(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each query: its id, then its items."""
    if is_numbered(table):
        table = _without_heading(table)
        sequence, *ranked = table.columns
    else:
        sequence = find(table.columns, *_QUERY_NAMES)
        places = {name: int(found[1]) for name in table.columns if (found := re.search(r"(\d+)$", normalised(name)))}
        ranked = sorted(places, key=places.__getitem__)
    if not sequence or not ranked:
        raise UsageError(f"The columns are {listed(table.columns)}, not {', '.join(LONG)} nor those of a submission.")
    ids = _ids(table[sequence])
    if (again := ids.duplicated()).any():
        raise bad_cell(table[sequence], again, "already has a row. Give each query one.")
    items = np.column_stack([labels(table[name]).values() for name in ranked])
    rows, ranks = np.nonzero(items != "")
    columns = ids.array[rows], ranks + 1, pd.array(items[rows, ranks], str), np.nan
    return pd.DataFrame(dict(zip(LONG, columns, strict=True)), table.index[rows])


def _without_heading(table: pd.DataFrame) -> pd.DataFrame:
    """Drops a header of unusual names: words over a column of numbers."""
    numeric = np.column_stack([texts(column).str.isdecimal() for _, column in table.head(100).items()])
    return table.iloc[1:] if len(table) > 1 and numeric[1:].all(axis=0).any() and not numeric[0].any() else table


def _ids(column: pd.Series) -> pd.Series:
    found = labels(column)
    if (missing := found.codes < 0).any():
        raise UsageError(f"{column.name!r} is empty on {place_of(column.index, int(missing.argmax()))}.")
    return pd.Series(pd.array(found.texts, str).take(found.codes), column.index)
