import copy
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some
from hypothesis.extra import numpy as some_numpy

import statetree as st
from statetree.view import scan
from tests.ranks import on_ranks

RANDOM = np.random.default_rng(0)


def assert_agrees_with_numpy(row, array):
    wide = (
        np.abs(array.astype("complex128")) if array.dtype.kind == "c" else array.astype("float64")
    )
    finite = wide[np.isfinite(wide)]
    counts = (wide == 0).sum(), np.isnan(wide).sum(), np.isinf(wide).sum()
    assert (row["zeros"], row["nans"], row["infs"]) == counts
    assert (row["shape"], row["dtype"]) == (array.shape, array.dtype.name)
    assert row["norm"] == pytest.approx(np.linalg.norm(finite), rel=1e-12)
    for name in ("min", "max", "mean", "std"):
        expected = getattr(finite, name)() if finite.size else np.nan
        rounding = 1e-14 * np.abs(finite).max(initial=0)
        assert row[name] == pytest.approx(expected, rel=1e-9, abs=rounding, nan_ok=True), name


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_statistics_agree_with_numpy_on_the_whole_arrays(path, layout):
    large = RANDOM.normal(size=(2100, 1001)).astype("float32")
    large[[0, 1500, 2099], [3, 4, 1000]] = np.nan, -np.inf, 0
    arrays = {
        "large": large,
        "far from zero": 1e9 + RANDOM.normal(size=200_000),
        "overflows float32": np.full(9, 3e38, "float32"),
        "bfloat16": RANDOM.normal(size=(30, 3)).astype(ml_dtypes.bfloat16),
        "float8": np.array([1, np.nan, -3], ml_dtypes.float8_e5m2),
        "all nan": np.full(4, np.nan),
        "empty": np.zeros((0, 2)),
        "0-d": np.array(2.5),
    } | {f"small {i}": np.arange(i + 1) for i in range(40)}
    st.save(arrays | {"plain": 3, "tied": large}, path, layout=layout)
    table = st.stats(path)
    assert table.column("path") == [*arrays, "tied"]
    for name, array in (arrays | {"tied": large}).items():
        assert_agrees_with_numpy(table[name], array)


@given(
    some.sampled_from(["bool", "uint8", "int64", "float16", "float32", "complex64"]).flatmap(
        lambda dtype: some_numpy.arrays(dtype, some_numpy.array_shapes(min_dims=0, min_side=0))
    )
)
def test_statistics_of_any_array_agree_with_numpy_however_it_is_cut(array):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "BLOCK", 7)
        patch.setattr(scan, "STRIP", 3)
        assert_agrees_with_numpy(st.stats([array.T])[0], array.T)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_update_is_the_step_that_adam_really_took_over_the_weight(path, amsgrad):
    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Linear(5, 2)).double()
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1].parameters()}]
    optimizer = torch.optim.Adam(groups, eps=1e-3, amsgrad=amsgrad)
    for scale in (9, 1, 0.01):
        before = copy.deepcopy(model)
        for parameter in model.parameters():
            parameter.grad = scale * torch.randn_like(parameter)
        optimizer.step()
    state = {"ema": before, "net": model, "optim": optimizer}
    st.save(state, path)
    for table in (st.stats(path), st.stats(path, ["net", "ema"]), st.stats(state)):
        for name, weight in model.state_dict().items():
            taken = (weight - before.state_dict()[name]).norm() / weight.norm()
            assert table[f"net/{name}"]["update"] == pytest.approx(taken.item(), rel=1e-9)
            assert table[f"ema/{name}"]["update"] is None
    moment = optimizer.state[model[0].weight]["exp_avg"].numpy()
    assert_agrees_with_numpy(st.stats(path)["optim/state/0.weight/exp_avg"], moment)


def test_a_glob_that_matches_nothing_and_a_meta_tensor_are_errors():
    with pytest.raises(ValueError, match="'nope' matches no path"):
        st.stats({"a": np.ones(2)}, "nope")
    with pytest.raises(ValueError, match="weight is on the meta device"):
        st.stats(torch.nn.Linear(2, 2, device="meta"))


def test_statistics_diffs_and_plots_hold_only_a_few_blocks_at_a_time(path, monkeypatch):
    from matplotlib.figure import Figure

    monkeypatch.setattr(scan, "BLOCK", 1 << 18)
    st.save({"w": np.broadcast_to(np.float32(1), (6144, 4096))}, path)
    axes = Figure().subplots(2)
    tracemalloc.start()
    try:
        assert st.stats(path)["w"]["mean"] == 1 and not st.diff(path, path)
        st.plot.heatmap(st.open(path)["w"], ax=axes[0])
        st.plot.histogram(st.open(path)["w"], ax=axes[1])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < st.open(path)["w"].nbytes / 2


def test_sharded_and_per_rank_state_is_measured_and_compared_whatever_its_sharding(tmp_path):
    whole = RANDOM.normal(size=(7, 4))

    def job(rank):
        rows = st.Shard(whole[4 * rank : 4 * rank + 4], (7, 4), (4 * rank, 0))
        flat = st.Shard(whole.ravel()[15 * rank : 15 * rank + 15], (7, 4), 15 * rank)
        state = {"w": rows, "own": st.PerRank(np.full(2, rank)), "loss": rank, "rng": st.RNG()}
        st.save(state, tmp_path / "rows")
        st.save(state | {"w": flat, "loss": 0}, tmp_path / "flat")
        assert not st.diff(state, tmp_path / "rows")
        with pytest.raises(ValueError, match="holds one part of w"):
            st.diff({"w": rows}, {"w": flat})
        with pytest.warns(UserWarning, match="this rank's part"):
            assert st.stats({"w": rows})["w"]["max"] == rows.data.max()

    on_ranks(2, job)
    for name in ("rows", "flat"):
        table = st.stats(tmp_path / name)
        assert_agrees_with_numpy(table["w"], whole)
        assert (table["own/0"]["max"], table["own/1"]["max"]) == (0, 1)
    assert st.diff(tmp_path / "rows", tmp_path / "flat").column("path") == ["loss/1"]
    assert "boxes on 2 ranks" in repr(st.open(tmp_path / "rows"))


def test_a_run_is_not_taken_for_a_tree_without_arrays(path):
    run = st.Run(path)
    for call in (lambda: st.stats(run), lambda: st.diff(run, run)):
        with pytest.raises(TypeError, match=r"run\.open"):
            call()
