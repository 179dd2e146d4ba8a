"""Steps: the events of a sequence that happen together. Unless the goal says otherwise, each event is one.

The rows of a step stand in a pseudo-random order, so a step that is cut short is a fair sample of itself.
"""

from collections.abc import Iterable

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.options import TIE_BREAKER
from datamodules.utils import disk
from datamodules.utils.arrays import stable_order
from datamodules.utils.hashing import hash64

MAX_EVENTS_IN_REACH = 256
"""A reach that is counted in steps ends after so many events, or after as many as it has steps if that is more."""


def opens_step(offsets: np.ndarray, clocks: Iterable[np.ndarray]) -> np.ndarray:
    """Mask of the rows that begin a sequence, or differ from the row before in one of the `clocks`."""
    opens = np.zeros(offsets[-1] + 1, bool)
    opens[offsets] = True
    for values in clocks:
        opens[1:-1] |= values[1:] != values[:-1]
    return opens[:-1]


def step_starts(events: Events) -> np.ndarray:
    """Mask of each step's first row."""
    if not events.goal.steps:
        return disk.full(len(events), True, bool)

    def find(piece: Events) -> np.ndarray:
        return opens_step(piece.offsets, [piece.times, piece.columns.get(TIE_BREAKER, piece.times)])

    return events.piecewise(find)


def step_heads(events: Events) -> Events:
    """One event of each step."""
    return events.where(step_starts(events)) if events.goal.steps else events


def step_ages(events: Events) -> np.ndarray:
    """How many steps follow each event's own in its sequence."""
    if not events.goal.steps:
        return events.ages

    def count(piece: Events) -> np.ndarray:
        numbers = np.cumsum(step_starts(piece))
        return numbers[piece.last_rows[piece.owners]] - numbers

    return events.piecewise(count)


def step_sizes(events: Events) -> np.ndarray:
    """For each event, the number of events of its step."""

    def count(piece: Events) -> np.ndarray:
        sizes = np.diff(np.flatnonzero(step_starts(piece)), append=len(piece))
        return sizes.repeat(sizes)

    return events.piecewise(count)


def newest_steps(events: Events, limit: int) -> Events:
    """Each sequence cut to its newest steps."""
    if not events.goal.steps:
        return events.newest(limit)
    events = events.newest(max(limit, MAX_EVENTS_IN_REACH))
    return events.where(step_ages(events) < limit)


def previous_rows(events: Events) -> np.ndarray:
    """For each event, the last row of an earlier step of its sequence that has its item, or -1. For one piece."""
    rows = stable_order(events.items + 1).astype(np.int64)  # an unknown item has the code -1
    pairs = (events.owners * (events.n_items + 1) + events.items)[rows]
    steps = np.cumsum(step_starts(events))[rows]
    # In this order an item's events of one step are a run, and the row before the run is the one sought.
    opens_run = opens_step(np.array([0, len(rows)]), [pairs, steps])
    before = np.maximum.accumulate(np.where(opens_run, np.arange(len(rows)), 0)) - 1
    previous = np.empty_like(rows)
    is_repeat = (before >= 0) & (pairs[before] == pairs) & (events.items[rows] >= 0)  # unknown items are not one
    previous[rows] = np.where(is_repeat, rows[before], -1)
    return previous


def count_repeats(events: Events) -> np.ndarray:
    """For each sequence, the number of its targets whose item stands in an earlier step."""
    return events.piecewise(lambda piece: piece.count_each((previous_rows(piece) >= 0) & piece.is_target))


def neutral_order(starts: np.ndarray, item_keys: np.ndarray, times: np.ndarray, columns: Arrays) -> np.ndarray:
    """The rows, with those of each step in an order that their values alone decide, and that differs from step to step.

    `starts` masks each step's first row. The `columns` order the events of one item.
    """
    order = np.arange(len(starts))
    tied = np.flatnonzero(~starts | np.append(~starts[1:], False))
    if not len(tied):
        return order
    others = np.zeros(len(tied), np.int64)
    for _, values in sorted(columns.items()):
        bits = values[tied].view(f"u{values.itemsize}").reshape(len(tied), -1)
        for column in bits.T:
            others = hash64(others, column)
    order[tied] = tied[np.lexsort((others, hash64(item_keys[tied], times[tied]), np.cumsum(starts)[tied]))]
    return order
