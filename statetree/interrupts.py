"""Clean-up that holds wherever Ctrl-C lands, in a `finally` block or an `__exit__` too.

Python cannot protect such a block from the interrupt itself. So a call registers how to undo each
thing before it starts that thing, and `guarded` does so again after any error. Undoing must
therefore be harmless when it has been done already, or when the thing never started.
"""

import _thread
import functools
import logging
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, ParamSpec, Self, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Without the lock that all instances share in Python 3.11: Ctrl-C can leave it held."""

        def __init__(self, function: Callable[..., object]) -> None:
            super().__init__(function)
            self.lock = nullcontext()


@dataclass
class Frame:
    """A guarded call that is under way on this thread."""

    name: str
    outer: "Frame | None"
    undo: list[Callable[[BaseException], object]] = field(default_factory=list)
    talks_to_ranks: bool = False
    changes_tree: bool = False


class _Current(threading.local):
    frame: Frame | None = None


_current = _Current()


def guarded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """If `function` raises, all that it passed to `on_error` runs first, the last one first."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        frame = Frame(function.__qualname__, _current.frame)
        try:
            _current.frame = frame
            result = function(*arguments, **options)
            _current.frame = frame.outer
            return result
        except BaseException as error:
            try:
                frame.undo.append(_unlock_logging)
                _undo(frame.undo, error)
            finally:
                _current.frame = frame.outer
            raise

    return call


def _unlock_logging(error: BaseException) -> None:
    """Ctrl-C inside `logging` can leave its locks held, and a background save logs."""
    frames = traceback.walk_tb(error.__traceback__)
    if not any(frame.f_code.co_filename == logging.__file__ for frame, _ in frames):
        return
    handlers = *logging.getLogger("statetree").handlers, *logging.root.handlers, logging.lastResort
    for lock in (vars(logging).get("_lock"), *(handler and handler.lock for handler in handlers)):
        if lock:
            with suppress(RuntimeError):  # this thread does not hold it
                lock.release()


def _undo(actions: list[Callable[[BaseException], object]], error: BaseException) -> None:
    """Each action runs even if a second Ctrl-C cuts an earlier one short."""
    while actions:
        try:
            actions.pop()(error)
        except BaseException:
            _undo(actions, error)
            raise


def current_frame() -> Frame:
    """The innermost guarded call; outside any, a frame that nothing looks at."""
    return _current.frame or Frame("", None)


def outer_frames() -> list[Frame]:
    """The calls that the current one has come in the middle of, as from a signal handler."""
    found, frame = [], current_frame().outer
    while frame:
        found.append(frame)
        frame = frame.outer
    return found


def on_error(action: Callable[[BaseException], object]) -> None:
    current_frame().undo.append(action)


class Undo:
    """Like an `ExitStack` of callbacks, but one that an interrupt cannot cut short."""

    def __init__(self) -> None:
        self._actions: list[tuple[Callable[..., object], tuple[object, ...]]] = []
        on_error(self.__exit__)

    def callback(self, action: Callable[..., object], *arguments: object) -> None:
        self._actions.append((action, arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.now()

    def now(self) -> None:
        while self._actions:
            action, arguments = self._actions[-1]
            action(*arguments)
            self._actions.pop()


def get_within(queue: SimpleQueue[Result], seconds: float) -> Result:
    """`queue.get(timeout=seconds)`, for a queue that one thread reads.

    Before Python 3.13, `get` loses its timeout if it wakes late and finds nothing. An earlier `put`
    can leave such a wake-up behind, which the first call here uses up.
    """
    with suppress(Empty):
        return queue.get_nowait()
    return queue.get(timeout=seconds)


def start_thread(thread: threading.Thread) -> None:
    """`thread.start()`, but from a thread that signals do not reach.

    Ctrl-C inside `start` can leave a lock held that the new thread then waits for, for ever.
    """
    if threading.current_thread() is not threading.main_thread():
        return thread.start()
    errors: list[RuntimeError | None] = []
    done: SimpleQueue[None] = SimpleQueue()
    starters: list[int] = []

    def start() -> None:
        try:
            errors.append(thread.start())  # type: ignore[func-returns-value]
        except RuntimeError as error:
            errors.append(error)
        done.put(None)

    try:
        starters.extend(map(_thread.start_new_thread, [start], [()]))  # one step, to a signal
        done.get()
    except BaseException:
        while starters and not errors:
            time.sleep(0.001)
        raise
    if errors[0]:
        raise errors[0]


def join_thread(thread: threading.Thread) -> None:
    """Wait for a thread that is about to end, if it was started."""
    while thread in threading.enumerate():
        thread.join()  # before Python 3.13, Ctrl-C in this makes the next one return at once
