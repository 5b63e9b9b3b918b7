"""One restore from top to bottom: match, check on all ranks, plan the reads, read, put back."""

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from math import prod
from typing import Any, TypeVar, cast

from .. import late
from ..arrays.jobs import MEMORY, check_memory, io_timeout, run_jobs, without_gc
from ..errors import CorruptError, StateTreeError
from ..interrupts import Undo, current_frame, guarded
from ..live.capture import Scope, require_tree
from ..progress import Progress, log_transfer
from ..ranks.call import Call
from ..ranks.world import TIMEOUT, World, find_world
from ..saving.background import join_background_save
from ..storage.disk import DIRECT_MEMORY
from ..tree.nodes import Root
from ..tree.paths import Globs, Path, Selection, first_few, shown
from .borrow import split
from .match import Matcher
from .open import Checkpoint, resolve
from .overflow import overflow_jobs
from .reads import Uncached, allocate, finish, jobs_of, plan_reads
from .report import Report
from .steps import ABSENT, STILL_META, Done, Fill, RestorePlan, put_back, still_on_meta

Tree = TypeVar("Tree")

_CHANGED = "The tree was partly overwritten: restore it again before you use it."
_UNCHANGED = "Nothing in the tree was changed."
_ONLY = "Nothing in the tree was changed, except perhaps {}."
_NAMED = 20  # paths in one warning


@dataclass(frozen=True)
class Excerpt:
    """A source for a bridge's restore: what `pick` takes of `whole`, of which nothing is extra."""

    whole: Any
    pick: Callable[[Matcher, Any], Any]
    may_lack: bool = False  # whether nothing is missing either

    def plan(self, matcher: Matcher, tree: Any, saved: Any) -> RestorePlan:
        plan = matcher.plan(tree, self.pick(matcher, saved))
        plan.report.extra.clear()
        if self.may_lack:
            plan.report.missing.clear()
        return plan


@guarded
def restore(
    tree: Tree,
    source: Any,
    *,
    only: Globs = None,
    skip: Globs = None,
    strict: bool = True,
    group: Any = None,
    collective: bool = True,
    timeout: float = TIMEOUT,
    memory: int = MEMORY,
) -> Tree:
    """Fill `tree` from `source`, a path or any tree, and return it.

    Modules, optimizers, tensors, objects with `load_state_dict` and mutable containers are filled
    in place; whatever is immutable is rebuilt in the result. Every rank of `group` calls this and
    reads only what it holds, whatever the world size or wrapper that saved.

    Everything is checked before anything changes: one `MismatchError` lists each missing, extra
    and misshapen leaf. `only` and `skip` are globs over paths such as "model/lm_head.*".
    `strict=False` loads what fits, and warns of the rest. An error that comes later, such as a
    damaged file, says whether the tree was changed.

    `timeout` is in seconds without progress, and `memory` bounds the bytes that a rank holds
    beyond the tree. With `collective=False` one process restores alone.
    """
    join_background_save()
    started, world = time.monotonic(), find_world(group, collective)
    changes: str | None = None  # None until the tree and the source are known to fit
    try:
        with Call(world, "restore", timeout) as call, io_timeout(timeout), without_gc() as gc:
            require_tree(tree, "restore")
            if isinstance(tree, Root):
                raise TypeError("restore takes the tree first and the checkpoint second.")
            check_memory(memory)
            selection = Selection(only, skip)
            positions = _positions(world if collective else find_world(), alone=not collective)
            matcher = Matcher(Scope(tree).live, selection, world.rank, positions, pure=False)
            excerpt = source if isinstance(source, Excerpt) else None
            saved = resolve(excerpt.whole if excerpt else source, tree)
            if isinstance(saved, Checkpoint) and saved._stored:
                matcher.saved_world_size = saved._stored.manifest.ranks
            plan = excerpt.plan(matcher, tree, saved) if excerpt else matcher.plan(tree, saved)
            warning, early = _check_on_all_ranks(call, plan.report, saved, selection, strict)
            if warning:
                warnings.warn(warning, stacklevel=3)

            current_frame().changes_tree = True
            rest, begun, arrays = plan, None, _Arrays()
            if early:  # loaders that may refuse their state do so before anything else changes
                changes = _ONLY.format(first_few(early, _NAMED))
                steps = [step for path, step in plan.loaders.items() if shown(path) in early]
                first, rest = split(plan, steps)
                begun = Done(plan, _read(first, memory, world, gc, arrays, call).values)
                call.barrier()
                for step in steps:
                    step.run(begun)
                call.barrier()

            changes = _CHANGED if plan.in_place or early else _UNCHANGED
            _read(rest, memory, world, gc, arrays, call)
            call.barrier()  # no object takes its state unless every rank could read

            changes = _CHANGED
            result = put_back(plan, arrays.values, begun)
            call.barrier()
            for live in plan.objects:
                live.exchange()
    except BaseException as error:
        if changes or isinstance(error, CorruptError):
            _add_to_message(error, changes or _UNCHANGED)
        raise
    _warn(plan, arrays)
    if world.is_coordinator:
        where = f"{'on this rank ' * (len(world.ranks) > 1)}from {_name(saved)}"
        log_transfer("Restored", arrays.nbytes, where, started)
    return cast(Tree, result)


