"""Whether a rank's process has ended, which only another process on its machine can know."""

import os
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    machine: str  # the same for processes that see each other's pids; empty if that is not known
    pid: int


def this_process() -> Process:
    return _describe(os.getpid())


@cache
def _describe(pid: int) -> Process:
    try:
        if os.readlink("/proc/self") != str(pid):  # /proc shows another container's processes
            return Process("", pid)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        place = boot + os.readlink("/proc/self/ns/pid") + os.uname().nodename
    except OSError:  # not Linux
        return Process("", pid)
    return Process(blake2b(os.fsencode(place), digest_size=8).hexdigest(), pid)


def has_ended(pid: int) -> bool:
    """True only if that is certain."""
    try:
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return stat.rpartition(b") ")[2].startswith(b"Z")  # its parent has not collected it yet
