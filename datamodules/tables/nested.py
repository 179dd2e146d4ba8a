"""Several events in one row: nested records become columns, and lists become rows."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.tables.column_roles import ITEMS, normalised
from datamodules.tables.part import Part, as_array, as_column, is_list_type
from datamodules.tables.values import bad_cell, holds_lists, is_list, text_of, texts
from datamodules.utils.arrays import offsets_of

LITERAL = r"(?s)\[[^][]*\]|\[['\"].*['\"]\]|\([^()]*,[^()]*\)|\{[^{}:]*,[^{}:]*\}"
"""A list, a tuple or a set, as a program prints it."""
_WORD = r"""'([^']*)'|"([^"]*)"|([^\s,]+)"""
_BETWEEN = "\x1f"
"""Stands for every kind of separator, until the text is split."""


class _Field(NamedTuple):
    """A column, or a field within one."""

    position: int
    path: tuple[str, ...]
    """The names that lead to it, from its column's on."""
    type: pa.DataType


def with_fields(part: Part, flagged: Collection[str]) -> Part:
    """The part with a column for each field of its nested records. `flagged` has the names that flags give.

    The field `id` of a record `user` is named `user.id`. The field `aid` of a list of records is a column of lists.
    It goes by `aid` alone if that name is free and the list may be the events, as no plain column is an item.
    """
    if part.types is None:
        return part
    columns = enumerate(zip(part.names, part.types, strict=True))
    fields = [field for position, (name, kind) in columns for field in _fields(_Field(position, (name,), kind))]
    if all(len(field.path) == 1 for field in fields):
        return part
    last_names = [field.path[-1] for field in fields]
    has_plain_item = any(len(field.path) == 1 and normalised(field.path[0]) in ITEMS for field in fields)

    def name_of(field: _Field) -> str:
        full_name, last_name = ".".join(field.path), field.path[-1]
        is_free = is_list_type(field.type) and last_names.count(last_name) == 1
        is_meant = last_name in flagged or not (has_plain_item or full_name in flagged)
        return last_name if is_free and is_meant else full_name

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        for piece in part.read(sorted({fields[position].position for position in positions}), size):
            columns = {position: _values(piece, fields[position]) for position in positions}
            yield pd.DataFrame(columns, piece.index, copy=False)

    return replace(part, names=list(map(name_of, fields)), read=read, types=[field.type for field in fields])


def split_lists(column: pd.Series, separator: str) -> pd.Series:
    """Text such as `a b c`, `[1, 2]` or `['a', 'b']` as lists."""
    written = texts(column)
    is_literal = written.str.fullmatch(LITERAL)
    holds_records = is_literal & written.str.match(r".\s*\{")
    if holds_records.any():
        raise bad_cell(column, holds_records, "is a list of records as text. Save the table as JSON Lines or Parquet.")
    written = written.mask(is_literal, written.str.slice(1, -1).str.strip())
    if (is_literal & written.str.match("['\"]")).any():  # a text in quotes may hold a comma
        within = written[is_literal].str.findall(_WORD).map(_joined_words)
    else:
        within = written[is_literal].str.replace(r"\s*,\s*" if separator == "," else r"[\s,]+", _BETWEEN, regex=True)
    written = written.str.replace(r"\s+" if separator == " " else re.escape(separator), _BETWEEN, regex=True)
    written[is_literal] = within.array
    lists = pc.split_pattern(as_array(written.mask(written == "")), _BETWEEN)
    return pd.Series(as_column(lists), column.index, name=column.name)


def _joined_words(found: list[tuple[str, ...]]) -> str:
    return _BETWEEN.join(map("".join, found))


def exploded(
    piece: pd.DataFrame, item: str, lists: list[str], required: Collection[str]
) -> tuple[pd.DataFrame, np.ndarray]:
    """A row for each item in the lists of the column `item`, and each one's position in its list.

    The columns in `lists` have a value for each item too, and the others are repeated. A list of another length gives
    empty cells, or an error if its column is `required`.
    """
    arrays = {name: _as_lists(piece[name]) for name in [item, *lists]}
    lengths = _lengths(arrays[item])
    owners = np.repeat(np.arange(len(piece)), lengths)
    positions = np.arange(len(owners)) - offsets_of(lengths)[owners]
    rows = piece.drop(columns=list(arrays)).iloc[owners]
    for name, values in arrays.items():
        uneven = _lengths(values) != lengths
        if uneven.any() and name in required:
            raise bad_cell(piece[name], uneven, f"does not have one value for each item in {item!r}.")
        places = pa.array(offsets_of(_lengths(values))[owners] + positions, mask=uneven[owners])
        rows[name] = as_column(values.flatten().take(places))
    return rows, positions


def matches_lengths(column: pd.Series, items: pd.Series) -> bool:
    """Whether a column of lists has a value for each item, in most of the rows that have the most to tell."""
    if not holds_lists(column):
        return False
    lengths = _lengths(_as_lists(items))
    telling = lengths >= min(lengths.max(), 2)
    return bool((_lengths(_as_lists(column)) == lengths)[telling].mean() > 0.9)


def _fields(field: _Field) -> Iterator[_Field]:
    in_list = is_list_type(field.type)
    record = field.type.value_type if in_list else field.type
    if not pa.types.is_struct(record):
        yield field
        return
    for inner in record:
        kind = pa.large_list(inner.type) if in_list else inner.type
        yield from _fields(_Field(field.position, (*field.path, inner.name), kind))


def _values(piece: pd.DataFrame, field: _Field) -> pd.Series:
    column = piece[field.position]
    if len(field.path) == 1:
        return column
    if column.dtype == object:
        return pd.Series([_picked(cell, field.path[1:]) for cell in column], piece.index, object)
    values = as_array(column)
    for name in field.path[1:]:
        values = _inner(values, name)
    return pd.Series(as_column(values), piece.index)


def _inner(values: pa.Array, name: str) -> pa.Array:
    """A field of records, or of lists of records."""
    if is_list_type(values.type):
        return pa.LargeListArray.from_arrays(offsets_of(_lengths(values)), _inner(values.flatten(), name))
    return pc.struct_field(values, [name])


def _picked(cell: Any, path: tuple[str, ...]) -> Any:
    """Likewise of Python's dicts and lists, which need not be alike."""
    if not path:
        return cell
    if isinstance(cell, dict):
        return _picked(cell.get(path[0]), path[1:])
    return [_picked(inner, path) for inner in cell] if is_list(cell) else None


def _as_lists(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.ArrowDtype) and is_list_type(column.dtype.pyarrow_dtype):
        return as_array(column)
    return pa.array(map(_texts_in, column), pa.large_list(pa.large_string()))


def _texts_in(cell: Any) -> list[str]:
    if is_list(cell):
        return [text_of(value) for value in cell]
    return [text_of(cell)] if text_of(cell) else []


def _lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))
