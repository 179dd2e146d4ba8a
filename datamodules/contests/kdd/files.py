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
from datamodules.tables.part import NoRows
from datamodules.tables.table import open_table
from datamodules.tables.text import about, read_text
from datamodules.tables.values import bad_cell, numbers, texts
from datamodules.utils.threads import in_threads

MAX_PHASES = 62
HEADER_NAMES = ("user", "user_id")
REFORMATTED = r"\d+[.,][\d.,]+([eE][+-]?\d+)?"
"""What a spreadsheet makes of an id that it takes for a quantity."""


def read_phases(files: list[tuple[int, Path]], names: tuple[str, ...]) -> pa.Table:
    """The files as one table, with each line's phase."""
    too_late = [path for phase, path in files if phase > MAX_PHASES]
    if too_late:
        raise UsageError(f"{too_late[0]} needs a phase from 0 to {MAX_PHASES}.")
    schema = pa.schema({name: pa.float64() if name == "time" else pa.string() for name in names})

    def read_some(start: int, stop: int) -> list[pa.Table]:
        return [_read_lines(path, schema) for _, path in files[start:stop]]

    groups = in_threads(read_some, len(files), grain=1)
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
    text_width = first[1].count(b",") + 1
    vectors = {"text": unit_rows(values[:, :text_width]), "image": unit_rows(values[:, text_width:])}
    return table[0].to_numpy(object), vectors


def _read_lines(path: Path, schema: pa.Schema) -> pa.Table:
    """Reads one file. As the organisers wrote it, it needs none of the general reader's care, which costs time."""
    with about(path), suppress(pa.ArrowInvalid):
        layout = pyarrow.csv.ReadOptions(column_names=schema.names, use_threads=False)
        typed = pyarrow.csv.ConvertOptions(column_types=schema, null_values=[])
        table = pyarrow.csv.read_csv(path, layout, convert_options=typed)
        *ids, times = table.columns
        checks = [pc.greater_equal(times, 0), pc.less_equal(times, 1), *map(pc.ascii_is_decimal, ids)]
        if all(pc.all(check).as_py() for check in checks):
            return table
    return _read_edited(path, schema)


def _read_edited(path: Path, schema: pa.Schema) -> pa.Table:
    """Reads a file with the general reader. Columns go by their order, whether or not a header was added."""
    *id_names, _ = names = schema.names
    with about(path), suppress(NoRows), open_table(path, HEADER_NAMES) as table:
        if len(table.columns) != len(names) or not (table.numbered or find(table.columns[:1], *HEADER_NAMES)):
            raise UsageError(f"It should have no header and lines of {','.join(names)}, with a time from 0 to 1.")
        cells = table.frame().set_axis(names, axis=1)
        lines = pd.DataFrame({name: texts(cells[name]) for name in id_names}).assign(time=numbers(cells["time"]))
        _check_lines(lines, id_names)
        return pa.Table.from_pandas(lines, schema, preserve_index=False)
    return schema.empty_table()


def _check_lines(lines: pd.DataFrame, id_names: list[str]) -> None:
    """Refuses a time outside 0 to 1, an empty id, and an id that a spreadsheet has reformatted."""
    wrong = ~lines["time"].between(0, 1) | (lines[id_names] == "").any(axis=1)
    if wrong.any():
        raise UsageError(f"Line {wrong.idxmax()} should be {','.join(lines.columns)}, with a time from 0 to 1.")
    for name in id_names:
        unusual = lines[name][~lines[name].str.isdecimal()]
        reformatted = unusual.str.fullmatch(REFORMATTED)
        if reformatted.any():
            raise bad_cell(unusual, reformatted, "would be taken for another id. Write ids as plain digits.")
