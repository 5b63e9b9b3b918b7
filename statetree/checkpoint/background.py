"""The one save that may be running in the background, and the error that nobody has looked at."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache

log = logging.getLogger("statetree")


class Pending(Future[None]):
    """A future that knows whether anyone has asked for its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


turn = threading.RLock()  # held from the call of a background save until its thread has started
_thread: threading.Thread | None = None
_future: Pending | None = None


def start(work: Callable[[], None], what: str) -> Pending:
    """Run `work` on a thread that the interpreter waits for when it exits."""
    global _thread, _future
    future = Pending()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            log.error("%s failed: %s", what, error)  # now: the next save may be an hour away
            future.set_exception(error)
        else:
            future.set_result(None)

    _watch_exit_of(os.getpid())
    thread = threading.Thread(target=run, name="statetree-save", daemon=False)
    try:
        thread.start()
    except RuntimeError:  # no more threads are to be had
        run()
    else:
        _thread = thread
        if not threading.main_thread().is_alive():  # an exit handler: nobody else will wait
            thread.join()
    _future = future
    return future


def join() -> None:
    """Wait for the background save, if there is one."""
    if _thread not in (None, threading.current_thread()):
        _thread.join()


def wait() -> None:
    """Wait for the background save, and raise its error if nobody has seen it."""
    global _future
    join()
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


def _forget() -> None:
    global turn, _thread, _future
    turn, _thread, _future = threading.RLock(), None, None


atexit.register(_report_at_exit)
os.register_at_fork(after_in_child=_forget)
