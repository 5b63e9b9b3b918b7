"""Objects of a megabyte and more reach tensorstore as arrays, from buffers that are used again."""

import numpy as np
import pytest
import zarr

import statetree as st
from tests.faults import file_size_limit
from tests.storage.samples import LAYOUTS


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


@pytest.mark.parametrize("place", ["path", "s3_url"])
def test_large_packs_of_short_leaves_keep_their_bytes(request, place):
    random, where = np.random.default_rng(0), request.getfixturevalue(place)
    tree = {f"w{i}": random.random(2000 if i % 100 else 20_000) for i in range(700)}
    st.save(tree, where, layout="packed", memory=16 << 20)  # more packs than there are buffers
    np.testing.assert_equal(st.load(where), tree)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_write_that_fails_names_its_file_and_leaves_nothing(path, layout):
    with file_size_limit(1 << 20), pytest.raises(OSError, match=r"write .*ckpt/arrays/.*too large"):
        st.save(large(), path, layout=layout)
    assert not path.exists()
