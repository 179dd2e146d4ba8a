"""The built-in trip features: a value for every event, forwards or backwards.

Whatever is counted is counted on the events given to `TripStatistics.of`, which are a fold's visible ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from datamodules.events import Arrays, Events, offsets_of, prefixed, section
from datamodules.input_options import InputOptions
from datamodules.options import TIME, USER
from datamodules.splits import TRIP_LENGTH
from datamodules.vocabulary import UNKNOWN, positions_in, scramble

DAY = 86_400 * 10**9
COUNTING_FOLDS = 5
END, REGION = "<end>", "<region>"


@dataclass(frozen=True, eq=False)
class Trips:
    """Events, seen through the columns that the options name."""

    events: Events
    options: InputOptions

    @cached_property
    def day(self) -> np.ndarray:
        return self.events.times // DAY

    @cached_property
    def end_day(self) -> np.ndarray:
        return self.events.columns[self.options.end_column] // DAY

    @cached_property
    def month(self) -> np.ndarray:
        return self.day.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12

    @cached_property
    def week(self) -> np.ndarray:
        """The ISO week, from 0: a week belongs to the year of its Thursday."""
        thursday = (self.day - weekday(self.day) + 3).astype("datetime64[D]")
        return (thursday - thursday.astype("datetime64[Y]")).astype(np.int64) // 7

    @property
    def region(self) -> np.ndarray:
        return self.events.columns[self.options.region_column]

    def column(self, name: str) -> np.ndarray:
        return self.events.columns[name]

    def first(self, values: np.ndarray) -> np.ndarray:
        """The value at the trip's first stop, for every later stop."""
        positions = self.events.positions
        return np.where(positions > 0, values[np.arange(len(values)) - positions], UNKNOWN)

    def gap(self) -> np.ndarray:
        return np.where(self.events.positions > 0, self.day - np.roll(self.end_day, 1), -1)

    def condition(self, name: str) -> np.ndarray:
        """A key for what the probability feature `name` is conditioned on."""
        period = self.month if "month" in name else self.week
        return scramble(self.region if name.endswith("region") else np.zeros_like(period), period)


def weekday(day: np.ndarray) -> np.ndarray:
    return (day + 3) % 7


class Recipe(NamedTuple):
    kind: Literal["categorical", "count", "numeric", "item"]
    inputs: tuple[str, ...]
    compute: Callable[[Trips], np.ndarray] | None = None
    """None for the features that `TripStatistics` looks up."""
    role: Literal["inputs", "item", "earlier items"] = "inputs"
    """`inputs`: known before the event if all its inputs are. `item`: hidden with the event's item.
    `earlier items`: repeats another event's item, so it is off wherever that event could be masked."""


