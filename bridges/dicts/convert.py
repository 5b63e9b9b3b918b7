"""`from_state_dict` and `to_state_dict`.

Both take this rank's dict or state apart into items, gather the items of all ranks, and move each
array to where the result has it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from statetree.extend import (
    TIMEOUT,
    Box,
    BoxSharding,
    Doc,
    Group,
    MismatchError,
    ModelState,
    OptimizerState,
    Path,
    Root,
    Shard,
    Spec,
    State,
    StateTreeError,
    as_local,
    rank_text,
    require_kind,
    resolve,
    transform,
    unwrap,
    walk,
)

from ..pytorch import flat
from ..pytorch.dtensors import is_dtensor_type
from ..pytorch.roles import elementwise_keys, is_elementwise
from ..pytorch.tensors import TENSOR
from . import models, optimizers, sharded
from .models import Groups, WrappedModel
from .transfer import GatheredItems, Items, collective, for_this_rank, is_dense

KINDS = {
    "plain": ("full", "named"),
    "fsdp1": ("full", "sharded", "local"),
    "fsdp2": ("full", "sharded"),
}


def from_state_dict(
    sd: Mapping[Any, Any] | None,
    model: nn.Module,
    optimizer: Any = None,
    *,
    timeout: float = TIMEOUT,
) -> ModelState | OptimizerState:
    """PyTorch's state dict of `model`, or of its optimizer, as state to save or restore from.

    The kind is detected: plain, or FSDP's full, sharded or local, or the optimizer dict that
    fairscale gathers. `optimizer` is needed only where parameters are keyed by a position that is
    not simply that in `model.parameters()`. Nothing is changed; the result may share memory with
    `sd`, and on each rank holds at least what `model` holds there.

    If the model spans several ranks, all of them call this, and an error is raised on all. A full
    dict may be on the first rank alone, with None or {} on the others, which then get only their
    shards. `timeout` is in seconds without progress.
    """
    wrapped = WrappedModel(model)
    ranks = wrapped.ranks()
    with collective(ranks, "from_state_dict", timeout) as call:
        kinds = _possible_kinds(wrapped, _resolved(sd, model), optimizer)
        kind = call.all_reduce([list(kinds)], partial(_common_kind, call.world.ranks))
        gathered = GatheredItems.gather(call, kinds[kind]() if kinds else {})
        if is_model := kind.endswith("model"):
            entries, meta = _nested(gathered.items)
            models.check(wrapped, entries, meta["versions"], f"{kind} dict")
        like = _counterparts(wrapped, gathered.items, is_model)

        def make(path: Path, spec: Spec) -> Any:
            return _empty_as(like[path], spec) if path in like else TENSOR.empty(spec)

        group = wrapped.process_group(ranks)
        entries, meta = _nested(gathered.redistribute(make, group, keep=True))
        if is_model:
            return ModelState(models.tied(wrapped, entries), meta, wrapped.state.notes)
        return OptimizerState(entries | {"state": Group(entries.get("state", {}))}, meta)


def _resolved(sd: Any, model: nn.Module) -> Any:
    if not isinstance(sd, Mapping | None):
        raise TypeError(
            f"Expected a state dict, or None on some ranks; found a {type(sd).__name__}."
        )
    if isinstance(sd, Root | State):  # lazy, from statetree.open
        return resolve({"model": sd}, {"model": model})["model"]
    return sd


def _possible_kinds(
    wrapped: WrappedModel, sd: Any, optimizer: Optimizer | None
) -> dict[str, Callable[[], Items]]:
    """Each kind that this rank's dict may be, with the function that gives its items."""
    if not sd:
        return {}
    if models.is_local(sd):
        _require_sharded(wrapped, "local")
        entries = models.from_local(wrapped, sd)
        return {"local model": partial(_model_items, wrapped, sd, entries)}
    plain = for_this_rank(dict(sd))
    leaves = [leaf for _, leaf in walk(plain) if sharded.is_sharded(leaf)]
    kind = "sharded" if leaves else "full"
    if leaves:
        _require_sharded(wrapped, kind)
    if optimizers.is_optimizer_dict(plain):
        read = partial(_shard, wrapped, leaves)
        found = optimizers.pairings(wrapped, transform(plain, read), optimizer)
        labels = {"whole": f"{kind} optimizer", "local": "local optimizer"}
        return {labels[key]: partial(paired.items, wrapped) for key, paired in found.items()}
    entries = {name: plain[key] for key, name in wrapped.names_of(plain).items()}
    entries = transform(entries, partial(_shard, wrapped, leaves))
    return {f"{kind} model": partial(_model_items, wrapped, sd, entries)}


