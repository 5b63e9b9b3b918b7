"""`save_async`: a save that copies this rank's share first, and writes it from another thread."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from ..arrays.jobs import MEMORY, without_gc
from ..arrays.source import Array
from ..interrupts import guarded
from ..live.capture import require_tree
from ..ranks.call import Call
from ..ranks.world import TIMEOUT, World, find_world
from ..storage.folder import PathLike, locate
from ..tree.paths import Globs, Selection
from . import background
from .plan import SavePlan, describe_on_all_ranks, plan_save
from .save import Request, begin, write_and_commit
from .snapshot import snapshot


@guarded
def save_async(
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
) -> Future[None]:
    """`save` in the background. When this returns the tree may be changed again.

    It blocks to copy the bytes that this rank will write into host memory, which is kept for the
    next call. The future is done when the checkpoint is durable. A second save waits for the
    first, and so does the program's exit.

    A tree or an argument that cannot be saved raises here. Any other failure comes out of the
    future on every rank; if nobody asks the future, it comes out of the next save or the exit.
    """

    def request(call: Call) -> Request:
        require_tree(tree, "save_async")
        asked = Request.of(locate(path), overwrite, metadata, layout, memory, replicas)
        return replace(asked.sharing(base), selection=Selection(only, skip))

    return save_later(find_world(group, collective), "save_async", timeout, tree, request)


def save_later(
    world: World,
    name: str,
    timeout: float,
    tree: Any,
    ask: Callable[[Call], Request],
    owner: object = None,
) -> Future[None]:
    """Start a call on this thread, and end it on another. `ask` runs inside it.

    The caller must be `guarded`, which ends the call if this raises.
    """
    started = time.monotonic()
    with background.exclusive(name):
        call = begin(world, name, timeout, owner, started)
        request = ask(call)
        with without_gc():
            copied = _plan_and_copy(call, tree, request)
        call.phases.end("copy")
        call.phases.end_stall()
        work = partial(_finish, call, request, copied)
        return background.start(work, f"The background save to {request.folder}", owner)


def _plan_and_copy(
    call: Call, tree: Any, request: Request
) -> tuple[SavePlan, list[Array]] | Exception:
    mine = describe_on_all_ranks(call, tree, request.memory, request.selection)
    try:  # from here on every rank returns a future, whatever goes wrong
        plan = plan_save(call, mine, request.layout, request.memory, request.replicas)
        call.phases.end("plan")
        return plan, snapshot(call, plan.share, mine.state.sources)
    except Exception as error:
        return error


def _finish(call: Call, request: Request, copied: tuple[SavePlan, list[Array]] | Exception) -> None:
    with call:
        if isinstance(copied, Exception):
            raise copied
        plan, arrays = copied
        write_and_commit(call, request, plan, lambda numbers: [arrays[n] for n in numbers])
