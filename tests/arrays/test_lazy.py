import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from hypothesis.extra import numpy as some_numpy

import statetree as st
from statetree import tree
from statetree.arrays import indexing, mapping
from statetree.arrays.lazy import InlineArray
from statetree.sharding.spec import ML_DTYPES

SHAPES = [(), (0, 3), (7,), (5, 6), (4, 3, 5), (2, 1, 3, 2), (700, 130)]
ARRAYS = [np.arange(np.prod(shape), dtype="int32").reshape(shape) for shape in SHAPES]


class Counted(InlineArray):
    """A leaf that counts the elements that are read from it."""

    def __init__(self, values):
        super().__init__(st.Spec(values.shape, values.dtype), "torch", values)
        self.count = 0

    def read(self, box, into):
        self.count += box.size
        super().read(box, into)


@pytest.fixture(scope="module", params=["directory", "packed"])
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("lazy") / "ckpt"
    st.save(ARRAYS, path, layout=request.param, memory=1 << 20)  # small chunks
    return st.open(path)


@some.composite
def indices(draw, shape):
    """Integers, slices, lists, arrays, masks, None and `...`, some of them out of range."""
    items, axis = [], 0
    while axis < len(shape) and draw(some.integers(0, 5)):
        n, kind = shape[axis], draw(some.sampled_from("iisssllamMnbe"))
        number = some.integers(-n - (kind == "i"), max(n - 1, 0))
        masked = shape[axis : axis + 1 + (kind == "M" and n < 10)]
        choices = {
            "i": number,
            "s": some.slices(n),
            "l": some.lists(number, max_size=3),
            "a": some_numpy.arrays(
                "int16", some.sampled_from([(), (2, 1), (1, 3)]), elements=number
            ),
            "m": some_numpy.arrays(bool, masked),
            "n": some.none(),
            "b": some.booleans(),
            "e": some.just(...),
        }
        items.append(draw(choices[kind.lower()]))
        axis += len(masked) * (kind not in "nb")
    return items[0] if len(items) == 1 and draw(some.booleans()) else tuple(items)


def assert_same(found, expected):
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


