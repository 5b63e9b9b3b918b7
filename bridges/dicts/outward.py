"""`to_state_dict`: check the state against the model, move it where the dict has it, and key it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from statetree.extend import (
    Box,
    BoxSharding,
    ModelState,
    Path,
    Shard,
    Spec,
    as_local,
    transform,
    unwrap,
    walk,
)

from ..pytorch import flat_units
from ..pytorch.dtensors import is_dtensor_type
from ..pytorch.tensors import TENSOR
from . import models, optimizers_in, optimizers_out, sharded
from .entries import counterparts, nested
from .subject import Groups, Subject, collective, empty_as
from .transfer import Items, Pool, for_this_rank

KINDS = {
    "plain": ("full", "named"),
    "fsdp1": ("full", "sharded", "local"),
    "fsdp2": ("full", "sharded"),
}


def to_state_dict(
    flavor: str,
    state: Any,
    model: nn.Module,
    optimizer: Any,
    kind: str,
    rank0_only: bool,
    timeout: float,
) -> Any:
    subject, state = Subject(model), unwrap(state)
    leaves = walk(state) if isinstance(state, Mapping) else ()
    ranks = subject.ranks(leaf for _, leaf in leaves)
    with collective(ranks, "to_state_dict", timeout) as call:
        _check_arguments(subject, flavor, state, kind, rank0_only)
        if len(ranks) < 2 and getattr(state, "_elsewhere", None):
            raise ValueError(
                f"Other ranks hold part of this optimizer's state, but this {subject.kind} spans "
                "no ranks. Pass the wrapped model, on all of them."
            )
        is_model = isinstance(state, ModelState) or not optimizers_in.is_optimizer_dict(state)
        items, groups = _items(subject, state, optimizer, is_model)
        pool = Pool.of(call, items)
        only = call.world.ranks[0] if rank0_only else None
        dtypes = models.original_dtypes(subject) if is_model and flavor == "fsdp1" else {}
        like = counterparts(subject, pool.items, is_model)
        layout = Layout(subject, flavor, kind, like, only, call.world.rank)
        entries, meta = nested(pool.arrange(layout.make, subject.process_group(ranks), keep=False))
        # A bare model spans no ranks, so there it is the job's rank 0 that is meant.
        if rank0_only and call.world.rank != (only if ranks else 0):
            return None
        if not is_model:
            return _optimizer_dict(layout, entries, meta, groups, optimizer)
        entries = models.tied(subject, entries)
        entries = {name: layout.finish((name,), value) for name, value in entries.items()}
        for name in dtypes.keys() & entries.keys():
            entries[name] = entries[name].to(dtypes[name])
        if kind == "local":
            entries = models.to_local(subject, entries)
        else:
            entries = {layout.keys.get(name, name): value for name, value in entries.items()}
        return models.with_versions(subject, entries, meta["versions"])


def _check_arguments(
    subject: Subject, flavor: str, state: Any, kind: str, rank0_only: bool
) -> None:
    if kind not in KINDS[flavor]:
        kinds = " or ".join(f'"{known}"' for known in KINDS[flavor])
        raise ValueError(f"The kind of a {flavor} state dict is {kinds}, not {kind!r}.")
    if not isinstance(state, Mapping):
        raise TypeError(
            f"Expected a ModelState or an OptimizerState, and found a {type(state).__name__}. "
            "statetree.capture, statetree.open and from_state_dict give them."
        )
    if kind not in ("sharded", "local"):
        return
    if rank0_only:
        raise ValueError(f"Every rank has its own {kind} state dict, so rank0_only cannot apply.")
    if flavor == "fsdp1":
        fits = any(not flat_units.is_fairscale(unit.wrapper) for unit in subject.units)
    else:
        fits = any(is_dtensor_type(type(m.leaf)) for m in subject.state.members.values())
    if not fits:
        raise ValueError(
            f"A {kind} {flavor} state dict needs a model under {flavor.upper()}, and this "
            f'{subject.kind} is not. Pass the wrapped model, or kind="full".'
        )


def _items(subject: Subject, state: Any, optimizer: Any, is_model: bool) -> tuple[Items, Groups]:
    meta, entries = getattr(state, "meta", {}), for_this_rank(dict(state))
    items: Items
    if is_model:
        versions = models.read_versions(subject, state)
        models.check(subject, entries, versions, "state")
        items = {(name,): value for name, value in entries.items()}
        return items | {(None, "versions"): versions}, []
    groups, by_name = optimizers_out.fitted(subject, entries, optimizer)
    items = {("state", name): entry for name, entry in by_name.items() if entry}
    items |= {(key,): value for key, value in entries.items() if key != "state"}
    return items | ({(None, "everywhere"): True} if meta.get("everywhere") else {}), groups


@dataclass(frozen=True)
class Layout:
    """Where a kind of dict has its arrays.

    `like` has the model's tensor for each array that follows one. If `only` is a rank, no other
    gets anything.
    """

    subject: Subject
    flavor: str
    kind: str
    like: Mapping[Path, Any]
    only: int | None
    rank: int

    @property
    def keys(self) -> Mapping[str, str]:
        """FSDP2's dicts, as torch.distributed.checkpoint makes them, have canonical names."""
        return {} if self.flavor == "fsdp2" else self.subject.live.keys

    def _unit(self, path: Path) -> Any:
        """The unit over whose ranks a sharded dict of FSDP1 cuts the array at `path`, if any."""
        part = self.subject.part(path[:2][-1]) if path in self.like else None
        is_cut = part and part.unit.mesh and (self.flavor, self.kind) == ("fsdp1", "sharded")
        return part.unit if part and is_cut else None

    def make(self, path: Path, spec: Spec) -> Any:
        if self.only not in (None, self.rank):
            # Flat, because even a 0-d array then has an empty part.
            nothing = TENSOR.empty(Spec((0,), spec.dtype))
            return Shard(nothing, spec.shape, 0, sharding=self._on_one_rank(spec))
        if self.only is not None:
            whole = TENSOR.empty(Spec((spec.size,), spec.dtype))
            return Shard(whole, spec.shape, 0, sharding=self._on_one_rank(spec))
        if unit := self._unit(path):
            sharding, box = sharded.rows(unit.mesh, spec.shape)
            data = TENSOR.empty(Spec(box.shape, spec.dtype), unit.shard)
            return Shard(data, spec.shape, box.offset, sharding=sharding)
        if path in self.like and self.kind in ("sharded", "local"):
            return empty_as(self.like[path], spec)
        return TENSOR.empty(spec)

    def _on_one_rank(self, spec: Spec) -> BoxSharding:
        assert self.only is not None
        return BoxSharding({self.only: [Box.whole((spec.size,))]}, flat=True)

    def finish(self, root: Path, item: Any) -> Any:
        """`item` with PyTorch's own type for each array that `make` gave."""

        def change(path: Path, leaf: Any) -> Any:
            if self.only is not None and isinstance(leaf, Shard):
                return leaf.data.view(leaf.shape)
            return sharded.to_fsdp1(leaf, unit) if (unit := self._unit(path)) else leaf

        return transform(item, change, path=root)


