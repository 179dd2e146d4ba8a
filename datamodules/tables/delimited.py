"""Text with a separator between its fields: CSV, TSV and the like."""

import csv
import io
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from datamodules.errors import UsageError
from datamodules.tables.column_roles import normalised
from datamodules.tables.formulas import unescaped
from datamodules.tables.headers import HEAD_ROWS, header_row, too_many_fields, under_header
from datamodules.tables.sequence_lines import read_sequence_lines

HEAD_LINES = 1000
HEAD_CHARACTERS = 1 << 20
MAX_HEADER_LENGTH = 100_000
_SEPARATOR = re.compile(r"[,;\t|]")
_LINE_END = re.compile(r"\r\n?|\n")
_ESCAPED_FORMULA = re.compile(r"""(?<![^,])(?:'+\s*[-+=@][^,]*|"'+\s*[-+=@](?:[^"]|"")*")""")


class _Dialect(NamedTuple):
    separator: str
    header: int | None
    """The header's line, from 0."""


def read_separated(text: str, wanted: set[str], lines: bool) -> pd.DataFrame:
    """The table in a text. `wanted` holds normalised column names, and `lines` allows lines of `id item item ...`."""
    first_lines = _LINE_END.split(text[:HEAD_CHARACTERS], HEAD_LINES)[:HEAD_LINES]
    head = [line[:MAX_HEADER_LENGTH] for line in first_lines]
    dialect = _detect_dialect(head, wanted, lines)
    if dialect is None:
        return read_sequence_lines(text)
    separator, header = dialect
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in head[header:]]
    skip = 0 if header is None else header + 1
    body = _below(text, skip).encode()
    cells = _read_even(body, separator, skip, len(rows[0]))
    if cells is None:
        cells = _read_uneven(body, separator, skip, max(map(len, rows)) + 1)
    if b"'" in body:
        cells = unescaped(cells)
    return under_header(cells, None if header is None else rows[0], f"text separated by {separator!r}")


def _detect_dialect(head: list[str], wanted: set[str], lines: bool) -> _Dialect | None:
    """The separator and the header of a text that starts with `head`. None if it is lines of `id item item ...`."""
    header = header_row([_SEPARATOR.split(line) for line in head[:HEAD_ROWS]], wanted)
    if header is not None and _SEPARATOR.search(head[header]):
        separator = _only_separator(head[header]) or _sniff_separator(head[header : header + 3])
        return _Dialect(separator, header)

    filled = [_without_formulas(line.strip()) for line in head if line.strip()]
    n_separated = sum(bool(_SEPARATOR.search(line)) for line in filled)
    if 2 * n_separated > len(filled):
        separator = _sniff_separator(filled)
        if lines and separator == "\t" and _look_like_sequences(filled):
            return None
        return _Dialect(separator, header)

    spaced_header = header_row([line.split() for line in head[:HEAD_ROWS]], wanted)
    if spaced_header is not None and _names_several(head[spaced_header], wanted):
        return _Dialect(" ", spaced_header)
    if lines:
        return None
    return _Dialect("\t", header)  # there is no separator, so each line is one field


def _names_several(line: str, wanted: set[str]) -> bool:
    """Whether spaces part the names of columns. `Item ID` is one name."""
    return normalised(line) not in wanted and len(wanted.intersection(map(normalised, line.split()))) > 1


def _without_formulas(line: str) -> str:
    """Blanks out escaped formulas, so that the pipe in `'+cmd|x` is not taken for a separator."""
    return _ESCAPED_FORMULA.sub("formula", line) if "'" in line else line


def _only_separator(text: str) -> str | None:
    """The separator, if the text holds just one kind."""
    present = set(_SEPARATOR.findall(text))
    return present.pop() if len(present) == 1 else None


def _sniff_separator(lines: list[str]) -> str:
    sample = "\n".join(lines) + "\n"
    only = _only_separator(sample)
    if only:
        return only
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        path = Path(folder, "head.csv")
        path.write_text(sample, encoding="utf-8")
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, null_padding=true, strict_mode=false)"
        try:
            return str(db.execute(query, [str(path)]).fetchall()[0][0])
        except duckdb.Error:
            raise UsageError("This is not a table of fields parted by commas, semicolons, tabs or pipes.") from None


def _below(text: str, lines: int) -> str:
    """The text after its first `lines` lines."""
    start = 0
    for _ in range(lines):
        line_end = _LINE_END.search(text, start)
        start = line_end.end() if line_end else len(text)
    return text[start:]


def _read_even(body: bytes, separator: str, skip: int, width: int) -> pd.DataFrame | None:
    """Reads with Arrow, which is several times quicker than pandas. None for uneven rows, quotes or padding."""
    if not width or separator == " " or b'"' in body or f"{separator} ".encode() in body:
        return None
    names = [str(index) for index in range(width)]
    kinds = dict.fromkeys(names, pa.large_string())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=kinds, null_values=[""], strings_can_be_null=True),
        )
    except pa.ArrowInvalid:
        return None
    cells = table.to_pandas().set_axis(range(width), axis=1)
    return cells.set_axis(pd.RangeIndex(skip + 1, skip + 1 + len(cells), name="line"))


def _read_uneven(body: bytes, separator: str, skip: int, width: int) -> pd.DataFrame:
    """Reads with pandas. The index holds the line on which each row starts."""
    try:
        cells = pd.read_csv(
            io.BytesIO(separator.encode() * (width - 1) + b"\n" + body),  # pandas takes the width from the first line
            sep=separator,
            header=None,
            names=range(width),
            dtype=str,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        found = re.search(r"(line|row) (\d+)", str(error))
        if not found:
            raise UsageError(f"This is not a table: {error}") from None
        if found[1] == "line":
            raise too_many_fields(skip + int(found[2]) - 1) from None
        raise UsageError(f"Line {skip + int(found[2])} opens a quotation mark that is never closed.") from None
    cells.index = pd.RangeIndex(skip, skip + len(cells), name="line")
    if b'"' in body and _count_lines(body) >= len(cells):  # some fields span lines
        line_breaks = np.sum([cells[column].str.count("\n").fillna(0) for column in cells], axis=0, dtype=np.int64)
        cells.index = pd.Index(cells.index + np.cumsum(line_breaks) - line_breaks, name="line")
    return cells.iloc[1:]


def _count_lines(body: bytes) -> int:
    unfinished = 0 if body.endswith(b"\n") else 1
    return body.count(b"\n") + unfinished


def _look_like_sequences(lines: list[str]) -> bool:
    """Whether each line starts with an id of its own, and the lines differ in their number of words."""
    rows = [line.split() for line in lines]
    ids = {words[0] for words in rows}
    widths = {len(words) for words in rows}
    return len(ids) == len(rows) and len(widths) > 1
