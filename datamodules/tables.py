"""A file in any form, to a DataFrame whose index holds the line numbers. Text stays text."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import UsageError
from datamodules.names import fold, listed
from datamodules.text import decode, unpack

HEAD_ROWS = 50
"""The header is among so many first rows."""
HEAD_CHARACTERS = 1 << 20
SEPARATORS = ",;\t|"
WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Source = str | Path | pd.DataFrame


def read_table(source: Source, names: Collection[str] = (), *, lines: bool = False) -> pd.DataFrame:
    """The table below the row that holds most of `names`. If none holds any, the columns are numbered from 1.

    With `lines`, a file of lines `id item item ...` is taken too, as the columns sequence_id and item_id.
    """
    if isinstance(source, pd.DataFrame):
        return _typed(source, "DataFrame")
    path, wanted = Path(source), {fold(name) for name in names} - {""}
    data = b"PAR1" if path.is_dir() else path.read_bytes()
    data = unpack(data)
    if data.startswith(b"PAR1"):
        return _read_parquet(path if path.is_dir() else io.BytesIO(data))
    if data.startswith(WORKBOOK_MARKS):
        return _read_workbook(data, wanted)
    text = decode(data)
    del data
    if not text or text.isspace():
        raise UsageError("The file is empty.")
    if re.match(r"\s*(\[\s*)?\{", text):
        return _read_json(text)
    return _read_separated(text, wanted, lines)


def is_numbered(table: pd.DataFrame) -> bool:
    return bool(table.attrs.get("numbered"))


def no_header(table: pd.DataFrame, advice: str) -> UsageError:
    head = table.head(HEAD_ROWS)
    fullest = head.iloc[int(head.notna().sum(axis=1).argmax())].dropna() if len(head) else []
    return UsageError(f"No column has a name that is known. The table starts {listed(map(str, fullest))}. {advice}")


def _typed(frame: pd.DataFrame, form: str) -> pd.DataFrame:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    table = frame.reset_index(levels) if levels else frame
    table = table.set_axis([str(name).strip() for name in table.columns], axis=1)
    table = table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))
    table.attrs = {"form": form}
    return table


def _read_parquet(source: Path | io.BytesIO) -> pd.DataFrame:
    try:
        return _typed(pd.read_parquet(source, dtype_backend="pyarrow"), "Parquet")
    except (pa.ArrowException, OSError):
        folder = "A folder must hold Parquet files alone, or a contest's files. Otherwise name one file."
        raise UsageError(folder if isinstance(source, Path) else "The Parquet file is damaged.") from None


def _read_workbook(data: bytes, wanted: set[str]) -> pd.DataFrame:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except CalamineError as error:
        raise UsageError(f"The workbook cannot be read: {error}.") from None
    filled = {name: rows for name, rows in sheets.items() if rows}
    named = {name: rows for name, rows in filled.items() if _header_row(rows, wanted) is not None} or filled
    if len(named) != 1:
        raise UsageError(f"The workbook needs one sheet with the table, but has {listed(named) or 'none'}.")
    ((name, rows),) = named.items()
    cells = pd.DataFrame(rows, dtype=object, index=pd.RangeIndex(1, len(rows) + 1, name="row"))
    header = _header_row(rows, wanted)
    cells = cells.mask(cells == "")
    return _headed(
        cells if header is None else cells.iloc[header + 1 :],
        None if header is None else rows[header],
        f"sheet {name!r}",
    )


def _read_json(text: str) -> pd.DataFrame:
    """JSON Lines, an array of records, or a map from item to anything. Numbers keep their spelling."""
    decoder, space = json.JSONDecoder(parse_int=str, parse_float=str), re.compile(r"\s*")
    records: list[Any] = []
    numbers, line, start, end = [], 1, 0, 0
    try:
        while (following := space.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, following), following
            record, end = decoder.raw_decode(text, start)
            records.append(record)
            numbers.append(line)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"This is not valid JSON: {error}.") from None
    whole = records[0] if len(records) == 1 else None
    if isinstance(whole, list):
        records = whole
    elif isinstance(whole, dict) and not {"itemid", "item"} & set(map(fold, whole)):
        fields = (value if isinstance(value, dict) else {"attributes": value} for value in whole.values())
        records = [{**field, "item_id": key} for key, field in zip(whole, fields, strict=True)]
    if not all(isinstance(record, dict) for record in records):
        raise UsageError('Each JSON record must be an object, such as {"user_id": 1, "item_id": 2}.')
    table = _typed(pd.DataFrame(records, dtype=object), "JSON")
    return table.set_axis(pd.Index(numbers, name="line")) if len(numbers) == len(table) else table


def _read_separated(text: str, wanted: set[str], lines: bool) -> pd.DataFrame:
    head = [line[:HEAD_CHARACTERS] for line in re.split(r"\r\n?|\n", text[:HEAD_CHARACTERS], maxsplit=1000)[:1000]]
    separator = _separator(head)
    rows = [next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), []) for line in head]
    header = _header_row(rows, wanted)
    if lines and header is None and _are_lines(head, separator):
        return _read_lines(text)
    width = max(map(len, rows[header or 0 :])) + 1
    start = re.compile(rf"(?:[^\r\n]*(?:\r\n?|\n|$)){{{0 if header is None else header + 1}}}").match(text)
    body = text[start.end() :].encode()  # type: ignore[union-attr]
    first = 1 if header is None else header + 2
    try:
        cells = pd.read_csv(
            io.BytesIO(body),
            sep=separator,
            header=None,
            names=range(width),
            index_col=False,
            dtype=str,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise _malformed(str(error), first) from None
    cells.index = pd.RangeIndex(first, first + len(cells), name="line")
    if b'"' in body and body.count(b"\n") > len(cells):  # some fields span lines
        inner = sum(cells[column].str.count("\n").fillna(0).to_numpy(np.int64) for column in cells)
        cells.index = pd.Index(cells.index + np.cumsum(inner) - inner, name="line")
    return _headed(cells, None if header is None else rows[header], f"text separated by {separator!r}")


def _separator(head: list[str]) -> str:
    sample = "\n".join(head)
    if not any(separator in sample for separator in SEPARATORS):
        return " "
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        path = Path(folder, "head.csv")
        path.write_text(sample, encoding="utf-8")
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, ignore_errors=true, strict_mode=false)"
        try:
            return str(db.execute(query, [str(path)]).fetchall()[0][0])
        except duckdb.Error:
            raise UsageError("This is not a table with commas, semicolons, tabs or pipes between its fields.") from None


def _malformed(complaint: str, first: int) -> UsageError:
    found = re.search(r"(line|row) (\d+)", complaint)
    line = f"Line {first + int(found[2]) - (found[1] == 'line')}" if found else "A line"
    if "EOF inside string" in complaint:
        return UsageError(f"{line} opens a quotation mark that is never closed.")
    return UsageError(f"{line} has more fields than the header. Put quotes around fields that hold the separator.")


def _header_row(rows: list[list[Any]], wanted: set[str]) -> int | None:
    head = rows[:HEAD_ROWS]
    merits = [(len(wanted.intersection(map(fold, row))), sum(cell != "" for cell in row) > 1) for row in head]
    return merits.index(max(merits)) if max(merits)[0] else None


def _headed(cells: pd.DataFrame, header: list[Any] | None, form: str) -> pd.DataFrame:
    """The cells under their names, without empty rows, repeated headers and empty columns that have no name."""
    filled = cells.notna()
    keep, used = filled.any(axis=1), filled.any()
    names = [str(place + 1) for place in cells.columns] if header is None else [str(name).strip() for name in header]
    if header is not None:
        if (beyond := filled.iloc[:, len(names) :].any(axis=1)).any():
            raise _malformed("line 1", int(beyond.idxmax()))
        keep &= ~((cells[0].fillna("") == header[0]) & (cells[len(names) - 1].fillna("") == header[-1]))
    places = [place for place, name in enumerate(names) if used[place] or (header is not None and name)]
    table = cells[places].set_axis([names[place] for place in places], axis=1)
    table = table if keep.all() else table[keep]
    table.attrs = {"form": form, "numbered": header is None}
    return table


def _are_lines(head: list[str], separator: str) -> bool:
    filled = [line for line in head if line.strip()]
    if separator == "\t":
        words = [line.split() for line in filled]
        return len({line[0] for line in words}) == len(words) and len(set(map(len, words))) > 1
    return separator == " " or 2 * sum(separator in line for line in filled) < len(filled)


def _read_lines(text: str) -> pd.DataFrame:
    lines = pc.utf8_trim_whitespace(pa.array(re.split(r"\r\n?|\n", text), pa.large_string()))
    filled = np.flatnonzero(pc.binary_length(lines))
    words = pc.utf8_split_whitespace(lines.take(filled))
    ids, items = pd.Series(pc.list_element(words, 0), dtype=str), pc.list_slice(words, 1)
    lengths = np.asarray(pc.list_value_length(items))
    if lengths.max() > 1 and (again := ids.duplicated()).any():
        raise UsageError(
            f"Line {filled[again.argmax()] + 1} starts with {ids[again.argmax()]!r}, as an earlier one does. "
            "A file without a header needs one line `id item item ...` for each sequence; a table needs a header."
        )
    codes, distinct = ids.factorize()
    sequences = pd.Categorical.from_codes(np.repeat(codes, lengths), distinct)
    table = pd.DataFrame({"sequence_id": sequences, "item_id": pd.Series(items.flatten(), dtype=str)})
    table.index = pd.Index(np.repeat(filled + 1, lengths), name="line")
    table.attrs = {"form": "a line per sequence"}
    return table
