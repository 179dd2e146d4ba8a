"""Sorts the columns of an item table into attributes, text and vectors."""

import math
import re
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Arrays
from datamodules.items import vectors as content
from datamodules.options import DataOptions
from datamodules.tables.column_roles import listed, normalised
from datamodules.tables.values import holds_lists, is_list, numbers, present, text_of, texts, try_numbers, vectors

MANY_COLUMNS = 8
BINS = (4, 16, 64)
"""A measure becomes one attribute at each of these grains, so that nearer values share more."""

_TEXT_NAME = re.compile(r"title|description|text|summary|^(item|product)?name$")
_COORDINATES = ("^(item|poi|city|venue|geo)?lat$|latitude$", "^(item|poi|city|venue|geo)?(lon|lng|long)$|longitude$")
_BRACKETS = r"(?s)\[.*\]"


def content_of(columns: list[pd.Series], owners: np.ndarray, size: int, options: DataOptions) -> tuple[Arrays, str]:
    """The vectors of each kind, and the columns behind them in words. `owners` gives each row's item."""
    tags: dict[str, pd.Series] = {}
    prose: dict[str, pd.Series] = {}
    blocks: dict[str, np.ndarray] = {}
    measures: dict[str, np.ndarray] = {}
    for column in columns:
        name = str(column.name)
        if holds_lists(column) or present(column).dropna().str.fullmatch(_BRACKETS).mean() == 1:
            if (block := _as_vectors(column)) is not None:
                blocks[name] = block
            else:
                tags[name] = _words_of_lists(column)
        elif not normalised(name).endswith("id") and try_numbers(column, options.decimal) is not None:
            measures[name] = numbers(column, options.decimal)
        elif _is_prose(name, written := texts(column)):
            prose[name] = written
        else:
            tags[name] = written.str.split(r"\s*[|>;,]\s*", regex=True)
    for names in list(_vector_columns(measures)):
        blocks[f"{names[0]} to {names[-1]}"] = np.nan_to_num(np.column_stack([measures.pop(name) for name in names]))
    tags |= _binned(measures)
    parts = {
        "attributes": content.from_tags(tags, owners, size) if tags else None,
        "text": content.from_text(prose, owners, size, options.text_model) if prose else None,
        "vectors": content.from_vectors(blocks, owners, size) if blocks else None,
    }
    sources = {"attributes": tags, "text": prose, "vectors": blocks}
    filled = {kind: rows for kind, rows in parts.items() if rows is not None and rows.any()}
    return filled, "; ".join(f"{kind} from {listed(sources[kind], 8)}" for kind in filled)


def _is_prose(name: str, written: pd.Series) -> bool:
    filled = written[written != ""]
    wordy = filled.str.count(r"\s+").mean() >= 2 and filled.str.contains("[|>]").mean() < 0.5
    return bool(_TEXT_NAME.search(normalised(name)) or (wordy and 2 * filled.nunique() > len(filled)))


def _as_vectors(column: pd.Series) -> np.ndarray | None:
    """Lists of one length are vectors, unless they could be the ids of attributes: distinct whole numbers."""
    try:
        block = vectors(column)
    except UsageError:
        if re.search(r"vec|emb", normalised(column.name)):
            raise
        return None
    rows = np.sort(block[block.any(axis=1)], axis=1)
    return block if (rows % 1).any() or (rows[:, 1:] == rows[:, :-1]).any() else None


def _words_of_lists(column: pd.Series) -> pd.Series:
    def words(value: object) -> Iterator[str]:
        if isinstance(value, dict):
            yield from (f"{key}={word}" for key, inner in value.items() for word in words(inner))
        elif is_list(value):
            yield from (word for inner in value for word in words(inner))  # type: ignore[attr-defined]
        else:
            yield from re.split(r"[\s'\"]*[][,][\s'\"]*", text_of(value))

    return pd.Series([list(words(value)) for value in column])


def _vector_columns(measures: Arrays) -> Iterator[list[str]]:
    """Numeric columns that are one vector: many that share a name but for its number, or a few with fractions."""
    fractional = {name for name, values in measures.items() if (np.nan_to_num(values) % 1).any()}
    numbered = sorted(
        (found[1], int(found[2]), name) for name in measures if (found := re.fullmatch(r"(.*?)(\d+)", name))
    )
    for _, group in groupby(numbered, key=lambda entry: entry[0]):
        names = [name for *_, name in group]
        if len(names) >= MANY_COLUMNS or (len(names) > 1 and fractional.issuperset(names)):
            fractional -= set(names)
            yield names
    if len(fractional) >= MANY_COLUMNS:
        yield sorted(fractional)


def _binned(measures: Arrays) -> dict[str, pd.Series]:
    """Whole numbers may be codes, so they count as they are too. Latitude and longitude make one grid."""
    place = [name for pattern in _COORDINATES for name in measures if re.search(pattern, normalised(name))]
    groups = [[name] for name in measures if name not in place] + ([place] if place else [])
    tags = {}
    for names in groups:
        values = np.column_stack([measures[name] for name in names])
        shares = pd.DataFrame(values).rank(pct=True, method="min").to_numpy()
        whole = len(names) == 1 and not (np.nan_to_num(values) % 1).any()
        grains = [] if whole and len(np.unique(values)) <= BINS[-1] else BINS
        cells = [np.ceil(shares * grain) @ 100.0 ** np.arange(len(names)) for grain in grains]
        rows = np.column_stack([*cells, values] if whole else cells).tolist()
        words = [[f"{level}:{cell}" for level, cell in enumerate(row) if not math.isnan(cell)] for row in rows]
        tags[", ".join(names)] = pd.Series(words)
    return tags
