"""One save from the call to the disk: describe, plan, claim the folder, write, commit."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .. import late
from ..arrays.jobs import MEMORY, check_memory, io_timeout, run_jobs
from ..arrays.local import take_all
from ..arrays.source import Array
from ..errors import StateTreeError
from ..format import manifest
from ..format.form import Write
from ..format.manifest import Manifest
from ..live.capture import capture, require_tree
from ..progress import Progress, log_transfer
from ..ranks.call import Call
from ..ranks.world import TIMEOUT, World, find_world
from ..storage import commit, writer
from ..storage.folder import Folder, PathLike, locate
from ..tree import codec
from ..tree.values import Doc
from . import background
from .background import join_background_save
from .describe import Description, describe
from .planning import plan
from .replicas import Mode

log = logging.getLogger("statetree")

_LEAF = 6 << 10  # the memory that a leaf's description and plan take, out of the budget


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
) -> None:
    """Save `tree` to `path`: durable and visible whole when this returns, or not at all.

    Every rank of `group` calls this and writes its own shards; with `collective=False` one process
    saves alone. A failure on one rank is raised on all. Neither the tree, a live object nor a
    random generator is changed.

    `metadata` holds plain values for `open(path).metadata`; the first rank's is kept. `layout` is
    "directory", "packed" or "auto". `timeout` is in seconds without progress, and `memory` bounds
    the bytes that a rank holds beyond the tree.

    Ranks that hold the same shard compare it. Where declared replicas differ only by rounding, the
    first holder's values are saved, with a warning. Any other difference is an error, unless
    `replicas="first"`.
    """
    with begin(find_world(group, collective), "save", timeout) as call:
        require_tree(tree, "save")
        save_now(
            call, tree, Request.of(locate(path), overwrite, metadata, layout, memory, replicas)
        )


@contextmanager
def begin(world: World, name: str, timeout: float) -> Iterator[Call]:
    """A call that starts once the background save has ended, and fails if that failed unseen."""
    join_background_save()
    with Call(world, name, timeout) as call:
        background.wait()  # inside the call, since some ranks may have looked and others not
        yield call


@dataclass(frozen=True)
class Request:
    """A save's arguments, checked. The leader alone calls the two functions, which serve `Run`."""

    folder: Folder
    overwrite: bool
    metadata: Doc
    layout: str
    memory: int
    replicas: Mode
    before_claim: Callable[[], Doc] = lambda: None  # gives the manifest's `run`
    after_commit: Callable[[], None] = lambda: None
    started: float = field(default_factory=time.monotonic)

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


def check_layout(layout: str) -> str:
    if layout not in ("auto", *manifest.LAYOUTS):
        raise ValueError(f'layout is "auto", "directory" or "packed", got {layout!r}.')
    return layout


def check_replicas(replicas: Mode) -> Mode:
    if replicas not in ("check", "first"):
        raise ValueError(f'replicas is "check" or "first", got {replicas!r}.')
    return replicas


def save_now(call: Call, tree: Any, request: Request) -> None:
    mine = look_at(tree, call.world)
    draft, share = plan(call, mine, request.layout, request.memory, request.replicas)
    store(call, request, draft, share, taker(mine, share))


def look_at(tree: Any, world: World) -> Description:
    """The tree's structure and plain values as they are now, and where its arrays lie."""
    captured = capture(tree)
    late.synchronize()
    return describe(captured, world.rank, compare=len(world.ranks) > 1)


Take = Callable[[Sequence[int]], list[Array]]  # the values of the objects with these numbers


def taker(mine: Description, share: Sequence[Write]) -> Take:
    """Takes the values straight from the arrays."""
    return lambda numbers: take_all(
        [writer.origin(share[i], mine.sources[share[i].entry.label]) for i in numbers]
    )


def store(
    call: Call,
    request: Request,
    draft: Manifest,
    share: Sequence[Write],
    take: Take,
) -> None:
    """Write this rank's `share`, and commit once all have."""
    world, folder = call.world, request.folder
    memory = max(request.memory - _LEAF * len(draft.arrays), request.memory // 3)
    placed, finish = _claim(call, request, draft)
    turn = slice(world.position, None, len(world.ranks))
    jobs = writer.write_jobs(folder, placed, share, take, world.rank, turn, memory)
    with Progress(
        "Saving", sum(write.nbytes for write in share), show=world.is_coordinator
    ) as progress:
        run_jobs(progress.track(jobs, copies=2), memory, call)
        run_jobs(folder.sync(), memory, call)
    call.all_reduce((), lambda _: finish())
    if world.is_coordinator:
        nbytes = sum(entry.form.spec.nbytes for entry in placed.arrays)
        log_transfer("Saved", nbytes, f"to {folder}", request.started)


def _claim(call: Call, request: Request, draft: Manifest) -> tuple[Manifest, Callable[[], None]]:
    """The leader takes the folder. Gives the manifest, and the leader's function to commit it."""
    folder, claims = request.folder, []

    def decide(_: object) -> Doc:
        record = request.before_claim()
        claim = commit.Claim(folder, request.overwrite, call.progress)
        call.on_failure = claim.abandon
        final = replace(draft, id=claim.id, generation=claim.generation, time=time.time())
        claims.append(
            (claim, manifest.encode(replace(final, metadata=request.metadata, run=record)))
        )
        return claim.id, claim.generation, claim.mark, folder.url

    def finish() -> None:
        claim, encoded = claims[0]
        claim.commit(encoded)
        request.after_commit()

    id, generation, mark, url = call.all_reduce((), decide)
    with io_timeout(call.timeout):
        shared = call.world.is_coordinator or commit.sees(folder, mark)
    if not shared:
        raise StateTreeError(
            f"This rank's {folder} is not the folder that rank {call.world.ranks[0]} sees as "
            f"{url}. All ranks must save to one path, on storage that they share."
        )
    return replace(draft, id=id, generation=generation), finish
