"""How the tensors of an optimizer's state lie, in memory and over ranks, and new ones that lie so.

Equal values are not enough to resume. A matrix product rounds otherwise when an operand has other
strides, a view must go on changing with its base, and a DTensor cannot meet a plain tensor.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from statetree.extend import (
    ByRank,
    NamedSharding,
    Opaque,
    Path,
    PerRank,
    Shape,
    Source,
    Spec,
    as_source,
    attributes,
    cached_property,
    children,
    is_array,
    is_plain_object,
    text,
    walk,
)

from ..layouts import c_strides
from . import dtensors
from .dtensors import device_of, is_dtensor_type, local_tensor
from .roles import STEP
from .tensors import is_plain, storage_id, torch_dtype

# What is unusual about one tensor. Any of:
#   "strides"  of its local data
#   "view"     [the name of its storage, the length of that, its offset there]
#   "placed"   true for a DTensor of its parameter's shape, but with other placements
#   "device"   true for a tensor on an accelerator that belongs to no parameter
Layout = dict[str, Any]
FIELDS = "strides", "view", "placed", "device"
_PLAIN = frozenset({type(None), bool, int, float, str})
_SPARSEST = 16  # how many times its own size a tensor with gaps may take


def arrays(tree: Any, path: Path = (), seen: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Each array with its path, those inside plain objects and those kept by rank too."""
    for at, leaf in walk(tree, _ends_walk, path):
        if type(leaf) in _PLAIN or type(leaf) is list:
            continue
        if is_array(leaf):
            yield at, leaf
        elif isinstance(leaf, ByRank | PerRank):
            for value in (children(leaf) or {}).values():
                yield from arrays(value, at, seen)
        elif type(leaf) is Opaque and id(leaf.contents) not in seen:
            yield from arrays(leaf.contents, at, (*seen, id(leaf.contents)))
        elif id(leaf) not in seen and is_plain_object(leaf):
            yield from arrays(attributes(leaf), at, (*seen, id(leaf)))


def _ends_walk(node: Any) -> bool:
    if type(node) is list:  # a sampler's may have millions of numbers
        return _PLAIN.issuperset(map(type, node))
    return isinstance(node, ByRank | PerRank)


class _Memory(NamedTuple):
    storage: Hashable
    length: int
    offset: int
    strides: Shape


def _memory(leaf: Any) -> _Memory | None:
    """Of a tensor, or of one in a `torch.save` file. Of a sharded one, that of a shard."""
    if torch.is_tensor(leaf):
        data = local_tensor(leaf)
        if not is_plain(data) or data.layout != torch.strided or data.is_nested:
            return None
        length = data.untyped_storage().nbytes() // data.itemsize
        place = int(data.storage_offset())
        return _Memory((storage_id(data), data.dtype), length, place, data.stride())
    held = getattr(leaf, "__dict__", {})  # a lazy array would read itself for what it lacks
    if pieces := held.get("pieces"):
        return _memory(next(iter(pieces.values())))
    if "storage" not in held or held["flags"]:
        return None
    length = leaf.storage.size // leaf.dtype.itemsize
    return _Memory((id(leaf.storage), leaf.dtype), length, leaf.offset, leaf.strides)


def layouts_of(found: Iterable[tuple[Path, Any, Any]], with_views: bool) -> dict[Path, Layout]:
    """The layouts that are not the usual ones, given each array's path and its parameter."""
    layouts: dict[Path, Layout] = {}
    sharing: dict[Hashable, list[tuple[Path, int, _Memory]]] = {}
    for path, leaf, parameter in found:
        if (memory := _memory(leaf)) is None:
            continue
        layout: Layout = {}
        size, is_live = prod(leaf.shape), torch.is_tensor(leaf)
        if parameter is not None and tuple(leaf.shape) == tuple(parameter.shape):
            is_usual = memory.strides == local_tensor(parameter).stride()
            if is_dtensor_type(type(leaf)) and is_dtensor_type(type(parameter)):
                layout |= {"placed": True} if leaf.placements != parameter.placements else {}
        elif is_live or not vars(leaf).get("pieces"):
            is_usual = memory.strides == c_strides((local_tensor(leaf) if is_live else leaf).shape)
        else:
            is_usual = list(memory.strides) == sorted(memory.strides, reverse=True)
        if size > 1 and not is_usual:
            layout["strides"] = list(memory.strides)
        if is_live and parameter is None and device_of(leaf).type != "cpu":
            layout["device"] = True
        if with_views and leaf.shape and size and path[-1:] != STEP:
            sharing.setdefault(memory.storage, []).append((path, size, memory))
        layouts[path] = layout
    for views in sharing.values():
        # Without their base in the state, views do not meet: they may as well be apart.
        base = next((path for path, size, memory in views if size == memory.length), None)
        for path, _, memory in views if base and len({path for path, *_ in views}) > 1 else ():
            view = [text(base or ()), memory.length, memory.offset]
            layouts[path] |= {"view": view, "strides": list(memory.strides)}
    return {path: layout for path, layout in layouts.items() if layout}


