"""Sets glibc's malloc for what a CPU is about to do."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def heap_for_loading() -> None:
    """Each large tensor has a mapping of its own, so the copies that are freed leave no holes."""
    _set({M_MMAP_THRESHOLD: 2**20, M_MMAP_MAX: 65536})


def heap_for_steps() -> None:
    """Left alone, malloc gives a step's tensors back, and the next step faults them in."""
    _set({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**28})


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
