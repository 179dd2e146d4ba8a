"""A file in any form, to a DataFrame whose index holds the line numbers. Text stays text."""

import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.tables.column_roles import ITEMS, listed, normalised
from datamodules.tables.delimited import read_separated
from datamodules.tables.headers import header_row, under_header
from datamodules.tables.text import decode, unpack

WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
JSON_BATCH = 100_000
_FILLED = re.compile(r"\S")

DataSource: TypeAlias = str | Path | pd.DataFrame


class NoRows(UsageError):
    """An empty file, or a header alone."""


def read_table(source: DataSource, names: Collection[str] = (), *, lines: bool = False) -> pd.DataFrame:
    """The table below the row that holds most of `names`. If none holds any, the columns are numbered from 1.

    With `lines`, a file of lines `id item item ...` is taken too, as the columns sequence_id and item_id.
    """
    wanted = {normalised(name) for name in names} - {""}
    table = _as_table(source, "DataFrame") if isinstance(source, pd.DataFrame) else _read(Path(source), wanted, lines)
    if table.empty:
        raise NoRows("The table has no rows.")
    return table


def _read(path: Path, wanted: set[str], lines: bool) -> pd.DataFrame:
    """Tells the file's format from its content, and reads it."""
    if path.is_dir():
        return _read_parquet(path)
    data = unpack(path.read_bytes())
    if data.startswith(b"PAR1"):
        return _read_parquet(io.BytesIO(data))
    if data.startswith(WORKBOOK_MARKS):
        return _read_workbook(data, wanted)
    text = decode(data)
    del data
    if not text or text.isspace():
        raise NoRows("The file is empty.")
    if re.match(r"\s*(\[\s*)?\{", text):
        return _read_json(text)
    return read_separated(text, wanted, lines)


def _as_table(frame: pd.DataFrame, form: str) -> pd.DataFrame:
    """A frame as `read_table` returns it: named index levels as columns, text names, and rows numbered from 1."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    table = frame.reset_index(levels) if levels else frame
    table = table.set_axis([str(name).strip() for name in table.columns], axis=1)
    table = table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))
    table.attrs = {"form": form}
    return table


def _read_parquet(source: Path | io.BytesIO) -> pd.DataFrame:
    try:
        return _as_table(pd.read_parquet(source, dtype_backend="pyarrow"), "Parquet")
    except (pa.ArrowException, OSError):
        folder = "A folder must hold Parquet files alone, or a contest's files. Otherwise name one file."
        raise UsageError(folder if isinstance(source, Path) else "The Parquet file is damaged.") from None


def _read_workbook(data: bytes, wanted: set[str]) -> pd.DataFrame:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in book.sheet_names
        }
    except CalamineError as error:
        raise UsageError(f"The workbook cannot be read: {error}.") from None
    filled = {name: rows for name, rows in sheets.items() if rows}
    named = {name: rows for name, rows in filled.items() if header_row(rows, wanted) is not None} or filled
    if len(named) != 1:
        raise UsageError(f"The workbook needs one sheet with the table, but has {listed(named) or 'none'}.")
    name, rows = named.popitem()
    cells = pd.DataFrame(rows, dtype=object, index=pd.RangeIndex(1, len(rows) + 1, name="row"))
    header = header_row(rows, wanted)
    cells = cells.mask(cells == "")
    form = f"sheet {name!r}"
    if header is None:
        return under_header(cells, None, form)
    return under_header(cells.iloc[header + 1 :], rows[header], form)


def _read_json(text: str) -> pd.DataFrame:
    """JSON Lines, an array of records, or a map from item to anything."""
    values = _json_values(text)
    pieces: list[pd.DataFrame] = []
    while batch := list(islice(values, JSON_BATCH)):  # a table takes far less memory than its records
        lines = [line for line, _ in batch]
        records = [record for _, record in batch]
        if not pieces and len(records) == 1:
            records = _records_in(records[0])
        if not all(isinstance(record, dict) for record in records):
            raise UsageError('Each JSON record must be an object, such as {"user_id": 1, "item_id": 2}.')
        piece = _as_table(pd.DataFrame(records), "JSON")
        if len(lines) == len(piece):  # each record has a line of its own
            piece = piece.set_axis(pd.Index(lines, name="line"))
        pieces.append(piece)
    return pd.concat(pieces)


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value of the text, with its line. Numbers keep their spelling."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    line = 1
    start = end = 0
    while following := _FILLED.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UsageError(f"This is not valid JSON: {error}.") from None
        yield line, value


def _records_in(whole: Any) -> list[Any]:
    """The records of a file that is one JSON value: an array, a single record, or a map keyed by item id."""
    if isinstance(whole, list):
        return whole
    if any(normalised(key) in ITEMS and isinstance(value, str) for key, value in whole.items()):
        return [whole]
    fields = (value if isinstance(value, dict) else {"attributes": value} for value in whole.values())
    return [{**field, "item_id": key} for key, field in zip(whole, fields, strict=True)]
