"""Restores the newest checkpoint of a run that can be read."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from ..arrays.source import Source
from ..errors import CorruptError, MismatchError
from ..restoring.open import open
from ..tree.nodes import walk
from .steps import Step

log = logging.getLogger("statetree")


def resume(
    tree: Any,
    run: str,
    strict: bool,
    steps: Callable[[], list[Step]],
    restore: Callable[[int], Any],
    damaged: set[str],
) -> Any:
    """`restore(number)` of the newest step that gives no CorruptError; `tree` if there is no step.

    `steps` gives all ranks the same list. The ids of saves that prove damaged go into `damaged`.
    """
    found, tried = steps(), False
    faults: dict[int, str] = {}
    while whole := [s for s in found if s.state == "whole" and s.number not in faults]:
        newest = whole[-1]
        if faults and not strict:
            _require_cover(run, newest.number, faults)
        try:
            result = restore(newest.number)
        except MismatchError as error:
            if faults:
                error.add_note(f"Damaged steps may have changed the tree before:{_listed(faults)}")
            raise
        except (CorruptError, FileNotFoundError) as error:
            found, tried = steps(), True
            if newest not in found:
                continue  # the writing job has removed or replaced it since
            if not isinstance(error, CorruptError):
                raise
            damaged.add(newest.id)
            faults[newest.number] = str(error)
            continue
        if faults := faults | _unreadable(found):
            text = f"Restored step {newest.number} of {run}, past damaged steps:{_listed(faults)}"
            log.warning("%s", text)  # as well, since training scripts often silence warnings
            warnings.warn(text, stacklevel=3)
        return result
    if (faults := faults | _unreadable(found)) or tried:
        raise CorruptError(
            f"Every checkpoint of the run {run} is damaged or gone. To start afresh, move the "
            f"folder away.{_listed(faults)}"
        )
    return tree


def _require_cover(run: str, number: int, faults: dict[int, str]) -> None:
    """Without strictness, an array that only a damaged step has would keep what was read of it."""

    def arrays(number: int) -> set[Any]:
        leaves = walk(open(f"{run}/{number}").tree)
        return {(path, leaf.spec.shape) for path, leaf in leaves if isinstance(leaf, Source)}

    if not arrays(number).issuperset(set().union(*map(arrays, faults))):
        raise CorruptError(
            f"Step {number} of {run} lacks arrays that a damaged step may have overwritten. Build "
            f"the tree anew, and restore it with step={number}.{_listed(faults)}"
        )


def _unreadable(steps: list[Step]) -> dict[int, str]:
    return {step.number: step.fault for step in steps if step.state == "damaged"}


def _listed(faults: dict[int, str]) -> str:
    return "".join(f"\n  step {number}: {fault}" for number, fault in faults.items())
