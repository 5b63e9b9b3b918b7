"""Save and restore under one sharding: every library on one state, world size and storage.

"S3" is SeaweedFS on loopback, behind a proxy that adds 20 ms to each request. The server takes
about half of the two cores' time, and it gzips some of DCP's objects, which costs DCP about a
tenth. DCP goes through s3fs; the other peers are not set up for S3.
"""

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.ranks import on_ranks
from tests.s3 import Proxy, Server

from . import measure, report
from .measure import Sample, Samples
from .peers import PEERS, Peer
from .report import OURS, Target, peak, ratio
from .states import TITLES, WORK, build, checksum, local

LATENCY = 0.02
PACKED = "statetree, packed"
DCPS = ("DCP", "DCP, 4 threads")


def checked_restore(restore: Callable[[], object], tensors: list[torch.Tensor]) -> Sample:
    """Time `restore` into wiped tensors, and see that their values are back."""
    expected, outcome = checksum(tensors), []
    for tensor in tensors:
        tensor.zero_()
    found = measure.sample(lambda: outcome.append(restore()))
    if callable(outcome[0]):
        outcome[0]()
    if checksum(tensors) != expected:
        raise AssertionError(f"{restore} gave other values than were saved")
    return found


def trial(
    peer: Peer, tensors: list[torch.Tensor], root: str, warm: bool = True, cold: bool = True
) -> dict[str, Sample]:
    names = [secrets.token_hex(4)]
    dist.broadcast_object_list(names)
    path = f"{root}/{names[0]}"

    def save() -> None:
        peer.save(path)
        if not peer.is_durable:
            measure.make_durable(path)

    measure.touch_memory(nbytes := sum(tensor.nbytes for tensor in tensors))
    found = {"Save": measure.sample(save)._replace(files=len(measure.files(path)))}
    restore = partial(checked_restore, partial(peer.restore, path), tensors)
    if root.startswith("s3:"):
        found["Restore"] = restore()._replace(read=0)
    else:
        if warm:
            found["Restore, warm"] = restore()
        if cold:
            measure.evict(path)
            measure.touch_memory(nbytes)
            found["Restore, cold"] = restore()
    measure.remove(path)
    return found


def _contenders(work: str, ranks: int, place: str) -> list[str]:
    left_out = {"Orbax", "torch_checkpointing"} if ranks > 1 else set()
    optional = "Orbax", "TorchSnapshot", "torch_checkpointing"
    left_out |= {name for name in optional if not find_spec(name.lower())}
    if work in ("small", "large", "prime"):  # `auto` packs the first; the others have large files
        left_out.add(PACKED)
    if (work, place) == ("large", "s3"):  # it would add six minutes to each round
        left_out.add(DCPS[1])
    # At 15 GB there is no room for the other peers, whose extra memory is as large as the state.
    names = [OURS, PACKED, "raw", *DCPS] if place == "s3" or work == "large" else PEERS
    return [name for name in names if name not in left_out]


def warm_up(names: list[str], root: str) -> None:
    """Keep imports and first connections out of the measurements."""
    tiny = build({"w": (8, 8)})
    for name in names:
        trial(PEERS[name](tiny), [local(tiny["w"])], root)


def _on_rank(rank: int, work: str, names: list[str], root: str, repeats: int) -> Samples:
    warm_up(names, root)
    state = build(WORK[work]())
    tensors = [local(tensor) for tensor in state.values()]
    warm = work != "large"  # the state and its files do not fit in memory together
    trials = {name: partial(trial, PEERS[name](state), tensors, root, warm) for name in names}
    return measure.interleave(trials, repeats)


def _targets(found: Samples, work: str) -> list[Target]:
    dcps = [name for name in DCPS if name in found]
    best = {phase: min(ratio(found, phase, name) for name in dcps) for phase in found[OURS]}
    targets = [("256 MiB a rank", peak(found) <= 256 << 20)]
    targets.append(("save in 1.15× DCP's", ratio(found, "Save", OURS, "DCP") <= 1.15))
    if work == "small":
        return targets + [(f"{p.lower()} twice as fast as DCP", best[p] >= 2) for p in best]
    targets += [(f"{p.lower()} as fast as DCP's best", best[p] >= 1) for p in best]
    for phase in best:
        over_raw = ratio(found, phase, OURS, "raw")
        if phase == "Save":
            targets.append((f"save in 1.2× the raw write ({over_raw:.2f}×)", over_raw <= 1.2))
            continue
        targets.append((f"{phase.lower()} 1.5× as fast as DCP", ratio(found, phase, "DCP") >= 1.5))
        if phase != "Restore, warm":
            text = f"{phase.lower()} in 1.25× the raw read ({over_raw:.2f}×)"
            targets.append((text, over_raw <= 1.25))
    return targets


def run(work: str, ranks: int, place: str, folder: str, repeats: int) -> str:
    with ExitStack() as stack:
        if place == "s3":
            server = stack.enter_context(Server(folder))
            proxy = stack.enter_context(Proxy(server, delay=LATENCY))
            stack.enter_context(patch.dict(os.environ, proxy.environ))
            folder = server.url()
        names = _contenders(work, ranks, place)
        found = on_ranks(ranks, _on_rank, work, names, folder, repeats, timeout=7200)[0]
    title = f"{TITLES[work]}, {ranks} rank{'s' * (ranks > 1)}, {'S3' if place == 's3' else place}"
    return (
        f"**{title}**\n\n{report.comparison(found)}{report.missed_targets(_targets(found, work))}"
    )