def _model_items(wrapped: WrappedModel, sd: Any, entries: Mapping[Any, Any]) -> Items:
    items: Items = {(name,): value for name, value in entries.items()}
    return items | {(None, "versions"): models.read_versions(wrapped, sd)}


def _require_sharded(wrapped: WrappedModel, kind: str) -> None:
    if not wrapped.is_sharded:
        raise MismatchError(
            f"Found a {kind} state dict, but the {wrapped.class_name} is not sharded. Pass the "
            "sharded model that the dict was made from; the result then goes into any model, "
            "through to_state_dict or a checkpoint."
        )


def _shard(wrapped: WrappedModel, others: Sequence[Any], path: Path, leaf: Any) -> Any:
    """A leaf of a sharded dict as the core knows it, once it is sure to be this rank's."""
    if sharded.is_sharded_tensor(leaf):
        return sharded.from_sharded_tensor(leaf, wrapped.rows_mesh(path), "sharded", others)
    if is_dtensor_type(type(leaf)):
        sharded.check_dtensor(leaf, wrapped.rank_sets)
    return leaf


def _common_kind(ranks: Sequence[int], messages: list[list[Doc]]) -> str:
    given = {rank: kinds for rank, (kinds,) in zip(ranks, messages, strict=True) if kinds}
    if not given:
        raise ValueError(
            "No rank passed a state dict: all have None or {}."
            if len(ranks) > 1
            else "The state dict is None or {}. One that is on rank 0 alone is shared only "
            "through a model that spans the ranks, under DDP or FSDP."
        )
    first = next(iter(given.values()))
    common = [kind for kind in first if all(kind in kinds for kinds in given.values())]
    if not common:
        sides: dict[str, int] = {}
        for rank, kinds in given.items():
            sides[kinds[0]] = sides.get(kinds[0], 0) | 1 << rank
        said = " and ".join(f"a {kind} dict on {rank_text(who)}" for kind, who in sides.items())
        raise StateTreeError(f"Ranks passed different kinds of state dict: {said}.")
    if len(given) < len(ranks) and not common[0].startswith("full"):
        absent = sum(1 << rank for rank in ranks if rank not in given)
        raise StateTreeError(
            f"Found a {common[0]} dict, but none on {rank_text(absent)}. Every rank must pass its "
            "own; only a full dict may be on one rank alone."
        )
    return str(common[0])


