"""`Run`: the numbered checkpoints of one training run."""

import operator
import secrets
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat, SupportsIndex

from .. import late
from ..arrays.jobs import MEMORY, check_memory, io_timeout
from ..format.manifest import MANIFEST
from ..interrupts import current_frame, guarded
from ..live.capture import require_tree
from ..ranks.call import Call, check_timeout
from ..ranks.world import TIMEOUT, World, find_world
from ..restoring.open import Checkpoint
from ..restoring.restore import restore
from ..saving import background
from ..saving.background import join_background_save
from ..saving.save import Request, begin, check_layout, check_replicas, save_now
from ..saving.save_async import save_later
from ..storage.folder import Folder, PathLike, locate
from ..tree.paths import Globs, Selection
from . import live, pins
from .resume import check_is_new, resume
from .retention import Best, Retention, RunWriter, Seen
from .schedule import Schedule
from .steps import Step, StepCache, list_steps, resumable

if TYPE_CHECKING:
    from ..view.table import Table


class Run:
    """A checkpoint manager for `dir/<step>`. One job writes the steps, and any number may read.

    It also reads the steps that other tools wrote there, such as `checkpoint-500` or `step_500.pt`,
    and resumes from them until it has committed one of its own. It never removes those.

    The newest step is the one committed last, whatever its number. Every rank calls `save` and
    `restore`. The other methods are local, and only `pin` and `unpin` write. Leaving a `with`
    block waits for the last save.

    The run keeps the `keep` newest steps (all, if None), the multiples of `keep_every`, and, if
    `keep_best` is "min" or "max", the step with the best `metric`.

    `save` skips a step unless it is a multiple of `every` or `every_seconds` have passed since the
    last save; with neither, it skips none. It writes in the background if `background` is true.

    With `signals=True`, SIGTERM or SIGUSR1 to any rank makes the next `save` write on all of them,
    after which `should_stop` is true. You can also pass a list of signals.

    With `incremental=True`, each save has as its `base` the step that was last saved or restored.

    `on_commit(step, path)` is called on the first rank once a step is durable, on the thread that
    wrote it. If it raises, the step stays, and the error comes out as a failed save's does.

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
        incremental: bool = False,
        on_commit: Callable[[int, str], object] | None = None,
    ) -> None:
        if not (on_commit is None or callable(on_commit)):
            raise TypeError(f"on_commit is a function of a step and a path; got {on_commit!r}.")
        self._folder = locate(dir)
        self._retention = _retention(keep, keep_every, keep_best)
        self._background, self._layout = background, check_layout(layout)
        self._group, self._collective = group, collective
        self._timeout, self._memory = check_timeout(timeout), check_memory(memory)
        self._replicas = check_replicas(replicas)
        self._incremental, self._on_commit = incremental, on_commit
        self._base: Folder | None = None
        self._cache: StepCache = {}
        self._seen = Seen()
        self._foreign: dict[int, Step] = {}  # other tools' steps, as they were last listed
        self._writer: RunWriter | None = None  # only on rank 0, once it has saved
        self._writing = self._should_stop = False
        self._schedule = _schedule(every, every_seconds, signals)

    def __repr__(self) -> str:
        return str(late.module("view.run").run_text(self))

    def _repr_html_(self) -> str:
        return str(late.module("view.run").run_html(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self.wait()
                if self._schedule.uses_store:  # a slower rank still needs the store's host
                    with Call(self._world(), "Run.__exit__", self._timeout):
                        pass
        finally:
            self._join_own_save()
            self._schedule.close()
            writer, self._writer, self._writing = self._writer, None, False
            if writer:
                with suppress(OSError), io_timeout(self._timeout):
                    writer.close()

    @guarded
    def save(
        self,
        step: int,
        tree: Any,
        *,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, Any] | None = None,
        force: bool = False,
        only: Globs = None,
        skip: Globs = None,
    ) -> bool:
        """Save `tree` as `step` if one is due or `force` is true, and say whether it was.

        When this returns the tree may be changed again. A step that exists is replaced. Old
        steps are deleted only after this one is committed. Rank 0's `metric` and `metadata`
        are kept. If the last background save failed and nobody saw it, its error is raised.
        `only` and `skip` select paths, as in `save`.
        """
        step, world = _step(step), self._world()
        if not self._writing:
            self._start_writing(world)
        decision = self._schedule.decide(step)
        if decision == "skip" and not force:
            return False

        def request(call: Call) -> Request:
            require_tree(tree, "Run.save")
            selection = Selection(only, skip)
            return replace(self._request(call, step, metric, metadata), selection=selection)

        name = f"Run.save({step})"
        if self._background and decision != "stop":
            save_later(world, name, self._timeout, tree, request, self)
        else:
            with begin(world, name, self._timeout, self) as call:
                save_now(call, tree, request(call))
        self._schedule.saved()
        self._should_stop |= decision == "stop"
        return True

    def _start_writing(self, world: World) -> None:
        def lock_folder(_: object) -> str:
            self._writer = RunWriter(self._folder, self._retention, self._seen, self._cache)
            return secrets.token_hex(8)

        with begin(world, "Run.save", self._timeout, self) as call:
            self._schedule.connect(world, call.all_reduce((), lock_folder))
        self._writing = True

    def _request(self, call: Call, step: int, metric: object, metadata: Any) -> Request:
        if not isinstance(metric, SupportsFloat | None):
            raise TypeError(f"metric is a number, got {type(metric).__name__}.")
        score = None if metric is None else float(getattr(metric, "detach", lambda: metric)())
        folder, writer = self._folder.child(str(step)), self._writer
        request = Request.of(folder, True, metadata, self._layout, self._memory, self._replicas)
        if self._incremental:
            use_as_base = partial(setattr, self, "_base", folder)
            request = replace(request, incremental=True, base=self._base, on_saved=use_as_base)
        if writer is None:
            return request

        def after_commit() -> None:
            writer.after_commit(step, call.progress)
            if self._on_commit:
                call.progress()
                on_commit(self._on_commit, step, f"{self._folder.address}/{step}")

        return replace(
            request,
            before_begin=lambda: writer.before_save(step, score, call.progress),
            transaction=partial(writer.begin, step),
            after_commit=after_commit,
        )

    def wait(self) -> None:
        """Wait until the last save is durable, and raise its error if it failed."""
        background.wait(self)

    @property
    def should_stop(self) -> bool:
        """True once a signal has come and the checkpoint that it asked for is durable."""
        return self._should_stop

    @guarded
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

        With no checkpoint at all, `tree` is returned as it is. A damaged one is skipped with a
        warning, unless it is the `step` asked for; if all are damaged, that is a `CorruptError`.
        A mismatch is never skipped.
        """
        if isinstance(tree, int):
            raise TypeError(f"Run.restore takes the tree first, and got {tree!r} in its place.")
        require_tree(tree, "Run.restore")

        def restore_step(found: Step) -> Any:
            source: str | Checkpoint = found.path(where)
            if found.source == "other":  # in a call, so that one rank's error is raised on all
                with Call(self._world(), "Run.restore", self._timeout), io_timeout(self._timeout):
                    source = found.open(where)
            restored = restore(
                tree,
                source,
                only=only,
                skip=skip,
                strict=strict,
                group=self._group,
                collective=self._collective,
                timeout=self._timeout,
                memory=self._memory,
            )
            self._base = None if found.source == "other" else self._folder.child(str(found.number))
            return restored

        where = self._folder.address
        if step is not None:
            return restore_step(self._require(step, self._broadcast_steps()))
        return resume(tree, where, strict, self._broadcast_steps, restore_step, self._seen.damaged)

    @property
    def dir(self) -> str:
        return self._folder.url

    def path(self, step: int) -> str:
        """The path of the checkpoint of `step`, or else where `save` would put it."""
        return self._find(_step(step)).path(self._folder.address)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in ascending order.

        Like `latest`, `best` and `open`, this first waits for the run's own background save.
        """
        return sorted(step.number for step in self._whole_steps())

    @property
    def latest(self) -> int | None:
        """The step that was committed last, or None."""
        steps = reversed(resumable(self._list_steps()))
        return next((step.number for step in steps if step.state == "whole"), None)

    @property
    def best(self) -> int | None:
        """The step with the lowest metric, or the highest if `keep_best` is "max"; or None."""
        step = self._retention.pick_best(self._whole_steps())
        return None if step is None else step.number

    def open(self, step: int | None = None) -> Checkpoint:
        """Open `step`, or the latest step, as `statetree.open` does.

        A Hugging Face Trainer's step has "model", "optim", "scheduler" and "trainer_state".
        """
        self._join_own_save()
        if step is not None:
            with suppress(FileNotFoundError):
                return self._find(_step(step)).open(self._folder.address)
        elif (step := self.latest) is None:
            raise self._no_steps()
        return self._require(step, self._list_steps()).open(self._folder.address)

    def follow(self, timeout: float | None = None) -> Iterator[int]:
        """Yield each step as it is committed, those present first, as for an evaluation job.

        It ends once it has waited `timeout` seconds for a new one. The folder need not exist yet.
        A step that is saved again is yielded again, and one that is already removed is passed over.
        """
        if not (timeout is None or (isinstance(timeout, Real) and float(timeout) >= 0)):
            raise ValueError(f"timeout is a number of seconds, or None; got {timeout!r}.")
        self._join_own_save()
        return live.follow(self._folder, self._peek, timeout)

    def pin(self, step: int) -> None:
        """Keep `step` from retention, in every job, until some process calls `unpin`.

        Raises FileNotFoundError if there is no such step, or if retention took it first.
        """
        self._join_own_save()
        with io_timeout(self._timeout):
            if self._find(step := _step(step)).state == "whole":
                pins.pin(self._folder, step, self._timeout)
                if self._find(step).state == "whole":
                    return
                pins.unpin(self._folder, step)
            self._require(step, [found for found in self._peek() if found.number != step])

    def unpin(self, step: int) -> None:
        """Let retention take `step` after the next save. It need not be pinned, or exist."""
        with io_timeout(self._timeout):
            if pins.is_pinned(self._folder, step := _step(step)):
                pins.unpin(self._folder, step)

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

    def _join_own_save(self) -> None:
        if self._writing:
            join_background_save()

    def _list_steps(self) -> list[Step]:
        self._join_own_save()
        self._seen.listed(steps := self._peek())
        return steps

    def _peek(self) -> list[Step]:
        """List the steps without waiting for a save, and without counting them as seen."""
        with io_timeout(self._timeout):
            steps = list_steps(self._folder, self._cache)
        self._foreign = {step.number: step for step in steps if step.source == "other"}
        return steps

    def _find(self, number: int) -> Step:
        """Where the step lies. The folder is listed only if that is not known yet."""
        if self._folder.child(str(number)).version(MANIFEST) is not None:
            return Step(number, "whole")
        if number not in self._foreign:
            self._peek()
        return self._foreign.get(number, Step(number, "unfinished"))

    def _no_steps(self) -> FileNotFoundError:
        why = ": the folder does not exist" * (self._folder.names() is None)
        return FileNotFoundError(f"The run {self.dir} has no checkpoint{why}.")

    def _whole_steps(self) -> list[Step]:
        return [step for step in self._list_steps() if step.state == "whole"]

    def _broadcast_steps(self) -> list[Step]:
        def list_on_rank_0(_: object) -> list[tuple[object, ...]]:
            steps = self._list_steps()
            if not steps:
                check_is_new(self._folder)
            self._seen.started_from(steps)
            return [astuple(replace(step, reserved=())) for step in steps]

        join_background_save()
        with Call(self._world(), "Run.restore", self._timeout) as call:
            found = call.all_reduce((), list_on_rank_0)
        return [Step(*fields) for fields in found]

    def _require(self, step: int, steps: list[Step]) -> Step:
        found = {s.number: s for s in steps if s.state != "unfinished"}
        if (step := _step(step)) not in found:
            numbers = sorted(s.number for s in steps if s.state == "whole")
            listed = "..., " * (len(numbers) > 10) + ", ".join(map(str, numbers[-10:]))
            raise FileNotFoundError(
                f"The run {self.dir} has no step {step}. It has {listed or 'none'}."
            )
        return found[step]


@guarded
def on_commit(callback: Callable[[int, str], object], step: int, path: str) -> None:
    current_frame().talks_to_ranks = True  # the others are waiting, so a collective call is refused
    try:
        callback(step, path)
    except Exception as error:
        error.add_note(f"Step {step} is saved. This error is from the run's on_commit.")
        raise


def _step(step: SupportsIndex) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(
            f"A step is an integer (in Run.save, before the tree); got {type(step).__name__}."
        ) from None
    if number < 0:
        raise ValueError(f"A step is 0 or more, got {number}. The newest is `run.latest`.")
    return int(number)


def _count(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} is an integer of 1 or more, or None; got {value!r}.")
    return int(value)


def _retention(keep: int | None, every: int | None, best: Best) -> Retention:
    if best not in (None, "min", "max"):
        raise ValueError(
            f'keep_best is "min" or "max", of the metric= that Run.save is given; got {best!r}.'
        )
    return Retention(_count("keep", keep), _count("keep_every", every), best)


def _schedule(every: int | None, seconds: float | None, signals: bool | Iterable[int]) -> Schedule:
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
