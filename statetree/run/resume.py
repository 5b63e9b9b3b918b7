"""Restores the newest checkpoint of a run that can be read."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from ..arrays.source import Source
from ..errors import CorruptError, MismatchError, StateTreeError
from ..format.manifest import MANIFEST
from ..storage.folder import Folder
from ..tree.nodes import walk
from ..tree.paths import first_few
from .foreign import is_dcp, other_checkpoints
from .steps import Step, resumable

log = logging.getLogger("statetree")


def resume(
    tree: Any,
    run: str,
    strict: bool,
    steps: Callable[[], list[Step]],
    restore: Callable[[Step], Any],
    damaged: set[str],
) -> Any:
    """Call `restore` on the newest step that is not corrupt. With no step at all, return `tree`.

    `steps` must return the same list on all ranks. The ids of corrupt saves are added to `damaged`.
    """
    found, tried = resumable(steps()), False
    errors: dict[int, str] = {}
    while whole := [s for s in found if s.state == "whole" and s.number not in errors]:
        newest = whole[-1]
        if errors and not strict:
            _require_same_arrays(run, newest, found, errors)
        try:
            result = restore(newest)
        except MismatchError as error:
            if errors:
                error.add_note(f"Damaged steps may have changed the tree before:{_listed(errors)}")
            raise
        except (CorruptError, FileNotFoundError) as error:
            found, tried = resumable(steps()), True
            if newest not in found:
                continue  # the writing job has removed or replaced it since
            if not isinstance(error, CorruptError):
                raise
            damaged |= {newest.id} - {""}
            errors[newest.number] = str(error)
            continue
        if errors := errors | _unreadable(found):
            text = f"Restored step {newest.number} of {run}, past damaged steps:{_listed(errors)}"
            log.warning("%s", text)  # logged too, as training scripts often silence warnings
            warnings.warn(text, stacklevel=4)
        return result
    if (errors := errors | _unreadable(found)) or tried:
        raise CorruptError(
            f"Every checkpoint of the run {run} is damaged or gone. To start afresh, move the "
            f"folder away.{_listed(errors)}"
        )
    return tree


def check_is_new(folder: Folder) -> None:
    """A folder without steps may yet hold checkpoints, and then the user may expect a resume."""
    names = folder.names() or []
    if MANIFEST in names or is_dcp(names) or folder.is_file():
        raise StateTreeError(
            f"{folder} is a checkpoint; a run is a folder of checkpoints. Pass it to "
            "statetree.restore, or give Run the folder above it."
        )
    if others := other_checkpoints(folder, names):
        text = (
            f"The run {folder} has no step, so nothing is restored. If you meant to resume from "
            f"{first_few(others, 3)}, pass it to statetree.restore, or name it like step-500."
        )
        log.warning("%s", text)
        warnings.warn(text, stacklevel=2)


def _require_same_arrays(run: str, step: Step, found: list[Step], errors: dict[int, str]) -> None:
    """With `strict=False`, an array that only a damaged step has would stay partly overwritten."""

    def arrays(step: Step) -> set[tuple[object, ...]]:
        try:
            leaves = walk(step.open(run).tree)
        except CorruptError:  # then nothing was read from it
            return set()
        return {(path, leaf.spec.shape) for path, leaf in leaves if isinstance(leaf, Source)}

    number, tried = step.number, [other for other in found if other.number in errors]
    if not arrays(step).issuperset(set().union(*map(arrays, tried))):
        raise CorruptError(
            f"Step {number} of {run} lacks arrays that a damaged step may have overwritten. Build "
            f"the tree anew, and restore it with step={number}.{_listed(errors)}"
        )


def _unreadable(steps: list[Step]) -> dict[int, str]:
    return {step.number: step.error for step in steps if step.state == "damaged"}


def _listed(errors: dict[int, str]) -> str:
    return "".join(f"\n  step {number}: {error}" for number, error in errors.items())
