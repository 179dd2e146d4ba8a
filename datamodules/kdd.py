"""Reads a folder of the KDD Cup 2020 Debiasing track: overlapping phases become one log."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.cells import numbers, texts
from datamodules.errors import UsageError
from datamodules.events import Events, Schema, offsets_of
from datamodules.headers import is_numbered
from datamodules.items import by_code
from datamodules.kdd_split import NO_PHASE, PHASE, PHASES, QUERY_TIME, queries_of
from datamodules.kernels import in_threads
from datamodules.log import Log
from datamodules.names import find
from datamodules.options import TIME, USER, Column, DataOptions
from datamodules.tables import read_table
from datamodules.text import about, read_text
from datamodules.vocabulary import Vocabulary, keys_of

TRAIN, TEST, QUERIES = "underexpose_train_click", "underexpose_test_click", "underexpose_test_qtime"
ITEM_FILE, USER_FILE = "underexpose_item_feat.csv", "underexpose_user_feat.csv"
MOST_PHASES = 62
USERS_PER_PIECE = 1024
CLICK_COLUMNS, QUERY_COLUMNS = ("user", "item", "time"), ("user", "time")
USER_COLUMNS = ("user", "age", "gender", "city")
NUMERIC, HEADER_NAMES = ("time", "age", "city"), ("user", "user_id")
NANOSECONDS_PER_STEP = 174
"""Of the 2**53 steps that a float has below 1. The organisers hid the unit; the clicks' daily rhythm gives it."""


def is_kdd_folder(path: Path) -> bool:
    return path.is_dir() and bool(_phase_files(path, TRAIN) or _phase_files(path, TEST))


def read_kdd(folder: Path, vocabulary: Vocabulary | None = None) -> Log:
    """With a run's `vocabulary`, an item outside it gets the code UNKNOWN."""
    files = {kind: _phase_files(folder, kind) for kind in (TRAIN, TEST, QUERIES)}
    item_file, user_file = (next(iter(_find(folder, name)), None) for name in (ITEM_FILE, USER_FILE))
    clicks = _read_phases([*files[TRAIN].items(), *files[TEST].items()], CLICK_COLUMNS)
    asked = _read_phases(list(files[QUERIES].items()), QUERY_COLUMNS).to_pandas()
    if not len(clicks):
        raise UsageError(f"{folder} holds no clicks. Expected files such as {TRAIN}-0.csv with lines user,item,time.")
    if (repeated := asked["user"][asked["user"].duplicated()]).size:
        raise UsageError(f"User {repeated.iloc[0]} has two queries in the {QUERIES} files. Keep one query a user.")

    described, vectors = _read_vectors(item_file) if item_file else (np.array([], object), {})
    (user_rows, clickers), (item_rows, clicked) = in_threads(lambda a, _: _coded(clicks[a]), 2, grain=1, most=1)
    if vocabulary is None:
        vocabulary = Vocabulary.of(np.concatenate([clicked, described]))
    users = Vocabulary.of(np.concatenate([clickers, asked["user"]]))
    owners, askers, times = users.encode(clickers)[user_rows], users.encode(asked["user"]), clicks["time"].to_numpy()
    rows, phases = _merge(owners, item_rows, times, clicks["phase"].to_numpy())

    keys = keys_of(users.ids)
    traits = {USER: keys, PHASE: np.full(len(users), NO_PHASE), QUERY_TIME: np.zeros(len(users), np.int64)}
    traits[PHASE][askers], traits[QUERY_TIME][askers] = asked["phase"], _nanoseconds(asked["time"].to_numpy())
    # A query's phase is no known column: under the time split it would tell which items the future phase keeps.
    schema = Schema(
        n_items=len(vocabulary), clock="date", layout="kdd", columns={TIME: Column(kind="time", known=True)}
    )
    events = Events(
        schema,
        items=vocabulary.encode(clicked)[item_rows[rows]],
        times=_nanoseconds(times[rows]),
        offsets=offsets_of(np.bincount(owners[rows], minlength=len(users))),
        keys=keys,
        columns={PHASES: phases},
        traits=traits | (_read_profiles(user_file, users) if user_file else {}),
        content={name: by_code(values, described, vocabulary) for name, values in vectors.items()},
    )

    present = sorted({phase for found in files.values() for phase in found})
    missing = [f"{kind}-{phase}.csv" for phase in present for kind in files if phase not in files[kind]]
    missing += [name for name, path in ((ITEM_FILE, item_file), (USER_FILE, user_file)) if not path]
    notes = [f"Merged {len(clicks):,} lines of {len(present)} phases into {len(events):,} distinct clicks."]
    notes += [f"Going on without these missing files: {', '.join(missing)}."] if missing else []
    askers = np.sort(askers)
    return Log(
        events, vocabulary, users.ids, queries_of(events, askers), users.ids[askers], DataOptions(), folder.name, notes
    )


