"""Compiled loops and the threads that run them.

Kernels are serial and release the GIL. numba's own parallel mode would load a second OpenMP beside torch's.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

Result = TypeVar("Result")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    import numba  # not for those who only want threads

    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder for the cache is writable
        return numba.njit(nogil=True)(function)


def thread_count() -> int:
    """What `--threads` set, or else the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("OMP_NUM_THREADS") or cores)


def in_threads(work: Callable[[int, int], Result], size: int, grain: int = 64, most: int = 2**62) -> list[Result]:
    """Calls `work(start, stop)` over `range(size)`, in pieces of `grain` to `most`. Results come in order."""
    return list(streamed(work, size, grain, most))


def streamed(work: Callable[[int, int], Result], size: int, grain: int, most: int) -> Iterator[Result]:
    """`in_threads` for results that are used one by one: the threads stay only a few pieces ahead."""
    nested = threading.current_thread().name.startswith(__name__)
    threads = 1 if nested else max(1, min(thread_count(), size // grain))
    n_pieces = max(1 if threads == 1 else min(4 * threads, size // grain), -(-size // most))
    pieces = pairwise(size * piece // n_pieces for piece in range(n_pieces + 1))
    if threads == 1:
        yield from (work(*piece) for piece in pieces)
        return
    with ThreadPoolExecutor(threads, thread_name_prefix=__name__) as pool:
        ahead: deque[Future[Result]] = deque()
        for piece in pieces:
            ahead.append(pool.submit(work, *piece))
            if len(ahead) > 4 * threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
