"""Compiled loops and the threads that run them.

Kernels are serial and release the GIL. numba's own parallel mode would load a second OpenMP beside torch's.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numba
import numpy as np

Result = TypeVar("Result")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder for the cache is writable
        return numba.njit(nogil=True)(function)


def thread_count() -> int:
    """What `--threads` set, or else the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("OMP_NUM_THREADS") or cores)


def in_threads(work: Callable[[int, int], Result], size: int, grain: int = 64) -> list[Result]:
    """Calls `work(start, stop)` over `range(size)` in pieces of at least `grain`. Results come in order."""
    threads = min(thread_count(), size // grain)
    if threads <= 1:
        return [work(0, size)]
    bounds = np.linspace(0, size, min(4 * threads, size // grain) + 1).astype(int).tolist()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda piece: work(*piece), pairwise(bounds)))
