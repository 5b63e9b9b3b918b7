"""The arithmetic on boxes, held to what NumPy does with the elements themselves."""

import numpy as np
from hypothesis import given
from hypothesis.strategies import data, integers, lists

from statetree.sharding.box import Box, blocks, cells, cover_fault, flat_span, points, unflatten
from tests.sharding.strategies import boxes, counting, cut, shapes


def elements(shape, *listed):
    return [int(n) for box in listed for n in cut(counting(shape), box).ravel()]


@given(shapes, data())
def test_an_intersection_holds_the_elements_of_both(shape, data):
    a, b = data.draw(boxes(shape)), data.draw(boxes(shape))
    both = sorted(set(elements(shape, a)) & set(elements(shape, b)))
    assert a.intersect(b) == b.intersect(a)
    assert elements(shape, a.intersect(b)) == both if both else a.intersect(b) is None
    if both:
        assert cut(counting(shape), a)[a.intersect(b).index(a)].ravel().tolist() == both


@given(shapes, data())
def test_a_flat_range_is_cut_into_a_few_boxes_in_order(shape, data):
    span = data.draw(boxes((counting(shape).size,)))
    found, wanted = list(unflatten(span, shape)), list(range(span.offset[0], span.stop[0]))
    assert elements(shape, *(box for box, _ in found)) == wanted
    assert all(elements(shape, box) == wanted[part] for box, part in found)
    assert len(found) < 2 * len(shape)


@given(shapes, data())
def test_a_flat_span_runs_from_the_first_element_of_a_box_to_its_last(shape, data):
    box = data.draw(boxes(shape))
    first, *_, last = elements(shape, box) * 2
    assert flat_span(box, shape) == Box.between(first, last + 1)


@given(shapes, integers(1, 50), data())
def test_blocks_are_small_and_give_the_box_in_order(shape, limit, data):
    box = data.draw(boxes(shape))
    assert elements(shape, *blocks(box, limit)) == elements(shape, box)
    assert all(0 < block.size <= limit for block in blocks(box, limit))


@given(shapes, data())
def test_the_cells_of_a_box_are_those_of_its_elements(shape, data):
    box, cell = data.draw(boxes(shape)), data.draw(boxes(shape)).shape
    expected = {tuple(np.array(point) // cell) for point in points(box)}
    assert list(points(cells(box, cell))) == sorted(expected)


@given(shapes, data())
def test_a_cover_is_faulted_exactly_when_an_element_is_not_held_once(shape, data):
    listed = data.draw(lists(boxes(shape), max_size=3))
    counts = np.zeros(shape, int)
    for box in listed:
        cut(counts, box)[...] += 1
    fault = cover_fault(shape, listed)
    assert (fault is None) == (counts == 1).all()
    if fault:
        named = counts[
            tuple(slice(*map(int, s.split(":"))) for s in fault.split("[")[1][:-1].split(","))
        ]
        assert named.size and ((named == 0) if "gap" in fault else (named > 1)).all()


def test_many_irregular_boxes_are_checked():
    """Each row is cut at a place of its own, so the boxes share no grid."""
    rows = 9000
    listed = [Box((i, 0), (1, i + 1)) for i in range(rows)]
    listed += [Box((i, i + 1), (1, rows - i)) for i in range(rows)]
    assert cover_fault((rows, rows + 1), listed) is None
    assert cover_fault((rows, rows + 1), listed[:-1]) == "leave a gap at [8999:9000, 9000:9001]"
