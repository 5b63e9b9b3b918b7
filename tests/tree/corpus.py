"""The trees over which the laws of the tree functions are checked."""

from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import optree

import statetree as st

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Frozen:
    weight: object
    steps: int

    def __post_init__(self):
        object.__setattr__(self, "steps", self.steps + 1)  # must not run again on a rebuild


@dataclass
class Custom:
    inner: object
    label: str


optree.register_pytree_node(
    Custom,
    lambda node: ([node.inner], node.label, ["inner"]),
    lambda label, inner: Custom(*inner, label),
    namespace="statetree",
)


def array(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


TREES = {
    "nested": {"b": [array(2), (array(3), 4)], "a": {"x": 1.5, "y": None}},
    "odd keys": {1: array(1), "a.b": array(2), "a": {"b": 3}, "": 4, "[x]": 5, (1, 2): 6},
    "empty nodes": {"list": [], "dict": {}, "tuple": (), "x": array(0)},
    "dict subclasses": [OrderedDict(z=array(2), a=1), defaultdict(list, k=[2]), deque([3], 5)],
    "namedtuple": Pair(array(2, 2), Pair(1, 2)),
    "dataclass": {"state": Frozen({"w": array(3)}, 0)},
    "registered": [Custom({"w": array(2), "n": 2}, "label")],
    "typed": {
        "model": st.ModelState({"fc.weight": array(2, 3), "fc.bias": array(2)}),
        "optim": st.OptimizerState({"state": {"fc.bias": {"step": 1, "exp_avg": array(2)}}}),
    },
}


def picture(tree):
    """Types, keys, order and values, found without the functions under test."""
    if hasattr(tree, "shape"):
        return np.asarray(tree).tolist()
    if hasattr(tree, "items"):
        return type(tree), [(key, picture(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple | deque):
        return type(tree), [picture(item) for item in tree]
    if hasattr(tree, "__dict__"):
        return type(tree), picture(vars(tree))
    return tree
