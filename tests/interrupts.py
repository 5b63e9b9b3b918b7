"""Runs something at the n-th line that this thread executes, as a signal handler would."""

import dis
import sys
from collections import Counter


def _leaves_a_built_in_lock(frame):
    """A tracer is called between a `with` block and a built-in `__exit__`; a handler never is."""
    code = frame.f_code
    if code.co_qualname not in ("enumerate", "Thread._stop"):
        return False
    return dis.opname[code.co_code[frame.f_lasti]] in ("LOAD_CONST", "SWAP")


class AtLine:
    """Counts the lines that run inside `call`, in any library, and acts before line number `at`."""

    def __init__(self, at=None, action=None):
        self.at, self.action = at, action or self._ctrl_c
        self.lines = []  # (file, line number), in the order in which they ran

    @staticmethod
    def _ctrl_c():
        raise KeyboardInterrupt

    def _trace(self, frame, event, _):
        if event == "line" and not _leaves_a_built_in_lock(frame):
            self.lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(self.lines) - 1 == self.at:
                sys.settrace(None)
                self.action()
                return None
        return self._trace

    def call(self, function):
        """Return whether `function` ended in a KeyboardInterrupt."""
        trace = self._trace  # kept, or ending the trace in a finalizer frees it under Python 3.11
        try:
            sys.settrace(trace)
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    @property
    def where(self):
        return f"line {self.at} of the call, {':'.join(map(str, self.lines[-1]))}"

    def first_and_last_visits(self):
        """The positions in `lines`, without those in the middle of a loop."""
        total, seen, found = Counter(self.lines), Counter(), []
        for at, line in enumerate(self.lines):
            seen[line] += 1
            if seen[line] in (1, total[line]):
                found.append(at)
        return found