def _optimizer_dict(
    layout: Layout, entries: dict[str, Any], meta: Mapping[str, Any], groups: Groups, optimizer: Any
) -> dict[str, Any]:
    subject, state = layout.subject, entries.pop("state", {})
    if layout.flavor == "fsdp1":
        like = dict(layout.like)
        layout = replace(layout, like=like)

        def zeros(path: Path, other: Any) -> Any:
            like[path] = subject.state.members[str(path[1])].leaf
            leaf = layout.make(path, Spec(like[path].shape, other.dtype))
            for _, data in as_local(leaf).parts:
                data.zero_()
            return leaf

        optimizers_out.share(groups, state, zeros)
    state = {name: layout.finish(("state", name), entry) for name, entry in state.items()}
    entries = layout.finish((), entries)
    if layout.kind == "local":
        everywhere = meta.get("everywhere", False)
        entry = partial(optimizers_out.local_entry, state, everywhere)
        state, params = optimizers_out.by_position(groups, entry)
    elif (layout.flavor, layout.kind) == ("plain", "full"):
        groups = [[[one] for one in subject.unflattened(group)] for group in groups]
        state, params = optimizers_out.by_position(groups, lambda n: state.get(n[0].names[0]))
    else:
        keys = layout.keys if layout.flavor == "fsdp1" else {}
        state, params = optimizers_out.by_name(groups, state, keys)
    listed = [
        group | {"params": p} for group, p in zip(entries["param_groups"], params, strict=True)
    ]
    for group, live in zip(listed, getattr(optimizer, "param_groups", ()), strict=False):
        if len(live.get("param_names", ())) == len(group["params"]) > 0:
            group["param_names"] = list(live["param_names"])
    return {"state": state | entries.pop("other", {}), **entries, "param_groups": listed}
