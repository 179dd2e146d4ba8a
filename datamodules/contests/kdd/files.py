"""The files of the KDD Cup 2020 Debiasing track: lines of clicks or queries, and item vectors."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.errors import UsageError
from datamodules.items.vectors import unit_rows
from datamodules.tables.column_roles import find
from datamodules.tables.files import read_table
from datamodules.tables.headers import is_numbered
from datamodules.tables.text import about, read_text
from datamodules.tables.values import bad_cell, numbers, texts
from datamodules.utils.threads import in_threads

MAX_PHASES = 62
HEADER_NAMES = ("user", "user_id")
REFORMATTED = r"\d+[.,][\d.,]+([eE][+-]?\d+)?"
"""What a spreadsheet makes of an id that it takes for a quantity."""


def read_phases(files: list[tuple[int, Path]], names: tuple[str, ...]) -> pa.Table:
    """The files as one table, with each line's phase."""
    if late := [path for phase, path in files if phase > MAX_PHASES]:
        raise UsageError(f"{late[0]} needs a phase from 0 to {MAX_PHASES}.")
    schema = pa.schema({name: pa.float64() if name == "time" else pa.string() for name in names})
    groups = in_threads(lambda a, b: [_read_lines(path, schema) for _, path in files[a:b]], len(files), grain=1)
    tables = [table for group in groups for table in group]
    phases = np.repeat(np.array([phase for phase, _ in files], np.int8), [len(table) for table in tables])
    return pa.concat_tables([schema.empty_table(), *tables]).append_column("phase", pa.array(phases))


def read_vectors(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The ids and the unit vectors of lines like `item,[text, ...],[image, ...]`."""
    content = read_text(path).encode()
    mistake = UsageError(f"{path} should have lines of item,[text numbers],[image numbers], all of one length.")
    first = re.match(rb"[^,\n]+,\s*\[([^]\n]+)\],\s*\[[^]\n]+\]", content)
    if not first:
        raise mistake
    try:
        table = pd.read_csv(io.BytesIO(content.translate(None, b"[] ")), header=None, dtype={0: str})
        values = table.iloc[:, 1:].to_numpy(np.float32)
    except ValueError:
        raise mistake from None
    if not np.isfinite(values).all():
        raise mistake
    halves = zip(("text", "image"), np.hsplit(values, [first[1].count(b",") + 1]), strict=True)
    return table[0].to_numpy(object), {name: unit_rows(half) for name, half in halves}


def _read_lines(path: Path, schema: pa.Schema) -> pa.Table:
    """A file as the organisers wrote it is read at Arrow's speed. Any other goes to the reader of all tables."""
    with about(path), suppress(pa.ArrowInvalid):
        layout = pyarrow.csv.ReadOptions(column_names=schema.names, use_threads=False)
        typed = pyarrow.csv.ConvertOptions(column_types=schema, null_values=[])
        table = pyarrow.csv.read_csv(path, layout, convert_options=typed)
        *ids, times = table.columns
        checks = [pc.greater_equal(times, 0), pc.less_equal(times, 1), *map(pc.ascii_is_decimal, ids)]
        if all(pc.all(check).as_py() for check in checks):
            return table
    lines = _read_table(path, tuple(schema.names))
    if (wrong := ~lines["time"].between(0, 1) | (lines[schema.names[:-1]] == "").any(axis=1)).any():
        needed = f"{','.join(schema.names)}, with a time from 0 to 1"
        raise UsageError(f"{path}, line {wrong.idxmax()}: it should have no header and lines of {needed}.")
    with about(path):
        for name in schema.names[:-1]:
            if (wrong := lines[name].str.fullmatch(REFORMATTED)).any():
                raise bad_cell(lines[name], wrong, "would be taken for another id. Write ids as plain digits.")
    return pa.Table.from_pandas(lines, schema, preserve_index=False)


def _read_table(path: Path, names: tuple[str, ...]) -> pd.DataFrame:
    """The columns are known by their order, whether or not a header was added."""
    with about(path):
        table = read_table(path, HEADER_NAMES) if path.stat().st_size else pd.DataFrame(columns=names, dtype="str")
        places = [str(place + 1) for place in range(len(names))] if is_numbered(table) else list(table.columns)
        starts_right = is_numbered(table) or find(places[:1], *HEADER_NAMES)
        if len(places) != len(names) or not set(table.columns) <= set(places) or not starts_right:
            raise UsageError(f"It should have no header and lines of {','.join(names)}.")
        table = table.reindex(columns=places).set_axis(names, axis=1)
        return pd.DataFrame(
            {name: numbers(column) if name == "time" else texts(column) for name, column in table.items()}, table.index
        )
