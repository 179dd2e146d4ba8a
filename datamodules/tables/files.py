"""Opens a file of any form. Its content tells the form, whatever its name."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from datamodules.errors import UsageError
from datamodules.tables import database
from datamodules.tables.archives import ZIP_MARK, new_file
from datamodules.tables.column_roles import listed
from datamodules.tables.delimited import delimited_part
from datamodules.tables.dialect import dialect_of
from datamodules.tables.headers import Expected, column_names, read_body
from datamodules.tables.json_records import is_json, json_part
from datamodules.tables.part import NoRows, Part, numbered_pieces
from datamodules.tables.sequence_lines import lines_part
from datamodules.tables.text import NOT_TEXT, blocks_of, open_text, with_line_feeds
from datamodules.utils.disk import needing_room

WORKBOOK_MARKS = (ZIP_MARK, b"\xd0\xcf\x11\xe0")
SMALL_BYTES = 2**24
HEAD_LINES = 1000
HEAD_CHARACTERS = 2**20
MAX_HEADER_LENGTH = 100_000


def file_part(path: Path, expected: Expected, scratch: Path) -> Part:
    """A file that is no archive. It may need a copy in `scratch` for as long as it is read."""
    with path.open("rb") as file:
        mark = file.read(4)
    if mark == b"PAR1":
        part = _parquet_part(path)
    elif mark in WORKBOOK_MARKS:
        part = _workbook_part(path, expected)
    else:
        part = _text_part(path, expected, new_file(scratch))
    return replace(part, is_small=part.is_text and path.stat().st_size <= SMALL_BYTES)  # Parquet skips columns cheaply


@needing_room()
def _text_part(path: Path, expected: Expected, copy: Path) -> Part:
    with open_text(path) as file:
        start = file.read(HEAD_CHARACTERS)
        file.seek(0)
        if not start.strip():
            raise NoRows("The file is empty.")
        if start.count("\0") > len(start) / 10:
            raise UsageError(NOT_TEXT)
        if is_json(start):
            return json_part(file, copy)
        lines = with_line_feeds(start).split("\n", HEAD_LINES)[:HEAD_LINES]
        head = ["" if line.startswith("```") else line[:MAX_HEADER_LENGTH].replace("\r", " ") for line in lines]
        dialect = dialect_of(head, expected)
        if dialect is None:
            return lines_part(blocks_of(file), head, copy)
        return delimited_part(blocks_of(file), head, dialect, copy)


def _parquet_part(path: Path) -> Part:
    try:
        schema = pyarrow.parquet.read_schema(path)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(str(error)) from None

    def with_durations(batch: pa.RecordBatch, positions: list[int]) -> pa.RecordBatch:
        """DuckDB gives them as bare numbers."""
        types = zip(batch.columns, (schema[position].type for position in positions), strict=True)
        columns = [values.cast(kind) if pa.types.is_duration(kind) else values for values, kind in types]
        return pa.record_batch(columns, batch.column_names)

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        columns = ", ".join(f"#{position + 1} AS c{position}" for position in positions)
        query = f"SELECT {columns} FROM read_parquet($path, hive_partitioning=false)"
        batches = database.batches(query, {"path": glob.escape(str(path.absolute()))}, size, _damaged)
        return numbered_pieces((with_durations(batch, positions) for batch in batches), positions, "row")

    return Part("Parquet", [name.strip() for name in schema.names], read, schema.types, is_text=False)


def _damaged(message: str) -> UsageError:
    return UsageError(f"The Parquet file is damaged: {message.splitlines()[0]}")


def _workbook_part(path: Path, expected: Expected) -> Part:
    sheet, rows = _only_sheet(path, expected)
    header_row = expected.header_among(rows)
    n_above = 0 if header_row is None else header_row + 1
    header = None if header_row is None else rows[header_row]
    names = column_names(header, rows[n_above:])
    cells = pd.DataFrame(rows, dtype=object, index=pd.RangeIndex(1, len(rows) + 1, name="row"))[n_above:]
    cells = cells.mask(cells == "").dropna(how="all")

    def read_cells(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        return (cells[positions][start : start + size] for start in range(0, len(cells), size))

    notes: list[str] = []
    read = partial(read_body, read_cells, names, notes)
    return Part(f"sheet {sheet!r}", list(names.values()), read, numbered=header is None, notes=notes)


def _only_sheet(path: Path, expected: Expected) -> tuple[str, list[list]]:
    """The name and the rows of the sheet that has a header, or else of the only one that is filled."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in book.sheet_names
        }
    except CalamineError as error:
        raise UsageError(f"The workbook cannot be read: {error}.") from None
    filled = {name: rows for name, rows in sheets.items() if rows}
    named = {name: rows for name, rows in filled.items() if expected.header_among(rows) is not None} or filled
    if len(named) != 1:
        raise UsageError(f"The workbook needs one sheet with the table, but has {listed(named) or 'none'}.")
    return named.popitem()
