"""Lazy edits of a model ten times the size of `memory`: the bytes read, and the memory taken."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import statetree as st
from tests.ranks import on_ranks

from . import measure, report

MEMORY = 64 << 20
LAYERS, SIDE, LORA_RANK = 40, 2048, 16  # 640 MiB


def _merge_lora(ckpt: st.Checkpoint) -> Any:
    return st.tree.map(lambda w, b, a: w + 2 * (b @ a), ckpt["w"], ckpt["b"], ckpt["a"])


def _stack(ckpt: st.Checkpoint) -> Any:
    return [st.tree.at(ckpt, "w", apply=np.stack)["w"]]


def _permute(ckpt: st.Checkpoint) -> Any:
    return st.tree.map(
        lambda w: w.reshape(16, 2, 64, -1).swapaxes(1, 2).reshape(w.shape), ckpt["w"]
    )


EDITS: dict[str, Callable[[st.Checkpoint], Any]] = {
    "No edit": lambda ckpt: ckpt["w"],
    "Merge LoRA": _merge_lora,
    "Stack 40 experts": _stack,
    "Permute for RoPE": _permute,
    "Transpose": lambda ckpt: st.tree.map(np.transpose, ckpt["w"]),
}


def _rows(rank: int, leaf: st.LazyArray) -> st.Shard:
    rows, *rest = leaf.shape
    offset = (rank * rows // 2, *(0 for _ in rest))
    return st.Shard(np.ones((rows // 2, *rest), leaf.dtype), leaf.shape, offset)


def _measure(rank: int, folder: str) -> list[list[str]]:
    shapes = {"w": (SIDE, SIDE), "b": (SIDE, LORA_RANK), "a": (LORA_RANK, SIDE)}
    state = {k: [np.ones(s, "float32") for _ in range(LAYERS)] for k, s in shapes.items()}
    st.save(state, f"{folder}/model")
    del state
    ckpt, size, rows = st.open(f"{folder}/model"), LAYERS * SIDE * SIDE * 4, []

    def restore(target: Any, edit: Callable[[st.Checkpoint], Any]) -> None:
        st.restore(target, edit(ckpt), memory=MEMORY)

    def save(edit: Callable[[st.Checkpoint], Any]) -> None:
        st.save(edit(ckpt), f"{folder}/edited", memory=MEMORY)

    for name, edit in EDITS.items():
        row = [name]
        for work in (partial(restore, [_rows(rank, x) for x in edit(ckpt)]), save):
            found = measure.sample(partial(work, edit))
            row += [f"{found.read / size:.2f}×", report.mib(found.memory)]
        measure.remove(f"{folder}/edited")
        rows.append(row)
    return rows


def run(folder: str, repeats: int) -> str:
    head = ["Edit", "Restore: read", "Extra MiB a rank", "Save: read", "Extra MiB a rank"]
    return report.table(head, on_ranks(2, _measure, folder)[0])