def as_tables(layouts: Mapping[Path, Layout]) -> dict[str, dict[str, Any]]:
    """As a note or a meta holds them: for each field, its values by path."""
    tables: dict[str, dict[str, Any]] = {}
    for path, layout in layouts.items():
        for name, value in layout.items():
            tables.setdefault(name, {})[text(path)] = value
    return tables


def noted_layout(tables: Mapping[str, Any], path: Path) -> Layout:
    key = text(path)
    return {name: tables[name][key] for name in FIELDS if key in tables.get(name, ())}


def saved_sharding(saved: Source) -> NamedSharding | None:
    """The placements of what was a DTensor, in a checkpoint or in the files of ranks."""
    sharding = saved.spec.sharding or getattr(saved, "__dict__", {}).get("placed")
    return sharding if isinstance(sharding, NamedSharding) and saved.kind == "torch" else None


class Placer:
    """Makes the tensors for the state `source`, which is at `path`, of an object with `parameters`.

    `is_ours` says that statetree saved it, with its layouts. Else they are read off its arrays.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], source: Any, path: Path, is_ours: bool
    ) -> None:
        self.parameters, self.source, self.path, self.is_ours = parameters, source, path, is_ours
        self.sharded = [p for p in parameters if is_dtensor_type(type(p))]
        self._storages: dict[Hashable, torch.Tensor] = {}

    @cached_property
    def _arrays(self) -> list[tuple[Path, Any]]:
        return list(arrays(self.source, self.path))

    @cached_property
    def _layouts(self) -> dict[int, Layout]:
        """By the id of the array, since the paths of a file's positions are renamed."""
        leaves = dict(self._arrays)
        is_whole = not (self.sharded or self.had_dtensors or len(leaves) < len(self._arrays))
        found = layouts_of(((at, x, None) for at, x in leaves.items()), is_whole)
        return {id(leaves[at]): layout for at, layout in found.items()}

    @cached_property
    def had_dtensors(self) -> bool:
        return any(saved_sharding(as_source(leaf, at)) for at, leaf in self._arrays)

    @cached_property
    def differs_by_rank(self) -> bool:
        return max(Counter(at for at, _ in self._arrays).values(), default=0) > 1

    def layout(self, leaf: Any, tables: Mapping[str, Any], key: Path) -> Layout:
        if not self.is_ours:
            return self._layouts.get(id(leaf), {})
        layout = noted_layout(tables, key)
        if "view" in layout and isinstance(leaf, Source) and not hasattr(type(leaf), "entry"):
            del layout["view"]  # surgery has changed it, and perhaps not its base
        return layout

    def plain(self, spec: Spec, layout: Layout, device: torch.device) -> torch.Tensor:
        """A tensor that is no DTensor."""
        dtype, strides = torch_dtype(spec.dtype), tuple(layout.get("strides", ()))
        span = _span(spec.shape, strides)
        name, length, offset = layout.get("view", (None, 0, 0))
        if name is not None and span and 0 <= offset <= length - span:
            if (key := (name, length, dtype, device)) not in self._storages:
                self._storages[key] = torch.empty(length, dtype=dtype, device=device)
            return self._storages[key].as_strided(spec.shape, strides, offset)
        if not 0 < span <= _SPARSEST * spec.size:
            strides = _dense(spec.shape, strides)
        return torch.empty_strided(spec.shape, strides, dtype=dtype, device=device)

    def dtensor(
        self, spec: Spec, layout: Layout, like: Any, sharding: NamedSharding | None, exact: bool
    ) -> torch.Tensor:
        """A DTensor on the mesh of `like`. If `exact`, and if that mesh is the saved one, it is
        placed as it was; else it is cut along the axes that it shares with `like`.
        """
        placements = exact and sharding and _as_saved(sharding, spec.shape, like)
        placements = placements or _following(sharding, spec.shape, like)
        shape = dtensors.local_shape(spec.shape, like.device_mesh, placements)
        order, dtype = tuple(layout.get("strides", ())), torch_dtype(spec.dtype)
        data = torch.empty_strided(shape, _dense(shape, order), dtype=dtype, device=device_of(like))
        strides = _dense(spec.shape, order)
        return dtensors.wrap(data, like.device_mesh, placements, spec.shape, strides)

    def loose(self, saved: Source, layout: Layout, old: Any, is_unsharded: bool) -> Any:
        """For an array that belongs to no known parameter; None if any new array will do.

        If the source `is_unsharded`, one with a sharded parameter's shape is sharded as that is.
        """
        spec, sharding = Spec(saved.spec.shape, saved.spec.dtype), saved_sharding(saved)
        if saved.kind != "torch" or (is_array(old) and not _is_ordinary(old)):
            return None
        if is_dtensor_type(type(old)):
            if tuple(old.shape) != spec.shape or not (layout or is_placed_apart(sharding, old)):
                return None
            return self.dtensor(spec, layout, old, sharding, True)
        if self.sharded and not (torch.is_tensor(old) and tuple(old.shape) == spec.shape):
            like = self._nearest(spec.shape, sharding)
            is_alike = bool(spec.shape) and tuple(like.shape) == spec.shape
            if sharding or (is_alike and (is_unsharded or saved.spec.sharding)):
                return self.dtensor(spec, layout, like, sharding, True)
        if not layout:
            return None
        near = [old] if torch.is_tensor(old) else self.parameters if layout.get("device") else ()
        return self.plain(spec, layout, device_of(near[0]) if near else torch.device("cpu"))

    def _nearest(self, shape: Shape, sharding: NamedSharding | None) -> Any:
        def likeness(parameter: Any) -> tuple[bool, bool, bool]:
            is_on_mesh = sharding is not None and _same_mesh(sharding, parameter)
            return tuple(parameter.shape) == shape, is_on_mesh, parameter.shape[:1] == shape[:1]

        return max(self._distinct, key=likeness)

    @cached_property
    def _distinct(self) -> list[Any]:
        placed: list[Any] = self.sharded
        return list({(p.shape, id(p.device_mesh), p.placements): p for p in placed}.values())


