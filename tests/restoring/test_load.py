"""`load`, with and without `like`."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import statetree as st
from tests.ranks import on_ranks
from tests.training import adam, mlp, snapshot, trained
from tests.trees import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GRID = torch.arange(28.0).reshape(7, 4)


@pytest.fixture
def old(path):
    state = trained(lambda: adam(mlp())) | {"data": {"grid": GRID, "host": GRID.numpy() + 1}}
    st.save(state | {"step": 3}, path)
    return state


def test_without_like_arrays_come_whole_in_typed_nodes_and_of_the_saved_kind(old, path):
    tree = st.load(path)
    assert type(tree["model"]) is st.ModelState and type(tree["optim"]) is st.OptimizerState
    assert_same(dict(tree["model"]), dict(old["model"].state_dict()))
    assert_same(tree["optim"]["state"]["0.bias"], old["optim"].state[old["model"][0].bias])
    assert_same([tree["data"], tree["step"]], [old["data"], 3])
    assert_same(st.load(st.open(path)["data"]["grid"]), GRID)


@pytest.mark.parametrize(
    "like, expected",
    [
        (torch.zeros(7, 4, dtype=torch.bfloat16), GRID.bfloat16()),
        (torch.zeros(7, 4, device="meta"), GRID),
        (torch.nn.Parameter(torch.zeros(7, 4)), GRID),
        (np.zeros((7, 4), "float64"), GRID.double().numpy()),
        (st.Spec((7, 4), "float16"), GRID.half()),
        (None, GRID),
    ],
    ids=["tensor", "meta", "parameter", "ndarray", "spec", "none"],
)
def test_a_leaf_has_the_kind_and_dtype_of_its_counterpart(like, expected, old, path):
    assert_same(st.load(path, like={"data": {"grid": like}}), {"data": {"grid": expected}})


def test_a_shard_selects_its_box_or_its_flat_range(old, path):
    box = st.Shard(np.zeros((2, 3), "float32"), (7, 4), (4, 1))
    flat = st.Shard(torch.zeros(9), (7, 4), 3)
    found = st.load(path, like={"data": {"grid": box, "host": flat}})["data"]
    assert (found["grid"].offset, found["host"].offset) == ((4, 1), 3)
    assert_same(found["grid"].data, GRID[4:6, 1:].numpy())
    assert_same(found["host"].data, GRID.flatten()[3:12] + 1)
    assert not box.data.any() and not flat.data.any()


def test_a_dtensor_or_a_sharded_spec_gives_each_rank_its_part_and_no_rank_waits(old, path):
    def run(rank):
        mesh = init_device_mesh("cpu", (2,))
        like = distribute_tensor(torch.zeros(7, 4).double(), mesh, [Shard(1)])
        found = st.load(path, like={"data": {"grid": like}})["data"]["grid"]
        assert found.placements == like.placements and not like.to_local().any()
        assert_same(found.to_local(), GRID.double().chunk(2, 1)[rank])
        if rank:
            rows = st.NamedSharding(st.Mesh([0, 1], ["dp"]), st.P("dp"))
            shard = st.load(st.open(path)["data"]["grid"], like=st.Spec((7, 4), "float32", rows))
            assert_same([shard.offset, shard.data], [(4, 0), GRID[4:]])

    on_ranks(2, run)


def test_like_selects_at_any_depth(old, path):
    moment = {"state": {"2.bias": {"exp_avg": np.zeros(4, "float32")}}, "param_groups": [{"lr": 0}]}
    found = st.load(path, like={"model": {"0.bias": None}, "optim": moment, "data": {}})
    expected = old["optim"].state[old["model"][2].bias]["exp_avg"].numpy()
    assert_same(found["optim"]["state"], {"2.bias": {"exp_avg": expected}})
    assert found["optim"]["param_groups"][0]["lr"] == 0.01
    assert_same([found["model"], found["data"]], [{"0.bias": old["model"][0].bias}, old["data"]])
    assert list(found) == ["model", "optim", "data"]


def test_live_objects_as_like_are_left_as_they_were(old, path):
    like = trained(lambda: adam(mlp().double()), 1)
    before = snapshot(like)
    for pattern in (like, st.capture(like)):
        found = st.load(path, like=pattern)
        assert_same(found["model"]["0.bias"], old["model"][0].bias.double())
        moment = old["optim"].state[old["model"][0].bias]["exp_avg"]
        assert_same(found["optim"]["state"]["0.bias"]["exp_avg"], moment.double())
        assert type(found["optim"]) is st.OptimizerState
    assert_same(snapshot(like), before)


def test_one_array_may_be_the_counterpart_of_several_and_hides_no_missing_leaf(old, path):
    like = torch.zeros(7, 4)
    found = st.load(path, like={"data": {"grid": like, "host": like}})["data"]
    assert_same(found, {"grid": GRID, "host": GRID + 1})
    with pytest.raises(st.MismatchError, match="do.* not fit `like`") as error:
        st.load(path, like={"data": {"grid": like, "gird": like, "host": torch.zeros(1)}})
    assert (error.value.missing, error.value.misshapen) == (["data/gird"], ["data/host"])


def test_an_unregistered_class_loads_as_a_dict_unless_like_has_it(path):
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        value: object

        def __post_init__(self):
            object.__setattr__(self, "value", self.value * 2)

    Point = namedtuple("Point", "x y")
    st.save(tree := [Scaled(torch.ones(1)), Point(1, np.ones(1))], path)
    assert_same(st.load(path), [{"value": torch.full((1,), 2.0)}, {"x": 1, "y": np.ones(1)}])
    assert_same(st.load(path, like=[Scaled(torch.zeros(1)), Point(0, None)]), tree)


def test_a_registered_dataclass_that_has_gained_a_field_is_not_built_without_it(path):
    st.save(dataclasses.make_dataclass("Grown", ["a"])(1), path)
    st.register(dataclasses.make_dataclass("Grown", ["a", "b"]))
    assert st.load(path) == {"a": 1}


def test_loading_a_tree_in_memory_copies_it():
    tree = {"x": torch.zeros(2), "seen": {1}, "list": []}
    copy = st.load(tree)
    copy["x"] += 1
    copy["seen"].add(2)
    copy["list"].append(3)
    assert_same(tree, {"x": torch.zeros(2), "seen": {1}, "list": []})
