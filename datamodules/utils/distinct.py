"""The distinct values of an array as long as a log."""

from functools import reduce

import numpy as np

from datamodules.utils import disk


def distinct_values(values: np.ndarray) -> np.ndarray:
    """Like `np.unique`, but it holds only one piece of the array beside the result."""
    return reduce(np.union1d, (np.unique(values[piece]) for piece in disk.pieces(len(values))))


def numbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and each value's place among them."""
    distinct = distinct_values(values)
    return distinct, disk.places_in(distinct, values)
