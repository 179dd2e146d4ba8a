"""Finds a table's header by the names that are wanted from it, and the rows that belong under it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from datamodules.tables.column_roles import normalised
from datamodules.tables.part import NoRows, Reader
from datamodules.tables.values import place_of, text_of, texts

HEAD_ROWS = 50
"""The header is among so many first rows."""
TOTALS = ("total", "totals", "grand total")


class Expected(NamedTuple):
    """What the caller expects of a file."""

    names: frozenset[str] = frozenset()
    """Of which the header has some, as `normalised` spells them."""
    lines: bool = False
    """Whether it may be lines of `id item item ...`."""
    by_number: bool = False
    """Whether flags give the columns by number."""

    def count_in(self, row: Sequence[Any]) -> int:
        return len(self.names.intersection(map(normalised, row)))

    def header_among(self, rows: Sequence[Sequence[Any]]) -> int | None:
        """The index of the first row with the most expected names, or None if there is no header."""

        def score(row: Sequence[Any]) -> tuple[int, bool]:
            n_filled = sum(cell != "" for cell in row)
            return self.count_in(row), n_filled > 1  # in a tie, a title of one cell loses to a row of several

        scores = [score(row) for row in rows[:HEAD_ROWS]]
        n_names, _ = best = max(scores)
        least = 2 if self.by_number else 1  # a lone usual word, such as the event type `order`, is no header
        return scores.index(best) if n_names >= least else None


def column_names(header: Sequence[Any] | None, rows: Sequence[Sequence[Any]]) -> dict[int, str]:
    """The name of each column, by its position, or else its number. One with neither a name nor a value is left out."""
    used = {position for row in rows for position, cell in enumerate(row) if cell != ""}
    if header is None and not used:
        raise NoRows
    if header is None:
        return {position: str(position + 1) for position in range(min(used), max(used) + 1)}
    return {position: text_of(name) for position, name in enumerate(header) if position in used or text_of(name)}


def read_body(
    read_cells: Reader, names: dict[int, str], notes: list[str], columns: list[int], size: int
) -> Iterator[pd.DataFrame]:
    """A `Reader` of the cells under a header, less any repeat of that header and a last row of totals."""
    positions = [list(names)[column] for column in columns]
    named = [position for position, name in names.items() if name]
    first, last = named[0], named[-1]
    pieces = read_cells(sorted({0, first, last, *positions}), size)
    pieces = (_without_header(piece, {first: names[first], last: names[last]}) for piece in pieces)
    for piece in _without_totals(pieces, notes):
        yield piece[positions].set_axis(columns, axis=1)


def _without_header(piece: pd.DataFrame, names: dict[int, str]) -> pd.DataFrame:
    """Drops the rows that have these names in these columns. Numbers are no names."""
    if any(name.isdecimal() for name in names.values()):
        return piece
    repeats = piece
    for position, name in names.items():
        repeats = repeats[texts(repeats[position]) == name]
    return piece.drop(repeats.index) if len(repeats) else piece


def _without_totals(pieces: Iterator[pd.DataFrame], notes: list[str]) -> Iterator[pd.DataFrame]:
    filled = filter(len, pieces)
    last = next(filled, None)
    if last is None:
        return
    for piece in filled:
        yield last
        last = piece
    if _ends_in_totals(last[0]):
        notes.append(f"Skipped the row of totals on {place_of(last.index, -1)}.")
        last = last[:-1]
    yield last


def _ends_in_totals(first_column: pd.Series) -> bool:
    """Whether the last cell says "Total" or the like, and the one above it does not say the same."""
    *above, last = (text_of(cell).casefold().rstrip(":") for cell in first_column.tail(2))
    return last in TOTALS and above != [last]
