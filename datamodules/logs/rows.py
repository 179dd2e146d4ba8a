"""A table to the rows of a log: filtered, typed, and without those that lack an id or a time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from datamodules.clock import placeholder_dates, stray_dates
from datamodules.errors import UsageError
from datamodules.events import Arrays
from datamodules.logs.duplicates import duplicates
from datamodules.options import TIME, Column, DataOptions
from datamodules.tables.column_roles import USERS, Roles, listed, need, normalised
from datamodules.tables.times import NO_TIME, Times, is_time_of_day, read_times, times_of_day
from datamodules.tables.values import Labels, labels, numbers, place_of, texts, vectors
from datamodules.utils.arrays import pick

SAMPLED_ROWS = 20_000


@dataclass(frozen=True)
class LogRows:
    """A log's events as parallel arrays, at first in the order of the file."""

    sequences: Labels
    items: Labels
    """A row without an item is its sequence's coming event."""
    times: Times
    ties: list[np.ndarray]
    """What orders events of equal time, before the rows' order does."""
    users: np.ndarray | None
    columns: Arrays
    places: pd.Index
    """Line or row numbers."""

    def take(self, rows: np.ndarray) -> "LogRows":
        return LogRows(
            self.sequences.take(rows),
            self.items.take(rows),
            self.times._replace(values=self.times.values[rows]),
            [tie[rows] for tie in self.ties],
            None if self.users is None else self.users[rows],
            pick(self.columns, rows),
            self.places[rows],
        )

    def drop(self, unusable: np.ndarray, reason: str, notes: list[str]) -> "LogRows":
        """The rows outside the mask `unusable`. A note says how many were dropped, and why."""
        return self.take(~unusable) if _note_dropped(self.places, unusable, reason, notes) else self


def select(table: pd.DataFrame, conditions: list[str]) -> pd.DataFrame:
    """The rows that --where keeps. Conditions on one column are alternatives."""
    allowed: dict[str, list[str]] = {}
    for condition in conditions:
        name, equals, value = condition.partition("=")
        if not equals or name.endswith(("!", "<", ">")):
            raise UsageError(f"--where {condition} is not of the form COLUMN=VALUE.")
        allowed.setdefault(need(table.columns, name, "--where"), []).append(value.strip())
    for name, values in allowed.items():
        found = labels(table[name])
        is_allowed = np.array([text in values for text in (*found.texts, "")])  # a missing value's code is -1
        keep = is_allowed[found.codes]
        if not keep.any():
            raise UsageError(f"No row has {name}={' or '.join(values)}. The values are {listed(found.texts, 10)}.")
        table = table[keep]
    return table


def shared_sequences(table: pd.DataFrame, roles: Roles) -> list[str]:
    """A note if sessions seem to be numbered for each user. Two users in one may be a visitor who logged in."""
    user = roles.user or next((name for name in table.columns if normalised(name) in USERS), None)
    if user in (None, roles.sequence, roles.item):
        return []
    head = table.head(SAMPLED_ROWS)
    users = texts(head[[user]].iloc[:, 0])  # the name may stand twice
    people = users.groupby(texts(head[roles.sequence]).array).transform("nunique")
    if (people > 2).mean() <= 0.5:
        return []
    return [
        f"Several values of {user!r} share one {roles.sequence!r}, so their events make one sequence. "
        "If sessions are numbered for each user, join the two columns into one id."
    ]


def check_place_is_item(table: pd.DataFrame, roles: Roles) -> None:
    """Refuses a place as the item if it stays the same through most sequences: it is where the person lives."""
    head = table.head(SAMPLED_ROWS)
    places = texts(head[roles.item]).groupby(texts(head[roles.sequence]).array)
    n_places = places.nunique()[places.size() > 2]
    if (n_places == 1).mean() > 0.5:
        raise UsageError(
            f"Most sequences keep to one {roles.item!r}, so it is hardly the item to predict. "
            f"The columns are {listed(table.columns)}. Say which to use with --item."
        )


