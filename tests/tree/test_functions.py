import gc
import operator
import weakref

import numpy as np
import pytest
import torch

import statetree as st
from statetree import tree
from statetree.tree.nodes import walk
from tests.tree.corpus import TREES, Frozen, array, picture


@pytest.fixture(params=TREES)
def any_tree(request):
    found = TREES[request.param]
    before = picture(found)
    yield found
    assert picture(found) == before, "a tree function changed its argument"


def test_mapping_the_identity_gives_the_same_tree(any_tree):
    assert picture(tree.map(lambda x: x, any_tree)) == picture(any_tree)


def test_two_maps_equal_one_of_the_composed_function(any_tree):
    twice = tree.map(lambda x: x * 2, tree.map(lambda x: x + 1, any_tree))
    assert picture(twice) == picture(tree.map(lambda x: (x + 1) * 2, any_tree))
    assert picture(twice) != picture(any_tree) or any_tree is TREES["empty nodes"]


def test_mapping_over_two_trees_pairs_their_leaves(any_tree):
    summed = tree.map(lambda a, b: a + b, any_tree, tree.map(lambda x: x * 2, any_tree))
    assert picture(summed) == picture(tree.map(lambda x: x * 3, any_tree))


def test_each_path_leads_to_its_leaf_and_to_no_other(any_tree):
    paths = tree.glob(tree.map_with_path(lambda path, _: path, any_tree))
    assert list(paths) == list(paths.values()) == list(tree.glob(any_tree))
    for path in filter(None, paths):
        changed = tree.glob(tree.at(any_tree, path, "new"))
        assert [p for p, leaf in changed.items() if isinstance(leaf, str)] == [path]
        assert list(tree.glob(tree.select(any_tree, path))) == [path]
        rest = tree.select(any_tree, skip=path)
        gone = (path, "optim/state/fc.bias/") if path == "model/fc.bias" else (path,)
        assert list(tree.glob(rest)) == [p for p in paths if not p.startswith(gone)]


@pytest.mark.parametrize("where", [lambda x: hasattr(x, "shape"), lambda x: False, "*"])
def test_combine_undoes_partition(any_tree, where):
    picked, others = tree.partition(any_tree, where)
    assert not tree.glob(picked).keys() & tree.glob(others).keys()
    assert picture(tree.combine(picked, others)) == picture(any_tree)
    assert picture(tree.combine(others, picked)) == picture(any_tree)


def test_selecting_everything_changes_nothing(any_tree):
    assert picture(tree.select(any_tree)) == picture(any_tree)


def test_a_renaming_can_be_undone(any_tree):
    there = tree.rename(any_tree, lambda key: f"<{key}")
    assert picture(tree.rename(there, lambda key: key[1:])) == picture(any_tree)


@pytest.mark.parametrize("name", TREES)
def test_a_map_over_a_checkpoint_equals_the_map_over_its_tree(name, path):
    st.save(TREES[name], path)
    lazy, eager = (tree.glob(tree.map(lambda x: x * 2, t)) for t in (st.open(path), TREES[name]))
    assert picture(lazy) == picture(eager)


def test_none_is_a_hole_that_is_never_mapped():
    assert tree.map(str, {"a": None, "b": 1}) == {"a": None, "b": "1"}


def test_map_sees_a_shards_data_and_keeps_its_place():
    shard = st.Shard(array(2, 3), (7, 3), (4, 0))
    mapped = tree.map(lambda x: x + 1, [shard])[0]
    assert (mapped.shape, mapped.offset) == ((7, 3), (4, 0))
    assert np.array_equal(mapped.data, array(2, 3) + 1)
    assert tree.map(np.sum, [shard]) == [15]
    with pytest.raises(ValueError, match="cannot take the place"):
        tree.map(lambda x: x[:1], [shard])


def test_state_that_differs_by_rank_is_mapped_inside_and_selected_whole():
    state = {"own": st.PerRank({"a": 1, "b": 2}, "keep"), "x": 3}
    mapped = tree.map(lambda x: -x, state)["own"]
    assert (mapped.value, mapped.resize) == ({"a": -1, "b": -2}, "keep")
    assert tree.select(state, "own") == tree.glob(state, "o*") == {"own": state["own"]}


def test_tied_arrays_stay_tied():
    tied = dict.fromkeys("ab", array(2))
    for result in (tree.map(lambda x: x + 1, tied), tree.at(tied, "*", apply=lambda x: x + 1)):
        assert result["a"] is result["b"] is not tied["a"]


