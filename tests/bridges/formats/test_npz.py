import pickle
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import statetree as st
from statetree.bridges.formats import archives

from .models import bytes_read
from .test_torch_save import MakesAFolder

BOTH = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
CUBE = np.arange(60).reshape(3, 4, 5)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.npz"


@BOTH
def test_arrays_are_those_that_numpy_loads(file, save):
    dtypes = ["bool", "uint8", "float16", "float64", "complex128", ">i4", ">c8"]
    saved = {name: CUBE.astype(name) for name in dtypes}
    saved |= {"a/b": np.asfortranarray(CUBE), "single": 0.5, "empty": np.zeros((0, 2))}
    save(file, name="é", **saved)
    st.verify(file)
    loaded, truth = st.load(file), np.load(file)
    assert list(loaded) == truth.files and loaded.pop("name") == "é"
    for name, array in loaded.items():
        assert type(array) is np.ndarray and array.dtype.name == truth[name].dtype.name
        assert np.array_equal(array, truth[name])
    leaf = pickle.loads(pickle.dumps(st.open(file)["a/b"]))
    assert np.array_equal(leaf[1:, ::-2, 3], CUBE[1:, ::-2, 3])


def test_a_lone_array_and_an_empty_archive_open(tmp_path, file):
    np.save(tmp_path / "a.npy", CUBE)
    np.savez(file)
    assert np.array_equal(st.load(tmp_path / "a.npy"), CUBE) and st.load(file) == {}


@BOTH
def test_it_restores_into_a_model_and_what_is_no_array_is_opaque(tmp_path, file, save):
    odd = {"code": np.array(MakesAFolder(tmp_path / "ran")), "half": np.ones(2, ml_dtypes.bfloat16)}
    save(file, weight=CUBE[0] / 2, **odd)
    model = st.restore(torch.nn.Linear(5, 4, bias=False), file, skip=list(odd))
    assert model.weight.tolist() == (CUBE[0] / 2).tolist() and not (tmp_path / "ran").exists()
    assert "object" in str(st.open(file)["code"]) and "bfloat16" in str(st.open(file)["half"])


@BOTH
@pytest.mark.parametrize("spread", [1, 256])
def test_a_slice_costs_what_it_reads_once_the_way_there_is_known(file, save, spread, monkeypatch):
    monkeypatch.setattr(archives, "_STRIDE", 10_000)
    array = np.random.default_rng(0).integers(0, spread, (1000, 1000), "uint8")
    save(file, w=array)
    st.open(file)
    before, leaf = bytes_read(), st.open(file)["w"]
    assert bytes_read() - before < 20_000
    assert np.array_equal(leaf[-1], array[-1])
    before = bytes_read()
    for row in (990, 3, 500, 999):
        assert np.array_equal(leaf[row, 5:], array[row, 5:])
    assert bytes_read() - before < 60_000 and np.array_equal(leaf[:, 7], array[:, 7])


@BOTH
def test_verify_finds_any_flipped_bit_that_changes_an_array(file, save):
    save(file, w=CUBE[0])
    data = file.read_bytes()
    for at in range(len(data)):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            st.verify(file)
        except st.StateTreeError:
            continue
        (leaf,) = st.open(file).values()
        is_refused = re.search("not an array|encrypted", str(leaf))  # the index has no checksum
        assert is_refused or np.array_equal(leaf, CUBE[0]), at
    file.write_bytes(data[:-30])
    with pytest.raises(st.CorruptError, match="truncated"):
        st.open(file)