def to_state_dict(
    flavor: str,
    state: Any,
    model: nn.Module,
    optimizer: Optimizer | None,
    kind: str,
    rank0_only: bool,
    timeout: float,
) -> Any:
    wrapped, state = WrappedModel(model), unwrap(state)
    leaves = walk(state) if isinstance(state, Mapping) else ()
    ranks = wrapped.ranks(leaf for _, leaf in leaves)
    with collective(ranks, "to_state_dict", timeout) as call:
        _check_arguments(wrapped, flavor, state, kind, rank0_only)
        if len(ranks) < 2 and getattr(state, "_elsewhere", None):
            raise ValueError(
                f"Other ranks hold part of this optimizer's state, but this {wrapped.class_name} "
                "spans no ranks. Pass the wrapped model, on all of them."
            )
        is_model = isinstance(state, ModelState) or not optimizers.is_optimizer_dict(state)
        items, groups = _items(wrapped, state, optimizer, is_model)
        gathered = GatheredItems.gather(call, items)
        only = call.world.ranks[0] if rank0_only else None
        dtypes = models.original_dtypes(wrapped) if is_model and flavor == "fsdp1" else {}
        like = _counterparts(wrapped, gathered.items, is_model)
        layout = DictLayout(wrapped, flavor, kind, like, only, call.world.rank)
        group = wrapped.process_group(ranks)
        entries, meta = _nested(gathered.redistribute(layout.make, group, keep=False))
        # A bare model spans no ranks, so there it is the job's rank 0 that is meant.
        if rank0_only and call.world.rank != (only if ranks else 0):
            return None
        if not is_model:
            return _optimizer_dict(layout, entries, meta, groups, optimizer)
        entries = models.tied(wrapped, entries)
        entries = {name: layout.finish((name,), value) for name, value in entries.items()}
        for name in dtypes.keys() & entries.keys():
            entries[name] = entries[name].to(dtypes[name])
        if kind == "local":
            entries = models.to_local(wrapped, entries)
        else:
            entries = {layout.keys.get(name, name): value for name, value in entries.items()}
        return models.with_versions(wrapped, entries, meta["versions"])


