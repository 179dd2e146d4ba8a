"""Several events in one row: nested records become columns, and lists become rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.tables.part import Part, as_array, as_column, is_list_type, plain_type
from datamodules.tables.values import bad_cell, holds_lists, is_list, text_of, texts


class _Field(NamedTuple):
    """A column, or a field within one."""

    position: int
    path: tuple[str, ...]
    """The names that lead to it, from its column's on."""
    type: pa.DataType


def with_fields(part: Part) -> Part:
    """The part with a column for each field of its nested records.

    The field `id` of a record `user` is named `user.id`. The field `aid` of a list of records is a column of lists,
    named `aid` unless that name is taken.
    """
    if part.types is None:
        return part
    columns = enumerate(zip(part.names, part.types, strict=True))
    fields = [field for position, (name, kind) in columns for field in _fields(_Field(position, (name,), kind))]
    if all(len(field.path) == 1 for field in fields):
        return part
    last_names = [field.path[-1] for field in fields]
    names = [
        field.path[-1] if is_list_type(field.type) and last_names.count(field.path[-1]) == 1 else ".".join(field.path)
        for field in fields
    ]

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        for piece in part.read(sorted({fields[position].position for position in positions}), size):
            columns = {position: _values(piece, fields[position]) for position in positions}
            yield pd.DataFrame(columns, piece.index, copy=False)

    return replace(part, names=names, read=read, types=[field.type for field in fields])


def split_lists(column: pd.Series, separator: str) -> pd.Series:
    """Text such as `a b c` or `['a', 'b']` as lists."""
    written = texts(column)
    bare = written.str.strip("[]{}").str.replace(r"""['"]""", "", regex=True)
    written = bare.where(written.str.match(r"[\[{]"), written).str.strip()
    cells = as_array(written.mask(written == ""))
    lists = pc.utf8_split_whitespace(cells) if separator == " " else pc.split_pattern(cells, separator)
    return pd.Series(as_column(lists), column.index, name=column.name)


def exploded(piece: pd.DataFrame, item: str, lists: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """A row for each item in the lists of the column `item`, and each one's position in its list.

    The columns in `lists` have a value for each item too. The others are repeated.
    """
    arrays = {name: _as_lists(piece[name]) for name in [item, *lists]}
    lengths = _lengths(arrays[item])
    for name in lists:
        uneven = _lengths(arrays[name]) != lengths
        if uneven.any():
            raise bad_cell(piece[name], uneven, f"does not have one value for each item in {item!r}.")
    owners = np.repeat(np.arange(len(piece)), lengths)
    rows = piece.drop(columns=list(arrays)).iloc[owners]
    rows = rows.assign(**{name: as_column(values.flatten()) for name, values in arrays.items()})
    return rows, np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]


def matches_lengths(column: pd.Series, items: pd.Series) -> bool:
    """Whether a column of lists has, in most rows, a value for each of the items."""
    return holds_lists(column) and bool((_lengths(_as_lists(column)) == _lengths(_as_lists(items))).mean() > 0.9)


def _fields(field: _Field) -> Iterator[_Field]:
    in_list = is_list_type(field.type)
    record = field.type.value_type if in_list else field.type
    if not pa.types.is_struct(record):
        yield field
        return
    for inner in record:
        kind = pa.large_list(inner.type) if in_list else inner.type
        yield from _fields(_Field(field.position, (*field.path, inner.name), kind))


def _values(piece: pd.DataFrame, field: _Field) -> pd.api.extensions.ExtensionArray:
    column = piece[field.position]
    if len(field.path) == 1:
        return column.array
    values = as_array(column)
    for name in field.path[1:]:
        values = _inner(values.cast(plain_type(values.type)), name)
    return as_column(values)


def _inner(values: pa.Array, name: str) -> pa.Array:
    """A field of records, or of lists of records. Python's dicts may lack it in a whole piece."""
    if is_list_type(values.type):
        offsets = np.append(0, np.cumsum(_lengths(values)))
        return pa.LargeListArray.from_arrays(offsets, _inner(values.flatten(), name))
    has_field = pa.types.is_struct(values.type) and name in values.type.names
    return pc.struct_field(values, [name]) if has_field else pa.nulls(len(values))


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
