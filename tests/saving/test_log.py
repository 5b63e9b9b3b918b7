"""The log line of a save gives the stall and the phases, and names the slowest rank."""

import logging
import re
import threading
import time
from unittest import mock

import numpy as np
import pytest

import statetree as st
from statetree.ranks.call import Call
from statetree.saving import plan
from statetree.storage.local import LocalFolder
from tests.faults import Hooked, before
from tests.saving.simulated import on_threads


def seconds(line):
    found = re.findall(r"(?:[;,] |\()([a-z ]+) (\d+\.\d+) s", line)
    return {name: float(figure) for name, figure in found}


class Clock(threading.local):
    """`time.monotonic`, but each thread can put its own forward."""

    ahead, real = 0, time.monotonic

    def __call__(self):
        return self.real() + self.ahead

    def skip(self):
        self.ahead += 100


@pytest.fixture
def clock(caplog):
    caplog.set_level(logging.INFO, "statetree")
    with mock.patch("statetree.progress.time", mock.Mock(monotonic=Clock())) as patched:
        yield patched.monotonic


def test_a_background_save_stalls_for_its_plan_but_not_for_its_writes(path, clock, caplog):
    offset = [0]
    with (
        mock.patch("statetree.progress.time.monotonic", lambda: time.monotonic() + sum(offset)),
        before(plan, "list_writes", lambda: offset.__setitem__(0, 100)),
        before(LocalFolder, "sync", lambda: offset.append(1000)),
    ):
        st.save_async({"w": np.ones(3)}, path).result()
        st.save({"w": np.ones(3)}, path, overwrite=True)
    later, now = map(seconds, caplog.messages)
    assert list(later) == "stall,last save,join,plan,copy,prepare,write,commit".split(",")
    assert 100 <= later["plan"] <= later["stall"] < 1000 <= later["write"]
    assert "copy" not in now and now["stall"] >= now["write"] >= 1000
    assert "slowest" not in caplog.text


@pytest.mark.parametrize("slow", [0, 2])
@pytest.mark.parametrize("phase", ["plan", "write"])
def test_the_slowest_rank_is_named_with_its_phase(path, clock, caplog, slow, phase):
    mine = threading.local()

    def lose_time(during):
        if (mine.rank, during) == (slow, phase):
            clock.skip()

    def save(rank):
        mine.rank = rank
        st.save({"x": Hooked(lambda: lose_time("plan")), "w": np.ones(3)}, path)

    with before(LocalFolder, "sync", lambda: lose_time("write")):
        on_threads(3, save)
    (line,) = caplog.messages
    assert re.search(rf"; slowest: rank {slow}, \d\d+\.\d\d s behind in {phase};", line)


def test_a_rank_that_calls_late_is_the_slowest(path, clock, caplog):
    def save(rank):
        tree = {"w": np.ones(3)}
        with_others.waits = rank != 1
        st.save(tree, path)

    with_others = threading.local()
    with before(Call, "__init__", lambda: with_others.waits and clock.skip()):
        on_threads(3, save)
    assert re.search(r"slowest: rank 1, .* behind in join;", caplog.messages[0])
