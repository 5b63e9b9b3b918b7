"""The real planner on the shapes of a 70-billion-parameter Llama with Adam, at thousands of ranks.

No data is moved. Sixteen ranks describe their trees, and their messages stand for the others'.
Time and memory are the larger of the first and the last rank's.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

import statetree as st
from statetree.arrays.jobs import MEMORY
from statetree.format import manifest
from statetree.ranks.world import World
from statetree.saving import plan
from statetree.sharding.box import ceil_div
from statetree.sharding.shardings import Sharding
from statetree.storage.writer import plan_files
from statetree.tree.values import Doc, dumps
from tests.ranks import on_ranks

from . import measure, report
from .states import Shapes

WIDTH, HIDDEN, KEYS, WORDS, LAYERS = 8192, 28672, 1024, 128_256, 80
SAMPLED = 16

Shardings = dict[str, Sharding]


def units() -> list[Shapes]:
    """The model's parameters, grouped as FSDP wraps them."""
    layer = {
        **{f"attention.w{x}": (KEYS if x in "kv" else WIDTH, WIDTH) for x in "qkvo"},
        **{"mlp.w1": (HIDDEN, WIDTH), "mlp.w2": (WIDTH, HIDDEN), "mlp.w3": (HIDDEN, WIDTH)},
        **{"attention_norm": (WIDTH,), "mlp_norm": (WIDTH,)},
    }
    root = {"embedding": (WORDS, WIDTH), "norm": (WIDTH,), "output": (WORDS, WIDTH)}
    return [root, *({f"layers.{i}.{k}": v for k, v in layer.items()} for i in range(LAYERS))]


SHAPES: Shapes = {name: shape for unit in units() for name, shape in unit.items()}


def fsdp2(ranks: int) -> Shardings:
    return dict.fromkeys(SHAPES, st.NamedSharding(st.Mesh({"dp": ranks}), st.P("dp")))


