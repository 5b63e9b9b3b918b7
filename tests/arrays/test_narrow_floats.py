"""No sum is taken in a float that is narrower than float32. The truth is NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from matplotlib.figure import Figure

import statetree as st
from statetree.sharding.spec import ML_DTYPES, as_dtype

NAMES = ["float16", *ML_DTYPES]
METHODS = "sum mean std var min max argmax trace cumsum".split()
FUNCTIONS = [
    *(getattr(np, name) for name in (*METHODS, "nansum", "nanmean", "nanstd", "average", "median")),
    *(lambda x, name=name: getattr(x, name)() for name in METHODS),
    np.linalg.norm,
    np.add.reduce,
    np.add.accumulate,
    lambda x: x.std(axis=0, ddof=1),
    lambda x: np.mean(a=x, axis=1, keepdims=True),
    lambda x: np.vdot(x, x),
    lambda x: np.dot(x, x),
    lambda x: np.einsum("ij,ij->", x, x),
    lambda x: np.percentile(x, 90),
    lambda x: np.linalg.multi_dot([x, x, x]),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    values = np.abs(np.random.default_rng(0).normal(2, 0.2, (256, 256))).astype("float32")
    with st.Run(tmp_path_factory.mktemp("narrow")) as run:
        for step in (1, 2):
            run.save(step, {name: (values * step).astype(as_dtype(name)) for name in NAMES})
    return run


def truth(leaf):
    return leaf[...].astype("float32").astype("float64")


@pytest.mark.parametrize("name", NAMES)
def test_every_reduction_of_a_lazy_leaf_is_right_inside_and_outside_a_map(run, name):
    leaf = run.open(1)[name]
    for function in FUNCTIONS:
        for found in (function(leaf), st.tree.map(function, [leaf])[0]):
            found = np.asarray(found).astype("float32")
            np.testing.assert_allclose(found, function(truth(leaf)), rtol=1e-3, atol=1e-6)
    assert leaf.sum().dtype == np.float32 and leaf.max().dtype == leaf.dtype
    squares = st.tree.map(lambda x: (x * x).mean(), [leaf])[0]
    assert squares == pytest.approx(truth(leaf * leaf).mean(), rel=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_history_stats_diff_and_plots_are_right(run, name):
    leaf = run.open(1)[name]
    first, second = truth(leaf), truth(run.open(2)[name])
    for stat, index in ((np.std, None), ("std", None), (np.std, np.s_[:]), ("std", np.s_[:])):
        found = run.history(name, stat, index=index).column("value")
        assert found == pytest.approx([first.std(), second.std()], rel=1e-4)
    row = st.stats(run.open(1))[name]
    assert [row["mean"], row["norm"]] == pytest.approx([first.mean(), np.linalg.norm(first)])
    relative = np.linalg.norm(first - second) / np.linalg.norm(first)
    assert st.diff(run.open(1), run.open(2), name)[0]["relative"] == pytest.approx(relative)
    left, right = Figure().subplots(2)
    counts = st.plot.histogram(leaf, 10, ax=left).patches[0].get_data().values
    assert np.array_equal(counts, np.histogram(first, 10)[0])
    image = st.plot.norms(run, name, relative=False, ax=right).images[0].get_array()
    assert image[0].tolist() == pytest.approx([np.linalg.norm(first), np.linalg.norm(second)])


def test_narrow_numbers_are_compared_within_the_tolerance():
    a, b = ({"loss": ml_dtypes.bfloat16(value)} for value in (1, 1.0078125))
    assert st.diff(a, b)[0]["largest"] == 0.0078125 and not st.diff(a, b, rtol=0.01)
