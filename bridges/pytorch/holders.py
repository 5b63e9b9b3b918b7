"""Objects that hold tensors in a form of their own, and so are saved as their `state_dict` is.

Among them are optimizers such as Lookahead, whose state dict is not PyTorch's. What this adds to
the core's handling of any object is that their tensors come back placed as they were.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from statetree.extend import (
    ABSENT,
    Allocate,
    LiveObject,
    Matcher,
    ModelState,
    ObjectState,
    Owners,
    Path,
    Step,
    as_source,
    fill_made,
    is_stateful,
    local,
)

from ..layouts import PARTIAL
from . import partials, placing
from .contents import family, place_steps, staying_linked, without_casts
from .dtensors import is_dtensor_type
from .placing import Placer


def is_optimizer_like(obj: Any) -> bool:
    """A wrapper need not be a subclass of `Optimizer`."""
    has_groups = hasattr(type(obj), "param_groups") or "param_groups" in getattr(
        obj, "__dict__", ()
    )
    return has_groups and is_stateful(obj)


def may_hold_dtensors(obj: Any) -> bool:
    return "torch.distributed.tensor" in sys.modules and dist.is_initialized() and is_stateful(obj)


def allocator(
    matcher: Matcher, placer: Placer, meta: Any, live: Any, is_unsharded: bool = False
) -> Allocate:
    """For arrays that belong to no known parameter. `meta` has their layouts."""
    current = dict(placing.arrays(live, placer.path))

    def allocate(leaf: Any, path: Path) -> Step | None:
        if PARTIAL in path:
            return None
        layout = placer.layout(leaf, meta, path[len(placer.path) :])
        with torch.inference_mode(False):
            old = current.get(path, ABSENT)
            target = placer.loose(as_source(leaf, path), layout, old, is_unsharded)
        if target is None:
            return None
        return fill_made(matcher, target, leaf, path, False, id(placer))

    return allocate


def _load(obj: Any, state: Any) -> Any:
    obj.load_state_dict(state)
    return obj


class Holder(LiveObject):
    """Any object with a state dict. A DTensor that it has not made yet goes on the models' mesh."""

    lends_arrays = True

    def __init__(self, obj: Any, owners: Owners) -> None:
        super().__init__(obj.state_dict(), {"class": type(obj).__name__}, partial(_load, obj))
        self.owners = owners

    def allocator(self, matcher: Matcher, saved: ObjectState, path: Path) -> Allocate | None:
        tensors = [leaf for _, leaf in placing.arrays(self.state)]
        known = {id(leaf) for leaf in tensors}
        for _, owner in self.owners():
            held = owner.values() if isinstance(owner, ModelState) else [owner]
            tensors += [leaf for leaf in held if id(leaf) not in known]
        placer = Placer(tensors, saved, path, is_ours=True)
        if not placer.sharded:
            return None
        allocate, current = (
            allocator(matcher, placer, {}, {}),
            dict(placing.arrays(self.state, path)),
        )
        return lambda leaf, at: None if at in current else allocate(leaf, at)


class WholeOptimizer(LiveObject):
    """An optimizer whose state dict `own` cannot be keyed by parameter name."""

    lends_arrays = True

    def __init__(self, optimizer: Any, own: Any) -> None:
        self.optimizer = optimizer
        groups = (g for each in family(optimizer) for g in getattr(each, "param_groups", ()))
        self.parameters: list[torch.Tensor] = [p for g in groups for p in g.get("params", ())]
        self.sharded = [p for p in self.parameters if is_dtensor_type(type(p))]
        self.copies = offloaded_copies(optimizer, self.parameters)
        meta = {
            "class": type(optimizer).__name__,
            "dtypes": sorted({str(p.dtype).removeprefix("torch.") for p in self.parameters}),
        }
        own = partials.take_apart(own) if self.sharded else own
        super().__init__(own, meta | {"sharded": bool(self.sharded)}, partial(_load, optimizer))
        found = ((at, local(leaf), None) for at, leaf in placing.arrays(self.state))
        is_alone = not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        self.state.meta |= placing.as_tables(placing.layouts_of(found, with_views=is_alone))

    def allocator(self, matcher: Matcher, saved: ObjectState, path: Path) -> Allocate | None:
        placer = Placer(self.parameters, saved, path, is_ours="class" in saved.meta)
        partials.check(matcher, saved, path, self.sharded)
        is_unsharded = bool(self.sharded) and not (
            saved.meta.get("sharded") or placer.had_dtensors or placer.differs_by_rank
        )
        return allocator(matcher, placer, saved.meta, self.state, is_unsharded)

    def put(self, state: ObjectState) -> Any:
        # PyTorch's casts are wanted if the parameters may have had other dtypes.
        is_exact = state.meta.get("dtypes") == self.state.meta["dtypes"]
        with staying_linked(self.optimizer):
            with without_casts(self.optimizer) if is_exact else nullcontext():
                super().put(partials.join(state, self.sharded))
        place_steps(self.optimizer)
        return self.optimizer

    def after_restore(self) -> None:
        refresh(self.copies)


class Copy(NamedTuple):
    """What an optimizer steps in place of `weight`, and its version before the restore."""

    weight: torch.Tensor
    stepped: torch.Tensor
    version: int


def offloaded_copies(optimizer: object, stepped: Sequence[torch.Tensor]) -> list[Copy]:
    """An optimizer that offloads steps a copy of each weight, which its state dict leaves out.

    It is known by its dict from the weights to those copies. One in another dtype is a master
    weight, and so state of its own.
    """
    known = set(map(id, stepped))
    return [
        Copy(weight, copy, copy._version)
        for each in family(optimizer)
        for held in getattr(each, "__dict__", {}).values()
        for weight, copy in (held.items() if type(held) is dict else ())
        if id(copy) in known and isinstance(weight, torch.nn.Parameter) and id(weight) not in known
        if (copy.shape, copy.dtype) == (weight.shape, weight.dtype)
    ]


@torch.no_grad()
def refresh(copies: Sequence[Copy]) -> None:
    """Give the restored weights to those copies that the optimizer's own loader has left alone."""
    for weight, stepped, version in copies:
        if stepped._version == version and not weight.is_meta:
            stepped.copy_(weight)
