"""Where a log's goal lets a query be asked, and what answers it there."""

from functools import cached_property

import numpy as np
import pandas as pd

from datamodules.events import Events, Queries
from datamodules.options import ITEM_KEY, TIME
from datamodules.steps import step_starts
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of, spans
from datamodules.utils.hashing import hash64
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import HeldOut


class Openings:
    """The steps that can be asked for: each holds a target, and has an earlier step for its history.

    Those of a sequence are numbered from 0, oldest first.
    """

    def __init__(self, events: Events) -> None:
        self.events = events
        is_every_event = not (events.goal.steps or events.goal.target)
        self._is_opening = None if is_every_event else events.piecewise(_opening_mask)
        """None spares the plain goal, whose openings are all events but the first, two arrays as long as the log."""

    @cached_property
    def counts(self) -> np.ndarray:
        """For each sequence, how many it has."""
        return self.count_before(self.events.lengths)

    def count_before(self, positions: np.ndarray) -> np.ndarray:
        """For each sequence, how many stand before its entry of `positions`."""
        if self._is_opening is None:
            return disk.piecewise(lambda ends: np.maximum(ends - 1, 0), positions)
        rows = disk.piecewise(np.add, self.events.first_rows, positions)
        return disk.piecewise(np.subtract, disk.places_in(self._rows, rows), self._first_entries)

    def positions(self, sequences: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Where the openings with these numbers stand in these sequences."""

        def find(owners: np.ndarray, own_numbers: np.ndarray) -> np.ndarray:
            if self._is_opening is None:
                return own_numbers + 1
            return self._rows[self._first_entries[owners] + own_numbers] - self.events.offsets[owners]

        return disk.piecewise(find, sequences, numbers)

    @cached_property
    def last_numbers(self) -> np.ndarray:
        """For each sequence, the opening whose targets run to its very last one. It is -1 if it has none."""
        window = self.events.goal.window
        last = disk.piecewise(lambda counts: counts - 1, self.counts)
        if window is None:
            return last

        def count_earlier(piece: Events) -> np.ndarray:
            ends = np.full(piece.n_sequences, piece.times.min(initial=0))
            np.maximum.at(ends, piece.owners[piece.is_target], piece.times[piece.is_target])
            return piece.count_each(ends[piece.owners] - piece.times >= window)

        return disk.piecewise(np.minimum, self.count_before(self.events.piecewise(count_earlier)), last)

    @cached_property
    def _rows(self) -> np.ndarray:
        assert self._is_opening is not None
        return disk.rows_where(self._is_opening)

    @cached_property
    def _first_entries(self) -> np.ndarray:
        """For each sequence, where its own begin in `_rows`."""
        return disk.places_in(self._rows, self.events.first_rows)


def hold_out(events: Events, sequences: np.ndarray, positions: np.ndarray, since: int | None = None) -> HeldOut:
    """A query at a position of each sequence, with the events before it as the history.

    A window begins at the time `since`, or else with the event at that position.
    """
    starts = _rows_at(events, sequences, positions)
    times = disk.taken(events.times, starts) if since is None else np.full(len(sequences), since)
    coming = events.known_of(starts)
    if TIME in coming:
        coming[TIME] = times
    rows = target_rows(events, sequences, positions, since)
    targets = rows.with_values(disk.taken(events.items, rows.values))
    return HeldOut(Queries(events.take(sequences, positions), coming), targets, times=times)


def target_rows(events: Events, sequences: np.ndarray, positions: np.ndarray, since: int | None = None) -> Ragged:
    """For each query of `hold_out`, a row of the events for each of its distinct target items."""
    starts = _rows_at(events, sequences, positions)
    if not events.goal.has_sets:
        return Ragged.singles(starts)
    lengths = disk.piecewise(lambda owners, steps: events.lengths[owners] - steps, sequences, positions)
    pieces = disk.whole_sequences(offsets_of(lengths))
    return Ragged.join(_distinct_targets(events, sequences[at], starts[at], lengths[at], since) for at in pieces)


def _rows_at(events: Events, sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return disk.piecewise(lambda owners, steps: events.offsets[owners] + steps, sequences, positions)


def _distinct_targets(
    events: Events, sequences: np.ndarray, starts: np.ndarray, lengths: np.ndarray, since: int | None
) -> Ragged:
    """`target_rows`, where the rest of each query's sequence has these first rows and lengths."""
    rows = spans(starts, lengths)
    rest = events.gather(sequences, rows, lengths)
    if events.goal.window is None:
        is_asked = rest.running_sums(step_starts(rest)) == 1
    else:
        beginnings = events.times[starts].repeat(lengths) if since is None else since
        is_asked = rest.times - beginnings < events.goal.window
    chosen = np.flatnonzero(is_asked & rest.is_target)
    owners = rest.owners[chosen]
    identities = rest.columns.get(ITEM_KEY, rest.items)[chosen]
    is_first = ~pd.Index(hash64(hash64(identities), owners)).duplicated()
    return Ragged.of(rows[chosen[is_first]], np.bincount(owners[is_first], minlength=len(sequences)))


def _opening_mask(events: Events) -> np.ndarray:
    """Mask of the first row of each opening. For one piece."""
    mask = np.zeros(len(events), bool)
    starts = np.flatnonzero(step_starts(events))
    mask[starts] = np.logical_or.reduceat(events.is_target, starts)
    return mask & (events.positions > 0)
