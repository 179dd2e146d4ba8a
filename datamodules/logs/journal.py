"""The SQLite file in which servers keep the events that they are sent, and from which `update` reads them."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Arrays, Events, Queries
from datamodules.kinds import marks_of
from datamodules.logs.log import MAX_SEQUENCE_LENGTH, Log
from datamodules.options import IS_TARGET, TIME, TYPE, USER, WEIGHT
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of, pick
from datamodules.utils.hashing import keys_of
from datamodules.vocabulary import Vocabulary

APPLICATION_ID = int.from_bytes(b"nxst")
CLOCKS = {"date": 1, "counter": 2}
"""The file's `user_version`."""
LOCK_SECONDS = 30
ROWS_PER_READ = 2**16

TABLE = """
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY,
    sequence TEXT NOT NULL, time INTEGER NOT NULL, item TEXT NOT NULL, type TEXT NOT NULL,
    weight REAL NOT NULL, target INTEGER NOT NULL, user TEXT NOT NULL,
    UNIQUE (sequence, time, item, type)
)"""
FIELDS = "sequence, time, item, type, weight, target, user"
AROUND = f"""
WITH touched AS MATERIALIZED (
    SELECT sequence, min(time) AS start FROM events NOT INDEXED WHERE id > :after AND id <= :last GROUP BY sequence
)
SELECT {FIELDS} FROM events WHERE id IN (
    SELECT earlier.id FROM touched CROSS JOIN events AS earlier ON earlier.id IN (
        SELECT id FROM events WHERE sequence = touched.sequence AND time < touched.start AND +id <= :after
        ORDER BY time DESC, id DESC LIMIT :reach
    )
    UNION ALL
    SELECT later.id FROM touched CROSS JOIN events AS later
    ON later.sequence = touched.sequence AND later.time >= touched.start AND +later.id <= :after
) ORDER BY id"""
"""The `+` keeps SQLite on the index by sequence."""


class Row(NamedTuple):
    """One event. A missing type or user is the empty text."""

    sequence: str
    time: int
    item: str
    type: str
    weight: float
    target: bool
    user: str


class Journal:
    """Each thread has a connection of its own, and any number of processes on one machine may share the file."""

    def __init__(self, path: Path, clock: str) -> None:
        """Creates the file if need be. `clock` is the run's."""
        self.path = path
        self._local = threading.local()
        with self._connection() as connection:
            if connection.execute("SELECT count(*) FROM sqlite_schema").fetchone() == (0,):
                connection.execute("PRAGMA journal_mode = WAL")  # readers and the writer do not wait for each other
                pragmas = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {CLOCKS[clock]}"
                connection.executescript(f"BEGIN IMMEDIATE; {pragmas}; {TABLE}; COMMIT")
            marks = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
        if marks[0] != APPLICATION_ID:
            raise UsageError(f"{path} is a database, but no journal of events. Name a new file.")
        if marks[1] != CLOCKS[clock]:
            raise UsageError(f"The times in the journal {path} are of another kind than this run's.")

    def add(self, rows: Iterable[Row]) -> int:
        """Writes all the rows through to the disk, or none. Returns how many were not there yet."""
        with self._connection() as connection:
            statement = f"INSERT OR IGNORE INTO events ({FIELDS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
            return connection.executemany(statement, rows).rowcount

    def last_id(self) -> int:
        """Ids rise in the order in which the events came."""
        return self._fetch("SELECT coalesce(max(id), 0) FROM events")[0][0]

    def between(self, after: int, last: int) -> list[tuple]:
        return self._fetch(f"SELECT {FIELDS} FROM events WHERE id > ? AND id <= ? ORDER BY id", (after, last))

    def around(self, after: int, last: int, reach: int) -> list[tuple]:
        """What was there of the sequences with events `between` these ids, from `reach` events before those on."""
        return self._fetch(AROUND, {"after": after, "last": last, "reach": reach})

    def history(self, sequence: str) -> list[tuple]:
        newest_first = f"SELECT {FIELDS} FROM events WHERE sequence = ? ORDER BY time DESC, id DESC LIMIT ?"
        return self._fetch(newest_first, (sequence, MAX_SEQUENCE_LENGTH))[::-1]

    def _fetch(self, statement: str, values: tuple | dict = ()) -> list[tuple]:
        with self._connection() as connection:
            return connection.execute(statement, values).fetchall()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """A transaction. A file that is full, locked or damaged raises `OSError`."""
        try:
            if not hasattr(self._local, "connection"):
                self._local.connection = sqlite3.connect(self.path, timeout=LOCK_SECONDS, isolation_level="IMMEDIATE")
                self._local.connection.execute("PRAGMA synchronous = FULL")
            with self._local.connection:
                yield self._local.connection
        except sqlite3.DatabaseError as error:
            raise OSError(f"Cannot use the journal {self.path}: {error}.") from error


def is_journal(path: Path) -> bool:
    """Whether the file is an SQLite database."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def items_of(rows: list[tuple]) -> list[str]:
    return list(map(itemgetter(Row._fields.index("item")), rows))


def events_of(rows: list[tuple], vocabulary: Vocabulary, like: Events) -> Events:
    """A journal's rows as sequences, with those of their marks that the log `like` has."""
    return _in_sequences(_columns_of(rows, vocabulary), like, len(vocabulary))


def read_journals(paths: list[Path], stored: Log) -> Log:
    """What the journals hold by now, as events to add to the stored log."""
    vocabulary = stored.vocabulary
    parts = [_columns_of([], vocabulary)]
    for path in paths:
        journal = Journal(path, stored.events.schema.clock)
        last_id = journal.last_id()
        for after in range(0, last_id, ROWS_PER_READ):
            rows = journal.between(after, min(after + ROWS_PER_READ, last_id))
            vocabulary = vocabulary.extended(np.array(items_of(rows), object))
            parts.append(_columns_of(rows, vocabulary))
    columns = {name: disk.joined(part[name] for part in parts) for name in parts[0]}
    is_copy = pd.DataFrame({name: columns[name] for name in ("sequence", TIME, "item", TYPE)}).duplicated()
    events = _in_sequences(pick(columns, ~is_copy.to_numpy()), stored.events, len(vocabulary))
    return replace(stored, events=events, vocabulary=vocabulary, queries=Queries(events))


def _columns_of(rows: list[tuple], vocabulary: Vocabulary) -> dict[str, np.ndarray]:
    sequences, times, items, types, weights, targets, users = zip(*rows, strict=True) if rows else [()] * 7
    return {
        "sequence": keys_of(sequences),
        "item": vocabulary.encode(items),
        TIME: np.array(times, np.int64),
        TYPE: keys_of(types),
        WEIGHT: np.array(weights, np.float32),
        IS_TARGET: np.array(targets, bool),
        USER: keys_of(users),
    }


def _in_sequences(columns: Arrays, like: Events, n_items: int) -> Events:
    columns = pick(columns, np.lexsort((columns[TIME], columns["sequence"])))
    keys, firsts, lengths = np.unique(columns["sequence"], return_index=True, return_counts=True)
    return Events(
        like.schema.model_copy(update={"n_items": n_items}),
        items=columns["item"],
        times=columns[TIME],
        offsets=offsets_of(lengths),
        keys=keys,
        columns={name: columns[name] for name in marks_of(like)},
        traits={USER: columns[USER][firsts]} if USER in like.traits else {},
    )
