import numpy as np
import pytest

import statetree as st

W = np.arange(6.0).reshape(3, 2)


@pytest.fixture
def run(path):
    with st.Run(path) as run:
        for step in (2, 10, 1):
            late = {"late": W} if step == 10 else {}
            run.save(step, {"w": W * step, "lr": 1 / step, "count": np.array(step)} | late)
    return run


def test_a_statistic_is_followed_across_steps_in_their_order(run):
    table = run.history(["w", "late"], "max")
    rows = [(1, "w", 5), (2, "w", 10), (10, "w", 50), (10, "late", 5)]
    assert [tuple(row.values()) for row in table] == rows
    wide = table.to_pandas().pivot(index="step", columns="path", values="value")
    assert wide["w"].tolist() == [5, 10, 50]
    assert run.history("w", steps=[2]).column("value") == [pytest.approx(np.linalg.norm(W * 2))]


def test_slices_functions_and_plain_values_are_followed_too(run):
    rows = run.history("w", index=np.s_[-1, :]).column("value")
    assert np.array_equal(rows, [W[-1], W[-1] * 2, W[-1] * 10])
    assert run.history("w", index=(0, 1)).column("value") == [1, 2, 10]
    assert run.history("w", "mean", index=0).column("value") == [0.5, 1, 5]
    assert run.history("w", np.median).column("value") == [2.5, 5, 25]
    assert run.history(["lr", "count"]).column("value") == [1, 1, 0.5, 2, 0.1, 10]


def test_mistakes_are_named(run):
    with pytest.raises(ValueError, match="'nope' matches no path"):
        run.history("nope")
    with pytest.raises(ValueError, match="one of min, max"):
        run.history("w", "median")
    with pytest.raises(IndexError, match=r"w is float64\[3, 2\]"):
        run.history("w", index=3)


def test_a_damaged_step_is_left_out_with_a_warning_unless_it_was_asked_for(run, path):
    next(file for file in (path / "2/arrays/w/c").rglob("*") if file.is_file()).unlink()
    with pytest.warns(UserWarning, match="Step 2 is left out"):
        assert run.history("w").column("step") == [1, 10]
    with pytest.raises(st.CorruptError):
        run.history("w", steps=[1, 2])
