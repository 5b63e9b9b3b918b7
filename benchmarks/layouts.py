"""The format's choices: how small leaves are stored, and the sizes of chunks and objects."""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from statetree.format import form
from tests.ranks import on_ranks

from . import measure, peers, report
from .measure import Sample, Samples
from .round_trip import trial
from .states import WORK, State, buffers, build, local


def _ocdbt(state: State) -> peers.Peer:
    """OCDBT at its best: the bare bytes in one transaction, with no tree, plan or checksum.

    It is a lower bound, because those take most of the packed layout's time.
    """
    import tensorstore

    parts = dict(zip(state, buffers([local(tensor) for tensor in state.values()]), strict=True))

    def store(path: str) -> Any:
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{path}/"}).result()

    def save(path: str) -> None:
        with tensorstore.Transaction(atomic=True) as transaction:
            target = store(path).with_transaction(transaction)
            for name, part in parts.items():
                target[name] = part.tobytes()

    def restore(path: str) -> None:
        cache = tensorstore.Context({"cache_pool": {"total_bytes_limit": 128 << 20}})
        spec = {"driver": "ocdbt", "base": f"file://{path}/"}
        source = tensorstore.KvStore.open(spec, context=cache).result()
        reads = [source.read(name) for name in parts]
        for part, read in zip(parts.values(), reads, strict=True):
            memoryview(part)[:] = read.result().value

    return peers.Peer(save, restore, is_durable=True)


def _small(rank: int, folder: str, repeats: int) -> Samples:
    state = build(WORK["small"](), None)
    contenders = {
        layout: peers.statetree(state, layout=layout) for layout in ("packed", "directory")
    }
    contenders["OCDBT, bytes alone"] = _ocdbt(state)
    tensors = list(state.values())
    trials = {name: partial(trial, peer, tensors, folder) for name, peer in contenders.items()}
    return measure.interleave(trials, repeats)


def small_leaves(folder: str, repeats: int) -> str:
    return report.comparison(on_ranks(1, _small, folder, repeats, timeout=3600)[0])


def _sizes(rank: int, folder: str, repeats: int) -> Samples:
    state = build(WORK["gpt2"]())
    tensors: list[torch.Tensor] = [local(tensor) for tensor in state.values()]

    def with_sizes(chunk: int, stored: int) -> dict[str, Sample]:
        with patch.multiple(form, CHUNK=chunk, OBJECT=stored):
            return trial(peers.statetree(state), tensors, folder)

    chunk, stored = form.CHUNK, form.OBJECT
    sizes = [(chunk, stored), (chunk // 4, stored), (chunk * 2, stored)]
    sizes += [(chunk, stored // 4), (chunk, stored * 2)]
    trials = {f"{c >> 10:,} KiB in {s >> 20} MiB": partial(with_sizes, c, s) for c, s in sizes}
    return measure.interleave(trials, repeats)


def sizes(folder: str, repeats: int) -> str:
    return report.comparison(on_ranks(2, _sizes, folder, repeats, timeout=3600)[0])
