"""One save from top to bottom: capture and flatten, plan the writes, write, commit."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from ..arrays.jobs import MEMORY, check_memory, io_timeout, without_gc
from ..errors import StateTreeError
from ..format import manifest
from ..format.manifest import Manifest
from ..interrupts import guarded, outer_frames
from ..live.capture import require_tree
from ..progress import Phases, log_transfer
from ..ranks.call import Call
from ..ranks.failures import nested
from ..ranks.world import TIMEOUT, World, find_world
from ..storage import commit
from ..storage.folder import Folder, PathLike, locate
from ..storage.writer import Values, Writer, values_from
from ..tree import codec
from ..tree.paths import Globs, Selection
from ..tree.values import Doc
from . import background, visibility
from .background import join_background_save
from .plan import SavePlan, describe_on_all_ranks, plan_save
from .replicas import Mode
from .write import Sharing, latest_damage, sharing_text, write_all, write_changed


@guarded
def save(
    tree: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    layout: str = "auto",
    group: Any = None,
    collective: bool = True,
    timeout: float = TIMEOUT,
    memory: int = MEMORY,
    replicas: Literal["check", "first"] = "check",
    only: Globs = None,
    skip: Globs = None,
    base: PathLike | None = None,
) -> None:
    """Save `tree` to `path`: durable and visible whole when this returns, or not at all.

    Every rank of `group` calls this and writes its own shards; with `collective=False` one process
    saves alone. A failure on one rank is raised on all. Neither the tree, a live object nor a
    random generator is changed.

    `metadata` holds plain values for `open(path).metadata`; the first rank's is kept. `layout` is
    "directory", "packed" or "auto". `timeout` is in seconds without progress, and `memory` bounds
    the bytes that a rank holds beyond the tree.

    `only` and `skip` are globs over paths, as in `restore`. One error lists every leaf that cannot
    be stored, with the `skip` that leaves them out.

    With `base`, an earlier checkpoint, the save is incremental: objects whose bytes are the same
    there are hard-linked, or copied inside the bucket. The new checkpoint is still complete by
    itself. If `base` does not exist yet, all is written, and later saves can share with this one.

    Ranks that hold the same shard compare it. Where declared replicas differ only by rounding, the
    first holder's values are saved, with a warning. Any other difference is an error, unless
    `replicas="first"`.
    """
    with begin(find_world(group, collective), "save", timeout) as call:
        require_tree(tree, "save")
        request = Request.of(locate(path), overwrite, metadata, layout, memory, replicas)
        save_now(call, tree, replace(request.sharing(base), selection=Selection(only, skip)))


def begin(
    world: World, name: str, timeout: float, owner: object = None, started: float | None = None
) -> Call:
    """Enter a call once the background save has ended. It fails if that failed unseen."""
    if outer := next((frame for frame in outer_frames() if frame.changes_tree), None):
        raise nested(name, outer.name)  # the tree may be half restored
    phases = Phases(started)
    join_background_save()  # first, since calls among the same ranks must not overlap
    phases.end("last save")
    call = Call(world, name, timeout, phases).__enter__()
    phases.end("join")
    background.wait(owner)  # inside the call, since some ranks may have looked and others not
    return call


@dataclass(frozen=True)
class Request:
    """A save's arguments, checked. Rank 0 alone calls the functions, which serve `Run`."""

    folder: Folder
    overwrite: bool
    metadata: Doc
    layout: str
    memory: int
    replicas: Mode
    before_begin: Callable[[], Doc] = lambda: None  # gives the manifest's `run`
    transaction: Callable[[Folder, bool, Callable[[], None]], commit.Transaction] = (
        commit.Transaction
    )
    after_commit: Callable[[], None] = lambda: None
    selection: Selection | None = None
    incremental: bool = False
    base: Folder | None = None
    on_saved: Callable[[], None] = lambda: None  # called on every rank

    @staticmethod
    def of(
        folder: Folder, overwrite: bool, metadata: Any, layout: str, memory: int, replicas: Mode
    ) -> "Request":
        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"metadata is a dict of plain values, got {type(metadata).__name__}.")
        facts = codec.encode(dict(metadata or {}), root=("metadata",))
        return Request(
            folder,
            overwrite,
            facts,
            check_layout(layout),
            check_memory(memory),
            check_replicas(replicas),
        )

    def sharing(self, base: PathLike | None) -> "Request":
        return self if base is None else replace(self, incremental=True, base=locate(base))


