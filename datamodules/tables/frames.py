"""Frames in memory: those of pandas, and any with the Arrow stream interface."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.tables.part import Part, as_array, as_column, as_piece
from datamodules.tables.sources import ArrowFrame
from datamodules.tables.values import texts

TYPED_ROWS = 1000
"""A column of Python objects has the type of its first so many values."""
ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, UnicodeError)
"""What Arrow raises for Python objects that have no common type."""


def frame_part(frame: pd.DataFrame, form: str = "DataFrame") -> Part:
    """Named levels of the index count as columns."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        for start in range(0, len(frame), size):
            rows = frame.iloc[start : start + size]
            columns = {position: _plain(rows.iloc[:, position]) for position in positions}
            yield pd.DataFrame(columns, copy=False).set_axis(_row_numbers(start, len(rows)))

    names = [str(name).strip() for name in frame.columns]
    types = [_type_of(column) for _, column in frame.items()]
    return Part(form, names, read, types, is_text=False)


def arrow_part(frame: ArrowFrame) -> Part:
    try:
        table = pa.RecordBatchReader.from_stream(frame).read_all()
    except pa.ArrowException as error:
        raise UsageError(f"This is not a table: {error}.") from None

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        for start in range(0, len(table), size):
            rows = table.select(positions).slice(start, size)
            yield as_piece(rows, positions, _row_numbers(start, len(rows)))

    names = [name.strip() for name in table.column_names]
    return Part("DataFrame", names, read, table.schema.types, is_text=False)


def as_table(frame: pd.DataFrame) -> pa.Table:
    """The frame's columns, with text in place of one that mixes types."""

    def values_of(column: pd.Series) -> pa.Array:
        try:
            return as_array(column)
        except ARROW_ERRORS:
            return as_array(texts(column))

    return pa.table([values_of(column) for _, column in frame.items()], list(map(str, frame.columns)))


def _row_numbers(start: int, size: int) -> pd.Index:
    return pd.RangeIndex(start + 1, start + 1 + size, name="row")


def _plain(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    values = as_column(as_array(column)) if isinstance(column.dtype, pd.ArrowDtype) else column.array
    return pd.Series(values, dtype=object if column.dtype == object else None, copy=False)


def _type_of(column: pd.Series) -> pa.DataType:
    """The null type stands for a mixture."""
    sample = column.dropna().head(TYPED_ROWS) if column.dtype == object else column.head(1)
    try:
        return as_array(sample).type
    except ARROW_ERRORS:
        return pa.null()
