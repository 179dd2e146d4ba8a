"""Random logs for every goal, and what their steps and targets are in plain Python."""

from itertools import groupby, pairwise

import numpy as np

from datamodules.clock import SECOND
from datamodules.events import Events, Schema
from datamodules.goal import Goal
from datamodules.options import IS_TARGET, TIE_BREAKER, TIME, Column
from datamodules.utils.arrays import offsets_of

ROW = "row"
"""A column that numbers the events, by which they are known in any part of the log."""
GOALS = {
    "+".join(name for name, is_on in (("steps", steps), ("window", window), ("target", target)) if is_on)
    or "event": Goal(steps=steps, window=window, target=target)
    for steps in (False, True)
    for window in (None, 6 * SECOND)
    for target in ((), ("event=buy",))
}


def random_log(goal, seed, n_sequences=60, most_steps=9, largest_step=5):
    """Its first and last sequence are empty. Odd seeds give tie-breakers."""
    random = np.random.default_rng(seed)
    sequences = []
    for n_steps in [0, *random.integers(most_steps, size=n_sequences), 0]:
        times = np.sort(random.choice(60, n_steps, replace=False))
        sizes = random.integers(1, largest_step + 1 if goal.steps else 2, n_steps)
        sequences.append(sorted((time, random.integers(2)) for time in times.repeat(sizes)))
    times, ties = np.array([event for own in sequences for event in own], np.int64).T
    columns = {ROW: np.arange(len(times))}
    if goal.target:
        columns[IS_TARGET] = random.random(len(times)) < 0.4
    if goal.steps and seed % 2:
        columns[TIE_BREAKER] = ties
    schema = Schema(n_items=12, clock="counter", goal=goal, columns={TIME: Column(kind="time", known=True)})
    items = random.integers(12, size=len(times)).astype(np.int32)
    offsets = offsets_of(np.array([len(own) for own in sequences]))
    return Events(schema, items, times * SECOND, offsets, np.arange(len(sequences)), columns)


def split_rows(values, offsets):
    return [values[start:stop].tolist() for start, stop in pairwise(offsets)]


def as_lists(ragged):
    return split_rows(ragged.values, ragged.offsets)


def steps_of(events):
    """For each sequence its steps, each a list of rows."""
    ties = events.columns.get(TIE_BREAKER, events.times)

    def moment(row):
        return (events.times[row], ties[row]) if events.goal.steps else row

    return [[list(step) for _, step in groupby(range(*bounds), moment)] for bounds in pairwise(events.offsets)]


def openings_of(events):
    """For each sequence, the first row of every later step that holds a target."""
    return [[step[0] for step in steps[1:] if events.is_target[step].any()] for steps in steps_of(events)]


def asked_rows(events, steps, start, since=None):
    """The rows that a query at the row `start` asks about, evidence too. `steps` are those of its sequence."""
    coming = [step for step in steps if step[0] >= start]
    assert coming[0][0] == start, "the history ends within a step"
    if events.goal.window is None:
        return coming[0]
    end = (events.times[start] if since is None else since) + events.goal.window
    return [row for step in coming for row in step if events.times[row] < end]


def targets_among(events, rows):
    return sorted({events.items[row] for row in rows if events.is_target[row]})
