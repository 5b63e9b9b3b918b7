"""Who writes what, for any sharding; and that any other sharding reads it right."""

import tempfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis.strategies import booleans, data, sampled_from

import statetree as st
from tests.saving.simulated import on_threads, plan
from tests.sharding.strategies import counting, cut, rank_count, shard_of, sharded, shardings


@given(sharded, booleans(), sampled_from([96, 512, 1 << 27]))
def test_each_object_has_one_writer_who_holds_it_and_each_element_one_object(
    case, declared, memory
):
    shape, sharding = case
    values, ranks = counting(shape), range(rank_count(sharding))
    shards = [shard_of(values, sharding, rank, declared) for rank in ranks]
    plans = plan([{"x": shard} for shard in shards], memory)
    (entry,) = plans[0].manifest.arrays
    space = values.reshape(entry.form.space.shape)
    objects, elements = Counter(), []
    for rank in ranks:
        for _, _, written in plans[rank].share.writes:
            objects[written.name] += 1
            stored = cut(space, written.box).ravel()
            assert set(stored) <= set(shards[rank].data.ravel())
            elements += stored.tolist()
    assert set(objects.values()) == {1}
    assert sorted(elements) == values.ravel().tolist()


@settings(max_examples=40)
@given(sharded, booleans(), sampled_from(["directory", "packed"]), data())
def test_any_sharding_written_is_read_right_under_any_other(case, declared, layout, data):
    shape, sharding = case
    assume(rank_count(sharding) <= 9)
    values, other = counting(shape), data.draw(shardings(shape))
    with tempfile.TemporaryDirectory() as folder:

        def save(rank):
            tree = {"x": shard_of(values, sharding, rank, declared)}
            st.save(tree, f"{folder}/c", layout=layout)

        on_threads(rank_count(sharding), save)
        ckpt = st.open(f"{folder}/c")
        assert np.array_equal(ckpt["x"], values)
        assert ckpt["x"].spec.sharding == sharding or not declared
        for rank in range(rank_count(other)):
            found = st.load(ckpt, {"x": shard_of(values * 0, other, rank)})["x"]
            assert np.array_equal(found.data, shard_of(values, other, rank).data)


def loads(trees):
    return np.array([each.share.nbytes for each in plan(trees)])


def hollow(*shape):
    return np.broadcast_to(np.zeros((), "float32"), shape)


def test_replicas_are_written_once_and_evenly():
    shapes = [(50257, 768)] + [(768, 2304), (768, 768), (768, 3072), (3072, 768), (768,)] * 12
    model = {str(i): hollow(*shape) for i, shape in enumerate(shapes)}
    total = sum(array.nbytes for array in model.values())
    copies = loads([st.ModelState(model, {"replicated": True})] * 4)
    hybrid = st.NamedSharding(st.Mesh({"copy": 3, "dp": 2}), st.P("dp"))

    def shard(array, rank):
        (box,) = hybrid.regions(array.shape, rank)
        return st.Shard(hollow(*box.shape), array.shape, box.offset, sharding=hybrid)

    halves = loads([{name: shard(x, rank) for name, x in model.items()} for rank in range(6)])
    for found in (copies, halves):
        assert found.sum() == total and found.max() < 1.1 * found.mean()


def rows(start, stop):
    return {"w": st.Shard(counting((8, 2))[start:stop], (8, 2), (start, 0))}


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ([rows(0, 3), rows(4, 8)], r"w, float32\[8, 2\], leave a gap at \[3:4, 0:2\]"),
        ([rows(0, 5), rows(3, 8)], r"w, float32\[8, 2\], overlap at \[3:5, 0:2\]"),
        ([rows(0, 4), {}], r"leave a gap at \[4:8, 0:2\]"),
        ([rows(0, 4), {"w": st.Shard(hollow(8), (8, 2), 8)}], "Only some ranks give flat"),
        ([rows(0, 8), {"w": hollow(8, 2)}], r"a shard of float32\[8, 2\] on rank 0; float32"),
        ([rows(0, 4), {"w": st.Shard(hollow(5, 2), (9, 2), (4, 0))}], r"\[9, 2\] on rank 1"),
    ],
)
def test_shards_that_do_not_make_one_array_are_refused_with_the_place(trees, message):
    with pytest.raises(st.StateTreeError, match=message):
        plan(trees)


def test_a_shard_must_lie_where_its_sharding_says():
    line = st.NamedSharding(st.Mesh({"dp": 2}), st.P("dp"))
    with pytest.raises(ValueError, match="w is not where its sharding puts rank 1"):
        plan([{"w": st.Shard(hollow(4), (8,), (0,), sharding=line)}] * 2)


@pytest.mark.parametrize("offset", [(0, 0), 0])
def test_shards_made_by_hand_for_one_place_must_agree_in_every_element(offset, path):
    def save(rank):
        values = np.zeros((300, 300) if offset else 90_000, "float32")
        values.flat[777] = rank
        with pytest.raises(
            st.StateTreeError, match=r"w overlap at \[0:300, 0:300\]: ranks 0 and 1"
        ):
            st.save({"w": st.Shard(values, (300, 300), offset)}, path)

    on_threads(2, save)
    assert not path.exists()


def test_boxes_to_read_may_overlap_and_leave_gaps(path):
    st.save({"w": counting((8, 2))}, path)

    def restore(rank):
        target = st.Shard(np.zeros((3, 2), "float32"), (8, 2), (rank, 0))
        st.restore({"w": target}, path)
        assert np.array_equal(target.data, counting((8, 2))[rank : rank + 3])

    on_threads(3, restore)
