import errno
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import statetree as st
from statetree.saving import background, snapshot
from tests.faults import before, file_size_limit, writes_held
from tests.ranks import Ranks, on_ranks

two_ranks = Ranks(2)


@pytest.fixture(autouse=True)
def no_failure_is_left_unseen():
    yield
    background.wait()


def trainer(wrap=lambda model: model, make=torch.optim.AdamW):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 3)))
    return {"model": model, "optim": make(model.parameters(), lr=0.01)}


def train(state):
    state["model"](torch.ones(4, 64)).square().mean().backward()
    state["optim"].step()
    state["optim"].zero_grad()


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def test_a_checkpoint_holds_the_values_at_its_call(tmp_path):
    tree = {"a": np.zeros(5), "t": torch.zeros(3), "step": torch.tensor(0), "log": [0]}
    metadata, futures = {"seen": [0]}, []
    for i in range(3):
        with writes_held() as gate:
            threading.Timer(0.05, gate.set).start()  # the last save has to end for this to start
            futures.append(st.save_async(tree, tmp_path / str(i), metadata=metadata))
            assert all(future.done() for future in futures[:-1])
            for name in ("a", "t", "step"):
                tree[name] += 1
            tree["log"].append(i + 1)
            metadata["seen"].append(i + 1)
    assert isinstance(futures[-1], Future) and futures[-1].result() is None
    for i in range(3):
        back = st.load(tmp_path / str(i))
        assert (back["a"] == i).all() and (back["t"] == i).all() and back["step"] == i
        assert back["log"] == st.open(tmp_path / str(i)).metadata["seen"] == list(range(i + 1))


def test_it_returns_before_anything_is_written_and_lets_go_of_the_tree(path):
    with writes_held():
        tree = {"w": torch.ones(1000)}
        alive = weakref.ref(tree["w"])
        future = st.save_async(tree, path)
        del tree
        gc.collect()
        assert alive() is None
        assert not (future.done() or future.cancel() or (path / "statetree.json").exists())
    assert st.restore({"w": torch.zeros(1000)}, path)["w"].sum() == 1000  # it waits by itself


@pytest.mark.parametrize("lazy", [False, True], ids=["copied first", "planned first"])
@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_odd_arrays_are_saved_as_save_does_it(tmp_path, lazy, layout):
    big = torch.arange(5_000_000, dtype=torch.float32).reshape(2000, -1)
    tree = {
        "big": big,
        "tied": big,
        "transposed": big[:40, :50].T.bfloat16(),
        "view": big[3:5, ::7],
        "expanded": torch.ones(1).expand(4, 5),
        "conjugated": torch.tensor([1j, 2 + 3j]).conj(),
        "float8": torch.ones(9).to(torch.float8_e4m3fn),
        "parameter": torch.nn.Parameter(torch.ones(3)),
        "empty": torch.ones(0, 3),
        "bool": np.array([True, False, True])[::-1],
        "rng": st.RNG(),
    }
    st.save(tree, tmp_path / "now")
    tree |= {"view": st.open(tmp_path / "now")["view"]} if lazy else {}
    future = st.save_async(tree, tmp_path / "later", layout=layout)
    big.zero_()
    future.result()
    assert not st.diff(tmp_path / "now", tmp_path / "later")


def test_host_memory_is_used_again(tmp_path):
    st.save_async({"w": np.ones(1 << 18)}, tmp_path / "a").result()
    pages = snapshot._kept.memory
    st.save_async({"w": np.ones(10)}, tmp_path / "b").result()
    st.save_async({"w": np.ones(1 << 18)}, tmp_path / "c").result()
    assert snapshot._kept.memory is pages


def test_threads_that_save_at_once_take_turns(tmp_path):
    def save(i):
        st.save_async({"w": np.full(100_000, i)}, tmp_path / str(i)).result()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(8)))
    assert all((st.load(tmp_path / str(i))["w"] == i).all() for i in range(8))


