"""Lightning and transformers take seconds to import, so one host does, and forks the ranks."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import cloudpickle
import pytest

from tests import ranks


def _in_host(module, work, may_die):
    runs = importlib.import_module(f"{__package__}.{module}")
    if "accelerate" in sys.modules and find_spec("deepspeed"):  # or it would in every rank
        os.environ["DS_ACCELERATOR"] = "cpu"
        importlib.import_module("deepspeed")
    count, fn = cloudpickle.loads(work)
    ranks._context = multiprocessing.get_context("fork")

    def as_under_torchrun(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        return fn(runs)

    if count == 1:
        return cloudpickle.dumps(
            ranks.on_ranks(1, lambda _: fn(runs), group=False, may_die=may_die)
        )
    return cloudpickle.dumps(ranks.on_ranks(count, as_under_torchrun, may_die=may_die))


@pytest.fixture(scope="session")
def host():
    with ProcessPoolExecutor(1, ranks._context) as pool:
        yield pool


@pytest.fixture
def launch(host, request, tmp_path):
    """`launch(count, fn)` gives rank 0's `fn(runs)`, where `runs` is the module named in `RUNS`.

    The ranks work in `tmp_path`. With `every=True` the result is a list of all ranks' results.
    """
    folder = str(tmp_path)

    def run(count, fn, every=False, may_die=False):
        work = cloudpickle.dumps((count, lambda runs: os.chdir(folder) or fn(runs)))
        done = host.submit(_in_host, request.module.RUNS, work, may_die)
        results = cloudpickle.loads(done.result())
        return results if every else results[0]

    return run
