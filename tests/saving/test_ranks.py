"""Saving and restoring on real ranks: resuming, pipelines, and state that differs by rank."""

import random
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard

import statetree as st
from statetree.ranks.call import Call
from statetree.storage.local import LocalFolder
from tests.bridges.wrapped import Job, assert_same_bits, gathered, mesh
from tests.ranks import Ranks, on_ranks
from tests.versions import torch_from

two, four = Ranks(2), Ranks(4)


def assert_resumes(folder):
    for name in ("ddp", "fsdp2"):
        steady, stopped, fresh = (Job.new(name, seed) for seed in (0, 0, 1))
        losses = steady.train(range(4))
        stopped.train(range(2))
        st.save(stopped.tree, folder / name)
        st.restore(fresh.tree, folder / name)
        assert fresh.train(range(2, 4)) == losses[2:]
        assert_same_bits(fresh.whole(), steady.whole())


@pytest.mark.parametrize("count", [1, 3])
def test_resumed_training_is_uninterrupted_training(count, tmp_path):
    on_ranks(count, lambda rank: assert_resumes(tmp_path))


@two
def test_resumed_training_is_uninterrupted_training_on_2_ranks(rank, folder):
    assert_resumes(folder)


@four
def test_resumed_training_is_uninterrupted_training_on_4_ranks(rank, folder):
    assert_resumes(folder)


@two
def test_each_rank_reads_only_the_chunks_that_its_boxes_touch(rank, folder):
    values = torch.rand(4096, 1024, generator=torch.Generator().manual_seed(0))
    st.save({"w": values}, folder / "c")
    target = DTensor.from_local(torch.zeros(2048, 1024), mesh(dp=2), [Shard(0)])
    real, sizes = LocalFolder.read_into, []

    def counted(self, key, offset, buffers, *rest):
        sizes.append(sum(map(len, buffers)))
        return real(self, key, offset, buffers, *rest)

    with mock.patch.object(LocalFolder, "read_into", counted):
        st.restore({"w": target}, folder / "c")
    assert torch.equal(target.to_local(), values.chunk(2)[rank])
    assert 1 <= sum(sizes) / (values.nbytes / 2) < 1.01


@two
def test_ranks_share_the_writing_of_replicas(rank, folder):
    real, sizes = LocalFolder.write, []

    def counted(self, key, data):
        sizes.append(len(data))
        return real(self, key, data)

    tree = [torch.full((100_000,), float(i)) for i in range(8)]
    with mock.patch.object(LocalFolder, "write", counted):
        st.save(tree, folder / "c")
    assert 1 <= sum(sizes) / (4 * tree[0].nbytes) < 1.02


@two
def test_the_rounds_of_a_call_do_not_grow_with_its_leaves(rank, folder):
    def rounds(leaves):
        tree = [DTensor.from_local(torch.ones(2), mesh(dp=2), [Shard(0)]) for _ in range(leaves)]
        with mock.patch.object(
            Call, "all_reduce", autospec=True, side_effect=Call.all_reduce
        ) as agree:
            st.save(tree, folder / str(leaves))
            st.restore(tree, folder / str(leaves))
        return agree.call_count

    assert 2 <= rounds(1) == rounds(40) <= 10


@two
def test_ranks_may_build_their_dicts_in_different_orders(rank, folder):
    def tree(scale):
        halves = {
            name: st.Shard(np.full(2, scale * (rank + i)), (4,), (2 * rank,))
            for i, name in enumerate("abc")
        }
        leaves = [*halves.items(), ("whole", np.arange(3) * scale), ("step", scale)]
        return dict(leaves[:: -1 if rank else 1])

    st.save(tree(1), folder / "c")
    assert st.load(folder / "c")["c"].tolist() == [2, 2, 3, 3]
    found = st.restore(tree(0), folder / "c")
    assert list(found) == list(tree(0))
    assert (found["b"].data.tolist(), found["whole"][2], found["step"]) == ([rank + 1] * 2, 2, 1)


@two
def test_every_rank_hears_of_a_shape_a_gap_or_an_overlap(rank, folder):
    for leaf, message in [
        (torch.ones(3 + rank), r"float32\[3\] on rank 0; float32\[4\] on rank 1"),
        (st.Shard(torch.ones(3), (7,), (4 * rank,)), r"gap at \[3:4\]"),
        (st.Shard(torch.ones(4), (7,), (3 * rank,)), r"overlap at \[3:4\]"),
    ]:
        with pytest.raises(st.StateTreeError, match=message):
            st.save({"w": leaf}, folder / "c")
    assert not (folder / "c").exists()


@two
def test_a_mismatch_on_one_rank_changes_nothing_on_any(rank, folder):
    st.save({"w": torch.ones(3)}, folder / "c")
    target = torch.zeros(3 + rank)
    with pytest.raises(st.MismatchError, match=r"wanted float32\[4\]"):
        st.restore({"w": target}, folder / "c")
    assert not target.any()


@two
def test_ddp_replicas_that_have_drifted_apart_are_refused(rank, folder):
    job = Job.new("ddp")
    job.model.module.embed.weight.data += rank
    with pytest.raises(st.StateTreeError, match="model/embed.weight.*different values"):
        st.save(job.tree, folder / "c")


