"""SIGKILL at any moment leaves the old checkpoint or the new one, and the next save works."""

import mmap
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count, product

import numpy as np
import pytest

import statetree as st
from statetree import late
from statetree.storage.local import LocalFolder
from tests.ranks import on_ranks
from tests.storage.samples import (
    LAYOUTS,
    contents,
    manifest_of,
    same,
    share,
    use_tiny_chunks,
    whole,
)


def fork(work, *args):
    """A process that runs `work`. It takes milliseconds, where a new one would take a second."""
    if pid := os.fork():
        return pid
    try:
        work(*args)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def import_everything(folder):
    import tensorstore  # noqa: F401

    return late.torch_bridge(), st.verify, st.restore, st.save_async, st.Run(folder).latest


def seed_in(folder, truth):
    """The seed of the checkpoint in `folder`, which must be whole and right."""
    st.verify(folder)
    found = st.load(folder)
    assert same(found, truth(found["seed"]))
    return found["seed"]


def newest_in(run, truth):
    """The same for a run. Each step that it lists must be whole, not only the newest."""
    seeds = [seed_in(run / str(step), truth) for step in st.Run(run).steps()]
    assert seeds, "the run has lost every checkpoint"
    return max(seeds)


def assert_tidy(folder, seed):
    assert os.listdir(folder / "run") == [str(seed)]
    for each in (folder / "one", folder / "run" / str(seed)):
        assert sorted(os.listdir(each)) == [manifest_of(each)["folder"], "statetree.json"]


def small(seed):
    return {"a": np.full(3, seed), "b": np.full(2, -seed), "seed": seed}


def save_both(folder, seed, layout):
    st.save(small(seed), folder / "one", overwrite=True, layout=layout)
    with st.Run(folder / "run", keep=1, layout=layout, background=False) as run:
        run.save(seed, small(seed))


def die_at(change, folder, layout):
    changes = count()

    def counted(function):
        def call(*args):
            if next(changes) == change:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        return call

    for owner, names in {os: "unlink rmdir replace", LocalFolder: "write create_marker"}.items():
        for name in names.split():
            setattr(owner, name, counted(getattr(owner, name)))
    save_both(folder, 2, layout)


def kill_at_each_change(folder, layout):
    import_everything(folder / "none")
    for change in count():
        copy = shutil.copytree(folder / "start", folder / str(change))
        status = os.waitstatus_to_exitcode(os.waitpid(fork(die_at, change, copy, layout), 0)[1])
        if status != -signal.SIGKILL:
            assert status == 0
            return change


def test_a_kill_before_each_change_to_the_disk_loses_nothing(tmp_path, layout):
    save_both(tmp_path / "start", 1, layout)
    # A process without torch is several times cheaper to fork.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        changes, outcomes = pool.submit(kill_at_each_change, tmp_path, layout).result(), []
    for folder in (tmp_path / str(change) for change in range(changes)):
        outcomes.append((seed_in(folder / "one", small), newest_in(folder / "run", small)))
        save_both(folder, 3, layout)
        assert seed_in(folder / "one", small) == newest_in(folder / "run", small) == 3
        assert_tidy(folder, 3)
    assert outcomes == sorted(outcomes) and set(outcomes) == {(1, 1), (2, 1), (2, 2)}


def test_a_first_save_that_was_killed_is_unfinished_and_needs_no_overwrite(path, layout):
    def die_at_the_commit(rank):
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        st.save(whole(0), path, layout=layout)

    on_ranks(1, die_at_the_commit, group=False, may_die=True)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        st.open(path)
    st.save(small(1), path, layout=layout)
    assert sorted(os.listdir(path)) == ["arrays", "statetree.json"]
    assert seed_in(path, small) == 1


