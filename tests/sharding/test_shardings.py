"""The laws of every sharding, and what each kind refuses."""

import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.strategies import data

import statetree as st
from statetree.sharding.shardings import Sharding
from tests.sharding.strategies import boxes, cut, rank_count, sharded


@given(sharded)
def test_the_distinct_boxes_of_all_ranks_hold_each_element_once(case):
    shape, sharding = case
    counts = np.zeros(shape, int)
    for box in {box for r in range(rank_count(sharding)) for box in sharding.boxes(shape, r)}:
        cut(counts, box)[...] += 1
    assert (counts == 1).all()
    assert sharding.boxes(shape, rank_count(sharding)) == []


@given(sharded, data())
def test_touching_holders_and_cuts_agree_with_asking_every_rank(case, data):
    shape, sharding = case
    holders = {}
    for rank in range(rank_count(sharding)):
        for region in sharding.regions(shape, rank):
            if region.size:
                holders.setdefault(region, []).append(rank)
    assert all(list(sharding.holders(shape, region)) == ranks for region, ranks in holders.items())
    box = data.draw(boxes(sharding.space(shape)))
    assert sorted(sharding.touching(shape, box)) == sorted(r for r in holders if r.intersect(box))
    starts = [sorted({r.offset[axis] for r in holders}) for axis in range(len(box.shape))]
    assert list(map(list, sharding.cuts(shape))) == starts


@given(sharded)
def test_a_sharding_is_a_value_that_survives_json_and_pickle(case):
    _, sharding = case
    text = json.dumps(sharding.to_json())
    for copy in (Sharding.from_json(json.loads(text)), pickle.loads(pickle.dumps(sharding))):
        assert copy == sharding and hash(copy) == hash(sharding)


@pytest.mark.parametrize(("rows", "count"), [(7, 3), (2, 4), (101, 4), (5, 4)])
def test_uneven_rows_are_cut_as_torch_chunks_them(rows, count):
    sharding = st.NamedSharding(st.Mesh({"dp": count}), st.P("dp"))
    found = [box.shape[0] for rank in range(count) for box in sharding.boxes((rows,), rank)]
    assert found == [len(part) for part in torch.arange(rows).chunk(count)]


def test_the_record_of_a_regular_sharding_does_not_grow_with_its_ranks():
    mesh = st.Mesh(np.arange(4096).reshape(8, 512).T, ("dp", "tp"))
    assert len(json.dumps(st.NamedSharding(mesh, st.P(("tp", "dp"))).to_json())) < 200


LINE = st.Mesh({"dp": 2})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.Mesh([0, 0], "dp"), "twice"),
        (lambda: st.Mesh([[0, 1]], "dp"), "one name per axis"),
        (lambda: st.Mesh({"dp": 0}), "at least one rank"),
        (lambda: st.Mesh({"dp": -1}), "at least one rank"),
        (lambda: st.P(0), "names of mesh axes"),
        (lambda: st.NamedSharding(LINE, st.P("tp")), "must name axes"),
        (lambda: st.NamedSharding(LINE, st.P("dp", "dp")), "at most once"),
        (lambda: st.NamedSharding({"dp": 2}, st.P("dp")), "takes a statetree.Mesh"),
        (lambda: st.Spec((4,), "f4", st.NamedSharding(LINE, st.P(None, "dp"))), "more axes"),
        (lambda: st.Spec((9,), "f4", st.FlatSharding(LINE, 4)), "past the end"),
        (lambda: st.Spec((-1,), "f4"), "negative"),
        (lambda: st.Spec((1,), object), "cannot be stored"),
        (lambda: st.Shard(np.zeros(3), (4,), (2,)), r"\[2:5\] does not lie"),
        (lambda: st.Shard(np.zeros((2, 2)), (4, 2), 2), "one offset per axis"),
        (lambda: st.Shard([1, 2], (4,), (0,)), "tensor or an array"),
        (lambda: st.PerRank(1, resize="drop"), "resize"),
    ],
)
def test_nonsense_is_refused_where_it_is_built(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_an_axis_name_alone_is_a_partition():
    assert st.NamedSharding(LINE, "dp") == st.NamedSharding(LINE, st.P("dp"))
