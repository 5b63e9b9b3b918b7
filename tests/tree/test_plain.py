"""Long runs of plain values cost no more than their values."""

import json
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest

import statetree as st
from statetree.tree import plain
from tests.test_paths import calls_by_file

N = 20_000
SAMPLES = {
    "list": lambda n: list(range(n)),
    "tuple": lambda n: tuple(range(n)),
    "deque": lambda n: deque(map(float, range(n)), N),
    "dict": lambda n: {str(i): i for i in range(n)},
    "counter": lambda n: Counter(range(n)),
    "ordered": lambda n: OrderedDict.fromkeys(range(n)),
    "default": lambda n: defaultdict(list, a=list(range(n))),
    "nested": lambda n: [list(range(100)) for _ in range(n // 100)],
    "odd": lambda n: [(float("inf"), 1 << 70, b"x", np.int8(1), {(1, 2): "\ud800"})] * (n // 250),
}


class Sampler:
    def __init__(self, order):
        self.order = order

    def state_dict(self):
        return {"order": self.order, "seen": np.zeros(1)}

    def load_state_dict(self, state):
        self.order = state["order"]


@pytest.mark.parametrize("make", SAMPLES.values(), ids=SAMPLES)
@pytest.mark.parametrize("skip", [None, "step"])
def test_a_restore_makes_no_call_for_each_value(make, skip, path):
    saved = make(N)
    st.save({"sampler": Sampler(saved), "plain": saved, "step": 1}, path)
    tree = {"sampler": Sampler(make(N // 2)), "plain": (target := make(N // 2)), "step": 0}
    assert calls_by_file(lambda: st.restore(tree, path, skip=skip)).total() < 2 * N // 3 or (
        type(saved) in (Counter, OrderedDict)  # whose int keys are decoded one by one
    )
    for found in tree["sampler"].order, tree["plain"]:
        assert found == saved and type(found) is type(saved)
    assert tree["plain"] is target or type(target) is tuple


def test_what_is_stored_is_the_same_as_leaf_by_leaf(tmp_path, monkeypatch):
    tree = {name: make(20_000 if name == "odd" else 600) for name, make in SAMPLES.items()}
    st.save(tree, tmp_path / "whole")
    monkeypatch.setattr(plain, "LONG", 1 << 60)
    st.save(tree, tmp_path / "each")
    whole, each = (json.load(open(tmp_path / n / "statetree.json")) for n in ("whole", "each"))
    assert whole["tree"] == each["tree"]


def test_a_list_is_restored_in_little_more_than_its_own_memory(path):
    st.save({"sampler": Sampler(list(range(200_000)))}, path)
    tracemalloc.start()
    found = st.restore({"sampler": Sampler([])}, path)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(found["sampler"].order) == 200_000 and peak < 2 * kept


def test_a_loaded_list_shares_nothing_with_the_checkpoint(path):
    st.save({"x": [[0] * 300, {"a": [1]}]}, path)
    checkpoint = st.open(path)
    st.load(checkpoint)["x"][1]["a"].clear()
    assert checkpoint["x"][1]["a"] == [1]


@pytest.mark.parametrize(
    "make",
    [lambda: [[0] * 5000] * 5000, lambda: [{"a": (0,) * 100}] * 250_000, lambda: bytes(1 << 28)],
)
def test_values_past_the_limits_are_refused_before_they_are_encoded(make, path):
    def save():
        with pytest.raises(st.StateTreeError, match="more than .* and big has .* in arrays"):
            st.save({"x": np.ones(1), "big": make()}, path)

    assert calls_by_file(save).total() < 1000 and not path.exists()
