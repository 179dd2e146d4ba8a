"""The memory of this process."""

import atexit
import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
OUT_OF_MEMORY_WORDS = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def tune_process() -> None:
    """For processes that are the toolkit's own. A program that imports it keeps its settings."""
    gc.set_threshold(100_000)  # importing torch makes a million objects, and no garbage
    atexit.register(gc.freeze)  # nor is there a point in looking for any on the way out
    # glibc hands a step's large temporaries back to the kernel, and the page faults cost more than the arithmetic.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on a GPU, but a CPU, CUDA itself and cuBLAS say so only in words."""
    named = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError) or named or any(words in str(error) for words in OUT_OF_MEMORY_WORDS)
