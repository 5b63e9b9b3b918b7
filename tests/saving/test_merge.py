"""What becomes of trees that differ between ranks."""

import random
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some

import statetree as st
from statetree.saving.merge import merge_bulk, merge_rest
from statetree.saving.variants import Variant, differences, patch, variants_of
from statetree.tree.values import dumps
from tests.saving.simulated import described, messages, on_threads, plan


class Cursor:
    def __init__(self, at=None):
        self.at = at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def save(count, tree, path):
    on_threads(count, lambda rank: st.save(tree(rank), path))


def restore(count, tree, path):
    return on_threads(count, lambda rank: st.restore(tree(rank), path))


plain = some.recursive(
    some.sampled_from([None, 0, 1, 1.0, True, 0.0, -0.0, "a"]),
    lambda inner: (
        some.lists(inner, max_size=2)
        | some.lists(inner, max_size=2).map(tuple)
        | some.dictionaries(some.sampled_from("ab"), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(plain, plain)
def test_a_tree_is_its_differences_applied_to_another(ours, theirs):
    base, doc = (described(tree, 0)[0] for tree in (ours, theirs))
    nodes, leaves = differences(base, doc)
    assert dumps(patch(patch(base, nodes), leaves)) == dumps(doc)


@given(some.lists(plain, min_size=2, max_size=3))
def test_each_rank_gets_its_own_plain_values_back(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("plain") / "c"

    def run(rank):
        st.save({"x": values[rank]}, path)
        return st.restore({"x": None}, path)["x"]

    found = on_threads(len(values), run)
    assert found == values
    assert st.tree.map(type, found) == st.tree.map(type, values)


def small(rank):
    norm = torch.nn.BatchNorm1d(2)
    norm.running_mean += rank
    return {"norm": norm, "loss": rank / 2, "seen": torch.tensor(rank), "same": 7}


def test_small_state_is_each_ranks_own_and_rank_0s_at_another_count(path):
    def values(tree):
        return tree["norm"].running_mean[0].item(), tree["loss"], tree["seen"].item(), tree["same"]

    save(3, lambda rank: small(rank + 1), path)
    with warnings.catch_warnings(action="error"):
        found = restore(3, lambda _: small(0), path)
    assert list(map(values, found)) == [values(small(rank + 1)) for rank in range(3)]
    assert (list(st.open(path)["loss"]), st.open(path)["same"]) == ([0.5, 1.0, 1.5], 7)
    with pytest.warns(UserWarning, match="rank 0's.*norm/running_mean, loss, seen"):
        assert values(st.restore(small(0), path)) == values(small(1))


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: {"a": (x, 1)}])
def test_an_objects_state_is_each_ranks_own_and_an_error_at_another_count(nest, path):
    save(2, lambda rank: {"data": nest(Cursor(rank + 5))}, path)
    cursors = [Cursor(), Cursor()]
    restore(2, lambda rank: {"data": nest(cursors[rank])}, path)
    assert [cursor.at for cursor in cursors] == [5, 6]
    with pytest.raises(st.MismatchError, match="(?s)2 ranks.*PerRank"):
        st.restore({"data": nest(Cursor())}, path)
    # The advice works on the checkpoint as it is.
    total = st.PerRank(cursors[0], lambda saved: {"at": sum(state["at"] for state in saved)})
    st.restore({"data": nest(total)}, path)
    assert cursors[0].at == 11


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x]])
def test_per_rank_values_of_any_shape_come_back_and_resize_as_told(nest, path):
    def mine(resize=None):
        return st.PerRank(np.zeros(1, int), resize)

    def restored(count, resize=None):
        leaves = [mine(resize) for _ in range(count)]
        restore(count, lambda rank: {"x": nest(leaves[rank])}, path)
        return [leaf.value.tolist() for leaf in leaves]

    save(3, lambda rank: {"x": nest(st.PerRank(np.arange(rank) + 1))}, path)
    assert restored(3) == restored(3, "keep") == [[], [1], [1, 2]]
    assert restored(2, "keep") == [[0], [0]]
    assert restored(2, np.concatenate) == [[1, 1, 2]] * 2
    with pytest.raises(st.MismatchError, match="(?s)3 ranks.*resize"):
        restored(2)


