import argparse
import datetime
import os
import pickle
import random
import subprocess
import sys
import zipfile
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some
from torch import nn

import statetree as st

from .models import adam, assert_same, build, bytes_read, train, truth

BOTH = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def odd_tensors():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    dtypes = [torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    return {
        "views": [base[1, :, 1:3], base.permute(3, 1, 0, 2), base[0, 0, 0].expand(3, 5)],
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "conjugated": torch.tensor([1 + 2j, 3 - 1j]).conj(),
        "empty": torch.zeros(0, 3),
        "single": torch.tensor(7),
        "parameter": nn.Parameter(torch.ones(2)),
        "dtypes": tuple(torch.arange(5).to(dtype) for dtype in dtypes),
    }


@BOTH
def test_tensors_and_plain_values_load_as_they_were_saved(path, zipped):
    values = [None, 2**70, b"\xff", b"", 1j, {1}, frozenset("a"), range(3), Path("a/b")]
    values += [Counter({30: 1}), deque([1], 4), OrderedDict(b=1, a=2), np.float32(0.5)]
    values += [torch.bfloat16, torch.Size([2]), torch.device("cuda", 1)]
    values += [datetime.timedelta(1, 2), datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)]
    saved = odd_tensors() | {"values": values, 3: {(1, 2): {}}}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    assert_same(st.load(path), saved)
    st.save(st.open(path), f"{path}.st")
    assert_same(st.load(f"{path}.st"), saved)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_and_newer_dtypes_load_under_any_protocol(path, protocol):
    array = np.asfortranarray(np.arange(6).reshape(2, 3).astype(">i4"))
    tensors = [torch.ones(3).to(dtype) for dtype in (torch.float8_e4m3fn, torch.uint16)]
    torch.save({"array": array, "tensors": tensors}, path, pickle_protocol=protocol)
    assert st.load(path)["array"].tolist() == array.tolist()
    assert_same(st.load(path)["tensors"], tensors)


@given(some.permutations(range(3)), some.tuples(*[some.slices(40)] * 3))
def test_any_slice_of_any_view_is_numpys(tmp_path_factory, axes, index):
    path = tmp_path_factory.getbasetemp() / f"view{axes}.pt"
    tensor = torch.arange(41 * 42 * 43.0).reshape(41, 42, 43)[1:, 1:, ::2].permute(axes)
    if not path.exists():
        torch.save(tensor, path)
    np.testing.assert_array_equal(st.open(path)[index], tensor.numpy()[index])


def test_a_slice_costs_what_it_reads(path):
    torch.save({"w": torch.arange(4e6).reshape(100, 40_000)}, path)
    st.open(path)["w"][0, 0]
    before, leaf = bytes_read(), st.open(path)["w"]
    assert leaf[7, 5] == 280_005 and leaf[:, :10].shape == (100, 10)
    assert bytes_read() - before < 100_000