def _is_ordinary(array: Any) -> bool:
    return torch.is_tensor(array) and is_plain(local_tensor(array))


def _span(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first to the last; 0 if the strides do not fit, or overlap."""
    if len(shape) != len(strides) or 0 in shape or min(strides, default=0) < 0:
        return 0
    span = 1
    for step, n in sorted(zip(strides, shape, strict=True)):
        if n > 1 and step < span:
            return 0
        span += step * (n - 1)
    return span


def _dense(shape: Shape, like: Shape) -> Shape:
    """Strides without gaps, with the axes in the order that they have in `like`."""
    if len(like) != len(shape) or 0 in like:
        return c_strides(shape)
    order = sorted(range(len(shape)), key=lambda axis: -like[axis])
    strides = c_strides(tuple(shape[axis] for axis in order))
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def _same_mesh(sharding: NamedSharding, like: Any) -> bool:
    return sharding.mesh.ranks.shape == tuple(like.device_mesh.shape)


def _as_saved(sharding: NamedSharding, shape: Shape, like: Any) -> list[Any] | None:
    from torch.distributed.tensor import Replicate, Shard

    names = sharding.mesh.axis_names
    splits = [sharding.partition.names(axis) for axis in range(len(shape))]
    is_strided = any(list(split) != sorted(split, key=names.index) for split in splits)
    if is_strided or not _same_mesh(sharding, like):
        return None
    axes = {name: axis for axis, split in enumerate(splits) for name in split}
    return [Shard(axes[name]) if name in axes else Replicate() for name in names]


def _following(sharding: NamedSharding | None, shape: Shape, like: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    cut = [axis for axis in range(len(shape)) if not sharding or sharding.partition.names(axis)]
    placements = []
    for placement in like.placements:
        axis = getattr(placement, "dim", None)
        if axis in cut and shape[axis] == like.shape[axis]:
            placements.append(placement)
        elif axis is not None and sharding and cut and like.device_mesh.ndim == 1:
            placements.append(Shard(cut[0]))
        else:
            placements.append(Replicate())
    return placements


def is_placed_apart(sharding: NamedSharding | None, parameter: Any) -> bool:
    """Whether state of the parameter's shape was on a mesh like its, with other placements."""
    placements = sharding and _as_saved(sharding, tuple(parameter.shape), parameter)
    return bool(placements) and placements != list(parameter.placements)


def is_factor(shape: Shape, parameter: torch.Tensor) -> bool:
    """Whether this is the shape of a reduction over some of the parameter's axes."""
    full = tuple(parameter.shape)
    if len(shape) == len(full):
        return all(n in (1, length) for n, length in zip(shape, full, strict=True))
    return bool(shape) and any(shape == full[:i] + full[i + 1 :] for i in range(len(full)))
