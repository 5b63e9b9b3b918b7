import gc
import multiprocessing
import os
import shutil
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import statetree as st
from statetree.run import retention, steps
from statetree.storage import commit
from statetree.storage.local import LocalFolder
from tests.faults import before, file_size_limit, flip_a_bit, writes_held
from tests.ranks import Died, Ranks, on_ranks
from tests.s3 import s3, s3_url  # noqa: F401

two_ranks = Ranks(2)


def state(step=-1):
    return {"w": np.full(600, float(step)), "step": step}


def restored(where, **options):
    back = st.Run(where).restore(state(), **options)
    assert (back["w"] == back["step"]).all()
    return back["step"]


def saved(where, *numbers, **options):
    with st.Run(where, **options) as run:
        for step in numbers:
            run.save(step, state(step))
    return run


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(params=["disk", "s3"])
def where(request, path):
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(path)


def test_a_new_run_has_nothing_and_makes_nothing(path):
    run, tree = st.Run(path), state()
    assert (run.steps(), run.latest, run.best, run.should_stop) == ([], None, None, False)
    assert run.restore(tree) is tree and tree["step"] == -1
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        run.open()
    assert not path.exists()


def test_steps_are_listed_opened_and_restored(where):
    run = st.Run(where)
    for step in (np.int64(9), torch.tensor(10), 100):
        assert run.save(step, state(int(step)), metadata={"note": "hi"}) is True
    assert (run.steps(), run.latest) == ([9, 10, 100], 100)
    assert (run.open(10)["w"][0], run.open()["step"], run.open().metadata) == (
        10,
        100,
        {"note": "hi"},
    )
    assert (restored(where), restored(where, step=9)) == (100, 9)
    assert st.load(f"{where}/10")["step"] == 10
    for ask in (run.open, lambda step: run.restore(state(), step)):
        with pytest.raises(FileNotFoundError, match="no step 11. It has 9, 10, 100"):
            ask(11)


def test_saves_are_in_the_background_and_the_block_waits_for_them(path):
    with writes_held() as gate, st.Run(path) as run:
        run.save(1, state(1))
        assert st.Run(path).latest is None
        threading.Timer(0.1, gate.set).start()
    assert st.Run(path).latest == 1
    st.Run(path, background=False).save(2, state(2))
    assert st.Run(path).latest == 2


@pytest.mark.parametrize("mode, best", [("min", 3), ("max", 2)])
def test_the_last_the_periodic_and_the_best_are_kept_over_restarts(path, mode, best):
    metrics = {1: 0.5, 2: 0.9, 3: torch.tensor(0.1), 4: float("nan"), 6: 0.9, 7: 0.3}
    for step in range(1, 10):
        with st.Run(path, keep=2, keep_every=5, keep_best=mode) as run:
            run.save(step, state(step), metric=metrics.get(step))
    assert (run.steps(), run.best) == ([best, 5, 8, 9], best)
    assert sorted(map(int, os.listdir(path))) == run.steps()


def test_a_run_that_keeps_one_can_go_back(where):
    run = saved(where, 80, 100)
    assert run.restore(state(), 80)["step"] == 80
    with st.Run(where, keep=1) as run:
        for step in (90, 100):
            run.save(step, state(step + 1))
            assert (run.steps(), run.latest, restored(where)) == ([step], step, step + 1)


def test_the_newest_is_the_last_committed_even_if_the_clock_goes_back(path):
    saved(path, 100)
    with mock.patch("time.time", return_value=5.0):
        saved(path, 80, 70)
    assert (st.Run(path).steps(), restored(path)) == ([70, 80, 100], 70)


def test_an_old_checkpoint_stays_if_the_new_one_fails(path):
    def work(rank):
        run = st.Run(path, keep=1)
        run.save(1, state(1))
        run.wait()
        with file_size_limit(1000), pytest.raises(OSError, match="File too large"), run:
            run.save(2, state(2))
        assert os.listdir(path) == ["1"]
        with file_size_limit(1000), pytest.raises(OSError, match="File too large"):
            run.save(3, state(3))
            run.save(4, state(4))
        run.save(5, state(5))
        assert run.steps() == [5]

    on_ranks(1, work, group=False)


def test_an_error_in_the_block_is_not_hidden_and_the_save_still_ends(path):
    with pytest.raises(ZeroDivisionError), st.Run(path) as run:
        run.save(1, state(1))
        raise ZeroDivisionError
    assert restored(path) == 1


