"""Carries a `StatefulDataLoader`'s position over to another data-parallel size.

A `DistributedSampler` deals one list of samples out to the ranks in turn. So once every rank has
taken k samples, the first k * replicas of that list are done, and a run of any size can go on from
the last of its own global batches that lies inside them.

This is the one place that knows the layout of torchdata's state.
"""

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from statetree.extend import ByRank, is_stateful, walk

ENDED = "_iterator_finished"
_ORDER = ("length", "shuffle", "seed")  # these and the epoch decide the list of samples


def describe(loader: Any) -> dict[str, Any] | None:
    """What a checkpoint notes of the loader's sampler, if that knows a data-parallel size."""
    sampler, batch = _sampler(loader)
    replicas = getattr(sampler, "num_replicas", None)
    if type(replicas) is not int:
        return None
    if not _is_understood(loader):
        return {"replicas": replicas}
    order = len(sampler.dataset), bool(sampler.shuffle), int(sampler.seed)
    drops_last = loader.batch_sampler is not None and loader.batch_sampler.drop_last
    end = len(sampler) - (len(sampler) % batch if drops_last else 0)
    return {
        "replicas": replicas,
        "batch": batch,
        "end": end,
        **dict(zip(_ORDER, order, strict=True)),
    }


def _sampler(loader: Any) -> tuple[Any, int]:
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler, 1
    return getattr(batches, "sampler", batches), getattr(batches, "batch_size", 1)


def _is_understood(loader: Any) -> bool:
    """Whether no code but torch's and torchdata's decides the order, or keeps any state."""
    package = sys.modules["torchdata.stateful_dataloader"]
    ours, stock = package.sampler, package.StatefulDataLoader
    samplers = DistributedSampler.__iter__, ours.StatefulDistributedSampler.__iter__
    sampler, batches = _sampler(loader)[0], loader.batch_sampler
    return (
        getattr(type(sampler), "__iter__", None) in samplers
        and getattr(type(sampler), "state_dict", None)
        in (None, ours.StatefulDistributedSampler.state_dict)
        and (batches is None or type(batches) in (BatchSampler, ours.BatchSampler))
        and type(loader).state_dict is stock.state_dict
        and not is_stateful(loader.dataset)
        and (getattr(loader, "in_order", True) or not loader.num_workers)
    )


def differs_by_rank(saved: Any) -> bool:
    return any(type(node) is ByRank for _, node in walk(saved, lambda x: type(x) is ByRank))


def has_ended(saved: Mapping[str, Any]) -> bool:
    return saved.get(ENDED) is True


def moved(loader: Any, saved: Mapping[str, Any], then: Mapping[str, Any]) -> dict[str, Any] | None:
    """The state in which `loader` goes on where the saved ones stopped; None if that is unknown.

    `then` is what `describe` said of those.
    """
    now = describe(loader) or {}
    if not all(key in then and key in now and then[key] == now[key] for key in _ORDER):
        return None
    if has_ended(saved):
        return {}
    if (taken := _samples_taken(saved, then["batch"])) is None:
        return None
    if taken >= then["end"]:
        return _state_at(loader, len(loader), now["end"])
    batches = min(taken * then["replicas"] // (now["replicas"] * now["batch"]), len(loader))
    return _state_at(loader, batches, min(batches * now["batch"], now["end"]))


def _samples_taken(saved: Mapping[str, Any], batch: int) -> int | None:
    """By each rank in this epoch; None if the ranks were at different positions."""
    try:
        main = saved["_snapshot"]["_main_snapshot"] if "_snapshot" in saved else saved
        later, inner = saved.get("_steps_since_snapshot", 0), main["_sampler_iter_state"]
        taken = inner["samples_yielded"] if inner else main["_sampler_iter_yielded"] * batch
        return int(taken + later * batch)
    except (KeyError, TypeError):  # a `ByRank` stands in the way
        return None


def _state_at(loader: Any, batches: int, samples: int) -> dict[str, Any]:
    """What `loader.state_dict()` would give after so many batches."""
    sampler = _sampler(loader)[0]
    own = {"yielded": samples} if is_stateful(sampler) else None
    inner = {"samples_yielded": samples} | ({"sampler_state": own} if own else {})
    is_torchdatas = type(loader.batch_sampler) not in (type(None), BatchSampler)
    main = {
        "_index_sampler_state": own if loader.batch_sampler is None else None,
        "_sampler_iter_state": inner if is_torchdatas else None,
        "_sampler_iter_yielded": batches,
        "_IterableDataset_len_called": None,
        "_shared_seed": None,
    }
    if not loader.num_workers:
        rest = {"_num_yielded": batches, "fetcher_state": None, "dataset_state": None}
        return main | rest | {"_iterator_finished": False}
    # The workers need a seed that differs by rank, and no generator of the run may be drawn from.
    seed = random.Random(f"{torch.initial_seed()} {sampler.rank} {samples}").getrandbits(62)
    snapshot = {
        "_snapshot_step": batches,
        "_last_yielded_worker_id": (batches - 1) % loader.num_workers,
        "_main_snapshot": main | {"_num_workers": loader.num_workers, "_base_seed": seed},
        "_worker_snapshots": {},
    }
    return {"_snapshot": snapshot, "_steps_since_snapshot": 0, "_iterator_finished": False}
