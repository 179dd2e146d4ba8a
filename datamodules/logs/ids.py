"""A log's ids: which texts are none, and how the others are kept."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.tables.values import Labels, labels
from datamodules.utils import disk

_IN_BRACKETS = ("not set", "not provided", "none", "null", "blank", "empty", "other", "unknown")
PLACEHOLDERS = frozenset(
    [
        *(f"({spelt(words)})" for words in _IN_BRACKETS for spelt in (str.lower, str.capitalize, str.title, str.upper)),
        *("<null>", "<NULL>", "<NA>", "<Other>", "\\N", "#N/A", "N/A", "n/a", "undefined", "[object Object]"),
    ]
)
"""What analytics tools and databases write where there is no id."""
DOUBTFUL = frozenset(["NA", "NULL", "null", "None", "none", "NaN", "nan", "unknown", "Unknown", "UNKNOWN", "-"])
"""These may be ids, such as Namibia's, so they stay."""


def ids_in(piece: pd.DataFrame, names: Sequence[str], placeholders: frozenset[str] = PLACEHOLDERS) -> Labels:
    """The ids in a column, or those of several joined by `_`. A row that lacks one of them has no id."""
    joined, *others = (labels(piece[name]).without(placeholders) for name in names)
    for other in others:
        has_both = (joined.codes >= 0) & (other.codes >= 0)
        codes = np.full(len(piece), -1)
        codes[has_both], pairs = pd.factorize((joined.codes * len(other.texts) + other.codes)[has_both])
        first, second = np.divmod(pairs, max(len(other.texts), 1))
        joined = Labels(codes, joined.texts[first] + "_" + other.texts[second])
    return joined


def notes_on(name: str, ids: pd.Series) -> list[str]:
    """A note if a program seems to have rewritten ids, or written a word for none. They stay as they are written."""
    if not len(ids):
        return []
    if ids.str.endswith(".0").all():
        return [f"The ids in {name!r} end in .0, like {ids.iloc[0]!r}. Other files must spell them so too."]
    scientific = ids[ids.str.contains("E+", regex=False)]
    rounded = scientific[scientific.str.fullmatch(r"\d[.,]\d+E\+\d+")]
    if len(rounded):
        return [f"A spreadsheet seems to have rounded ids in {name!r}, such as {rounded.iloc[0]!r}."]
    words = ids[ids.isin(DOUBTFUL)]
    if len(words):
        word = words.iloc[0]
        return [f"{word!r} in {name!r} is taken as an id. If it stands for none, pass --where '{name}!={word}'."]
    return []


class GrowingTexts:
    """Texts that are written a piece at a time, and are mapped from disk if they are many."""

    def __init__(self) -> None:
        self._characters = disk.GrowingArray()
        self._offsets = disk.GrowingArray()
        self._offsets.append(np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, piece: pa.LargeStringArray) -> None:
        _, offsets, characters = piece.buffers()
        ends = np.frombuffer(offsets, np.int64)[piece.offset : piece.offset + len(piece) + 1]
        self._offsets.append(ends[1:] - ends[0] + len(self._characters))
        self._characters.append(np.frombuffer(characters, np.uint8)[ends[0] : ends[-1]])

    def finish(self) -> pa.LargeStringArray:
        buffers = map(pa.py_buffer, (self._offsets.finish(), self._characters.finish()))
        return pa.LargeStringArray.from_buffers(len(self), *buffers)


def taken_texts(values: pa.LargeStringArray, rows: np.ndarray) -> pa.LargeStringArray:
    taken = GrowingTexts()
    for piece in disk.pieces(len(rows)):
        taken.append(values.take(rows[piece]))
    return taken.finish()
