"""Recommendations with their raw ids, and the files that are written from them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.errors import UsageError
from datamodules.layout import Submission, submission_named
from datamodules.results.id_types import first_exact, restored
from datamodules.results.output_files import check_output, write_parquet_pieces, writing
from datamodules.tables.formulas import escaped
from datamodules.utils import disk
from datamodules.utils.terminal import printable
from datamodules.utils.threads import streamed

LONG = ["sequence_id", "rank", "item_id", "score"]
CELLS_PER_PIECE = 2**18
"""Of CSV text, or of a row group of a Parquet file."""


class TopLists(NamedTuple):
    """Recommendations with a row for each query, best first.

    Large arrays are mapped from disk and raw ids are looked up a piece at a time, so no file is in memory whole.
    """

    query_ids: pa.Array | pa.ChunkedArray
    """As text."""
    item_ids: pa.Array
    """As text."""
    items: np.ndarray
    """Indices into `item_ids`. A short row ends in negative ones."""
    scores: np.ndarray
    input_files: Callable[[], Iterable[Path]] = tuple
    """Lists the files of the run and the data, which `write` must not replace."""
    query_type: pa.DataType | None = None
    """The type that the queries' ids came in. Frames and Parquet files give it back, if it holds them all."""
    typed_item_ids: pa.Array | None = None
    """What frames and Parquet files give for `item_ids`."""

    def frame(self) -> pd.DataFrame:
        """The long form: a row for each recommendation."""
        return pa.concat_tables(self._typed(None)).to_pandas()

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
            categories = submission.columns[1:] if submission else ["rank", "item_id"]
            write_parquet_pieces(out, self._typed(submission), categories)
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

    def _has_full_rows(self, width: int) -> bool:
        return self.items.shape[1] >= width and self.items[:, width - 1].min(initial=0) >= 0

    def _in_pieces[Result](self, work: Callable[[int, int], Result]) -> Iterator[Result]:
        size = max(1, CELLS_PER_PIECE // self.items.shape[1])
        return streamed(work, len(self.items), size, size)

    def _piece(
        self,
        start: int,
        stop: int,
        submission: Submission | None,
        item_ids: pa.Array,
        show: Callable[[pa.Array], pa.Array],
    ) -> pa.Table:
        """The queries from `start` to `stop`, as a submission or else in the long form. `show` converts their ids."""
        query_ids = show(pa.chunked_array(self.query_ids[start:stop]).combine_chunks())
        items = self.items[start:stop]
        if submission:
            ranked = [item_ids.take(items[:, rank]) for rank in range(submission.width)]
            return pa.table([query_ids, *ranked], submission.columns)
        listed = items >= 0
        rows = np.repeat(np.arange(len(items)), listed.sum(axis=1))
        ranks = np.broadcast_to(np.arange(items.shape[1]), items.shape)[listed]
        columns = [query_ids.take(rows), ranks + 1, item_ids.take(items[listed]), self.scores[start:stop][listed]]
        return pa.table(columns, LONG)

    def _typed(self, submission: Submission | None) -> Iterator[pa.Table]:
        """The pieces of a table whose ids have the types that they came in."""
        item_ids = self.item_ids if self.typed_item_ids is None else self.typed_item_ids
        restore = partial(restored, id_type=first_exact(self.query_ids, self.query_type))
        return self._in_pieces(partial(self._piece, submission=submission, item_ids=item_ids, show=restore))

    def _csv_for(self, file: IO, submission: Submission | None) -> Iterator[bytes | pa.Buffer]:
        """The CSV in pieces. Files and pipes get the exact ids, and a terminal gets control codes escaped."""
        pieces = self._csv(submission)
        return (printable(str(piece, "utf-8")).encode() for piece in pieces) if file.isatty() else pieces

    def _needs_quotes(self) -> bool:
        """Whether a query's id, or that of a listed item, holds a comma, a quote or a line break."""
        special = r'[",\r\n]'
        if pc.any(pc.match_substring_regex(self.query_ids, special)).as_py():
            return True
        is_special = np.append(pc.match_substring_regex(self.item_ids, special), False)  # the padding reads the last
        pieces = disk.pieces(*self.items.shape)
        return bool(is_special.any()) and any(is_special[self.items[piece]].any() for piece in pieces)

    def _csv(self, submission: Submission | None) -> Iterator[bytes | pa.Buffer]:
        # Arrow quotes all text or none, and the contests' scripts expect none.
        quoted = self._needs_quotes()
        options = pyarrow.csv.WriteOptions(
            include_header=False, batch_size=2**13, quoting_style="needed" if quoted else "none"
        )
        piece = partial(self._piece, submission=submission, item_ids=escaped(self.item_ids), show=escaped)

        def lines(start: int, stop: int) -> pa.Buffer:
            sink = pa.BufferOutputStream()
            pyarrow.csv.write_csv(piece(start, stop), sink, options)
            return sink.getvalue()

        if not submission or submission.has_header:
            names = piece(0, 0).column_names
            yield (",".join(names) + "\n").encode()
        yield from self._in_pieces(lines)
