"""The real planner on the shapes of a 70-billion-parameter Llama with Adam, at thousands of ranks.

No data is moved. Sixteen ranks describe their trees, and their messages stand for the others'.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

import statetree as st
from statetree.arrays.jobs import MEMORY
from statetree.format import manifest
from statetree.format.objects import Write
from statetree.ranks.world import World
from statetree.saving.describe import describe
from statetree.saving.planning import plan
from statetree.saving.writes import writes
from statetree.sharding.box import ceil_div
from statetree.sharding.shardings import Sharding
from statetree.storage import writer
from statetree.storage.folder import locate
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
    """A rank has spoken in a round that the leader has not answered yet."""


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

    def agree(self, message: Sequence[Doc] = (), decide: Any = None) -> Doc:
        self.round += 1
        said, answers, ranks = self.transcript.said, self.transcript.answers, self.world.ranks
        parts = list(map(dumps, message))
        if self.round == len(said):
            raise _Waiting(parts)
        if not self.world.is_coordinator:
            return json.loads(answers[self.round])
        sampled = said[self.round]
        parsed = {part: json.loads(part) for part in set(sum(sampled, []))}
        answer = decide([[parsed[p] for p in sampled[r * SAMPLED // len(ranks)]] for r in ranks])
        answers[self.round : self.round + 1] = [dumps(answer)]
        return answer


def simulate(_: int, scheme: Callable[[int], Shardings], count: int) -> list[Any]:
    shardings, ranks, transcript = scheme(count), tuple(range(count)), _Transcript()
    sampled = np.linspace(0, count - 1, SAMPLED, dtype=int).tolist()
    trees = {rank: tree(shardings, rank) for rank in sampled}

    def files(draft: manifest.Manifest, share: list[Write], rank: int) -> int:
        turn = slice(rank, None, count)
        jobs = writer.write_jobs(locate("."), draft, share, np.empty, rank, turn, MEMORY)
        return sum(1 for _ in jobs)

    def act(rank: int) -> manifest.Manifest:
        call: Any = _Replay(World(rank, ranks), transcript)
        draft, share = plan(call, describe(trees[rank], rank, compare=True), "auto", MEMORY)
        files(draft, share, rank)
        return draft

    def next_message(rank: int) -> list[bytes] | None:
        try:
            act(rank)
        except _Waiting as waiting:
            return list(waiting.args[0])
        return None

    while (first := next_message(0)) is not None:
        transcript.said.append([first, *(next_message(rank) or [] for rank in sampled[1:])])
    leader = measure.sample(lambda: manifest.encode(act(0)))
    follower, draft = measure.sample(lambda: act(count - 1)), act(0)
    loads = _loads(draft.arrays, count)
    heard = sum(len(b"".join(parts)) for round in transcript.said for parts in round)
    return [
        max(leader.seconds, follower.seconds),
        max(leader.memory, follower.memory) / 1e6,
        max(heard * count / SAMPLED, sum(map(len, transcript.answers))) / 1e6,
        len(manifest.encode(draft)) / 1e6,
        max(files(draft, list(writes(draft.arrays, r)), r) for r in (0, int(loads.argmax()))),
        float(loads.max() / loads.mean()),
    ]


def _loads(entries: list[Any], count: int) -> Any:
    """The bytes that each rank writes. Arrays that are alike are planned once."""
    stored = [entry for entry in entries if entry.key is not None]
    alike = Counter((id(entry.form), entry.first) for entry in stored)
    distinct = list({(id(entry.form), entry.first): entry for entry in stored}.values())
    loads = np.array(
        [
            sum(w.nbytes * alike[id(w.entry.form), w.entry.first] for w in writes(distinct, rank))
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
    return report.table(["", "Ranks", *limits], rows) + report.verdict(targets)
