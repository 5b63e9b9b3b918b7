"""Carries an error from the rank where it arose to all the others, as JSON."""

import builtins
from collections.abc import Mapping

from ..errors import CorruptError, MismatchError, StateTreeError
from ..plan.merge import rank_text
from ..tree.values import Doc

_OURS: dict[str, type[Exception]] = {
    e.__name__: e for e in (StateTreeError, MismatchError, CorruptError)
}
_BUILT_IN = (OSError, TypeError, ValueError, MemoryError)


def to_json(error: BaseException) -> Doc:
    kind = next(
        k for k in type(error).__mro__ if k.__module__ in ("builtins", StateTreeError.__module__)
    )
    travels = isinstance(error, (StateTreeError, *_BUILT_IN)) and not isinstance(
        error, UnicodeError
    )
    text, number = str(error), getattr(error, "errno", None)
    return {
        "type": kind.__name__ if travels else "StateTreeError",
        "text": text.removeprefix(f"[Errno {number}] ")
        if travels
        else f"{type(error).__name__}: {text}",
        "errno": number if isinstance(number, int) else None,
        "fields": {
            k: getattr(error, k)
            for k in ("missing", "extra", "misshapen", "leaves")
            if kind.__name__ in _OURS and hasattr(error, k)
        },
    }


def joined(failures: Mapping[int, Doc], size: int) -> Doc:
    """The first rank's failure, saying where it arose unless every rank had it."""
    first = next(iter(failures.values()))
    alike = [rank for rank, failure in failures.items() if failure["text"] == first["text"]]
    if len(alike) == size:
        return first
    text = f"On {rank_text(sum(1 << rank for rank in alike))}: {first['text']}"
    if others := failures.keys() - alike:
        text += f" ({rank_text(sum(1 << rank for rank in others))} failed too.)"
    return first | {"text": text}


def from_json(doc: Doc) -> Exception:
    kind = _OURS.get(doc["type"]) or getattr(builtins, doc["type"])
    error: Exception = (
        kind(doc["text"]) if doc["errno"] is None else kind(doc["errno"], doc["text"])
    )
    vars(error).update(doc["fields"])
    return error
