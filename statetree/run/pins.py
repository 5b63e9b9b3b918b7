"""Pins: an empty file in the run's folder for each step that retention must leave.

Retention puts its marker in a step and then looks for the pin. Whoever pins does the reverse, so
at least one of the two sees the other.
"""

import time

from ..storage.folder import Folder
from ..storage.markers import find_markers, is_revoked, marker_exists, owner_of

PREFIX = ".pin-"
_WAIT = 30.0  # seconds, after which a marker is taken for that of a job that was killed


def is_pinned(run: Folder, step: int) -> bool:
    return marker_exists(run, f"{PREFIX}{step}")


def pin(run: Folder, step: int, timeout: float) -> None:
    """Once this returns, the step is either gone or stays."""
    if not is_pinned(run, step):
        run.create_marker(name := f"{PREFIX}{step}")
        run.unlock_marker(name)
    deadline = time.monotonic() + min(_WAIT, timeout)
    while _is_changing(run.child(str(step))) and time.monotonic() < deadline:
        time.sleep(0.1)


def unpin(run: Folder, step: int) -> None:
    run.delete([f"{PREFIX}{step}"])


def _is_changing(step: Folder) -> bool:
    step.refresh()
    markers = find_markers(step.names() or ())
    return any(not is_revoked(marker) and owner_of(step, marker) != "dead" for marker in markers)
