"""Each test runs on a GPU and, so that it cannot rot where there is none, on the CPU.

`make test-gpu` picks tests by the ids of these parameters, so no test's name may contain one.
"""

import pytest
import torch
import torch.distributed as dist

from tests.gpu.jobs import Job

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0


def _needs(name, condition=True, reason=""):
    reason = reason if GPUS else "needs a CUDA device"
    return pytest.param(name, marks=pytest.mark.skipif(not (GPUS and condition), reason=reason))


@pytest.fixture(params=["cpu", _needs("cuda")])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", _needs("cuda", GPUS > 1, "needs two GPUs")])
def two_devices(request):
    return [torch.device(request.param, i if request.param == "cuda" else None) for i in (0, 1)]


@pytest.fixture(scope="package")
def jobs():
    started = {}
    yield started
    for job in started.values():
        job.stop()


@pytest.fixture(
    params=[
        "cpu-gloo",
        _needs("cuda-nccl", dist.is_nccl_available(), "needs NCCL"),
        _needs("cuda-gloo", GPUS == 1, "ranks share a GPU only where there is just one"),
    ]
)
def job(request, jobs, tmp_path_factory):
    """Two CPU ranks; an NCCL rank for each of up to four GPUs; or two ranks that share one GPU."""
    if request.param not in jobs:
        jobs[request.param] = Job(request.param, tmp_path_factory.mktemp("ranks"))
    return jobs[request.param]
