"""Memory straight from the kernel, which gets it back as soon as its array is dropped.

What malloc hands to a thread stays with that thread, and object storage has dozens of them.
"""

import mmap
import sys
from contextlib import suppress

import numpy as np

from .source import Array

# Linux's advice, by number since Python does not name all of it.
HUGE = 14  # MADV_HUGEPAGE
WIPE_ON_FORK = 18


def new(size: int, *advice: int) -> Array:
    """`size` bytes from the start of a page. Advice that the kernel does not know is dropped."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for each in advice if sys.platform == "linux" else ():
        with suppress(OSError):
            pages.madvise(each)
    return np.frombuffer(pages, np.uint8)
