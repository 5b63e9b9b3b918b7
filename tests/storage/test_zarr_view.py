import ml_dtypes
import numpy as np
import pytest

import statetree as st
from tests.ranks import on_ranks

ROWS = np.random.default_rng(0).standard_normal((701, 900), np.float32)


@pytest.mark.parametrize("layout", ["directory", "packed"])
def test_zarr_gives_whole_arrays_for_global_arrays_pieces_and_ties(path, layout):
    def save(rank):
        start, stop = [0, 100_001, ROWS.size][rank : rank + 2]
        half = ROWS[:5].astype(ml_dtypes.bfloat16)
        tree = {
            "pieces": st.Shard(ROWS.ravel()[start:stop], ROWS.shape, start),
            "a": {"x/y": ROWS, "tied": ROWS, "half": half, "step": np.array(3), "lr": 0.1},
            "empty": np.zeros((0, 4)),
        }
        st.save(tree, path, layout=layout)

    on_ranks(2, save)
    group = st.open(path).zarr()
    assert sorted(group["a"]) == ["half", "step", "tied", "x%2Fy"]
    for name in ("pieces", "a/x%2Fy", "a/tied"):
        np.testing.assert_array_equal(group[name][...], ROWS)
        np.testing.assert_array_equal(group[name][690:, ::7], ROWS[690:, ::7])
    assert group["a/half"][...].tobytes() == ROWS[:5].astype(ml_dtypes.bfloat16).tobytes()
    assert group["a/step"][()] == 3
    assert group["empty"][...].shape == (0, 4)
    assert group["pieces"].nchunks_initialized == group["pieces"].nchunks > 2


def test_the_zarr_group_cannot_be_written_and_reports_damage(path):
    st.save({"w": ROWS}, path)
    array = st.open(path).zarr()["w"]
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    (path / "arrays/w/c/0/0").unlink()
    with pytest.raises(st.CorruptError, match="w of"):
        array[0]
