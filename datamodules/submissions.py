"""Recommendations and answers as files: the long form, and the contests' own."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from datamodules.cells import bad_cell, labels, numbers, place_of, texts
from datamodules.errors import UsageError
from datamodules.headers import is_numbered, no_header
from datamodules.names import ITEMS, SESSIONS, USERS, find, fold, listed
from datamodules.tables import Source, read_table
from datamodules.text import about

Format = Literal["long", "booking", "kdd"]
LONG = ["sequence_id", "rank", "item_id", "score"]
WIDTHS = {"booking": 4, "kdd": 50}
ROWS_PER_WRITE = 1 << 16

_QUERY_NAMES = ["sequenceid", *SESSIONS, *USERS, "queryid", "query", "id"]
_ANSWER_NAMES = [*ITEMS, "target", "answer", "truth", "label"]


def write_recommendations(frame: pd.DataFrame, out: Path | None, format: Format = "long") -> None:
    """`frame` is the long form, with each query's rows together and the best first."""
    table = pa.Table.from_pandas(frame[LONG] if format == "long" else _wide(frame, format), preserve_index=False)
    if out is None:
        sys.stdout.flush()
        for piece in _csv(table, header=format != "kdd"):  # UTF-8 whatever the locale; a notebook takes only text
            sys.stdout.buffer.write(piece) if hasattr(sys.stdout, "buffer") else sys.stdout.write(piece.decode())
        sys.stdout.flush()
        return
    with about(out), _in_place_of(Path(out)) as path, path.open("wb") as file:
        if Path(out).suffix.lower() == ".parquet":
            pyarrow.parquet.write_table(table, file)
        else:
            file.writelines(_csv(table, header=format != "kdd"))


def read_recommendations(source: Source) -> pd.DataFrame:
    """The long form, from itself, a contest's submission or lines of `id item item ...`. Scores may be NaN."""
    with about(_name(source)):
        table = read_table(source, [*_QUERY_NAMES, *ITEMS, "rank", "score", "cityid1"], lines=True)
        item = None if is_numbered(table) else find(table.columns, *ITEMS)
        frame = _from_long(table, item) if item else _from_wide(table)
        for column, what in (("rank", "rank"), ("item_id", "item")):
            if (again := frame.duplicated(["sequence_id", column])).any():
                row = frame[again].iloc[0]
                place = f"{frame.index.name} {row.name}"
                raise UsageError(f"{row['sequence_id']!r} has the {what} {row[column]} again on {place}.")
    order = np.lexsort((frame["rank"], frame["sequence_id"].factorize()[0]))
    return frame.iloc[order].reset_index(drop=True)


def read_truth(source: Source) -> pd.DataFrame:
    """Each query's true item, as sequence_id and item_id. The KDD Cup's answers also have phase and degree."""
    with about(_name(source)):
        table = read_table(source, [*_QUERY_NAMES, *_ANSWER_NAMES], lines=True)
        if is_numbered(table):
            table = _without_heading(table)
            names = {2: ["sequence_id", "item_id"], 4: ["phase", "sequence_id", "item_id", "degree"]}
            if len(table.columns) not in names:
                raise no_header(table, "Name the columns sequence_id and item_id.")
            table = table.set_axis(names[len(table.columns)], axis=1)
        item = find(table.columns, *_ANSWER_NAMES)
        sequence = find(table.columns, *_QUERY_NAMES)
        if len(table.columns) == 2 and (item or sequence):
            (other,) = table.columns.drop(item or sequence)
            sequence, item = sequence or other, item or other
        if not sequence or not item:
            raise UsageError(f"The columns are {listed(table.columns)}. Name two of them sequence_id and item_id.")
        frame = pd.DataFrame({"sequence_id": _ids(table[sequence]), "item_id": _ids(table[item])})
        phase, degree = find(table.columns, "phase", "phaseid"), find(table.columns, "degree", "itemdegree")
        if phase and degree:
            frame = frame.assign(phase=_whole(table[phase], 0), degree=_whole(table[degree], 0))
        if (again := frame["sequence_id"].duplicated()).any():
            raise bad_cell(table[sequence], again, "already has an answer. Give each query one.")
    return frame.reset_index(drop=True)