RECIPES = {
    "weekday": Recipe("categorical", (TIME,), lambda trips: weekday(trips.day)),
    "week": Recipe("categorical", (TIME,), lambda trips: trips.week),
    "month": Recipe("categorical", (TIME,), lambda trips: trips.month),
    "weekend": Recipe("categorical", (TIME,), lambda trips: weekday(trips.day) // 5),
    "season": Recipe("categorical", (TIME,), lambda trips: trips.month // 3),
    "end_weekday": Recipe("categorical", (END,), lambda trips: weekday(trips.end_day)),
    "nights": Recipe("count", (TIME, END), lambda trips: trips.end_day - trips.day),
    "gap": Recipe("count", (TIME, END), Trips.gap),
    "position": Recipe("count", (), lambda trips: trips.events.positions),
    "first_item": Recipe("item", (), lambda trips: trips.first(trips.events.items), "earlier items"),
    "region": Recipe("categorical", (REGION,), lambda trips: trips.region, "item"),
    "first_region": Recipe("categorical", (REGION,), lambda trips: trips.first(trips.region), "earlier items"),
    "trip_length": Recipe("count", (TRIP_LENGTH,), lambda trips: trips.column(TRIP_LENGTH)),
    "remaining": Recipe("count", (TRIP_LENGTH,), lambda trips: trips.column(TRIP_LENGTH) - 1 - trips.events.positions),
    "trip_days": Recipe("count", ("trip_days",), lambda trips: trips.column("trip_days")),
    "device_class": Recipe("categorical", ("device_class",), lambda trips: trips.column("device_class")),
    "affiliate_id": Recipe("categorical", ("affiliate_id",), lambda trips: trips.column("affiliate_id")),
    "booker_country": Recipe("categorical", ("booker_country",), lambda trips: trips.column("booker_country")),
    "past_events": Recipe("count", (TIME, USER)),
    "past_trips": Recipe("count", (TIME, USER)),
    "past_items": Recipe("count", (TIME, USER)),
    "past_regions": Recipe("count", (TIME, USER, REGION)),
    "p_month": Recipe("numeric", (TIME,), role="item"),
    "p_month_region": Recipe("numeric", (TIME, REGION), role="item"),
    "p_week": Recipe("numeric", (TIME,), role="item"),
    "p_week_region": Recipe("numeric", (TIME, REGION), role="item"),
}


def inputs_of(recipe: Recipe, options: InputOptions) -> list[str]:
    return [{END: options.end_column, REGION: options.region_column}.get(name, name) for name in recipe.inputs]


class TripStatistics:
    """The counts behind the users' pasts and the seasonal probabilities."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @classmethod
    def of(cls, trips: Trips, names: list[str]) -> Self:
        arrays: dict[str, np.ndarray] = {}
        if pasts := [name for name in names if name.startswith("past_")]:
            arrays |= prefixed("past", _running_totals(trips, pasts))
        for name in (name for name in names if name.startswith("p_")):
            folds = scramble(trips.events.keys)[trips.events.owners] % COUNTING_FOLDS
            for part, keys in zip(("pairs", "totals"), _probability_keys(trips, name), strict=True):
                distinct, inverse = np.unique(keys, return_inverse=True)
                counts = np.bincount(inverse * COUNTING_FOLDS + folds, minlength=len(distinct) * COUNTING_FOLDS)
                table = {"keys": distinct, "counts": counts.reshape(-1, COUNTING_FOLDS).astype(np.int32)}
                arrays |= prefixed(f"{name}.{part}", table)
        return cls(arrays)

    def look_up(self, trips: Trips, name: str, out_of_fold: bool) -> np.ndarray:
        return self._past(trips, name) if name.startswith("past_") else self._surprise(trips, name, out_of_fold)

    def _past(self, trips: Trips, name: str) -> np.ndarray:
        """Totals over the user's trips that ended before this one began."""
        events, past = trips.events, section("past", self.arrays)
        starts = np.minimum.reduceat(events.times, events.offsets[:-1])
        base = positions_in(past["users"], events.traits[USER]) * (len(past["ends"]) + 1)
        first, last = np.searchsorted(past["order"], [base, base + np.searchsorted(past["ends"], starts)])
        return np.repeat(past[name][last] - past[name][first], events.lengths)

    def _surprise(self, trips: Trips, name: str, out_of_fold: bool) -> np.ndarray:
        """Minus the log of the smoothed probability of each event's item.

        A training trip leaves its whole counting fold out. Leaving out only itself would show its own items.
        """
        folds = scramble(trips.events.keys)[trips.events.owners] % COUNTING_FOLDS
        counts = []
        for part, keys in zip(("pairs", "totals"), _probability_keys(trips, name), strict=True):
            table = section(f"{name}.{part}", self.arrays)
            rows = positions_in(table["keys"], keys)
            total = table["counts"][rows].sum(axis=1)
            count = total - table["counts"][rows, folds] if out_of_fold else total * (1 - 1 / COUNTING_FOLDS)
            counts.append(np.where(rows == UNKNOWN, 0, count))
        return -np.log((counts[0] + 0.1) / (counts[1] + 10))


def _probability_keys(trips: Trips, name: str) -> tuple[np.ndarray, np.ndarray]:
    condition = trips.condition(name)
    return scramble(condition, trips.events.items), condition


def _running_totals(trips: Trips, names: list[str]) -> dict[str, np.ndarray]:
    """Totals over all trips, ordered by user and then by end, so that a user's past is a difference of two."""
    events = trips.events
    users, user = np.unique(events.traits[USER], return_inverse=True)
    ends, end = np.unique(np.maximum.reduceat(events.times, events.offsets[:-1]), return_inverse=True)
    place = user * (len(ends) + 1) + end
    order = np.argsort(place, kind="stable")
    ordered = Trips(events.take(order), trips.options)
    owners = ordered.events.owners

    def first_visits(values: np.ndarray) -> np.ndarray:
        firsts = np.unique(scramble(values, user[order][owners]), return_index=True)[1]
        return np.bincount(owners[firsts], minlength=len(order))

    amounts = {
        "past_events": lambda: ordered.events.lengths,
        "past_trips": lambda: np.ones_like(order),
        "past_items": lambda: first_visits(ordered.events.items),
        "past_regions": lambda: first_visits(ordered.region),
    }
    totals = {name: offsets_of(amounts[name]()) for name in names}
    return {"users": users, "ends": ends, "order": place[order], **totals}
