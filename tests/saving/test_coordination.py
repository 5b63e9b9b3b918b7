"""What ranks ask of a real TCPStore, counted on the wire, and what they make of a silent rank."""

import ctypes
import errno
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial, wraps
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import statetree as st
from statetree.ranks import processes, world
from statetree.ranks.call import Call
from statetree.ranks.exchange import Exchange
from statetree.run.schedule import Schedule
from statetree.storage.local import LocalFolder
from tests.faults import Hooked, before
from tests.interrupts import AtLine
from tests.ranks import Died, Ranks, on_ranks
from tests.stores import Client, Relay, connect, in_threads, serve

three_ranks = Ranks(3)


def in_a_process(test):
    """So that a rank that hangs fails the test, and its thread ends with it."""

    @wraps(test)
    def run(**arguments):
        on_ranks(1, lambda _: test(**arguments), group=False, timeout=100)

    return run


class Job:
    """Ranks that are threads. Rank 0's requests and the last rank's go through relays."""

    def __init__(self, count, size=None, **options):
        self.server, ranks = serve(**options), tuple(range(size or count))
        self.first, self.last = Relay(self.server.port), Relay(self.server.port)
        ports = [self.first.port, *[self.server.port] * (count - 2), self.last.port]
        self.clients = [Client(connect(port), rank, ranks) for rank, port in enumerate(ports)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.first.__exit__()
        self.last.__exit__()

    def run(self, fn):
        """`fn(rank)` on every rank. The relays then hold the requests that it made."""
        mine = threading.local()

        def as_rank(its_world):
            mine.world = its_world
            try:
                return fn(its_world.rank)
            finally:
                its_world.store.peek("end")  # its reply comes after all earlier requests

        self.first.requests.clear()
        self.last.requests.clear()
        with mock.patch.object(world, "distributed", lambda group=None: mine.world):
            return in_threads(self.clients, as_rank)

    def call(self, timeout=600):
        return Call(world.find_world(), "work", timeout)


@contextmanager
def without_heartbeats():
    """A call that needed a timer to go on would now hang."""
    with mock.patch("statetree.ranks.heartbeat.INTERVAL", 150):
        yield


def rows(rank, count, value=0):
    return {"w": st.Shard(np.full(4, value + rank), (4 * count,), (4 * rank,)), "step": value}


def requests_of_a_save(count, folder):
    """Of rank 0 and of the last rank. Rank 0 calls last, which takes the most requests."""

    def save(rank):
        if rank == 0:
            [early.acquire() for _ in range(1, count)]
        st.save(rows(rank, count, 5), folder, overwrite=True)

    def join(exchange, real=Exchange.join):
        real(exchange)
        early.release()

    early = threading.Semaphore(0)
    with Job(count) as job, without_heartbeats(), mock.patch.object(Exchange, "join", join):
        assert job.run(save) == [None] * count  # which also opens the connections
        keys = job.server.num_keys()
        assert job.run(save) == [None] * count
        assert job.server.num_keys() == keys
        assert st.load(folder)["w"][::4].tolist() == list(range(5, 5 + count))
        return [Counter(x.name for x in relay.requests) for relay in (job.first, job.last)]


@in_a_process
def test_requests_do_not_grow_with_the_world_size_and_no_rank_polls(tmp_path):
    few, many = (requests_of_a_save(count, tmp_path / str(count)) for count in (3, 48))
    assert few[0] == many[0] and many[0].total() < 100
    assert few[1].total() < 50 and many[1].total() < 50


@pytest.mark.parametrize("late", [0, 1])
@in_a_process
def test_a_waiting_rank_makes_at_most_two_requests_a_second(late):
    def dawdle(rank):
        if rank == late:
            time.sleep(0.3)
            began = time.monotonic()
            time.sleep(1.5)
            spans.append((began, time.monotonic()))

    def work(rank):
        dawdle(rank)
        with job.call() as call:
            dawdle(rank)
            call.barrier()

    def at_once(rank):
        with job.call() as call:
            call.barrier()

    spans = []
    with Job(3) as job:
        job.run(at_once)
        assert job.run(work) == [None] * 3
    for relay in (job.first, job.last):
        waits = [x.time for x in relay.requests if x.name == "wait"]
        for began, ended in spans:
            began = max([began, *(at for at in waits if at < ended)])  # on a busy machine
            assert sum(began < x.time < ended for x in relay.requests) <= 2 * 1.5


@in_a_process
def test_a_store_without_libuv_wakes_the_ranks_too():
    def work(rank):
        with job.call() as call:
            said = call.all_reduce([rank], lambda said: said)
            if rank == culprit:
                raise KeyboardInterrupt
            call.barrier()
        return said

    with Job(3, use_libuv=False) as job, without_heartbeats():
        culprit = None
        assert job.run(work) == [[[0], [1], [2]]] * 3
        culprit = 1
        assert list(map(type, job.run(work))) == [
            st.StateTreeError,
            KeyboardInterrupt,
            st.StateTreeError,
        ]


@pytest.mark.parametrize("culprit", [0, 2])
@in_a_process
def test_no_request_is_too_large_for_the_store_whatever_an_error_holds(culprit):
    text = random.Random(0).randbytes(10 << 20).hex()  # over 8 MiB, even when compressed

    def fail(rank):
        with job.call() as call:
            if rank == culprit:
                error = st.CorruptError(f"first {text} last")
                error.leaves = [text]
                error.add_note(text)
                raise error
            call.barrier()

    def add_up(rank):
        with job.call() as call:
            return call.all_reduce([rank], lambda said: sum(x for (x,) in said))

    with Job(3) as job:
        for error in job.run(fail):
            assert isinstance(error, st.CorruptError) and error.leaves == [text]
            assert str(error).startswith(f"On rank {culprit}: first ")
            assert str(error).endswith(" last") and len(str(error)) < 60_000
        largest = max(x.nbytes for x in job.first.requests + job.last.requests)
        assert 1 << 20 < largest < 5 << 20
        assert job.run(add_up) == [3] * 3


@in_a_process
def test_one_failure_among_many_ranks_reaches_those_that_work_and_those_that_wait():
    def work(rank):
        with job.call() as call:
            if rank == 17:
                raise OSError(errno.ENOSPC, "full")
            while rank % 2:
                call.check()
                time.sleep(0.05)
            call.barrier()

    with Job(32) as job:
        assert set(map(str, job.run(work))) == {"[Errno 28] On rank 17: full"}


@in_a_process
def test_rank_0_does_not_hang_when_a_rank_is_lost_between_two_requests():
    def work(rank):
        store = world.find_world().store
        with job.call(timeout=1 + 99 * rank) as call:
            gone = mock.patch.object(store, "add", side_effect=ConnectionError)
            mute = mock.patch.object(store, "compare_set", side_effect=ConnectionError)
            if rank:
                with gone, mute:
                    call.barrier()
            call.barrier()
            call.barrier()

    with Job(2) as job:
        error = job.run(work)[0]
    assert isinstance(error, TimeoutError) and "Rank 1 made no progress" in str(error)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@pytest.mark.parametrize("seconds", [2.5, pytest.param(23, marks=pytest.mark.soak)])
def test_a_rank_that_holds_the_gil_is_not_taken_for_dead(path, seconds):
    def work(rank):
        # The short case shrinks the only wait that is not `timeout`, to show that it plays no part.
        with mock.patch("statetree.ranks.call.STRAGGLERS", 20 if seconds > 20 else 0.5):
            for silent in (0, 1):
                hook = Hooked(lambda: hold_the_gil(seconds)) if rank == silent else Hooked()
                st.save(rows(rank, 2, silent) | {"x": hook}, path, overwrite=True)

    on_ranks(2, work)
    assert st.load(path)["w"][::4].tolist() == [1, 2]


def test_a_stopped_process_has_not_ended_and_one_that_is_not_yet_collected_has():
    pid = os.posix_spawnp("sleep", ["sleep", "100"], {})
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED)
    stopped = processes.has_ended(pid)
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    uncollected = processes.has_ended(pid)
    os.waitpid(pid, 0)
    assert (stopped, uncollected, processes.has_ended(pid)) == (False, True, True)