def read_rows(
    table: pd.DataFrame, roles: Roles, options: DataOptions, columns: Mapping[str, Column], notes: list[str]
) -> LogRows:
    """Reads the typed columns, and drops the rows that lack an id or a time or are logged twice."""
    if TIME in columns and not roles.times:
        raise UsageError("The model needs the time of each event. Name its column with --time.")
    sequences = labels(table[roles.sequence])
    items = labels(table[roles.item])
    notes += _notes_on_ids(roles.sequence, sequences.texts)
    notes += _notes_on_ids(roles.item, items.texts)
    reads_coming_events = any(column.known for column in columns.values())  # their rows have no item
    usable = (sequences.codes >= 0) & ((items.codes >= 0) | reads_coming_events)
    if _note_dropped(table.index, ~usable, f"without a value in {roles.sequence!r} or {roles.item!r}", notes):
        table = table[usable]
        sequences = sequences.take(usable)
        items = items.take(usable)
    times, ties = _read_order(table, roles.times, options)
    if times.format:
        options = options.model_copy(update={"time_format": times.format})
    sides = {
        name: side_column(table[need(table.columns, name, "the model uses it")], column, options, times.values)
        for name, column in columns.items()
        if name != TIME
    }
    users = None
    if roles.user:
        people = labels(table[roles.user])
        users = np.where(people.codes >= 0, people.keys(), sequences.keys())  # no user: the sequence is its own
    rows = LogRows(sequences, items, times, ties, users, sides, table.index)
    if not roles.times:
        return rows
    timeless = times.values == NO_TIME
    read = [roles.sequence, roles.item, *roles.times]
    again = duplicates(table, sequences.codes, items.codes, [times.values, *ties], read) & ~timeless
    rows = rows.drop(again, "logged twice", notes)
    return rows.drop(timeless[~again], "without a time", notes)


def without_strays(rows: LogRows, are_queries: bool, notes: list[str]) -> LogRows:
    """Drops the rows whose date lies far from all the others.

    An old history still wants an answer, so queries lose only placeholder dates, and never all their rows.
    """
    happened = rows.items.codes >= 0  # a coming event may lie as far ahead as the user likes
    if rows.times.clock != "date" or not happened.any():
        return rows
    strays = np.zeros(len(happened), bool)
    find_strays = placeholder_dates if are_queries else stray_dates
    strays[happened] = find_strays(rows.times.values[happened])
    if are_queries:
        strays &= np.isin(rows.sequences.codes, rows.sequences.codes[happened & ~strays])
    return rows.drop(strays, "with a stray time, far from all the others", notes)


def side_column(values: pd.Series, column: Column, options: DataOptions, event_times: np.ndarray) -> np.ndarray:
    """Reads a side column as `Events.columns` stores its kind. A missing time becomes the event's own."""
    match column.kind:
        case "categorical":
            return labels(values).keys()
        case "numeric":
            return numbers(values, options.decimal).astype(np.float32)
        case "vector":
            return vectors(values)
        case "time":
            times = read_times(values, options).values
            return np.where(times == NO_TIME, event_times, times)


def _notes_on_ids(name: str, ids: np.ndarray) -> list[str]:
    """A note if a program seems to have rewritten the ids as numbers. They stay as they are written."""
    if not len(ids):
        raise UsageError(f"The column {name!r} is empty.")
    if all(text.endswith(".0") for text in ids):
        return [f"The ids in {name!r} end in .0, like {ids[0]!r}. Other files must spell them so too."]
    rounded = [text for text in ids if "E+" in text and re.fullmatch(r"\d[.,]\d+E\+\d+", text)]
    if rounded:
        return [f"A spreadsheet seems to have rounded ids in {name!r}, such as {rounded[0]!r}."]
    return []


def _note_dropped(places: pd.Index, unusable: np.ndarray, reason: str, notes: list[str]) -> int:
    """Adds a note on the rows within the mask `unusable`, and returns their number. All rows is an error."""
    count = int(np.count_nonzero(unusable))
    if not count:
        return 0
    if count == len(places):
        raise UsageError(f"Every row is {reason}.")
    first = place_of(places[unusable].sort_values(), 0)
    noun = "rows" if count > 1 else "row"
    notes.append(f"Dropped {count:,} {noun} {reason}, the first on {first}.")
    return count


def _read_order(table: pd.DataFrame, names: list[str], options: DataOptions) -> tuple[Times, list[np.ndarray]]:
    """The times and their tie-breakers. A time of day after a date is added to it."""
    if not names:
        return Times(np.zeros(len(table), np.int64), "none"), []
    times = read_times(table[names[0]], options)
    ties = []
    for name in names[1:]:
        if times.clock == "date" and is_time_of_day(table[name]):
            within = times_of_day(table[name])
            missing = (times.values == NO_TIME) | (within == NO_TIME)
            times = times._replace(values=np.where(missing, NO_TIME, times.values + within))
            continue
        finer = read_times(table[name], options.model_copy(update={"time_unit": None}))
        if finer.clock == "date" and not options.time:  # a full timestamp beside its date
            times = finer
        else:
            ties.append(finer.values)
    return times, ties
