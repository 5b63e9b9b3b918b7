"""An evaluation job follows a training job: `on_commit`, `follow`, `pin`, and a live `verify`."""

import json
import multiprocessing
import os
import threading
import time
from unittest import mock

import pytest
import torch

import statetree as st
from statetree import cli
from statetree.restoring import verify
from statetree.run import live, pins
from statetree.storage.commit import Transaction
from tests.faults import before, flip_a_bit
from tests.ranks import Ranks
from tests.run.test_run import restored, saved, state, where  # noqa: F401
from tests.s3 import s3, s3_url  # noqa: F401
from tests.storage.samples import top_level

two_ranks = Ranks(2)


@pytest.mark.parametrize("background", [True, False])
def test_on_commit_can_read_and_pin_its_step(where, background):  # noqa: F811
    found = []

    def on_commit(step, path):
        found.append((step, st.load(path)["step"], run.latest, path))
        if step == 2:
            run.pin(step)

    with st.Run(where, keep=1, every=2, background=background, on_commit=on_commit) as run:
        for step in range(1, 7):
            run.save(step, state(step))
    assert found == [(step, step, step, run.path(step)) for step in (2, 4, 6)]
    assert run.steps() == [2, 6]


def test_on_commit_is_not_called_for_a_save_that_failed(path):
    def fail():
        raise OSError("The disk is full.")

    run = st.Run(path, background=False, on_commit=(on_commit := mock.Mock()))
    with before(Transaction, "commit", fail), pytest.raises(OSError, match="full"):
        run.save(1, state(1))
    on_commit.assert_not_called()
    with pytest.raises(TypeError, match="on_commit is a function"):
        st.Run(path, on_commit="evaluate.sh")


@two_ranks
def test_on_commit_runs_on_the_first_rank_and_its_error_reaches_all(rank, folder):
    called = []

    def on_commit(step, path):
        called.append(step)
        st.export(path, f"{folder}/{step}.pt", to="torch", overwrite=True)
        if step == 2:
            raise ValueError("the queue is down")
        if step == 3:
            st.restore(state(), path)

    for background in (True, False):
        with st.Run(folder / str(background), background=background, on_commit=on_commit) as run:
            run.save(1, state(1))
            for step, text in [(2, "the queue is down"), (3, "in the middle of on_commit")]:
                with pytest.raises((ValueError, st.StateTreeError), match=text) as raised:
                    run.save(step, state(step))
                    run.wait()
                assert f"Step {step} is saved" in raised.value.__notes__[0]
            run.save(4, state(4))
        assert run.steps() == [1, 2, 3, 4]
    assert called == ([1, 2, 3, 4] * 2 if rank == 0 else [])
    assert torch.load(folder / "4.pt")["step"] == 4


def test_follow_yields_what_is_there_and_then_what_comes(where):  # noqa: F811
    assert list(st.Run(where).follow(timeout=0)) == []
    saved(where, 5, 3, 4)
    steps = st.Run(where).follow(timeout=0)
    assert next(steps) == 5
    saved(where, 6, keep=2)  # takes 3 away before its turn
    assert [next(steps), next(steps)] == [4, 6]
    saved(where, 4)
    assert list(steps) == [4]
    with pytest.raises(ValueError, match="timeout"):
        st.Run(where).follow(timeout=-1)


def test_follow_counts_only_the_time_that_it_waits(path):
    clock, found = [0.0], []

    def sleep(seconds):
        clock[0] += seconds
        if clock[0] > 1050 and len(found) == 1:
            saved(path, 2)

    saved(path, 1)
    with mock.patch.object(live, "time", mock.Mock(sleep=sleep, monotonic=lambda: clock[0])):
        for step in st.Run(path).follow(timeout=60):
            found.append(step)
            clock[0] += 1000
    assert found == [1, 2] and 2110 < clock[0] < 2116


def test_a_pin_outlives_retention_and_the_job_that_made_it(where):  # noqa: F811
    saved(where, 1, 2)
    st.Run(where).pin(1)
    st.Run(where).pin(1)
    assert saved(where, 3, 4, keep=1).steps() == [1, 4] and restored(where) == 4
    for step in (1, 1, 7):
        st.Run(where).unpin(step)
    assert saved(where, 5, keep=1).steps() == [5]
    with pytest.raises(FileNotFoundError, match="no step 1. It has 5"):
        st.Run(where).pin(1)
    assert top_level(where) == ["5"]


def test_a_pin_that_comes_as_retention_begins_holds(where):  # noqa: F811
    saved(where, 1)
    real = Transaction.__init__

    def pin_first(self, folder, *args):
        if folder.url.endswith("/1"):
            st.Run(where).pin(1)
        real(self, folder, *args)

    with mock.patch.object(Transaction, "__init__", pin_first):
        assert saved(where, 2, keep=1).steps() == [1, 2]
    assert restored(where, step=1) == 1


def test_a_pin_that_comes_too_late_is_an_error(where):  # noqa: F811
    saved(where, 1)
    removing, pinned = threading.Event(), threading.Event()

    def pause():
        removing.set()
        assert pinned.wait(60)

    clock = mock.Mock(monotonic=time.monotonic, sleep=lambda _: pinned.set())
    with before(Transaction, "remove", pause), mock.patch.object(pins, "time", clock):
        with st.Run(where, keep=1) as run:
            run.save(2, state(2))
            assert removing.wait(60)
            with pytest.raises(FileNotFoundError, match="no step 1"):
                st.Run(where).pin(1)
    assert top_level(where) == ["2"]


def train(where, go):  # noqa: F811
    with st.Run(where, keep=1) as run:
        for step in range(1, 13):
            run.save(step, state(step))
            run.wait()
            if step % 4 == 1:
                assert go.acquire(timeout=60)


def test_an_evaluation_job_follows_a_training_job(where):  # noqa: F811
    spawn = multiprocessing.get_context("spawn")
    trainer = spawn.Process(target=train, args=(where, go := spawn.Semaphore(0)))
    trainer.start()
    run, evaluated = st.Run(where), []
    for step in run.follow(timeout=120):
        if step % 4 == 1:
            run.pin(step)
            go.release()
            while (run.latest or 0) < step + 3:  # retention has come past it more than once
                time.sleep(0.02)
            evaluated.append(restored(where, step=step))
            run.unpin(step)
        if step == 12:
            break
    trainer.join()
    assert evaluated == [1, 5, 9] and trainer.exitcode == 0


@pytest.mark.parametrize("moment", ["open", "run_jobs"])
def test_verify_passes_over_a_step_that_retention_takes(where, moment, capsys):  # noqa: F811
    saved(where, 1, 2)
    saves = iter([lambda: saved(where, 3, keep=2)])
    with before(verify, moment, lambda: next(saves, lambda: None)()):
        assert cli.main(["verify", where, "--json"]) == 0
    out, err = capsys.readouterr()
    assert [os.path.basename(row["path"]) for row in json.loads(out)] == ["2", "3"]
    assert "Step 1 was removed" in err


def test_verify_of_a_live_run_still_reports_damage(path):
    saved(path, 1, 2)
    flip_a_bit(path / "2")
    saves = iter([lambda: saved(path, 3, keep=2)])
    with before(verify, "run_jobs", lambda: next(saves, lambda: None)()):
        assert cli.main(["verify", str(path)]) == 1
