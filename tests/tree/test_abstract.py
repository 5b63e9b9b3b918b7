"""`abstract`: a tree of specs, which serves as `like=`."""

import enum

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import fully_shard

import statetree as st
from tests.ranks import on_ranks
from tests.training import adam, build, mlp, trained
from tests.trees import assert_same


def tied():
    model = mlp()
    model[2].weight = model[0].weight
    return adam(model)


@pytest.mark.parametrize("form", ["live", "path", "opened", "loaded", "abstract"])
def test_specs_keep_ties_invent_none_and_serve_as_like(form, path):
    state = trained(tied) | {"step": 3, "extra": {"a": np.ones(2), "b": np.ones(2)}}
    st.save(state, path)
    make = {"path": str, "opened": st.open, "loaded": st.load, "abstract": st.abstract}
    specs = st.abstract(state if form == "live" else make[form](path))
    model = specs["model"]
    assert type(model) is st.ModelState and specs["step"] == 3
    assert model["0.weight"] is model["2.weight"] and model["0.weight"] == st.Spec(
        (4, 4), "float32"
    )
    assert model["0.bias"] is not model["2.bias"] and specs["extra"]["a"] is not specs["extra"]["b"]
    loaded = st.load(path, like=specs)
    assert loaded["model"]["0.weight"] is loaded["model"]["2.weight"]
    assert_same(loaded, st.load(path))


def test_a_model_on_the_meta_device_has_specs_that_can_be_edited(path):
    st.save(model := mlp(), path)
    with torch.device("meta"):
        like = st.tree.map(lambda spec: st.Spec(spec.shape, "bfloat16"), st.abstract(mlp()))
    assert_same(dict(st.load(path, like)), dict(model.bfloat16().state_dict()))


def test_a_live_array_keeps_its_sharding_and_a_saved_one_has_none(path):
    def run(rank):
        model = fully_shard(build(mlp, 0))
        st.save(model, path)
        shard = st.load(path, like=st.abstract(model))["0.weight"]
        assert_same(shard.data, model[0].weight.to_local().detach())

    on_ranks(2, run)
    assert_same(dict(st.load(path, like=st.abstract(path))), dict(build(mlp, 0).state_dict()))


@st.register
class Phase(enum.Enum):
    WARMUP = 1


def test_per_rank_state_and_leaf_types_load_as_they_do_without_like(path):
    def check(*_):
        ours, plain = st.load(path, like=st.abstract(path)), st.load(path)
        assert st.tree.flatten(ours)[1] == st.tree.flatten(plain)[1]
        assert ours["phase"] is Phase.WARMUP and not st.diff(ours, plain)

    def run(rank):
        own = st.PerRank(np.full(2, rank))
        st.save({"own": own, "rng": st.RNG(), "phase": Phase.WARMUP}, path)
        check()

    on_ranks(2, run)
    check()
