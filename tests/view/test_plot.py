import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import statetree as st
from statetree.view import scan

RANDOM = np.random.default_rng(0)


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def pixels_inside(ax):
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    left, bottom, right, top = ax.get_window_extent().extents.astype(int)
    return np.asarray(canvas.buffer_rgba())[::-1][bottom : top + 1, left : right + 1, :3].reshape(
        -1, 3
    )


def test_a_histogram_counts_as_numpy_does(path, ax):
    array = RANDOM.normal(size=(1200, 1000)).astype("float32")
    array[0, :3] = np.nan, np.inf, 40
    st.save({"w": array}, path)
    st.plot.histogram(st.open(path)["w"], 30, ax=ax)
    counts, edges = np.histogram(array[np.isfinite(array)].astype("float64"), 30)
    drawn = ax.patches[0].get_data()
    assert np.array_equal(drawn.values, counts) and np.allclose(drawn.edges, edges)
    assert ax.get_title() == "w\nfloat32[1200, 1000], 1 NaN, 1 inf"


def test_a_heat_map_shows_one_outlier_and_one_nan_among_millions(path, ax):
    array = RANDOM.normal(size=(2003, 1001)).astype("float32")
    array[1234, 567], array[2002, 0] = -500, np.nan
    st.save({"w": array}, path)
    st.plot.heatmap(st.open(path)["w"], size=5000, ax=ax)
    for ring, place in zip(list(ax.collections), [(0, 2002), (567, 1234)], strict=True):
        assert np.allclose(ring.get_offsets(), [place], atol=12)
        ring.remove()
    colours = set(map(tuple, pixels_inside(ax).tolist()))
    assert {(0, 224, 0), tuple(ax.images[0].cmap(0, bytes=True)[:3])} <= colours


@pytest.mark.parametrize("shape", [(23, 17), (9, 4, 5), (31,), ()])
def test_each_cell_of_a_heat_map_holds_its_largest_value(shape, ax, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK", 7)
    array = np.asarray(RANDOM.normal(size=shape))
    table = array.reshape(shape[0] if len(shape) > 1 else 1, -1)
    expected = np.zeros(np.minimum(table.shape, 4))
    for index, value in np.ndenumerate(table):
        cell = tuple(np.multiply(index, expected.shape) // table.shape)
        expected[cell] = max(expected[cell], value, key=abs)
    assert np.array_equal(st.plot.heatmap(array, 4, ax=ax).images[0].get_array(), expected)


@pytest.mark.parametrize(
    "array", [np.zeros(5), np.full(3, np.nan), np.array([True]), np.full(2, 1e30)]
)
def test_arrays_without_a_range_are_drawn_too(array):
    left, right = Figure().subplots(2)
    st.plot.histogram(array, ax=left)
    assert left.patches[0].get_data().values.sum() == np.isfinite(array).sum()
    assert st.plot.heatmap(array, ax=right).images[0].get_array().shape == (1, array.size)


def test_norms_puts_layers_down_and_steps_across(path, ax):
    with st.Run(path) as run:
        run.save(5, {"$\\bad$": np.ones(4), "b": np.zeros(4), "step": 5})
        run.save(7, {"$\\bad$": np.full(4, 3.0), "b": np.array([0, 0, 1, np.nan]), "step": 7})
    st.plot.norms(path, ax=ax)
    assert ax.images[0].get_array().tolist() == [[1, 3], [0, None]]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$\\bad$", "b"]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["5", "7"]
    assert [0, 224, 0] in pixels_inside(ax).tolist()


def test_a_tree_in_place_of_an_array_is_refused():
    with pytest.raises(TypeError, match="Expected one array"):
        st.plot.histogram({"w": np.ones(2)})


def test_a_folder_without_steps_and_bin_edges_are_refused_plainly(path, ax):
    with pytest.raises(ValueError, match="no steps"):
        st.plot.norms(path, ax=ax)
    with pytest.raises(ValueError, match="bins is a count"):
        st.plot.histogram(np.ones(3), bins=np.arange(3), ax=ax)


@pytest.mark.parametrize("to", [None, "torch"])
def test_a_plot_carries_the_leafs_path(path, to):
    w = np.ones((2, 2))
    tree = {"model": {"$\\bad$": w + 1, "embed": w, "head": w}}
    st.export(tree, path, to) if to else st.save(tree, path)
    model = st.open(path)["model"]
    for leaf, name in (
        (model["$\\bad$"], "model/$\\bad$\n"),
        (model["head"], "model/embed = model/head\n"),
        (st.tree.map(np.negative, model)["$\\bad$"], "edit of model/$\\bad$\n"),
        (w, ""),
    ):
        for plot, ax in zip(
            (st.plot.histogram, st.plot.heatmap), Figure().subplots(2), strict=True
        ):
            assert plot(leaf, ax=ax).get_title() == f"{name}float64[2, 2]"
    pixels_inside(st.plot.heatmap(model["$\\bad$"], ax=Figure().subplots()))
