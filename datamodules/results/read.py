"""Reads files of recommendations and of answers: the long form, and the contests' own."""

import re

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.layout import layouts, submissions
from datamodules.results.top_lists import LONG
from datamodules.tables.column_roles import ITEMS, SESSIONS, USERS, find, listed, normalised
from datamodules.tables.sources import DataSource, label_of
from datamodules.tables.table import Table, open_table
from datamodules.tables.text import about
from datamodules.tables.values import bad_cell, labels, numbers, place_of, texts, whole_numbers

_QUERY_NAMES = ["sequenceid", *SESSIONS, *USERS, "queryid", "query", "id"]
_ANSWER_NAMES = [*ITEMS, "target", "answer", "truth", "label"]


def read_recommendations(source: DataSource) -> pd.DataFrame:
    """Reads the long form, a contest's submission or lines of `id item item ...`.

    The result is in the long form, sorted by rank within each query. Its scores may be NaN.
    """
    submission_names = [name for form in submissions().values() if form.has_header for name in form.columns]
    names = [*_QUERY_NAMES, *ITEMS, "rank", "score", *submission_names]
    with about(label_of(source)), open_table(source, names, lines=True) as table:
        item = None if table.numbered else find(table.columns, *ITEMS)
        frame = _from_long(table.frame(), item) if item else _from_wide(table.frame(), table.numbered)
        _check_no_repeat(frame, "rank", "rank")
        _check_no_repeat(frame, "item_id", "item")
    order = np.lexsort((frame["rank"], frame["sequence_id"].factorize()[0]))
    return frame.iloc[order].reset_index(drop=True)


def read_truth(source: DataSource) -> pd.DataFrame:
    """Each query's distinct true items in adjacent rows of sequence_id and item_id. A contest adds columns."""
    with about(label_of(source)), open_table(source, [*_QUERY_NAMES, *_ANSWER_NAMES], lines=True) as opened:
        table = _with_answer_names(opened) if opened.numbered else opened.frame()
        sequence, item = _answer_columns(table)
        frame = pd.DataFrame({"sequence_id": _ids(table[sequence]), "item_id": _ids(table[item])})
        for layout in layouts().values():
            frame = frame.assign(**layout.answer_fields(table))
    frame = frame.drop_duplicates(["sequence_id", "item_id"])
    return frame.iloc[np.argsort(frame["sequence_id"].factorize()[0], kind="stable")].reset_index(drop=True)


def _check_no_repeat(frame: pd.DataFrame, column: str, noun: str) -> None:
    """Refuses a list that has the same value of `column` twice."""
    again = frame.duplicated(["sequence_id", column])
    if again.any():
        row = frame[again].iloc[0]
        place = place_of(frame.index, int(again.argmax()))
        raise UsageError(f"{row['sequence_id']!r} has the {noun} {row[column]} again on {place}.")


def _with_answer_names(table: Table) -> pd.DataFrame:
    """Names the columns of headerless answers after the layout whose answers have so many."""
    names_by_width = {len(layout.answer_columns): list(layout.answer_columns) for layout in layouts().values()}
    if len(table.columns) not in names_by_width:
        raise table.no_header("Name the columns sequence_id and item_id.")
    return _without_heading(table.frame()).set_axis(names_by_width[len(table.columns)], axis=1)


def _answer_columns(table: pd.DataFrame) -> tuple[str, str]:
    """The names of the query column and the item column. Of two columns, only one needs a usual name."""
    item = find(table.columns, *_ANSWER_NAMES)
    sequence = find(table.columns, *_QUERY_NAMES)
    if len(table.columns) == 2 and (item or sequence):
        (other,) = table.columns.drop(item or sequence)
        sequence = sequence or other
        item = item or other
    if not sequence or not item:
        raise UsageError(f"The columns are {listed(table.columns)}. Name two of them sequence_id and item_id.")
    return sequence, item


def _from_long(table: pd.DataFrame, item: str) -> pd.DataFrame:
    """Reads a row for each recommendation. Without ranks the scores give the order, and without scores the rows do."""
    sequence = find(table.columns, *_QUERY_NAMES)
    rank = find(table.columns, "rank")
    score = find(table.columns, "score")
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


def _from_wide(table: pd.DataFrame, numbered: bool) -> pd.DataFrame:
    """Reads a row for each query: its id, then its items."""
    if numbered:
        table = _without_heading(table)
        sequence, *ranked = table.columns
    else:
        sequence = find(table.columns, *_QUERY_NAMES)
        ranked = _rank_columns(table)
    if not sequence or not ranked:
        raise UsageError(f"The columns are {listed(table.columns)}, not {', '.join(LONG)} nor those of a submission.")
    ids = _ids(table[sequence])
    again = ids.duplicated()
    if again.any():
        raise bad_cell(table[sequence], again, "already has a row. Give each query one.")
    items = np.column_stack([labels(table[name]).values() for name in ranked])
    rows, ranks = np.nonzero(items != "")
    columns = {
        "sequence_id": ids.array[rows],
        "rank": ranks + 1,
        "item_id": pd.array(items[rows, ranks], str),
        "score": np.nan,
    }
    return pd.DataFrame(columns, table.index[rows])


def _rank_columns(table: pd.DataFrame) -> list[str]:
    """The columns whose names end in a number, such as `city_id_1`, in the order of those numbers."""
    ranks = {}
    for name in table.columns:
        found = re.search(r"(\d+)$", normalised(name))
        if found:
            ranks[name] = int(found[1])
    return sorted(ranks, key=lambda name: ranks[name])


def _without_heading(table: pd.DataFrame) -> pd.DataFrame:
    """Drops a header of unusual names: words over a column of numbers."""
    numeric = np.column_stack([texts(column).str.isdecimal() for _, column in table.head(100).items()])
    has_numeric_column = len(table) > 1 and numeric[1:].all(axis=0).any()
    if has_numeric_column and not numeric[0].any():
        return table.iloc[1:]
    return table


def _ids(column: pd.Series) -> pd.Series:
    """The column's ids as text. An empty one is an error."""
    found = labels(column)
    missing = found.codes < 0
    if missing.any():
        raise UsageError(f"{column.name!r} is empty on {place_of(column.index, int(missing.argmax()))}.")
    return pd.Series(pd.array(found.texts, str).take(found.codes), column.index)
