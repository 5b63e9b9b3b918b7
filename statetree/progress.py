"""A progress bar for long work, in terminals and notebooks; and the line that the log gets."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

from . import late
from .interrupts import on_error

log = logging.getLogger("statetree")

DELAY = 1.0  # seconds of work before a bar appears

_drawing: "Progress | None" = None  # the outermost piece of work; what it calls stays quiet


class Work(Protocol):
    cost: int
    size: int


AnyWork = TypeVar("AnyWork", bound=Work)


class Progress:
    """Counts up to `total` bytes, or other `unit`s. Only rank 0's main thread draws."""

    def __init__(self, label: str, total: int, show: bool = True, unit: str = "B") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._show = show and threading.current_thread() is threading.main_thread()
        self._done = 0
        self._bar: Any = None

    def __enter__(self) -> Self:
        global _drawing
        self._started = time.monotonic()
        on_error(self.__exit__)
        self._show = self._show and not _drawing and _is_watched() and _leads()
        if self._show:
            _drawing = self
        return self

    def __exit__(self, *_: object) -> None:
        global _drawing
        self._show = False
        if _drawing is self:
            _drawing = None
        if self._bar is not None:
            self._bar.close()

    def advance(self, amount: int) -> None:
        if not self._show:
            return
        amount = min(amount, self._total - self._done)
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._started >= DELAY:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label,
                total=self._total,
                initial=self._done,
                unit=self._unit,
                unit_scale=self._unit == "B",
                leave=False,
                # On standard error, a finished bar would leave an empty red strip in a notebook.
                file=sys.stdout if _is_notebook(sys.stdout) else sys.stderr,
            )

    def track(self, jobs: Iterable[AnyWork], copies: int = 1) -> Iterator[AnyWork]:
        """`jobs`, counted as they are taken: by `size`, else as `cost` over `copies`."""
        for job in jobs:
            yield job
            self.advance(job.size or job.cost // copies)


def _leads() -> bool:
    world = (bridge := late.torch_bridge()) and bridge.world(None)
    return world is None or world.rank == 0


def _is_notebook(stream: object) -> bool:
    return type(stream).__module__.startswith("ipykernel.")


def _is_watched() -> bool:
    if _is_notebook(sys.stderr):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is no stream, or it is closed
        return False


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


class Phases:
    """How long each phase of a call took on this rank, and how much of that was its own work."""

    def __init__(self, started: float | None = None) -> None:
        self.started = self._last = time.monotonic() if started is None else started
        self.waited = 0.0  # for other ranks, in the phase that is under way
        self.stall: float | None = None  # set if the caller went on before the call had ended
        self._seconds: dict[str, float] = {}
        self.own: dict[str, float] = {}

    def end(self, phase: str) -> None:
        """Add the time since the last phase ended to `phase`."""
        now = time.monotonic()
        seconds, waited, self._last, self.waited = now - self._last, self.waited, now, 0.0
        self._seconds[phase] = self._seconds.get(phase, 0) + seconds
        # Clocks differ, but all ranks end "join" together: the later one came, the less it took.
        own = -seconds if phase == "join" else seconds - waited
        self.own[phase] = round(self.own.get(phase, 0) + own, 4)

    def end_stall(self) -> None:
        self.stall = time.monotonic() - self.started

    def text(self, by_rank: Mapping[int, Mapping[str, float]]) -> str:
        """The stall, the phases and the slowest rank, given each rank's `own`."""
        stall = self._last - self.started if self.stall is None else self.stall
        phases = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in self._seconds.items())
        text = f"stall {stall:.2f} s; {phases}; "
        if len(by_rank) == 1:
            return text
        slowest = max(by_rank, key=lambda rank: sum(by_rank[rank].values()))
        behind = {}
        for phase, seconds in by_rank[slowest].items():
            times = sorted(own.get(phase, 0) for own in by_rank.values())
            behind[phase] = seconds - times[(len(times) - 1) // 2]
        worst = max(behind, key=behind.__getitem__)
        return f"{text}slowest: rank {slowest}, {behind[worst]:.2f} s behind in {worst}; "


def log_transfer(verb: str, nbytes: int, where: str, started: float, more: str = "") -> None:
    seconds = max(time.monotonic() - started, 1e-9)
    size, rate = size_text(nbytes), size_text(nbytes / seconds)
    log.info("%s %s %s in %.2f s (%s%s/s)", verb, size, where, seconds, more, rate)
