"""The time scale of a log, for weights that fall with the gap between two events."""

import numpy as np

from datamodules.events import Events

BILLIONTHS = 1e9
"""The readers store both a second and a counter's step as so many units, and a fraction's billionth too."""


def time_scale(events: Events, given: float | None, median_gaps: float) -> float:
    """In the unit of `events.times`: `given` seconds (or counts), or else so many median gaps within a sequence.

    It is infinite for a log without times, which turns every time weight into 1.
    """
    if not events.timed:
        return np.inf
    if given is not None:
        return given * BILLIONTHS
    gaps = np.diff(events.times)[events.positions[1:] > 0]
    gaps = gaps[gaps > 0]
    return median_gaps * float(np.median(gaps)) if len(gaps) else np.inf
