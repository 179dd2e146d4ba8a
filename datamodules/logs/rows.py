"""A log's events as parallel arrays, on their way from a table to `Events`."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.events import Arrays
from datamodules.tables.database import sorted_order
from datamodules.tables.time_scales import Times
from datamodules.tables.values import place_of
from datamodules.utils import disk
from datamodules.utils.threads import side_by_side


class Places(NamedTuple):
    """Where each of a table's events stands."""

    numbers: np.ndarray
    """Of its line or row."""
    starts: list[int]
    """The first event of each piece of the table."""
    units: list[str]
    """The name of each piece's index, such as `line of b.csv`."""

    def of(self, origin: int) -> str:
        unit = self.units[bisect_right(self.starts, origin) - 1]
        return place_of(pd.Index([self.numbers[origin]], name=unit), 0)


@dataclass(frozen=True)
class LogRows:
    """An entry of each array for each event. Long ones are mapped from disk."""

    keys: np.ndarray
    """Of the sequences' ids."""
    sequences: np.ndarray
    """Indices into `sequence_ids`, which may hold an id more than once."""
    items: np.ndarray
    """Indices into `item_ids`. A row with -1 is its sequence's coming event."""
    times: Times
    ties: list[np.ndarray]
    """What orders events of equal time, before the rows' order does."""
    users: np.ndarray | None
    columns: Arrays
    origins: np.ndarray
    """Each row's index among the table's events."""

    sequence_ids: pa.LargeStringArray
    item_ids: np.ndarray
    item_keys: np.ndarray
    places: Places

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: np.ndarray) -> "LogRows":
        own = [self.keys, self.sequences, self.items, self.times.values, self.origins]
        arrays = [*own, *self.ties, *self.columns.values(), *([] if self.users is None else [self.users])]
        taken = iter(side_by_side(*(partial(disk.taken, values, rows) for values in arrays)))
        return replace(
            self,
            keys=next(taken),
            sequences=next(taken),
            items=next(taken),
            times=self.times._replace(values=next(taken)),
            origins=next(taken),
            ties=[next(taken) for _ in self.ties],
            columns={name: next(taken) for name in self.columns},
            users=next(taken, None),
        )

    def in_order(self) -> "LogRows":
        """Sequences sorted by key, events by time, and ties by row."""
        times = [] if self.times.clock == "none" else [self.times.values, *self.ties]
        return self.take(sorted_order([self.keys, *times]))

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each sequence starts, and then the number of rows. They must be in order."""

        def bounds() -> Iterator[np.ndarray]:
            yield np.zeros(1, np.int64)
            for piece in disk.pieces(len(self) - 1):
                yield piece.start + 1 + np.flatnonzero(np.diff(self.keys[piece.start : piece.stop + 1]))
            yield np.array([len(self)])

        return disk.joined(bounds())

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The rows of some whole sequences at a time, with those sequences' offsets within the piece."""
        for sequences in disk.whole_sequences(self.offsets):
            offsets = self.offsets[sequences.start : sequences.stop + 1]
            yield slice(offsets[0], offsets[-1]), offsets - offsets[0]

    def drop(self, unusable: np.ndarray, reason: str, notes: list[str]) -> "LogRows":
        """The rows outside the mask `unusable`. A note says how many were dropped, and why."""
        if not unusable.any():
            return self
        first = self.origins.min(where=unusable, initial=np.iinfo(np.int64).max)
        notes.append(dropped(int(unusable.sum()), len(self), reason, self.places.of(first)))
        return self.take(disk.rows_where(disk.piecewise(np.logical_not, unusable)))


def dropped(count: int, n_rows: int, reason: str, first_place: str) -> str:
    """The note on rows that were dropped. All rows is an error."""
    if count == n_rows:
        raise UsageError(f"Every row is {reason}.")
    noun = "rows" if count > 1 else "row"
    return f"Dropped {count:,} {noun} {reason}, the first on {first_place}."
