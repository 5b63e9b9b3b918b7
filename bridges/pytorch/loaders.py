"""torchdata's `StatefulDataLoader`, saved and resumed without a stray random number.

Its own `state_dict` starts an epoch if none has begun, and the iterator that resumes an epoch
draws a seed that the uninterrupted run never drew. Either would change every later dropout mask.
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from statetree.extend import Live, in_place

_GENERATORS = "generators"  # our key beside the loader's own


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
    return in_place(loader, state, partial(_put, loader))


def _generators(loader: Any) -> dict[str, torch.Generator]:
    found = {"loader": loader.generator, "sampler": getattr(loader.sampler, "generator", None)}
    return {name: g for name, g in found.items() if isinstance(g, torch.Generator)}


def _put(loader: Any, saved: Mapping[str, Any]) -> None:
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
