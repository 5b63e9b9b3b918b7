"""States and checkpoints are nodes to other libraries, and serve wherever a plain dict does."""

import copy
import pickle
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import optree
import pytest
import torch
import torch.utils._pytree as pytree
from torch import nn
from torch.func import functional_call, grad, vmap

import statetree as st
from tests.bridges.wrapped import Job, assert_same_bits
from tests.ranks import on_ranks
from tests.training import adam, batch, build, mlp, snapshot, train, trained
from tests.trees import assert_same

MAPS = {"optree": optree.tree_map, "torch": pytree.tree_map}
STRUCTURES = {"optree": optree.tree_structure, "torch": pytree.tree_structure}
libraries = pytest.mark.parametrize("library", MAPS)


@pytest.fixture
def saved(path):
    state = trained(lambda: adam(mlp()))
    st.save(state, path, metadata={"step": 3})
    return state


def clone(leaf):
    return leaf.clone() if torch.is_tensor(leaf) else leaf


def as_tensor(leaf):
    return torch.tensor(leaf[...]) if isinstance(leaf, st.LazyArray) else leaf


def assert_resumes(source):
    resumed = train(st.restore(build(lambda: adam(mlp()), 1), source), range(3, 6))
    assert_same(snapshot(resumed), snapshot(trained(lambda: adam(mlp()), 6)))


@libraries
def test_a_map_keeps_types_and_facts_and_its_result_resumes(library, saved, path, tmp_path):
    saved["model"][0].bias.requires_grad_(False)
    mapped = MAPS[library](clone, captured := st.capture(saved))
    assert type(mapped["model"]) is st.ModelState and type(mapped["optim"]) is st.OptimizerState
    assert list(mapped["model"].trainable()) == ["0.weight", "2.weight", "2.bias"]
    for part in (lambda t: t["model"]["0.bias"], lambda t: t["optim"]["state"]["0.bias"]["step"]):
        assert part(mapped).data_ptr() != part(captured).data_ptr()
    st.save(mapped, tmp_path / "mapped")
    assert_resumes(tmp_path / "mapped")


@libraries
def test_a_mapped_checkpoint_keeps_its_path_and_metadata(library, saved, path):
    mapped = MAPS[library](as_tensor, st.open(path))
    assert isinstance(mapped, st.Checkpoint) and type(mapped["model"]) is st.ModelState
    assert (mapped.path, mapped.metadata) == (st.open(path).path, {"step": 3})
    assert_same(dict(mapped["model"]), dict(saved["model"].state_dict()))
    assert_resumes(mapped)


@libraries
def test_structures_differ_by_keys_and_not_by_path_or_metadata(library, saved, path, tmp_path):
    st.save(train(saved, [3]), tmp_path / "later", metadata={"step": 4})
    st.save(st.tree.select(st.open(path), skip="model/0.bias"), tmp_path / "less")
    first, later, less = (
        STRUCTURES[library](st.open(p)) for p in (path, tmp_path / "later", tmp_path / "less")
    )
    assert first == later != less


@libraries
@pytest.mark.parametrize(
    "tree", [np.ones(2), [np.ones(2)], (np.ones(2),), OrderedDict(a=np.ones(2))]
)
def test_a_checkpoint_is_a_node_whatever_its_root(library, tree, path):
    st.save(tree, path)
    doubled = st.load(MAPS[library](lambda x: x * 2, st.open(path)))
    assert_same(doubled, st.tree.map(lambda x: x * 2, tree))


@libraries
def test_a_model_maps_with_its_frozen_copy(library):
    model = mlp()
    ema = copy.deepcopy(model).requires_grad_(False)
    both = MAPS[library](torch.add, st.capture(model), st.capture(ema))
    assert_same(dict(both), {k: 2 * v for k, v in model.state_dict().items()})


@libraries
def test_moments_that_a_map_cast_still_follow_their_parameters_dtype(library, saved):
    def halve(x):
        return x.bfloat16() if torch.is_tensor(x) and x.ndim else x

    fresh = st.restore(adam(mlp()), MAPS[library](halve, st.capture(saved)))
    assert {entry["exp_avg"].dtype for entry in fresh["optim"].state.values()} == {torch.float32}


def test_a_tied_array_is_a_leaf_under_each_name_and_paths_are_those_of_a_dict(path):
    model = mlp()
    model[2].weight = model[0].weight
    st.save({"model": model}, path)
    plain = {"model": model.state_dict()}
    for tree in (st.open(path), st.load(path), st.capture({"model": model})):
        assert optree.tree_paths(tree) == optree.tree_paths(plain)
        ours, theirs = ([p for p, _ in pytree.tree_leaves_with_path(t)] for t in (tree, plain))
        assert ours == theirs and len(st.tree.leaves(tree)) == 4


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x)


@pytest.mark.parametrize("tie_weights", [True, False])
def test_torch_func_works_as_on_a_plain_dict(saved, path, tie_weights):
    def loss(weights, x):
        return functional_call(saved["model"], weights, x, tie_weights=tie_weights).square().mean()

    ours, plain = st.load(path)["model"], dict(saved["model"].state_dict())
    for transform in (grad(loss), vmap(grad(loss), (None, 0))):
        found = transform(ours, batch(0))
        assert type(found) is st.ModelState
        assert_same(dict(found), transform(plain, batch(0)))


def test_functional_call_writes_a_replaced_buffer_back_as_to_a_plain_dict():
    ours, plain = st.capture(Counting()), dict(Counting().state_dict())
    for weights in (ours, plain):
        functional_call(Counting(), weights, batch(0), tie_weights=False)
    assert ours["calls"] == plain["calls"] == 1


