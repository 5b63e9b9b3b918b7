"""A model of rival jobs: real processes on one run, which a seeded scheduler pauses and kills.

A process stops before each request to storage until the scheduler lets it go on, so only one runs
at a time. Whenever the scheduler switches, an observer reads the whole run, and `Model` judges it.
"""

import errno
import fcntl
import importlib
import logging
import multiprocessing
import os
import random
import signal
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import statetree as st
from statetree.arrays import jobs
from statetree.storage import catalog, remote
from statetree.storage.folder import locate
from statetree.storage.local import LocalFolder
from tests.storage.samples import top_level

# "local locks" are those of a mount that keeps them apart for each machine: all of them succeed.
STORES = "locks", "no locks", "local locks", "s3"


class Save(NamedTuple):
    step: int
    job: int
    count: int


def state(save=(0, 0, 0)):
    return {"a": np.array(save), "b": -np.array(save), "save": list(save)}


def save_in(tree):
    assert tree["a"].tolist() == (-tree["b"]).tolist() == tree["save"], f"a mixture: {tree}"
    return Save(*tree["save"])


def stop_at_requests(pipe):
    def gated(owner, name, describe):
        real = getattr(owner, name)

        def call(*args, **options):
            what = f"{name} {describe(*args)}"
            # No store can delete on a condition, so this is one step with the check before it.
            if not (what.startswith(("unlink", "wait delete")) and what.endswith("statetree.json")):
                pipe.send(("request", what))
                pipe.recv()
            return real(*args, **options)

        setattr(owner, name, call)

    for name in ("names", "keys", "read", "read_into", "version", "write", "create_marker"):
        gated(LocalFolder, name, lambda folder, key="", *_: f"{folder}/{key}")
    for name in ("unlink", "replace", "rmdir"):
        gated(os, name, lambda *paths: paths[-1])
    gated(remote, "wait", lambda _, action: action)
    gated(catalog, "request", lambda *args: args[-1])
    gated(remote, "put", lambda *args: args[-1])


def job(pipe, where, keep, number, strides):
    """Resume, and save after each stride. A stride of 0 saves the same step again."""
    stop_at_requests(pipe)
    with st.Run(where, keep=keep, background=False) as run:
        pipe.send(("restoring", None))
        step = (found := save_in(run.restore(state()))).step
        pipe.send(("restored", found))
        for count, stride in enumerate(strides):
            save = Save(step := max(1, step + stride), number, count)
            try:
                run.save(step, state(save))
            except OSError:
                pipe.send(("refused", save))
                return
            pipe.send(("saved", save))


def reader(pipe, where):
    stop_at_requests(pipe)
    while True:
        pipe.send(("restoring", None))
        pipe.send(("restored", save_in(st.Run(where).restore(state()))))


def observer(pipe, where, keep):
    while pipe.recv() == "look":
        run, whole = st.Run(where), set()
        for step in run.steps():
            with suppress(st.CorruptError):
                whole.add(save_in(st.load(run.path(step))))
        pipe.send(("found", (whole, save_in(run.restore(state())))))
    with st.Run(where, keep=keep, background=False) as run:
        step = save_in(run.restore(state())).step
        for step in range(step + 1, step + 1 + keep):  # noqa: B020
            run.save(step, state((step, 0, 0)))
    folder = locate(where)
    keys = [key for name in top_level(where) for key in folder.keys(name) or [name]]
    pipe.send(("left", {tuple(key.split("/")[:2]) for key in keys}))


class Process:
    def __init__(self, store, work, *args):
        self.pipe, theirs = multiprocessing.Pipe()
        self.is_waiting, self.knows, self.at_least = False, set(), 0
        if pid := os.fork():
            self.pid = pid
            theirs.close()
            return
        try:
            warnings.simplefilter("ignore")
            logging.disable()
            jobs._Pool._spawn = lambda _: False  # one thread, so that a seed gives one order
            if store.endswith(" locks"):
                fcntl.lockf = refuse_lock if store == "no locks" else lambda *_: None
            work(theirs, *args)
            theirs.send(("ended", None))
        except BaseException:
            theirs.send(("failed", traceback.format_exc()))
        finally:
            os._exit(0)

    def next(self, message=None):
        if self.is_waiting or message:
            self.pipe.send(message)
        assert self.pipe.poll(120), "a process hung"
        event, value = self.pipe.recv()
        assert event != "failed", value
        self.is_waiting = event == "request"
        return event, value

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.pipe.close()


