"""Lazy edits equal NumPy's, read only what they need, and keep to the limit on memory."""

import pickle
import random
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from math import prod

import numpy as np
import pytest

import statetree as st
from statetree import tree
from statetree.arrays import computed, edits, indexing, mapping, operations, source
from statetree.extend import Box, lazily
from statetree.storage.fetch import Fetch
from tests.arrays.test_lazy import Counted, assert_same
from tests.ranks import Ranks, on_ranks

on_two = Ranks(2)


class Watched(Counted):
    """Holds `first`, `first + 1`, ..., and notes which of those are read."""

    def __init__(self, shape, first, seen):
        super().__init__(np.arange(first, first + prod(shape)).reshape(shape))
        self.seen = seen

    def read(self, box, into):
        super().read(box, into)
        self.seen.update(into.ravel().tolist())


def other_shape(draw, size):
    shape = []
    for _ in range(draw.randrange(4)):
        shape.append(draw.choice([n for n in range(1, size + 1) if size % n == 0] or [2]))
        size //= shape[-1]
    return (*shape, size)


def any_slice(draw, n):
    low = draw.randrange(n // 2 + 1)
    high, step = draw.randint(min(n, low + 1), n), draw.choice([1, 1, 1, 2, 3, -1, -2])
    return slice(low, high, step) if step > 0 else slice(high, low or None, step)


def any_step(draw, shape, moves_only):
    """A function of an array of `shape`."""
    ndim = len(shape)
    axis, other = (draw.randrange(-ndim, ndim) for _ in range(2))
    axes, new = draw.sample(range(ndim), ndim), other_shape(draw, prod(shape))
    key = [any_slice(draw, n) for n in shape[: draw.randint(1, ndim)]]
    if ndim > 1 and shape[0] and draw.random() < 0.3:
        key[0] = draw.randrange(-shape[0], shape[0])
    key.insert(draw.randint(0, len(key)), draw.choice([None, ...]) if len(key) == ndim else None)
    count = draw.randint(1, 3)
    part, right = draw.randrange(count), np.arange(shape[-1] * count).reshape(-1, count) % 5
    steps = [
        lambda x: x.T,
        lambda x: x.transpose(*axes),
        lambda x: np.transpose(x, axes),
        lambda x: np.moveaxis(x, axis, other),
        lambda x: x.swapaxes(axis, other),
        lambda x: x.reshape(*new),
        lambda x: np.reshape(x, new),
        lambda x: np.ravel(x),
        lambda x: np.expand_dims(x, axis).squeeze(axis),
        lambda x: x[tuple(key)],
        lambda x: np.flip(x, axis),
        lambda x: np.array_split(x, count, axis)[part],
        lambda x: np.split(x, [1, 3], axis)[part],
        lambda x: np.stack([x, np.flip(x)], axis),
        lambda x: np.concatenate([np.flip(x), x], axis=axis),
        lambda x: np.concatenate((x, x.T), None),
        lambda x: np.vstack([x, x]),
        lambda x: np.hstack([x, x]),
    ]
    computing = [
        lambda x: x * 3 - x % 7,
        lambda x: x.astype("int16") + right[:, 0],
        lambda x: np.where(x % 2 == 0, x, -1),
        lambda x: x @ right,
        lambda x: right.T @ x[..., None],
        lambda x: x[None] @ right[:, 0],
        lambda x: np.stack([x, x + 1]) @ x[None].swapaxes(-1, -2),
    ]
    return draw.choice(steps if moves_only else steps + computing * 2)


def check_random_edit(seed, patch):
    draw, seen, calls, steps = random.Random(seed), set(), [], []
    moves_only = seed % 2
    # Chunks of a few elements, so that these small arrays take every path that large ones do.
    for module in (computed, edits, operations, source):
        patch.setattr(module, "CHUNK", [64, 200, 1 << 19][seed % 3])
    patch.setattr(computed, "BLOCK", draw.choice([512, 1 << 24]))
    patch.setattr(computed, "memory_limit", lambda: 1 << 12)
    patch.setattr(edits, "_TERMS", 2)
    patch.setattr(edits, "_PRODUCTS", 9)
    patch.setattr(indexing, "_GAP", gap := draw.choice([0, 40, 1 << 20]))
    shape = [draw.choice([1, 2, 3, 4, 6, 8, 9]) for _ in range(draw.randint(1, 3))]
    leaf = Watched(shape, 1, seen)
    expected = leaf.values
    while len(steps) < 1 + seed % 5 and expected.size < 600:
        if not expected.size:
            break
        steps.append(any_step(draw, expected.shape, moves_only))
        expected = steps[-1](expected)

    def edit(x):
        calls.append(x)
        for step in steps:
            x = step(x)
        return x

    edited = tree.map(edit, [leaf])[0]
    assert len(calls) == 1 and not (moves_only and seen)
    edited = pickle.loads(pickle.dumps(edited)) if not moves_only else edited
    assert_same(edited[...], expected)
    for _ in range(3):
        offset = [draw.randrange(n or 1) for n in expected.shape]
        sides = [
            draw.randint(min(n, 1), n - o) for n, o in zip(expected.shape, offset, strict=True)
        ]
        box = Box(tuple(offset), tuple(sides))
        index = box.index(Box.whole(expected.shape))
        seen.clear()
        assert_same(edited[index], expected[index])
        if moves_only and not gap:
            assert seen == set(expected[index].ravel().tolist())
        assert_same(edited.take(box), expected[index])


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 10_000), marks=pytest.mark.soak)]
)
def test_random_edits_equal_numpys_and_read_just_the_elements_that_they_need(seeds, monkeypatch):
    for seed in seeds:
        try:
            with monkeypatch.context() as patch:
                check_random_edit(seed, patch)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "float8_e5m2", "float32"])
