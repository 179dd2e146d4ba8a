"""The built-in trip features: a value for every event, forwards or backwards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from datamodules.clock import DAY
from datamodules.events import Events
from datamodules.network_inputs.options import InputOptions
from datamodules.options import TIME, USER
from datamodules.utils.hashing import hash64
from datamodules.vocabulary import NO_ITEM

# Stand-ins for the options' `end_column` and `region_column` among a recipe's inputs.
END = "<end>"
REGION = "<region>"


@dataclass(frozen=True, eq=False)
class TripView:
    """Events with the calendar and region values that the trip features are computed from, one for each event."""

    events: Events
    options: InputOptions

    def pieces(self) -> Iterator["TripView"]:
        """The same trips, as many at a time as fit in memory."""
        return (TripView(piece, self.options) for piece in self.events.pieces())

    @cached_property
    def day(self) -> np.ndarray:
        return self.events.times // DAY

    @cached_property
    def end_day(self) -> np.ndarray:
        return self.events.columns[self.options.end_column] // DAY

    @cached_property
    def month(self) -> np.ndarray:
        """From 0, for January."""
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
        first_rows = np.arange(len(values)) - positions
        return np.where(positions > 0, values[first_rows], NO_ITEM)

    def gap(self) -> np.ndarray:
        """The days from the end of the previous stay to this one, or -1 at a trip's first stop."""
        return np.where(self.events.positions > 0, self.day - np.roll(self.end_day, 1), -1)

    def condition(self, name: str) -> np.ndarray:
        """A key for what the probability feature `name` is conditioned on."""
        period = self.month if "month" in name else self.week
        region = self.region if name.endswith("region") else np.zeros_like(period)
        return hash64(region, period)


def weekday(day: np.ndarray) -> np.ndarray:
    """From 0, for Monday. Days count from 1970-01-01, a Thursday."""
    return (day + 3) % 7


class Recipe(NamedTuple):
    """How one built-in feature is made. It is on wherever a log has the columns `inputs`."""

    kind: Literal["categorical", "count", "numeric", "item"]
    inputs: tuple[str, ...]
    compute: Callable[[TripView], np.ndarray] | None = None
    """None for the features that `TripStatistics` looks up."""
    role: Literal["inputs", "item", "earlier items"] = "inputs"
    """`inputs`: known before the event if all its inputs are. `item`: hidden with the event's item.
    `earlier items`: repeats another event's item, so it is off wherever that event could be masked."""
    needs_every_stop: bool = False
    """It counts a trip's stops, so a history must keep even those whose items are unknown."""

    @classmethod
    def of_column(cls, kind: Literal["categorical", "count"], name: str) -> Self:
        """The feature that is just this column."""
        return cls(kind, (name,), lambda trips: trips.column(name))


STOP_RECIPES = {
    "weekday": Recipe("categorical", (TIME,), lambda trips: weekday(trips.day)),
    "week": Recipe("categorical", (TIME,), lambda trips: trips.week),
    "month": Recipe("categorical", (TIME,), lambda trips: trips.month),
    "weekend": Recipe("categorical", (TIME,), lambda trips: weekday(trips.day) // 5),
    "season": Recipe("categorical", (TIME,), lambda trips: trips.month // 3),
    "end_weekday": Recipe("categorical", (END,), lambda trips: weekday(trips.end_day)),
    "nights": Recipe("count", (TIME, END), lambda trips: trips.end_day - trips.day),
    "gap": Recipe("count", (TIME, END), TripView.gap),
    "position": Recipe("count", (), lambda trips: trips.events.positions),
    "first_item": Recipe("item", (), lambda trips: trips.first(trips.events.items), "earlier items"),
    "region": Recipe("categorical", (REGION,), lambda trips: trips.region, "item"),
    "first_region": Recipe("categorical", (REGION,), lambda trips: trips.first(trips.region), "earlier items"),
}
"""They are computed from a stop and its own trip."""
COUNTED_RECIPES = {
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
    """The names of the columns that a recipe reads, with END and REGION resolved."""
    columns = {END: options.end_column, REGION: options.region_column}
    return [columns.get(name, name) for name in recipe.inputs]
