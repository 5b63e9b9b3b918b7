"""A file that its own library reads is opened, or refused for the true reason: never "damaged"."""

import datetime
import gzip
import io
import json
import pickle
import tarfile
from collections import deque
from fractions import Fraction

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import statetree as st

from .models import assert_same
from .test_safetensors import tiny_gpt2


@pytest.mark.parametrize("size", ["10kB", "1GB"])
def test_a_folder_saved_with_a_variant_opens_and_the_plain_one_comes_first(path, size):
    model = tiny_gpt2()
    model.half().save_pretrained(path, variant="fp16", max_shard_size=size)
    assert_same(st.restore(tiny_gpt2().half(), path).state_dict(), model.state_dict())
    model.bfloat16().save_pretrained(path, variant="bf16", max_shard_size=size)
    with pytest.raises(FileNotFoundError, match="bf16.*fp16.*Name one file"):
        st.open(path)
    model.float().save_pretrained(path, max_shard_size=size)
    assert st.open(path)["transformer.wte.weight"].dtype == "float32"


def write(file, tree):
    if file.name.endswith(".json"):
        file.write_text(json.dumps({"weight_map": tree}))
    else:
        save = torch.save if file.suffix == ".bin" else save_file
        save({name: torch.tensor(value) for name, value in tree.items()}, file)


A, B, WRONG = {"a": 1}, {"b": 2}, {"a": 0}
FOLDERS = [
    {"adapter_model.bin": A | B, "training_args.bin": WRONG},
    {"pytorch_model.fp16.bin": A | B},
    {"MODEL.SAFETENSORS": A | B},
    {"unet.safetensors": A | B, "._unet.safetensors": WRONG, "unet.fp16.safetensors": WRONG},
    {"adapter_model.safetensors": A | B, "adapter_model.bin": WRONG},
    {"m-00001-of-00002.safetensors": A, "m-00002-of-00002.safetensors": B},
    {
        "m-00001-of-00002.fp16.safetensors": A,
        "m-00002-of-00002.fp16.safetensors": B,
        "m.safetensors.fp16.index.json": {
            "a": "./m-00001-of-00002.fp16.safetensors",
            "b": "m-00002-of-00002.fp16.safetensors",
        },
        "flax_model.msgpack.index.json": {"a": "flax_model-00001-of-00001.msgpack"},
    },
]


@pytest.mark.parametrize("files", FOLDERS, ids=lambda files: next(iter(files)))
def test_a_folder_opens_whatever_its_weights_are_called(tmp_path, files):
    for name, tree in files.items():
        write(tmp_path / name, tree)
    assert {name: int(value) for name, value in st.open(tmp_path).items()} == A | B


def test_shards_without_an_index_that_split_arrays_are_not_taken_for_whole_ones(tmp_path):
    for number in (1, 2):
        write(tmp_path / f"m-0000{number}-of-00002.safetensors", {"a": number})
    with pytest.raises(st.StateTreeError, match="split arrays"):
        st.open(tmp_path)


def test_a_header_may_begin_with_a_space(path):
    header = b' {"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    assert_same(st.load(path), load_file(path))


class Python2:
    """A `pickle_module` that writes bytes as Python 2 wrote its `str`, and a deque as it did."""

    __name__, dump = "python2", pickle.dump

    class Pickler(pickle._Pickler):
        def save(self, value, *args, **options):
            if type(value) is bytes:
                self.write(pickle.SHORT_BINSTRING + bytes([len(value)]) + value)
            elif type(value) is deque:
                self.save_reduce(deque, (list(value), value.maxlen))
            else:
                super().save(value, *args, **options)


def test_a_file_from_python_2_opens_with_its_numpy_values(path):
    saved = {"w": torch.ones(2), "best": np.float64(0.76), "last": deque([1, 2], 5)}
    saved |= {"day": datetime.datetime(2017, 5, 1, 0, 0, 0, 200), "é".encode(): np.int64(-2)}
    saved |= {"mean": np.array([-0.3, 0.9], "float32")}
    torch.save(saved, path, Python2(), _use_new_zipfile_serialization=False)
    with pytest.raises(UnicodeDecodeError):
        torch.load(path, weights_only=False)
    loaded = st.load(path)
    assert loaded.pop("mean").tobytes() == saved.pop("mean").tobytes()
    saved["é"] = saved.pop("é".encode())
    assert_same(loaded, saved)


@pytest.mark.parametrize("protocol, zipped", [(1, False), (2, True), (4, False), (5, True)])
def test_rarer_values_are_read_or_opaque_and_the_rest_of_the_file_opens(path, protocol, zipped):
    class Local:
        pass

    arrays = [
        np.arange(4).astype(ml_dtypes.bfloat16),
        np.arange(24).reshape(2, 3, 4).swapaxes(0, 1),
    ]
    values = [Fraction(-1, 3), np.float32, np.dtype(ml_dtypes.bfloat16), ml_dtypes.bfloat16(2)]
    odd = [np.ones(2, np.longdouble), np.ones(2, ml_dtypes.int4), np.array([{}]), Local()]
    saved = {"arrays": arrays, "values": values, "odd": odd}
    torch.save(saved, path, cloudpickle, protocol, _use_new_zipfile_serialization=zipped)
    opened = st.open(path)
    for found, array in zip(opened["arrays"], arrays, strict=True):
        assert found.dtype == array.dtype and found[...].tolist() == array.tolist()
    assert_same(opened["values"], values)
    assert all(repr(leaf).startswith("<opaque") for leaf in opened["odd"])


def test_what_is_not_supported_is_called_by_its_name(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w", format=tarfile.PAX_FORMAT) as tar:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    (tmp_path / "packed.pt").write_bytes(gzip.compress(b"any file"))
    (tmp_path / "llama.bin").write_bytes(b"GGUF" + bytes(20))
    deep = []
    for _ in range(120):
        deep = [deep]
    torch.save(deep, tmp_path / "deep.pt")
    for name, why in [
        ("old.pth", "tar archive.*oldest format"),
        ("packed.pt", "gzip"),
        ("llama.bin", "GGUF"),
        ("deep.pt", "100 levels"),
    ]:
        with pytest.raises(st.StateTreeError, match=why) as caught:
            st.open(tmp_path / name)
        assert type(caught.value) is st.StateTreeError
