"""Reading a run while a job is writing to it, and so adding and removing steps."""

import math
import time
import warnings
from collections.abc import Callable, Iterator

from .. import late
from ..errors import CorruptError, Damaged
from ..restoring.verify import verify
from ..storage.folder import Folder, read_save_id
from .steps import Step, list_steps

_SHORTEST, _LONGEST = 0.05, 5.0  # seconds between two listings
_PASSES = 3  # over a run whose steps are removed faster than they can be verified


def follow(folder: Folder, steps: Callable[[], list[Step]], timeout: float | None) -> Iterator[int]:
    """See `Run.follow`. `steps` lists the folder."""
    yielded: set[tuple[int, str]] = set()
    since = time.monotonic()
    while True:
        count = len(yielded)
        for step in [s for s in steps() if s.state == "whole" and (s.number, s.id) not in yielded]:
            if _is_still_there(folder, step):  # the caller may have taken long over the last one
                yielded.add((step.number, step.id))
                yield step.number
                since = time.monotonic()
        if len(yielded) > count:
            continue
        waited = time.monotonic() - since
        if (left := (math.inf if timeout is None else timeout) - waited) <= 0:
            return
        time.sleep(min(max(_SHORTEST, waited / 10), _LONGEST, left))


def _is_still_there(folder: Folder, step: Step) -> bool:
    """Whether a whole step has been neither removed nor replaced since it was listed."""
    if step.source == "other":
        return set(step.names) <= set(folder.names() or ())
    try:
        return read_save_id(folder.child(str(step.number))) == step.id
    except Damaged:
        return False


def verify_steps(folder: Folder) -> Iterator[tuple[str, CorruptError | None]]:
    """Each step's path, and its damage. For one that goes meanwhile, newer ones are verified."""
    tried: set[tuple[int, str, str]] = set()
    for _ in range(_PASSES):
        has_changed = False
        for step in list_steps(folder):
            if step.state == "unfinished" or _key(step) in tried:
                continue
            tried.add(_key(step))
            try:
                verify_step(folder.url, step)
            except (CorruptError, FileNotFoundError) as error:
                if _key(step) not in map(_key, list_steps(folder)):
                    text = f"Step {step.number} was removed or replaced, so it was not verified."
                    warnings.warn(text, stacklevel=2)
                    has_changed = True
                elif isinstance(error, CorruptError):
                    yield step.path(folder.url), error
                else:
                    raise
            else:
                yield step.path(folder.url), None
        if not has_changed:
            return


def _key(step: Step) -> tuple[int, str, str]:
    return step.number, step.state, step.id


def verify_step(run: str, step: Step) -> None:
    if step.error:
        raise CorruptError(step.error)
    if step.source == "other" and not (whole := step.open(run))._stored:
        late.module("bridges.formats").verify(whole)  # a Trainer's has more than its weights
    else:
        verify(step.path(run))
