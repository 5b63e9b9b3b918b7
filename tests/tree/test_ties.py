"""A tie is one that the source had. A lazy leaf or a spec that is used twice is a copy."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import statetree as st
from statetree import tree
from statetree.arrays import mapping

pytestmark = pytest.mark.filterwarnings("ignore:Ties are stored once")

TIE = [["embed", "head"]]


def weights():
    embed = np.arange(600, dtype="float32").reshape(20, 30)
    return {"embed": embed, "0.w": embed + 1, "1.w": embed + 2, "head": embed}


@pytest.fixture(params=["statetree", "torch", "safetensors"])
def model(request, path):
    if request.param == "statetree":
        st.save(weights(), path)
    else:
        st.export(weights(), path, request.param)
    return st.open(path)


def ties(found):
    names = {}
    for name, leaf in tree.glob(found).items():
        names.setdefault(id(leaf), []).append(name)
    return [tied for tied in names.values() if tied[1:]]


def shown(found):
    return repr(st.ModelState({"": found})).count("same as")


def assert_ties(edited, expected, tmp_path):
    """Whatever takes the tree finds just these ties."""
    st.save(edited, tmp_path / "saved", overwrite=True)
    st.export(edited, tmp_path / "torch.pt", "torch", overwrite=True)
    for found in (
        st.open(tmp_path / "saved"),
        st.open(tmp_path / "torch.pt"),
        st.load(edited),
        st.abstract(edited),
        tree.map(lambda x: x * 2, edited),
    ):
        assert ties(found) == expected
    assert shown(edited) == sum(len(tied) - 1 for tied in expected)


def test_a_layer_that_was_added_as_a_copy_is_in_the_exported_file(model, tmp_path):
    deeper = {**model, "2.w": model["1.w"]}
    st.save(deeper, tmp_path / "deeper")
    for source in (deeper, tmp_path / "deeper"):
        st.export(source, tmp_path / "m.safetensors", "safetensors", overwrite=True)
        found = load_file(tmp_path / "m.safetensors")
        assert found.keys() == {"embed", "0.w", "1.w", "2.w"}
        assert np.array_equal(found["2.w"], weights()["1.w"])


EDITS = {
    "a copy": (lambda m: {**m, "2.w": m["1.w"]}, TIE),
    "a copy of a tied leaf": (lambda m: {"aux": m["embed"], **m}, TIE),
    "a copy of an edit": (lambda m: dict.fromkeys("ab", m["0.w"].astype("float16")), []),
    "a second model": (
        lambda m: {"a": m, "b": m},
        [["a/embed", "a/head"], ["b/embed", "b/head"]],
    ),
    "renamed by hand": (lambda m: {f"x.{k}": v for k, v in m.items()}, [["x.embed", "x.head"]]),
    "copied and renamed": (
        lambda m: tree.rename({"aux": m["embed"], **m}, "^", "x."),
        [["x.embed", "x.head"]],
    ),
    "replaced by a leaf": (lambda m: tree.at(m, "0.w", m["1.w"]), TIE),
    "replaced by one array": (lambda m: tree.at(m, "*", np.zeros((2, 2))), TIE),
    "replaced by one leaf": (lambda m: tree.at(m, "*", m["0.w"]), TIE),
    "mapped to one leaf": (lambda m: tree.map(lambda _: m["0.w"], m), TIE),
    "mapped": (lambda m: tree.map(lambda x: x.T, m), TIE),
    "mapped by reading": (lambda m: tree.map(lambda x: np.pad(x, 1), m), TIE),
    "mapped alike": (lambda m: tree.map_with_path(lambda _, x: x.astype("float16") * 2, m), TIE),
    "read alike": (lambda m: tree.map_with_path(lambda _, x: np.pad(x, 1), m), TIE),
    "mapped apart": (lambda m: tree.map_with_path(lambda p, x: x * len(p), m), []),
    "read apart": (lambda m: tree.map_with_path(lambda p, x: x[...] * len(p), m), []),
    "pickled": (lambda m: pickle.loads(pickle.dumps(tree.map(np.negative, m))), TIE),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_keeps_the_saved_ties_and_makes_no_other(model, name, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "KEPT", 1)
    edit, expected = EDITS[name]
    assert_ties(edit(model), expected, tmp_path)


def test_specs_are_tied_only_where_their_arrays_are(model):
    for specs in (
        tree.map(lambda x: x.spec, model),
        tree.map(lambda x: st.Spec(x.shape, "int8"), model),
        {name: leaf.spec for name, leaf in model.items()},
        st.abstract(model),
    ):
        assert shown(specs) == 1
        assert ties(tree.map(lambda spec: np.zeros(spec.shape), specs)) == TIE
    assert shown(dict.fromkeys("ab", st.Spec((2,), "int8"))) == 0


def test_the_tied_tensors_of_a_state_dict_stay_tied_and_count_once():
    net = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, False) for name in ("a", "b", "c")})
    net["c"].weight = net["a"].weight
    state = net.state_dict()
    assert ties(tree.map(lambda x: x.half(), state)) == [["a.weight", "c.weight"]]
    assert shown(state) == 1
    both = {"parameter": net["a"].weight, "detached": state["a.weight"]}
    assert tree.map(lambda x: x.requires_grad, both) == {"parameter": True, "detached": False}


def test_a_copied_layer_trains_apart_from_its_original(path):
    def build(depth):
        net = torch.nn.Sequential(*(torch.nn.Linear(2, 2, False) for _ in range(depth)))
        return {"model": net, "optim": torch.optim.Adam(net.parameters())}

    old = build(1)
    old["model"](torch.ones(2)).sum().backward()
    old["optim"].step()
    st.save(old, path)
    ckpt = st.open(path)
    copy = tree.rename(ckpt, {"0.weight": "1.weight"})
    deeper = tree.at(
        tree.merge(ckpt, copy), "optim/param_groups/0/params", ["0.weight", "1.weight"]
    )
    with warnings.catch_warnings(action="error"):
        new = st.restore(build(2), deeper)
    first, second = new["optim"].state.values()
    for key in ("step", "exp_avg"):
        assert torch.equal(first[key], second[key])
        assert first[key].data_ptr() != second[key].data_ptr()
    assert list(tree.select(deeper, skip="model/0.*")["optim"]["state"]) == ["1.weight"]