def _wide(frame: pd.DataFrame, format: str) -> pd.DataFrame:
    width = WIDTHS[format]
    top = frame[frame["rank"] <= width]
    if len(top) != width * np.count_nonzero(top["rank"] == 1):
        raise UsageError(f"--format {format} needs {width} items for every query. Pass --k {width}.")
    items = {f"city_id_{rank + 1}": top["item_id"].array[rank::width] for rank in range(width)}
    return pd.DataFrame({"utrip_id": top["sequence_id"].array[::width], **items})


def _csv(table: pa.Table, header: bool) -> Iterator[bytes]:
    if header:
        yield (",".join(table.column_names) + "\n").encode()
    # Arrow quotes all text or none, and the contests' scripts expect none.
    ids = (
        pc.unique(table[name]).cast(pa.large_string()) for name in table.column_names if name not in ("rank", "score")
    )
    quoted = any(pc.any(pc.match_substring_regex(column, r'[",\r\n]')).as_py() for column in ids)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
    for batch in table.to_batches(ROWS_PER_WRITE):
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(batch, sink, options)
        yield sink.getvalue().to_pybytes()


@contextmanager
def _in_place_of(out: Path) -> Iterator[Path]:
    """A path that takes the place of `out` once it is written whole."""
    if out.exists() and not out.is_file():  # a device or a pipe cannot be replaced
        yield out
        return
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def _name(source: Source) -> object:
    return "DataFrame" if isinstance(source, pd.DataFrame) else source


def _from_long(table: pd.DataFrame, item: str) -> pd.DataFrame:
    """Without ranks the scores give the order, and without scores the rows do."""
    sequence, rank, score = (find(table.columns, *names) for names in (_QUERY_NAMES, ["rank"], ["score"]))
    if not sequence:
        raise UsageError(f"The columns are {listed(table.columns)}. Name one of them sequence_id.")
    ids = _ids(table[sequence])
    scores = pd.Series(numbers(table[score]) if score else np.nan, table.index)
    if rank:
        ranks = _whole(table[rank], 1)
    else:
        by_query = scores.fillna(-np.inf).groupby(ids.array, sort=False)
        ranks = by_query.rank(method="first", ascending=False).to_numpy(np.int64)
    return pd.DataFrame({"sequence_id": ids, "rank": ranks, "item_id": _ids(table[item]), "score": scores})


def _from_wide(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each query: its id, then its items."""
    if is_numbered(table):
        table = _without_heading(table)
        sequence, *ranked = table.columns
    else:
        sequence = find(table.columns, *_QUERY_NAMES)
        places = {name: int(found[1]) for name in table.columns if (found := re.search(r"(\d+)$", fold(name)))}
        ranked = sorted(places, key=places.__getitem__)
    if not sequence or not ranked:
        raise UsageError(f"The columns are {listed(table.columns)}, not {', '.join(LONG)} nor those of a submission.")
    ids = _ids(table[sequence])
    if (again := ids.duplicated()).any():
        raise bad_cell(table[sequence], again, "already has a row. Give each query one.")
    items = np.column_stack([labels(table[name]).values() for name in ranked])
    rows, ranks = np.nonzero(items != "")
    columns = ids.array[rows], ranks + 1, pd.array(items[rows, ranks], str), np.nan
    return pd.DataFrame(dict(zip(LONG, columns, strict=True)), table.index[rows])


def _without_heading(table: pd.DataFrame) -> pd.DataFrame:
    """Drops a header of unusual names: words over a column of numbers."""
    numeric = np.column_stack([texts(column).str.isdecimal() for _, column in table.head(100).items()])
    return table.iloc[1:] if len(table) > 1 and numeric[1:].all(axis=0).any() and not numeric[0].any() else table


def _ids(column: pd.Series) -> pd.Series:
    found = labels(column)
    if (missing := found.codes < 0).any():
        raise UsageError(f"{column.name!r} is empty on {place_of(column.index, int(missing.argmax()))}.")
    return pd.Series(pd.array(found.texts, str).take(found.codes), column.index)


def _whole(column: pd.Series, least: int) -> np.ndarray:
    values = numbers(column)
    if (wrong := ~((values >= least) & (values % 1 == 0))).any():
        raise bad_cell(column, wrong, f"is not a whole number from {least} upwards.")
    return values.astype(np.int64)
