"""Compiled loops and the threads that run them.

Kernels are serial and release the GIL. numba's own parallel mode would load a second OpenMP beside torch's.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

from threadpoolctl import threadpool_limits

_limit: ContextVar[int | None] = ContextVar("thread limit", default=None)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function with numba, without the GIL and with a cache on disk where one can be written."""
    import numba  # slow to load, and not needed by those who only use threads

    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder for the cache is writable
        return numba.njit(nogil=True)(function)


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Limits the work that is started inside the block. None changes nothing.

    It binds the libraries that are loaded by then. Code that imports one later enters it again, with `thread_limit()`.
    """
    if threads is None:
        yield
        return
    import pyarrow  # which `--help` does without

    arrow_threads = pyarrow.cpu_count()
    pyarrow.set_cpu_count(threads)
    token = _limit.set(threads)
    try:
        with threadpool_limits(threads):  # BLAS and OpenMP, torch's included
            yield
    finally:
        pyarrow.set_cpu_count(arrow_threads)
        _limit.reset(token)


def thread_limit() -> int | None:
    """What `using_threads` set, if anything."""
    return _limit.get()


def thread_count() -> int:
    """The limit, or else the user's OMP_NUM_THREADS, or else the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return thread_limit() or int(os.environ.get("OMP_NUM_THREADS") or cores)


def thread_pool(size: int, threads_each: int) -> ThreadPoolExecutor:
    """A pool in whose threads `thread_count` is `threads_each`."""
    return ThreadPoolExecutor(size, initializer=_limit.set, initargs=(threads_each,))


def in_threads[Result](
    work: Callable[[int, int], Result], size: int, grain: int = 64, most: int = 2**62
) -> list[Result]:
    """Calls `work(start, stop)` over `range(size)`, in pieces of `grain` to `most`. Results come in order."""
    return list(streamed(work, size, grain, most))


def streamed[Result](work: Callable[[int, int], Result], size: int, grain: int, most: int) -> Iterator[Result]:
    """Like `in_threads`, but yields the results one by one. The threads stay only a few pieces ahead."""
    threads = max(1, min(thread_count(), size // grain))
    pieces_for_balance = 1 if threads == 1 else min(4 * threads, size // grain)
    pieces_for_limit = -(-size // most)  # rounded up
    n_pieces = max(pieces_for_balance, pieces_for_limit)
    pieces = pairwise(size * piece // n_pieces for piece in range(n_pieces + 1))
    if threads == 1:
        yield from (work(*piece) for piece in pieces)
        return
    with thread_pool(threads, threads_each=1) as pool:
        ahead: deque[Future[Result]] = deque()
        for piece in pieces:
            ahead.append(pool.submit(work, *piece))
            if len(ahead) > 4 * threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def side_by_side(*jobs: Callable[[], Any]) -> list[Any]:
    """The results of jobs that run on threads of their own, as far as there are cores."""
    return in_threads(lambda number, _: jobs[number](), len(jobs), grain=1, most=1)