def test_intervals_in_steps_and_in_seconds(tmp_path):
    run = st.Run(tmp_path / "steps", every=3)
    assert [i for i in range(1, 8) if run.save(i, state(i), force=i == 7)] == [3, 6, 7]
    assert run.steps() == [3, 6, 7]
    with mock.patch("statetree.run.schedule.time") as clock:
        clock.monotonic.return_value = 0
        run = st.Run(tmp_path / "time", every=9, every_seconds=60)
        for step in range(1, 14):
            clock.monotonic.return_value = 25 * step
            run.save(step, state(step))
    assert run.steps() == [3, 6, 9, 12]


DAMAGE = {
    "array": flip_a_bit,
    "manifest": lambda step: flip_a_bit(step, "statetree.json"),
    "lost manifest": lambda step: (step / "statetree.json").unlink(),
    "lost arrays": lambda step: shutil.rmtree(step / "arrays"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_restore_falls_back_past_damage_but_never_to_a_fresh_start(path, damage, caplog):
    saved(path, 1, 2, 3)
    damage(path / "3")
    damage(path / "2")
    with pytest.warns(UserWarning, match=r"(?s)Restored step 1 .* step 3: "):
        assert restored(path) == 1
    assert "past damaged steps" in caplog.text
    with pytest.raises((st.CorruptError, FileNotFoundError)):
        restored(path, step=3)
    damage(path / "1")
    with pytest.raises(st.CorruptError, match="Every checkpoint"):
        restored(path)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_step_takes_no_place_among_those_kept(path, damage):
    saved(path, 1, 2)
    damage(path / "2")
    with st.Run(path, keep=2) as run, pytest.warns(UserWarning):
        run.restore(state())
        run.save(3, state(3))
        run.wait()
        assert (path / "1/statetree.json").exists()
        run.save(4, state(4))
    assert sorted(os.listdir(path)) == ["3", "4"]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_step_can_be_saved_again(path, damage):
    saved(path, 1, 2)
    damage(path / "2")
    saved(path, 2)
    assert restored(path) == 2


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_a_step_whose_copy_was_cut_short_can_be_saved_again(path, layout):
    saved(path, 1, 2, layout=layout)
    for name in ("statetree.json", "arrays/zarr.json"):
        (path / "2" / name).unlink()
    with pytest.warns(UserWarning, match="step 2"):
        assert restored(path) == 1
    saved(path, 2)
    assert restored(path) == 2
    assert sorted(os.listdir(path / "2")) == ["arrays.1", "statetree.json"]


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_checkpoints_under_a_folder_named_arrays_are_no_step(path, layout):
    st.save(state(7), path / "1/arrays/mine", layout=layout)
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        saved(path, 1)
    st.verify(path / "1/arrays/mine")


@pytest.mark.filterwarnings("error")
def test_a_stray_file_does_not_make_a_removed_step_look_damaged(path):
    saved(path, 1)
    (path / "1/arrays/.DS_Store").write_text("mine")
    saved(path, 2, keep=1)
    assert restored(path) == 2


def test_a_run_still_waits_for_its_save_after_ctrl_c(path, request):
    handler = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, handler))
    run, main = st.Run(path), threading.get_ident()
    with writes_held() as gate:
        run.save(1, state(1))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGUSR2)).start()
            run.wait()
        threading.Timer(0.1, gate.set).start()
        assert run.restore(state())["step"] == 1


def test_a_checkpoint_is_not_taken_for_an_empty_run(path):
    saved(path, 1)
    with pytest.raises(st.StateTreeError, match="is a checkpoint"):
        restored(path / "1")


def test_a_signal_reaches_every_run_that_asked_for_it(tmp_path):
    options = {"every": 100, "signals": True}
    with st.Run(tmp_path / "a", **options) as a, st.Run(tmp_path / "b", **options) as b:
        signal.raise_signal(signal.SIGUSR1)
        assert all(run.save(1, state(1)) and run.should_stop for run in (a, b))


@pytest.mark.parametrize("earlier", [(), (1,)], ids=["new", "replaced"])
def test_a_write_that_wakes_after_its_timeout_does_not_damage_the_next_save(path, earlier):
    saved(path, *earlier)
    gate, others = threading.Event(), set(threading.enumerate())
    with before(LocalFolder, "write", gate.wait), pytest.raises(TimeoutError):
        saved(path, 1, timeout=0.1)
    stuck = set(threading.enumerate()) - others
    saved(path, 1)
    gate.set()
    for thread in stuck:
        thread.join()
    st.verify(path / "1")