def fsdp2_over_tp(ranks: int) -> Shardings:
    mesh = st.Mesh({"dp": ranks // 8, "tp": 8})

    def partition(name: str) -> st.P:
        if name.endswith("norm"):
            return st.P("dp")
        return st.P("dp", "tp") if name.endswith(("wo", "w2")) else st.P(("tp", "dp"))

    return {name: st.NamedSharding(mesh, partition(name)) for name in SHAPES}


def fsdp1(ranks: int) -> Shardings:
    mesh, found = st.Mesh({"dp": ranks}), {}
    for unit in units():
        start, length = 0, ceil_div(sum(map(prod, unit.values())), ranks)
        for name, shape in unit.items():
            found[name] = st.FlatSharding(mesh, length, start)
            start += prod(shape)
    return dict(found)


def tree(shardings: Shardings, rank: int) -> Any:
    def shard(name: str) -> st.Shard:
        shape, sharding = SHAPES[name], shardings[name]
        (box,) = sharding.regions(shape, rank)
        data = np.broadcast_to(np.zeros((), "float32"), box.shape)
        return st.Shard(
            data, shape, box.offset[0] if sharding.flat else box.offset, sharding=sharding
        )

    state = {
        name: {"step": np.ones((), "float32"), "exp_avg": shard(name), "exp_avg_sq": shard(name)}
        for name in SHAPES
    }
    groups = [{"lr": 3e-4, "params": list(SHAPES)}]
    return {
        "model": st.ModelState({name: shard(name) for name in SHAPES}),
        "optim": st.OptimizerState({"state": state, "param_groups": groups}),
    }


class _Waiting(Exception):
    """A rank has spoken in a round that rank 0 has not answered yet."""


@dataclass
class _Transcript:
    """For each round so far: the parts of the sampled ranks' messages, and the answer."""

    said: list[list[list[bytes]]] = field(default_factory=list)
    answers: list[bytes] = field(default_factory=list)


@dataclass
class _Replay:
    """Stands in for a collective call: what the other ranks say comes from the transcript."""

    world: World
    transcript: _Transcript
    round: int = -1

    def gather(self, message: Sequence[Doc] = ()) -> list[list[Doc]] | None:
        self.round += 1
        said, ranks, parts = self.transcript.said, self.world.ranks, list(map(dumps, message))
        if self.round == len(said):
            raise _Waiting(parts)
        if not self.world.is_coordinator:
            return None
        sampled = said[self.round]
        parsed = {part: json.loads(part) for part in set(sum(sampled, []))}
        return [[parsed[p] for p in sampled[r * SAMPLED // len(ranks)]] for r in ranks]

    def broadcast(self, answer: Doc = None) -> Doc:
        if not self.world.is_coordinator:
            return json.loads(self.transcript.answers[self.round])
        self.transcript.answers[self.round : self.round + 1] = [dumps(answer)]
        return answer

    def all_reduce(self, message: Sequence[Doc], decide: Callable[[Any], Doc]) -> Doc:
        messages = self.gather(message)
        return self.broadcast(messages and decide(messages))


def simulate(_: int, scheme: Callable[[int], Shardings], count: int) -> list[Any]:
    shardings, ranks, transcript = scheme(count), tuple(range(count)), _Transcript()
    sampled = np.linspace(0, count - 1, SAMPLED, dtype=int).tolist()
    trees = {rank: tree(shardings, rank) for rank in sampled}

    def act(rank: int) -> Any:
        plan._last.clear()  # a first save
        call: Any = _Replay(World(rank, ranks), transcript)
        mine = plan.describe_on_all_ranks(call, trees[rank], MEMORY)
        return plan.plan_save(call, mine, "auto", MEMORY, "check")

    def files(rank: int) -> int:
        writes = plan.list_writes(draft.arrays, defaultdict(int), rank)
        share = plan_files(writes, draft.arrays, draft.layout, World(rank, ranks), MEMORY)
        return len(share.files) + len(share.groups) + bool(share.index)

    def next_message(rank: int) -> list[bytes] | None:
        try:
            act(rank)
        except _Waiting as waiting:
            return list(waiting.args[0])
        return None

    while (first := next_message(0)) is not None:
        transcript.said.append([first, *(next_message(rank) or [] for rank in sampled[1:])])
    first_rank = measure.sample(lambda: manifest.encode(act(0).manifest))
    last_rank, draft = measure.sample(lambda: act(count - 1)), act(0).manifest
    loads = _loads(draft.arrays, count)
    heard = sum(len(b"".join(parts)) for round in transcript.said for parts in round)
    return [
        max(first_rank.seconds, last_rank.seconds),
        max(first_rank.memory, last_rank.memory) / 1e6,
        max(heard * count / SAMPLED, sum(map(len, transcript.answers))) / 1e6,
        len(manifest.encode(draft)) / 1e6,
        max(files(r) for r in (0, int(loads.argmax()))),
        float(loads.max() / loads.mean()),
    ]


def _loads(entries: list[Any], count: int) -> Any:
    """The bytes that each rank writes. Arrays that are alike are planned once."""
    stored = [entry for entry in entries if entry.key is not None]
    alike = Counter((id(entry.form), entry.first) for entry in stored)
    distinct = list({(id(entry.form), entry.first): entry for entry in stored}.values())
    loads = np.array(
        [
            sum(
                write.object.nbytes * alike[id(write.entry.form), write.entry.first]
                for write in plan.list_writes(distinct, defaultdict(int), rank)
            )
            for rank in range(count)
        ]
    )
    if loads.sum() != 12 * sum(map(prod, SHAPES.values())):
        raise AssertionError("the plan does not write every byte once")
    return loads


def run(folder: str, repeats: int) -> str:
    limits = {"Seconds": 2, "MB of memory": 500, "MB received": 5, "Manifest, MB": 5}
    limits |= {"Files a rank": 16, "Busiest over mean": 1.2}
    rows, targets = [], []
    for name, scheme in {"FSDP2": fsdp2, "FSDP2 over TP 8": fsdp2_over_tp, "FSDP1": fsdp1}.items():
        for count in (64, 512, 4096):
            found = on_ranks(1, simulate, scheme, count, timeout=3600)[0]
            rows.append([name, f"{count:,}", *(f"{figure:.3g}" for figure in found)])
        targets += [
            (f"{name}: {what}", x <= limits[what]) for what, x in zip(limits, found, strict=True)
        ]
    return report.table(["", "Ranks", *limits], rows) + report.missed_targets(targets)