@pytest.mark.parametrize(
    "machines, timeout, error, said",
    [
        ("abb", 600, st.StateTreeError, "The process of rank 2 ended"),
        ("aab", 3, TimeoutError, "Rank 2 made no progress"),
    ],
    ids=["beside another rank", "alone on its machine"],
)
def test_a_death_on_another_machine_reaches_all_ranks(path, machines, timeout, error, said):
    def work(rank):
        hook = Hooked(lambda: rank == 2 and os.kill(os.getpid(), signal.SIGKILL))
        process = processes.Process(machines[rank], os.getpid())
        dist.barrier()
        with mock.patch.object(processes, "this_process", lambda: process):
            with pytest.raises(error, match=said):
                st.save({"x": hook}, path, timeout=timeout)

    assert on_ranks(3, work, may_die=True, timeout=100) == [None, None, Died]


# The schedule of a run.


def schedules(job, every=None):
    made = [Schedule(every, 9999, ()) for _ in job.clients]
    for schedule, client in zip(made, job.clients, strict=True):
        schedule.connect(client.world, "run")
        client.world.store.peek("run")  # which opens the connection
    return made


@in_a_process
def test_a_step_costs_each_rank_one_small_request_and_the_store_no_key():
    with Job(8) as job:
        made, keys = schedules(job), set()
        for step in range(20):
            assert job.run(lambda rank, at=step: made[rank].decide(at)) == ["skip"] * 8
            assert len(job.first.requests) == len(job.last.requests) == 2  # one is the test's
            keys.add(job.server.num_keys())
        for _ in range(1000):
            made[3].on_signal()
        assert job.run(lambda rank: made[rank].decide(20)) == ["stop"] * 8
        assert keys == {job.server.num_keys()}
        assert max(x.nbytes for x in job.first.requests) < 200


