"""Runs a function on real ranks over gloo.

Ranks are forked from one server that has already imported torch, so each call gets new processes
in a fraction of a second.
"""

import multiprocessing
import multiprocessing.connection
import os
import socket
import time
import traceback
from datetime import timedelta

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
    + ["torch.distributed.optim", "torchao.optim", "tensorstore", "pytest", "hypothesis"]
)


class Died:
    """Stands for the result of a rank whose process ended without one."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(rank, count, port, environ, work, pipe):
    os.environ.clear()
    os.environ.update(environ)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    try:
        fn, args = cloudpickle.loads(work)
        if port:
            wait = timedelta(seconds=120)
            store = dist.TCPStore("127.0.0.1", port, count, rank == 0, wait)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=wait)
        pipe.send_bytes(cloudpickle.dumps((True, fn(rank, *args))))
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
    pipe.poll(None)  # rank 0 hosts the store, so none leaves before all are done


def on_ranks(count, fn, *args, timeout=240, may_die=False, group=True):
    """The results of `fn(rank, *args)` in `count` new processes. An error on any fails the test.

    With `group=False` the processes get no process group.
    """
    port, work = group and free_port(), cloudpickle.dumps((fn, args))
    ranks, results, deadline = {}, {}, time.monotonic() + timeout
    try:
        for rank in range(count):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_main, args=(rank, count, port, dict(os.environ), work, theirs)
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