@two
def test_each_rank_gets_its_own_generators_statistics_and_loss(rank, folder):
    def build(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        model = fully_shard(nn.Sequential(nn.BatchNorm1d(3)), mesh=mesh(dp=2))
        model(torch.randn(4, 3)).sum().backward()
        return {"model": model, "rng": st.RNG(), "loss": random.gauss()}

    def look(tree):
        draws = random.gauss(), np.random.rand(), torch.rand(1).item()
        return *draws, tree["loss"], tree["model"][0].running_mean.tolist()

    tree = build(rank)
    st.save(tree, folder / "c")
    expected, everyones = look(tree), [None, None]
    assert look(st.restore(build(9), folder / "c")) == expected
    dist.all_gather_object(everyones, expected)
    assert all(ours != theirs for ours, theirs in zip(*everyones, strict=True))


@two
def test_each_rank_may_train_a_model_of_its_own(rank, folder):
    job, fresh = Job.new("plain", rank), Job.new("plain", 9)
    job.train(range(2))
    st.save({"mine": st.PerRank(job.tree)}, folder / "c")
    st.restore({"mine": st.PerRank(fresh.tree)}, folder / "c")
    assert_same_bits(fresh.whole(), job.whole())
    saved = st.open(folder / "c")["mine"][rank]["model"]["head.bias"]
    assert np.array_equal(saved, job.model.head.bias.detach())


def stage(first, stop, seed=0, shard=None):
    """Some of four layers, under the names that they have in the whole model."""
    torch.manual_seed(seed)
    layers = [(f"layer{i}", nn.Linear(3, 3)) for i in range(4)]
    model = nn.Sequential(OrderedDict(layers[first:stop]))
    if shard:
        fully_shard(model, mesh=shard)
    kinds = [[p for p in model.parameters() if p.ndim == n] for n in (1, 2)]
    optim = torch.optim.AdamW([{"params": kinds[0], "weight_decay": 0}, {"params": kinds[1]}])
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1, 0.5)}


def train(tree, steps, pipelined):
    def loss(y, target):
        return (y - target).square().mean()

    rank = dist.get_rank()
    if pipelined:
        one = PipelineStage(tree["model"], rank, 2, torch.device("cpu"))
        if torch_from("2.9") and not torch_from("2.10"):
            one._get_init_p2p_neighbors_ops = list  # gloo aborts: it sends 8 bytes and receives 4
        share = 1 if torch_from("2.7") else 0.5  # 2.6 sums the gradients of the microbatches
        schedule = ScheduleGPipe(one, 2, lambda y, target: loss(y, target) * share)
    for step in steps:
        x = torch.randn(4, 3, generator=torch.Generator().manual_seed(step))
        if not pipelined:
            loss(tree["model"](x), x).backward()
        else:
            schedule.step(target=x) if rank else schedule.step(x)
        tree["optim"].step()
        tree["optim"].zero_grad()
        tree["sched"].step()
    return {name: gathered(p) for name, p in tree["model"].named_parameters()}


@two
def test_pipeline_stages_make_one_checkpoint_that_resumes_under_any_split(rank, folder):
    even, odd = [(0, 2), (2, 4)][rank], [(0, 3), (3, 4)][rank]
    steady = stage(*even)
    train(steady, range(2), True)
    st.save(steady, folder / "c")
    assert list(st.open(folder / "c")["model"]) == list(stage(0, 4)["model"].state_dict())
    expected = train(steady, range(2, 4), True)
    assert_same_bits(train(st.restore(stage(*even, 1), folder / "c"), range(2, 4), True), expected)
    truth = train(stage(0, 4), range(4), False)
    for split, pipelined in ((odd, True), ((0, 4), False)):
        found = train(st.restore(stage(*split, 1), folder / "c"), range(2, 4), pipelined)
        assert all(np.allclose(found[name], truth[name], atol=1e-6) for name in found)
    with pytest.raises(st.MismatchError, match="model/layer1.weight") as caught:
        st.restore(stage(*[(0, 1), (2, 4)][rank]), folder / "c")
    assert all("layer1" in path for path in caught.value.extra)


@four
def test_sharded_pipeline_stages_restore_under_another_split_and_sharding(rank, folder):
    first = rank // 2 * 2
    tree = stage(first, first + 2, shard=mesh(pp=2, dp=2)["dp"])
    weights = train(tree, range(2), False)
    st.save(tree, folder / "c")
    model, optim, _ = st.restore(stage(rank, rank + 1, seed=1), folder / "c").values()
    for (name, p), old in zip(tree["model"].named_parameters(), weights.values(), strict=True):
        moment = gathered(tree["optim"].state[p]["exp_avg"])
        if name.startswith(f"layer{rank}"):
            assert np.array_equal(model.get_parameter(name).detach(), old)
            assert np.array_equal(optim.state[model.get_parameter(name)]["exp_avg"], moment)
    assert [group["lr"] for group in optim.param_groups] == [0.00025] * 2


@four
def test_stages_whose_layers_share_names_are_refused_unless_they_have_keys_of_their_own(
    rank, folder
):
    def build(seed):
        torch.manual_seed(seed)
        return fully_shard(nn.Sequential(nn.Linear(3, 3)), mesh=mesh(pp=2, dp=2)["dp"])

    model, key = build(rank // 2), f"stage{rank // 2}"
    with pytest.raises(st.StateTreeError, match="model/0.weight.*different values"):
        st.save({"model": model}, folder / "c")
    st.save({key: model}, folder / "c")
    found = st.restore({key: build(9)}, folder / "c")[key]
    assert torch.equal(found[0].weight.to_local(), model[0].weight.to_local())
