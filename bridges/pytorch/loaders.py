"""torchdata's `StatefulDataLoader`, saved and resumed without a stray random number.

Its own `state_dict` starts an epoch if none has begun, and the iterator that resumes an epoch
draws a seed that the uninterrupted run never drew. Either would change every later dropout mask.

Its position is counted for one rank, so it means another place in the data at another
data-parallel size: see `positions.py`.
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from statetree.extend import Live, LiveObject, Matcher, ObjectState, dp_keys

from . import positions
from .process import world

_GENERATORS = "generators"  # our key beside the loader's own
_WAYS_OUT = 'use PerRank(loader, resize="keep") to start its epoch again, or give it a function'


def is_loader(obj: object) -> bool:
    # Not `isinstance`: accelerate's adapter claims its loader's class, and has a state of its own.
    return issubclass(type(obj), _loader_class() or ())


def _loader_class() -> Any:
    return getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)


def open_loader(loader: Any) -> Live:
    if loader._iterator is None and type(loader).state_dict is _loader_class().state_dict:
        state = dict(loader.next_iter_state or {})
    else:
        with torch.random.fork_rng(devices=[]):  # a subclass's state can only be asked for
            state = dict(loader.state_dict())
    # Once an epoch has begun, the loader's own state has that of its sampler.
    owners = ("loader",) if state else ("loader", "sampler")
    state[_GENERATORS] = {
        name: generator.get_state()
        for name, generator in _generators(loader).items()
        if name in owners
    }
    return _Loader(loader, state)


class _Loader(LiveObject):
    lends_arrays = True

    def __init__(self, loader: Any, state: dict[str, Any]) -> None:
        meta: dict[str, Any] = {"class": type(loader).__name__}
        if not dp_keys(state):  # such keys say whose state they hold
            ranks = world(None)
            meta["world_size"] = len(ranks.ranks) if ranks else 1
            meta["sampler"] = positions.describe(loader)
        super().__init__(state, meta, partial(_put, loader))
        self._loader = loader

    def resized(self, matcher: Matcher, saved: ObjectState) -> ObjectState | str:
        if "class" not in saved.meta and positions.ENDED in saved:  # from another library's file
            saved = ObjectState(saved, saved.meta | {"class": self.state.meta["class"]})
        if matcher.chosen_by == "resize" or dp_keys(saved) or saved.keys() <= {_GENERATORS}:
            return saved
        then, now = saved.meta.get("sampler"), self.state.meta.get("sampler")
        ranks = saved.meta.get("world_size", matcher.saved_world_size)
        is_same_world = bool(matcher.chosen_by) or ranks is None or matcher.is_world_size(ranks)
        if then and now:
            is_same_size = then["replicas"] == now["replicas"]
            if is_same_size and is_same_world:
                return saved
            if is_same_size and not positions.differs_by_rank(saved):
                return saved
            if (state := positions.moved(self._loader, saved, then)) is not None:
                if not positions.differs_by_rank(generators := saved.get(_GENERATORS, {})):
                    state[_GENERATORS] = generators
                return saved.with_children(state)
            if is_same_size or positions.has_ended(saved):
                return saved  # what differs by rank is reported as for any object
            return (
                f"saved at a data-parallel size of {then['replicas']}, which is {now['replicas']} "
                f"now, and this loader's place in the data cannot be carried over; {_WAYS_OUT}"
            )
        if is_same_world or (now and now["replicas"] == ranks) or positions.has_ended(saved):
            return saved
        why = f"saved in an epoch by {ranks} ranks, and its place in the data is not known for "
        why += str(matcher.positions[-1][1])
        if "world_size" not in saved.meta:
            return f"{why}; skip it, to start its epoch again"
        group = "If only tensor or pipeline parallelism changes, use PerRank(loader, group=...)"
        return f"{why}; {_WAYS_OUT}. {group} to save and to restore"


def _generators(loader: Any) -> dict[str, torch.Generator]:
    found = {"loader": loader.generator, "sampler": getattr(loader.sampler, "generator", None)}
    return {name: g for name, g in found.items() if isinstance(g, torch.Generator)}


def _put(loader: Any, saved: Mapping[str, Any]) -> Any:
    state = dict(saved)
    generators = state.pop(_GENERATORS, {})
    for name, generator in _generators(loader).items():
        if name in generators:
            generator.set_state(generators[name])
    loader.next_iter_state = None
    loader.load_state_dict(state)
    vars(loader).pop("_get_iterator", None)
    if loader.next_iter_state is not None:
        # The iterator cannot be made now: the caller may have yet to call `sampler.set_epoch`.
        loader._get_iterator = partial(_resume, loader, "loader" in generators)
    return loader


def _resume(loader: Any, keep_generator: bool) -> Any:
    """Make the one iterator that resumes an epoch, and leave the generators as they were."""
    del loader._get_iterator
    generator = loader.generator if keep_generator else None
    before = generator and generator.get_state()
    with torch.random.fork_rng(devices=[]):
        iterator = loader._get_iterator()
    if generator is not None:
        generator.set_state(before)
    if iterator._finished and hasattr(loader.sampler, "next_yielded"):
        loader.sampler.next_yielded = None  # or StatefulDistributedSampler skips the next epoch
    return iterator
