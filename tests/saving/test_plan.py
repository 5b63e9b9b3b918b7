"""A repeated save reuses its plan, and stores just what a first save would."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

import statetree as st
from statetree.saving import plan
from statetree.storage.writer import Writer
from tests.saving.simulated import on_threads
from tests.saving.test_merge import Cursor
from tests.storage import reader
from tests.storage.samples import manifest_of
from tests.training import adam, assert_resumes, mlp, train


@pytest.fixture
def planned():
    """Counts the times that the bulk of a tree is merged."""
    plan._last.clear()
    with mock.patch.object(plan, "merge_bulk", wraps=plan.merge_bulk) as merge:
        yield merge


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_a_training_loop_is_planned_once_and_each_save_has_its_own_values(
    layout, tmp_path, planned
):
    state = train(adam(mlp()), range(1)) | {"rng": st.RNG(), "step": 1}
    for step in range(2, 6):
        train(state, [step])["step"] = step
        state["optim"].param_groups[0]["lr"] = step / 100
        save = st.save if step % 2 else lambda *a, **k: st.save_async(*a, **k).result()
        save(state, tmp_path / str(step), layout=layout)
        found = st.load(tmp_path / str(step))
        assert found["step"] == found["optim"]["state"]["0.bias"]["step"] == step
        assert found["optim"]["param_groups"][0]["lr"] == step / 100
        assert torch.equal(found["model"]["2.weight"], state["model"][2].weight)
    assert planned.call_count == 1
    assert_resumes(lambda: adam(mlp()), tmp_path / "again")


W = np.arange(6.0).reshape(2, 3)
CHANGES = {
    "shape": ({"w": W}, {"w": W.reshape(3, 2)}),
    "dtype": ({"w": W}, {"w": W.astype("f4")}),
    "kind": ({"w": W}, {"w": torch.from_numpy(W)}),
    "key": ({"w": W}, {"v": W}),
    "type of key": ({1: W}, {True: W}),
    "order": ({"a": W, "b": W + 1}, {"b": W + 1, "a": W}),
    "tie": ({"a": W, "b": W}, {"a": W, "b": W + 1}),
    "container": ([W], (W,)),
    "value to array": ({"w": W, "x": 1}, {"w": W, "x": W + 1}),
    "notes": tuple(st.ModelState({"w": W}, {}, {"w": note}) for note in ("parameter", "frozen")),
    "meta": tuple(st.ModelState({"w": W}, {"versions": {"": {"version": n}}}) for n in (1, 2)),
    "shard": ({"w": st.Shard(W, (2, 3), (0, 0))}, {"w": st.Shard(W.ravel(), (2, 3), 0)}),
}


def stored(path):
    """The manifest, but for what is one save's own; and the values, by the independent reader."""
    own = "id", "time", "crc32c"
    return {k: v for k, v in manifest_of(path).items() if k not in own}, repr(reader.read(path))


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_structure_or_specs_is_planned_anew(change, tmp_path, planned):
    before, after = CHANGES[change]
    st.save(after, tmp_path / "first")
    st.save(before, tmp_path / "between")
    st.save(after, tmp_path / "again")
    assert planned.call_count == 3
    assert stored(tmp_path / "again") == stored(tmp_path / "first")


def test_a_change_on_one_rank_is_planned_anew_on_all(tmp_path, planned):
    def save(rank):
        for step in range(3):
            extra = {"late": np.ones(4)} if rank == 2 and step else {}
            st.save({"w": np.zeros(3)} | extra, tmp_path / str(step))

    on_threads(3, save)
    assert planned.call_count == 2
    assert [list(st.open(tmp_path / str(step))) for step in (0, 2)] == [["w"], ["w", "late"]]


def test_replicas_are_compared_at_each_save(tmp_path, planned):
    def save(rank):
        w = np.zeros(5000)
        st.save({"w": w}, tmp_path / "0")
        w[-1] = rank
        with pytest.raises(st.StateTreeError, match="different values"):
            st.save({"w": w}, tmp_path / "1")

    on_threads(2, save)
    assert planned.call_count == 1


values = some.lists(some.integers(0, 1), min_size=3, max_size=3)


@settings(max_examples=15)
@given(some.lists(some.tuples(values, values, values), min_size=2, max_size=3))
def test_which_ranks_agree_may_change_from_save_to_save(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("steps")

    def tree(rank, step):
        plain, scalar, buffer = (each[rank] for each in steps[step])
        model = st.ModelState({"w": W, "mean": np.full(3, buffer)}, {}, {"mean": "buffer"})
        rows = st.Shard(np.full((1, 2), step), (3, 2), (rank, 0))
        return {"model": model, "rows": rows, "loss": plain, "count": np.array(scalar)}

    for step in range(len(steps)):
        on_threads(3, lambda rank, step=step: st.save(tree(rank, step), folder / str(step)))
    plan._last.clear()
    on_threads(3, lambda rank: st.save(tree(rank, step), folder / "fresh"))
    assert stored(folder / str(step)) == stored(folder / "fresh")


def test_trees_that_only_their_values_can_reconcile_are_merged_whole(tmp_path):
    def save(rank):
        for step in range(2):
            part = {"n": step, "w": np.full(3, step)} if rank else {"n": step}
            st.save({"part": part}, tmp_path / str(step))

    on_threads(2, save)
    found = st.load(tmp_path / "1")["part"]
    assert (found["n"], found["w"].tolist()) == (1, [1, 1, 1])


def test_rank_0s_choice_of_replicas_holds_for_all(path):
    whole = st.NamedSharding(st.Mesh({"dp": 2}), st.P())

    def save(rank):
        tree = {"w": st.Shard(np.full(5, 1.0 + rank), (5,), (0,), sharding=whole)}
        st.save(tree, path, replicas="check" if rank else "first")

    with pytest.warns(UserWarning, match="first holder"):
        on_threads(2, save)
    assert st.load(path)["w"].tolist() == [1] * 5


def test_keys_that_are_equal_but_of_other_types_lose_no_ranks_value(path):
    on_threads(2, lambda rank: st.save({"w": W, np.int64(1) if rank else 1: 10 + rank}, path))
    assert list(st.open(path)[1]) == [10, 11]


def test_the_order_of_a_ties_names_does_not_matter(tmp_path):
    def save(rank):
        same, own = np.ones(3), np.full(3, rank)
        tree = {"x": same, "holder": Cursor(same), "mine": st.PerRank(own), "other": Cursor(own)}
        st.save(dict(reversed(tree.items())) if rank else tree, tmp_path / "a")
        st.save(tree, tmp_path / "b")

    on_threads(2, save)
    for name in "ab":
        assert [x[0] for x in st.open(tmp_path / name)["other"]["at"]] == [0, 1]


def test_each_array_has_one_zarr_json_and_the_ranks_share_the_work(path):
    written = []

    def write(writer, name, data, real=Writer.write):
        if name.startswith("w") and name.endswith("/zarr.json"):
            written.append((name, id(writer.share)))
        real(writer, name, data)

    def save(rank):
        st.save({f"w{i}": st.Shard(np.ones(8), (32,), (8 * rank,)) for i in range(100)}, path)

    with mock.patch.object(Writer, "write", write):
        on_threads(4, save)
    names, writers = zip(*written, strict=True)
    assert sorted(names) == sorted(f"w{i}/zarr.json" for i in range(100))
    assert max(Counter(writers).values()) < 40
