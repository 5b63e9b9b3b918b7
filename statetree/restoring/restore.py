"""`restore` and `load`: match, check on all ranks, read, put in place."""

import os
import time
import warnings
from dataclasses import asdict
from typing import Any

from .. import late
from ..arrays.jobs import MEMORY, io_timeout, run_jobs
from ..errors import CorruptError, MismatchError, StateTreeError
from ..live.capture import Scope, require_tree
from ..progress import Progress
from ..ranks.call import Call
from ..ranks.world import TIMEOUT, World, find_world
from ..saving.background import join_background_save
from ..saving.save import check_memory, report
from ..storage.disk import DIRECT_MEMORY
from ..tree.nodes import Root
from ..tree.paths import Globs, Selection
from ..tree.values import Doc
from .match import Matcher
from .matching import ABSENT, Build
from .open import Checkpoint, resolve
from .report import Report

_CHANGED = "The tree was partly overwritten: restore it again before you use it."
_UNCHANGED = "Nothing in the tree was changed."
_NAMED = 20  # paths in one warning


def restore(
    tree: Any,
    source: Any,
    *,
    only: Globs = None,
    skip: Globs = None,
    strict: bool = True,
    group: Any = None,
    collective: bool = True,
    timeout: float = TIMEOUT,
    memory: int = MEMORY,
) -> Any:
    """Fill `tree` from `source`, a path or any tree, and return it.

    Modules, optimizers, tensors, objects with `load_state_dict` and mutable containers are filled
    in place; whatever is immutable is rebuilt in the result. Every rank of `group` calls this and
    reads only what it holds, whatever the rank count or wrapper that saved.

    Everything is checked before anything changes: one `MismatchError` lists each missing, extra
    and misshapen leaf. `only` and `skip` are globs over paths such as "model/lm_head.*".
    `strict=False` loads what fits, and warns of the rest. An error that comes later, such as a
    damaged file, says whether the tree was changed.

    `timeout` is in seconds without progress, and `memory` bounds the bytes that a rank holds
    beyond the tree. With `collective=False` one process restores alone.
    """
    join_background_save()
    started, world = time.monotonic(), find_world(group, collective)
    outcome = ""
    try:
        with Call(world, "restore", timeout) as call, io_timeout(timeout):
            require_tree(tree, "restore")
            if isinstance(tree, Root):
                raise TypeError("restore takes the tree first and the checkpoint second.")
            check_memory(memory)
            selection, saved = Selection(only, skip), resolve(source, tree)
            seats = [(world.position, len(world.ranks))] if collective else _seats(find_world())
            matcher = Matcher(Scope(tree).live, selection, world.rank, seats, pure=False)
            build = matcher.match(tree, saved)
            if warning := _check(matcher, saved, strict, call):
                warnings.warn(warning, stacklevel=2)
            outcome = _CHANGED if matcher.fills.in_place else _UNCHANGED
            _read(matcher, memory, "Restoring", world.is_coordinator, call)
            call.barrier()  # no object takes its state unless every rank could read
            outcome = _CHANGED
            result = _put(matcher, build)
            call.barrier()
    except BaseException as error:
        if not isinstance(error, MismatchError) or outcome:
            _say(error, outcome or (_UNCHANGED if isinstance(error, CorruptError) else ""))
        raise
    _warn(matcher)
    if world.is_coordinator:
        where = f"{'on this rank ' * (len(world.ranks) > 1)}from {_name(saved)}"
        report("Restored", matcher.fills.nbytes, where, started)
    return result


