"""`save_async`: a save that copies this rank's share first, and writes it from another thread."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from ..arrays.jobs import MEMORY
from ..format.form import Write
from ..format.manifest import Manifest
from ..live.capture import require_tree
from ..ranks.call import Call
from ..ranks.world import TIMEOUT, World, find_world
from ..storage.folder import PathLike, locate
from . import background
from . import snapshot as staging
from .describe import Description
from .planning import plan
from .save import Request, begin, look_at, store, taker

# For each world, the bytes that this rank held and that it wrote in its last background save.
_last: dict[tuple[int, ...], tuple[int | None, int]] = {}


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
        return Request.of(locate(path), overwrite, metadata, layout, memory, replicas)

    return save_later(find_world(group, collective), "save_async", timeout, tree, request)


def save_later(
    world: World, name: str, timeout: float, tree: Any, ask: Callable[[Call], Request]
) -> Future[None]:
    """Start a call on this thread, and end it on another. `ask` runs inside it."""
    with background.turn(), ExitStack() as stack:
        call = stack.enter_context(begin(world, name, timeout))
        request, mine = ask(call), look_at(tree, world)
        holds = staging.local_bytes(mine)
        # Past this round every rank returns a future, whatever goes wrong.
        plan_later = call.all_reduce(
            [_writes_all(holds, world)], lambda said: all(x for (x,) in said)
        )
        try:
            write = (_copy_then_plan if plan_later else _plan_then_copy)(call, request, mine, holds)
        except Exception as error:
            write = partial(_raise, error)
        rest = stack.pop_all()

        def finish() -> None:
            with rest:
                write()

        return background.start(finish, f"The background save to {request.folder}")


def _writes_all(holds: int | None, world: World) -> bool:
    """Whether this rank will likely write all that it holds. A wrong guess costs only memory."""
    if holds is None or len(world.ranks) == 1:
        return holds is not None
    held, wrote = _last.get(world.ranks, (None, 0))
    return held is not None and abs(holds - held) + held - wrote <= held // 50


def _copy_then_plan(
    call: Call, request: Request, mine: Description, holds: int | None
) -> Callable[[], None]:
    copied = staging.copy_all(mine, request.memory, call)

    def write() -> None:
        draft, share = _plan(call, request, copied, holds)
        store(call, request, draft, share, taker(copied, share))

    return write


def _plan_then_copy(
    call: Call, request: Request, mine: Description, holds: int | None
) -> Callable[[], None]:
    """Only the plan says which of its replicas this rank writes, and so has to copy."""
    draft, share = _plan(call, request, mine, holds)
    copies = staging.copy_share(mine, share, request.memory, call)
    return partial(store, call, request, draft, share, lambda numbers: [copies[i] for i in numbers])


def _plan(
    call: Call, request: Request, mine: Description, holds: int | None
) -> tuple[Manifest, list[Write]]:
    draft, share = plan(call, mine, request.layout, request.memory, request.replicas)
    _last[call.world.ranks] = holds, sum(write.nbytes for write in share)
    return draft, share


def _raise(error: Exception) -> None:
    raise error
