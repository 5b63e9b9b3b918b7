"""Carries an error from the rank where it arose to all the others, as JSON."""

import builtins
from collections.abc import Iterable, Mapping
from typing import TypedDict

from ..errors import CorruptError, MismatchError, StateTreeError
from ..sharding.ranks import rank_text
from ..tree.values import Doc, dumps

_OURS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (StateTreeError, MismatchError, CorruptError)
}
_BUILT_IN = (OSError, TypeError, ValueError, MemoryError)
_FIELDS = ("missing", "extra", "misshapen", "leaves")
_LONGEST_TEXT = 50_000  # characters of an error's message that the other ranks get
_LONGEST_NOTE, _MOST_NOTES = 5_000, 10
_LARGEST_FIELDS = 100_000  # bytes, in a failure that must fit in one request


class Failure(TypedDict):
    type: str
    text: str
    errno: int | None
    fields: dict[str, Doc]
    notes: list[str]


def to_json(error: BaseException) -> Failure:
    """Our errors and a few of Python's keep their class; any other becomes a StateTreeError."""
    if not isinstance(error, (StateTreeError, *_BUILT_IN)) or isinstance(error, UnicodeError):
        return to_json(StateTreeError(f"{type(error).__name__}: {error}"))
    kind = next(
        k for k in type(error).__mro__ if k in _OURS.values() or k is vars(builtins).get(k.__name__)
    )
    number = error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None
    notes = list(getattr(error, "__notes__", ()))[:_MOST_NOTES]
    return {
        "type": kind.__name__,
        "text": _shortened(str(error).removeprefix(f"[Errno {number}] "), _LONGEST_TEXT),
        "errno": number,
        "fields": {name: vars(error)[name] for name in _FIELDS if name in vars(error)}
        if isinstance(error, StateTreeError)
        else {},
        "notes": [_shortened(str(note), _LONGEST_NOTE) for note in notes],
    }


def _shortened(text: str, limit: int) -> str:
    """Keeps both ends, since the advice comes last. The result is within `limit`."""
    if len(text) <= limit:
        return text
    end = limit // 2 - 50
    return f"{text[:end]} [{len(text) - 2 * end:,} characters left out] {text[-end:]}"


def brief(failure: Failure) -> Failure:
    """`failure`, without its lists of paths if they are very long."""
    return failure if len(dumps(failure["fields"])) <= _LARGEST_FIELDS else failure | {"fields": {}}


def from_json(doc: Failure) -> Exception:
    kind = _OURS.get(doc["type"]) or getattr(builtins, doc["type"])
    error: Exception = kind(*([] if doc["errno"] is None else [doc["errno"]]), doc["text"])
    vars(error).update(doc["fields"])
    for note in doc["notes"]:
        error.add_note(note)
    return error


def combine(failures: Mapping[int, Failure], world_size: int = 0) -> Failure:
    """Return the lowest rank's failure, which names its ranks unless all of them had it."""
    first = next(iter(failures.values()))
    alike = [rank for rank, failure in failures.items() if failure["text"] == first["text"]]
    if len(alike) == world_size:
        return first
    text = f"On {_ranks(alike)}: {first['text']}"
    if others := failures.keys() - alike:
        text += f" ({_ranks(others).capitalize()} failed too.)"
    if "leaves" in first["fields"]:
        leaves = (leaf for f in failures.values() for leaf in f["fields"].get("leaves", ()))
        first = first | {"fields": {"leaves": list(dict.fromkeys(leaves))}}
    return first | {"text": text}


def of_coordinator(error: Exception, rank: int) -> Failure:
    """Encode rank 0's error in the middle of a round. A refusal is about the call, not a rank."""
    refusal = isinstance(error, StateTreeError | FileExistsError | FileNotFoundError)
    return to_json(error) if refusal else combine({rank: to_json(error)})


def different_calls(rank: int, call: str, other_rank: int, other_call: str) -> Exception:
    return StateTreeError(
        f"Rank {rank} called {call} while rank {other_rank} called {other_call}. Every rank must "
        "make the same calls in the same order, or pass collective=False."
    )


def never_called(ranks: Iterable[int], call: str, seconds: float) -> Exception:
    return TimeoutError(
        f"{_ranks(ranks).capitalize()} did not call {call} within {seconds:g} s. Every rank must "
        "call it; to act on one rank alone, pass collective=False."
    )


def stuck(ranks: Iterable[int], call: str, seconds: float) -> Exception:
    return TimeoutError(
        f"{_ranks(ranks).capitalize()} made no progress in {call} for {seconds:g} s, and may have "
        "died."
    )


def died(ranks: Iterable[int], call: str) -> Exception:
    return StateTreeError(f"The process of {_ranks(ranks)} ended during {call}.")


def left(rank: int) -> Exception:
    return StateTreeError(f"On rank {rank}: the call was interrupted.")


def interrupted(rank: int, call: str, interrupt: BaseException) -> Exception:
    return StateTreeError(f"On rank {rank}: {call} was stopped by {interrupt!r}.")


def lost_contact(call: str, cause: ConnectionError) -> Exception:
    return StateTreeError(
        f"{call} lost contact with the other ranks: the process that hosts torch's store, usually "
        f"rank 0, has ended. ({cause})"
    )


def _ranks(ranks: Iterable[int]) -> str:
    return rank_text(sum(1 << rank for rank in ranks))


def nested(inner: str, outer: str) -> Exception:
    return StateTreeError(
        f"{inner} was called in the middle of {outer}, as from a signal handler, and did nothing. "
        "Let the handler set a flag for the training loop, or use Run(signals=True)."
    )