def test_reading_and_exporting_import_no_torch(tmp_path):
    torch.save({"w": torch.ones(2), "dtype": torch.bfloat16}, tmp_path / "a")
    code = """if True:
        import sys, statetree as st
        st.export("a", "b", "dcp"); st.export("b", "c", "torch")
        assert st.open("c")["w"][1] == 1 and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert torch.load(tmp_path / "c")["dtype"] is torch.bfloat16


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_an_optimizer_by_position_and_a_wrappers_names_resume(path, prefix):
    model = build()
    optimizer = adam(model)
    train(model, optimizer)
    torch.save({"model": model.state_dict(prefix=prefix), "optim": optimizer.state_dict()}, path)
    new = build(1)
    state = st.restore({"model": new, "optim": adam(new)}, path)
    train(model, optimizer)
    train(new, state["optim"])
    assert_same(truth(new, state["optim"]), truth(model, optimizer))


def test_ties_stay_ties(path):
    torch.save(build().state_dict(), path)
    loaded = st.load(path)
    assert loaded["0.weight"] is loaded["3.weight"]


def test_composers_layout_restores(path):
    model = build()
    optimizer = adam(model)
    train(model, optimizer)
    rng = {"python": random.getstate(), "numpy": np.random.get_state()}
    state = {"model": model.state_dict(), "optimizers": {"AdamW": optimizer.state_dict()}}
    state["timestamp"] = {"Timestamp": {"batch": 2, "total_wct": datetime.timedelta(seconds=3)}}
    state["metadata"] = {"torch_version": torch.__version__}
    torch.save({"state": state, "rng": [rng | {"torch": torch.get_rng_state()}]}, path)
    new, saved = build(1), st.open(path)
    target = {"model": new, "optimizers": {"AdamW": (fresh := adam(new))}, "timestamp": {}}
    st.restore(target, saved["state"], skip="metadata")
    assert_same(truth(new, fresh), truth(model, optimizer))
    assert target["timestamp"] == state["timestamp"]
    assert saved["state"]["metadata"] == state["metadata"]
    np.random.RandomState().set_state(st.load(saved["rng"][0]["numpy"]))


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_restores(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, seed=0):
            super().__init__()
            self.save_hyperparameters({"seed": seed})
            self.net = build(seed)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return adam(self)

    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    task, trainer = Task(), lightning.Trainer(max_steps=2, accelerator="cpu", **off)
    trainer.fit(task, torch.utils.data.DataLoader([torch.arange(6)] * 2))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    st.save(st.open(tmp_path / "last.ckpt"), tmp_path / "converted")
    for name in ("last.ckpt", "converted"):
        new, saved = Task(1), st.open(tmp_path / name)
        target = {"state_dict": new, "optimizer_states": [optimizer := adam(new)]}
        st.restore(target, saved, only=list(target))
        assert_same(truth(new, optimizer), truth(task, trainer.optimizers[0]))
        assert (saved["global_step"], saved["hyper_parameters"]) == (2, {"seed": 0})


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@BOTH
def test_an_object_off_the_allow_list_is_opaque_and_is_never_run(tmp_path, path, zipped):
    loop = []
    loop.append(loop)
    saved = {"w": torch.ones(2), "hook": MakesAFolder(tmp_path / "ran"), "loop": loop}
    saved |= {"args": argparse.Namespace(lr=0.1), "sparse": torch.eye(2).to_sparse()}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    opened = st.open(path)
    assert "mkdir" in repr(opened["hook"]) and "sparse" in str(opened["sparse"])
    assert opened["args"] == {"lr": 0.1} and opened["w"][...].tolist() == [1, 1]
    assert st.restore({"w": torch.zeros(2)}, path, only="w")["w"].tolist() == [1, 1]
    with pytest.raises(st.MismatchError, match="mkdir"):
        st.restore({"hook": None}, path, only="hook")
    with pytest.warns(UserWarning, match="hook"):
        st.load(path)
    with pytest.raises(TypeError, match="hook.*mkdir.*skip="):
        st.save(opened, tmp_path / "copy")
    with pytest.raises(TypeError, match="hook.*mkdir.*skip="):
        st.export(opened, tmp_path / "copy", "torch")
    assert os.listdir(tmp_path) == [path.name]


@BOTH
def test_a_whole_pickled_model_is_refused_by_name(path, zipped):
    torch.save(nn.Linear(2, 2), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(st.StateTreeError, match=r"torch\.nn\.modules\.linear\.Linear.*state_dict"):
        st.open(path)


@BOTH
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, zipped):
    path = tmp_path / "model.pt"
    torch.save(build().state_dict(), path, _use_new_zipfile_serialization=zipped)
    data = path.read_bytes()
    for size in [0, 3, *range(20, len(data), 97), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(st.CorruptError, match="model.pt is truncated"):
            st.open(path)


def test_verify_finds_any_flipped_bit_that_changes_the_tree(path):
    saved = {"w": torch.arange(8.0), "step": 5}
    torch.save(saved, path)
    data, found = path.read_bytes(), 0
    for at in range(0, len(data), 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            st.verify(path)
        except st.StateTreeError:
            found += 1
        else:
            assert_same(st.load(path), saved)
    assert found > 50


def test_a_file_saved_without_checksums_opens(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(2)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    st.verify(path)
    assert st.load(path)["w"].tolist() == [1, 1]


def test_a_file_that_is_replaced_while_open_is_an_error(path):
    torch.save({"w": torch.ones(2)}, path)
    opened = st.open(path)
    torch.save({"w": torch.zeros(200)}, path)
    with pytest.raises(st.CorruptError, match="changed or removed after it was opened"):
        opened["w"][...]


def test_other_files_are_refused_with_the_reason(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"a": "long enough to be judged"}))
    (tmp_path / "model.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:")
    for name, why in [
        ("model.keras", "not one that torch.save or NumPy wrote"),
        ("plain.pkl", "neither torch.save nor safetensors"),
        ("model.pt", "Git LFS pointer"),
    ]:
        with pytest.raises(st.StateTreeError, match=why):
            st.open(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="holds model.pt. Name one file"):
        st.open(tmp_path)
    with pytest.raises(FileNotFoundError):
        st.open(tmp_path / "model.pt" / "inside")
