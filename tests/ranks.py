"""Runs a function on real ranks over gloo.

Ranks are forked from one server that has already imported torch, so each call gets new processes
in a fraction of a second.
"""

import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import pytest

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
    + ["torch.distributed.optim", "torchao.optim", "tensorstore", "pytest", "hypothesis"]
)


class Died:
    """Stands for the result of a rank whose process ended without one."""


def free_port():
    """For a program that must be told its port beforehand. Another may take it in between."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _connect(rank, count, ports, wait):
    """Rank 0's store chooses its own port, and the others learn it from the queue `ports`."""
    from torch.distributed import TCPStore

    if rank:
        return TCPStore("127.0.0.1", ports.get(), count, False, wait)
    store = TCPStore("127.0.0.1", 0, count, True, wait, wait_for_workers=False)
    for _ in range(1, count):
        ports.put(store.port)
    return store


def _main(rank, count, ports, environ, work, pipe):
    os.environ.clear()
    os.environ.update(environ)
    # For each connection to its store, torch asks DNS for a name of loopback. That can take 5 s.
    os.environ["RES_OPTIONS"] = "attempts:0"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    try:
        fn, args = cloudpickle.loads(work)
        if ports:
            from statetree.bridges.pytorch.versions import enable_fsdp2_on_cpu

            enable_fsdp2_on_cpu()
            wait = timedelta(seconds=120)
            store = _connect(rank, count, ports, wait)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=wait)
        pipe.send_bytes(cloudpickle.dumps((True, fn(rank, *args))))
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
    pipe.poll(None)  # rank 0 hosts the store, so none leaves before all are done


def on_ranks(count, fn, *args, timeout=240, may_die=False, group=True):
    """The results of `fn(rank, *args)` in `count` new processes. An error on any fails the test.

    With `group=False` the processes get no process group.
    """
    ports, work = group and _context.SimpleQueue(), cloudpickle.dumps((fn, args))
    ranks, results, deadline = {}, {}, time.monotonic() + timeout
    try:
        for rank in range(count):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_main, args=(rank, count, ports, dict(os.environ), work, theirs)
            )
            process.start()
            theirs.close()
            ranks[ours] = rank, process
        while waiting := [pipe for pipe, (rank, _) in ranks.items() if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[ranks[pipe][0] for pipe in waiting]} hung"
            for pipe in ready:
                rank = ranks[pipe][0]
                try:
                    ok, result = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    ok, result = may_die, Died if may_die else "its process died"
                assert ok, f"rank {rank} failed:\n{result}"
                results[rank] = result
    finally:
        for pipe, (_, process) in ranks.items():
            process.kill()
            process.join()
            pipe.close()
    return [results[rank] for rank in range(count)]


def _is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


class Ranks:
    """Turns each function `test(rank, folder)` into a test that runs on `count` ranks.

    The tests of one `Ranks` run one after another in the same processes, which saves starting
    those for each. After a failure the rest go on in new ones.
    """

    def __init__(self, count):
        self.count, self.tests, self.errors = count, [], {}

    def __call__(self, fn):
        self.tests.append(fn)

        def test(request):
            if fn not in self.errors:
                chosen = {item.name for item in request.session.items if not _is_skipped(item)}
                later = self.tests[self.tests.index(fn) :]
                self._run([f for f in later if f.__name__ in chosen and f not in self.errors])
            if self.errors[fn]:
                pytest.fail(self.errors[fn], pytrace=False)

        # Not `wraps`: pytest would take the arguments of `fn` for fixtures.
        test.__name__, test.__doc__ = fn.__name__, fn.__doc__
        return test

    def _run(self, tests):
        def run(rank, root):
            import torch.distributed as dist

            for i, fn in enumerate(tests):
                (root / str(i)).mkdir(exist_ok=True)
                fn(rank, root / str(i))
                dist.barrier()

        with tempfile.TemporaryDirectory() as root:
            try:
                on_ranks(self.count, run, Path(root))
                self.errors |= dict.fromkeys(tests)
            except AssertionError as error:
                *passed, failed = tests[: max(1, len(os.listdir(root)))]
                self.errors |= dict.fromkeys(passed) | {failed: str(error)}
