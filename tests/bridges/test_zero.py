"""Optimizers that keep each parameter's state on one rank."""

import numpy as np
import pytest
import torch
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

import statetree as st
from statetree.bridges import plain
from tests.bridges.wrapped import Job, Net, assert_same_bits, wrap
from tests.ranks import Ranks

three = Ranks(3)


def build(make, seed):
    torch.manual_seed(seed)
    model = wrap(Net(), "zero")
    matrices = [p for p in model.parameters() if p.ndim > 1]
    groups = [{"params": matrices}, {"params": [p for p in model.parameters() if p.ndim == 1]}]
    job = Job(model, make(groups), "zero")
    return job, torch.optim.lr_scheduler.ExponentialLR(job.optim, 0.5)


def assert_resumes(make, folder):
    def train(job, schedule, steps):
        for step in steps:
            job.train([step])
            schedule.step()

    job, schedule = build(make, 0)
    train(job, schedule, range(2))
    st.save(job.tree | {"schedule": schedule}, folder)
    fresh, new = build(make, 1)
    st.restore(fresh.tree | {"schedule": new}, folder)
    assert len(fresh.optim.optim.state) == len(job.optim.optim.state) < 9
    assert fresh.optim.optim.param_groups[1]["lr"] == job.optim.param_groups[1]["lr"]
    train(job, schedule, range(2, 4))
    train(fresh, new, range(2, 4))
    assert_same_bits(fresh.whole(), job.whole())


@three
def test_zero_resumes_with_groups_a_schedule_and_bucket_views(rank, folder):
    for i, (kind, options) in enumerate(
        [
            (torch.optim.AdamW, {"parameters_as_bucket_view": True}),
            (torch.optim.SGD, {"momentum": 0.9}),
        ]
    ):
        make = lambda groups: ZeroRedundancyOptimizer(groups, kind, lr=0.1, **options)  # noqa: B023, E731
        assert_resumes(make, folder / str(i))


@three
def test_fairscales_oss_resumes(rank, folder):
    from fairscale.optim import OSS

    assert_resumes(lambda groups: OSS(groups, torch.optim.Adam, lr=0.1), folder / "c")


@three
def test_a_rank_that_owns_no_parameter_takes_part(rank, folder):
    def new():
        model = torch.nn.Linear(2, 2)
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)

    torch.manual_seed(0)
    model, optim = new()
    model(torch.ones(2)).sum().backward()
    optim.step()
    st.save([model, optim], folder / "c")
    assert np.allclose(st.open(folder / "c")[1]["state"]["bias"]["exp_avg"], 0.1)
    _, fresh = st.restore(new(), folder / "c")
    assert len(fresh.optim.state) == len(optim.optim.state) == (rank < 2)


@three
def test_plain_values_in_the_state_of_one_rank_reach_every_rank_of_another_wrapper(rank, folder):
    job, ddp = Job.new("zero"), Job.new("ddp")
    job.train(range(1))
    for entry in job.optim.optim.state.values():
        entry.update(trust=0.5, last=None)
    st.save(job.tree, folder / "c")
    st.restore(ddp.tree, folder / "c")
    assert [(e["trust"], e["last"]) for e in ddp.optim.state.values()] == [(0.5, None)] * 9


@three
def test_zero_that_overlaps_with_ddp_is_refused_by_name(rank, folder):
    model = Net()
    optim = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, overlap_with_ddp=True, lr=0.1
    )
    with pytest.raises(TypeError, match="overlap_with_ddp"):
        st.save({"optim": optim}, folder / "c")


@three
def test_one_ranks_share_of_the_state_is_never_taken_for_the_whole(rank, folder):
    job, alike, whole = Job.new("zero"), Job.new("zero", seed=1), Job.new("ddp", seed=1)
    job.train(range(1))
    captured = st.capture(job.tree)
    for source in (captured, st.load(captured), st.tree.select(captured, skip="*/head.bias")):
        with pytest.raises(st.MismatchError, match="held by other ranks"):
            st.restore(whole.tree, source, skip="*/head.bias")
    with pytest.raises(st.StateTreeError, match="optim is a sharded optimizer"):
        st.save(job.tree, folder / str(rank), collective=False)
    with pytest.raises(ValueError, match="Pass the wrapped model"):
        plain.to_state_dict(captured["optim"], job.model.module, job.optim)
    st.restore(alike.tree, captured)
    assert_same_bits(alike.whole(), job.whole())


@three
def test_post_local_sgd_resumes_with_the_count_of_its_averager(rank, folder):
    def new(seed):
        job = Job.new("ddp", seed)
        job.optim = PostLocalSGDOptimizer(job.optim, PeriodicModelAverager(period=3))
        return job

    job, fresh = new(0), new(1)
    job.train(range(2))
    st.save(job.tree, folder / "c")
    st.restore(fresh.tree, folder / "c")
    assert fresh.optim.averager.step == 2
    assert fresh.optim.param_groups is fresh.optim.optim.param_groups
    assert fresh.train(range(2, 4)) == job.train(range(2, 4))


@three
def test_a_parameter_that_ddp_ignores_is_compared_in_every_element(rank, folder):
    model = torch.nn.Linear(100, 100)
    torch.nn.init.zeros_(model.weight)
    model.weight.data[1, 1] = rank
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, ["weight", ".weight"])
    with pytest.raises(st.StateTreeError, match="weight.*different values"):
        st.save(ddp(model), folder / "c")


@three
def test_flat_state_moves_in_memory_only_between_ranks_that_hold_the_same(rank, folder):
    for wrapper in ("fsdp1", "fsdp1-orig"):
        job, alike = Job.new(wrapper), Job.new(wrapper, seed=1)
        job.train(range(1))
        alike.train(range(2))
        st.restore(alike.tree, st.capture(job.tree))
        assert_same_bits(alike.whole(), job.whole())
        with pytest.raises(st.MismatchError, match="go through a checkpoint"):
            st.restore(Job.new("ddp").tree, st.capture(job.tree), only="optim")
        st.restore(alike.tree, st.capture(Job.new(wrapper).tree))
        assert not alike.optim.state