def test_restore_never_falls_back_past_a_mismatch(path):
    saved(path, 1)
    with st.Run(path) as run:
        run.save(2, {"w": np.ones(5), "step": 2})
    with pytest.raises(st.MismatchError):
        restored(path)
    assert run.restore(state(), skip="w")["step"] == 2


def test_a_lenient_restore_does_not_keep_what_it_read_of_a_damaged_step(path):
    with st.Run(path) as run:
        run.save(1, {"step": 1})
        run.save(2, state(2))
    flip_a_bit(path / "2")
    with pytest.raises(st.CorruptError, match="lacks arrays .* step=1"):
        run.restore(state(), strict=False)


def test_what_dead_saves_left_is_cleared(path):
    def killed(step, owner, name):
        def work(rank):
            with before(owner, name, die):
                saved(path, step, keep=2)

        assert on_ranks(1, work, group=False, may_die=True) == [Died]

    killed(1, commit.Transaction, "commit")
    assert restored(path) == -1  # a save that never ended is no damage
    saved(path, 2, 3)
    killed(4, LocalFolder, "prune")  # in the middle of removing step 2
    killed(4, commit.Transaction, "commit")  # in the middle of replacing step 4
    assert restored(path) == 4
    saved(path, 5)
    assert sorted(os.listdir(path)) == ["3", "4", "5"]
    assert sorted(os.listdir(path / "4")) == ["arrays", "statetree.json"]


def test_files_that_the_run_did_not_write_are_left_alone(tmp_path):
    path = tmp_path / "run"
    saved(path, 1)
    st.save(state(0), tmp_path / "base")
    (path / "0").symlink_to(tmp_path / "base")
    theirs = [path / name for name in ("1/config.yaml", "2024/log.txt", "7", "007/x", "notes.md")]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    assert saved(path, 2, 3, keep=1).steps() == [0, 3]
    assert all(file.read_text() == "mine" for file in theirs)
    assert st.load(tmp_path / "base")["step"] == 0
    with pytest.raises(FileExistsError, match="is a checkpoint"):
        saved(tmp_path / "base", 1)


def test_a_second_writer_is_refused_but_readers_are_not(path):
    def rival(rank):
        assert restored(path) == 1
        with pytest.raises(FileExistsError, match="Another job is writing"):
            st.Run(path, keep=1).save(9, state(9))

    with st.Run(path) as run:
        run.save(1, state(1))
        run.wait()
        on_ranks(1, rival, group=False)
        saved(path, 2)  # the same process is the same job
        run.save(3, state(3))
    on_ranks(1, lambda rank: saved(path, 4).wait(), group=False)
    assert run.steps() == [1, 2, 3, 4]


def test_on_s3_a_new_writer_takes_over_and_the_old_one_is_refused(s3, s3_url):  # noqa: F811
    old = st.Run(s3_url, keep=1, background=False)
    old.save(1, state(1))
    with (
        before(commit.Transaction, "commit", lambda: 1 / 0),
        mock.patch.object(commit.Transaction, "abort"),
    ):
        with pytest.raises(ZeroDivisionError):
            old.save(2, state(2))  # as if it had died there
    retention._locks.clear()  # as in another process
    with st.Run(s3_url, keep=1) as new:
        new.save(3, state(3))
        with pytest.raises(FileExistsError, match="Another job is writing"):
            old.save(4, state(4))
    assert restored(s3_url) == 3
    assert {key.removeprefix(s3_url + "/").split("/")[0] for key in s3.keys(s3_url)} == {"3"}


