"""`Run`: the numbered checkpoints of one training run."""

import operator
import secrets
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from .. import late
from ..arrays.jobs import MEMORY, check_memory, io_timeout
from ..errors import StateTreeError
from ..format.manifest import MANIFEST
from ..live.capture import require_tree
from ..ranks.call import Call, check_timeout
from ..ranks.world import TIMEOUT, World, find_world
from ..restoring.open import Checkpoint, open
from ..restoring.restore import restore
from ..saving import background
from ..saving.background import join_background_save
from ..saving.save import Request, begin, check_layout, check_replicas, save_now
from ..saving.save_async import save_later
from ..storage.folder import PathLike, locate
from ..tree.paths import Globs
from .keeper import Keeper, Retention
from .resume import resume
from .schedule import Schedule
from .steps import Known, Step, record, survey

if TYPE_CHECKING:
    from ..view.table import Table


class Run:
    """Checkpoints at `dir/<step>`, with one job that writes them and any number that read.

    The newest is the one committed last, whatever its number. Every rank calls `save` and
    `restore`; making a `Run`, and all its other methods, are local and write nothing. Leaving a
    `with` block waits for the last save.

    Kept are the `keep` newest (all, if None), the steps that `keep_every` divides, and with
    `keep_best` "min" or "max" the one with the best `metric`.

    `save` skips a step unless `every` divides it or `every_seconds` have passed since the last
    save; with neither, it skips none. It writes in the background unless `background` is false.

    With `signals=True`, SIGTERM or SIGUSR1 to any rank makes the next `save` write on all of them,
    and `should_stop` turn true. A list of signals serves too.

    `layout`, `group`, `collective`, `timeout`, `memory` and `replicas` are as in `statetree.save`.
    """

    def __init__(
        self,
        dir: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: Literal["min", "max"] | None = None,
        every: int | None = None,
        every_seconds: float | None = None,
        background: bool = True,
        signals: bool | Iterable[int] = False,
        layout: str = "auto",
        group: Any = None,
        collective: bool = True,
        timeout: float = TIMEOUT,
        memory: int = MEMORY,
        replicas: Literal["check", "first"] = "check",
    ) -> None:
        self._folder = locate(dir)
        self._retention = _retention(keep, keep_every, keep_best)
        self._background, self._layout = background, check_layout(layout)
        self._group, self._collective = group, collective
        self._timeout, self._memory = check_timeout(timeout), check_memory(memory)
        self._replicas = check_replicas(replicas)
        self._known: Known = {}
        self._damaged: set[str] = set()
        self._keeper: Keeper | None = None  # on the leader, once it has saved
        self._writing = self._should_stop = False
        self._schedule = _schedule(every, every_seconds, signals)

    def __repr__(self) -> str:
        return f"Run({self.dir!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self.wait()
                if self._schedule.votes:  # a slower rank still needs the store, and so its host
                    with Call(self._world(), "Run.__exit__", self._timeout):
                        pass
        finally:
            self._settle()
            self._schedule.close()
            keeper, self._keeper, self._writing = self._keeper, None, False
            if keeper:
                with suppress(OSError), io_timeout(self._timeout):
                    keeper.lease.end()

    def save(
        self,
        step: int,
        tree: Any,
        *,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, Any] | None = None,
        force: bool = False,
    ) -> bool:
        """Save `tree` as `step` if one is due or `force` is true, and say whether it was.

        When this returns the tree may be changed again. A step that exists is replaced. Old
        checkpoints go only after this one is committed. The first rank's `metric` and `metadata`
        are kept. If the last background save failed and nobody saw it, its error is raised.
        """
        step, world = _step(step), self._world()
        if not self._writing:
            self._start_writing(world)
        decision = self._schedule.decide(step)
        if decision == "skip" and not force:
            return False

        def request(call: Call) -> Request:
            require_tree(tree, "Run.save")
            return self._request(call, step, metric, metadata)

        name = f"Run.save({step})"
        if self._background and decision != "stop":
            save_later(world, name, self._timeout, tree, request)
        else:
            with begin(world, name, self._timeout) as call:
                save_now(call, tree, request(call))
        self._schedule.saved()
        self._should_stop |= decision == "stop"
        return True

    def _start_writing(self, world: World) -> None:
        def take_folder(_: object) -> str:
            self._keeper = Keeper(self._folder, self._retention, self._damaged)
            return secrets.token_hex(8)

        with begin(world, "Run.save", self._timeout) as call:
            self._schedule.connect(world, call.all_reduce((), take_folder))
        self._writing = True

    def _request(self, call: Call, step: int, metric: Any, metadata: Any) -> Request:
        if not isinstance(metric, SupportsFloat | None):
            raise TypeError(f"metric is a number, got {type(metric).__name__}.")
        score = None if metric is None else float(getattr(metric, "detach", lambda: metric)())
        folder, keeper = self._folder.child(str(step)), self._keeper
        request = Request.of(folder, True, metadata, self._layout, self._memory, self._replicas)
        if keeper is None:
            return request
        return replace(
            request,
            before_claim=lambda: record(keeper.prepare(step, call.progress), score),
            after_commit=lambda: keeper.tidy(step, call.progress),
        )

    def wait(self) -> None:
        """Wait until the last save is durable, and raise its error if it failed."""
        background.wait()

    @property
    def should_stop(self) -> bool:
        """True once a signal has come and the checkpoint that it asked for is durable."""
        return self._should_stop

    def restore(
        self,
        tree: Any,
        step: int | None = None,
        *,
        only: Globs = None,
        skip: Globs = None,
        strict: bool = True,
    ) -> Any:
        """Fill `tree` as `statetree.restore` does, from `step` or the newest whole checkpoint.

        With no checkpoint at all, `tree` is returned as it is. A damaged one is passed over with a
        warning, unless it is the `step` asked for; if all are damaged, that is a `CorruptError`.
        A mismatch is never passed over.
        """
        if isinstance(tree, int):
            raise TypeError(f"Run.restore takes the tree first, and got {tree!r} in its place.")
        require_tree(tree, "Run.restore")

        def restore_step(number: int) -> Any:
            return restore(
                tree,
                self.path(number),
                only=only,
                skip=skip,
                strict=strict,
                group=self._group,
                collective=self._collective,
                timeout=self._timeout,
                memory=self._memory,
            )

        if step is not None:
            return restore_step(self._require(step, self._survey_together()))
        where = self._folder.address
        return resume(tree, where, strict, self._survey_together, restore_step, self._damaged)

    @property
    def dir(self) -> str:
        return self._folder.url

    def path(self, step: int) -> str:
        """Where the checkpoint of `step` lies, or would lie."""
        return f"{self._folder.address}/{_step(step)}"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in ascending order.

        Like `latest`, `best` and `open`, this first waits for the run's own background save.
        """
        return sorted(step.number for step in self._whole())

    @property
    def latest(self) -> int | None:
        """The step that was committed last, or None."""
        return next((step.number for step in reversed(self._whole())), None)

    @property
    def best(self) -> int | None:
        """The step with the lowest metric, or the highest if `keep_best` is "max"; or None."""
        step = self._retention.pick_best(self._whole())
        return None if step is None else step.number

    def open(self, step: int | None = None) -> Checkpoint:
        """`statetree.open` of `step`, or of the latest."""
        self._settle()
        if step is not None:
            with suppress(FileNotFoundError):
                return open(self.path(step))
        elif (step := self.latest) is None:
            raise FileNotFoundError(f"The run {self.dir} has no checkpoint.")
        return open(self.path(self._require(step, self._survey())))

    def history(
        self,
        only: Globs,
        stat: str | Callable[[Any], Any] | None = None,
        *,
        index: Any = None,
        skip: Globs = None,
        steps: Iterable[int] | None = None,
    ) -> "Table":
        """The leaves that `only` matches across steps: a table of `step`, `path` and `value`.

        The value is `stat`, a column of `stats` or a function of a NumPy array, of the leaf or of
        `leaf[index]`. With only `index` it is that slice; with neither, an array's norm or a
        plain value itself.
        """
        history: Callable[..., Table] = late.module("view.history").history
        return history(self, only, stat, index=index, skip=skip, steps=steps)

    def _world(self) -> World:
        return find_world(self._group, self._collective)

    def _settle(self) -> None:
        if self._writing:
            join_background_save()

    def _survey(self) -> list[Step]:
        self._settle()
        return survey(self._folder, self._known)

    def _whole(self) -> list[Step]:
        return [step for step in self._survey() if step.state == "whole"]

    def _survey_together(self) -> list[Step]:
        def look(_: object) -> list[tuple[Any, ...]]:
            steps = self._survey()
            if not steps and self._folder.version(MANIFEST) is not None:
                raise StateTreeError(
                    f"{self.dir} is a checkpoint; a run is a folder of checkpoints. Pass it to "
                    "statetree.restore, or give Run the folder above it."
                )
            return [astuple(step) for step in steps]

        join_background_save()
        with Call(self._world(), "Run.restore", self._timeout) as call:
            found = call.all_reduce((), look)
        return [Step(*fields) for fields in found]

    def _require(self, step: int, steps: list[Step]) -> int:
        if (step := _step(step)) not in [s.number for s in steps if s.state != "unfinished"]:
            numbers = sorted(s.number for s in steps if s.state == "whole")
            listed = "..., " * (len(numbers) > 10) + ", ".join(map(str, numbers[-10:]))
            raise FileNotFoundError(
                f"The run {self.dir} has no step {step}. It has {listed or 'none'}."
            )
        return step


def _step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(
            f"A step is an integer (in Run.save, before the tree); got {type(step).__name__}."
        ) from None
    if number < 0:
        raise ValueError(f"A step is 0 or more, got {number}. The newest is `run.latest`.")
    return int(number)


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} is an integer of 1 or more, or None; got {value!r}.")
    return int(value)


def _retention(keep: Any, every: Any, best: Any) -> Retention:
    if best not in (None, "min", "max"):
        raise ValueError(
            f'keep_best is "min" or "max", of the metric= that Run.save is given; got {best!r}.'
        )
    return Retention(_count("keep", keep), _count("keep_every", every), best)


def _schedule(every: Any, seconds: Any, signals: bool | Iterable[int]) -> Schedule:
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
        raise ValueError(f"every_seconds is a number above 0, or None; got {seconds!r}.")
    if isinstance(signals, bool):
        signals = (signal.SIGTERM, signal.SIGUSR1) if signals else ()
    numbers = list(dict.fromkeys(signals)) if isinstance(signals, Iterable) else [signals]
    if not set(numbers) <= signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        raise ValueError(
            f"signals is True, or a list of those that can be caught; got {signals!r}."
        )
    return Schedule(_count("every", every), None if seconds is None else float(seconds), numbers)
