"""Any wrapper on any number of ranks restores what any other wrote, and trains on."""

import numpy as np
import pytest

import statetree as st
from tests.bridges.wrapped import Job, assert_same_bits, at
from tests.ranks import on_ranks

ANY_COUNT = ["plain", "ddp", "zero", "fsdp1", "fsdp1-orig", "fsdp2", "tp"]
QUICK = {
    1: ["plain", "fsdp2"],
    2: ["ddp", "fsdp1", "tp"],
    3: ["zero", "fsdp1-orig", "fsdp2"],
    4: ["hsdp", "fsdp2-tp"],
}
ALL = {n: ANY_COUNT + ["hsdp", "fsdp2-tp"] * (n % 2 == 0) for n in (1, 2, 3, 4)}


def write(rank, folder, count, wrappers):
    """For each checkpoint: the state that it must hold, the losses and the state that follow."""
    truth = {}
    for wrapper in wrappers:
        job, name = Job.new(wrapper), f"{wrapper} on {count}"
        job.train(range(2))
        st.save(job.tree, folder / name)
        truth[name] = job.whole(), job.train(range(2, 4)), job.whole()
    return truth


def read(rank, folder, count, wrappers, truth):
    for wrapper in wrappers:
        for name, (saved, losses, later) in truth.items():
            try:
                job = Job.new(wrapper, seed=1)
                st.restore(job.tree, folder / name)
                assert_same_bits(job.whole(), saved)
                found = job.train(range(2, 4))
                assert found == pytest.approx(losses, rel=1e-5)
                if name == f"{wrapper} on {count}":
                    assert found == losses
                    assert_same_bits(job.whole(), later)
            except Exception as error:
                error.add_note(f"while {wrapper} on {count} resumed from {name}")
                raise


@pytest.fixture(
    scope="module", params=[QUICK, pytest.param(ALL, marks=pytest.mark.soak)], ids=["quick", "all"]
)
def written(request, tmp_path_factory):
    folder, truth = tmp_path_factory.mktemp("matrix"), {}
    for count, wrappers in request.param.items():
        truth |= on_ranks(count, write, folder, count, wrappers)[0]
    return request.param, folder, truth


def test_every_wrapper_writes_the_same_names_and_whole_arrays(written):
    _, folder, truth = written
    for name, (saved, _, _) in truth.items():
        ckpt = st.open(folder / name)
        assert_same_bits({path: np.asarray(at(ckpt, path)) for path in saved}, saved)
        assert saved.keys() == truth["plain on 1"][0].keys()
        assert list(ckpt["model"]) == list(st.open(folder / "plain on 1")["model"])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_every_wrapper_resumes_from_every_other(written, count):
    """The state is equal bit for bit and the losses to rounding; from its own, these are too."""
    setups, folder, truth = written
    on_ranks(count, read, folder, count, setups[count], truth, timeout=1700)
