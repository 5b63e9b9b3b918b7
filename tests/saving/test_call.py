"""A failure on one rank is raised on all, and nothing hangs."""

import errno
import logging
import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import statetree as st
from statetree.ranks.call import Call
from statetree.ranks.world import find_world
from statetree.saving import plan
from statetree.storage import commit
from statetree.storage.local import LocalFolder
from tests.faults import Hooked, before, file_size_limit, flip_a_bit
from tests.ranks import Died, Ranks, on_ranks

three_ranks = Ranks(3)
ROWS = 4096


def tree(rank, value=1.0, **more):
    return {"w": st.Shard(np.full(ROWS, value + rank), (3 * ROWS,), (rank * ROWS,)), **more}


def saves_again(rank, path):
    st.save(tree(rank, 7.0), path, overwrite=True)
    assert st.load(path)["w"][::ROWS].tolist() == [7, 8, 9]


def break_down():
    raise OSError(errno.EIO, "the disk is on fire")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@three_ranks
def test_a_failure_in_any_phase_of_a_save_is_raised_on_all_ranks(rank, folder):
    phases = [
        (Hooked, "state_dict", [0, 2]),
        (plan, "merge_rest", [0]),
        (plan, "list_writes", [0, 1]),
        (LocalFolder, "create_marker", [0]),
        (commit, "marker_exists", [2]),
        (LocalFolder, "write", [0, 1]),
        (LocalFolder, "sync", [0, 2]),
        (commit.Transaction, "commit", [0]),
    ]
    saves_again(rank, folder / "old")
    files = sorted(folder.rglob("*"))
    for owner, name, culprits in phases:
        for culprit in culprits:
            for target in ("old", "new"):
                with (
                    before(owner, name, break_down, rank == culprit),
                    pytest.raises(OSError, match=f"On rank {culprit}: the disk is on") as caught,
                ):
                    st.save(tree(rank, x=Hooked()), folder / target, overwrite=True)
                assert caught.value.errno == errno.EIO
                assert sorted(folder.rglob("*")) == files, name
                dist.barrier()
    assert st.load(folder / "old")["w"][0] == 7


@three_ranks
def test_a_failure_in_any_phase_of_a_restore_is_raised_on_all_ranks(rank, folder):
    st.save(tree(rank, 5.0, x=Hooked()), folder / "ckpt")
    phases = [
        (LocalFolder, "read", False),
        (Hooked, "state_dict", False),
        (LocalFolder, "read_into", True),
        (Hooked, "load_state_dict", True),
    ]
    for owner, name, late in phases:
        for culprit in (0, 2):
            target = tree(rank, x=Hooked())
            with (
                before(owner, name, break_down, rank == culprit),
                pytest.raises(OSError, match=f"On rank {culprit}: the disk is on") as caught,
            ):
                st.restore(target, folder / "ckpt")
            assert ("partly overwritten" in str(caught.value)) == late
            assert late or target["w"].data[0] == 1 + rank


@three_ranks
def test_damage_that_one_rank_reads_is_a_corrupt_error_on_all(rank, folder):
    st.save(tree(rank), folder / "ckpt")
    if rank == 0:
        flip_a_bit(folder / "ckpt")
    with pytest.raises(st.CorruptError, match="On rank 2: w of .* partly overwritten") as caught:
        st.restore(tree(rank), folder / "ckpt")
    assert caught.value.leaves == ["w"]


@three_ranks
def test_an_error_of_a_users_own_class_is_named_and_kept_where_all_have_it(rank, folder):
    class Odd(Exception):
        pass

    def fail():
        raise Odd("no state today")

    with pytest.raises(st.StateTreeError, match="On rank 1: Odd: no state today") as caught:
        st.save({"x": Hooked(fail if rank == 1 else None)}, folder / "ckpt")
    assert isinstance(caught.value.__cause__, Odd) == (rank == 1)
    with pytest.raises(Odd):
        st.save({"x": Hooked(fail)}, folder / "ckpt")


@three_ranks
def test_a_file_size_limit_on_one_rank_fails_all_and_leaves_nothing(rank, folder):
    with (
        file_size_limit(1000, rank == 1),
        pytest.raises(OSError, match="On rank 1: .*File too large") as caught,
    ):
        st.save(tree(rank), folder / "ckpt")
    assert caught.value.errno == errno.EFBIG
    assert os.listdir(folder) == []
    saves_again(rank, folder / "ckpt")


