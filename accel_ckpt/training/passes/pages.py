"""Advice to Linux about host memory, by number: Python's `mmap` has only the advice that it was built with."""

import ctypes
import mmap

HUGE = 14
"""Faulting memory in page by page takes longer than filling it."""
WIPE_ON_FORK = 18
"""A forked loader worker would keep the old pages of memory that is filled again."""
_madvise = ctypes.CDLL(None).madvise


def advise(address: int, size: int, advice: int) -> None:
    """A kernel that refuses it costs memory or speed, and nothing else."""
    skipped = min(-address % mmap.PAGESIZE, size)
    _madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), advice)
