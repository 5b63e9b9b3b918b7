"""Objects of a megabyte and more reach tensorstore as arrays, from buffers that are used again."""

import numpy as np
import pytest
import zarr

import statetree as st
from tests.checkpoint.faults import file_size_limit
from tests.store.samples import LAYOUTS


def large():
    random = np.random.default_rng(0)
    tree = {f"w{i}": random.integers(256, size=(1100 + 50 * i, 1001), dtype="u1") for i in range(9)}
    return tree | {"zeros": np.zeros(3 << 20, "u1"), "long": random.random(1 << 21)}


@pytest.mark.parametrize("memory", [16 << 20, 192 << 20])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("place", ["path", "s3_url"])
def test_large_objects_keep_their_bytes(request, place, layout, memory):
    tree, where = large(), request.getfixturevalue(place)
    st.save(tree, where, layout=layout, memory=memory)
    is_plain = (place, layout) == ("path", "directory")
    found = zarr.open_group(where / "arrays", mode="r") if is_plain else st.load(where)
    for name, values in tree.items():
        assert np.array_equal(found[name][:], values), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_write_that_fails_names_its_file_and_leaves_nothing(path, layout):
    with file_size_limit(1 << 20), pytest.raises(OSError, match=r"write .*ckpt/arrays/.*too large"):
        st.save(large(), path, layout=layout)
    assert not path.exists()
