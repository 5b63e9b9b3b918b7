"""Restores the newest checkpoint of a run that can be read."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from ..errors import CorruptError
from .steps import Step

log = logging.getLogger("statetree")


def resume(
    tree: Any,
    run: str,
    steps: Callable[[], list[Step]],
    restore: Callable[[int], Any],
    damaged: set[str],
) -> Any:
    """`restore(number)` of the newest step that gives no CorruptError; `tree` if there is no step.

    `steps` gives all ranks the same list. The ids of saves that prove damaged go into `damaged`.
    """
    faults: dict[int, str] = {}
    found, touched = steps(), False
    while whole := [s for s in found if s.state == "whole" and s.number not in faults]:
        newest = whole[-1]
        try:
            result = restore(newest.number)
        except (CorruptError, FileNotFoundError) as error:
            found, touched = steps(), True
            if newest not in found:
                continue  # the writing job has removed or replaced it since
            if not isinstance(error, CorruptError):
                raise
            damaged.add(newest.id)
            faults[newest.number] = str(error)
            continue
        if faults := faults | _faults(found):
            text = f"Restored step {newest.number} of {run}, past damaged steps.{_listed(faults)}"
            log.warning("%s", text)  # as well, since training scripts often silence warnings
            warnings.warn(text, stacklevel=3)
        return result
    if (faults := faults | _faults(found)) or touched:
        raise CorruptError(
            f"Every checkpoint of the run {run} is damaged or gone. To start afresh, move the "
            f"folder away.{_listed(faults)}"
        )
    return tree


def _faults(steps: list[Step]) -> dict[int, str]:
    return {step.number: step.fault for step in steps if step.state == "damaged"}


def _listed(faults: dict[int, str]) -> str:
    return "".join(f"\n  step {number}: {fault}" for number, fault in faults.items())
