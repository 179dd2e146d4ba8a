"""Recommendations with their raw ids, and the files that are written from them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.errors import UsageError
from datamodules.layout import Submission, submission_named
from datamodules.results.output_files import check_output, write_parquet, writing
from datamodules.tables.formulas import escaped
from datamodules.utils.terminal import printable
from datamodules.utils.threads import in_threads, streamed

LONG = ["sequence_id", "rank", "item_id", "score"]
CELLS_PER_PIECE = 2**16


class TopLists(NamedTuple):
    """Recommendations with a row for each query, best first.

    Raw ids are looked up a piece at a time, so a CSV file is never in memory whole.
    """

    query_ids: pa.Array
    item_ids: pa.Array
    items: np.ndarray
    """Indices into `item_ids`. A short row ends in negative ones."""
    scores: np.ndarray
    input_files: Callable[[], Iterable[Path]] = tuple
    """Lists the files of the run and the data, which `write` must not replace."""

    def frame(self) -> pd.DataFrame:
        """The long form: a row for each recommendation."""
        return self._table(None).to_pandas()

    def write(self, out: str | Path | None, format: str = "long") -> None:
        """Writes CSV, or Parquet if `out` ends in .parquet. None is standard output.

        `format` is long, or a contest's name.
        """
        submission = submission_named(format)
        if submission and not self._has_full_rows(submission.width):
            width = submission.width
            raise UsageError(f"--format {format} needs {width} items for every query. Pass --k {width}.")
        if out is None:
            self._print(submission)
            return
        check_output(out, self.input_files())
        if Path(out).suffix.lower() == ".parquet":
            write_parquet(out, self._table(submission))
        else:
            with writing(out) as file:
                file.writelines(self._csv_for(file, submission))

    def _print(self, submission: Submission | None) -> None:
        sys.stdout.flush()
        for piece in self._csv_for(sys.stdout, submission):
            if hasattr(sys.stdout, "buffer"):  # UTF-8 whatever the locale
                sys.stdout.buffer.write(piece)
            else:  # a notebook takes only text
                sys.stdout.write(str(piece, "utf-8"))
        sys.stdout.flush()

    @property
    def _rows_per_piece(self) -> int:
        return max(1, CELLS_PER_PIECE // self.items.shape[1])

    def _has_full_rows(self, width: int) -> bool:
        return self.items.shape[1] >= width and bool((self.items[:, width - 1] >= 0).all())

    def _piece(self, start: int, stop: int, submission: Submission | None) -> pa.RecordBatch:
        """The queries from `start` to `stop`, as a submission or else in the long form."""
        query_ids = self.query_ids[start:stop]
        items = self.items[start:stop]
        if submission:
            ranked = [self.item_ids.take(items[:, rank]) for rank in range(submission.width)]
            return pa.record_batch([query_ids, *ranked], submission.columns)
        listed = items >= 0
        rows = np.repeat(np.arange(len(items)), listed.sum(axis=1))
        ranks = np.broadcast_to(np.arange(items.shape[1]), items.shape)[listed]
        columns = [query_ids.take(rows), ranks + 1, self.item_ids.take(items[listed]), self.scores[start:stop][listed]]
        return pa.record_batch(columns, LONG)

    def _table(self, submission: Submission | None) -> pa.Table:
        size = self._rows_per_piece
        pieces = in_threads(lambda start, stop: self._piece(start, stop, submission), len(self.items), size, size)
        return pa.Table.from_batches(pieces)

    def _csv_for(self, file: IO, submission: Submission | None) -> Iterator[bytes | pa.Buffer]:
        """The CSV in pieces. Files and pipes get the exact ids, and a terminal gets control codes escaped."""
        pieces = self._csv(submission)
        return (printable(str(piece, "utf-8")).encode() for piece in pieces) if file.isatty() else pieces

    def _needs_quotes(self) -> bool:
        """Whether a query's id, or that of a listed item, holds a comma, a quote or a line break."""
        special = r'[",\r\n]'
        if np.asarray(pc.match_substring_regex(self.query_ids, special)).any():
            return True
        special_items = np.asarray(pc.match_substring_regex(self.item_ids, special))
        return bool(special_items.any() and np.append(special_items, False)[self.items].any())

    def _csv(self, submission: Submission | None) -> Iterator[bytes | pa.Buffer]:
        # Arrow quotes all text or none, and the contests' scripts expect none.
        quoted = self._needs_quotes()
        options = pyarrow.csv.WriteOptions(
            include_header=False, batch_size=2**13, quoting_style="needed" if quoted else "none"
        )

        safe = self._replace(query_ids=escaped(self.query_ids), item_ids=escaped(self.item_ids))

        def lines(start: int, stop: int) -> pa.Buffer:
            sink = pa.BufferOutputStream()
            pyarrow.csv.write_csv(safe._piece(start, stop, submission), sink, options)
            return sink.getvalue()

        if not submission or submission.has_header:
            names = self._piece(0, 0, submission).column_names
            yield (",".join(names) + "\n").encode()
        yield from streamed(lines, len(self.items), self._rows_per_piece, self._rows_per_piece)
