"""Finds a table's header by the names that are wanted from it."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from datamodules.errors import UsageError
from datamodules.tables.column_roles import listed, normalised
from datamodules.tables.values import text_of

HEAD_ROWS = 50
"""The header is among so many first rows."""
TOTALS = ("total", "totals", "grand total")
LINES = "a line per sequence"
"""The form of a table that was made from lines of `id item item ...`."""


def header_row(rows: Sequence[Sequence[Any]], wanted: set[str]) -> int | None:
    """The first row with the most wanted names. A title of one cell loses to a row of several."""
    merits = [
        (len(wanted.intersection(map(normalised, row))), sum(cell != "" for cell in row) > 1)
        for row in rows[:HEAD_ROWS]
    ]
    return merits.index(max(merits)) if max(merits)[0] else None


def under_header(cells: pd.DataFrame, header: Sequence[Any] | None, form: str) -> pd.DataFrame:
    """The cells by name, or else by number, without empty rows, repeated headers and empty, nameless columns."""
    filled = cells.notna()
    keep, used = filled.any(axis=1), filled.any()
    if header is None:
        names = {place: str(place + 1) for place in cells.columns if used[place]}
    else:
        if (beyond := filled.iloc[:, len(header) :].any(axis=1)).any():
            raise too_many_fields(int(beyond.idxmax()))
        names = {place: text_of(name) for place, name in enumerate(header) if used[place] or text_of(name)}
        named = [place for place, name in names.items() if name]
        keep &= (cells[named[0]] != header[named[0]]) | (cells[named[-1]] != header[named[-1]])
    notes = []
    ends = [text_of(cell).casefold().rstrip(":") for cell in cells[0][keep].tail(2)]
    if len(ends) == 2 and ends[1] in TOTALS and ends[0] != ends[1]:
        last = cells.index[keep][-1]
        keep[last] = False
        notes.append(f"Skipped the row of totals on {cells.index.name} {last}.")
    table = cells[list(names)].set_axis(list(names.values()), axis=1)
    table = table if keep.all() else table[keep]
    table.attrs = {"form": form, "numbered": header is None, "notes": notes}
    return table


def is_numbered(table: pd.DataFrame) -> bool:
    """Whether no header was found, so that the columns are 1, 2 and so on."""
    return bool(table.attrs.get("numbered"))


def no_header(table: pd.DataFrame, advice: str) -> UsageError:
    head = table.head(HEAD_ROWS)
    fullest = head.iloc[int(head.notna().sum(axis=1).argmax())].dropna() if len(head) else []
    return UsageError(f"No column has a usual name. The table starts with {listed(map(text_of, fullest))}. {advice}")


def too_many_fields(line: int) -> UsageError:
    return UsageError(f"Line {line} has more fields than the header. Put quotes around fields that hold the separator.")
