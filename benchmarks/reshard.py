"""Reading under another sharding than was saved: other world sizes, and ten rows."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

import statetree as st
from tests.ranks import on_ranks

from . import measure, report
from .measure import Sample, Samples
from .peers import PEERS
from .report import OURS, ratio
from .round_trip import checked_restore
from .states import WORK, Shapes, build, local

NAMES = (OURS, "DCP")
ROWS = slice(30_000, 30_010)


def _save(rank: int, shapes: Shapes, folder: str) -> None:
    state = build(shapes)
    for name in NAMES:
        PEERS[name](state).save(f"{folder}/{name}")


def _warm_and_cold(read: Callable[[], Sample], path: str) -> dict[str, Sample]:
    measure.evict(path)
    cold = read()
    measure.cache(path)
    return {"Warm": read(), "Cold": cold}


def _restore(rank: int, axis: int, folder: str, repeats: int) -> Samples:
    state = build(WORK["gpt2"](), axis)
    tensors = [local(tensor) for tensor in state.values()]
    trials = {}
    for name in NAMES:
        path = f"{folder}/{name}"
        read = partial(checked_restore, partial(PEERS[name](state).restore, path), tensors)
        trials[name] = partial(_warm_and_cold, read, path)
    return measure.interleave(trials, repeats)


def other_ranks(before: int, after: int, axis: int, folder: str, repeats: int) -> str:
    on_ranks(before, _save, WORK["gpt2"](), folder)
    found = on_ranks(after, _restore, axis, folder, repeats, timeout=3600)[0]
    targets = [(f"{p.lower()} 1.5× as fast", ratio(found, p, "DCP") >= 1.5) for p in found[OURS]]
    if not axis:
        size = 4 * sum(map(prod, WORK["gpt2"]().values()))
        read = measure.median(found[OURS]["Warm"], "read")
        targets.append(("reading at most 1.15× the checkpoint", read <= 1.15 * size))
    title = f"Rows on {before} ranks to {'columns' if axis else 'rows'} on {after}"
    return f"**{title}**\n\n{report.comparison(found)}{report.missed_targets(targets)}"


class _TenRows(dcp.DefaultLoadPlanner):
    """The least that DCP can be asked to read."""

    def create_local_plan(self) -> dcp.LoadPlan:
        box = dcp.ChunkStorageMetadata(torch.Size([ROWS.start, 0]), self.state_dict["table"].shape)
        saved = self.metadata.state_dict_metadata["table"]
        return dcp.LoadPlan(create_read_items_for_chunk_list("table", saved, [box]))

    def lookup_tensor(self, index: Any) -> Any:
        return self.state_dict["table"]


def _rows(rank: int, shapes: Shapes, folder: str, repeats: int) -> Samples:
    rows = build(shapes, None)["table"][ROWS].clone()
    readers: dict[str, Callable[[str], Any]] = {
        OURS: lambda path: rows.copy_(torch.from_numpy(st.open(path)["table"][ROWS])),
        "DCP": lambda path: dcp.load({"table": rows}, checkpoint_id=path, planner=_TenRows()),
    }
    trials = {}
    for name, reader in readers.items():
        path = f"{folder}/{name}"
        read = partial(checked_restore, partial(reader, path), [rows])
        trials[name] = partial(_warm_and_cold, read, path)
    return measure.interleave(trials, repeats)


def ten_rows(folder: str, repeats: int) -> str:
    table: Shapes = {"table": (50_000, 1000)}
    on_ranks(2, _save, table | WORK["gpt2"](), folder)
    found = on_ranks(1, _rows, table, folder, repeats)[0]
    targets = [(f"{p.lower()} 20× as fast", ratio(found, p, "DCP") >= 20) for p in found[OURS]]
    targets.append(("under 5 MB read", measure.median(found[OURS]["Warm"], "read") < 5e6))
    return report.comparison(found) + report.missed_targets(targets)
