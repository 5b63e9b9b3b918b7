"""The live model that a state dict is about: its names, its shardings and its ranks."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from statetree.extend import (
    BoxSharding,
    Call,
    Mesh,
    Path,
    Shard,
    Sharding,
    Source,
    Spec,
    World,
    as_local,
    is_array,
    join_background_save,
    match_keys,
    require_kind,
)

from ..pytorch import flat_units, names, process
from ..pytorch.dtensors import is_dtensor_type
from ..pytorch.flat import Part
from ..pytorch.flat_modules import FlatModule, is_flat_model
from ..pytorch.modules import Module
from ..pytorch.parameters import Named, name_parameters

# An optimizer's groups: in each, every parameter as the list of its named members.
Groups = list[list[list[Named]]]


class Subject:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The second argument is the model, not a {type(model).__name__}.")
        self.model, self.kind = model, type(_innermost(model)).__name__
        self.live = FlatModule(model) if is_flat_model(model) else Module(model)
        self.state = self.live.state
        self.units = self.live.units if isinstance(self.live, FlatModule) else []
        self.shardings = {name: sharding_of(m.leaf) for name, m in self.state.members.items()}
        self.is_sharded = any(self.shardings.values())
        self._names = {key: name for name, key in self.live.keys.items()}
        self._order = {name: i for i, name in enumerate(self.state)}

    def part(self, name: Hashable) -> Part | None:
        """Where the parameter lies in a flat one, if it does."""
        part = getattr(self.state.members.get(name), "part", None)  # type: ignore[call-overload]
        return part if isinstance(part, Part) else None

    def names_of(self, keys: Iterable[Any]) -> dict[Any, Any]:
        """The canonical name for each key of a dict, which may come from under other wrappers."""

        def name(key: Any) -> Any:
            if not isinstance(key, str):
                return key
            own = self._names.get(key)
            return own or (key if key in self.state else names.canonical(self.model, key))

        found = {key: name(key) for key in keys}
        bare = match_keys(found.values(), self.state)
        return {key: bare[name] for key, name in found.items()}

    @cached_property
    def ties(self) -> list[list[str]]:
        """The names of each tensor."""
        tied: dict[int, list[str]] = {}
        for name, member in self.state.members.items():
            tied.setdefault(id(member.leaf), []).append(name)
        return list(tied.values())

    def groups(self, parameters: Sequence[Sequence[Any]]) -> Groups:
        listed = [p for group in parameters for p in group]
        named, _ = name_parameters(listed, [((), self.state)])
        return [[named[id(p)] for p in group] for group in parameters]

    def unflattened(self, group: Sequence[list[Named]]) -> list[Named]:
        """A group's members, in the order in which an optimizer of the bare model lists them."""
        members = [one for parameter in group for one in parameter]
        if any((part := self.part(one.names[0])) and part.piece.own is None for one in members):
            members.sort(key=lambda one: self._order.get(one.names[0], len(self._order)))
        return members

    @cached_property
    def _process_groups(self) -> list[Any]:
        wrappers = [
            module
            for module in self.model.modules()
            if flat_units.is_wrapper(module)
            or isinstance(module, nn.parallel.DistributedDataParallel)
        ]
        leaves = (member.leaf for member in self.state.members.values())
        meshes = {id(t.device_mesh): t.device_mesh for t in leaves if is_dtensor_type(type(t))}
        groups = [wrapper.process_group for wrapper in wrappers]
        groups += [mesh.get_group() for mesh in meshes.values() if mesh.ndim == 1]
        return list({id(group): group for group in groups}.values())

    @cached_property
    def rank_sets(self) -> set[frozenset[int]]:
        """The sets of ranks over which the model's tensors are spread."""
        return {ranks_of(sharding) for sharding in set(self.shardings.values()) if sharding}

    def rows_mesh(self, path: Path) -> Mesh:
        """The ranks over which FSDP1 cuts the rows of the entry at `path` of a sharded dict."""
        parts = map(self.part, self.names_of(path[:2]).values())
        units = [part.unit for part in parts if part] + list(self.units)
        return next((u.mesh for u in units if u.mesh), None) or Mesh(self.ranks(), "shard")

    def ranks(self, leaves: Iterable[Any] = ()) -> tuple[int, ...]:
        """The ranks that hold the model and `leaves`; none if this process holds them alone."""
        sets = self.rank_sets | {ranks_of(s) for s in set(map(sharding_of, leaves)) if s}
        sets |= {frozenset(dist.get_process_group_ranks(g)) for g in self._process_groups}
        widest = max(sets, key=len, default=frozenset())
        if all(ranks <= widest for ranks in sets):
            return tuple(sorted(widest))
        return tuple(range(dist.get_world_size()))

    def process_group(self, ranks: Sequence[int]) -> Any:
        """The model's own group if it spans `ranks`; None for the default one."""
        spans = lambda group: set(ranks) <= set(dist.get_process_group_ranks(group))  # noqa: E731
        return next(filter(spans, self._process_groups), None)


def _innermost(model: nn.Module) -> nn.Module:
    model = flat_units.layers(model)[-1]
    inner = names.wrapped_name(model)
    return model if inner is None else _innermost(getattr(model, inner))


def sharding_of(leaf: Any) -> Sharding | None:
    """How an array in memory is spread over ranks. Every rank can read all of a lazy one."""
    if not is_dense(leaf) or isinstance(leaf, Source):
        return None
    return as_local(leaf).spec.sharding


def is_dense(leaf: Any) -> bool:
    return is_array(leaf) and not getattr(leaf, "is_sparse", False)


def ranks_of(sharding: Any) -> frozenset[int]:
    if isinstance(sharding, BoxSharding):
        return frozenset(rank for rank, _ in sharding.by_rank)
    return frozenset(sharding.mesh.ranks.ravel().tolist())


def empty_as(like: Any, spec: Spec) -> Any:
    """A new array of the dtype of `spec`, placed as `like` is."""
    if isinstance(like, Shard):
        return like.with_data(empty_as(like.data, Spec(like.data.shape, spec.dtype)))
    return require_kind(like).empty(spec, like)


def parameters_of(optimizer: Any) -> list[list[Any]]:
    if not isinstance(getattr(optimizer, "param_groups", None), list):
        raise TypeError(f"The third argument is the optimizer, not a {type(optimizer).__name__}.")
    return [list(group["params"]) for group in optimizer.param_groups]


@contextmanager
def collective(ranks: tuple[int, ...], name: str, timeout: float) -> Iterator[Call]:
    """A call among `ranks`, or of this process alone, in which all return or all raise."""
    if len(ranks) > 1:
        join_background_save()  # calls among the same ranks must not overlap
    world = process.world_of(ranks) if len(ranks) > 1 else World(_rank(), (_rank(),))
    try:
        with Call(world, name, timeout) as call, torch.no_grad():
            yield call
            call.barrier()
    except TimeoutError as error:  # these functions have no collective=False to advise
        raise TimeoutError(str(error).partition("; to act on")[0].rstrip(".") + ".") from None


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
