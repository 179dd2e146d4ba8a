"""The trip features that are counted: a user's past, and how likely an item is in its season.

They are counted on the events given to `TripStatistics.of`, which are a fold's visible ones.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from datamodules.events import Arrays
from datamodules.network_inputs.trip_features import TripView
from datamodules.options import USER
from datamodules.utils import disk
from datamodules.utils.arrays import ABSENT, offsets_of, positions_in, prefixed, section
from datamodules.utils.hashing import hash64

COUNTING_FOLDS = 5


class TripStatistics:
    """The counts behind the users' pasts and the seasonal probabilities."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @classmethod
    def of(cls, trips: TripView, names: list[str]) -> Self:
        """Counts what the features `names` need."""
        arrays: dict[str, np.ndarray] = {}
        past_names = [name for name in names if name.startswith("past_")]
        if past_names:
            arrays |= prefixed("past", _running_totals(trips, past_names))
        probability_names = [name for name in names if name.startswith("p_")]
        if probability_names:
            arrays |= _probability_counts(trips, probability_names)
        return cls(arrays)

    def look_up(self, trips: TripView, name: str, out_of_fold: bool) -> np.ndarray:
        """The feature `name` for each event. `out_of_fold` is for the trips that were counted themselves."""
        if name.startswith("past_"):
            return self._past(trips, name)
        return self._surprise(trips, name, out_of_fold)

    def _past(self, trips: TripView, name: str) -> np.ndarray:
        """Totals over the user's trips that ended before this one began."""
        events = trips.events
        past = section("past", self.arrays)
        starts = np.minimum.reduceat(events.times, events.first_rows)
        # `order` holds the counted trips' sorted (user, end) keys, as `_running_totals` packs them.
        user_keys = positions_in(past["users"], events.traits[USER]) * (len(past["ends"]) + 1)
        first = np.searchsorted(past["order"], user_keys)
        last = np.searchsorted(past["order"], user_keys + np.searchsorted(past["ends"], starts))
        return np.repeat(past[name][last] - past[name][first], events.lengths)

    def _surprise(self, trips: TripView, name: str, out_of_fold: bool) -> np.ndarray:
        """Minus the log of the smoothed probability of each event's item.

        A training trip leaves its whole counting fold out. Leaving out only itself would show its own items.
        """
        folds = _counting_folds(trips)
        counts = {}
        for part, keys in _probability_keys(trips, name).items():
            table = section(f"{name}.{part}", self.arrays)
            rows = positions_in(table["keys"], keys)
            total = table["counts"][rows].sum(axis=1)
            count = total - table["counts"][rows, folds] if out_of_fold else total * (1 - 1 / COUNTING_FOLDS)
            counts[part] = np.where(rows == ABSENT, 0, count)
        return -np.log((counts["pairs"] + 0.1) / (counts["totals"] + 10))


def _counting_folds(trips: TripView) -> np.ndarray:
    """The counting fold of each event, which is that of its trip."""
    return hash64(trips.events.keys)[trips.events.owners] % COUNTING_FOLDS


def _probability_counts(trips: TripView, names: list[str]) -> dict[str, np.ndarray]:
    """The tables of `_count_by_fold`, for the numerator and the denominator of each probability."""
    tables: dict[str, np.ndarray] = {}
    for piece in trips.pieces():
        folds = _counting_folds(piece)
        for name in names:
            for part, keys in _probability_keys(piece, name).items():
                prefix = f"{name}.{part}"
                tables |= prefixed(prefix, _count_by_fold(keys, folds, section(prefix, tables)))
    return tables


def _count_by_fold(keys: np.ndarray, folds: np.ndarray, earlier: Arrays) -> dict[str, np.ndarray]:
    """The distinct keys, and their counts with a row a key and a column a fold, added to an `earlier` such table."""
    earlier_keys = earlier.get("keys", keys[:0])
    distinct, places = np.unique(np.concatenate([keys, earlier_keys]), return_inverse=True)
    cells = places[: len(keys)] * COUNTING_FOLDS + folds
    counts = np.bincount(cells, minlength=len(distinct) * COUNTING_FOLDS).reshape(-1, COUNTING_FOLDS)
    counts[places[len(keys) :]] += earlier.get("counts", 0)
    return {"keys": distinct, "counts": counts.astype(np.int32)}


def _probability_keys(trips: TripView, name: str) -> dict[str, np.ndarray]:
    """Each event's key for the numerator (condition and item) and for the denominator (condition alone)."""
    condition = trips.condition(name)
    return {"pairs": hash64(condition, trips.events.items), "totals": condition}


def _running_totals(trips: TripView, names: list[str]) -> dict[str, np.ndarray]:
    """Totals over all trips, ordered by user and then by end, so that a user's past is a difference of two."""
    events = trips.events
    users, user_codes = np.unique(events.traits[USER], return_inverse=True)
    ends, end_codes = np.unique(np.maximum.reduceat(events.times, events.first_rows), return_inverse=True)
    sort_keys = user_codes * (len(ends) + 1) + end_codes
    order = np.argsort(sort_keys, kind="stable")
    # Where each user's trips begin in `order`, and where the user's events would.
    trip_offsets = offsets_of(np.bincount(user_codes))
    event_offsets = offsets_of(events.lengths[order])[trip_offsets]

    def first_visits(values_of: Callable[[TripView], np.ndarray]) -> np.ndarray:
        """For each trip, how many values its user meets for the first time."""
        counts = []
        for some_users in disk.whole_sequences(event_offsets):
            chosen = order[trip_offsets[some_users.start] : trip_offsets[some_users.stop]]
            piece = TripView(events.take(chosen), trips.options)
            owners = piece.events.owners
            _, firsts = np.unique(hash64(values_of(piece), user_codes[chosen][owners]), return_index=True)
            counts.append(np.bincount(owners[firsts], minlength=len(chosen)))
        return np.concatenate(counts)

    amounts = {
        "past_events": lambda: events.lengths[order],
        "past_trips": lambda: np.ones_like(order),
        "past_items": lambda: first_visits(lambda piece: piece.events.items),
        "past_regions": lambda: first_visits(lambda piece: piece.region),
    }
    totals = {name: offsets_of(amounts[name]()) for name in names}
    return {"users": users, "ends": ends, "order": sort_keys[order], **totals}
