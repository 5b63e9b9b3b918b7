"""Ctrl-C, or a signal handler that saves, at each line in turn of a save and of a restore."""

import copy
import gc
import io
import itertools
import logging
import os
import random
import shutil
import threading
import time
from functools import partial

import pytest
import torch

import statetree as st
from statetree.interrupts import cached_property
from tests.faults import file_size_limit
from tests.interrupts import AtLine

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


STATE = ["model", "optim", "ema", "step"]


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=seed / 100, momentum=0.9)
    model(torch.randn(2, 3)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optim": optimizer, "ema": torch.randn(5), "step": seed}


def values(tree):
    """What PyTorch's own calls give, as plain data."""
    optim = tree["optim"].state_dict()
    moments = [state["momentum_buffer"] for state in optim["state"].values()]
    tensors = tree["model"].weight, *moments, tree["ema"]
    return [x.tolist() for x in tensors], copy.deepcopy(optim["param_groups"]), tree["step"]


def stored(path):
    st.verify(path)
    return values(st.restore(training(9), path, only=STATE))


class Overwrite:
    save = staticmethod(st.save)

    def __init__(self, folder):
        self.path, self.old, self.tree = folder / "c", training(1), training(2)
        self.prepare()

    def prepare(self):
        st.save(self.old | {"extra": torch.ones(1)}, self.path)  # so the next is planned anew

    def call(self):
        self.save(self.tree, self.path, overwrite=True)

    def check(self):
        assert stored(self.path) in (values(self.old), values(training(2)))
        self.check_next_save(overwrite=True)

    def check_next_save(self, **options):
        assert values(self.tree) == values(training(2))
        if future := self.save(training(3), self.path, **options):
            future.result()
        assert stored(self.path) == values(training(3))
        assert len(os.listdir(self.path)) == 2, os.listdir(self.path)  # no file is left over


class FirstSave(Overwrite):
    def prepare(self):
        st.save({"extra": torch.ones(1)}, self.path.with_name("other"))

    def call(self):
        self.save(self.tree, self.path)

    def check(self):
        is_committed = (self.path / "statetree.json").exists()
        assert not is_committed or stored(self.path) == values(training(2))
        self.check_next_save(overwrite=is_committed)


class BackgroundSave(Overwrite):
    save = staticmethod(st.save_async)
    future = None

    def call(self):
        self.future = self.save(self.tree, self.path, overwrite=True)


class Restore(Overwrite):
    def call(self):
        st.restore(self.tree, self.path, only=STATE)

    def check(self):
        left = values(self.tree)
        time.sleep(0.002)
        st.save(self.tree, self.path.with_name("next"))
        assert stored(self.path.with_name("next")) == values(self.tree) == left
        assert values(st.restore(self.tree, self.path, only=STATE)) == values(self.old)


class RunSave(Overwrite):
    """A step that replaces the one before it."""

    def prepare(self):
        self.run = st.Run(self.path, keep=1, background=False)
        self.run.save(1, self.old | {"extra": torch.ones(1)})

    def call(self):
        self.run.save(2, self.tree)

    def check(self):
        latest = self.run.latest
        assert stored(self.run.path(latest)) == values(training(latest))
        with self.run:
            self.run.save(3, training(3))
        assert self.run.steps() == [3] and stored(self.run.path(3)) == values(training(3))


def at_each_line(kind, folder, sample, test):
    """Call `test(case, at)` for `sample` seeded lines, or for every line that runs."""
    for _ in range(2):  # the first time, much is imported and cached
        shutil.rmtree(folder)
        case, whole = kind(folder), AtLine()
        whole.call(case.call)
        finish(case)
    lines = range(len(whole.lines))
    if sample:
        lines = sorted(random.Random(0).sample(whole.first_and_last_visits(), sample))
    for at in lines:
        shutil.rmtree(folder)
        test(kind(folder), at)
    return len(lines)


def finish(case):
    if future := getattr(case, "future", None):
        future.result()


def interrupt(case, at):
    threads, tracer = set(threading.enumerate()), AtLine(at)
    try:
        if tracer.call(case.call):
            assert set(threading.enumerate()) <= threads
        finish(case)  # Python drops an interrupt that comes in a finalizer
        assert gc.isenabled()
        torch.set_grad_enabled(True)  # Ctrl-C in `no_grad.__exit__` leaves it off, in any program
        case.check()
    except BaseException as error:
        error.add_note(f"Interrupted at {tracer.where}")
        raise


def save_in_handler(case, at):
    """The inner save is refused, or both calls are right."""
    inner, path, futures = training(4), case.path.with_name("inner"), []

    def handler():
        try:
            with torch.enable_grad():
                futures.append((st.save_async if at % 2 else st.save)(inner, path))
        except st.StateTreeError as error:
            assert "signal handler" in str(error)

    tracer = AtLine(at, handler)
    try:
        tracer.call(case.call)
        finish(case)
        for future in futures:
            assert not future or future.result() is None
            assert stored(path) == values(inner)
        if isinstance(case, Restore):
            assert values(case.tree) == values(case.old)
        else:
            assert stored(case.path) == values(training(2))
    except BaseException as error:
        error.add_note(f"The handler ran at {tracer.where}")
        raise


KINDS = [Overwrite, FirstSave, BackgroundSave, Restore, RunSave]
EVERY_LINE = pytest.param(None, marks=[pytest.mark.soak, pytest.mark.timeout(3600)], id="all")


@pytest.mark.parametrize("sample", [25, EVERY_LINE])
@pytest.mark.parametrize("kind", KINDS)
def test_after_ctrl_c_nothing_runs_and_the_next_save_is_whole(kind, sample, tmp_path):
    print(at_each_line(kind, tmp_path, sample, interrupt), "lines")


@pytest.mark.parametrize("sample", [15, EVERY_LINE])
@pytest.mark.parametrize("kind", [Overwrite, BackgroundSave, Restore])
def test_a_save_from_a_signal_handler_is_right_or_refused(kind, sample, tmp_path):
    print(at_each_line(kind, tmp_path, sample, save_in_handler), "lines")


class InLogging(AtLine):
    def _trace(self, frame, *more):
        return super()._trace(frame, *more) if frame.f_globals is vars(logging) else None


def test_ctrl_c_inside_logging_leaves_no_lock_for_a_background_save_to_wait_on(tmp_path):
    log, handler = logging.getLogger("statetree"), logging.StreamHandler(io.StringIO())
    level, locks = log.level, (logging._lock, handler.lock)
    save = partial(st.save, {"w": torch.ones(2)}, tmp_path / "c", overwrite=True)
    save()
    log.addHandler(handler)
    try:
        for at in itertools.count():
            log.setLevel(logging.INFO)  # which also empties a cache that is filled under the lock
            if not (tracer := InLogging(at)).call(save):
                break
            held = [lock for lock in locks if lock._is_owned()]
            for lock in held:
                lock.release()
            assert not held, tracer.where
        assert at > 20
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def test_a_read_that_is_stuck_past_the_timeout_never_reaches_the_target(tmp_path, monkeypatch):
    st.save({"w": torch.ones(100)}, tmp_path / "c")
    saved, target, gate = st.open(tmp_path / "c"), torch.zeros(100), threading.Event()

    def like_a_hung_mount(real, fd, *arguments):
        if len(arguments) > 2:  # the flag that asks only for what is cached
            raise BlockingIOError
        gate.wait()
        return real(fd, *arguments)

    for name in ("pread", "preadv"):
        monkeypatch.setattr(os, name, partial(like_a_hung_mount, getattr(os, name)))
    threads = set(threading.enumerate())
    with pytest.raises(TimeoutError):
        st.restore({"w": target}, saved, timeout=0.3)
    gate.set()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert not target.any()
    assert st.restore({"w": target}, saved)["w"].all()


def test_each_run_of_a_process_has_its_own_errors(tmp_path):
    first, second = st.Run(tmp_path / "first"), st.Run(tmp_path / "second")
    with file_size_limit(1 << 16):
        first.save(1, {"w": torch.ones(1 << 16)})
        second.save(1, {"w": torch.ones(2)})
        second.wait()
    st.save({"w": torch.ones(2)}, tmp_path / "plain")
    with pytest.raises(OSError, match="first"):
        first.wait()
    assert (first.steps(), second.steps()) == ([], [1])


def test_ctrl_c_in_a_cached_property_does_not_block_other_threads():
    class Plan:
        size = cached_property(lambda self: 1)

    whole = AtLine()
    whole.call(lambda: Plan().size)
    for at in range(len(whole.lines)):
        assert AtLine(at).call(lambda: Plan().size)
        other = threading.Thread(target=lambda: Plan().size, daemon=True)
        other.start()
        other.join(30)
        assert not other.is_alive()
