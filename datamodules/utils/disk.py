"""Arrays as long as a log. A large one is mapped from a temporary file, and is made and read in pieces.

The system keeps such an array in its cache while there is room, and its file is gone once the array is.
"""

import errno
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Literal

import numpy as np
import numpy.typing as npt

from datamodules.errors import UsageError

PIECE = 2**20
"""How many rows are worked on at a time."""
MOST_IN_MEMORY = 2**26
"""An array of more bytes goes to disk."""


@contextmanager
def needing_room() -> Iterator[None]:
    """Turns a full disk into a message that says which one it is."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        folder = tempfile.gettempdir()
        raise UsageError(
            f"{folder} has no room for temporary files. Free some, or set TMPDIR to another disk."
        ) from None


class GrowingArray:
    """An array that is written from front to back, a piece at a time."""

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._n_rows = 0

    def __len__(self) -> int:
        return self._n_rows

    def append(self, piece: np.ndarray) -> None:
        """All pieces must have one dtype, and differ in shape only by their length."""
        self._held.append(piece)
        self._n_rows += len(piece)
        if self._n_rows * piece[:1].nbytes > MOST_IN_MEMORY:
            self._spill()

    def finish(self) -> np.ndarray:
        """The pieces as one array. There must have been at least one, even if it was empty."""
        first = self._held[0]
        if self._file is None:
            return first if len(self._held) == 1 else np.concatenate(self._held)
        self._spill()
        return _mapped(self._file, (self._n_rows, *first.shape[1:]), first.dtype)

    @needing_room()
    def _spill(self) -> None:
        self._file = self._file or _temporary_file()
        self._file.writelines(np.ascontiguousarray(piece).data for piece in self._held)
        self._held = [self._held[0][:0].copy()]  # it keeps the dtype and the shape of a row


def pieces(n_rows: int, width: int = 1) -> Iterator[slice]:
    """Slices that cover `n_rows`, of up to PIECE cells if a row has `width`. There is always at least one."""
    size = max(PIECE // max(width, 1), 1)
    for start in range(0, max(n_rows, 1), size):
        yield slice(start, min(start + size, n_rows))


def whole_sequences(offsets: np.ndarray) -> Iterator[slice]:
    """Slices of sequences that hold about PIECE events each. There is always at least one."""
    n_sequences = len(offsets) - 1
    start = 0
    while True:
        stop = min(int(offsets.searchsorted(offsets[start] + PIECE)), n_sequences)
        yield slice(start, stop)
        if stop == n_sequences:
            return
        start = stop


def joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, but it holds only one of the arrays at a time."""
    whole = GrowingArray()
    for array in arrays:
        whole.append(array)
    return whole.finish()


def piecewise(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """`function(*arrays)`, for a function that treats each row by itself."""
    return joined(function(*[array[piece] for array in arrays]) for piece in pieces(len(arrays[0])))


def taken(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]`, for an array of indices."""
    return joined(values[rows[piece]] for piece in pieces(len(rows), math.prod(values.shape[1:])))


def rows_where(mask: np.ndarray) -> np.ndarray:
    """Like `np.flatnonzero`."""
    return joined(piece.start + np.flatnonzero(mask[piece]) for piece in pieces(len(mask)))


def zeros(n_rows: int, dtype: npt.DTypeLike, row_shape: tuple[int, ...] = ()) -> np.ndarray:
    """An array to write into at any place."""
    n_bytes = n_rows * math.prod(row_shape) * np.dtype(dtype).itemsize
    if n_bytes <= MOST_IN_MEMORY:
        return np.zeros((n_rows, *row_shape), dtype)
    # The zeros are written out, so that a full disk is an error now and not a crash later.
    file = _temporary_file()
    block = bytes(PIECE)
    with needing_room():
        file.writelines(block[: piece.stop - piece.start] for piece in pieces(n_bytes))
    return _mapped(file, (n_rows, *row_shape), dtype)


def full(n_rows: int, value: float, dtype: npt.DTypeLike, row_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Like `np.full`."""
    array = zeros(n_rows, dtype, row_shape)
    array.fill(value)
    return array


def copied(values: np.ndarray) -> np.ndarray:
    """A copy, which may be sorted or partitioned in place."""
    return joined(values[piece].copy() for piece in pieces(len(values)))


def ordered(values: np.ndarray) -> np.ndarray:
    """Like `np.sort`."""
    copy = copied(values)
    copy.sort()
    return copy


def nth_lowest(values: np.ndarray, n: int) -> int:
    """`np.sort(values)[n]`, for integers."""
    copy = copied(values)
    copy.partition(n)
    return int(copy[n])


def median(values: np.ndarray) -> float:
    return float(np.median(copied(values), overwrite_input=True))


def places_in(table: np.ndarray, values: np.ndarray, side: Literal["left", "right"] = "left") -> np.ndarray:
    """Like `np.searchsorted`. Each piece is looked up in order, so that a large table is read from front to back."""

    def search(piece: np.ndarray) -> np.ndarray:
        order = np.argsort(piece)
        places = np.empty_like(order)
        places[order] = table.searchsorted(piece[order], side)
        return places

    return piecewise(search, values)


def _temporary_file() -> IO[bytes]:
    return tempfile.TemporaryFile(prefix="nextstop-")


@needing_room()
def _mapped(file: IO[bytes], shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    with file:
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
