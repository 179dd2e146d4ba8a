"""Text with one sequence on each line: `id item item ...`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import UsageError
from datamodules.tables.delimited import NO_SEPARATOR, PlainText
from datamodules.tables.part import Part, as_array, as_piece
from datamodules.tables.times import holds_dates, is_time_of_day

LINES = "a line per sequence"
"""The form of such a text."""
JUDGED_ITEMS = 2000
MAX_COLUMNS = 10
MIN_TO_JUDGE = 20
TABLE_ADVICE = "A table needs a header, or its columns by number, as in --sequence 1 --item 2 --time 3."


def lines_part(blocks: Iterator[str], head: list[str], copy: Path) -> Part:
    """A table of sequence_id and item_id with a row for each item. A plain copy of the text is written to `copy`."""
    text = PlainText.write(blocks, copy, NO_SEPARATOR, first_line=1, width=1)
    text = text._replace(has_apostrophes=False)  # only CSV files escape formulas
    words_each = max(sum(len(line.split()) for line in head) // len(head), 1)
    notes: list[str] = []

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        found = []
        for lines in text.rows([0], max(size // words_each, 1)):
            events, itemless = _events_of(lines[0].str.strip(), notes)
            found.append((len(events), itemless))
            yield events[positions]
        itemless = np.concatenate([lines for _, lines in found])
        if not any(n_events for n_events, _ in found):
            raise UsageError("Each line holds one word. A line needs an id and its items, parted by spaces.")
        if len(itemless):
            count = f"{len(itemless):,}"
            notes.append(f"Dropped the lines with an id and no item ({count}), the first on line {itemless[0]}.")

    return Part(LINES, ["sequence_id", "item_id"], read, notes=notes)


def check_no_table(events: pd.DataFrame) -> None:
    """Refuses lines whose words stand in columns: one holds times, or no word is found in two of them."""
    items = events["item_id"].head(JUDGED_ITEMS)
    lines: dict[int, list[str]] = {}
    for number, item in zip(items.index.tolist(), items.tolist(), strict=True):
        lines.setdefault(number, []).append(item)
    rows = list(lines.values())[: -1 if len(events) > JUDGED_ITEMS else None]  # the last may have been cut
    columns = [pd.Series(words, dtype=str) for words in islice(zip(*rows, strict=False), MAX_COLUMNS)]
    are_times = [holds_dates(column) or is_time_of_day(column) for column in columns]
    has_times = any(are_times) and not all(are_times)  # ids may all look like Unix times

    is_even = len(rows) >= MIN_TO_JUDGE and {len(row) for row in rows} == {len(columns)} and len(columns) > 1
    n_distinct = len({word for row in rows for word in row})
    stand_apart = is_even and sum(column.nunique() for column in columns) == n_distinct < 0.9 * sum(map(len, rows))
    if (has_times and len(rows) > 1) or stand_apart:
        raise UsageError(f"Its words stand in columns, so this is not lines of `id item item ...`. {TABLE_ADVICE}")


def _events_of(lines: pd.Series, notes: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """A row for each item, and the numbers of the lines that have none."""
    lines = lines[lines != ""]
    prose = _is_prose(lines)
    notes += [f"Skipped line {line}, which has words where the others have numbers." for line in lines.index[prose]]
    lines = lines[~prose]

    words = pc.utf8_split_whitespace(as_array(lines))
    ids = pc.list_element(words, 0)
    items = pc.list_slice(words, 1)
    lengths = np.asarray(pc.list_value_length(items))
    if lengths.max(initial=0) > 1:
        _check_distinct(pd.Series(ids, lines.index, str))
    owners = pc.list_parent_indices(items).to_numpy()
    events = pa.table([ids.take(owners), items.flatten()], ["id", "item"])
    return as_piece(events, [0, 1], lines.index[owners]), lines.index[lengths == 0].to_numpy()


def _check_distinct(ids: pd.Series) -> None:
    repeated = ids[ids.duplicated()]
    if len(repeated):
        raise UsageError(
            f"Line {repeated.index[0]} starts with {repeated.iloc[0]!r}, as an earlier one does, "
            f"so this is not one line `id item item ...` for each sequence. {TABLE_ADVICE}"
        )


def _is_prose(lines: pd.Series) -> np.ndarray:
    """Mask of a title or a footer: the few lines at the ends that start with a word, around lines of numbers alone."""
    starts_with_word = lines.str.match(r"\D+(?:\s|$)").to_numpy(bool)
    if not starts_with_word.any():
        return starts_with_word
    numeric = lines.str.fullmatch(r"[\d\s]+").to_numpy(bool)
    numeric_rows = np.flatnonzero(numeric)
    is_one_block = len(numeric_rows) > 0 and numeric[numeric_rows[0] : numeric_rows[-1]].all()
    few_others = len(lines) - len(numeric_rows) <= min(5, len(numeric_rows))
    return ~numeric & starts_with_word & (is_one_block and few_others)