def test_at_replaces_a_whole_subtree():
    assert tree.at(TREES["dataclass"], "state/weight", 7)["state"] == Frozen(7, 0)


def test_trees_of_other_structures_are_refused_with_the_place():
    with pytest.raises(ValueError, match="at a: only one has 'x', 'y'"):
        tree.map(max, {"a": {"x": 1}}, {"a": {"y": 1}})


@pytest.mark.parametrize(
    "call",
    [
        lambda t: tree.select(t, "nope"),
        lambda t: tree.select(t, skip="nope"),
        lambda t: tree.glob(t, ["a", "nope"]),
        lambda t: tree.partition(t, "nope"),
        lambda t: tree.at(t, "nope", 1),
        lambda t: tree.rename(t, "nope", "x"),
        lambda t: tree.rename(t, {"a": "c", "nope": "x"}),
    ],
)
def test_a_glob_or_pattern_that_matches_nothing_is_an_error(call):
    with pytest.raises(ValueError, match="nope"):
        call({"a": 1})


def test_a_renaming_that_would_lose_a_leaf_is_an_error():
    with pytest.raises(ValueError, match="'a1' and 'a2' would both be 'a'"):
        tree.rename({"a1": 1, "a2": 2}, r"\d", "")


def test_a_cycle_is_an_error_with_its_path():
    loop = {"a": []}
    loop["a"].append(loop)
    with pytest.raises(ValueError, match="a/0 contains itself"):
        tree.map(str, loop)


def test_flatten_gives_the_leaves_that_map_visits_and_unflatten_undoes_it(any_tree):
    leaves, structure = tree.flatten(any_tree)
    visited = [leaf for _, leaf in walk(any_tree) if leaf is not None]
    assert list(map(id, leaves)) == list(map(id, tree.leaves(any_tree))) == list(map(id, visited))
    back = tree.unflatten(structure, iter(leaves))
    assert picture(back) == picture(any_tree)
    assert tree.flatten(back)[1] == structure and hash(tree.flatten(back)[1]) == hash(structure)
    with pytest.raises(ValueError, match="Too many leaves"):
        tree.unflatten(structure, [*leaves, 1])


def test_a_structure_keeps_no_array_alive():
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "frozen": Frozen(model.bias, 0), "own": st.PerRank(model.weight)}
    leaves, structure = tree.flatten(st.capture(state))
    references = [weakref.ref(leaf) for leaf in leaves if torch.is_tensor(leaf)]
    del model, state, leaves
    gc.collect()
    assert [ref() for ref in references] == [None] * 4
    assert list(tree.unflatten(structure, range(5))["model"].trainable()) == ["weight", "bias"]


def test_reduce_goes_in_the_trees_order_and_skips_holes():
    letters = {"z": "a", "y": [None, "b"]}
    assert tree.reduce(operator.add, letters) == "ab"
    assert tree.reduce(operator.add, letters, initializer=">") == ">ab"
    assert tree.reduce(operator.add, {}, None) is None


def test_merge_joins_mappings_at_every_depth_and_the_later_leaf_wins():
    first = {"a": {"x": 1, "y": {"p": 2}}, "list": [1, 2], "leaf": 1, "node": {"x": 1}, "kept": 1}
    later = {"a": {"y": {"q": 3}, "x": 4}, "list": [3], "leaf": {"x": 2}, "node": 2, "kept": None}
    before = picture([first, later])
    assert tree.merge(first, later) == later | {"a": {"x": 4, "y": {"p": 2, "q": 3}}, "kept": 1}
    assert picture([first, later]) == before
    assert tree.merge({"a": {"x": 1}}, {"a": 2}, {"a": {"y": 3}}) == {"a": {"y": 3}}
    assert tree.merge() == {} and tree.merge(first)["a"] is not first["a"]


def test_merged_checkpoints_stay_lazy_and_keep_their_facts(tmp_path):
    base, tuned = torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2)
    tuned.weight.requires_grad_(False)
    st.save({"model": base}, tmp_path / "base")
    st.save({"model": st.capture(tuned).trainable(), "step": 1}, tmp_path / "tuned")
    merged = tree.merge({"model": {}}, st.open(tmp_path / "base"), st.open(tmp_path / "tuned"))
    assert isinstance(merged["model"]["bias"], st.LazyArray)
    assert list(merged["model"].trainable()) == ["bias"]
    model = st.restore({"model": torch.nn.Linear(2, 2), "step": 0}, merged)["model"]
    assert torch.equal(model.weight, base.weight) and torch.equal(model.bias, tuned.bias)
