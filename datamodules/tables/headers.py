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
    """The index of the first row with the most wanted names, or None if no row has any."""

    def score(row: Sequence[Any]) -> tuple[int, bool]:
        n_wanted = len(wanted.intersection(map(normalised, row)))
        n_filled = sum(cell != "" for cell in row)
        return n_wanted, n_filled > 1  # in a tie, a title of one cell loses to a row of several

    scores = [score(row) for row in rows[:HEAD_ROWS]]
    best = max(scores)
    most_wanted, _ = best
    return scores.index(best) if most_wanted else None


def under_header(cells: pd.DataFrame, header: Sequence[Any] | None, form: str) -> pd.DataFrame:
    """The cells as a table whose columns are named by the header, or else numbered from 1.

    It drops empty rows, repeats of the header, a last row of totals, and columns that are empty and nameless.
    """
    filled = cells.notna()
    keep = filled.any(axis=1)
    used = filled.any()
    if header is None:
        names = {index: str(index + 1) for index in cells.columns if used[index]}
    else:
        too_wide = filled.iloc[:, len(header) :].any(axis=1)
        if too_wide.any():
            raise too_many_fields(int(too_wide.idxmax()))
        names = {index: text_of(name) for index, name in enumerate(header) if used[index] or text_of(name)}
        named = [index for index, name in names.items() if name]
        # A row repeats the header if it has the first name and the last.
        keep &= (cells[named[0]] != header[named[0]]) | (cells[named[-1]] != header[named[-1]])
    notes = []
    if _ends_in_totals(cells[0][keep]):
        last = cells.index[keep][-1]
        keep[last] = False
        notes.append(f"Skipped the row of totals on {cells.index.name} {last}.")
    table = cells[list(names)].set_axis(list(names.values()), axis=1)
    table = table if keep.all() else table[keep]
    table.attrs = {"form": form, "numbered": header is None, "notes": notes}
    return table


def _ends_in_totals(first_column: pd.Series) -> bool:
    """Whether the last cell says "Total" or the like, and the one above it does not say the same."""
    if len(first_column) < 2:
        return False
    above, last = (text_of(cell).casefold().rstrip(":") for cell in first_column.tail(2))
    return last in TOTALS and above != last


def is_numbered(table: pd.DataFrame) -> bool:
    """Whether no header was found, so that the columns are 1, 2 and so on."""
    return bool(table.attrs.get("numbered"))


def no_header(table: pd.DataFrame, advice: str) -> UsageError:
    """The error for a table without a known header. It quotes the fullest of the first rows."""
    head = table.head(HEAD_ROWS)
    fullest = head.iloc[int(head.notna().sum(axis=1).argmax())].dropna() if len(head) else []
    return UsageError(f"No column has a usual name. The table starts with {listed(map(text_of, fullest))}. {advice}")


def too_many_fields(line: int) -> UsageError:
    return UsageError(f"Line {line} has more fields than the header. Put quotes around fields that hold the separator.")