def test_edits_have_numpys_dtypes(dtype):
    array = (np.arange(24).reshape(4, 6) % 3).astype("float32").astype(st.Spec((), dtype).dtype)
    for edit in (lambda x: x @ x.T, lambda x: np.stack([x, x]).reshape(8, 2, 3)[:, :, 1:].T):
        leaf = Counted(array)
        edited = tree.map(edit, [leaf])[0]
        assert not leaf.count and edited.dtype == edit(array).dtype
        assert edited[...].tobytes() == edit(array).tobytes()


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.reshape(5, 5),
        lambda x: x.transpose(0, 0),
        lambda x: np.stack([x, x.T]),
        lambda x: np.stack([x, x], 3),
        lambda x: np.split(x, 3),
        lambda x: x @ x,
    ],
)
def test_what_numpy_refuses_is_refused_at_once(edit):
    leaf = Counted(np.ones((4, 6)))
    with pytest.raises(ValueError):
        edit(leaf.values)
    with pytest.raises(ValueError):
        tree.map(edit, [leaf])
    assert not leaf.count


def in_place(x):
    y = x.T
    y *= 2
    return y


@pytest.mark.parametrize(
    "edit",
    [
        in_place,
        lambda x: x.reshape(6, 4, order="F"),
        lambda x: x.ravel("F"),
        lambda x: x.T.copy(),
        lambda x: x[0] @ x[1] * x,
        lambda x: x[:, :0] @ x[:, :0].T,
        lambda x: x[:0].reshape(3, 0, 2),
        lambda x: x[:1, :1].reshape(()) + x,
        lambda x: np.stack([x[0], [1] * 6]),
        lambda x: x + [1] * 6,
        lambda x: np.linalg.matrix_power(x @ x.T @ x @ x.T @ x @ x.T, 2),
    ],
)
def test_other_uses_of_these_functions_give_numpys_values_too(edit):
    array = np.arange(24).reshape(4, 6)
    assert_same(tree.map(edit, [Counted(array)])[0][...], edit(array.copy()))


def test_outside_the_tree_functions_numpy_gives_numpy_arrays():
    leaf = Counted(np.arange(24.0).reshape(4, 6))
    for edit in (
        lambda x: x.T,
        lambda x: x.reshape(-1),
        lambda x: np.transpose(x),
        lambda x: np.stack([x, x]),
        lambda x: np.split(x, 2)[1],
        lambda x: x @ np.ones(6),
    ):
        assert_same(edit(leaf), edit(leaf.values))
        assert isinstance(lazily(edit, leaf), st.LazyArray)


def test_apply_on_a_subtree_is_lazy_and_falls_back_on_values():
    experts = {i: Counted(np.full((2, 3), i)) for i in range(4)}
    fused = tree.at({"moe": experts}, "moe", apply=lambda e: np.stack([w.T for w in e.values()]))
    assert_same(fused["moe"][2], np.full((3, 2), 2))
    assert [leaf.count for leaf in experts.values()] == [0, 0, 6, 0]
    for apply in (lambda e: in_place(e.pop(1)), lambda e: e.pop(1).copy().T * 2):
        assert_same(tree.at({"moe": experts}, "moe", apply=apply)["moe"], np.full((3, 2), 2))


def test_a_long_chain_of_edits_is_read_once_and_pickles():
    leaves = [Counted(np.full(3, i)) for i in range(2000)]

    def total(*xs):
        y = sum(xs)
        for _ in range(50):
            y = (y + y) // 2
        return y

    edited = tree.map(total, *leaves)
    for each in (pickle.loads(pickle.dumps(edited)), edited):
        assert each[...].tolist() == [sum(range(2000))] * 3
    assert {leaf.count for leaf in leaves} == {3}


@pytest.mark.parametrize("how", ["cloudpickle", "pickle alone", "a lock"])
def test_a_tree_that_is_computed_again_goes_to_another_process(path, how, monkeypatch):
    monkeypatch.setattr(mapping, "KEPT", 0)
    arrays = [np.full((100, 100), float(i)) for i in range(3)]
    st.save(arrays, path)
    lock = threading.Lock() if how == "a lock" else None
    edited = tree.map(lambda x: (lock, np.pad(x, 1))[1], st.open(path))
    with monkeypatch.context() as patch:
        if how == "pickle alone":
            patch.setitem(sys.modules, "cloudpickle", None)
        data = pickle.dumps(edited)
    assert (len(data) < arrays[0].nbytes) == (how == "cloudpickle")
    (found,) = on_ranks(1, lambda _: [x[...] for x in pickle.loads(data)], group=False)
    assert_same(np.stack(found), np.stack([np.pad(array, 1) for array in arrays]))


