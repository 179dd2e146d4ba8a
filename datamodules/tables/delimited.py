"""Text with a row on each line: a separated table, or lines of `id item item ...`."""

import csv
import io
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.errors import UsageError
from datamodules.tables.column_roles import normalised
from datamodules.tables.formulas import unescaped
from datamodules.tables.headers import HEAD_ROWS, LINES, header_row, too_many_fields, under_header

HEAD_LINES, HEAD_CHARACTERS = 1000, 1 << 20
MAX_HEADER_LENGTH = 100_000
_SEPARATOR, _LINE_END = re.compile(r"[,;\t|]"), re.compile(r"\r\n?|\n")
_ESCAPED_FORMULA = re.compile(r"""(?<![^,])(?:'+\s*[-+=@][^,]*|"'+\s*[-+=@](?:[^"]|"")*")""")


def read_separated(text: str, wanted: set[str], lines: bool) -> pd.DataFrame:
    head = [line[:MAX_HEADER_LENGTH] for line in _LINE_END.split(text[:HEAD_CHARACTERS], HEAD_LINES)[:HEAD_LINES]]
    filled = [_without_formulas(line.strip()) for line in head if line.strip()]
    header = header_row([_SEPARATOR.split(line) for line in head[:HEAD_ROWS]], wanted)
    if header is not None and _SEPARATOR.search(head[header]):
        separator = _only_separator(head[header]) or _separator(head[header : header + 3])
    elif 2 * sum(bool(_SEPARATOR.search(line)) for line in filled) > len(filled):
        separator = _separator(filled)
        if lines and separator == "\t" and _are_uneven(filled):
            return _read_lines(text)
    else:
        spaced = header_row([line.split() for line in head[:HEAD_ROWS]], wanted)
        if spaced is not None and _names_several(head[spaced], wanted):
            separator, header = " ", spaced
        elif lines:
            return _read_lines(text)
        else:
            separator = "\t"  # there is none, so each line is one field
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in head[header:]]
    skip = 0 if header is None else header + 1
    body = _below(text, skip).encode()
    cells = _read_even(body, separator, skip, len(rows[0]))
    if cells is None:
        cells = _read_uneven(body, separator, skip, max(map(len, rows)) + 1)
    if b"'" in body:
        cells = unescaped(cells)
    return under_header(cells, None if header is None else rows[0], f"text separated by {separator!r}")


def _names_several(line: str, wanted: set[str]) -> bool:
    """Whether spaces part the names of columns. `Item ID` is one name."""
    return normalised(line) not in wanted and len(wanted.intersection(map(normalised, line.split()))) > 1


def _without_formulas(line: str) -> str:
    """We write formulas between commas, so the pipe in `'+cmd|x` is no sign of a separator."""
    return _ESCAPED_FORMULA.sub("formula", line) if "'" in line else line


def _only_separator(text: str) -> str | None:
    present = set(_SEPARATOR.findall(text))
    return present.pop() if len(present) == 1 else None


def _separator(lines: list[str]) -> str:
    sample = "\n".join(lines) + "\n"
    if only := _only_separator(sample):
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
    start = 0
    for _ in range(lines):
        start = end.end() if (end := _LINE_END.search(text, start)) else len(text)
    return text[start:]


def _read_even(body: bytes, separator: str, skip: int, width: int) -> pd.DataFrame | None:
    """Arrow is several times quicker than pandas, but only for rows of one width, without quotes or padding."""
    if not width or separator == " " or b'"' in body or f"{separator} ".encode() in body:
        return None
    names = [str(place) for place in range(width)]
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
    if b'"' in body and body.count(b"\n") + (not body.endswith(b"\n")) >= len(cells):  # some fields span lines
        inner = np.sum([cells[column].str.count("\n").fillna(0) for column in cells], axis=0, dtype=np.int64)
        cells.index = pd.Index(cells.index + np.cumsum(inner) - inner, name="line")
    return cells.iloc[1:]


def _are_uneven(lines: list[str]) -> bool:
    words = [line.split() for line in lines]
    return len({line[0] for line in words}) == len(words) and len(set(map(len, words))) > 1


def _read_lines(text: str) -> pd.DataFrame:
    lines = pc.utf8_trim_whitespace(
        pa.array(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), pa.large_string())
    )
    filled = np.flatnonzero(pc.binary_length(lines))
    prose = _is_prose(lines.take(filled))
    notes = [f"Skipped line {line + 1}, which has words where the others have numbers." for line in filled[prose]]
    filled = filled[~prose]
    words = pc.utf8_split_whitespace(lines.take(filled))
    ids, items = pd.Series(pc.list_element(words, 0), dtype=str), pc.list_slice(words, 1)
    lengths = np.asarray(pc.list_value_length(items))
    if not lengths.any():
        raise UsageError("Each line holds one word. A line needs an id and its items, parted by spaces.")
    if lengths.max() > 1 and (again := ids.duplicated()).any():
        raise UsageError(
            f"Line {filled[again.argmax()] + 1} starts with {ids[again.argmax()]!r}, as an earlier one does. "
            "A file without a header needs one line `id item item ...` for each sequence; a table needs a header."
        )
    if len(bare := filled[lengths == 0]):
        notes.append(f"Dropped the lines with an id and no item ({len(bare):,}), the first on line {bare[0] + 1}.")
    codes, distinct = ids.factorize()
    sequences = pd.Categorical.from_codes(np.repeat(codes, lengths), distinct)
    table = pd.DataFrame({"sequence_id": sequences, "item_id": pd.Series(items.flatten(), dtype=str)})
    table.index = pd.Index(np.repeat(filled + 1, lengths), name="line")
    table.attrs = {"form": LINES, "notes": notes}
    return table


def _is_prose(lines: pa.Array) -> np.ndarray:
    """A title or a footer: the few lines at the ends that start with a word, around lines of numbers alone."""
    numeric = np.asarray(pc.match_substring_regex(lines, r"^[\d\s]+$"))
    inner = np.flatnonzero(numeric)
    edges = len(inner) > 0 and numeric[inner[0] : inner[-1]].all() and len(lines) - len(inner) <= min(5, len(inner))
    return ~numeric & edges & np.asarray(pc.match_substring_regex(lines, r"^\D+(\s|$)"))