def _check_arguments(
    wrapped: WrappedModel, flavor: str, state: Any, kind: str, rank0_only: bool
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
        fits = any(not flat.is_fairscale(unit.wrapper) for unit in wrapped.units)
    else:
        fits = any(is_dtensor_type(type(one.leaf)) for one in wrapped.state.members.values())
    if not fits:
        raise ValueError(
            f"A {kind} {flavor} state dict needs a model under {flavor.upper()}, and this "
            f'{wrapped.class_name} is not. Pass the wrapped model, or kind="full".'
        )


def _items(
    wrapped: WrappedModel, state: Any, optimizer: Optimizer | None, is_model: bool
) -> tuple[Items, Groups]:
    meta, entries = getattr(state, "meta", {}), for_this_rank(dict(state))
    if is_model:
        items = _model_items(wrapped, state, entries)
        models.check(wrapped, entries, items[None, "versions"], "state")
        return items, []
    groups, by_name = optimizers.pair_state(wrapped, entries, optimizer)
    items = {("state", name): entry for name, entry in by_name.items() if entry}
    items |= {(key,): value for key, value in entries.items() if key != "state"}
    return items | ({(None, "everywhere"): True} if meta.get("everywhere") else {}), groups


@dataclass(frozen=True)
class DictLayout:
    """Where a kind of dict has its arrays.

    `like` has the model's tensor for each array that follows one. If `only` is a rank, no other
    gets anything.
    """

    wrapped: WrappedModel
    flavor: str
    kind: str
    like: Mapping[Path, Any]
    only: int | None
    rank: int

    @property
    def keys(self) -> Mapping[str, str]:
        """FSDP2's dicts, as torch.distributed.checkpoint makes them, have canonical names."""
        return {} if self.flavor == "fsdp2" else self.wrapped.live.keys

    def _unit(self, path: Path) -> flat.Unit | None:
        """The unit over whose ranks a sharded dict of FSDP1 cuts the array at `path`, if any."""
        part = self.wrapped.part(path[:2][-1]) if path in self.like else None
        is_cut = part and part.unit.mesh and (self.flavor, self.kind) == ("fsdp1", "sharded")
        return part.unit if part and is_cut else None

    def make(self, path: Path, spec: Spec) -> Any:
        if self.only is not None:
            # Flat, because even a 0-d array then has an empty part on the other ranks.
            on_one_rank = BoxSharding({self.only: [Box.whole((spec.size,))]}, flat=True)
            data = TENSOR.empty(Spec((spec.size if self.rank == self.only else 0,), spec.dtype))
            return Shard(data, spec.shape, 0, sharding=on_one_rank)
        if (unit := self._unit(path)) and unit.mesh:
            sharding, box = sharded.rows(unit.mesh, spec.shape)
            data = TENSOR.empty(Spec(box.shape, spec.dtype), unit.shard)
            return Shard(data, spec.shape, box.offset, sharding=sharding)
        if path in self.like and self.kind in ("sharded", "local"):
            return _empty_as(self.like[path], spec)
        return TENSOR.empty(spec)

    def finish(self, root: Path, item: Any) -> Any:
        """`item` with PyTorch's own type for each array that `make` gave."""

        def change(path: Path, leaf: Any) -> Any:
            if self.only is not None and isinstance(leaf, Shard):
                return leaf.data.view(leaf.shape)
            return sharded.to_fsdp1(leaf, unit) if (unit := self._unit(path)) else leaf

        return transform(item, change, path=root)


def _optimizer_dict(
    layout: DictLayout,
    entries: dict[str, Any],
    meta: Mapping[str, Any],
    groups: Groups,
    optimizer: Optimizer | None,
) -> dict[str, Any]:
    wrapped, state = layout.wrapped, entries.pop("state", {})
    if layout.flavor == "fsdp1":
        like = dict(layout.like)
        layout = replace(layout, like=like)

        def zeros(path: Path, other: Any) -> Any:
            like[path] = wrapped.state.members[str(path[1])].leaf
            leaf = layout.make(path, Spec(like[path].shape, other.dtype))
            for _, data in as_local(leaf).parts:
                data.zero_()
            return leaf

        optimizers.share_flat_state(groups, state, zeros)
    state = {name: layout.finish(("state", name), entry) for name, entry in state.items()}
    entries = layout.finish((), entries)
    if layout.kind == "local":
        everywhere = meta.get("everywhere", False)
        entry = partial(optimizers.local_entry, state, everywhere)
        state, params = optimizers.by_position(groups, entry)
    elif (layout.flavor, layout.kind) == ("plain", "full"):
        groups = [[[one] for one in wrapped.unflattened(group)] for group in groups]
        state, params = optimizers.by_position(groups, lambda n: state.get(n[0].name))
    else:
        keys = layout.keys if layout.flavor == "fsdp1" else {}
        state, params = optimizers.by_name(groups, state, keys)
    listed = [
        group | {"params": p} for group, p in zip(entries["param_groups"], params, strict=True)
    ]
    for group, live in zip(listed, getattr(optimizer, "param_groups", ()), strict=False):
        if len(live.get("param_names", ())) == len(group["params"]) > 0:
            group["param_names"] = list(live["param_names"])
    return {"state": state | entries.pop("other", {}), **entries, "param_groups": listed}


def _nested(items: Items) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The entries and the meta of a state. The path of an item of the meta begins with None."""
    entries: dict[Any, Any] = {}
    for (first, *rest), item in items.items():
        if rest:
            entries.setdefault(first, {})[rest[0]] = item
        else:
            entries[first] = item
    return entries, entries.pop(None, {})


def _counterparts(wrapped: WrappedModel, items: Items, is_model: bool) -> dict[Path, Any]:
    """For the path of each array that is sharded like a tensor of the model, that tensor."""
    members = wrapped.state.members
    if is_model:
        return {(name,): member.leaf for name, member in members.items()}
    state: Mapping[Any, Any] = _nested(items)[0].get("state", {})
    ours = {name: members[name].leaf for name in state if name in members}
    cut = elementwise_keys((ours[n].shape, state[n]) for n in ours if wrapped.part(n))
    return {
        ("state", name, *key): like
        for name, like in ours.items()
        for key, leaf in walk(state[name])
        if is_dense(leaf)
        and (key in cut if wrapped.part(name) else is_elementwise(key, leaf.shape, like.shape))
    }


def _empty_as(like: Any, spec: Spec) -> Any:
    """A new array of the dtype of `spec`, placed as `like` is."""
    if isinstance(like, Shard):
        return like.with_data(_empty_as(like.data, Spec(like.data.shape, spec.dtype)))
    return require_kind(like).empty(spec, like)