@pytest.mark.parametrize("steps_a_second", [1, 4, 16])
@in_a_process
def test_a_large_job_asks_at_most_twice_a_second_and_still_agrees(steps_a_second):
    with Job(3, size=4096) as job, mock.patch("statetree.run.schedule.time") as clock:
        clock.monotonic.return_value = 0
        made, order, stopped = schedules(job, every=7), random.Random(0), None
        asked = len(job.first.requests)
        for step in range(1, 200):
            clock.monotonic.return_value = step / steps_a_second
            if step == 161:
                assert len(job.first.requests) - asked <= 2 * 160 / steps_a_second
            if step == 163:
                made[1].on_signal()
            (decision,) = {schedule.decide(step) for schedule in order.sample(made, 3)}
            if stopped := decision == "stop":
                break
            assert decision == ("skip" if step % 7 else "save")
    assert stopped and 163 <= step <= 163 + steps_a_second // 2


# Ctrl-C on one of several processes.


def interrupt_a_save(rank, culprit, path, run, where):
    """Save step 2 over step 1 through `run`, which interrupts `culprit`; give the error."""
    try:
        run(lambda: st.save(rows(rank, 3, 2), path, overwrite=True))
        outcome = None
    except st.StateTreeError as error:
        outcome = str(error)
    assert outcome is None or (rank != culprit and f"On rank {culprit}:" in outcome), where()
    assert not [x.name for x in threading.enumerate() if "statetree" in x.name], where()
    outcomes = [None] * 3
    dist.all_gather_object(outcomes, outcome)
    del outcomes[culprit]
    assert outcomes[0] == outcomes[1], (where(), outcomes)
    found = st.load(path)
    assert found["step"] in ((1, 2) if outcomes[0] else (2,)), where()
    assert (found["w"][::4] - found["step"]).tolist() == [0, 1, 2], where()
    st.save(rows(rank, 3, 1), path, overwrite=True)
    st.verify(path)
    assert st.load(path)["w"][::4].tolist() == [1, 2, 3], where()
    return outcomes[0]


@three_ranks
def test_a_real_sigint_to_a_rank_that_waits_or_writes_ends_the_save_on_all(rank, folder):
    def run(culprit, busy, save):
        def hold_and_signal():
            os.kill(pids[culprit], signal.SIGINT)
            while not heard.exists():
                time.sleep(0.01)

        def on_sigint(*_):
            heard.touch()
            raise KeyboardInterrupt

        heard = folder / f"heard-{culprit}-{busy}"
        signal.signal(signal.SIGINT, on_sigint)
        with before(LocalFolder, "sync", hold_and_signal, rank == busy):
            with pytest.raises(KeyboardInterrupt):
                save()

    pids, previous = [None] * 3, signal.getsignal(signal.SIGINT)
    dist.all_gather_object(pids, os.getpid())
    st.save(rows(rank, 3, 1), path := folder / "ckpt")
    for culprit, busy in [(0, 2), (1, 2), (1, 1), (1, 0)]:
        error = interrupt_a_save(
            rank, culprit, path, partial(run, culprit, busy), (culprit, busy).__repr__
        )
        assert error == f"On rank {culprit}: save was stopped by KeyboardInterrupt()."
    signal.signal(signal.SIGINT, previous)


class OnceMet(AtLine):
    """Counts no line before the ranks have met: to the others, this one would not have called."""

    has_met = False

    def _trace(self, frame, event, value):
        if event == "return" and frame.f_code is Call._wait.__code__:
            self.has_met |= not (value and value.moved_to)
        return super()._trace(frame, event, value) if self.has_met else self._trace


def interrupt_at_lines(rank, folder, count):
    """At `count` lines of the ranks' talk, and as many of a whole save."""

    def run(culprit, tracer):
        where = lambda: f"rank {culprit}, {tracer.where}"  # noqa: E731
        return interrupt_a_save(rank, culprit, folder / "ckpt", tracer.call, where)

    st.save(rows(rank, 3, 1), folder / "ckpt")
    for culprit in (0, 1):
        run(culprit, tracer := OnceMet())
        lines = tracer.first_and_last_visits()
        talk = [at for at in lines if re.search("/ranks/|process.py", tracer.lines[at][0])]
        chosen = [[random.Random(0).sample(x, min(count, len(x))) for x in (lines, talk)]]
        dist.broadcast_object_list(chosen, culprit)
        chosen = sorted({*chosen[0][0], *chosen[0][1]})
        errors = [run(culprit, OnceMet(at if rank == culprit else None)) for at in chosen]
        assert any(errors)


@three_ranks
def test_ctrl_c_at_some_lines_on_one_rank(rank, folder):
    interrupt_at_lines(rank, folder, 8)


@pytest.mark.soak
def test_ctrl_c_at_hundreds_of_lines_on_one_rank(tmp_path):
    on_ranks(3, interrupt_at_lines, tmp_path, 250, timeout=3000)
