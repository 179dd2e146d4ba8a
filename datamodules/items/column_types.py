"""Sorts the columns of an item table into attributes, text and vectors."""

import math
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Arrays
from datamodules.items import vectors as content
from datamodules.options import DataOptions
from datamodules.tables.column_roles import listed, normalised
from datamodules.tables.nested import split_lists
from datamodules.tables.part import as_array
from datamodules.tables.values import holds_lists, is_list, numbers, present, text_of, texts, try_numbers, vectors

MANY_COLUMNS = 8
BINS = (4, 16, 64)
"""A measure becomes one attribute at each of these grains, so that nearer values share more."""

_TEXT_NAME = re.compile(r"title|description|text|summary|^(item|product)?name$")
_COORDINATES = ("^(item|poi|city|venue|geo)?lat$|latitude$", "^(item|poi|city|venue|geo)?(lon|lng|long)$|longitude$")
_BRACKETS = r"(?s)\[.*\]"


class _ColumnsByType(NamedTuple):
    tags: dict[str, pd.Series]
    """A list of words for each row."""
    prose: dict[str, pd.Series]
    blocks: dict[str, np.ndarray]
    """A vector for each row."""


def content_of(columns: list[pd.Series], owners: np.ndarray, size: int, options: DataOptions) -> tuple[Arrays, str]:
    """The items' vectors of each kind, and a phrase that names their source columns. `owners` gives each row's item."""
    tags, prose, blocks = _sort_columns(columns, options)
    parts = {
        "attributes": content.from_tags(tags, owners, size) if tags else None,
        "text": content.from_text(prose, owners, size, options.text_model) if prose else None,
        "vectors": content.from_vectors(blocks, owners, size) if blocks else None,
    }
    sources = {"attributes": tags, "text": prose, "vectors": blocks}
    filled = {kind: rows for kind, rows in parts.items() if rows is not None and rows.any()}
    return filled, "; ".join(f"{kind} from {listed(sources[kind], 8)}" for kind in filled)


def _sort_columns(columns: list[pd.Series], options: DataOptions) -> _ColumnsByType:
    """Decides what each column holds. Numeric ones are joined into vectors, or else binned into tags."""
    tags: dict[str, pd.Series] = {}
    prose: dict[str, pd.Series] = {}
    blocks: dict[str, np.ndarray] = {}
    measures: dict[str, np.ndarray] = {}
    for column in columns:
        name = str(column.name)
        if name.endswith((":token_seq", ":float_seq")) and not _TEXT_NAME.search(normalised(name)):  # RecBole's lists
            column = split_lists(column, " ")
        if holds_lists(column) or present(column).dropna().str.fullmatch(_BRACKETS).mean() == 1:
            block = _as_vectors(column)
            if block is not None:
                blocks[name] = block
            elif holds_lists(column) and _TEXT_NAME.search(normalised(name)):  # such as a description's paragraphs
                prose[name] = _words_of_lists(column).str.join(" ")
            else:
                tags[name] = _words_of_lists(column)
        elif not normalised(name).endswith("id") and try_numbers(column, options.decimal) is not None:
            measures[name] = numbers(column, options.decimal)
        else:
            written = texts(column)
            if _is_prose(name, written):
                prose[name] = written
            else:
                tags[name] = written.str.split(r"\s*[|>;,]\s*", regex=True)
    for names in list(_vector_columns(measures)):
        block = np.column_stack([measures.pop(name) for name in names])
        blocks[f"{names[0]} to {names[-1]}"] = np.nan_to_num(block, copy=False)
    return _ColumnsByType(tags | _binned(measures), prose, blocks)


def _is_prose(name: str, written: pd.Series) -> bool:
    """Whether a column is free text: named so, or mostly distinct values of several words that are no lists."""
    if _TEXT_NAME.search(normalised(name)):
        return True
    filled = written[written != ""]
    wordy = filled.str.count(r"\s+").mean() >= 2 and filled.str.contains("[|>]").mean() < 0.5
    return bool(wordy and 2 * filled.nunique() > len(filled))


def _as_vectors(column: pd.Series) -> np.ndarray | None:
    """Lists of one length are vectors, unless they could be the ids of attributes: distinct whole numbers."""
    try:
        block = vectors(column)
    except UsageError:
        if re.search(r"vec|emb", normalised(column.name)):
            raise
        return None
    rows = np.sort(block[block.any(axis=1)], axis=1)
    has_fractions = (rows % 1).any()
    has_repeats = (rows[:, 1:] == rows[:, :-1]).any()
    return block if has_fractions or has_repeats else None


def _words_of_lists(column: pd.Series) -> pd.Series:
    """Each cell's nested lists and maps as one flat list of words. A map gives words such as `key=value`."""

    def words(value: object) -> Iterator[str]:
        if isinstance(value, dict):
            yield from (f"{key}={word}" for key, inner in value.items() for word in words(inner) if word)
        elif is_list(value):
            yield from (word for inner in value for word in words(inner))  # type: ignore[attr-defined]
        else:
            yield from re.split(r"[\s'\"]*[][,][\s'\"]*", text_of(value))

    is_typed = isinstance(column.dtype, pd.ArrowDtype)
    cells = as_array(column).to_pylist(maps_as_pydicts="lossy") if is_typed else column
    return pd.Series([list(words(value)) for value in cells])


def _vector_columns(measures: Arrays) -> Iterator[list[str]]:
    """Numeric columns that are one vector: many that share a name but for its number, or a few with fractions."""
    fractional = {name for name, values in measures.items() if _has_fractions(values)}
    numbered = []
    for name in measures:
        found = re.fullmatch(r"(.*?)(\d+)", name)
        if found:
            stem, number = found.groups()
            numbered.append((stem, int(number), name))
    for _, same_stem in groupby(sorted(numbered), key=lambda entry: entry[0]):
        names = [name for _, _, name in same_stem]
        if len(names) >= MANY_COLUMNS or (len(names) > 1 and fractional.issuperset(names)):
            fractional -= set(names)
            yield names
    if len(fractional) >= MANY_COLUMNS:
        yield sorted(fractional)


def _has_fractions(values: np.ndarray) -> bool:
    return bool((np.nan_to_num(values) % 1).any())


def _binned(measures: Arrays) -> dict[str, pd.Series]:
    """Numeric columns as tags. Each is binned alone, but latitude and longitude make one grid."""
    coordinates = [name for pattern in _COORDINATES for name in measures if re.search(pattern, normalised(name))]
    groups = [[name] for name in measures if name not in coordinates]
    if coordinates:
        groups.append(coordinates)
    return {", ".join(names): _bin_tags(np.column_stack([measures[name] for name in names])) for names in groups}


def _bin_tags(values: np.ndarray) -> pd.Series:
    """Each row's quantile bin at every grain, as words. Whole numbers may be codes, so they are words themselves."""
    n_columns = values.shape[1]
    quantiles = pd.DataFrame(values).rank(pct=True, method="min").to_numpy()
    may_be_codes = n_columns == 1 and not _has_fractions(values)
    grains = [] if may_be_codes and len(np.unique(values)) <= BINS[-1] else BINS
    place_values = 100.0 ** np.arange(n_columns)  # join a row's bins into one number, two digits a column
    levels = [np.ceil(quantiles * grain) @ place_values for grain in grains]
    if may_be_codes:
        levels.append(values)
    rows = np.column_stack(levels).tolist()
    return pd.Series([[f"{level}:{cell}" for level, cell in enumerate(row) if not math.isnan(cell)] for row in rows])
