import numpy as np

import statetree as st
from tests.ranks import on_ranks


def train(rank, folder, steps):
    from examples import functional

    state = functional.train(str(folder), steps)
    assert type(state) is functional.TrainState and type(state.adam) is functional.Adam
    return {name: value.numpy() for name, value in state.params.items()}


def test_the_functional_example_goes_on_at_other_rank_counts(tmp_path):
    [never_stopped] = on_ranks(1, train, tmp_path / "whole", 12, group=False)
    on_ranks(2, train, tmp_path / "run", 5)
    assert st.open(tmp_path / "run/5")["step"] == 5
    # A run that began again instead of resuming would end the same, but could not know of this.
    saved = st.load(tmp_path / "run/5")
    saved["params"]["2.bias"] += 1
    st.save(saved, tmp_path / "edited/5")
    [edited] = on_ranks(1, train, tmp_path / "edited", 12, group=False)
    assert abs(edited["2.bias"] - never_stopped["2.bias"]) > 0.5
    for params in on_ranks(3, train, tmp_path / "run", 12):
        for name, value in never_stopped.items():
            np.testing.assert_allclose(params[name], value, atol=1e-5)
