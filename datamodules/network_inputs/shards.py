"""A log's training windows in shards, so that only one shard at a time is packed and shuffled in memory.

Sequences are ordered by a hash of their ids, so a run of them is a random sample of the log.
"""

import math
from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.network_inputs.options import InputOptions
from datamodules.network_inputs.packing import Windows

EVENTS_PER_SHARD = 2**21
"""A log of up to so many events is one shard."""


class Shard(NamedTuple):
    """A run of the log's sequences and a run of their reversed copies, each given by its offsets."""

    forwards: np.ndarray
    backwards: np.ndarray
    n_events: int
    """Of the whole log. The rows of the reversed copies follow these."""

    def windows(self, options: InputOptions) -> Windows:
        """The windows to train on, shortest first."""
        backwards = self.n_events + self.backwards
        starts = np.concatenate([self.forwards[:-1], backwards[:-1]])
        stops = np.concatenate([self.forwards[1:], backwards[1:]])
        if options.objective == "masked":
            windows = Windows.tiling(starts, stops, options.max_length + 1)
            windows = windows.take(windows.lengths >= 2)
        else:  # a sequence's first event has no history, so it is no target
            windows = Windows.tiling(starts + 1, stops, options.max_length)
        return windows.take(np.argsort(windows.lengths, kind="stable"))


def shards_of(events: Events, backwards: Events) -> list[Shard]:
    """Shards with equal numbers of sequences. One that has nothing to predict is left out."""
    n_shards = math.ceil(len(events) / EVENTS_PER_SHARD)

    def offsets_in(part: Events, number: int) -> np.ndarray:
        first = part.n_sequences * number // n_shards
        stop = part.n_sequences * (number + 1) // n_shards
        return part.offsets[first : stop + 1]

    shards = [Shard(offsets_in(events, n), offsets_in(backwards, n), len(events)) for n in range(n_shards)]
    return [shard for shard in shards if _has_pair(shard.forwards) or _has_pair(shard.backwards)]


def _has_pair(offsets: np.ndarray) -> bool:
    """Whether one of these sequences has two events."""
    return bool((np.diff(offsets) >= 2).any())
