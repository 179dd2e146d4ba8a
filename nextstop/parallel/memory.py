"""The memory of this process."""

import atexit
import ctypes
import gc
import platform

# The numbers of mallopt's parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

OUT_OF_MEMORY_WORDS = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def tune_process() -> None:
    """Tunes the garbage collector and malloc for speed. Only the toolkit's own processes call it."""
    gc.set_threshold(1_000_000)  # importing torch makes a million objects, and no garbage
    atexit.register(gc.freeze)  # skips the garbage collection at exit
    # glibc hands a step's large temporaries back to the kernel, and the page faults cost more than the arithmetic.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. torch has a class for that on a GPU; on a CPU, in CUDA and cuBLAS only a message."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return any(words in str(error) for words in OUT_OF_MEMORY_WORDS)
