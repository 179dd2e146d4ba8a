"""One pass over a table's events, which turns their ids, times and side columns into arrays."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.logs.ids import GrowingTexts, ids_in, notes_on
from datamodules.logs.marks import Marks
from datamodules.logs.rows import LogRows, Places, dropped
from datamodules.options import Column, DataOptions
from datamodules.tables.column_roles import Roles
from datamodules.tables.part import as_column
from datamodules.tables.time_scales import NO_TIME, Times
from datamodules.tables.times import is_time_of_day, read_times, times_of_day
from datamodules.tables.values import Labels, bad_cell, labels, numbers, place_of, vectors
from datamodules.utils.arrays import prefixed, section
from datamodules.utils.disk import GrowingArray
from datamodules.utils.hashing import keys_of
from datamodules.utils.threads import side_by_side


@dataclass
class _Tally:
    """The rows that were dropped for one reason."""

    n_rows: int = 0
    n_dropped: int = 0
    first_place: str = ""


class SideColumn(NamedTuple):
    """A column that the model uses."""

    name: str
    """As the table spells it."""
    column: Column
    width: int | None = None
    """Of a vector."""


class Scan:
    """Is handed a table's pieces in order, and then gives the rows that have an id and a time."""

    def __init__(
        self,
        roles: Roles,
        options: DataOptions,
        sides: Mapping[str, SideColumn],
        marks: Marks,
        no_items: frozenset[str],
        reads_coming_events: bool,
    ) -> None:
        """`no_items` are the texts that name no item. A row without one is kept if it may be a coming event."""
        self.roles = roles
        self.options = options
        self.sides = sides
        self.marks = marks
        self.no_items = no_items
        self.reads_coming_events = reads_coming_events
        self._arrays: dict[str, GrowingArray] = defaultdict(GrowingArray)
        self._sequence_ids = GrowingTexts()
        self._item_ids: list[np.ndarray] = []
        """Those that each piece was the first to have."""
        self._item_keys = pd.Index([], np.int64)
        self._clock = Times(np.array([], np.int64), "none")
        """How the times are read."""
        self._is_clock_settled = False
        self._adds_to_date: dict[str, bool] = {}
        """Of each further time column: whether it holds the time of day."""
        self._piece_starts: list[int] = []
        self._units: list[str] = []
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)

    def add(self, piece: pd.DataFrame) -> None:
        roles = self.roles
        origins = self._note_places(piece.index)
        sequences, items = side_by_side(
            lambda: ids_in(piece, roles.sequence), lambda: ids_in(piece, [roles.item], self.no_items)
        )
        has_ids = (sequences.codes >= 0) & ((items.codes >= 0) | self.reads_coming_events)
        id_columns = " or ".join(map(repr, [*roles.sequence, roles.item]))
        self._tally(piece.index, ~has_ids, f"without a value in {id_columns}")
        if not has_ids.any():
            return
        rows = slice(None) if has_ids.all() else has_ids
        piece = piece[rows]
        sequences = Labels(sequences.codes[rows], sequences.texts)

        keys, (times, ties) = side_by_side(sequences.keys, lambda: self._read_order(piece))
        arrays = {
            "origins": origins[rows],
            "keys": keys,
            "sequences": sequences.codes + np.int64(len(self._sequence_ids)),
            "items": self._codes_of(items.texts)[items.codes[rows]],
            "times": times,
            **{f"ties.{number}": values for number, values in enumerate(ties)},
        }
        self._sequence_ids.append(pa.array(sequences.texts, pa.large_string()))
        if roles.user:
            people = ids_in(piece, [roles.user])
            arrays["users"] = np.where(people.codes >= 0, people.keys(), keys)  # else the sequence is its own
        for name, side in self.sides.items():
            arrays[f"columns.{name}"] = side_column(piece[side.name], side.column, self.options, times, side.width)
        arrays |= prefixed("columns", self.marks.of(piece, happened=items.codes[rows] >= 0))

        timeless = times == NO_TIME
        self._tally(piece.index, timeless, "without a time")
        for name, values in arrays.items():
            self._arrays[name].append(values[~timeless] if timeless.any() else values)

    def finish(self, notes: list[str]) -> LogRows:
        roles = self.roles
        drops = [
            dropped(tally.n_dropped, tally.n_rows, reason, tally.first_place)
            for reason, tally in self._tallies.items()
            if tally.n_dropped
        ]
        if not len(self._item_keys):
            raise UsageError("No row has an item.")
        arrays = {name: array.finish() for name, array in self._arrays.items()}
        sequence_ids = self._sequence_ids.finish()
        item_ids = np.concatenate(self._item_ids)
        notes += notes_on(roles.sequence[-1], pd.Series(as_column(sequence_ids[:100_000])))
        notes += notes_on(roles.item, pd.Series(item_ids, dtype=str))
        notes += drops
        return LogRows(
            keys=arrays["keys"],
            sequences=arrays["sequences"],
            items=arrays["items"],
            times=self._clock._replace(values=arrays["times"]),
            ties=list(section("ties", arrays).values()),
            users=arrays.get("users"),
            columns=section("columns", arrays),
            origins=arrays["origins"],
            sequence_ids=sequence_ids,
            item_ids=item_ids,
            item_keys=self._item_keys.to_numpy(),
            places=Places(arrays["places"], self._piece_starts, self._units),
        )

    def _note_places(self, index: pd.Index) -> np.ndarray:
        """Keeps where these rows stand, and returns their origins."""
        places = self._arrays["places"]
        start = len(places)
        self._piece_starts.append(start)
        self._units.append(index.name)
        places.append(index.to_numpy())
        return np.arange(start, len(places))

    def _tally(self, index: pd.Index, unusable: np.ndarray, reason: str) -> None:
        tally = self._tallies[reason]
        if unusable.any() and not tally.n_dropped:
            tally.first_place = place_of(index, int(unusable.argmax()))
        tally.n_rows += len(index)
        tally.n_dropped += int(np.count_nonzero(unusable))

    def _codes_of(self, ids: np.ndarray) -> np.ndarray:
        """Each id's code, which a new one gets now, and then -1 for a missing id."""
        keys = keys_of(ids)
        codes = self._item_keys.get_indexer(keys)
        is_new = codes < 0
        if is_new.any():
            codes[is_new] = len(self._item_keys) + np.arange(is_new.sum())
            self._item_keys = self._item_keys.append(pd.Index(keys[is_new]))
            self._item_ids.append(ids[is_new])
        return np.append(codes, -1).astype(np.int32)

    def _read_order(self, piece: pd.DataFrame) -> tuple[np.ndarray, list[np.ndarray]]:
        """The times and their tie-breakers. A time of day after a date is added to it."""
        if not self.roles.times:
            return np.zeros(len(piece), np.int64), []
        first, *finer = self.roles.times
        times = self._read_times(piece[first])
        ties = []
        for name in finer:
            if name not in self._adds_to_date:
                self._adds_to_date[name] = self._clock.clock == "date" and is_time_of_day(piece[name])
            if self._adds_to_date[name]:
                within = times_of_day(piece[name])
                times = np.where((times == NO_TIME) | (within == NO_TIME), NO_TIME, times + within)
            else:
                ties.append(read_times(piece[name], self.options.model_copy(update={"time_unit": None})).values)
        return times, ties

    def _read_times(self, column: pd.Series) -> np.ndarray:
        """Reads the times, which must be of the kind that the earlier pieces had."""
        times = read_times(column, self.options)
        is_telling = times.clock == "date" or bool((times.values > 0).any())  # 0 and -1 stand among dates too
        if not self._is_clock_settled:
            self._clock = times._replace(values=self._clock.values)
            self._is_clock_settled = is_telling
            if is_telling and times.clock == "counter":
                self.options = self.options.model_copy(update={"time_unit": times.unit})
        elif is_telling and times.clock != self._clock.clock:
            raise bad_cell(column, times.values != NO_TIME, "is another kind of time than those before. Use one kind.")
        return times.values


def side_column(
    values: pd.Series, column: Column, options: DataOptions, event_times: np.ndarray, width: int | None = None
) -> np.ndarray:
    """Reads a side column as `Events.columns` stores its kind. A missing time becomes the event's own."""
    match column.kind:
        case "categorical":
            return labels(values).keys()
        case "numeric":
            return numbers(values, options.decimal).astype(np.float32)
        case "vector":
            return vectors(values, width)
        case "time":
            times = read_times(values, options).values
            return np.where(times == NO_TIME, event_times, times)