def test_every_thread_that_waits_for_a_save_is_woken_without_a_timeout():
    waiting = threading.Semaphore(0)

    class Untimed(SimpleQueue):
        def get(self, timeout):
            waiting.release()
            return super().get()

    thread = background._Thread(lambda: [waiting.acquire() for _ in range(3)])
    thread._ended = Untimed()
    thread.start()
    thread.release()
    waiters = [threading.Thread(target=thread.finish, daemon=True) for _ in range(3)]
    for waiter in waiters:
        waiter.start()
    for waiter in waiters:
        waiter.join(10)
    assert not any(waiter.is_alive() for waiter in waiters)


def test_a_callback_may_save_while_the_next_save_waits(tmp_path):
    def work(rank):
        with writes_held() as gate:
            first = st.save_async({"a": 1}, tmp_path / "a")
            first.add_done_callback(lambda _: st.save_async({"b": 2}, tmp_path / "b"))
            threading.Timer(0.1, gate.set).start()
            st.save_async({"c": 3}, tmp_path / "c").result()

    on_ranks(1, work, group=False, timeout=60)
    assert [st.load(tmp_path / name)[name] for name in "abc"] == [1, 2, 3]


def test_what_cannot_be_saved_raises_at_the_call(path):
    with pytest.raises(TypeError, match="x is a object"):
        st.save_async({"x": object()}, path)
    with pytest.raises(TypeError, match="tree first"):
        st.save_async(path, {"x": 1})
    with pytest.raises(ValueError, match="layout"):
        st.save_async({}, path, layout="zip")
    assert not path.exists()


def test_a_failure_comes_out_of_the_future_or_else_of_the_next_save(tmp_path, caplog):
    st.save({"x": 1}, tmp_path / "taken")
    with pytest.raises(FileExistsError):
        st.save_async({"x": 2}, tmp_path / "taken").result()
    assert "background save" in caplog.text
    for save in (st.save, st.save_async):
        st.save_async({"x": 2}, tmp_path / "taken")
        with pytest.raises(FileExistsError) as caught:
            save({"x": 3}, tmp_path / "free")
        assert "earlier background save" in caught.value.__notes__[0]
    st.save({"x": 3}, tmp_path / "free")


def test_the_exit_waits_for_the_save_and_reports_its_failure(path):
    program = (
        "import sys, numpy, statetree; statetree.save_async({'w': numpy.ones(999)}, sys.argv[1])"
    )
    command = [sys.executable, "-c", program, path]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, first.stderr) == (0, "")
    assert st.load(path)["w"].sum() == 999
    assert second.returncode == 1 and "FileExistsError" in second.stderr


def test_a_child_of_multiprocessing_finishes_its_save_or_fails_too(path):
    def work(rank):
        codes = []
        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(
                target=st.save_async, args=({"w": np.ones(999)}, path)
            )
            child.start()
            child.join()
            codes.append(child.exitcode)
        return codes

    assert on_ranks(1, work, group=False) == [[0, 1]]
    assert st.load(path)["w"].sum() == 999


@two_ranks
def test_training_and_its_collectives_go_on_during_the_save(rank, folder):
    from torchao.optim import AdamW8bit

    cases = [(shard, torch.optim.AdamW), (shard, AdamW8bit)]
    for case, (wrap, make) in enumerate([*cases, (DistributedDataParallel, torch.optim.AdamW)]):
        state = trainer(wrap, make)
        train(state)
        for i in range(2):  # the second goes by what the first learned of this rank's share
            now, later = folder / f"now{case}{i}", folder / f"later{case}{i}"
            st.save(state, now)
            with writes_held():
                future = st.save_async(state, later)
                train(state)
                dist.new_group()
                assert not future.done()
            future.result()
            assert not st.diff(now, later)


@two_ranks
def test_a_rank_copies_only_the_replicas_that_it_writes(rank, folder):
    snapshot._kept.__init__()
    tree = {str(i): torch.full((50_000,), float(i)) for i in range(8)}
    for i in range(3):
        st.save_async(tree, folder / str(i)).result()
    assert 800_000 <= len(snapshot._kept.memory.bytes) < 850_000
    assert not st.diff(tree, folder / "2")


