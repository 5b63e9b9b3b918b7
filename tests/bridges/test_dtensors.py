"""DTensors on real ranks: their shardings, and FSDP2, HSDP and tensor parallelism on top."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import statetree as st
from tests.bridges.wrapped import Job, Net, assert_same_bits, at, fully_shard, mesh
from tests.ranks import Ranks, on_ranks
from tests.versions import needs, torch_from

four = Ranks(4)


def counting(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def spread(values, over, *placements):
    options = {"src_data_rank": None} if torch_from("2.7") else {}
    return distribute_tensor(values.clone(), over, placements, **options)


@four
def test_every_placement_is_saved_whole_and_restores_under_every_other(rank, folder):
    grid, values = mesh(dp=2, tp=2), {"uneven": counting(7, 5), "even": counting(8, 4)}
    if not torch_from("2.8"):  # strided shards must be even there
        del values["uneven"]
    layouts = [
        *itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2),
        (_StridedShard(0, split_factor=2), Shard(0)),
        (_StridedShard(0, split_factor=2), Replicate()),
        (_StridedShard(1, split_factor=2), Shard(0)),
    ]

    def tree(layout, scale):
        return {name: spread(x * scale, grid, *layout) for name, x in values.items()}

    st.save([tree(layout, 1) for layout in layouts], folder / "c")
    expected = [tree(layout, 1) for layout in layouts]
    for saved in range(len(layouts)):
        targets = [tree(layout, 0) for layout in layouts]
        source = st.open(folder / "c")[saved]
        st.restore(targets, [source] * len(layouts))
        for name, x in values.items():
            assert np.array_equal(source[name], x), layouts[saved]
            for target, truth in zip(targets, expected, strict=True):
                assert torch.equal(target[name].to_local(), truth[name].to_local())


@four
def test_each_array_records_the_sharding_that_it_was_saved_under(rank, folder):
    st.save(Job.new("fsdp2-tp").model, folder / "tp")
    st.save(Job.new("hsdp").model, folder / "hsdp")
    found, grid = st.open(folder / "tp"), st.Mesh({"dp": 2, "tp": 2})
    assert found["block.up.weight"].spec.sharding == st.NamedSharding(grid, st.P(("tp", "dp")))
    assert found["block.down.weight"].spec.sharding == st.NamedSharding(grid, st.P("dp", "tp"))
    # FSDP2 alone shards this one, over ranks 0 and 2 and again over 1 and 3.
    copies = st.Mesh([[0, 2], [1, 3]], ("replica", "dp"))
    assert found["embed.weight"].spec.sharding == st.NamedSharding(copies, st.P("dp"))
    hybrid = st.NamedSharding(st.Mesh({"copy": 2, "dp": 2}), st.P("dp"))
    assert st.open(folder / "hsdp")["embed.weight"].spec.sharding == hybrid


@four
def test_a_partial_dtensor_is_refused_with_the_way_to_reduce_it(rank, folder):
    for shape in [(3,), ()]:
        share = DTensor.from_local(torch.ones(shape), mesh(dp=4), [Partial()])
        with pytest.raises(TypeError, match=r"(?s)loss.*only a share.*redistribute"):
            st.save({"loss": share}, folder / "c")
    assert not (folder / "c").exists()
    st.save({"loss": share.redistribute(placements=[Replicate()])}, folder / "c")
    assert st.open(folder / "c")["loss"].item() == 4


@four
def test_replicas_that_differ_are_refused_inside_a_mesh_and_across_meshes(rank, folder):
    mine, grid = torch.full((2, 3), float(rank)), mesh(dp=2, tp=2)
    for x in (
        DTensor.from_local(mine, grid, [Replicate(), Shard(0)]),
        DTensor.from_local(mine, grid["tp"], [Shard(0)]),
    ):
        with pytest.raises(st.StateTreeError, match=r"w overlap at \[0:2, 0:3\]: ranks 0 and 2"):
            st.save({"w": x}, folder / "c")
    assert not (folder / "c").exists()


@four
def test_local_tensors_that_belie_their_placements_are_refused(rank, folder):
    x = DTensor.from_local(
        torch.ones(rank + 1), mesh(dp=4), [Shard(0)], shape=torch.Size([10]), stride=(1,)
    )
    with pytest.raises(TypeError, match="statetree.Shard"):
        st.save({"x": x}, folder / "c")


@four
def test_a_dtensor_on_some_of_the_ranks_is_saved_by_all(rank, folder):
    some = DeviceMesh("cpu", [1, 3])
    tree = {"x": spread(counting(5), some, Shard(0)), "n": spread(counting(), some, Replicate())}
    st.save(tree, folder / "c")
    assert np.array_equal(st.open(folder / "c")["x"], counting(5))
    target = {"x": spread(torch.zeros(5), some, Shard(0)), "n": tree["n"]}
    st.restore(target, folder / "c")
    assert torch.equal(target["x"].to_local(), tree["x"].to_local())


@four
def test_two_groups_save_and_restore_their_own_models_at_once(rank, folder):
    half = mesh(dp=2, tp=2)["dp"]  # ranks 0 and 2; ranks 1 and 3
    group, mine = half.get_group(), rank % 2

    def build(seed):
        torch.manual_seed(seed)
        return Job(model := fully_shard(Net(), half), torch.optim.Adam(model.parameters()), "fsdp2")

    job = build(mine)
    job.train(range(2))
    st.save(job.tree | {"who": st.PerRank(rank)}, folder / str(mine), group=group)
    fresh = build(7)
    tree = st.restore(fresh.tree | {"who": st.PerRank(None)}, folder / str(mine), group=group)
    assert_same_bits(fresh.whole(), job.whole())
    assert tree["who"].value == rank
    # The other group's checkpoint, which names other ranks, serves as well.
    dist.barrier()
    tree = st.restore(fresh.tree | {"who": st.PerRank(None)}, folder / str(1 - mine), group=group)
    theirs, found = st.open(folder / str(1 - mine)), fresh.whole()
    assert_same_bits(found, {path: np.asarray(at(theirs, path)) for path in found})
    assert tree["who"].value == rank ^ 1


@four
def test_a_group_that_holds_only_part_of_a_model_cannot_save_it(rank, folder):
    pair = mesh(copy=2, dp=2)["dp"].get_group()
    with pytest.raises(st.StateTreeError, match=r"embed.weight.* gap at .*lives on rank"):
        st.save(Job.new("fsdp2").model, folder / "c", group=pair)
    with pytest.raises(st.StateTreeError, match=r"embed.weight.* gap at .*lives on rank"):
        st.save(Job.new("fsdp2").model, folder / f"alone {rank}", collective=False)
    job = Job.new("hsdp")  # here each pair has a whole copy
    st.save(job.model, folder / f"pair {rank // 2}", group=pair)
    found = st.open(folder / f"pair {rank // 2}")["embed.weight"]
    assert np.array_equal(found, job.whole()["model/embed.weight"])


@four
def test_an_evaluation_pass_before_a_save_or_a_restore_changes_nothing(rank, folder):
    def evaluate(job):
        with torch.no_grad():
            job.model(torch.arange(3))

    steady, job, fresh = Job.new("fsdp2"), Job.new("fsdp2"), Job.new("fsdp2", seed=1)
    losses = steady.train(range(4))
    job.train(range(2))
    evaluate(job)
    st.save({"optim": job.optim, "model": job.model}, folder / "c")
    evaluate(fresh)
    st.restore({"optim": fresh.optim, "model": fresh.model}, folder / "c")
    assert fresh.train(range(2, 4)) == job.train(range(2, 4)) == pytest.approx(losses[2:])
    assert_same_bits(fresh.whole(), steady.whole())
    assert_same_bits(job.whole(), steady.whole())


@four
def test_a_sharded_model_on_the_meta_device_is_materialized_and_resumes(rank, folder):
    job = Job.new("fsdp2")
    job.train(range(2))
    st.save(job.tree, folder / "c")
    with torch.device("meta"):
        net = Net()
    fully_shard(net, mesh(dp=4))
    fresh = Job(net, torch.optim.AdamW(net.parameters()), "fsdp2")
    with warnings.catch_warnings(action="error"):
        st.restore(fresh.tree, folder / "c")
    assert fresh.train(range(2, 4)) == job.train(range(2, 4))
    assert_same_bits(fresh.whole(), job.whole())


@four
def test_a_wrapper_changes_without_a_disk_where_each_rank_holds_what_it_needs(rank, folder):
    job, sharded = Job.new("ddp"), Job.new("fsdp2", seed=1)
    job.train(range(2))
    st.restore(sharded.tree, st.capture(job.tree))
    assert_same_bits(sharded.whole(), job.whole())
    with pytest.raises(st.MismatchError, match="go through a checkpoint"):
        st.restore(job.tree, st.capture(sharded.tree))


@four
def test_load_gives_dtensors_like_those_of_like(rank, folder):
    st.save({"x": counting(7, 5)}, folder / "c")
    like = spread(torch.zeros(7, 5, dtype=torch.float64), mesh(dp=2, tp=2), Shard(1), Shard(0))
    found = st.load(folder / "c", {"x": like})["x"]
    assert (found.placements, found.dtype) == (like.placements, torch.float64)
    assert torch.equal(found.full_tensor(), counting(7, 5).double())
    assert not like.to_local().any()


def assert_resumes(new, path):
    job, fresh = new(0), new(1)
    job.train(range(2))
    st.save(job.tree, path)
    st.restore(fresh.tree, path)
    assert fresh.train(range(2, 4)) == job.train(range(2, 4))


@four
def test_fsdp2_resumes_with_tied_and_frozen_weights_under_its_options(rank, folder):
    def new(seed):
        torch.manual_seed(seed)
        net = Net()
        net.head = torch.nn.Linear(6, 13)
        net.head.weight = net.embed.weight
        net.block.norm.bias.requires_grad_(False)
        for module in (net.block, net):
            fsdp.fully_shard(module, mesh=mesh(dp=4), **options)
        optim = torch.optim.AdamW(net.parameters(), fused=True)
        if seed:
            with torch.no_grad():
                net(torch.arange(3))
        return Job(net, optim, "fsdp2")

    mixed = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    for options in ({"reshard_after_forward": 2}, {"mp_policy": mixed}):
        assert_resumes(new, path := folder / next(iter(options)))
        assert st.open(path)["model"]["head.weight"].dtype == np.float32


class RowScaled(torch.optim.Optimizer):
    """Keeps statistics of this rank's shard, in plain tensors."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            weight, grad = (getattr(x, "_local_tensor", x) for x in (p, p.grad))
            state = self.state[p]
            state["rows"] = state.get("rows", 0) + grad.square().unsqueeze(-1).flatten(1).sum(1)
            weight -= 0.1 * grad / (1 + state["rows"].sum())


