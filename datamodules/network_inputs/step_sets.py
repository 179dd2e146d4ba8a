"""A network's slots as sets: the events that each step holds, and the targets that it is asked for."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from datamodules.events import Events
from datamodules.kinds import kinds_of
from datamodules.steps import MAX_EVENTS_IN_REACH, step_heads, step_starts
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of, spans
from datamodules.utils.threads import kernel

MAX_TARGETS = 32
"""Of a larger set, each epoch draws so many."""
MAX_IMPORTANCE = 10
"""The most that weights, or being a rare target, multiply a step's loss by."""


class StepSets(NamedTuple):
    """Step `s` holds the events `bounds[s]:bounds[s + 1]`, each with a kind and a weight."""

    bounds: np.ndarray
    kinds: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[Events], starts: np.ndarray, types: Sequence[str]) -> Self:
        """For the events of the parts, one after another. `starts` masks each step's first row."""
        pieces = [piece for part in parts for piece in part.pieces()]
        bounds = disk.joined([disk.rows_where(starts), np.array([len(starts)])])
        kinds = disk.joined(kinds_of(piece, types) for piece in pieces)
        return cls(bounds, kinds, disk.joined(piece.weights.copy() for piece in pieces))

    def members(self, steps: np.ndarray, is_shown: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The events of these steps, how many each has, and each event's share of its step. A hidden one has none."""
        sizes = np.minimum(self.bounds[steps + 1] - self.bounds[steps], MAX_EVENTS_IN_REACH) * is_shown
        rows = spans(self.bounds[steps], sizes)
        owners = np.arange(len(sizes)).repeat(sizes)
        weights = self.weights[rows].clip(min=1e-12)
        return rows, sizes, (weights / np.bincount(owners, weights)[owners]).astype(np.float32)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Each step's mean of a value, or of a row of values, that each event has."""

        def of_piece(steps: slice) -> np.ndarray:
            bounds = self.bounds[steps.start : steps.stop + 1]
            sums = np.add.reduceat(values[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0])
            return (sums.T / np.diff(bounds)).T.astype(np.float32)

        return disk.joined(map(of_piece, disk.whole_sequences(self.bounds)))


class Drawn(NamedTuple):
    """What some steps are asked for."""

    rows: np.ndarray
    """A row of events a step."""
    weights: np.ndarray
    """Of those events, and 0 for the padding."""
    is_goal: np.ndarray
    """Whether they are the goal's targets. A step without any is asked for its own events, to learn from them too."""
    importances: np.ndarray
    """The factor on each step's loss."""


class TargetSets:
    """The targets of each training step: its own, or those of the window that it opens."""

    def __init__(self, parts: Sequence[Events], sets: StepSets, window: int | None) -> None:
        self.sets = sets
        is_target = disk.joined(piece.is_target.copy() for part in parts for piece in part.pieces())
        self._target_rows = disk.rows_where(is_target)
        n_before = disk.taken(offsets_of(is_target), sets.bounds)
        self._firsts = n_before[:-1]
        self._stops = n_before[1:] if window is None else disk.taken(n_before, _window_ends(parts, window))
        n_goals = int(disk.piecewise(np.greater, self._stops, self._firsts).sum())
        n_others = len(self._firsts) - n_goals
        self._goal_importance = np.clip(n_others / max(n_goals, 1), 1, MAX_IMPORTANCE)
        self._mean_weight = float(sets.weights.mean(dtype=float)) or 1.0

    def draw(self, steps: np.ndarray, random: np.random.Generator) -> Drawn:
        """Up to MAX_TARGETS of each step's set, evenly spread from a random start."""
        bounds = self.sets.bounds
        n_targets = self._stops[steps] - self._firsts[steps]
        is_goal = n_targets > 0
        sizes = np.where(is_goal, n_targets, bounds[steps + 1] - bounds[steps])[:, None]
        columns = np.arange(min(sizes.max(), MAX_TARGETS))
        places = (random.integers(sizes) + columns * sizes // np.minimum(sizes, len(columns))) % sizes
        rows = bounds[steps, None] + places
        rows[is_goal] = self._target_rows[self._firsts[steps[is_goal], None] + places[is_goal]]
        is_drawn = columns < sizes
        weights = self.sets.weights[rows] * is_drawn
        relative_weights = weights.sum(axis=1) / is_drawn.sum(axis=1) / self._mean_weight
        importances = relative_weights.clip(max=MAX_IMPORTANCE) * np.where(is_goal, self._goal_importance, 1)
        return Drawn(rows, weights, is_goal, importances.astype(np.float32))


def starts_of(parts: Sequence[Events]) -> np.ndarray:
    """Mask of each step's first row, for the events of the parts one after another."""
    return disk.joined(step_starts(piece) for part in parts for piece in part.pieces())


def _window_ends(parts: Sequence[Events], window: int) -> np.ndarray:
    """For each step, the first step after the window that it opens."""
    ends = disk.GrowingArray()
    for part in parts:
        for heads in map(step_heads, part.pieces()):
            ends.append(len(ends) + _first_beyond(heads.offsets, heads.times, window))
    return ends.finish()


@kernel
def _first_beyond(offsets: np.ndarray, times: np.ndarray, window: int) -> np.ndarray:
    ends = np.empty(len(times), np.int64)
    for sequence in range(len(offsets) - 1):
        end = offsets[sequence]
        for row in range(offsets[sequence], offsets[sequence + 1]):
            while end < offsets[sequence + 1] and abs(times[end] - times[row]) < window:  # a copy may run backwards
                end += 1
            ends[row] = end
    return ends
