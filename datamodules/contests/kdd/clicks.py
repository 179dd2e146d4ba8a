"""Reads a folder of the KDD Cup 2020 Debiasing track: overlapping phases become one log."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.contests.kdd.files import read_phases, read_vectors
from datamodules.contests.kdd.phases import NO_PHASE, PHASE, PHASES, QUERY_TIME, queries_of
from datamodules.errors import UsageError
from datamodules.events import Events, Schema
from datamodules.items.table import by_code
from datamodules.logs.log import Log
from datamodules.options import TIME, USER, Column, DataOptions
from datamodules.utils.arrays import offsets_of, stable_order
from datamodules.utils.hashing import keys_of
from datamodules.utils.threads import in_threads
from datamodules.vocabulary import Vocabulary

TRAIN = "underexpose_train_click"
TEST = "underexpose_test_click"
QUERIES = "underexpose_test_qtime"
ITEM_FILE = "underexpose_item_feat.csv"
USERS_PER_PIECE = 1024
CLICK_COLUMNS = ("user", "item", "time")
QUERY_COLUMNS = ("user", "time")
NANOSECONDS_PER_STEP = 174
"""A time from 0 to 1 has 2**53 steps, each this long. The organisers hid the unit; the daily rhythm gives it."""


def is_kdd_folder(path: Path) -> bool:
    return path.is_dir() and bool(_phase_files(path, TRAIN) or _phase_files(path, TEST))


def kdd_files(folder: Path) -> list[Path]:
    """Every file of the folder that `read_kdd` reads."""
    patterns = [f"{kind}-*.csv" for kind in (TRAIN, TEST, QUERIES)]
    return [path for pattern in (*patterns, ITEM_FILE) for path in _find(folder, pattern)]


def read_kdd(folder: Path, vocabulary: Vocabulary | None = None) -> Log:
    """Reads the folder as a log. With a run's `vocabulary`, an item outside it gets the code NO_ITEM."""
    files = {kind: _phase_files(folder, kind) for kind in (TRAIN, TEST, QUERIES)}
    item_file = next(iter(_find(folder, ITEM_FILE)), None)
    clicks = read_phases([*files[TRAIN].items(), *files[TEST].items()], CLICK_COLUMNS)
    asked = read_phases(list(files[QUERIES].items()), QUERY_COLUMNS).to_pandas()
    if not len(clicks):
        raise UsageError(f"{folder} holds no clicks. Expected files such as {TRAIN}-0.csv with lines user,item,time.")
    repeated = asked["user"][asked["user"].duplicated()]
    if len(repeated):
        raise UsageError(f"User {repeated.iloc[0]} has two queries in the {QUERIES} files. Keep one query a user.")

    described, vectors = read_vectors(item_file) if item_file else (np.array([], object), {})
    coded_users, coded_items = in_threads(lambda column, _: _factorize(clicks[column]), 2, grain=1, most=1)
    user_rows, clickers = coded_users
    item_rows, clicked = coded_items
    if vocabulary is None:
        vocabulary = Vocabulary.of(np.concatenate([clicked, described]))
    users = Vocabulary.of(np.concatenate([clickers, asked["user"]]))
    owners = users.encode(clickers)[user_rows]
    askers = users.encode(asked["user"])
    times = clicks["time"].to_numpy()
    rows, phases = _merge(owners, item_rows, times, clicks["phase"].to_numpy())

    keys = keys_of(users.ids)
    traits = {USER: keys, PHASE: np.full(len(users), NO_PHASE), QUERY_TIME: np.zeros(len(users), np.int64)}
    traits[PHASE][askers] = asked["phase"]
    traits[QUERY_TIME][askers] = _nanoseconds(asked["time"].to_numpy())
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
        traits=traits,
        content={name: by_code(values, described, vocabulary) for name, values in vectors.items()},
    )

    present = sorted({phase for found in files.values() for phase in found})
    notes = [f"Merged {len(clicks):,} lines of {len(present)} phases into {len(events):,} distinct clicks."]
    missing = [f"{kind}-{phase}.csv" for phase in present for kind in files if phase not in files[kind]]
    if not item_file:
        missing.append(ITEM_FILE)
    if missing:
        notes.append(f"Going on without these missing files: {', '.join(missing)}.")
    if item_file and not pd.Index(described).isin(clicked).any():
        notes.append(f"No id in {ITEM_FILE} matches a click. They begin with {described[0]!r} and {clicked[0]!r}.")
    askers = np.sort(askers)
    queries = queries_of(events, askers)
    return Log(events, vocabulary, users.ids, queries, users.ids[askers], DataOptions(), folder.name, notes)


def _find(folder: Path, pattern: str) -> list[Path]:
    """The files that match, at any level of the official tree or in a flattened copy of it."""
    places = ("", "underexpose_*/", "underexpose_*/underexpose_*/")
    return [path for place in places for path in sorted(folder.glob(place + pattern))]


def _phase_files(folder: Path, kind: str) -> dict[int, Path]:
    """The files of one kind, by phase."""
    files = {}
    for path in _find(folder, f"{kind}-*.csv"):
        match = re.fullmatch(rf"{kind}-(\d+)", path.stem)
        if match:
            files[int(match[1])] = path
    return files


def _factorize(ids: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Each line's index among the distinct ids, and the distinct ids."""
    coded = ids.dictionary_encode().combine_chunks()
    return coded.indices.to_numpy(), coded.dictionary.to_numpy(zero_copy_only=False)


def _nanoseconds(times: np.ndarray) -> np.ndarray:
    """The contest's times from 0 to 1 as int64 nanoseconds, without losing a digit."""
    return np.rint(times * 2.0**53).astype(np.int64) * NANOSECONDS_PER_STEP


def _merge(
    users: np.ndarray, items: np.ndarray, times: np.ndarray, phases: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merges the lines that are one click: the same user, time and item.

    Returns each click's first line, sorted by user, time and line, and a bit mask of the phases that hold the click.
    """
    by_user = stable_order(users)
    bounds = offsets_of(np.bincount(users))

    def merge(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        lines = by_user[bounds[start] : bounds[stop]]
        lines = lines[np.argsort(_nanoseconds(times[lines]))]
        lines = lines[stable_order(users[lines])]
        # Number each (user, time) in the upper 32 bits, which leaves the lower ones for an item or a line.
        is_new_moment = _changes(users[lines]) | _changes(_nanoseconds(times[lines]))
        moments = np.cumsum(is_new_moment) << 32
        clicks = moments | items[lines]
        by_click = np.argsort(clicks, kind="stable")  # all but sorted already
        lines = lines[by_click]
        starts = np.flatnonzero(_changes(clicks[by_click]))
        first_lines = np.minimum.reduceat(lines, starts)
        phase_masks = np.bitwise_or.reduceat(np.int64(1) << phases[lines], starts)
        in_time = np.argsort(moments[starts] | first_lines, kind="stable")
        return first_lines[in_time], phase_masks[in_time]

    rows, masks = zip(*in_threads(merge, len(bounds) - 1, most=USERS_PER_PIECE), strict=True)
    return np.concatenate(rows), np.concatenate(masks)


def _changes(values: np.ndarray) -> np.ndarray:
    """Mask of the values that differ from the one before. None may be negative."""
    return np.diff(values, prepend=-1) != 0
