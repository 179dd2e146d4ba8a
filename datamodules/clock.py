"""The unit of stored times, and stray times: the 0, -1 and 2099 of real logs, which must move no window or split."""

import math

import numpy as np

SECOND = 10**9
"""Stored ticks in a second, and in one step of a counter."""
DAY = 86_400 * SECOND
YEAR = 365 * DAY
STRAY_SHARE = 0.05
"""The most dates at either end of a log that are dropped only because a long gap sets them apart."""
EDGE_SHARE = 0.01
"""The most times at either end that do not count for the log's range."""
MIN_TO_JUDGE = 20
"""With fewer times than this, all of them count for the range."""


def placeholder_dates(times: np.ndarray) -> np.ndarray:
    """Mask of the dates that are 0, or cut off from the log's middle by many years without an event."""
    ordered = np.sort(times[times != 0] if times.any() else times)
    longest_gap = np.clip(_span(ordered, len(ordered) // 10), 5 * YEAR, 20 * YEAR)
    ordered = _trim_at_gaps(ordered, (len(ordered) - 1) // 2, longest_gap)
    return (times < ordered[0]) | (times > ordered[-1])


def stray_dates(times: np.ndarray) -> np.ndarray:
    """Mask of the placeholders, and of a few dates beyond a gap that is longer than a month and than the log."""
    ordered = np.sort(times[~placeholder_dates(times)])
    edge = int(STRAY_SHARE * len(ordered))
    ordered = _trim_at_gaps(ordered, edge, max(_span(ordered, edge), 30 * DAY))
    return (times < ordered[0]) | (times > ordered[-1])


def credible_range(times: np.ndarray) -> tuple[int, int]:
    """The oldest and the newest time, ignoring a few events beyond a gap that is unusually long for this log."""
    ordered = np.sort(times)
    if len(ordered) < MIN_TO_JUDGE:
        return int(ordered[0]), int(ordered[-1])
    edge = math.ceil(EDGE_SHARE * len(ordered))
    bulk = ordered[edge:-edge]
    usual_gap = 2 * int(_gaps(bulk).max())
    # Logs often thin out towards their ends, so a gap must also outlast the `edge` events next to it.
    opening_span = int(bulk[edge]) - int(bulk[0])
    closing_span = int(bulk[-1]) - int(bulk[-1 - edge])
    oldest = _trim_at_gaps(ordered, edge, max(usual_gap, opening_span))[0]
    newest = _trim_at_gaps(ordered, edge, max(usual_gap, closing_span))[-1]
    return int(oldest), int(newest)


def _trim_at_gaps(ordered: np.ndarray, edge: int, longest_gap: float) -> np.ndarray:
    """Drops up to `edge` sorted times at each end, where a gap above `longest_gap` parts them from the rest."""
    breaks = np.flatnonzero(_gaps(ordered) > longest_gap) + 1
    start = breaks[breaks <= edge].max(initial=0)
    stop = breaks[breaks >= len(ordered) - edge].min(initial=len(ordered))
    return ordered[start:stop]


def _span(ordered: np.ndarray, edge: int) -> float:
    """From the first time to the last, without the `edge` at either end."""
    return float(ordered[-1 - edge]) - float(ordered[edge])


def _gaps(ordered: np.ndarray) -> np.ndarray:
    """The differences of sorted times. Unsigned, because three centuries of nanoseconds overflow an int64."""
    return np.diff(ordered.view(np.uint64))
