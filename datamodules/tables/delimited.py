"""Text with a separator between its fields: CSV, TSV and the like."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.tables import database
from datamodules.tables.dialect import Dialect, cells_of
from datamodules.tables.formulas import unescaped
from datamodules.tables.headers import column_names, read_body
from datamodules.tables.part import Part, as_piece
from datamodules.tables.quotes import with_regular_quotes
from datamodules.tables.text import MAX_LINE

NO_SEPARATOR = "\x1f"
UNQUOTED = ("::", NO_SEPARATOR)
"""Between these separators, a quotation mark is only text."""
_SCAN = f"""read_csv(
    $path, delim=$separator, quote=$quote, escape=$quote, columns=$columns, parallel=$parallel,
    header=false, auto_detect=false, new_line='\\n', hive_partitioning=false, null_padding=true,
    max_line_size={MAX_LINE}, buffer_size={2 * MAX_LINE}
)"""
_EMPTY_LINE = re.compile(r"^(```\w*)?\n", re.MULTILINE)  # a table that is pasted from Markdown stands in fences


class PlainText(NamedTuple):
    """A copy of a text's body that DuckDB reads exactly: UTF-8, one kind of line end, and regular quotes."""

    path: Path
    separator: str
    width: int
    first_line: int
    """The line of the user's file on which it starts."""
    n_lines: int
    has_quotes: bool
    has_apostrophes: bool

    @classmethod
    def write(cls, blocks: Iterable[str], path: Path, separator: str, first_line: int, width: int) -> "PlainText":
        n_lines = 0
        has_quotes = has_apostrophes = False
        with path.open("w", encoding="utf-8", newline="") as file:
            for block in _ended(blocks):
                if separator == " ":
                    block = _single_spaced(block)
                if separator not in UNQUOTED and '"' in block:
                    has_quotes = True
                    block = with_regular_quotes(block, separator, width)
                if block.startswith("\n") or "\n\n" in block or "`" in block:
                    block = _EMPTY_LINE.sub(" \n", block)  # DuckDB would skip them, and we could not count the lines
                has_apostrophes |= "'" in block
                n_lines += block.count("\n")
                file.write(block)
        return cls(path, separator, width, first_line, n_lines, has_quotes, has_apostrophes)

    def rows(self, positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        """The cells at these positions, indexed by the line on which their row starts. Empty rows are left out."""
        cells = [f"c{position}" for position in range(self.width)]
        is_filled = f"(coalesce(nullif(ltrim(c0), ''), {', '.join([*cells[1:], 'NULL'])}) IS NOT NULL)"
        whole_row = f"concat({', '.join(cells)})"
        n_lines = f"1 + strlen({whole_row}) - strlen(replace({whole_row}, chr(10), ''))" if self.has_quotes else "1"
        wanted = [cells[position] for position in positions]
        query = f"SELECT {', '.join(wanted)}, {is_filled}::TINYINT AS is_filled, {n_lines} AS n_lines FROM {_SCAN}"
        parameters = {
            "path": str(self.path),
            "separator": self.separator,
            "quote": '"' if self.has_quotes else "",
            "columns": dict.fromkeys(cells, "VARCHAR"),
            "parallel": not self.has_quotes,  # a field in quotes may span lines, so no thread knows where a row starts
        }
        next_line = last_start = self.first_line
        for batch in database.batches(query, parameters, size, self._explain):
            line_counts = batch["n_lines"].to_numpy()
            ends = next_line + np.cumsum(line_counts)
            piece = as_piece(batch, positions, pd.Index(ends - line_counts, name="line"))
            last_start, next_line = piece.index[-1], ends[-1]
            filled = batch["is_filled"].to_numpy().astype(bool)
            piece = piece if filled.all() else piece[filled]
            yield unescaped(piece) if self.has_apostrophes else piece
        if next_line < self.first_line + self.n_lines:  # DuckDB stops there without a word
            raise UsageError(f"Line {last_start} opens a quotation mark that is never closed.")

    def _explain(self, message: str) -> UsageError:
        found = re.search(r"on Line: (\d+)", message)
        line = f"Line {self.first_line + int(found[1]) - 1}" if found else "A line"
        if "Expected Number of Columns" in message:
            return UsageError(f"{line} has more fields than the header. Put quotes around fields with a separator.")
        if "unterminated quote" in message:
            return UsageError(
                f'{line} opens a quotation mark that does not close at a field\'s end. Write a " within as "".'
            )
        if "line size" in message.lower():
            return UsageError(f"{line} is longer than {MAX_LINE >> 20} MB.")
        return UsageError(f"This is not a table: {message.splitlines()[0]}")


def delimited_part(blocks: Iterator[str], head: list[str], dialect: Dialect, copy: Path) -> Part:
    """The table in a text that starts with the lines `head`. A plain copy of it is written to `copy`."""
    separator, header_line = dialect
    n_above = 0 if header_line is None else header_line + 1
    header = None if header_line is None else cells_of(head[header_line].strip(" "), separator)
    rows = [cells_of(line.strip(" "), separator) for line in head[n_above:]]
    names = column_names(header, rows)
    width = len(header) if header else max(map(len, rows))
    text = PlainText.write(_below(blocks, n_above), copy, separator, n_above + 1, width)
    notes: list[str] = []
    read = partial(read_body, text.rows, names, notes)
    return Part(f"text separated by {separator!r}", list(names.values()), read, numbered=not header, notes=notes)


def _below(blocks: Iterator[str], n_lines: int) -> Iterator[str]:
    """The text after its first lines."""
    yield "".join(next(blocks).split("\n", n_lines)[n_lines:])
    yield from blocks


def _ended(blocks: Iterable[str]) -> Iterator[str]:
    """The blocks, each with a line end, and then an empty line: if that is not read, a quote has swallowed it."""
    for block in filter(None, blocks):
        yield block if block.endswith("\n") else block + "\n"
    yield "\n"


def _single_spaced(block: str) -> str:
    """Columns that are aligned with spaces get one between them."""
    return re.sub(r'("[^"\n]*")|^ +| +$|( ) +', r"\1\2", block, flags=re.MULTILINE)
