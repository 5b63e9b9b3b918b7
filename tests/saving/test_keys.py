import tempfile
from urllib.parse import unquote

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as some

import statetree as st
from statetree.format.manifest import folder_names
from tests.storage.samples import LAYOUTS, files, manifest_of

AWKWARD = [1, "1", "a.b", "a/b", "a%2Fb", "..", ".", "", "%", "zarr.json", "ZARR.JSON", "W", "w"]
AWKWARD += ["w~12", "~0", "c", "packs", "x" * 300, "x" * 301, "模型" * 99, "é", "e\u0301", "\0"]
AWKWARD += ["\ud800", "a\\b", "__x", "a.__lock", ".zgroup", ".zarray", None, "None", (1, "a"), b"a"]

keys = some.lists(
    some.sampled_from(AWKWARD) | some.text() | some.text("aA./%~_1", max_size=3) | some.integers(),
    unique=True,
    max_size=12,
)


@given(keys)
def test_names_are_safe_and_distinct_even_where_case_is_ignored(keys):
    found = folder_names(keys)
    assert len({name.lower() for name in found}) == len(keys)
    for name in found:
        assert name.isascii() and name.isprintable() and 0 < len(name) < 200
        assert not set(name) & set('/\\:*?"<>| ')
        assert name.strip(".") and name.lower() != "zarr.json" and not name.startswith("__")


@given(some.text(min_size=1, max_size=10))
def test_a_lone_short_name_unquotes_to_its_key(key):
    assert unquote(*folder_names([key]), errors="surrogatepass") == key


def test_ordinary_names_stay_as_they_are():
    ordinary = ["h.0.attn.c_attn.weight", "exp_avg", "_extra-state", 7]
    assert folder_names(ordinary) == list(map(str, ordinary))


def round_trip(keys, path, layout):
    tree = {
        key: {key: np.full(2, i)} if i % 3 == 0 else np.full(2, i) for i, key in enumerate(keys)
    }
    st.save(tree, path, layout=layout)
    loaded = st.load(path)
    assert [(type(key), key) for key in loaded] == [(type(key), key) for key in keys]
    for i, key in enumerate(keys):
        assert (loaded[key][key] if i % 3 == 0 else loaded[key]).tolist() == [i, i]
    st.verify(path)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=15)
@given(keys)
def test_any_keys_come_back_distinct_typed_and_in_order(layout, keys):
    with tempfile.TemporaryDirectory() as path:
        round_trip(keys, path, layout)


def test_awkward_keys_stay_in_the_folder_and_open_in_plain_zarr(path):
    round_trip(AWKWARD, path, "directory")
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]
    group = zarr.open_group(path / "arrays", mode="r")
    stored = [group[entry["key"]][0] for entry in manifest_of(path)["arrays"]]
    assert stored == list(range(len(AWKWARD)))
    st.save({}, path, overwrite=True)
    assert files(path) == ["arrays.1/zarr.json", "statetree.json"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_deep_tree_of_long_keys_is_stored(path, layout):
    tree = np.arange(3)
    for _ in range(60):
        tree = {"k" * 100: tree}
    st.save(tree, path, layout=layout)
    assert not st.diff(tree, path)
    assert max(map(len, files(path))) < 800