def refuse_lock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


class Model:
    """What must be in the run, given what the jobs have been told."""

    def __init__(self, keep):
        self.keep, self.progress = keep, 0
        self.promised = set()  # saves that returned, and that retention has not yet taken
        self.committed = []  # in the order in which they were first observed
        self.knows = {}  # for each job, the saves that were there when it restored

    def check(self, whole, newest):
        self.committed += whole - set(self.committed)
        assert newest.step >= self.progress, f"{newest} is the newest, after step {self.progress}"
        for lost in self.promised - whole:
            assert lost in self.committed, f"{lost} returned, and was never whole"
            later = self.committed[self.committed.index(lost) + 1 :]
            heirs = [s for s in later if s.job == lost.job or lost in self.knows[s.job]]
            is_replaced = any(heir.step == lost.step for heir in heirs)
            assert is_replaced or (heirs and len(whole) >= self.keep), f"{lost} is gone: {whole}"
        self.promised &= whole


def play(store, where, seed):
    """Run one history, and count what happened in it."""
    dice, counts, trace = random.Random(f"{store} {seed}"), Counter(), []
    model = Model(keep := dice.choice([1, 1, 2]))
    watcher = Process(store, observer, where, keep)
    running = {"reader": Process(store, reader, where)}
    to_start = list(range(1, dice.choice([3, 4])))

    def advance(name, calm):
        """Let one process run, and stop it more often where it is about to change something."""
        process = running[name]
        while True:
            event, value = process.next()
            trace.append(f"{name} {event} {value}")
            if event == "request":
                is_commit = "statetree.json" in value and value.startswith(
                    ("replace", "wait write")
                )
                is_change = any(w in value for w in ("unlink", "delete", "write", "marker"))
                if dice.random() * calm < (0.4 if is_commit else 0.06 if is_change else 0.02):
                    return
            elif event == "restoring":
                process.at_least = model.progress
            elif event == "restored":
                assert value.step >= process.at_least, f"{name} restored {value}"
                model.knows[name] = set(model.committed)
                counts["restores"] += 1
                return
            elif event == "saved":
                model.promised.add(value)
                model.progress = max(model.progress, value.step)
                counts["saves"] += 1
                return
            elif event == "refused":
                counts["refusals"] += 1
            else:
                running.pop(name).kill()
                return

    try:
        name = None
        while to_start or len(running) > 1:
            if to_start and (len(running) == 1 or dice.random() < 0.25):
                name = to_start.pop(0)
                strides = [dice.choice([0, 1, 1, 1, 2, 10]) for _ in range(dice.randint(1, 4))]
                running[name] = Process(store, job, where, keep, name, strides)
            elif name == "reader" or name not in running or dice.random() < 0.4:
                name = dice.choice(list(running))
            advance(name, calm=dice.choice([1, 1, 1, 10]))
            counts["pauses"] += 1
            if name in running and name != "reader" and dice.random() < 0.06:
                running.pop(name).kill()
                trace.append(f"{name} is killed")
                counts["kills"] += 1
            if name != "reader":
                model.check(*watcher.next("look")[1])
        _, left = watcher.next("finish")
        assert len({step for step, *_ in left}) == keep and len(left) == 2 * keep, f"left: {left}"
    except AssertionError as error:
        events = "\n".join(trace).replace(where, "")
        raise AssertionError(f"{events}\n{store}, seed {seed}, keep={keep}: {error}") from None
    finally:
        for process in (watcher, *running.values()):
            process.kill()
    return counts + Counter(histories=1)


def import_everything():
    """Once here, instead of in each of the forked processes."""
    for name in ("tensorstore", "obstore", "statetree.bridges.formats", "statetree.run.run"):
        importlib.import_module(name)
    return st.Run, st.load


def play_all(store, where, seeds):
    """This process must not have used tensorstore, or its children could not."""
    import_everything()
    return sum((play(store, f"{where}/{seed}", seed) for seed in seeds), Counter())
