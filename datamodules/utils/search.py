"""Binary searches, compiled so that other kernels can call them."""

import numpy as np

from datamodules.utils.threads import kernel


@kernel
def first_at_least(values: np.ndarray, start: int, stop: int, value: float) -> int:
    """The first index in the sorted `values[start:stop]` that holds at least `value`, or else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        below = values[middle] < value
        start = middle + 1 if below else start  # without a branch, which could not be predicted
        stop = stop if below else middle
    return start


@kernel
def bound_of_lowest(keys: np.ndarray, k: int) -> int:
    """A threshold such that `keys <= threshold` selects the k lowest keys, and any that tie with the k-th.

    Counting vectorises, so bisection beats a heap or a partial sort.
    """
    low = high = keys[0]
    for index in range(len(keys)):
        low = min(low, keys[index])
        high = max(high, keys[index])
    while low < high:
        middle = keys.dtype.type((low & high) + ((low ^ high) >> 1))  # their mean, without overflow
        count = count_up_to(keys, middle)
        if count == k:
            return middle
        if count < k:
            low = keys.dtype.type(middle + 1)
        else:
            high = middle
    return high


@kernel
def count_up_to(keys: np.ndarray, bound: int) -> int:
    """The number of keys that are at most `bound`."""
    count = keys.dtype.type(0)  # as narrow as the keys, so that more fit into a vector
    for index in range(len(keys)):
        count = keys.dtype.type(count + (keys[index] <= bound))
    return count
