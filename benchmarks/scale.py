"""The real planner on the shapes of a 70-billion-parameter Llama with Adam, at thousands of ranks.

No data is moved. Sixteen ranks describe their trees, and their messages stand for the others'.
"""

import json
from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

import statetree as st
from statetree.arrays.pump import MEMORY
from statetree.plan import delta
from statetree.plan.describe import describe
from statetree.plan.merge import merge
from statetree.plan.writes import choose_layout, deal, writes
from statetree.sharding.box import ceil_div
from statetree.sharding.shardings import Sharding
from statetree.store import manifest, writer
from statetree.store.folder import locate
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


def simulate(_: int, scheme: Callable[[int], Shardings], count: int) -> list[Any]:
    shardings, ranks = scheme(count), tuple(range(count))
    trees = {
        rank: tree(shardings, rank)
        for rank in np.linspace(0, count - 1, SAMPLED, dtype=int).tolist()
    }
    base = describe(trees[0], 0, compare=True)

    def message(rank: int) -> list[bytes]:
        mine = describe(trees[rank], rank, compare=True)
        nodes, leaves = delta.diff(base.tree, mine.tree)
        forms = {name: form for name, form in mine.forms.items() if name not in base.forms}
        return [dumps([nodes, forms]), dumps(leaves), dumps(dict.fromkeys(mine.replicas, "0" * 16))]

    sampled = [message(rank) for rank in trees]
    sent = [sampled[rank * SAMPLED // count] for rank in ranks]
    plan: dict[str, Any] = {}

    def files(plan: manifest.Manifest, rank: int) -> int:
        mine, turn = list(writes(plan.arrays, rank)), slice(rank, None, count)
        return sum(
            1 for _ in writer.write_jobs(locate("."), plan, mine, np.empty, rank, turn, MEMORY)
        )

    def lead() -> None:
        mine = describe(trees[0], 0, compare=True)
        parsed: dict[bytes, Doc] = {part: json.loads(part) for parts in sampled for part in parts}
        messages = [[parsed[part] for part in parts] for parts in sent]
        doc, entries = merge(*delta.variants(mine.tree, mine.forms, messages, ranks), ranks)
        deal(entries, MEMORY)
        layout = choose_layout(entries)
        plan["manifest"] = manifest.Manifest(
            "0" * 32, 0, count, 0, layout, None, None, entries, doc
        )
        plan["bytes"] = manifest.encode(plan["manifest"])
        files(plan["manifest"], 0)

    def follow() -> None:
        message(count - 1)
        files(manifest.decode(plan["bytes"], "the plan"), count - 1)

    leader, follower = measure.sample(lead), measure.sample(follow)
    loads = _loads(plan["manifest"].arrays, count)
    return [
        max(leader.seconds, follower.seconds),
        max(leader.memory, follower.memory) / 1e6,
        sum(len(part) for parts in sent for part in parts) / 1e6,
        len(plan["bytes"]) / 1e6,
        max(files(plan["manifest"], rank) for rank in (0, int(loads.argmax()))),
        loads.max() / loads.mean(),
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
    limits = {"Seconds": 2, "MB of memory": 500, "MB to rank 0": 5, "Manifest, MB": 5}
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
