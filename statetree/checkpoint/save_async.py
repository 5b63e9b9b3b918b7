"""`save_async`: a save that copies this rank's share first, and writes it from another thread."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from ..arrays import pump
from ..plan.writes import writes
from ..store.folder import PathLike, locate
from . import background, staging
from .call import Call
from .capture import require_tree
from .planning import plan
from .save import Request, begin, look_at, store
from .world import TIMEOUT, World, find_world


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
    memory: int = pump.MEMORY,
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
        return Request.of(locate(path), overwrite, metadata, layout, memory)

    return save_later(find_world(group, collective), "save_async", timeout, tree, request)


def save_later(
    world: World, name: str, timeout: float, tree: Any, ask: Callable[[Call], Request]
) -> Future[None]:
    """Start a call on this thread, and end it on another. `ask` runs inside it."""
    with background.turn, ExitStack() as stack:
        call = stack.enter_context(begin(world, name, timeout))
        request, mine = ask(call), look_at(tree, world)
        draft = plan(call, mine, request.layout, request.memory)
        share, failure = list(writes(draft.arrays, world.rank)), None
        try:
            slots = staging.make_room(share)
            staging.fill(slots, share, mine.sources, request.memory, call)
        except Exception as error:
            failure = error  # the other ranks have returned, so this one must too
        rest = stack.pop_all()

        def finish() -> None:
            with rest:
                if failure:
                    raise failure
                store(call, request, draft, share, slots.__getitem__)

        return background.start(finish, f"The background save to {request.folder}")
