from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some
from hypothesis.extra import numpy as some_numpy

import statetree as st
from statetree.tree.opaque import Opaque


def test_each_kind_of_difference_is_listed_and_the_worst_change_comes_first(tmp_path):
    random = np.random.default_rng(0)
    w = random.normal(size=(1500, 900)).astype("float32")
    noisy = w + random.normal(0, 1e-3, w.shape).astype("float32")
    ones = np.ones(3)
    a = {"step": 1, "w": w, "v": ones, "same": ones, "gone": {"x": ones}, "grown": ones}
    b = {"step": 2, "w": noisy, "v": ones * 2, "same": ones, "new": [], "grown": np.ones(4)}
    st.save(a, tmp_path / "a", layout="packed")
    st.save(b, tmp_path / "b", layout="directory")
    for found in (st.diff(tmp_path / "a", tmp_path / "b"), st.diff(a, st.open(tmp_path / "b"))):
        assert (found.removed, found.added, found.reshaped) == (["gone/x"], ["new"], ["grown"])
        assert found.changed == ["v", "w", "step"]
        gap = noisy.astype("float64") - w
        assert found["w"]["largest"] == np.abs(gap).max()
        assert found["w"]["differing"] == np.count_nonzero(gap)
        norms = np.linalg.norm(gap), np.linalg.norm(w.astype("float64"))
        assert found["w"]["relative"] == pytest.approx(norms[0] / norms[1], rel=1e-12)
    assert repr(found).startswith("1 removed, 1 added, 1 reshaped, 3 changed\n")
    assert st.diff(a, b, "w", atol=0.1).changed == []


def test_a_tree_does_not_differ_from_its_checkpoint(path):
    model = torch.nn.BatchNorm1d(3).bfloat16()
    state = {
        "model": model,
        "optim": torch.optim.Adam(model.parameters()),
        "odd": [float("nan"), {1, 2}, torch.float32, b"x", None, {}, 1 << 20000, np.float32(2)],
        "pair": namedtuple("Pair", "a b")(np.array([np.nan, np.inf, 1j]), np.zeros(0)),
        "rng": st.RNG(),
    }
    st.save(state, path)
    assert not st.diff(state, path) and not st.diff(path, path)
    assert repr(st.diff(path, state)) == "No differences"


@given(
    arrays=some_numpy.arrays(
        "float32", (2, 6), elements=some.sampled_from([0, 1, 1.0625, 3, np.nan, np.inf, -np.inf])
    ),
    rtol=some.sampled_from([0, 0.06, 0.7]),
    atol=some.sampled_from([0, 0.1, 2]),
)
def test_elements_differ_where_numpy_says_that_they_are_not_close(arrays, rtol, atol):
    a, b = arrays
    found = st.diff([a], [b], rtol=rtol, atol=atol)
    assert sum(found.column("differing")) == (~np.isclose(a, b, rtol, atol, True)).sum()


def test_a_new_nan_is_the_worst_change():
    found = st.diff([np.ones(2), np.ones(2)], [np.full(2, 1e30), np.array([1, np.nan])])
    assert found.changed == ["1", "0"] and found[0]["largest"] == np.inf


@pytest.mark.parametrize(
    "a, b, largest",
    [
        (np.array([2**62]), np.array([2**62 + 1]), 1),
        (np.array([2**62 + 1], "uint64"), np.array([2**62]), 1),
        (np.array([-128], "int8"), np.array([127], "int8"), 255),
        (np.array([1], "uint8"), np.array([3], "uint8"), 2),
        (np.array([True]), np.array([False]), 1),
        (np.array([1j]), np.array([-1j]), 2),
        (np.ones(1, "float32"), np.ones(1, "float16"), 0),
        (2**62, 2**62 + 1, 1),
        (1, 1.0, 0),
        (True, 1, None),
        ("a", "b", None),
        (2**80, 2**80 + 1, None),
    ],
)
def test_no_difference_is_lost_to_rounding_or_overflow(a, b, largest):
    assert st.diff([a], [b]).column("largest") == [largest]


def test_with_a_tolerance_only_values_count():
    assert not st.diff([np.ones(2, "float32"), 0.5], [np.ones(2, "float16"), 0.5001], rtol=1e-3)
    with pytest.raises(ValueError, match="negative"):
        st.diff([], [], atol=-1)


def test_a_leaf_in_place_of_a_node_and_keys_that_print_alike_are_told_apart():
    found = st.diff({"x": 1, 1: 5, "n": None}, {"x": {"y": 1}, "1": 5, "n": np.ones(1)})
    assert (found.removed, found.added, found.reshaped) == (["x", "1"], ["x/y", "1"], ["n"])


def test_what_cannot_be_read_is_never_called_equal():
    assert st.diff([Opaque("Args")], [Opaque("Args")]).column("change") == ["unreadable"]


@pytest.mark.parametrize("kind", [st.ModelState, dict])
def test_the_models_rows_are_shown_first_and_the_order_of_the_rows_stays(kind):
    def state(weight, moment):
        model = {f"w{i}": np.full(2, weight) for i in range(50)}
        moments = {name: {"exp_avg": np.full(2, moment)} for name in model}
        return {"optim": {"state": moments, "param_groups": []}, "net": kind(model), "step": weight}

    found = st.diff(state(1, 1), state(2, 9))
    assert found.changed[0] == found[0]["path"] == "optim/state/w0/exp_avg"
    for table in (found, found.sort("largest")):
        lines = repr(table).splitlines()
        assert [line.split()[0] for line in lines[2:42]] == [f"net/w{i}" for i in range(40)]
        assert lines[42:44] == ["... and 10 more rows", "Outside the model: 51 changed"]
        assert lines[44].startswith("optim/") and lines[-1] == "... and 31 more rows"
    html = found._repr_html_()
    marks = "Model: 50 changed", "net/w39", "Outside the model", "optim/state"
    assert sorted(marks, key=html.index) == list(marks)
    assert "model" not in repr(st.diff(state(1, 1), state(2, 9), "net"))
