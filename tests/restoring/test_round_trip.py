"""Any tree comes back with the same types, bits and order."""

import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

import statetree as st
from tests.trees import DTYPES, ODD_KEYS, ODD_VALUES, array_of, assert_same, blank, facts, trees

layouts = some.sampled_from(["directory", "packed"])


def check_load(tree, layout):
    before = facts(tree)
    with tempfile.TemporaryDirectory() as path:
        st.save([tree], path, layout=layout)
        assert facts(st.load(path)[0]) == facts(tree) == before


def check_restore(tree, layout):
    with tempfile.TemporaryDirectory() as path:
        st.save({"x": tree}, path, layout=layout)
        like = {"x": blank(tree)}
        before = facts(like)
        assert_same(st.load(path, like=like)["x"], tree)
        assert facts(like) == before
        assert_same(st.restore(like, path)["x"], tree)
    assert_same(st.restore({"x": blank(tree)}, {"x": tree})["x"], tree)


@given(trees(), layouts)
def test_any_tree_loads_as_it_was_saved(tree, layout):
    check_load(tree, layout)


@given(trees(crates=True), layouts)
def test_any_tree_restores_into_a_blank_one_and_loads_like_it(tree, layout):
    check_restore(tree, layout)


@pytest.mark.soak
@settings(max_examples=2000)
@given(trees(), trees(crates=True), layouts)
def test_thousands_of_trees_round_trip(one, other, layout):
    check_load(one, layout)
    check_restore(other, layout)


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_every_dtype_and_odd_value_keeps_its_bits(layout):
    arrays = [
        array_of(dtype, shape, 0, as_tensor)
        for dtype in DTYPES
        for shape in [(), (0, 2), (40, 3)]
        for as_tensor in (True, False)
    ]
    check_load([arrays, ODD_VALUES], layout)
    check_restore([arrays, ODD_VALUES], layout)


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_odd_keys_stay_distinct_with_their_types_and_order(layout):
    tree = {key: torch.full((2,), i) for i, key in enumerate(ODD_KEYS)}
    tree |= {"a": {"b": torch.ones(2)}, None: {2.5: np.ones(2), b"b": {(1, "x"): np.ones(1)}}}
    check_load(tree, layout)
    check_restore(tree, layout)


@pytest.mark.parametrize(
    "root", [torch.ones(2), np.float32(1), 3, None, [], {}, (1, np.ones(2))], ids=repr
)
def test_the_root_may_be_any_node_or_leaf(root, path):
    st.save(root, path)
    assert_same([st.load(path), st.restore(blank(root), path)], [root, root])


def views():
    grid = torch.randn(4, 6, dtype=torch.complex64)
    payloads = torch.tensor([0x7FC00001, 0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    return {
        "transposed": torch.randn(3, 5).t(),
        "expanded": torch.randn(1, 3).expand(4, 3),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugated": grid.conj(),
        "negated": grid.clone().conj().imag,
        "stepped": torch.randn(9, 9).bfloat16()[1::2, ::3],
        "empty": torch.empty(0, 3),
        "scalar": torch.randn(3)[1],
        "conjugated_scalar": torch.randn((), dtype=torch.complex64).conj(),
        "payloads": payloads,
        "backwards": np.random.rand(4, 3)[::-1],
        "fortran": np.asfortranarray(np.random.rand(4, 3)),
        "broadcast": np.broadcast_to(np.random.rand(3), (2, 3)),
        "sparse": torch.randn(3, 3).relu().to_sparse(),
    }


def test_views_keep_their_values_as_sources_and_as_targets(path):
    st.save(old := views(), path)
    assert_same(st.load(path), old)
    for source in (path, old):
        new = views()
        tensors = {key: value for key, value in new.items() if torch.is_tensor(value)}
        assert_same(st.restore(new, source), old)
        assert all(new[key] is tensor for key, tensor in tensors.items())
        assert new["channels_last"].is_contiguous(memory_format=torch.channels_last)


def test_a_big_endian_array_keeps_its_values(path):
    st.save(old := {"a": np.arange(6, dtype=">f4"), "b": np.array(3, ">i8")}, path)
    new = st.restore({"a": np.zeros(6, ">f4"), "b": np.array(0, ">i8")}, path)
    assert_same(new, old)
    assert st.load(path)["a"].tolist() == old["a"].tolist() and st.load(path)["b"] == 3


def test_a_small_view_of_a_large_tensor_stores_only_its_own_bytes(path):
    st.save({"view": torch.randn(1_000_000)[500:510]}, path)
    assert sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) < 10_000
