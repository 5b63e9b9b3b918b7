"""The other ranks wait to see what rank 0 has written: first its marker, and at last the manifest.

A mount may go on saying for a while that a file is absent, or give its old contents.
"""

import logging
from contextlib import suppress

from ..errors import Damaged, StateTreeError
from ..format.manifest import MANIFEST
from ..ranks.call import Call
from ..storage import commit
from ..storage.folder import Folder, read_save_id
from ..storage.mounts import wait_until

log = logging.getLogger("statetree")

_FIX = "shorten the time for which it caches folders, and let it upload a file when that is closed"


def require_marker(call: Call, folder: Folder, marker: str, url: str) -> None:
    """Raise unless this rank's `folder` is the one that rank 0 knows as `url`."""

    def shows() -> bool:
        with suppress(NotADirectoryError):  # some mounts cache all but listings
            return commit.marker_exists(folder, marker) or marker in (folder.names() or ())
        return False

    if not wait_until(shows, seconds := _patience(call, folder), call.check):
        raise StateTreeError(
            f"This rank's {folder} is not the folder that rank {call.world.ranks[0]} sees as "
            f"{url}. All ranks must save to one path, on storage that they share."
            + f" If it is a shared mount, it hid a new file for {seconds:g} s: {_FIX}."
            * bool(seconds)
        )


def manifest_shown(call: Call, folder: Folder) -> str | None:
    """What tells the manifest from any other, if there are ranks that could see another."""
    if folder.lag and len(call.world.ranks) > 1:
        with suppress(OSError, Damaged):
            return (id := read_save_id(folder)) and f"{id} {folder.size(MANIFEST)}"
    return None


def wait_for_manifest(call: Call, folder: Folder, shown: str) -> None:
    """The save has succeeded, so this never fails. But a restore may come next."""

    def shows() -> bool:
        if manifest_shown(call, folder) == shown:
            return True
        folder.refresh()
        return manifest_shown(call, folder) == shown

    if folder.lag and not wait_until(shows, seconds := _patience(call, folder), lambda: None):
        text = "%s is saved, but after %g s this rank does not see that. If it is on a mount, %s."
        log.warning(text, folder, seconds, _FIX)


def _patience(call: Call, folder: Folder) -> float:
    """Rank 0 must not give up on this rank first."""
    return min(folder.lag, call.timeout / 2)