def test_dask_cuts_a_leaf_between_its_chunks(path):
    import dask.array

    array = np.arange(1 << 20, dtype="float32").reshape(1024, 1024)
    st.save({"w": array}, path)
    st.export(path, path.with_suffix(".safetensors"), "safetensors")
    leaf, foreign = st.open(path)["w"], st.open(path.with_suffix(".safetensors"))["w"]
    assert dask.array.from_array(leaf, leaf.chunks).numblocks == (8, 1)
    with dask.config.set({"array.chunk-size": "1MiB"}):
        for each, expected in ((leaf, array), (foreign, array), (lazily(lambda: leaf.T), array.T)):
            found = dask.array.from_array(each)
            assert found.npartitions > 1 and not np.any(np.mod(found.chunksize, each.chunks))
            assert_same(found.compute(), expected)


@contextmanager
def bytes_read():
    """The sizes of the requests for arrays' data."""
    sizes, run = [], Fetch.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fetch, "run", lambda job: (sizes.append(job.size), run(job)))
        yield sizes


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape, "int8").astype("float32")


SURGERY = {
    "stack": lambda t: np.stack([t[f"e{i}"] for i in range(16)]),
    "stack transposed": lambda t: np.stack([t[f"e{i}"].T for i in range(16)]).astype("float64"),
    "split": lambda t: np.split(t["w"], 2)[1],
    "rope": lambda t: t["w"].reshape(16, 2, 64, 1024).transpose(0, 2, 1, 3).reshape(2048, 1024),
    "lora": lambda t: t["w"] + 0.5 * (t["b"] @ t["a"]),
}


@on_two
def test_each_rank_reads_what_its_shard_needs(rank, folder):
    arrays = {f"e{i}": integers(i, 256, 256) for i in range(16)}
    arrays |= {"w": integers(0, 2048, 1024), "b": integers(1, 2048, 8), "a": integers(2, 8, 1024)}
    st.save({"m": arrays}, folder / "c")
    for name, edit in SURGERY.items():
        expected = edit(arrays)
        rows = len(expected) // 2
        offset = (rank * rows, *[0] * (expected.ndim - 1))
        for memory in (8 << 20, 192 << 20):
            shard = st.Shard(np.zeros_like(expected[:rows]), expected.shape, offset)
            with bytes_read() as sizes:
                edited = tree.at(st.open(folder / "c"), "m", apply=edit)
                st.restore({"m": shard}, edited, memory=memory)
            assert_same(shard.data, expected[rank * rows : (rank + 1) * rows])
            assert 1 <= sum(sizes) / (4 * shard.data.size) < 1.1, (name, memory, sum(sizes))


def test_saving_a_transposed_array_reads_it_once(path, tmp_path):
    array = integers(0, 4096, 1536)
    st.save({"w": array}, path)
    with bytes_read() as sizes:
        st.save(tree.map(lambda x: x.T, st.open(path)), tmp_path / "transposed")
    assert sum(sizes) < 1.1 * array.nbytes
    assert_same(st.open(tmp_path / "transposed")["w"][...], array.T)


@pytest.mark.parametrize("edit", ["lora", "stack", "read lora"])
def test_an_edit_of_a_model_ten_times_the_limit_keeps_to_it(edit, path, tmp_path, monkeypatch):
    memory, w = 8 << 20, integers(0, 2048, 1024)
    monkeypatch.setattr(mapping, "KEPT", 0)
    b, a = integers(1, 2048, 8), integers(2, 8, 1024)
    st.save({"w": [w.copy() for _ in range(10)], "b": b, "a": a}, path)
    ckpt = st.open(path)
    target = [np.zeros_like(w) for _ in range(10)]
    edits = {
        "lora": lambda: tree.map(lambda x: x + 2 * (ckpt["b"] @ ckpt["a"]), ckpt["w"]),
        "read lora": lambda: tree.map(lambda x: x + 2 * ckpt["b"][:] @ ckpt["a"][:], ckpt["w"]),
        "stack": lambda: tree.at(ckpt, "w", apply=np.stack)["w"],
    }
    target = np.stack(target) if edit == "stack" else target
    tracemalloc.start()
    try:
        st.restore({"w": target}, {"w": edits[edit]()}, memory=memory)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # A function that reads its leaves holds a few whole ones instead.
    assert peak < (5 * w.nbytes if edit == "read lora" else memory)
    assert_same(target[-1], w if edit == "stack" else w + 2 * (b @ a))


def test_torch_gets_real_arrays_instead_of_reading_each_element():
    import torch

    leaf, reads = Counted(np.arange(10_000.0).reshape(100, 100)), []
    leaf.read = lambda box, into: (reads.append(box), Counted.read(leaf, box, into))
    found = tree.map(lambda x: torch.tensor(x.T), [leaf])[0]
    assert torch.equal(found, torch.from_numpy(leaf.values.T)) and len(reads) < 100
