"""The unit of stored times, and stray times: the 0, -1 and 2099 of real logs, which must move no window or split."""

import math

import numpy as np

SECOND = 10**9
"""Stored ticks in a second, and in one step of a counter."""
DAY = 86_400 * SECOND
YEAR = 365 * DAY
STRAY_SHARE = 0.05
"""The most dates at either end of a log that are dropped for a mere silence."""
EDGE_SHARE = 0.01
"""The most times at either end that do not count for the log's range."""
MIN_TO_JUDGE = 20


def placeholder_dates(times: np.ndarray) -> np.ndarray:
    """Mask of the dates that are 0, or cut off from the log's middle by many years without an event."""
    ordered = np.sort(times[times != 0] if times.any() else times)
    longest_gap = np.clip(_span(ordered, len(ordered) // 10), 5 * YEAR, 20 * YEAR)
    ordered = _reached(ordered, (len(ordered) - 1) // 2, longest_gap)
    return (times < ordered[0]) | (times > ordered[-1])


def stray_dates(times: np.ndarray) -> np.ndarray:
    """Mask of the placeholders, and of a few dates beyond a silence that is longer than a month and than the log."""
    ordered = np.sort(times[~placeholder_dates(times)])
    edge = int(STRAY_SHARE * len(ordered))
    ordered = _reached(ordered, edge, max(_span(ordered, edge), 30 * DAY))
    return (times < ordered[0]) | (times > ordered[-1])


def credible_range(times: np.ndarray) -> tuple[int, int]:
    """The oldest and the newest time, but for a few events beyond a silence that is unusual for this log."""
    ordered = np.sort(times)
    if len(ordered) < MIN_TO_JUDGE:
        return int(ordered[0]), int(ordered[-1])
    edge = math.ceil(EDGE_SHARE * len(ordered))
    bulk = ordered[edge:-edge]
    usual = 2 * int(_gaps(bulk).max())
    # Logs often thin out towards their ends, so a silence must also outlast the events next to the edge.
    oldest = _reached(ordered, edge, max(usual, int(bulk[edge]) - int(bulk[0])))[0]
    newest = _reached(ordered, edge, max(usual, int(bulk[-1]) - int(bulk[-1 - edge])))[-1]
    return int(oldest), int(newest)


def _reached(ordered: np.ndarray, edge: int, longest_gap: float) -> np.ndarray:
    """The sorted times, less those of the `edge` at either end that lie beyond a longer gap."""
    breaks = np.flatnonzero(_gaps(ordered) > longest_gap) + 1
    start = breaks[breaks <= edge].max(initial=0)
    stop = breaks[breaks >= len(ordered) - edge].min(initial=len(ordered))
    return ordered[start:stop]


def _span(ordered: np.ndarray, edge: int) -> float:
    """From the first time to the last, without the `edge` at either end."""
    return float(ordered[-1 - edge]) - float(ordered[edge])


def _gaps(ordered: np.ndarray) -> np.ndarray:
    """Unsigned, because three centuries of nanoseconds overflow an int64."""
    return np.diff(ordered.view(np.uint64))