@settings(max_examples=300)
@given(
    data=some.data(), number=some.integers(0, len(SHAPES) - 1), gap=some.sampled_from([0, 1 << 20])
)
def test_any_index_on_a_lazy_leaf_equals_the_same_index_on_the_array(saved, data, number, gap):
    key = data.draw(indices(SHAPES[number]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing, "_GAP", gap)
        try:
            expected = ARRAYS[number][key]
        except IndexError:
            with pytest.raises(IndexError):
                saved[number][key]
        else:
            assert_same(saved[number][key], expected)


@settings(max_examples=150)
@given(data=some.data(), number=some.integers(2, 5))
def test_any_part_of_a_lazy_slice_equals_that_of_the_array(data, number):
    array = ARRAYS[number]
    first = data.draw(some_numpy.basic_indices(array.shape, allow_newaxis=True))
    sliced, expected = tree.map(lambda x: x[first], Counted(array)), np.asarray(array[first])
    second = data.draw(some_numpy.basic_indices(expected.shape))
    np.testing.assert_array_equal(np.asarray(sliced[second]), expected[second], strict=True)


def test_rows_that_lie_far_apart_are_read_without_those_between():
    leaf = Counted(np.broadcast_to(np.float32(1), (100_000, 1000)))
    assert leaf[[5, 99_000, 5]].shape == leaf[::40_000].shape == (3, 1000)
    assert leaf.count == 5000


def test_numpy_and_dask_take_a_leaf(saved):
    import dask.array

    leaf, array = saved[-1], ARRAYS[-1]
    assert_same(np.asarray(leaf), array)
    assert_same(leaf * 2 - np.sqrt(leaf), array * 2 - np.sqrt(array))
    assert_same(np.concatenate([leaf, leaf]), np.concatenate([array, array]))
    assert (leaf.max(), np.mean(leaf), len(leaf)) == (array.max(), array.mean(), 700)
    assert_same(np.stack(list(saved[3])), ARRAYS[3])
    for chunks in ("auto", (300, 50)):
        assert_same(dask.array.from_array(leaf, chunks).sum(0).compute(), array.sum(0))
    counted = Counted(array)
    assert dask.array.from_array(counted).shape == np.shape(counted) and not counted.count


def test_a_leaf_cannot_be_written_to(saved):
    leaf = saved[2]
    with pytest.raises(TypeError, match="read-only"):
        leaf += 1
    leaf[...][0] = 99
    assert leaf[0] == 0


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_come_as_ml_dtypes_arrays(path, name):
    array = np.linspace(-2, 2, 12).astype(getattr(ml_dtypes, name))
    st.save({"w": array}, path)
    leaf = st.open(path)["w"]
    assert_same(leaf[::-3], array[::-3])
    assert_same(leaf.astype("float16")[:], array.astype("float32").astype("float16"))


EDITS = {
    "cast": lambda x: x.astype("float16"),
    "cast twice": lambda x: x.astype("int8").astype("float64"),
    "slice": lambda x: x[1:, ::-2],
    "arithmetic": lambda x: (x + x * 3) / 2 - np.arange(6),
    "broadcast": lambda x: np.maximum(x[:, 2:3], x[0]),
    "grow": lambda x: np.concatenate([np.ones((5, 2), "float32"), x, x[:, :0], x[:, :1]], axis=-1),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_reads_nothing_until_it_is_used_and_then_only_what_is_asked(edit, path):
    array = np.linspace(0, 99, 30, dtype="float32").reshape(5, 6)
    leaf = Counted(array)
    edited = tree.map(edit, {"w": leaf})
    assert (leaf.count, edited["w"].kind) == (0, "torch")
    assert_same(edited["w"][2, 2:3], edit(array)[2, 2:3])
    assert 0 < leaf.count <= 2
    st.save(edited, path)
    assert_same(st.open(path)["w"][...], edit(array))


def zero_first_row(x):
    x = x.copy()
    x[0] = 0
    return x


@pytest.mark.parametrize(
    "edit", [zero_first_row, lambda x: x.T, lambda x: np.pad(x, 1), lambda x: x[[2, 0]]]
)
def test_any_function_of_arrays_maps_over_lazy_leaves(edit):
    edited = tree.map(edit, [Counted(ARRAYS[3])])[0]
    assert_same(edited[...], edit(ARRAYS[3]))
    assert edited.kind == "torch"


def test_a_function_that_reads_its_leaves_is_computed_a_leaf_at_a_time(path, monkeypatch):
    monkeypatch.setattr(mapping, "KEPT", 1)
    size = 1 << 20
    leaves = [Counted(np.broadcast_to(np.uint8(i), size)) for i in range(40)]
    st.save([np.ones(3)], path)  # so that imports are not counted
    tracemalloc.start()
    try:
        edited = tree.map(lambda x: np.asarray(x) + 1, leaves)
        st.save(edited, path, overwrite=True, memory=4 * size)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * size
    assert [leaf[-1] for leaf in st.open(path).tree] == list(range(1, 41))


def test_a_random_function_gives_one_result_or_an_error_and_never_a_mixture(monkeypatch):
    monkeypatch.setattr(mapping, "KEPT", 1)
    leaves, random = [Counted(np.zeros(500)) for _ in range(6)], np.random.default_rng(0)
    noisy = tree.map(lambda x: x[...] + random.random(500), leaves)
    assert picture(noisy) == picture(noisy)
    shift = 1
    shifted = tree.map(lambda x: x[...] + shift, leaves)
    shift = 2
    with pytest.raises(st.StateTreeError, match="other values when it was run again"):
        picture(shifted)


def picture(leaves):
    return [leaf.tolist() for leaf in leaves]


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_cast_that_overflows_warns_as_numpys_does(path, dtype):
    st.save({"large": np.array([1.0, 1e6]), "infinite": np.array([1.0, np.inf])}, path)
    with pytest.warns(RuntimeWarning, match=f"too large for {dtype}"):
        st.open(path)["large"].astype(dtype)[:]
    with warnings.catch_warnings(action="error"):
        st.open(path)["infinite"].astype(dtype)[:]


def test_a_0d_leaf_promotes_by_its_dtype_under_every_numpy(path):
    st.save({"codes": np.full(3, 200, np.uint8), "gain": np.array(3, np.int64)}, path)
    saved = st.open(path)
    scaled = st.tree.map(lambda x: x * saved["gain"], {"codes": saved["codes"]})["codes"]
    assert scaled.dtype == np.int64 and np.asarray(scaled).tolist() == [600] * 3


@pytest.mark.parametrize("name", ["bool", "uint16", "float32", "complex64", *ML_DTYPES])
def test_to_torch_gives_a_tensor_of_just_that_slice(name):
    import torch

    if not hasattr(torch, name):
        pytest.skip(f"This torch has no {name}.")
    tensor = torch.arange(1, 25).reshape(4, 6).float().to(getattr(torch, name))
    leaf = Counted(tensor.view(torch.uint8).numpy().view(st.Spec((), name).dtype))
    assert leaf.to_torch(1).shape == (6,) and leaf.count == 6
    for found, expected in (
        (leaf.to_torch(), tensor),
        (leaf.to_torch((2, 3)), tensor[2, 3]),
        (leaf.to_torch(index=np.s_[:0]), tensor[:0]),
        (leaf.to_torch(np.s_[::-3, 1]), torch.stack([tensor[3, 1], tensor[0, 1]])),
        (tree.map(lambda x: x.T.to_torch(np.s_[1:3]), [leaf])[0], tensor.T[1:3]),
    ):
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
