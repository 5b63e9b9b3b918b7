"""Surgery on a real checkpoint, judged by the optimizer that is restored from it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import statetree as st
from statetree import tree


def net(*names, rows=5):
    return nn.ModuleDict({name: nn.Linear(3, rows, bias=False) for name in names})


def adam(*modules, steps=0):
    parameters = list(nn.ModuleList(modules).parameters())
    optimizer = torch.optim.Adam(parameters)
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer


def moment(optimizer, layer):
    return optimizer.state[layer.weight]["exp_avg"]


def as_plain_dicts(checkpoint):
    """As another format gives it, with no word of which model an optimizer belongs to."""
    optim = checkpoint["optim"]
    state = {name: dict(entry) for name, entry in optim["state"].items()}
    return {"model": dict(checkpoint["model"]), "optim": {**optim, "state": state}}


@pytest.mark.parametrize("form", [lambda checkpoint: checkpoint, as_plain_dicts])
def test_a_renamed_or_dropped_parameter_takes_its_state_with_it(path, form):
    old = net("fc", "body", "head")
    trained = adam(old, steps=2)
    st.save({"model": old, "optim": trained}, path)
    edited = tree.rename(tree.select(form(st.open(path)), skip="model/head.*"), r"^fc\.", "stem.")
    assert edited["optim"]["param_groups"][0]["params"] == ["stem.weight", "body.weight"]
    new = net("body", "stem")
    state = st.restore({"model": new, "optim": adam(new)}, edited)
    assert torch.equal(new.stem.weight, old.fc.weight)
    assert torch.equal(moment(state["optim"], new.stem), moment(trained, old.fc))
    assert torch.equal(moment(state["optim"], new.body), moment(trained, old.body))


def test_state_follows_where_one_optimizer_spans_several_models(path):
    a, b, c = net("fc", "gone"), net("fc"), net("x")
    trained = adam(a, b, c, steps=1)
    st.save({"enc": a, "dec": b, "aux": c, "optim": trained}, path)
    edited = tree.select(st.open(path), skip=["enc/gone.*", "aux"])
    edited = tree.rename(tree.rename(edited, "^fc", "proj"), {"enc": "encoder"})
    first, second = net("proj"), net("proj")
    state = st.restore({"encoder": first, "dec": second, "optim": adam(first, second)}, edited)
    assert torch.equal(moment(state["optim"], first.proj), moment(trained, a.fc))
    assert torch.equal(moment(state["optim"], second.proj), moment(trained, b.fc))


def test_an_optimizer_keeps_its_state_when_selected_alone_or_when_an_ema_copy_is_cut(path):
    model = net("a", "b")
    st.save({"ema": copy.deepcopy(model), "net": model, "optim": adam(model, steps=1)}, path)
    for edited in (tree.select(st.open(path), "optim"), tree.select(st.open(path), skip="ema/a*")):
        assert list(edited["optim"]["state"]) == ["a.weight", "b.weight"]


def test_the_state_of_a_tied_parameter_passes_to_the_name_that_is_left(path):
    old = net("embed", "head")
    old.head.weight = old.embed.weight
    trained = adam(old, steps=1)
    st.save({"model": old, "optim": trained}, path)
    new = net("head")
    edited = tree.select(st.open(path), skip="model/embed.*")
    state = st.restore({"model": new, "optim": adam(new)}, edited)
    assert torch.equal(moment(state["optim"], new.head), moment(trained, old.embed))


def test_a_tied_embedding_grows_with_its_moments_and_trains_on(path, tmp_path):
    old, new = net("embed", "head"), net("embed", "head", rows=8)
    old.head.weight, new.head.weight = old.embed.weight, new.embed.weight
    trained = adam(old, steps=2)
    st.save({"model": old, "optim": trained}, path)
    grown = tree.at(
        st.open(path),
        ["model/*", "optim/state/*/exp_avg*"],
        apply=lambda x: np.concatenate([x, np.zeros((3, 3), x.dtype)]),
    )
    st.save(grown, tmp_path / "grown")
    optimizer = st.restore({"model": new, "optim": adam(new)}, tmp_path / "grown")["optim"]
    expected = torch.cat([moment(trained, old.embed), torch.zeros(3, 3)])
    assert torch.equal(moment(optimizer, new.embed), expected)
    new.embed.weight.grad = torch.ones(8, 3)
    optimizer.step()
    assert optimizer.state[new.embed.weight]["step"] == 3


def test_moments_that_were_cast_still_follow_their_parameters_dtype(path):
    model = net("fc")
    trained = adam(model, steps=1)
    st.save({"model": model, "optim": trained}, path)
    half = tree.at(st.open(path), ["model/*", "*/exp_avg*"], apply=lambda x: x.to(torch.bfloat16))
    optimizer = st.restore({"model": model, "optim": adam(model)}, half)["optim"]
    assert torch.equal(moment(optimizer, model.fc), moment(trained, model.fc).bfloat16().float())
    assert moment(optimizer, model.fc).dtype == torch.float32
