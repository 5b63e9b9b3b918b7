"""In-progress markers: their names, and what can be known of the process that made one."""

import os
import re
import secrets
import zlib
from collections.abc import Iterable

from .folder import Folder, Owner

SCRATCH = ".json"  # a marker's name plus this holds the manifest until it is swapped in

Markers = dict[str, list[int]]  # each with the generations that it lists

_MARKER = re.compile(r"(unfinished-[0-9a-f]{32}((?:-\d{1,18})+))(?:\.json)?", re.ASCII)
_SIGNED = "unfinished-51600ed0"  # what follows is the machine, the process and a random part
_REVOKED = "unfinished-" + "0" * 32


def new_marker(generations: Iterable[int]) -> str:
    return _name(f"{_SIGNED}{_machine()}{os.getpid():08x}{secrets.token_hex(4)}", generations)


def revoked_marker(generations: Iterable[int]) -> str:
    """The marker that replaces that of a save which must not commit, but may still be writing."""
    return _name(_REVOKED, generations)


def is_revoked(marker: str) -> bool:
    return marker.startswith(_REVOKED)


def find_markers(names: Iterable[str]) -> Markers:
    """Return the in-progress markers among `names`. A scratch file stands for its marker."""
    found = filter(None, map(_MARKER.fullmatch, names))
    return {match[1]: [int(n) for n in match[2][1:].split("-")] for match in found}


def marker_exists(folder: Folder, marker: str) -> bool:
    """Check that the marker exists, without opening it: closing it would drop its lock."""
    if folder.version(marker) is None:
        folder.refresh()
        return folder.version(marker) is not None
    return True


def owner_of(folder: Folder, marker: str) -> Owner:
    """A free lock alone proves no death, since some mounts keep locks apart for each machine."""
    if is_revoked(marker):
        return "unknown"
    owner = folder.marker_owner(marker)
    if owner != "dead" or not marker.startswith(_SIGNED):
        return owner
    signature = marker.removeprefix(_SIGNED)
    is_gone = signature[:8] == _machine() and not _is_running(int(signature[8:16], 16))
    return "dead" if is_gone else "unknown"


def _name(start: str, generations: Iterable[int]) -> str:
    return "-".join([start, *map(str, generations)])


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _is_running(pid: int) -> bool:
    """Whether another process has this id. Our own live markers are known by their locks."""
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        return True
    return pid != os.getpid()
