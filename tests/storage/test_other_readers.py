"""Plain zarr and tensorstore read the directory layout, and agree with our own reads."""

import json
import random

import ml_dtypes
import numpy as np
import pytest
import tensorstore
import zarr

import statetree as st
from statetree.sharding.spec import ML_DTYPES
from tests.storage.samples import ARRAYS, bits, contents, flattened, whole
from tests.storage.test_damage import DAMAGES, leaf_at

NUMPY_DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64", "complex128"]


@pytest.fixture
def layout():
    return "directory"


def by_tensorstore(folder):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    return tensorstore.open(spec | {"fill_missing_data_reads": False}).result().read().result()


def by_zarr(folder):
    return zarr.open_array(folder, mode="r")[...]


def read_leaf(read, folder):
    """A global array, or flat pieces put together by their attributes."""
    if not isinstance(node := zarr.open(folder, mode="r"), zarr.Group):
        return read(folder)
    pieces = sorted(node.arrays(), key=lambda piece: piece[1].attrs["flat_offset"])
    return np.concatenate([read(folder / name) for name, _ in pieces]).reshape(node.attrs["shape"])


@pytest.mark.parametrize("read", [by_zarr, by_tensorstore])
def test_global_arrays_and_pieces_are_plain_zarr(saved, read):
    for name in ARRAYS:
        assert bits(read_leaf(read, saved / "arrays" / name)) == bits(flattened(whole(0))[name])


def test_zarr_finds_every_array_from_the_root(saved):
    members = zarr.open_group(saved / "arrays", mode="r").members(max_depth=None)
    found = {name for name, node in members if isinstance(node, zarr.Array)}
    assert found == {*ARRAYS, "flat/0", "flat/23", "flat/92"} - {"flat"}


def test_saving_an_open_checkpoint_turns_pieces_into_global_arrays(saved, tmp_path):
    st.save(st.open(saved), tmp_path / "again")
    assert bits(by_zarr(tmp_path / "again/arrays/flat")) == bits(whole(0)["flat"])


@pytest.mark.parametrize("name", [*(np.dtype(d).name for d in NUMPY_DTYPES), *ML_DTYPES])
def test_tensorstore_reads_every_dtype(name, path):
    array = np.arange(1, 7).reshape(2, 3).astype(getattr(ml_dtypes, name, name))
    st.save({name: array}, path, layout="directory")
    assert by_tensorstore(path / "arrays" / name).tobytes() == array.tobytes()
    assert name in ML_DTYPES or bits(by_zarr(path / "arrays" / name)) == bits(array)


def test_a_packed_object_is_byte_for_byte_a_zarr_shard(originals, saved):
    packs = originals / "packed/1/arrays/packs"
    for index in packs.glob("*/index"):
        for key, (number, offset) in json.loads(index.read_bytes()).items():
            file, pack = saved / "arrays" / key, index.with_name(str(number))
            file.write_bytes(pack.read_bytes()[offset:][: file.stat().st_size])
    for name in ARRAYS:
        found = read_leaf(by_tensorstore, saved / "arrays" / name)
        assert bits(found) == bits(flattened(whole(1))[name])


def test_our_reads_equal_tensorstores_and_fail_wherever_they_fail(saved, other):
    def attempt(read, kind):
        try:
            return bits(read())
        except kind:
            return None

    sound, dice, opened, refusals = contents(saved), random.Random(0), st.open(saved), 0
    objects = [name for name in sound if "/c/" in name and "/flat/" not in name]
    for _ in range(100):
        name, damage = dice.choice(objects), dice.choice(sorted(DAMAGES.keys() - {"swapped"}))
        leaf = name.removeprefix("arrays/").partition("/c/")[0]
        DAMAGES[damage](saved / name, dice, saved, other)
        ours = attempt(lambda at=leaf: leaf_at(opened, at)[...], st.CorruptError)
        theirs = attempt(lambda at=leaf: by_tensorstore(saved / "arrays" / at), ValueError)
        # Only we look at the stamps, so we alone refuse some; we never accept more.
        assert ours is None or ours == theirs == bits(flattened(whole(0))[leaf]), (name, damage)
        refusals += theirs is None
        (saved / name).write_bytes(sound[name])
    assert refusals > 50
