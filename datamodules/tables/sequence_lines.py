"""Text with one sequence on each line: `id item item ...`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import UsageError
from datamodules.tables.headers import LINES


def read_sequence_lines(text: str) -> pd.DataFrame:
    """A table of sequence_id and item_id with a row for each item, indexed by line number."""
    lines = pc.utf8_trim_whitespace(_split_lines(text))
    filled = np.flatnonzero(pc.binary_length(lines))
    prose = _is_prose(lines.take(filled))
    notes = [f"Skipped line {line + 1}, which has words where the others have numbers." for line in filled[prose]]
    filled = filled[~prose]
    line_numbers = filled + 1

    words = pc.utf8_split_whitespace(lines.take(filled))
    ids = pd.Series(pc.list_element(words, 0), dtype=str)
    items = pc.list_slice(words, 1)
    lengths = np.asarray(pc.list_value_length(items))
    if not lengths.any():
        raise UsageError("Each line holds one word. A line needs an id and its items, parted by spaces.")
    if lengths.max() > 1:
        _check_distinct(ids, line_numbers)
    itemless = line_numbers[lengths == 0]
    if len(itemless):
        notes.append(f"Dropped the lines with an id and no item ({len(itemless):,}), the first on line {itemless[0]}.")

    codes, distinct = ids.factorize()
    sequences = pd.Categorical.from_codes(np.repeat(codes, lengths), distinct)
    table = pd.DataFrame({"sequence_id": sequences, "item_id": pd.Series(items.flatten(), dtype=str)})
    table.index = pd.Index(np.repeat(line_numbers, lengths), name="line")
    table.attrs = {"form": LINES, "notes": notes}
    return table


def _split_lines(text: str) -> pa.Array:
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return pa.array(lines, pa.large_string())


def _check_distinct(ids: pd.Series, line_numbers: np.ndarray) -> None:
    repeated = ids.duplicated()
    if repeated.any():
        first = repeated.argmax()
        raise UsageError(
            f"Line {line_numbers[first]} starts with {ids[first]!r}, as an earlier one does. "
            "A file without a header needs one line `id item item ...` for each sequence; a table needs a header."
        )


def _is_prose(lines: pa.Array) -> np.ndarray:
    """Mask of a title or a footer: the few lines at the ends that start with a word, around lines of numbers alone."""
    numeric = np.asarray(pc.match_substring_regex(lines, r"^[\d\s]+$"))
    numeric_rows = np.flatnonzero(numeric)
    is_one_block = len(numeric_rows) > 0 and numeric[numeric_rows[0] : numeric_rows[-1]].all()
    few_others = len(lines) - len(numeric_rows) <= min(5, len(numeric_rows))
    starts_with_word = np.asarray(pc.match_substring_regex(lines, r"^\D+(\s|$)"))
    return ~numeric & starts_with_word & (is_one_block and few_others)