@guarded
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
    matcher = Matcher(Scope(like).live, Selection(), world.rank, _positions(world, True), pure=True)
    with without_gc() as gc:
        plan = matcher.plan(ABSENT if like is None else like, saved)
        plan.report.judge(_name(saved), (), strict=True, pure=True)
        arrays = _read(plan, memory, world, gc, _Arrays())
    result = put_back(plan, arrays.values)
    _warn(plan, arrays)
    return result


@dataclass
class _Arrays:
    """What has been read so far."""

    values: dict[Fill, Any] = field(default_factory=dict)
    nbytes: int = 0
    requantized: set[Path] = field(default_factory=set)
    overflowed: set[Path] = field(default_factory=set)


def _read(
    plan: RestorePlan,
    memory: int,
    world: World,
    gc: Undo,
    arrays: _Arrays,
    call: Call | None = None,
) -> _Arrays:
    """Add the arrays of `plan` to `arrays`. `gc` turns the garbage collector on again."""
    # Filling the page cache takes longer than reading the disk, so a restore goes past it. But
    # replicas are read by several ranks, and people `load` one checkpoint again and again.
    uncached: Uncached = "none"
    if call and memory >= DIRECT_MEMORY:
        uncached = "own" if len(find_world().ranks) > 1 else "all"
    destinations = allocate(plan)
    reads = plan_reads(destinations, uncached)
    late.synchronize()
    nbytes = sum([prod(read.box.shape) * read.source.spec.dtype.itemsize for read in reads])
    if nbytes > memory:  # or a user's function could leave more than that in cycles
        gc.now()
    with Progress("Restoring" if call else "Loading", nbytes, world.is_coordinator) as progress:
        run_jobs(progress.track(jobs_of(reads, arrays.requantized)), memory, call)
    if casts := [d for d in destinations if d.local.spec.dtype != d.fill.source.spec.dtype]:
        run_jobs(overflow_jobs(casts, arrays.overflowed), memory, call)
    arrays.values |= finish(destinations)
    arrays.nbytes += nbytes
    return arrays


def _name(saved: Any) -> str:
    return saved.path if isinstance(saved, Checkpoint) else "the source"


def _positions(world: World, alone: bool) -> list[tuple[int, int]]:
    """A rank that acts alone may read what it saved alone, or its share of what all saved."""
    in_world = world.position, len(world.ranks)
    return [(0, 1), in_world] if alone else [in_world]


def _check_on_all_ranks(
    call: Call, report: Report, saved: Any, selection: Selection, strict: bool
) -> tuple[str | None, list[str]]:
    """Raise on all ranks if the restore must not go on.

    Gives its warning, if it has one, and the paths of the objects whose loaders run first.
    """
    stored = saved._stored if isinstance(saved, Checkpoint) else None
    answer = None
    if messages := call.gather([asdict(report), stored and stored.manifest.id, _name(saved)]):
        _require_one_checkpoint([(found, where) for _, found, where in messages], call.world)
        joined = Report.join([doc for doc, *_ in messages])
        answer = [joined.judge(_name(saved), selection.globs, strict, pure=False), joined.early]
    warning, early = call.broadcast(answer)
    return warning, early


def _require_one_checkpoint(opened: list[tuple[str | None, str]], world: World) -> None:
    first_id, first = opened[0]
    for rank, (save_id, where) in zip(world.ranks, opened, strict=True):
        if save_id and first_id and save_id != first_id:
            raise StateTreeError(
                f"Ranks {world.ranks[0]} and {rank} opened different checkpoints, at {first} and "
                f"{where}. For each rank to restore one of its own, pass collective=False."
            )


def _add_to_message(error: BaseException, text: str) -> None:
    """Add a sentence to the error's own message, where people and logs will see it."""
    if isinstance(error, OSError) and error.strerror and error.filename is None:
        error.strerror = f"{error.strerror.rstrip('.')}. {text}"
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({text})"
    elif isinstance(error, Exception) and error.args == (str(error),):
        error.args = (f"{str(error).rstrip().rstrip('.')}. {text}",)
    else:
        error.add_note(text)


def _warn(plan: RestorePlan, arrays: _Arrays) -> None:
    found = dict(plan.warnings)
    if on_meta := list(map(shown, still_on_meta(plan))):
        found[STILL_META] = on_meta
    if arrays.overflowed:
        text = "These have saved values too large for their dtypes, which became infinite or NaN"
        found[text] = sorted(map(shown, arrays.overflowed))
    if arrays.requantized:
        text = "The optimizer's blocks are not the saved ones, so these were quantized once more"
        found[text] = sorted(map(shown, arrays.requantized))
    for text, paths in found.items():
        paths = list(dict.fromkeys(paths))
        more = f", and {len(paths) - _NAMED:,} more" * (len(paths) > _NAMED)
        warnings.warn(f"{text}: {', '.join(paths[:_NAMED])}{more}.", stacklevel=4)
