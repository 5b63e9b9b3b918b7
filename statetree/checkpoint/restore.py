"""`restore` and `load`: match, check on all ranks, read, put in place."""

import os
import time
import warnings
from dataclasses import asdict
from typing import Any

from .. import registry
from ..arrays import pump
from ..errors import CorruptError, StateTreeError
from ..plan.match import ABSENT, Matcher
from ..plan.match_live import match_live
from ..plan.report import Report
from ..tree.nodes import Root
from ..tree.paths import Globs, Selection
from ..tree.values import Doc
from . import background
from .call import Call
from .capture import Scope, require_tree
from .open import Checkpoint, resolve
from .save import check_memory, report
from .world import TIMEOUT, World, find_world

_CHANGED = "The tree was partly overwritten: restore it again before you use it."
_UNCHANGED = "Nothing in the tree was changed."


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
    memory: int = pump.MEMORY,
) -> Any:
    """Fill `tree` from `source`, a path or any tree, and return it.

    Modules, optimizers, tensors, objects with `load_state_dict` and mutable containers are filled
    in place; whatever is immutable is rebuilt in the result. Every rank of `group` calls this and
    reads only what it holds, whatever the rank count or wrapper that saved.

    Everything is checked before anything changes: one `MismatchError` lists each missing, extra
    and misshapen leaf. `only` and `skip` are globs over paths such as "model/lm_head.*".
    `strict=False` loads what fits, and warns of the rest.
    """
    background.join()
    started, world = time.monotonic(), find_world(group, collective)
    changed = False
    try:
        with Call(world, "restore", timeout) as call:
            require_tree(tree, "restore")
            if isinstance(tree, Root):
                raise TypeError("restore takes the tree first and the checkpoint second.")
            check_memory(memory)
            selection, saved = Selection(only, skip), resolve(source)
            name = saved.path if isinstance(saved, Checkpoint) else "the source"
            seats = [(world.position, len(world.ranks))] if collective else _seats(find_world())
            matcher = Matcher(
                Scope(tree).live, match_live, selection, world.rank, seats, pure=False
            )
            build = matcher.match(tree, saved)
            save_id = (
                saved._stored.manifest.id
                if isinstance(saved, Checkpoint) and saved._stored
                else None
            )

            def judge(messages: list[list[Doc]]) -> Doc:
                _require_one_checkpoint([(found, where) for _, found, where in messages], world)
                return Report.join([doc for doc, *_ in messages]).judge(
                    name, selection.globs, strict, False
                )

            if warning := call.agree([asdict(matcher.settle()), save_id, name], judge):
                warnings.warn(warning, stacklevel=2)
            changed = True
            result = _carry_out(matcher, build, memory, call)
            call.agree()
    except Exception as error:
        _say(error, _CHANGED if changed else _UNCHANGED if isinstance(error, CorruptError) else "")
        raise
    _warn(matcher)
    if world.leads:
        report(
            "Restored",
            matcher.fills.nbytes,
            f"{'on this rank ' * (len(world.ranks) > 1)}from {name}",
            started,
        )
    return result


def load(source: Any, like: Any = None, *, memory: int = pump.MEMORY) -> Any:
    """Read `source`, a path or any tree, into a new tree. Nothing is changed, and no rank waits.

    Without `like`, arrays come whole, of the kind that was saved. `like` selects, at any depth,
    and each leaf has the kind, dtype, device and sharding of its counterpart there: a tensor,
    DTensor, NumPy array, `Shard` or `Spec`.
    """
    if isinstance(like, str | os.PathLike):
        raise TypeError(f"load takes the path first, and got {like!r} as `like`.")
    saved, world = resolve(source), find_world()
    matcher = Matcher(
        Scope(like).live, match_live, Selection(), world.rank, _seats(world), pure=True
    )
    build = matcher.replace(ABSENT, saved, ()) if like is None else matcher.match(like, saved)
    matcher.settle().judge(
        saved.path if isinstance(saved, Checkpoint) else "the source", (), True, True
    )
    result = _carry_out(matcher, build, check_memory(memory), None)
    _warn(matcher)
    return result


def _seats(world: World) -> list[tuple[int, int]]:
    """A rank that acts alone may read what it saved alone, or its share of what all saved."""
    return [(0, 1), (world.position, len(world.ranks))]


def _require_one_checkpoint(opened: list[tuple[str | None, str]], world: World) -> None:
    for rank, (save_id, where) in zip(world.ranks, opened, strict=True):
        if save_id and opened[0][0] and save_id != opened[0][0]:
            raise StateTreeError(
                f"Ranks {world.ranks[0]} and {rank} opened different checkpoints, at {opened[0][1]} and "
                f"{where}. For each rank to restore one of its own, pass collective=False."
            )


def _carry_out(matcher: Matcher, build: Any, memory: int, call: Call | None) -> Any:
    for prepare in matcher.before:
        prepare()
    jobs = matcher.fills.jobs()
    if bridge := registry.torch_bridge():
        bridge.synchronize()
    pump.run(jobs, memory, call)
    matcher.fills.finish()
    result = build()
    for check in matcher.after:
        check()
    return result


def _say(error: Exception, text: str) -> None:
    """Add a sentence to the error's own message, where people and logs will see it."""
    if text and isinstance(error, OSError) and error.strerror:
        error.strerror += f" {text}"
    elif text and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} {text}",)
    elif text:
        error.add_note(text)


def _warn(matcher: Matcher) -> None:
    found = dict(matcher.warnings)
    if matcher.fills.requantized:
        text = "The optimizer's blocks are not the saved ones, so these were quantized once more"
        found[text] = sorted(matcher.fills.requantized)
    for text, paths in found.items():
        paths = list(dict.fromkeys(paths))
        more = f", and {len(paths) - 20:,} more" * (len(paths) > 20)
        warnings.warn(f"{text}: {', '.join(paths[:20])}{more}.", stacklevel=3)