@four
def test_state_that_belongs_to_a_shard_resumes_and_is_refused_under_another_sharding(rank, folder):
    def new(seed, wrapper="fsdp2-tp"):
        model = Job.new(wrapper, seed).model
        return Job(model, RowScaled(model.parameters()), wrapper)

    assert_resumes(new, folder / "c")
    for wrapper in ("fsdp2", "ddp"):
        with pytest.raises(st.MismatchError, match="embed.weight.*belongs to one shard"):
            st.restore(new(0, wrapper).tree, folder / "c")


@four
def test_dtensors_that_transposes_and_pending_collectives_give_are_saved_whole(rank, folder):
    values = counting(2, 8, 6)
    x = spread(values, mesh(dp=2, tp=2), Shard(0), Shard(1))
    pending = x.redistribute(placements=[Replicate()] * 2, async_op=True)
    st.save([x.transpose(0, 2), pending], folder / "c")
    expected = [values.transpose(0, 2), values]
    assert list(map(torch.equal, st.load(folder / "c"), expected)) == [True] * 2


@needs(torch_from("2.13"), "DTensor views that merge a sharded axis into the one before it")
@four
def test_dtensors_that_views_give_are_saved_whole(rank, folder):
    values = counting(2, 8, 6)
    x = spread(values, mesh(dp=2, tp=2), Shard(0), Shard(1))
    y = spread(values, mesh(dp=4), Shard(1))
    st.save([x.view(16, 6), y.view(16, 6)], folder / "c")
    assert [torch.equal(found, values.view(16, 6)) for found in st.load(folder / "c")] == [True] * 2


def test_uneven_and_empty_shards_read_back_at_any_rank_count(tmp_path):
    values = {str(rows): counting(rows, 3) for rows in (2, 7, 101)}

    def tree(scale):
        line = mesh(dp=dist.get_world_size())
        return {name: spread(x * scale, line, Shard(0)) for name, x in values.items()}

    def run(rank, saves, reads):
        if saves:
            st.save(tree(1), tmp_path / saves)
        for name in reads:
            found = st.restore(tree(0), tmp_path / name)
            assert all(torch.equal(found[rows].full_tensor(), values[rows]) for rows in values)

    on_ranks(3, run, "three", ["three"])
    on_ranks(4, run, "four", ["three", "four"])
    on_ranks(2, run, None, ["three", "four"])
    for name in ("three", "four"):
        assert all(map(torch.equal, st.load(tmp_path / name).values(), values.values()))