@three_ranks
def test_a_rank_that_calls_alone_times_out_and_the_job_goes_on(rank, folder):
    for callers, absent in [([0], "Ranks 1-2"), ([1], "Ranks 0, 2"), ([0, 1], "Rank 2")]:
        if rank in callers:
            # With two callers, the second may itself come late on a busy machine.
            named = absent if len(callers) == 1 else "Ranks? .*2"
            with pytest.raises(TimeoutError, match=f"{named} did not call save .*collective=False"):
                st.save(tree(rank), folder / "ckpt", timeout=0.3)
        dist.barrier()
    assert not (folder / "ckpt").exists()
    dist.barrier()
    if rank == 0:
        st.save({"alone": 1}, folder / "alone", collective=False)
    saves_again(rank, folder / "ckpt")
    assert st.load(folder / "alone") == {"alone": 1}


@three_ranks
def test_ranks_that_make_different_calls_are_told_so(rank, folder):
    with pytest.raises(st.StateTreeError, match="Rank 0 called save while rank 2 called restore"):
        (st.restore if rank == 2 else st.save)(tree(rank), folder / "ckpt")


@three_ranks
def test_ranks_that_do_not_see_the_same_folder_fail_at_save_time(rank, folder):
    for node in ("a", "b"):
        (folder / node).mkdir(exist_ok=True)
    os.chdir(folder / ("b" if rank == 2 else "a"))
    with pytest.raises(st.StateTreeError, match="On rank 2: .* not the folder that rank 0 sees"):
        st.save(tree(rank), "ckpt", timeout=8)  # it waits for half of that
    assert os.listdir(folder / "a") == os.listdir(folder / "b") == []


@three_ranks
def test_ctrl_c_on_one_rank_ends_the_save_on_all(rank, folder):
    def interrupt():
        raise KeyboardInterrupt

    for culprit in (0, 1):
        expected = pytest.raises(st.StateTreeError, match=f"On rank {culprit}: .*KeyboardInterrupt")
        with pytest.raises(KeyboardInterrupt) if rank == culprit else expected:
            st.save({"x": Hooked(interrupt if rank == culprit else None)}, folder / "ckpt")
    saves_again(rank, folder / "ckpt")


@three_ranks
def test_the_timeout_counts_seconds_without_progress(rank, folder):
    dist.barrier()
    with Call(find_world(), "work", timeout=2) as call:
        for _ in range(25 if rank == 1 else 0):
            time.sleep(0.1)
            call.progress()
        assert call.all_reduce([rank], lambda said: said) == [[0], [1], [2]]
    with (
        pytest.raises(TimeoutError, match="Rank 1 made no progress in work"),
        Call(find_world(), "work", timeout=2) as call,
    ):
        while rank == 1 and not (folder / "over").exists():
            time.sleep(0.05)
        call.barrier()
    (folder / "over").touch()


@three_ranks
def test_a_failure_between_a_gather_and_its_broadcast_is_raised_on_all_ranks(rank, folder):
    for culprit in (0, 2):
        with (
            pytest.raises(OSError, match=f"On rank {culprit}: the disk is on fire"),
            Call(find_world(), "work", timeout=60) as call,
        ):
            assert call.broadcast(rank + 5) == 5
            assert call.gather([rank]) == (None if rank else [[0], [1], [2]])
            if rank == culprit:
                break_down()
            call.broadcast()
            call.barrier()


@three_ranks
def test_a_failure_is_raised_on_the_others_while_one_rank_is_stuck(rank, folder):
    with (
        mock.patch("statetree.ranks.call.STRAGGLERS", 1.0),
        pytest.raises(OSError, match="On rank 1: the disk is on fire"),
        Call(find_world(), "work", timeout=600) as call,
    ):
        if rank == 1:
            break_down()
        while rank == 2 and not (folder / "over").exists():
            time.sleep(0.05)
        call.barrier()
    (folder / "over").touch()


@three_ranks
def test_groups_save_side_by_side(rank, folder):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    name = min(rank, 1)
    st.save({"mine": st.PerRank(rank)}, folder / str(name), group=groups[name])
    back = st.restore({"mine": st.PerRank(-1)}, folder / str(name), group=groups[name])
    assert back["mine"].value == rank
    with pytest.raises(ValueError, match="not in the group"):
        st.save({}, folder / "other", group=groups[1 - name])