def test_pytorchs_own_loading_takes_the_states_and_training_goes_on_exactly(saved, path):
    loaded, plain = st.load(path), copy.deepcopy({k: v.state_dict() for k, v in saved.items()})
    results = []
    for source in (loaded, plain):
        fresh = build(lambda: adam(mlp()), 1)
        for name, part in fresh.items():
            part.load_state_dict(source[name])
        results.append(snapshot(train(fresh, range(3, 6))))
    assert_same(*results)
    assert_same(results[0], snapshot(train(saved, range(3, 6))))


def test_a_state_is_read_only_and_copies_and_pickles(saved, path):
    model = st.load(path)["model"]
    changes = [model.clear, model.popitem, lambda: model.pop("0.bias"), lambda: model.update(a=1)]
    for change in changes:
        with pytest.raises(TypeError, match="read-only"):
            change()
    assert type(model.copy()) is dict
    for other in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other) is st.ModelState and list(other.trainable()) == list(model)


def test_no_map_forgets_what_other_ranks_hold(tmp_path):
    def run(rank):
        import jax

        job, whole = Job.new("zero"), Job.new("ddp", seed=1)
        job.train(range(1))
        tree = job.tree | {"own": st.PerRank(torch.tensor([rank])), "rng": st.RNG()}
        namespaced = lambda fn, t: optree.tree_map(fn, t, namespace="statetree")  # noqa: E731
        flat = lambda _, t: st.tree.unflatten(*reversed(st.tree.flatten(t)))  # noqa: E731
        merged = lambda _, t: st.tree.merge({"optim": {}}, t)  # noqa: E731
        for i, tree_map in enumerate([*MAPS.values(), jax.tree.map, namespaced, flat, merged]):
            mapped = tree_map(clone, st.capture(tree))
            with pytest.raises(st.StateTreeError, match="optim is a sharded optimizer"):
                st.save(mapped, tmp_path / f"alone-{rank}", collective=False)
            st.save(mapped, tmp_path / str(i))
            opened = tree_map(as_tensor, st.open(tmp_path / str(i)))
            fresh = st.restore(whole.tree | {"own": st.PerRank(None)}, opened, skip="rng")
            assert fresh["own"].value.tolist() == [rank]
            assert_same_bits(whole.whole(), job.whole())

    on_ranks(2, run)


def test_jax_and_optax_work_as_on_a_plain_dict(saved, path, tmp_path):
    st.save(saved, tmp_path / "other", metadata={"step": 4})
    saved["model"][0].requires_grad_(False)
    st.save(saved, tmp_path / "frozen")

    def run(rank):
        import jax
        import jax.numpy as jnp
        import optax

        def loss(p):
            hidden = jnp.tanh(p["0.weight"] @ jnp.ones(4) + p["0.bias"])
            return jnp.square(p["2.weight"] @ hidden + p["2.bias"]).sum()

        optimizer, traces = optax.adamw(0.1), []

        @jax.jit
        def step(params, state):
            traces.append(type(params))
            updates, state = optimizer.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        def fit(params):
            state = optimizer.init(params)
            for _ in range(3):
                params, state = step(params, state)
            return params, state

        def weights(where):
            return jax.tree.map(jnp.asarray, st.open(where)["model"])

        (ours, state), (plain, _) = fit(weights(path)), fit(dict(weights(path)))
        assert type(ours) is type(state[0].mu) is st.ModelState
        assert all(np.array_equal(ours[name], plain[name]) for name in plain)
        fit(weights(tmp_path / "other"))
        assert traces == [st.ModelState, dict]
        assert list(fit(weights(tmp_path / "frozen"))[0].trainable()) == ["2.weight", "2.bias"]

        a, b = (jax.tree.structure(st.open(p)) for p in (path, tmp_path / "other"))
        assert a == b and hash(a) == hash(b)
        half = jax.tree.map(
            lambda x: x.astype("float16") if hasattr(x, "astype") else x, st.open(path)
        )
        assert jax.tree.structure(half) == a
        paths = [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(st.open(path))]
        assert "['optim']['state']['0.bias']['exp_avg']" in paths

        st.save({"params": ours, "opt": state}, tmp_path / "jax")
        back = st.restore(dict(zip(["params", "opt"], fit(plain), strict=True)), tmp_path / "jax")
        assert np.array_equal(back["opt"][0].mu["0.bias"], state[0].mu["0.bias"])

    on_ranks(1, run, group=False)


OURS = """
import statetree as st
st.save({"m": st.ModelState({"w": numpy.ones(2), "b": numpy.ones(2)})}, "c")
tree = st.open("c")
"""


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("package, module", [("jax", "tree_util"), ("torch", "utils._pytree")])
def test_the_order_of_imports_does_not_matter(package, module, first, tmp_path):
    theirs = f"""
assert "{package}" not in sys.modules and importlib.util.find_spec("{package}").loader.get_filename()
import {package}
assert type({package}.__loader__) is type({package}.__spec__.loader) is type(numpy.__loader__)
"""
    program = f"""
import importlib.util, sys, numpy
{theirs + OURS if first else OURS + theirs}
mapped = {package}.{module}.tree_map(lambda x: x.shape[0], tree)
assert type(mapped) is st.Checkpoint and type(mapped["m"]) is st.ModelState
assert mapped["m"] == {{"w": 2, "b": 2}}
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
