"""A list of model parts, as interleaved pipelines have, under another split."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import statetree as st
from tests.ranks import on_ranks
from tests.trees import assert_same


def build(split, optimizers, seed=0):
    """`split` has the layers of each part. A tuple stands for a model that is in no list."""
    torch.manual_seed(seed)
    layers = [(f"layer{i}", nn.Linear(3, 3)) for i in range(6)]
    listed = split if type(split) is list else [split]
    parts = [nn.Sequential(OrderedDict(layers[i] for i in part)) for part in listed]

    def adam(*models):
        every = [p for model in models for p in model.parameters()]
        biases, weights = ([p for p in every if p.ndim == n] for n in (1, 2))
        return torch.optim.AdamW([{"params": biases, "weight_decay": 0}, {"params": weights}], 0.1)

    optim = [adam(part) for part in parts] if optimizers == "each" else adam(*parts)
    return {"model": parts if type(split) is list else parts[0], "optim": optim}


def train(state, steps):
    """Each layer has a loss of its own, so it trains alike in any part. Gives the weights."""
    parts, optimizers = (x if type(x) is list else [x] for x in state.values())
    for step in steps:
        for layer in (layer for part in parts for layer in part):
            layer(torch.full((3,), step + 1.0)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
            for group in optimizer.param_groups:
                group["lr"] /= 2
    return {name: p.detach() for part in parts for name, p in part.named_parameters()}


def assert_resumes(split, optimizers, path):
    found = train(st.restore(build(split, optimizers, seed=1), path), range(2, 4))
    assert_same(found, train(build(split, optimizers), range(4)))


WHOLE = tuple(range(6))
SPLITS = [WHOLE, [WHOLE], [(0, 1, 2), (3, 4, 5)], [(0,), (1, 2, 3), (4, 5)]]


@pytest.mark.parametrize("optimizers", ["each", "one"])
@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_parts_and_their_optimizers_resume_under_any_split(split, optimizers, path):
    train(state := build(split, optimizers), range(2))
    st.save(state, path)
    for other in SPLITS:
        for kind in ("each", "one"):
            assert_resumes(other, kind, path)


def test_ranks_may_have_other_layers_and_other_numbers_of_parts(tmp_path):
    splits = [
        ([(0,), (2, 3)], [(1,), (4, 5)]),
        ([(0, 1), (3,), (5,)], [(2, 4)]),
        ([(5,)], [(0, 1, 2), (3, 4)]),
        ((0, 1), (2, 3, 4, 5)),
    ]

    def run(rank):
        for i, split in enumerate(splits):
            for optimizers in ("each", "one"):
                train(state := build(split[rank], optimizers), range(2))
                st.save(state, path := tmp_path / f"{i}{optimizers}")
                for other in splits:
                    assert_resumes(other[rank], "each" if i % 2 else optimizers, path)
        with pytest.raises(st.MismatchError) as error:
            st.restore(build([[(0,), (1,)], [(2,), (3, 5)]][rank], "each"), tmp_path / "0each")
        assert {"model/1/layer4.bias", "optim/1/state/layer4.bias"} <= set(error.value.extra)
        assert all("layer4" in path for path in error.value.extra)

    on_ranks(2, run)
    assert_resumes(WHOLE, "one", tmp_path / "1one")


def test_models_with_the_same_names_are_still_matched_by_their_place(path):
    def models(count):
        return {"model": [nn.Linear(2, 2) for _ in range(count)]}

    st.save(saved := models(2), path)
    restored = st.restore(models(2), path)["model"]
    assert_same([m.state_dict() for m in restored], [m.state_dict() for m in saved["model"]])
    st.save(models(1), one := path.with_name("one"))
    for target, source in (models(3), path), (models(2), one), ({"model": nn.Linear(2, 2)}, path):
        with pytest.raises(st.MismatchError):
            st.restore(target, source)


def test_parts_with_other_options_are_not_given_one_optimizer(path):
    state = build(SPLITS[2], "each")
    state["optim"][1].param_groups[0]["lr"] = 0.5
    st.save(state, path)
    with pytest.raises(st.MismatchError, match="group 0 has parameters that were saved with other"):
        st.restore(build(WHOLE, "one"), path)
