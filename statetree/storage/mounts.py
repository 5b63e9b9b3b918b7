"""Network file systems and mounted buckets, which may show another machine's changes late."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LAG = 65.0  # seconds; NFS trusts what it knows of a folder for up to 60

_CACHING = re.compile(r"nfs4?|cifs|smb3|beegfs|wekafs|fuse(\.(?!fuse-overlayfs).*)?")


def is_caching_mount(path: str) -> bool:
    """Whether `path` is, or would be, on such a file system. Only Linux says."""
    for place in (Path(path), *Path(path).parents):
        with suppress(OSError):
            device = place.stat().st_dev
            return not os.major(device) and bool(_CACHING.fullmatch(_type_of(device)))
    return False


def _type_of(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split(" ")[2:3] == [number]:
                return line.partition(" - ")[2].partition(" ")[0]
    return ""


def wait_until(is_done: Callable[[], bool], seconds: float, check: Callable[[], None]) -> bool:
    """Look at once, and then less and less often. `check` raises if the wait has lost its point."""
    began = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - began) >= seconds:
            return False
        check()
        time.sleep(min(max(0.02, waited / 4), 1.0, seconds - waited))
    return True
