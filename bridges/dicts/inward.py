"""`from_state_dict`: read this rank's dict, agree on its kind, and bring each rank its shards."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from statetree.extend import (
    TIMEOUT,
    Doc,
    Group,
    MismatchError,
    ModelState,
    OptimizerState,
    Path,
    Root,
    Spec,
    State,
    StateTreeError,
    rank_text,
    resolve,
    transform,
    walk,
)

from ..pytorch.dtensors import is_dtensor_type
from ..pytorch.tensors import TENSOR
from . import models, optimizers_in, sharded
from .entries import counterparts, nested
from .subject import Subject, collective, empty_as
from .transfer import Items, Pool, for_this_rank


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
    subject = Subject(model)
    ranks = subject.ranks()
    with collective(ranks, "from_state_dict", timeout) as call:
        readings = _readings(subject, _resolved(sd, model), optimizer)
        kind = call.all_reduce([list(readings)], partial(_common_kind, call.world.ranks))
        pool = Pool.of(call, readings[kind]() if readings else {})
        if is_model := kind.endswith("model"):
            entries, meta = nested(pool.items)
            models.check(subject, entries, meta["versions"], f"{kind} dict")
        like = counterparts(subject, pool.items, is_model)

        def make(path: Path, spec: Spec) -> Any:
            return empty_as(like[path], spec) if path in like else TENSOR.empty(spec)

        entries, meta = nested(pool.arrange(make, subject.process_group(ranks), keep=True))
        if is_model:
            return ModelState(models.tied(subject, entries), meta, subject.state.notes)
        return OptimizerState(entries | {"state": Group(entries.get("state", {}))}, meta)


def _resolved(sd: Any, model: nn.Module) -> Any:
    if not isinstance(sd, Mapping | None):
        raise TypeError(
            f"Expected a state dict, or None on some ranks; found a {type(sd).__name__}."
        )
    if isinstance(sd, Root | State):  # lazy, from statetree.open
        return resolve({"model": sd}, {"model": model})["model"]
    return sd


def _readings(subject: Subject, sd: Any, optimizer: Any) -> dict[str, Any]:
    """Each kind that this rank's dict may be, with the function that gives its items."""
    if not sd:
        return {}
    if models.is_local(sd):
        _require_sharded(subject, "local")
        entries = models.from_local(subject, sd)
        return {"local model": partial(_model_items, subject, sd, entries)}
    plain = for_this_rank(dict(sd))
    leaves = [leaf for _, leaf in walk(plain) if sharded.is_sharded(leaf)]
    kind = "sharded" if leaves else "full"
    if leaves:
        _require_sharded(subject, kind)
    if optimizers_in.is_optimizer_dict(plain):
        read = partial(_shard, subject, leaves)
        found = optimizers_in.readings(subject, transform(plain, read), optimizer)
        kinds = {"whole": f"{kind} optimizer", "local": "local optimizer"}
        return {kinds[key]: partial(reading.items, subject) for key, reading in found.items()}
    entries = {name: plain[key] for key, name in subject.names_of(plain).items()}
    entries = transform(entries, partial(_shard, subject, leaves))
    return {f"{kind} model": partial(_model_items, subject, sd, entries)}


def _model_items(subject: Subject, sd: Any, entries: Mapping[Any, Any]) -> Items:
    items: Items = {(name,): value for name, value in entries.items()}
    return items | {(None, "versions"): models.read_versions(subject, sd)}


def _require_sharded(subject: Subject, kind: str) -> None:
    if not subject.is_sharded:
        raise MismatchError(
            f"Found a {kind} state dict, but the {subject.kind} is not sharded. Pass the sharded "
            "model that the dict was made from; the result then goes into any model, through "
            "to_state_dict or a checkpoint."
        )


def _shard(subject: Subject, others: Sequence[Any], path: Path, leaf: Any) -> Any:
    """A leaf of a sharded dict as the core knows it, once it is sure to be this rank's."""
    if sharded.is_sharded_tensor(leaf):
        return sharded.from_sharded_tensor(leaf, subject.rows_mesh(path), "sharded", others)
    if is_dtensor_type(type(leaf)):
        sharded.check_dtensor(leaf, subject.rank_sets)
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
