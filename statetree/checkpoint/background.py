"""The one save that may be running in the background, and the error that nobody has looked at."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future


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


_current: list[tuple[threading.Thread, Pending]] = []
os.register_at_fork(after_in_child=_current.clear)


def start(work: Callable[[], None]) -> Pending:
    """Run `work` on a thread that the interpreter waits for when it exits."""
    future = Pending()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    thread = threading.Thread(target=run, name="statetree-save", daemon=False)
    thread.start()
    _current[:] = [(thread, future)]
    return future


def join() -> None:
    """Wait for the background save, if there is one."""
    for thread, _ in _current:
        if thread is not threading.current_thread():
            thread.join()


def wait() -> None:
    """Wait for the background save, and raise its error if nobody has seen it."""
    join()
    while _current:
        _, future = _current.pop()
        if not future.seen and (error := future.exception()):
            error.add_note("This is the failure of an earlier background save.")
            raise error


@atexit.register
def _report_at_exit() -> None:
    try:
        wait()
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the exit status