def check_layout(layout: str) -> str:
    if layout not in ("auto", *manifest.LAYOUTS):
        raise ValueError(f'layout is "auto", "directory" or "packed", got {layout!r}.')
    return layout


def check_replicas(replicas: Mode) -> Mode:
    if replicas not in ("check", "first"):
        raise ValueError(f'replicas is "check" or "first", got {replicas!r}.')
    return replicas


def save_now(call: Call, tree: Any, request: Request) -> None:
    with without_gc():
        mine = describe_on_all_ranks(call, tree, request.memory, request.selection)
        plan = plan_save(call, mine, request.layout, request.memory, request.replicas)
    call.phases.end("plan")
    write_and_commit(call, request, plan, partial(values_from, mine.state.sources, plan.share))


def write_and_commit(call: Call, request: Request, plan: SavePlan, values: Values) -> None:
    folder, phases = request.folder, call.phases
    with io_timeout(call.timeout):
        begun = _begin_commit(call, request, plan.manifest)
        phases.end("prepare")
        writer = Writer(folder, begun.id, begun.generation, plan.share, values)
        if begun.damage is None:
            sharing = write_all(call, writer)
        else:
            sharing = write_changed(call, writer, request.base, begun.damage)
        phases.end("write")
        # The id says that a rank has come this far, with its files durable.
        finished = call.gather([begun.id, sharing, dict(phases.own)])
        phases.end("write")  # which lasts until the slowest rank is done
        if begun.transaction and finished:  # on rank 0
            if any(message[:1] != [begun.id] for message in finished):
                raise StateTreeError("Ranks are at different steps of the save, so it was dropped.")
            shared = [Sharing(*message[1]) for message in finished]
            encoded = begun.manifest
            if request.incremental:
                encoded = manifest.with_shared(encoded, sum(each.nbytes for each in shared))
            begun.transaction.commit(encoded)
            request.after_commit()
        shown = call.broadcast(visibility.manifest_shown(call, folder) if finished else None)
        if shown and not finished:
            visibility.wait_for_manifest(call, folder, shown)
    request.on_saved()
    if finished:
        phases.end("commit")
        times = phases.text(dict(zip(call.world.ranks, (own for *_, own in finished), strict=True)))
        where = f"to {folder}{sharing_text(request.base, shared)}"
        log_transfer("Saved", plan.nbytes, where, phases.started, times)


class _Begun(NamedTuple):
    """A save that has its folder. Only rank 0 has the last two."""

    id: str
    generation: int
    damage: dict[str, float] | None  # all that the ranks have seen, if the save is incremental
    transaction: commit.Transaction | None
    manifest: bytes


def _begin_commit(call: Call, request: Request, draft: Manifest) -> _Begun:
    """Rank 0 takes the folder, and the others check that they see its in-progress marker."""
    folder, transaction, encoded, answer = request.folder, None, b"", None
    # Gathered first, so that no rank has failed when the folder is touched.
    if seen := call.gather([latest_damage() if request.incremental else {}]):
        record = request.before_begin()
        transaction = request.transaction(folder, request.overwrite, call.progress)
        call.on_failure = transaction.abort
        final = replace(
            draft, id=transaction.id, generation=transaction.generation, time=time.time()
        )
        final.version = 2 if request.incremental else 1
        # Encoded now, so that a tree past the format's limits is refused before any write.
        encoded = manifest.encode(replace(final, metadata=request.metadata, run=record))
        damage = latest_damage(each[0] for each in seen) if request.incremental else None
        answer = transaction.id, transaction.generation, transaction.marker, folder.url, damage
    save_id, generation, marker, url, damage = call.broadcast(answer)
    if not transaction:
        visibility.require_marker(call, folder, marker, url)
    return _Begun(save_id, generation, damage, transaction, encoded)