@pytest.mark.parametrize("owner, name", [(steps, "scan"), (LocalFolder, "read_into")])
def test_a_reader_follows_when_the_writer_removes_the_step_under_it(tmp_path, owner, name):
    saved(tmp_path / "run", 1)
    saved(tmp_path / "next", 2)
    once = threading.Lock()

    def move_on():
        with once:
            if (tmp_path / "next/2").exists():
                (tmp_path / "next/2").rename(tmp_path / "run/2")
                shutil.rmtree(tmp_path / "run/1")

    with before(owner, name, move_on):
        assert restored(tmp_path / "run") == 2


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with st.Run("my run/") as run:
        monkeypatch.chdir(tmp_path.parent)
        run.save(1, state(1))
        assert run.restore(state())["step"] == run.open(1)["step"] == 1
    assert restored(tmp_path / "my run") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": True},
        {"keep": 1.5},
        {"keep_every": -1},
        {"keep_best": "loss"},
        {"every": 0},
        {"every_seconds": "5m"},
        {"signals": "SIGTERM"},
        {"signals": [signal.SIGUSR2, signal.SIGKILL]},
        {"layout": "zip"},
        {"timeout": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        st.Run(path, **options)
    assert signal.getsignal(signal.SIGUSR2) is signal.SIG_DFL


def test_bad_arguments_are_refused(path):
    run = st.Run(path)
    for error, match, call in [
        (TypeError, "before the tree", lambda: run.save(state(), 1)),
        (TypeError, "integer", lambda: run.save(1.0, state())),
        (ValueError, "0 or more", lambda: run.save(-1, state())),
        (TypeError, "metric", lambda: run.save(1, state(), metric={"loss": 1})),
        (TypeError, "tree first", lambda: run.restore(1, state())),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert run.steps() == []


def test_signals_are_taken_only_if_asked_and_given_back(path):
    def work(rank):
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        with st.Run(path):
            signal.raise_signal(signal.SIGUSR1)
        with st.Run(path, every=100, signals=True) as run:
            assert not run.save(1, state(1))
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
            worker.start()
            while worker.is_alive():  # a signal that comes during the fork is dropped by Python
                worker.terminate()
                worker.join(0.2)
            assert worker.exitcode == -signal.SIGTERM
            signal.raise_signal(signal.SIGUSR1)
            assert not run.should_stop
            assert run.save(2, state(2)) and run.should_stop and restored(path) == 2
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        st.Run(path, signals=True)
        gc.collect()
        signal.raise_signal(signal.SIGUSR1)
        return heard

    assert on_ranks(1, work, group=False) == [[1, 1]]


def halves(rank, step=-1):
    return {"w": st.Shard(np.full(300, float(step)), (600,), (300 * rank,)), "step": step}


@two_ranks
def test_a_signal_to_one_rank_makes_all_save_the_same_step(rank, folder):
    for number, victim, at in [(signal.SIGTERM, 1, 5), (signal.SIGUSR1, 0, 3), (15, 1, 1)]:
        with st.Run(folder / str(at), every=100, signals=True) as run:
            for step in range(1, 20):
                if (rank, step) == (victim, at):
                    os.kill(os.getpid(), number)
                dist.barrier()
                run.save(step, halves(rank, step))
                if run.should_stop:
                    break
            assert st.Run(run.dir).steps() == [step] == [at]


@two_ranks
def test_ranks_agree_on_a_time_interval_whatever_their_clocks_say(rank, folder):
    with mock.patch("statetree.run.schedule.time") as clock:
        clock.monotonic.return_value = 0
        with st.Run(folder, every_seconds=10) as run:
            mine = []
            for step in range(1, 30):
                clock.monotonic.return_value = step * (1 + 2 * rank)
                mine += [step] * run.save(step, halves(rank, step))
    assert mine == run.steps() and 2 <= len(mine) <= 7


@two_ranks
def test_a_step_that_is_not_due_waits_for_no_rank(rank, folder):
    with st.Run(folder / "run", every_seconds=9999, signals=True) as run:
        run.save(1, {})
        while rank == 0 and not (folder / "ahead").exists():
            time.sleep(0.01)
        assert not any(run.save(step, {}) for step in range(2, 10))
        (folder / "ahead").touch()


@two_ranks
def test_all_ranks_fall_back_past_damage_that_one_reads(rank, folder):
    with st.Run(folder, keep=2) as run:
        for step in (1, 2, 3):
            run.save(step, halves(rank, step))
    if rank == 0:
        assert st.Run(folder).steps() == [2, 3]  # reading takes no other rank
        flip_a_bit(folder / "3")
    with pytest.warns(UserWarning, match="step 3: On rank 1"):
        back = run.restore(halves(rank))
    assert back["step"] == 2 and (back["w"].data == 2).all()


@two_ranks
def test_ranks_that_save_different_steps_are_told_so(rank, folder):
    with st.Run(folder) as run, pytest.raises(st.StateTreeError, match=r"rank 1 called .*\(6\)"):
        run.save(5 + rank, {})


def test_ranks_keep_a_run_on_s3(s3_url):  # noqa: F811
    def work(rank):
        with st.Run(s3_url, keep=2) as run:
            for step in (1, 2, 3):
                run.save(step, halves(rank, step))
        return run.steps(), run.restore(halves(rank))["w"].data[0]

    assert on_ranks(2, work) == [([2, 3], 3)] * 2
