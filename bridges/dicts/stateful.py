"""A state dict as DCP sees it: `Stateful` objects at the top, and leaves known by dotted keys."""

import io
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from statetree.extend import (
    UNITED,
    ByRank,
    Group,
    Matcher,
    ModelState,
    ObjectState,
    Opaque,
    Path,
    Shard,
    State,
    capture,
    children,
    dp_keys,
    flatten_optimizer,
    is_long,
    is_plain_object,
    is_stateful,
    object_state,
    shown,
    transform,
    unwrap,
    without_wrappers,
)

from ..formats.dcp_writer import is_opened
from ..pytorch import flat_optimizers
from ..pytorch.contents import is_stock
from ..pytorch.loaders import is_loader
from ..pytorch.positions import ENDED
from ..pytorch.zero import is_zero
from .sharded import is_sharded_tensor

_EMPTY = "These dicts are empty in the state dict, so as under DCP their saved keys are not loaded"
_POSITION = (
    "These hold a StatefulDataLoader's position from another world size, which skips or repeats "
    "samples if the data-parallel size has changed. To have it carried over, put the loader itself "
    "in the state dict"
)


def needs_state_dict(value: Any) -> bool:
    """Whether `value` is taken through its own two methods. The others have better bridges."""
    if not is_stateful(value) or isinstance(value, torch.nn.Module) or is_loader(value):
        return False
    if isinstance(value, torch.optim.Optimizer):  # a container of optimizers may be one itself
        has_bridge = is_stock(value) or is_zero(value) or flat_optimizers.is_flat_optimizer(value)
        return not has_bridge and isinstance(capture(value), ObjectState)
    return True


def expand(state_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    """A new dict, with the state of each object that `needs_state_dict` in its place."""
    return {k: v.state_dict() if needs_state_dict(v) else v for k, v in state_dict.items()}


def to_save(state_dict: Mapping[Any, Any]) -> Group:
    """The tree to save, in which ranks may have any keys and any values, as they may under DCP."""

    def storable(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return _shard(leaf, shown(path)) if is_sharded_tensor(leaf) else leaf
        if type(leaf) is io.BytesIO:
            return leaf.getvalue()
        return object_state(leaf) if is_plain_object(leaf) else leaf

    return Group(transform(expand(state_dict), storable, is_long), {UNITED: True})


def _shard(tensor: Any, name: str) -> Shard:
    """This rank's part of a ShardedTensor, which FSDP1's state dicts hold."""
    shape = tuple(tensor.size())
    held = [shard for shard in tensor.local_shards() if shard.tensor.numel()]
    if held[1:]:
        raise TypeError(f"{name} has several shards on one rank, which is not supported.")
    if not held:
        return Shard(torch.empty((0, *shape[1:]), dtype=tensor.dtype), shape, (0,) * len(shape))
    return Shard(held[0].tensor.detach(), shape, held[0].metadata.shard_offsets)


class _Slot(NamedTuple):
    container: Any
    key: Hashable


class Targets:
    """The leaves of an expanded state dict. `tree` has them by dotted key, to restore into."""

    def __init__(self, states: dict[Any, Any]) -> None:
        self._slots: dict[str, _Slot] = {}
        self._empty: list[str] = []
        self._add(states, "")
        self.tree = {name: _target(at[key], name) for name, (at, key) in self._slots.items()}

    def _add(self, node: Any, prefix: str) -> None:
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            name = f"{prefix}{key}"
            if isinstance(child, MutableMapping | list) and not isinstance(child, State):
                if is_opened(child) and not is_stateful(child):
                    self._empty += [] if child else [name]
                    self._add(child, f"{name}.")
                    continue
            if name in self._slots:
                raise ValueError(f"Two entries of the state dict have the key {name!r}.")
            self._slots[name] = _Slot(node, key)

    def pick(self, matcher: Matcher, checkpoint: Any) -> dict[str, Any]:
        """What `checkpoint` has under the keys of `tree`."""
        saved = dict(_nodes(unwrap(checkpoint), ""))
        for name in self._empty:
            if children(saved.get(name)):
                matcher.warn(_EMPTY, (name,))
        found = {}
        for name, target in self.tree.items():
            key = name if name in saved else _in_model(name, saved)
            if key in saved:
                found[name] = _contents(saved[key], target)
                if name.endswith(f".{ENDED}") and found[name] is not True:
                    _check_position(matcher, name.removesuffix(f".{ENDED}"), saved)
        return found

    def put_back(self, restored: Mapping[str, Any]) -> None:
        """Put the values that were not filled in place into their containers."""
        for name, (container, key) in self._slots.items():
            old, new = container[key], restored[name]
            if type(old) is np.ndarray and new is None:  # it was not saved
                continue
            if type(old) is io.BytesIO and type(new) is bytes:
                new = io.BytesIO(new)
            if new is not old and not is_sharded_tensor(old):
                container[key] = new


def _target(leaf: Any, name: str) -> Any:
    if is_sharded_tensor(leaf):
        return _shard(leaf, name)
    if type(leaf) is io.BytesIO:
        return leaf.getvalue()
    # To DCP a NumPy array is a value like any other, and so may come back in another shape.
    return None if type(leaf) is np.ndarray else leaf


def _nodes(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """All that lies under a saved node, by dotted key. Of two with one key, the later counts."""
    if type(node) is ByRank:
        below = _by_key(node)
    elif isinstance(node, Mapping):
        below = (flatten_optimizer(node) or {}) | dict(node)
    else:
        below = dict(enumerate(node)) if type(node) is list and is_opened(node) else {}
    for key, child in below.items():
        yield f"{prefix}{key}", child
        yield from _nodes(child, f"{prefix}{key}.")


def _by_key(node: ByRank) -> dict[Hashable, Any]:
    """The children of containers that differed by rank, each from the ranks that had it."""
    versions = [(children(value) or {}) if is_opened(value) else {} for value in node.values]
    found = {}
    for key in {key: None for version in versions for key in version}:
        holders = {i: version[key] for i, version in enumerate(versions) if key in version}
        first, *others = holders.values()
        is_scalar = type(first) in (int, float, str, bool, type(None))
        if all(is_scalar and repr(other) == repr(first) for other in others):
            found[key] = first
            continue
        places = {i: place for place, i in enumerate(holders)}
        which = [None if i is None else places.get(i) for i in node.which]
        found[key] = ByRank(holders.values(), which, node.policy, node.places)
    return found


def _in_model(name: str, saved: Mapping[str, Any]) -> str:
    """A module that was saved itself has the bare module's names, unlike DDP's state dict."""
    model, _, rest = name.partition(".")
    if not isinstance(saved.get(model), ModelState):
        return name
    return f"{model}.{without_wrappers(rest).removeprefix('module.')}"


def _contents(saved: Any, target: Any) -> Any:
    """DCP pickles an object. Its attributes serve, if the target supplies the class."""
    if type(saved) is not Opaque:
        return saved
    contents = saved.contents
    if type(target) is bytes and type(contents) is bytes:  # from a BytesIO
        return contents
    is_alike = isinstance(contents, ObjectState) and contents.meta["class"] == type(target).__name__
    return contents if is_alike and is_plain_object(target) else saved


def _check_position(matcher: Matcher, name: str, saved: Mapping[str, Any]) -> None:
    ranks = getattr(saved.get(name), "meta", {}).get("world_size", matcher.saved_world_size)
    if ranks and not matcher.is_world_size(ranks) and not dp_keys(dict.fromkeys(name.split("."))):
        matcher.warn(_POSITION, (name,))
