"""Recognising the events that a run learned from, without keeping them."""

import numpy as np

from datamodules.events import Events, offsets_of
from datamodules.vocabulary import scramble


def marks_of(events: Events) -> np.ndarray:
    """Hashes, a column an event: of its sequence's id with all items up to it; and with its item and time."""
    keys = events.keys[events.owners]
    running = offsets_of(scramble(events.items, events.positions))  # wraps around, as a hash may
    marks = [scramble(keys, running[1:] - np.repeat(running[events.offsets[:-1]], events.lengths))]
    if events.timed:
        marks.append(scramble(scramble(keys, events.items), events.times))
    return np.stack(marks)