def test_a_write_that_fails_names_its_file_and_leaves_the_old_checkpoint_alone(saved, layout):
    def save_past_a_size_limit(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for tree in ({"w": np.ones(10_000)}, {"w": np.ones(3), "text": "x" * 30_000}):
            with pytest.raises(OSError, match=f"{saved}/(arrays.1/|unfinished).*too large"):
                st.save(tree, saved, overwrite=True, layout=layout)

    before = contents(saved)
    on_ranks(1, save_past_a_size_limit, group=False)
    assert contents(saved) == before


PORT, PHASE, SEED, OVERWRITTEN, SAVED, KILLED = range(6)
PHASES = ["starting", "an overwrite", "a run's save"]


def job(folder, rank, ranks, layout, incremental, board, rounds):
    """One rank of a job that overwrites one checkpoint and saves to a run, and tells `board`."""
    import torch.distributed as dist

    first, tell = board[SEED] + 1, board.__setitem__ if rank == 0 else lambda *_: None
    if ranks > 1:
        while rank and not board[PORT]:
            time.sleep(0.001)
        store = dist.TCPStore("127.0.0.1", board[PORT], ranks, rank == 0, wait_for_workers=False)
        tell(PORT, store.port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    try:
        options = {"layout": layout, "background": first % 2 == 0, "incremental": incremental}
        with st.Run(folder / "run", keep=1, **options) as run:
            if incremental:
                run.restore({"seed": 0}, only="seed")  # so that its first save has a base
            for seed in range(first, first + rounds):
                tell(PHASE, 1)
                tree = share(seed, rank, ranks)
                base = folder / "one" if incremental else None
                st.save(tree, folder / "one", overwrite=True, layout=layout, base=base)
                tell(OVERWRITTEN, seed)
                tell(PHASE, 2)
                run.save(seed, tree)
                run.wait()
                tell(SAVED, seed)
        if ranks > 1:
            dist.barrier()
    except Exception:
        if not board[KILLED]:  # the death of a neighbour is the only excuse
            raise


def run_job(folder, ranks, layout, incremental, board, dice, lifetime):
    """Kill a job after `lifetime` seconds of saving, or let it save once. Gives the seconds."""
    board[PORT] = board[PHASE] = board[KILLED] = 0
    rounds = 1 if lifetime is None else 50
    work = ranks, layout, incremental, board, rounds
    pids = [fork(job, folder, rank, *work) for rank in range(ranks)]
    try:
        deadline = time.monotonic() + 100
        while not board[PHASE]:
            assert time.monotonic() < deadline, "the job did not start"
            time.sleep(0.0005)
        started = time.monotonic()
        if lifetime is not None:
            time.sleep(lifetime)
            board[KILLED] = 1
            for pid in dice.sample(pids, ranks):  # the others may outlive the first for a moment
                os.kill(pid, signal.SIGKILL)
                time.sleep(dice.choice([0, 0, 0.02]) * dice.random())
        while pids:
            status = os.waitstatus_to_exitcode(os.waitpid(pids.pop(), 0)[1])
            assert status == 0 or (board[KILLED] and status == -signal.SIGKILL), "a save failed"
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    return time.monotonic() - started


def kill_at_random(rank, folder, kills, incremental):
    import_everything(folder / "none")
    use_tiny_chunks()
    board, dice = memoryview(mmap.mmap(-1, 64)).cast("q"), random.Random(kills)
    settings, seconds, outcomes = list(product((1, 2, 3), LAYOUTS, [incremental])), {}, Counter()
    while (done := outcomes.total()) < kills:
        setting = settings[done % len(settings)]
        if setting not in seconds or dice.random() < 0.05:
            seconds[setting] = run_job(folder, *setting, board, dice, None)
            board[SEED] = board[SAVED]
            assert_tidy(folder, board[SEED])
        run_job(folder, *setting, board, dice, dice.random() * seconds[setting])
        found = seed_in(folder / "one", whole), newest_in(folder / "run", whole)
        known = board[OVERWRITTEN], board[SAVED]
        assert found[0] >= known[0] and found[1] >= known[1], "a checkpoint was lost"
        outcomes["a clean-up" if found != known else PHASES[board[PHASE]]] += 1
        board[OVERWRITTEN], board[SAVED], board[SEED] = *found, max(found) + 1
    run_job(folder, 2, "auto", incremental, board, dice, None)
    assert_tidy(folder, board[SAVED])
    return outcomes


@pytest.mark.parametrize("incremental", [False, True])
def test_kills_at_random_moments_lose_no_checkpoint(tmp_path, incremental):
    on_ranks(1, kill_at_random, tmp_path, 12, incremental, group=False)


@pytest.mark.soak
@pytest.mark.parametrize("incremental", [False, True])
def test_a_thousand_kills_at_random_moments_lose_no_checkpoint(tmp_path, incremental):
    (outcomes,) = on_ranks(
        1, kill_at_random, tmp_path, 1000, incremental, group=False, timeout=7200
    )
    during = ", ".join(f"{kills} during {phase}" for phase, kills in outcomes.most_common())
    print(f"\n{outcomes.total():,} kills on 1 to 3 ranks, nothing lost or wrong: {during}")
