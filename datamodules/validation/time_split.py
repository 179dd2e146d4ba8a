"""The split that a live system faces: all from one moment on is held out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.clock import DAY
from datamodules.events import Events
from datamodules.steps import step_starts
from datamodules.utils import disk
from datamodules.utils.hashing import hash64
from datamodules.validation.folds import Fold, HeldOut
from datamodules.validation.openings import Openings
from datamodules.validation.samples import Sample

TIME_SHARE = 0.1
"""Of the events, the newest so many are held out by the time split."""
OUTSIZED_SHARE = 0.02
OUTSIZED_LENGTHS = 20
"""A sequence with that share of the events, and so many times the median length, has no say in the cut in time."""
BASKET_SIZE = 2
"""A log whose steps hold so many events on average is one of baskets, and not one with some ties."""


class _Choices(NamedTuple):
    """The sequences that are asked, and for every sequence the numbers of the openings that it may be asked at."""

    sequences: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray
    asks_at_cut: bool


def split_by_time(
    events: Events,
    sample: Sample = Sample(),  # noqa: B008
    cut: int | None = None,
    until: int | None = None,
    asks_at_cut: bool | None = None,
) -> Fold:
    """Holds out all from the cut on. Each sequence that goes on after it gives one seeded query.

    Baskets and windows are asked for as a shop would: of the sequences that it knows at the cut, what comes next.
    That is unless most queries are of sequences that began later, as sessions do, or `asks_at_cut` settles it.
    No query is asked from the time `until` on, but a window of targets may last beyond it.
    """
    cut = _cut_of(events) if cut is None else cut
    openings = Openings(events)
    sequences, firsts, stops, asks_at_cut = _choices(openings, cut, until, asks_at_cut)

    def draw_numbers(owners: np.ndarray) -> np.ndarray:
        return firsts[owners] + hash64(events.keys[owners], sample.seed) % (stops[owners] - firsts[owners])

    if asks_at_cut and events.goal.window is not None:
        held_out = sample.hold_out(events, sequences, disk.taken(_count_before(events, cut), sequences), since=cut)
    else:
        numbers = disk.taken(firsts, sequences) if asks_at_cut else disk.piecewise(draw_numbers, sequences)
        held_out = sample.hold_out(events, sequences, openings.positions(sequences, numbers))
    return replace(Fold.of(events_before(events, cut), held_out), cut=cut, asks_at_cut=asks_at_cut)


def count_queries(events: Events, cut: int, until: int, asks_at_cut: bool) -> int:
    """How many queries `split_by_time` has to draw its sample from. This copies no events."""
    return len(_choices(Openings(events), cut, until, asks_at_cut).sequences)


def events_before(events: Events, time: int) -> Events:
    """All before this time, without the sequences that begin later."""
    n_before = _count_before(events, time)
    begun = disk.rows_where(n_before)
    return events.take(begun, disk.taken(n_before, begun))


def _choices(openings: Openings, cut: int, until: int | None, asks_at_cut: bool | None) -> _Choices:
    events = openings.events
    window = events.goal.window

    def openings_before(time: int) -> np.ndarray:
        return openings.count_before(_count_before(events, time))

    n_before = _count_before(events, cut)
    firsts = openings.count_before(n_before)
    if window is None:
        stops = openings.counts if until is None else openings_before(until)
        stops_at_cut = stops
    else:  # a window must lie within the log, and hold a target
        too_late = last_window_start(events) + 1
        stops = openings_before(too_late if until is None else min(until, too_late))
        stops_at_cut = openings_before(cut + window)
    goes_on = stops > firsts
    returns = (n_before > 0) & (stops_at_cut > firsts)
    if asks_at_cut is None:
        asks_at_cut = bool(_asks_for_sets(events) and returns.sum() >= (goes_on & (n_before == 0)).sum())
    return _Choices(disk.rows_where(returns if asks_at_cut else goes_on), firsts, stops, asks_at_cut)


def hold_out_new(events: Events, is_new: np.ndarray, sample: Sample) -> HeldOut:
    """A query for each sequence that has new targets after all its old events: the first of them."""
    marked = replace(events, columns={"is_new": is_new})

    def ends_of_old(piece: Events) -> np.ndarray:
        return np.maximum.reduceat((piece.positions + 1) * ~piece.columns["is_new"], piece.first_rows)

    openings = Openings(events)
    firsts = openings.count_before(marked.piecewise(ends_of_old))
    sequences = disk.rows_where(openings.counts > firsts)
    return sample.hold_out(events, sequences, openings.positions(sequences, disk.taken(firsts, sequences)))


def _cut_of(events: Events) -> int:
    """The time at which the last tenth of the events begins, or the last whole window if that is earlier.

    One bot's burst must not be that tenth.
    """
    usual_length = disk.median(disk.piecewise(lambda lengths: lengths[lengths > 0], events.lengths))
    longest = max(OUTSIZED_SHARE * len(events), OUTSIZED_LENGTHS * usual_length)
    times = events.piecewise(lambda piece: piece.times[np.repeat(piece.lengths <= longest, piece.lengths)])
    first_after = min(int(len(times) * (1 - TIME_SHARE)), len(times) - 1)
    cut = disk.nth_lowest(times, first_after)
    return cut if events.goal.window is None else min(cut, last_window_start(events))


def last_window_start(events: Events) -> int:
    """The latest time from which the goal's window lies within the log.

    The log is taken to last to the end of its clock's last tick or, for a window of a week or more, of its last day.
    """
    window = events.goal.window or 0
    _, end = events.time_range
    tick = int(np.gcd.reduce(events.times))
    if events.schema.clock == "date" and window >= 7 * DAY:
        tick = max(tick, DAY)
    tick = min(tick, window) or 1
    return (end // tick + 1) * tick - window


def _count_before(events: Events, time: int) -> np.ndarray:
    """For each sequence, the number of its events before this time."""
    return events.piecewise(lambda piece: piece.count_each(piece.times < time))


def _asks_for_sets(events: Events) -> bool:
    """Whether the goal is a window, or the steps are baskets."""
    goal = events.goal
    return goal.window is not None or (goal.steps and len(events) >= BASKET_SIZE * step_starts(events).sum())