def test_per_rank_values_that_happen_to_be_equal_still_need_a_resize(path):
    save(3, lambda _: {"x": [st.PerRank(4)]}, path)
    with pytest.raises(st.MismatchError, match="resize"):
        st.restore({"x": [st.PerRank(0)]}, path)
    assert st.restore({"x": [st.PerRank(0, sum)]}, path)["x"][0].value == 12


def test_generators_stay_as_they_are_at_another_count(path):
    save(2, lambda _: {"rng": st.RNG(), "step": 3}, path)
    random.random(), np.random.rand(), torch.rand(1)
    before = random.getstate(), torch.get_rng_state()
    with pytest.warns(UserWarning, match="saved for 2 ranks"):
        assert st.restore({"rng": st.RNG(), "step": 0}, path)["step"] == 3
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])


def test_a_checkpoint_with_values_by_rank_keeps_them_when_saved_anew(tmp_path):
    save(2, lambda rank: small(rank) | {"own": st.PerRank(np.full(3, rank))}, tmp_path / "a")
    st.save(st.open(tmp_path / "a"), tmp_path / "b")
    found = restore(2, lambda _: small(9) | {"own": st.PerRank(None)}, tmp_path / "b")
    assert [(tree["loss"], tree["own"].value[0]) for tree in found] == [(0, 0), (0.5, 1)]


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (np.zeros(3), np.zeros(4), r"float64\[3\] on ranks 0-1; float64\[4\] on rank 2"),
        (np.zeros(3), np.zeros(3, "f4"), r"float32\[3\] on rank 2"),
        (np.zeros(3), None, "a plain value on rank 2"),
        ([np.zeros(3)], [np.zeros(3)] * 2, "its length"),
        (st.PerRank(1), 1, "a PerRank on ranks 0-1"),
    ],
)
def test_any_other_difference_is_refused_with_the_ranks_and_the_fix(ours, theirs, message):
    with pytest.raises(st.StateTreeError, match=message) as caught:
        plan([{"x": ours}, {"x": ours}, {"x": theirs}])
    assert all(word in str(caught.value) for word in ("x", "PerRank", "Shard"))


def sharded_tree(rank, ranks, leaves):
    line = st.NamedSharding(st.Mesh({"dp": ranks}), st.P("dp"))
    shards = (st.Shard(np.zeros(1), (ranks,), (rank,), sharding=line) for _ in range(leaves))
    return dict(enumerate(shards))


def test_messages_and_the_record_of_regular_shards_do_not_grow_with_ranks_or_leaves():
    sent = messages([sharded_tree(rank, 8, 100) for rank in range(8)])
    assert sent == [[[[], {}], []]] * 8
    few, many = (plan([sharded_tree(r, n, 3) for r in range(n)])[0].manifest for n in (2, 64))
    assert few.tree == many.tree
    forms = [dumps(manifest.arrays[0].form.to_json()) for manifest in (few, many)]
    assert len(forms[1]) < len(forms[0]) + 8


def test_a_leaf_that_differs_on_every_rank_costs_no_walk_of_the_others():
    def calls(ranks, leaves):
        base, description = described(sharded_tree(0, ranks, leaves) | {"loss": 0}, 0)
        root = {"type": "hole", "label": "root", "items": []}
        bulk = merge_bulk([Variant(root, (1 << ranks) - 1)], description.forms, range(ranks))
        base = {"type": "dict", "keys": ["root"], "items": [base]}
        sent = [[[[], {}], [[[0, leaves], rank]]] for rank in range(ranks)]
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            merge_rest(bulk, variants_of(base, {}, sent, range(ranks))[0])
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200, 200) < 1.1 * (calls(200, 2) + calls(2, 200))
