"""The thread of the one background save, and the reporting of an error that nobody has seen."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache

log = logging.getLogger("statetree")


class SaveFuture(Future[None]):
    """A future that records whether anyone has asked for its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class _Thread(threading.Thread):
    """Has its own `ended`: before Python 3.13, Ctrl-C in `join` marks a running thread as done."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="statetree-save", daemon=False)
        self.may_run, self.ended = threading.Event(), threading.Event()

    def start(self) -> None:
        try:
            super().start()
        finally:
            self.may_run.set()

    def run(self) -> None:
        try:
            self.may_run.wait()  # otherwise the caller would wait for the GIL before it returns
            super().run()
        finally:
            self.ended.set()


_lock = threading.RLock()
_thread: _Thread | None = None
_future: SaveFuture | None = None


@contextmanager
def exclusive() -> Iterator[None]:
    """Wait for the last background save, and keep other threads from starting the next one."""
    while True:
        join_background_save()  # not under the lock, which a callback of the last future may want
        with _lock:
            if not _running():
                yield
                return


def start(work: Callable[[], None], what: str) -> SaveFuture:
    """Run `work` on a thread that the interpreter waits for when it exits."""
    global _thread, _future
    future = SaveFuture()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            log.error("%s failed: %s", what, error)  # at once, as the next save may be hours away
            future.set_exception(error)
        else:
            future.set_result(None)

    _watch_exit_of(os.getpid())
    thread = _Thread(run)
    try:
        thread.start()
    except RuntimeError:  # the process cannot start another thread
        run()
    else:
        _thread = thread
        if not threading.main_thread().is_alive():  # in an exit handler, nobody else will wait
            thread.join()
    _future = future
    return future


def _running() -> _Thread | None:
    """Return the thread of the background save, unless it has ended or is this one."""
    thread = _thread
    if thread is None or thread is threading.current_thread() or thread.ended.is_set():
        return None
    return thread


def join_background_save() -> None:
    """Wait for the background save, if there is one."""
    while thread := _running():
        thread.ended.wait()
        thread.join()


def wait() -> None:
    """Wait for the background save, and raise its error if nobody has seen it."""
    global _future
    join_background_save()
    future, _future = _future, None
    if future and not future.seen and (error := future.exception()):
        error.add_note("This is the failure of an earlier background save.")
        raise error


def _report_at_exit() -> None:
    try:
        wait()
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
    global _lock, _thread, _future
    _lock, _thread, _future = threading.RLock(), None, None


atexit.register(_report_at_exit)
os.register_at_fork(after_in_child=_reset_after_fork)
