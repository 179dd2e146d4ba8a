"""Recognising the events that a run learned from, without keeping them."""

import numpy as np

from datamodules.events import Events
from datamodules.utils.arrays import offsets_of
from datamodules.options import USER
from datamodules.vocabulary import NO_ITEM
from datamodules.utils.arrays import ABSENT, positions_in
from datamodules.utils.hashing import hash64


def event_hashes(events: Events, by_items: bool = True) -> np.ndarray:
    """Hashes, a column an event: of its sequence's id with all items up to it; and of its item and time with its
    sequence's id, and with its user, because trips that are cut at pauses get new numbers in each file.
    """
    owners, marks = events.owners, []
    if by_items:
        running = offsets_of(hash64(events.items, events.positions))  # wraps around, as a hash may
        marks.append(hash64(events.keys[owners], running[1:] - running[events.offsets[owners]]))
    if events.timed:
        ids = [events.keys, *([events.traits[USER]] if USER in events.traits else [])]
        marks += [hash64(hash64(keys[owners], events.items), events.times) for keys in ids]
    return np.stack(marks)


def was_trained(marks: np.ndarray, clock: str, events: Events, rows: np.ndarray) -> np.ndarray:
    """Which of these events a run with the sorted `marks` and this clock saw. Times settle it where both have them."""
    own = event_hashes(events, by_items=not (events.timed and events.schema.clock == clock))
    return (positions_in(marks, own[:, rows]) != ABSENT).any(axis=0)
