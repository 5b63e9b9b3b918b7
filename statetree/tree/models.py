"""Which part of a tree is the model, for the views that set it apart from the rest."""

from collections.abc import Mapping
from typing import Any

from ..sharding.ranks import ByRank, PerRank
from .names import is_optimizer
from .nodes import Children, children, fold
from .paths import Path
from .states import Group, ModelState, ObjectState

_USUAL_KEYS = "model", "state_dict", "model_state_dict", "module", "params"


def model_leaves(tree: Any) -> dict[Path, bool]:
    """The path of each leaf of the tree's models, and whether it is a parameter.

    A `ModelState` says so itself. Without one, the model is what lies under a usual key or, failing
    that, every array that is no optimizer's or other object's, as in a safetensors file.
    """
    known: dict[Path, bool] = {}
    usual: dict[Path, bool] = {}
    others: dict[Path, bool] = {}

    def expand(path: Path, node: Any) -> Children | None:
        is_state = type(node) is Group and bool(node.notes)  # an optimizer's, by parameter
        if is_state or is_optimizer(node) or isinstance(node, ModelState | ByRank | PerRank):
            return None
        is_object = isinstance(node, ObjectState) and not any(key in _USUAL_KEYS for key in path)
        return None if is_object else children(node)

    def on_leaf(path: Path, leaf: Any) -> None:
        if isinstance(leaf, ModelState):
            for key, entry in leaf.items():
                note = leaf.notes.get(key)
                known[*path, key] = note in ("parameter", "frozen") if note else _has_axes(entry)
        elif any(key in _USUAL_KEYS for key in path[:-1]) and not isinstance(leaf, Mapping):
            usual[path] = _has_axes(leaf)
        elif _has_axes(leaf):
            others[path] = True

    fold(tree, on_leaf, lambda *_: None, expand)
    return known or usual or others


def _has_axes(leaf: Any) -> bool:
    return (
        hasattr(leaf, "dtype") and isinstance(getattr(leaf, "shape", 0), tuple) and leaf.shape != ()
    )
