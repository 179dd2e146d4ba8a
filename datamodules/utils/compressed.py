"""Named arrays of one length as a small Parquet file, which is written and read a piece at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamodules.utils import disk

DICTIONARY = "dictionary"
TRIAL_CELLS = 2**14
"""The encodings of an array are compared on so many of its first values."""


def write_compressed(arrays: Mapping[str, np.ndarray], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Writes each array as a column, in the encoding that suits it. A 2-D array's rows become lists."""
    encodings = {name: _best_encoding(values) for name, values in arrays.items()}
    n_rows = len(next(iter(arrays.values())))
    width = max(math.prod(values.shape[1:]) for values in arrays.values())
    schema = _table(arrays, slice(0)).schema.with_metadata(metadata or {})
    with _writer(path, schema, encodings) as writer:
        for piece in disk.pieces(n_rows, width):
            writer.write_table(_table(arrays, piece))


def read_compressed(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata that were written."""
    growing: dict[str, disk.GrowingArray] = defaultdict(disk.GrowingArray)
    with pq.ParquetFile(path) as file:
        metadata = file.schema_arrow.metadata or {}
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            for name in table.column_names:
                growing[name].append(_to_numpy(table[name].combine_chunks()))
    arrays = {name: array.finish() for name, array in growing.items()}
    return arrays, {key.decode(): value.decode() for key, value in metadata.items()}


def _best_encoding(values: np.ndarray) -> str:
    """Categories suit a dictionary, sorted integers their differences, and other numbers a stream for each byte."""
    if values.dtype == bool:
        return "PLAIN"
    n_rows = max(TRIAL_CELLS // math.prod(values.shape[1:]), 1)
    trial = _table({"values": values}, slice(n_rows))

    def size_with(encoding: str) -> int:
        sink = pa.MockOutputStream()
        with _writer(sink, trial.schema, {"values": encoding}) as writer:
            writer.write_table(trial)
        return sink.size()

    for_integers = ["DELTA_BINARY_PACKED"] if values.dtype.kind in "iu" else []
    return min([DICTIONARY, "BYTE_STREAM_SPLIT", *for_integers], key=size_with)


def _writer(sink: Path | pa.NativeFile, schema: pa.Schema, encodings: Mapping[str, str]) -> pq.ParquetWriter:
    by_path = {}
    for field in schema:
        path = f"{field.name}.list.element" if pa.types.is_nested(field.type) else field.name
        by_path[path] = encodings[field.name]
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=[path for path, encoding in by_path.items() if encoding == DICTIONARY],
        column_encoding={path: encoding for path, encoding in by_path.items() if encoding != DICTIONARY},
        write_statistics=False,
    )


def _table(arrays: Mapping[str, np.ndarray], rows: slice) -> pa.Table:
    return pa.table({name: _to_arrow(values[rows]) for name, values in arrays.items()})


def _to_arrow(values: np.ndarray) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _to_numpy(column: pa.Array) -> np.ndarray:
    if pa.types.is_nested(column.type):
        return _to_numpy(column.flatten()).reshape(len(column), column.type.list_size)
    return column.to_numpy(zero_copy_only=False, writable=True)  # numba would compile anew for a read-only array
