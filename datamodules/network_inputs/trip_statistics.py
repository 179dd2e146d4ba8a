"""The trip features that are counted: a user's past, and how likely an item is in its season.

They are counted on the events given to `TripStatistics.of`, which are a fold's visible ones.
"""

from typing import Self

import numpy as np

from datamodules.events import Arrays
from datamodules.network_inputs.trip_features import TripView
from datamodules.options import USER
from datamodules.utils.arrays import ABSENT, offsets_of, positions_in, prefixed, section
from datamodules.utils.hashing import hash64

COUNTING_FOLDS = 5


class TripStatistics:
    """The counts behind the users' pasts and the seasonal probabilities."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @classmethod
    def of(cls, trips: TripView, names: list[str]) -> Self:
        arrays: dict[str, np.ndarray] = {}
        if pasts := [name for name in names if name.startswith("past_")]:
            arrays |= prefixed("past", _running_totals(trips, pasts))
        for name in (name for name in names if name.startswith("p_")):
            folds = hash64(trips.events.keys)[trips.events.owners] % COUNTING_FOLDS
            for part, keys in zip(("pairs", "totals"), _probability_keys(trips, name), strict=True):
                distinct, inverse = np.unique(keys, return_inverse=True)
                counts = np.bincount(inverse * COUNTING_FOLDS + folds, minlength=len(distinct) * COUNTING_FOLDS)
                table = {"keys": distinct, "counts": counts.reshape(-1, COUNTING_FOLDS).astype(np.int32)}
                arrays |= prefixed(f"{name}.{part}", table)
        return cls(arrays)

    def look_up(self, trips: TripView, name: str, out_of_fold: bool) -> np.ndarray:
        return self._past(trips, name) if name.startswith("past_") else self._surprise(trips, name, out_of_fold)

    def _past(self, trips: TripView, name: str) -> np.ndarray:
        """Totals over the user's trips that ended before this one began."""
        events, past = trips.events, section("past", self.arrays)
        starts = np.minimum.reduceat(events.times, events.first_rows)
        base = positions_in(past["users"], events.traits[USER]) * (len(past["ends"]) + 1)
        first, last = np.searchsorted(past["order"], [base, base + np.searchsorted(past["ends"], starts)])
        return np.repeat(past[name][last] - past[name][first], events.lengths)

    def _surprise(self, trips: TripView, name: str, out_of_fold: bool) -> np.ndarray:
        """Minus the log of the smoothed probability of each event's item.

        A training trip leaves its whole counting fold out. Leaving out only itself would show its own items.
        """
        folds = hash64(trips.events.keys)[trips.events.owners] % COUNTING_FOLDS
        counts = []
        for part, keys in zip(("pairs", "totals"), _probability_keys(trips, name), strict=True):
            table = section(f"{name}.{part}", self.arrays)
            rows = positions_in(table["keys"], keys)
            total = table["counts"][rows].sum(axis=1)
            count = total - table["counts"][rows, folds] if out_of_fold else total * (1 - 1 / COUNTING_FOLDS)
            counts.append(np.where(rows == ABSENT, 0, count))
        return -np.log((counts[0] + 0.1) / (counts[1] + 10))


def _probability_keys(trips: TripView, name: str) -> tuple[np.ndarray, np.ndarray]:
    condition = trips.condition(name)
    return hash64(condition, trips.events.items), condition


def _running_totals(trips: TripView, names: list[str]) -> dict[str, np.ndarray]:
    """Totals over all trips, ordered by user and then by end, so that a user's past is a difference of two."""
    events = trips.events
    users, user = np.unique(events.traits[USER], return_inverse=True)
    ends, end = np.unique(np.maximum.reduceat(events.times, events.first_rows), return_inverse=True)
    place = user * (len(ends) + 1) + end
    order = np.argsort(place, kind="stable")
    ordered = TripView(events.take(order), trips.options)
    owners = ordered.events.owners

    def first_visits(values: np.ndarray) -> np.ndarray:
        firsts = np.unique(hash64(values, user[order][owners]), return_index=True)[1]
        return np.bincount(owners[firsts], minlength=len(order))

    amounts = {
        "past_events": lambda: ordered.events.lengths,
        "past_trips": lambda: np.ones_like(order),
        "past_items": lambda: first_visits(ordered.events.items),
        "past_regions": lambda: first_visits(ordered.region),
    }
    totals = {name: offsets_of(amounts[name]()) for name in names}
    return {"users": users, "ends": ends, "order": place[order], **totals}
