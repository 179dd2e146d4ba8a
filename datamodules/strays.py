"""Stray times: the 0, -1 and 2099 of real logs, and rows from a wrong clock. They must move no window and no split."""

import numpy as np

DAY = 86_400 * 10**9
EDGE_SHARE = 0.01
"""Strays are looked for among the oldest and the newest so many events."""
PLACEHOLDER_GAP = 20 * 365 * DAY
LEAST_STRAY_GAP = 30 * DAY


def stray_dates(times: np.ndarray) -> np.ndarray:
    """Mask of the dates that cannot belong to the log.

    Those are the placeholder 0, and all that are cut off from the log's middle by twenty years without an event. Or
    they are few, and cut off by a silence that is longer than a month and than the whole log.
    """
    ordered = np.sort(times[times != 0] if times.any() else times)
    ordered = _reached(ordered, (len(ordered) - 1) // 2, PLACEHOLDER_GAP)
    edge = int(EDGE_SHARE * len(ordered))
    span = int(ordered[-1 - edge]) - int(ordered[edge])
    ordered = _reached(ordered, edge, max(span, LEAST_STRAY_GAP))
    return (times < ordered[0]) | (times > ordered[-1])


def credible_range(times: np.ndarray) -> tuple[int, int]:
    """The oldest and the newest time, but for a few events beyond a silence that is unusual for this log."""
    ordered = np.sort(times)
    edge = int(EDGE_SHARE * len(ordered))
    if not edge:
        return int(ordered[0]), int(ordered[-1])
    bulk = ordered[edge:-edge]
    usual = 2 * int(_gaps(bulk).max())
    # Logs often thin out towards their ends, so a silence must also outlast the events next to the edge.
    oldest = _reached(ordered, edge, max(usual, int(bulk[edge]) - int(bulk[0])))[0]
    newest = _reached(ordered, edge, max(usual, int(bulk[-1]) - int(bulk[-1 - edge])))[-1]
    return int(oldest), int(newest)


def _reached(ordered: np.ndarray, edge: int, longest_gap: int) -> np.ndarray:
    """The sorted times, less those of the `edge` at either end that lie beyond a longer gap."""
    breaks = np.flatnonzero(_gaps(ordered) > longest_gap) + 1
    start = breaks[breaks <= edge].max(initial=0)
    stop = breaks[breaks >= len(ordered) - edge].min(initial=len(ordered))
    return ordered[start:stop]


def _gaps(ordered: np.ndarray) -> np.ndarray:
    """Unsigned, because three centuries of nanoseconds overflow an int64."""
    return np.diff(ordered.view(np.uint64))
