"""One file or frame of a table, whatever its form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError

type Reader = Callable[[list[int], int], Iterator[pd.DataFrame]]
"""Yields the columns at these positions, in pieces of up to so many rows.

A piece's columns are labelled by those positions. Its index says where each row stands, such as on which `line`.
"""


class NoRows(UsageError):
    """An empty file, or a header alone."""

    def __init__(self, message: str = "The table has no rows.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Part:
    """The columns of a file or a frame, and the way to read some of them."""

    form: str
    """What it was taken for, such as `Parquet`."""
    names: list[str]
    read: Reader
    types: list[pa.DataType] | None = None
    """The columns' types, if they have any."""
    is_text: bool = True
    """Whether all single values are text, whatever the user meant by them."""
    numbered: bool = False
    """Whether no header was found, so that the names are 1, 2 and so on."""
    notes: list[str] = field(default_factory=list)
    """On what was passed over. Reading may add to them."""
    is_small: bool = False
    """Whether to read it whole at first sight, which is quicker than its head and then some columns."""
    name: str = ""
    """The file's, where a table has several."""


def numbered_pieces(batches: Iterator[pa.RecordBatch], positions: list[int], unit: str) -> Iterator[pd.DataFrame]:
    """The batches as a reader yields them, with their rows counted from 1."""
    start = 1
    for batch in batches:
        yield as_piece(batch, positions, pd.RangeIndex(start, start + len(batch), name=unit))
        start += len(batch)


def as_piece(batch: pa.RecordBatch | pa.Table, positions: list[int], index: pd.Index) -> pd.DataFrame:
    """The batch's first columns as a frame, without a copy."""
    columns = {position: as_column(batch.column(place)) for place, position in enumerate(positions)}
    return pd.DataFrame(columns, index, copy=False)


def as_column(values: pa.Array | pa.ChunkedArray) -> pd.api.extensions.ExtensionArray:
    if values.type == pa.bool8():  # as DuckDB hands booleans over
        values = values.cast(pa.int8()).cast(pa.bool_())
    plain = values.cast(plain_type(values.type))
    if pa.types.is_dictionary(plain.type):
        plain = plain.cast(plain.type.value_type)
    return pd.array(plain, "str") if pa.types.is_large_string(plain.type) else pd.arrays.ArrowExtensionArray(plain)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without views and half floats, which few functions take."""
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind == pa.float16():
        return pa.float32()
    if kind == pa.binary_view():
        return pa.large_binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, plain_type(kind.value_type))
    if is_list_type(kind):
        return pa.large_list(plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([inner.with_type(plain_type(inner.type)) for inner in kind])
    return kind


def is_list_type(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def as_array(column: pd.Series) -> pa.Array:
    values = pa.array(column, from_pandas=True)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
