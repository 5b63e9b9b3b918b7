"""The thread of the one background save, and the reporting of an error that nobody has seen."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue

from ..interrupts import Undo, join_thread, on_error, outer_frames, start_thread
from ..ranks.failures import nested

log = logging.getLogger("statetree")


class SaveFuture(Future[None]):
    """A future that records whether anyone has asked for its outcome."""

    seen = False
    owner: object = None  # the `Run` that started the save, which alone is told of its failure

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class _Thread(threading.Thread):
    """Waits until the caller either releases or cancels it, so that one of the two owns the work.

    It has its own `ended`: before Python 3.13, Ctrl-C in `join` marks a running thread as done.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="statetree-save", daemon=False)
        self.is_released = self.has_ended = False
        self._decided: SimpleQueue[None] = SimpleQueue()
        self._ended: SimpleQueue[None] = SimpleQueue()

    def run(self) -> None:
        try:
            self._decided.get()
            if self.is_released:
                super().run()
        finally:
            self.has_ended = True
            self._ended.put(None)

    def release(self) -> None:
        self.is_released = True
        self._decided.put(None)

    def finish(self, *_: object) -> None:
        """Wait for the work if it has been released, and else cancel it."""
        self._decided.put(None)
        try:
            while self.is_released and not self.has_ended:
                with suppress(Empty):
                    self._ended.get(timeout=0.05)
        finally:  # for the next waiter, whose `get` may have lost its timeout: see `get_within`
            self._ended.put(None)
        join_thread(self)


_lock = threading.RLock()
_thread: _Thread | None = None
_futures: list[SaveFuture] = []  # those whose failure, if any, may not have been seen


def exclusive(name: str) -> Undo:
    """Wait for the last background save, and keep other threads from starting the next one."""
    if outer := outer_frames():  # that call may be filling the one buffer of background saves
        raise nested(name, outer[0].name)
    undo = Undo()
    undo.callback(_unlock)
    while True:
        join_background_save()  # not under the lock, which a callback of the last future may want
        _lock.acquire()
        if not _running():
            return undo
        _lock.release()


def _unlock() -> None:
    with suppress(RuntimeError):  # this thread does not hold it
        _lock.release()


def start(work: Callable[[], None], what: str, owner: object) -> SaveFuture:
    """Run `work` on a thread that the interpreter waits for when it exits."""
    global _thread
    future = SaveFuture()
    future.owner = owner
    future.set_running_or_notify_cancel()

    def run() -> None:
        _futures.append(future)
        try:
            work()
        except BaseException as error:
            log.error("%s failed: %s", what, error)  # at once, as the next save may be hours away
            future.set_exception(error)
        else:
            _futures.remove(future)
            future.set_result(None)

    _watch_exit_of(os.getpid())
    thread = _Thread(run)
    on_error(thread.finish)
    try:
        start_thread(thread)
    except RuntimeError:  # the process cannot start another thread
        run()
        return future
    _thread = thread
    thread.release()  # last, or the caller would wait for the GIL before it returns
    if not threading.main_thread().is_alive():  # in an exit handler, nobody else will wait
        thread.finish()
    return future


def _running() -> _Thread | None:
    """Return the thread of the background save, unless it has ended or is this one."""
    thread = _thread
    if thread and thread.is_released and not thread.has_ended:
        return None if thread is threading.current_thread() else thread
    return None


def join_background_save() -> None:
    """Wait for the background save, if there is one."""
    while thread := _running():
        thread.finish()


def wait(owner: object = None) -> None:
    """Wait for the background save, and raise an unseen error that is `owner`'s or nobody's."""
    join_background_save()
    for future in [future for future in _futures if future.done()]:
        if future.seen or future.owner is None or future.owner is owner:
            _futures.remove(future)
            if not future.seen and (error := future.exception()):
                error.add_note("This is the failure of an earlier background save.")
                raise error


def _report_at_exit() -> None:
    try:
        join_background_save()
        for future in list(_futures):
            wait(future.owner)
    except Exception:
        traceback.print_exc()
        logging.shutdown()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(1)  # an exit handler has no other way to set the exit status


@cache
def _watch_exit_of(pid: int) -> None:
    """A child that multiprocessing forked runs its own exit handlers, but not `atexit`'s."""
    if "multiprocessing" in sys.modules:
        from multiprocessing import parent_process, util

        if parent_process():
            util.Finalize(None, _report_at_exit, exitpriority=-1000)


def _reset_after_fork() -> None:
    global _lock, _thread
    _lock, _thread = threading.RLock(), None
    _futures.clear()


atexit.register(_report_at_exit)
os.register_at_fork(after_in_child=_reset_after_fork)
