"""`Partial` DTensors in an optimizer's state, such as a running mean over a sharded axis.

Reducing one would change how later steps round, so each rank keeps its own term. It is stored as
`{PARTIAL: {"local", "shape", "mesh", "placements"}}`, and restores onto a mesh of the same shape.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from statetree.extend import Matcher, Path, PerRank, shown, transform, walk

from ..layouts import PARTIAL, PLACEMENTS, c_strides, partial_dtensor
from . import dtensors
from .dtensors import device_of, is_dtensor_type


def _is_partial(leaf: Any) -> bool:
    return is_dtensor_type(type(leaf)) and any(each.is_partial() for each in leaf.placements)


def _is_stored(node: Any) -> bool:
    return isinstance(node, Mapping) and list(node) == [PARTIAL]


def take_apart(tree: Any) -> Any:
    """`tree` with its `Partial` DTensors in the stored form; itself if it has none."""

    def stored(_: Path, leaf: Any) -> Any:
        if not _is_partial(leaf):
            return leaf
        placements = [(type(each).__name__, _fields(each)) for each in leaf.placements]
        local, mesh = PerRank(dtensors.local_tensor(leaf)), leaf.device_mesh.shape
        return partial_dtensor(local, leaf.shape, mesh, placements) or leaf

    return transform(tree, stored) if any(_is_partial(x) for _, x in walk(tree)) else tree


def _fields(placement: Any) -> dict[str, Any]:
    return {name: getattr(placement, name, None) for name in PLACEMENTS.values()}


def _like(stored: Mapping[str, Any], sharded: Sequence[Any]) -> Any:
    return next((p for p in sharded if list(p.device_mesh.shape) == stored["mesh"]), None)


def check(matcher: Matcher, saved: Any, path: Path, sharded: Sequence[torch.Tensor]) -> None:
    """Report those that no mesh of the `sharded` parameters can take."""
    for at, node in walk(saved, _is_stored, path):
        if _is_stored(node) and _like(node[PARTIAL], sharded) is None:
            if matcher.selected(node, at):
                matcher.report.misshapen[shown(at)] = (
                    f"was a Partial DTensor on a mesh of shape {node[PARTIAL]['mesh']}, and "
                    "restores only onto such a mesh"
                )


def join(tree: Any, sharded: Sequence[torch.Tensor]) -> Any:
    """The reverse of `take_apart`."""

    def joined(_: Path, node: Any) -> Any:
        if not _is_stored(node) or (like := _like(stored := node[PARTIAL], sharded)) is None:
            return node
        local, shape = stored["local"], tuple(stored["shape"])
        local = (local.value if isinstance(local, PerRank) else local).to(device_of(like))
        placements = [dtensors.placement_named(*each) for each in stored["placements"]]
        return dtensors.wrap(local, like.device_mesh, placements, shape, c_strides(shape))

    if not (sharded and any(_is_stored(node) for _, node in walk(tree, _is_stored))):
        return tree
    return transform(tree, joined, _is_stored)
