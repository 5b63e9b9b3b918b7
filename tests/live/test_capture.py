"""`capture`, and the typed nodes that it gives."""

import copy

import optree
import pytest
import torch

import statetree as st
from tests.training import adam, mlp, snapshot, train, trained
from tests.trees import assert_same


@pytest.fixture
def state():
    return trained(lambda: adam(mlp()))


def test_a_captured_tree_shares_memory_with_the_live_objects(state):
    tree, bias = st.capture(state), state["model"][0].bias
    assert tree["model"]["0.bias"].data_ptr() == bias.data_ptr()
    assert not tree["model"]["0.bias"].requires_grad
    assert tree["optim"]["state"]["0.bias"]["exp_avg"] is state["optim"].state[bias]["exp_avg"]
    assert tree["optim"]["param_groups"][0]["params"] == list(tree["model"])


def test_changing_a_captured_tree_does_not_change_the_live_structure(state):
    before, tree = snapshot(state), st.capture(state)
    tree["optim"]["param_groups"][0]["lr"] = 9
    tree["optim"]["state"]["0.bias"].clear()
    with pytest.raises(TypeError):
        tree["model"]["0.bias"] = None
    assert_same(snapshot(state), before)


def test_a_captured_tree_is_a_pytree_and_can_be_copied(state):
    tree = st.capture(state)
    mapped = optree.tree_map(lambda x: x * 2, tree["model"], namespace="statetree")
    assert type(mapped) is st.ModelState and list(mapped.trainable()) == list(tree["model"])
    assert_same(mapped["0.bias"], state["model"][0].bias * 2)
    before, kept = snapshot(state), copy.deepcopy(tree)
    assert_same(snapshot(st.restore(train(state, [3]), kept)), before)


def test_reprs_show_names_shapes_and_no_data(state):
    tree = st.capture(state)
    assert "ModelState" in repr(tree["model"]) and "float32[4, 4]" in repr(tree["model"])
    assert "exp_avg_sq" in repr(tree["optim"]) and "tensor(" not in repr(tree)


def test_a_wrong_key_suggests_near_ones_at_every_depth(state, path):
    st.save(state, path)
    ckpt = st.open(path)
    with pytest.raises(KeyError, match="did you mean 'model'"):
        ckpt["modle"]
    with pytest.raises(KeyError, match="did you mean '0.weight'"):
        ckpt["model"]["0.wieght"]
    with pytest.raises(KeyError, match="did you mean 'exp_avg'"):
        ckpt["optim"]["state"]["0.bias"]["expavg"]
    with pytest.raises(KeyError, match="the keys are 'state', 'param_groups'"):
        ckpt["optim"][0]
    with pytest.raises(KeyError, match=r"key by key: \['state'\]\['0.bias'\]"):
        st.capture(state)["optim"]["state/0.bias"]
    with pytest.raises(KeyError, match="did you mean '0.bias'"):
        ckpt["model/0.bais"]


def test_keys_complete_with_tab_at_every_depth(state, path):
    completer = pytest.importorskip("IPython.core.completer")
    st.save(state, path)
    names = {"ckpt": st.open(path), "tree": st.capture(state)}
    ipython = completer.IPCompleter(namespace=names, use_jedi=False)

    def complete(line):
        with completer.provisionalcompleter():
            return {found.text for found in ipython.completions(line, len(line))}

    for name in names:
        assert "optim" in complete(f'{name}["op')
        assert "0.weight" in complete(f'{name}["model"]["')
        assert "exp_avg_sq" in complete(f'{name}["optim"]["state"]["0.bias"]["exp')


def test_the_optimizer_of_a_bare_dict_of_parameters_uses_their_keys():
    parameters = dict(mlp().named_parameters())
    tree = st.capture({"params": parameters, "optim": torch.optim.SGD(parameters.values())})
    assert tree["optim"]["param_groups"][0]["params"] == list(parameters)