@three_ranks
def test_calls_leave_no_key_or_thread_behind_and_carry_large_messages(rank, folder):
    store, counts = dist.distributed_c10d._get_default_store(), []
    big = np.random.default_rng(0).bytes(5 << 20).hex()  # more than one value of a TCPStore
    saves_again(rank, folder / "ckpt")  # the first call makes the keys that all later ones reuse
    for _ in range(2):
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
        if len(counts) == 1:
            with Call(find_world(), "work", 60) as call:
                assert call.all_reduce(
                    [big], lambda said: said[1][0] is said[2][0] and said[2] == [big]
                )
            saves_again(rank, folder / "ckpt")
            with pytest.raises(TypeError):
                st.save({"x": object() if rank == 1 else 1}, folder / "bad")
    assert counts[0] == counts[1]
    assert "statetree-beat" not in [thread.name for thread in threading.enumerate()]


@three_ranks
def test_a_save_logs_one_line_and_draws_its_bar_on_rank_0_only(rank, folder):
    log, records = logging.getLogger("statetree"), []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    with (
        mock.patch("statetree.progress.DELAY", 0),
        mock.patch("sys.stderr") as terminal,
    ):
        st.save(tree(rank), folder / "ckpt")
    log.removeHandler(handler)
    drawn = "".join(str(call) for call in terminal.write.call_args_list)
    assert ("Saving" in drawn) == (rank == 0)
    assert [line.startswith("Saved 98") and "B/s)" in line for line in records] == [True][rank:]


@pytest.mark.parametrize(
    "victim, owner, name, said",
    [
        (1, Hooked, "state_dict", "process of rank 1 ended during save"),
        (2, LocalFolder, "sync", "process of rank 2 ended during save"),
        (0, LocalFolder, "sync", "usually rank 0, has ended"),
    ],
    ids=["describing", "writing", "rank 0"],
)
def test_the_death_of_a_rank_is_an_error_on_the_others(path, victim, owner, name, said):
    def work(rank):
        with before(owner, name, die, rank == victim), pytest.raises(st.StateTreeError, match=said):
            st.save(tree(rank, x=Hooked()), path)

    assert on_ranks(3, work, may_die=True, timeout=100).count(Died) == 1
    assert not (path / "statetree.json").exists()
    st.save({"next": 1}, path)
    assert st.load(path) == {"next": 1}


def test_a_store_that_outlives_its_ranks_serves_the_next_ones(path):
    """As under torchrun, whose agent hosts the store over all restarts."""
    server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    port = server.port

    def join(rank):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        store = dist.TCPStore("127.0.0.1", port, None, False, timedelta(seconds=60))
        dist.init_process_group("fake", store=store, rank=rank, world_size=3)  # no collectives

    def all_die_while_the_call_is_open(rank):
        join(rank)
        if rank == 2:
            die()
        threading.Timer(1, die).start()
        st.save(tree(rank), path)

    def rank_0_dies(rank):
        join(rank)
        time.sleep(0.3 * (rank == 0))  # so the others first find the call of the last attempt
        with (
            before(commit.Transaction, "commit", die),
            pytest.raises(st.StateTreeError, match="process of rank 0 ended during save"),
        ):
            st.save(tree(rank), path)

    def all_goes_well(rank):
        join(rank)
        saves_again(rank, path)

    options = {"group": False, "may_die": True, "timeout": 100}
    assert on_ranks(3, all_die_while_the_call_is_open, **options) == [Died] * 3
    assert on_ranks(3, rank_0_dies, **options) == [Died, None, None]
    assert on_ranks(3, all_goes_well, **options) == [None] * 3


def test_ranks_that_met_through_a_file_can_save(tmp_path):
    def work(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        st.save_async(tree(rank), tmp_path / "ckpt").result()
        saves_again(rank, tmp_path / "ckpt")

    on_ranks(3, work, group=False)


@pytest.mark.parametrize("timeout", [0, -1, None, "5", float("nan"), timedelta(seconds=5)])
def test_a_timeout_must_be_a_positive_number(path, timeout):
    with pytest.raises(ValueError, match="timeout is a number of seconds"):
        st.save({}, path, timeout=timeout)
