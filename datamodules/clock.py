"""The unit of stored times, and stray times: the 0, -1 and 2099 of real logs, which must move no window or split."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from datamodules.utils import disk

SECOND = 10**9
"""Stored ticks in a second, and in one step of a counter."""
DAY = 86_400 * SECOND
YEAR = 365 * DAY
START_OF_TIME = -(2**62)
"""It leaves room to subtract from."""
END_OF_TIME = np.iinfo(np.int64).max
STRAY_SHARE = 0.05
"""The most dates at either end of a log that are dropped only because a long gap sets them apart."""
EDGE_SHARE = 0.01
"""The most times at either end that do not count for the log's range."""
MIN_TO_JUDGE = 20
"""With fewer times than this, all of them count for the range."""


def plausible_dates(pieces: Iterable[np.ndarray]) -> tuple[int, int]:
    """The first and last date that is not 0, nor cut off from the log's middle by many years without an event."""
    return _ends(_without_placeholders(pieces))


def usual_dates(pieces: Iterable[np.ndarray]) -> tuple[int, int]:
    """Likewise, but also without a few dates beyond a gap that is longer than a month and than the log."""
    ordered = _without_placeholders(pieces)
    edge = int(STRAY_SHARE * len(ordered))
    return _ends(_trim_at_gaps(ordered, edge, max(_span(ordered, edge), 30 * DAY)))


def credible_range(times: np.ndarray) -> tuple[int, int]:
    """The oldest and the newest time, ignoring a few events beyond a gap that is unusually long for this log."""
    ordered = disk.ordered(times)
    if len(ordered) < MIN_TO_JUDGE:
        return _ends(ordered)
    edge = math.ceil(EDGE_SHARE * len(ordered))
    bulk = ordered[edge:-edge]
    usual_gap = 2 * max(int(gaps.max(initial=0)) for _, gaps in _gaps(bulk))
    # Logs often thin out towards their ends, so a gap must also outlast the `edge` events next to it.
    opening_span = int(bulk[edge]) - int(bulk[0])
    closing_span = int(bulk[-1]) - int(bulk[-1 - edge])
    oldest = _trim_at_gaps(ordered, edge, max(usual_gap, opening_span))[0]
    newest = _trim_at_gaps(ordered, edge, max(usual_gap, closing_span))[-1]
    return int(oldest), int(newest)


def _without_placeholders(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """The other dates, sorted. If there are none, 0 stands for them."""
    ordered = disk.joined(piece[piece != 0] for piece in pieces)
    ordered.sort()
    if not len(ordered):
        return np.zeros(1, np.int64)
    longest_gap = np.clip(_span(ordered, len(ordered) // 10), 5 * YEAR, 20 * YEAR)
    return _trim_at_gaps(ordered, (len(ordered) - 1) // 2, longest_gap)


def _ends(ordered: np.ndarray) -> tuple[int, int]:
    return int(ordered[0]), int(ordered[-1])


def _trim_at_gaps(ordered: np.ndarray, edge: int, longest_gap: float) -> np.ndarray:
    """Drops up to `edge` sorted times at each end, where a gap above `longest_gap` parts them from the rest."""
    breaks = np.concatenate([start + np.flatnonzero(gaps > longest_gap) + 1 for start, gaps in _gaps(ordered)])
    start = breaks[breaks <= edge].max(initial=0)
    stop = breaks[breaks >= len(ordered) - edge].min(initial=len(ordered))
    return ordered[start:stop]


def _span(ordered: np.ndarray, edge: int) -> float:
    """From the first time to the last, without the `edge` at either end."""
    return float(ordered[-1 - edge]) - float(ordered[edge])


def _gaps(ordered: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The differences of sorted times in pieces, each with the index at which it starts."""
    for piece in disk.pieces(len(ordered) - 1):
        # Unsigned, because three centuries of nanoseconds overflow an int64.
        yield piece.start, np.diff(ordered[piece.start : piece.stop + 1].view(np.uint64))