def _find(folder: Path, pattern: str) -> list[Path]:
    """The official tree is two folders deep. A flattened copy is as good."""
    places = ("", "underexpose_*/", "underexpose_*/underexpose_*/")
    return [path for place in places for path in sorted(folder.glob(place + pattern))]


def _phase_files(folder: Path, kind: str) -> dict[int, Path]:
    found = ((re.fullmatch(rf"{kind}-(\d+)", path.stem), path) for path in _find(folder, f"{kind}-*.csv"))
    return {int(match[1]): path for match, path in found if match}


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
            {name: numbers(column) if name in NUMERIC else texts(column) for name, column in table.items()}, table.index
        )


def _read_phases(files: list[tuple[int, Path]], names: tuple[str, ...]) -> pa.Table:
    """The files as one table, with each line's phase."""
    if late := [path for phase, path in files if phase > MOST_PHASES]:
        raise UsageError(f"{late[0]} needs a phase from 0 to {MOST_PHASES}.")
    schema = pa.schema({name: pa.float64() if name == "time" else pa.string() for name in names})
    groups = in_threads(lambda a, b: [_read_lines(path, schema) for _, path in files[a:b]], len(files), grain=1)
    tables = [table for group in groups for table in group]
    phases = np.repeat(np.array([phase for phase, _ in files], np.int8), [len(table) for table in tables])
    return pa.concat_tables([schema.empty_table(), *tables]).append_column("phase", pa.array(phases))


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
    return pa.Table.from_pandas(lines, schema, preserve_index=False)


def _coded(ids: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Each line's place among the distinct ids, and those."""
    coded = ids.dictionary_encode().combine_chunks()
    return coded.indices.to_numpy(), coded.dictionary.to_numpy(zero_copy_only=False)


def _nanoseconds(times: np.ndarray) -> np.ndarray:
    """Integers that lose no digit."""
    return np.rint(times * 2.0**53).astype(np.int64) * NANOSECONDS_PER_STEP


def _merge(
    users: np.ndarray, items: np.ndarray, times: np.ndarray, phases: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first line of each distinct click, by user, time and line, and the mask of the phases that hold it."""
    by_user, bounds = _stable_order(users), offsets_of(np.bincount(users))

    def merge(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        lines = by_user[bounds[start] : bounds[stop]]
        lines = lines[np.argsort(_nanoseconds(times[lines]))]
        lines = lines[_stable_order(users[lines])]
        moments = np.cumsum(_changes(users[lines]) | _changes(_nanoseconds(times[lines]))) << 32
        clicks = moments | items[lines]
        by_click = np.argsort(clicks, kind="stable")  # all but sorted already
        lines, starts = lines[by_click], np.flatnonzero(_changes(clicks[by_click]))
        firsts = np.minimum.reduceat(lines, starts)
        in_time = np.argsort(moments[starts] | firsts, kind="stable")
        return firsts[in_time], np.bitwise_or.reduceat(np.int64(1) << phases[lines], starts)[in_time]

    rows, masks = zip(*in_threads(merge, len(bounds) - 1, most=USERS_PER_PIECE), strict=True)
    return np.concatenate(rows), np.concatenate(masks)


def _stable_order(codes: np.ndarray) -> np.ndarray:
    """Sorting distinct packed integers is several times quicker than a stable sort."""
    packed = np.arange(len(codes))
    packed |= np.left_shift(codes, 32, dtype=np.int64)
    packed.sort()
    return packed.astype(np.uint32)


def _changes(values: np.ndarray) -> np.ndarray:
    return np.diff(values, prepend=-1) != 0


def _read_vectors(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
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
    units = {name: half / np.linalg.norm(half, axis=1, keepdims=True).clip(min=1e-12) for name, half in halves}
    return table[0].to_numpy(object), units


def _read_profiles(path: Path, users: Vocabulary) -> dict[str, np.ndarray]:
    """Age level, gender (1 for F) and city level of each user, NaN where not given."""
    table = _read_table(path, USER_COLUMNS).drop_duplicates("user").set_index("user").reindex(users.ids)
    table["gender"] = table["gender"].map({"M": 0.0, "F": 1.0})
    return {name: table[name].to_numpy(np.float32) for name in table}