@two_ranks
def test_a_tree_that_turns_from_sharded_to_replicated_is_saved_whole(rank, folder):
    mine = {"w": st.Shard(np.full(100, rank), (200,), (100 * rank,))}
    for i, tree in enumerate([mine, mine, {"w": np.arange(100)}, mine]):
        st.save_async(tree, folder / str(i)).result()
    assert st.load(folder / "2")["w"].tolist() == list(range(100))
    assert st.load(folder / "3")["w"].tolist() == [0] * 100 + [1] * 100


@two_ranks
def test_the_save_ends_while_this_thread_waits_in_torchs_store(rank, folder):
    store = dist.distributed_c10d._get_default_store()
    with writes_held() as gate:
        future = st.save_async({"w": st.PerRank(np.ones(9))}, folder / "ckpt")
        threading.Timer(0.2, gate.set).start()
        if rank == 0:
            future.result(60)
            store.set("saved", "1")
        store.wait(["saved"])
    future.result()


@two_ranks
def test_a_failure_on_one_rank_comes_out_of_every_future(rank, folder):
    def no_memory():
        raise MemoryError("no room for the copy")

    tree = {"w": st.PerRank(np.ones(4096))}
    with file_size_limit(1000, rank == 1):
        error = st.save_async(tree, folder / "ckpt").exception()
    assert error.errno == errno.EFBIG and "On rank 1" in str(error)
    with before(snapshot._kept, "arrays_for", no_memory, rank == 1):
        error = st.save_async(tree, folder / "ckpt").exception()
    assert isinstance(error, MemoryError) and "On rank 1" in str(error)
    error = st.save_async({"w": np.ones(3 + rank)}, folder / "ckpt").exception()
    assert "Ranks disagree on w" in str(error)
    with pytest.raises(TypeError, match="On rank 1: w is a object"):
        st.save_async({"w": object() if rank else 1}, folder / "ckpt")
    assert os.listdir(folder) == []


@two_ranks
def test_a_failure_that_only_some_ranks_saw_fails_the_next_save_on_all(rank, folder):
    st.save({}, folder / "taken")
    future = st.save_async({}, folder / "taken")
    if rank == 0:
        future.exception()
    with pytest.raises(FileExistsError, match="On rank 1"):
        st.save({}, folder / "free")
    st.save({}, folder / "free")


@two_ranks
def test_forked_data_loader_workers_keep_working(rank, folder):
    loader = torch.utils.data.DataLoader(range(8), 2, num_workers=2, multiprocessing_context="fork")
    for i in range(2):
        with writes_held():
            future = st.save_async({"w": torch.full((9999,), i + 1.0)}, folder / str(i))
            batches = iter(loader)  # forks while the save runs
        assert sum(batch.sum() for batch in batches) == 28
        future.result()
        assert (st.load(folder / str(i))["w"] == i + 1).all()


def test_a_save_outlives_the_process_group(path):
    def work(rank):
        with writes_held():
            future = st.save_async({"w": st.PerRank(np.ones(9))}, path)
            dist.destroy_process_group()
        future.result()

    on_ranks(2, work)
    st.verify(path)


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.soak)])
def test_memory_threads_and_files_stay_flat_over_many_saves(tmp_path, count):
    def work(rank):
        def usage():
            gc.collect()
            process, store = psutil.Process(), dist.distributed_c10d._get_default_store()
            dist.barrier()
            keys = store.num_keys()
            dist.barrier()
            time.sleep(0.2)  # for threads that have finished their work to end
            return np.array(
                [len(gc.get_objects()), threading.active_count(), process.num_fds(), keys]
                + [process.memory_info().rss]
            )

        tree = {"w": st.PerRank(np.ones(1 << 17)), "step": 0}
        with st.Run(tmp_path, keep=2, every_seconds=1e-9) as run:
            for step in range(count):
                run.save(step, tree | {"step": step})
                if step == 19:
                    run.wait()
                    start = usage()
            run.wait()
            return usage() - start

    for growth in on_ranks(2, work):
        # A leak of the tree, of a thread, a file or a key in each save would pass these.
        assert (growth <= [2000 + count, 0, 0, 0, 30 << 20]).all(), growth
    assert sorted(os.listdir(tmp_path)) == [str(count - 2), str(count - 1)]