def load(source: Any, like: Any = None, *, memory: int = MEMORY) -> Any:
    """Read `source`, a path or any tree, into a new tree. Nothing is changed, and no rank waits.

    Without `like`, arrays come whole, of the kind that was saved. `like` selects, at any depth,
    and each leaf has the kind, dtype, device and sharding of its counterpart there: a tensor,
    DTensor, NumPy array, `Shard` or `Spec`. Where `like` has `None` or `{}`, all that is below
    comes as it was saved.
    """
    if isinstance(like, str | os.PathLike):
        raise TypeError(f"load takes the path first, and got {like!r} as `like`.")
    check_memory(memory)
    saved, world = resolve(source, like), find_world()
    matcher = Matcher(Scope(like).live, Selection(), world.rank, _seats(world), pure=True)
    build = matcher.replace(ABSENT, saved, ()) if like is None else matcher.match(like, saved)
    matcher.settle().judge(_name(saved), (), strict=True, pure=True)
    _read(matcher, memory, "Loading", world.is_coordinator)
    result = _put(matcher, build)
    _warn(matcher)
    return result


def _name(saved: Any) -> str:
    return saved.path if isinstance(saved, Checkpoint) else "the source"


def _seats(world: World) -> list[tuple[int, int]]:
    """A rank that acts alone may read what it saved alone, or its share of what all saved."""
    return [(0, 1), (world.position, len(world.ranks))]


def _check(matcher: Matcher, saved: Any, strict: bool, call: Call) -> str | None:
    """Raise on all ranks if the restore must not go on; else give its warning, if it has one."""
    stored = saved._stored if isinstance(saved, Checkpoint) else None

    def judge(messages: list[list[Doc]]) -> Doc:
        _require_one_checkpoint([(found, where) for _, found, where in messages], call.world)
        joined = Report.join([doc for doc, *_ in messages])
        return joined.judge(_name(saved), matcher.selection.globs, strict, pure=False)

    message = [asdict(matcher.settle()), stored and stored.manifest.id, _name(saved)]
    warning: str | None = call.all_reduce(message, judge)
    return warning


def _require_one_checkpoint(opened: list[tuple[str | None, str]], world: World) -> None:
    first_id, first = opened[0]
    for rank, (save_id, where) in zip(world.ranks, opened, strict=True):
        if save_id and first_id and save_id != first_id:
            raise StateTreeError(
                f"Ranks {world.ranks[0]} and {rank} opened different checkpoints, at {first} and "
                f"{where}. For each rank to restore one of its own, pass collective=False."
            )


def _read(matcher: Matcher, memory: int, label: str, show: bool, call: Call | None = None) -> None:
    for prepare in matcher.before:
        prepare()
    # People `load` the same checkpoint again and again, so that always fills the page cache.
    once, alone = not matcher.pure and memory >= DIRECT_MEMORY, len(find_world().ranks) == 1
    jobs = matcher.fills.jobs(lambda held: once and (alone or not held.has_replicas()))
    late.synchronize()
    with Progress(label, matcher.fills.nbytes, show) as progress:
        run_jobs(progress.track(jobs), memory, call)
    matcher.fills.finish()


def _put(matcher: Matcher, build: Build) -> Any:
    result = build()
    for check in matcher.after:
        check()
    return result


def _say(error: BaseException, text: str) -> None:
    """Add a sentence to the error's own message, where people and logs will see it."""
    if not text:
        return
    if isinstance(error, OSError) and error.strerror and error.filename is None:
        error.strerror = f"{error.strerror.rstrip('.')}. {text}"
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({text})"
    elif isinstance(error, Exception) and error.args == (str(error),):
        error.args = (f"{str(error).rstrip().rstrip('.')}. {text}",)
    else:
        error.add_note(text)


def _warn(matcher: Matcher) -> None:
    found = dict(matcher.warnings)
    if matcher.fills.requantized:
        text = "The optimizer's blocks are not the saved ones, so these were quantized once more"
        found[text] = sorted(matcher.fills.requantized)
    for text, paths in found.items():
        paths = list(dict.fromkeys(paths))
        more = f", and {len(paths) - _NAMED:,} more" * (len(paths) > _NAMED)
        warnings.warn(f"{text}: {', '.join(paths[:_NAMED])}{more}.", stacklevel=3)
