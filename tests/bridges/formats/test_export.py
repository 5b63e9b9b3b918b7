import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import statetree as st
from statetree.arrays.source import Source
from statetree.bridges.formats import dcp_writer
from tests.ranks import on_ranks

from .models import adam, assert_same, build, train, truth
from .test_safetensors import tiny_gpt2
from .test_torch_save import odd_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FORMATS = pytest.mark.parametrize("to", ["safetensors", "torch", "dcp"])


@pytest.fixture
def job(path):
    """A model, its optimizer and scheduler after two steps, saved at `path`."""
    model = build()
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    train(model, optimizer)
    st.save({"model": model, "optim": optimizer, "sched": scheduler, "step": 2}, path)
    return model, optimizer, scheduler


@pytest.mark.parametrize("size, shards", [("5GB", 1), ("10kB", 4)])
def test_from_pretrained_gives_the_same_logits(tmp_path, path, size, shards):
    model, out, tokens = tiny_gpt2(), tmp_path / "out", torch.arange(8)[None]
    st.save({"model": model, "step": 1}, path)
    model.config.save_pretrained(out)
    with pytest.warns(UserWarning, match="only the model at model, and leave out: step"):
        st.export(path, out, to="safetensors", max_shard_size=size)
    loaded, info = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == shards
    assert index["metadata"]["total_size"] == sum(p.nbytes for p in model.parameters())
    assert_same(st.load(out), model.state_dict())


def test_dtype_casts_float_arrays_as_torch_does_and_nothing_else(tmp_path):
    tree = {"w": torch.randn(9), "deep": [{"ids": torch.arange(3)}], "step": torch.tensor(1003.0)}
    st.export(tree, tmp_path / "a.safetensors", "safetensors", dtype=torch.bfloat16)
    expected = {"w": tree["w"].bfloat16(), "deep.0.ids": torch.arange(3), "step": tree["step"]}
    assert_same(load_file(tmp_path / "a.safetensors"), expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_load_reads_it_with_weights_only(tmp_path, mmap):
    tree = odd_tensors() | {"fp8": torch.ones(2).to(torch.float8_e4m3fn), 1: [None, 2**70, "é"]}
    st.export(tree | {"lr": np.float64(0.5)}, tmp_path / "out.pt", "torch")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
    assert_same(loaded, tree | {"lr": 0.5})
    assert loaded["channels_last"].data_ptr() % 64 == 0


def test_training_resumes_from_a_torch_file_without_statetree(job, path, tmp_path):
    st.export(path, tmp_path / "out.pt", "torch")
    saved, new = torch.load(tmp_path / "out.pt"), build(1)
    assert saved["model"]["0.weight"].data_ptr() == saved["model"]["3.weight"].data_ptr()
    assert_same(saved["sched"], job[2].state_dict())
    new.load_state_dict(saved["model"])
    (optimizer := adam(new)).load_state_dict(saved["optim"])
    train(new, optimizer)
    train(*job[:2])
    assert_same(truth(new, optimizer), truth(*job[:2]))


def test_dcp_loads_it_into_fsdp2(job, path, tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_writer, "_CHUNK", 40)  # so that arrays are cut into chunks
    st.export(path, tmp_path / "out", "dcp")

    def load(rank):
        model = torch.distributed.fsdp.fully_shard(build(1))
        optimizer = adam(model)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optim": moments, "sched": scheduler, "step": 0}
        dcp.load(state, checkpoint_id=tmp_path / "out")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        with pytest.raises(ValueError, match="0.weight is sharded.*statetree.save"):
            st.export(model, tmp_path / "never", "torch")
        return truth(model, optimizer), state["step"]

    assert_same(on_ranks(2, load)[0], (truth(*job[:2]), 2))


def test_dcps_own_converter_reads_it(tmp_path):
    st.export(odd_tensors(), tmp_path / "out", "dcp")
    dcp_to_torch_save(tmp_path / "out", tmp_path / "back.pt")
    assert_same(torch.load(tmp_path / "back.pt"), odd_tensors())


def test_what_differs_by_rank_is_exported_with_a_warning(tmp_path, path):
    on_ranks(2, lambda rank: st.save({"loss": rank / 2, "seen": st.PerRank(rank)}, path))
    with pytest.warns(UserWarning, match="rank 0's: loss|each rank's value: seen") as caught:
        st.export(path, tmp_path / "two.pt", "torch")
    assert len(caught) == 2 and torch.load(tmp_path / "two.pt") == {"loss": 0, "seen": [0, 1]}
    st.save({"seen": st.PerRank(5)}, tmp_path / "one")
    st.export(tmp_path / "one", tmp_path / "one.pt", "torch")
    assert torch.load(tmp_path / "one.pt") == {"seen": 5}


class Generated(Source):
    """An array that takes no memory, and whose reading can fail."""

    def __init__(self, size, fails=False):
        self.spec, self.fails = st.Spec((size,), "float32"), fails

    def read(self, box, into):
        if self.fails:
            raise OSError("the disk is gone")
        into[...] = 1


@FORMATS
def test_memory_does_not_grow_with_an_array(tmp_path, to):
    tracemalloc.start()
    st.export({"w": Generated(40 << 20)}, tmp_path / "out", to)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20 and st.open(tmp_path / "out")["w"][-1] == 1


def test_dcps_index_is_not_held_in_memory(tmp_path):
    tree = {f"layers.{n}.weight": Generated(2) for n in range(500)}
    st.export({"w": Generated(2)}, tmp_path / "first", "dcp")
    tracemalloc.start()
    st.export(tree, tmp_path / "out", "dcp")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * len(tree)


@pytest.mark.soak
@FORMATS
def test_twenty_thousand_parameters_with_adam_export_within_the_stated_memory(path, to):
    model = torch.nn.ParameterList(torch.ones(8) for _ in range(20_000))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model:
        parameter.grad = torch.ones(8)
    optimizer.step()
    st.save({"model": model, "optim": optimizer}, path)
    code = f"""if True:
        import statetree as st
        st.export({str(path)!r}, {f"{path}.out"!r}, {to!r})
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""
    peak = int(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)
    print(f"{to}: {peak >> 10} MiB")
    assert peak < 512 << 10


@FORMATS
def test_a_failed_export_leaves_what_was_there(tmp_path, to):
    broken, out = {"a": np.ones(2), "b": Generated(2, fails=True)}, tmp_path / "deep" / "out"
    with pytest.raises(OSError, match="disk is gone"):
        st.export(broken, out, to)
    assert os.listdir(tmp_path) == []
    st.export({"a": np.zeros(2)}, out, to)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(OSError, match="disk is gone"):
        st.export(broken, out, to, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before and st.load(out)["a"].tolist() == [0, 0]


@FORMATS
def test_an_overwrite_stopped_at_any_step_is_never_a_mixture(tmp_path, to, monkeypatch):
    def tree(value):
        return {name: np.full(2, value) for name in "abc"}

    for stop in range(12):
        st.export(tree(0), out := tmp_path / str(stop), to, max_shard_size=1)
        steps = iter(range(stop))
        with monkeypatch.context() as patch:
            for name, real in [("replace", os.replace), ("unlink", os.unlink)]:
                patch.setattr(os, name, lambda *a, f=real, s=steps, **k: (next(s), f(*a, **k)))
            try:
                st.export(tree(1), out, to, max_shard_size=1, overwrite=True)
            except (StopIteration, RuntimeError):
                pass
        try:
            found = {name: array.tolist() for name, array in st.load(out).items()}
        except FileNotFoundError:
            continue
        assert found in [dict.fromkeys("abc", [value] * 2) for value in (0, 1)]
    assert found["a"] == [1, 1]


@FORMATS
def test_only_an_earlier_export_is_replaced_and_only_when_asked(tmp_path, path, to):
    tree = {"a": np.ones(2), "b": np.ones(2)}
    st.export(tree, out := tmp_path / "out", to, max_shard_size=1)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        st.export(tree, out, to)
    st.export(st.tree.select(st.open(out), "a"), out, to, overwrite=True)
    assert list(st.open(out)) == ["a"] and len(list(out.glob("*"))) <= 2
    st.save(tree, path)
    before = sorted(tmp_path.rglob("*"))
    for taken in (path, tmp_path):
        with pytest.raises(FileExistsError):
            st.export(tree, taken, to, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    one, clash = {"a": np.ones(2)}, {"a.b": np.ones(1), "a": {"b": np.ones(1)}}
    for tree, to, options, why in [
        (one, "onnx", {}, "to is"),
        (one, "torch", {"dtype": "int8"}, "floating-point"),
        (one, "safetensors", {"max_shard_size": "big"}, "max_shard_size"),
        (clash, "safetensors", {}, "Both a.b and a/b"),
        (clash, "dcp", {}, "both a.b and a/b"),
        ({"step": 1}, "safetensors", {}, "no named array"),
        ({"a": np.ones(2, complex)}, "safetensors", {}, "cannot hold a"),
        ([np.ones(2)], "dcp", {}, "holds a dict"),
        ({"a": torch.ones(2, device="meta")}, "torch", {}, "meta device"),
        ({"a": object()}, "torch", {}, "a is a"),
    ]:
        with pytest.raises((TypeError, ValueError), match=why):
            st.export(tree, tmp_path / "out", to, **options)
    assert os.listdir(tmp_path) == []


def test_every_format_is_read_from_s3_and_none_is_exported_there(s3, s3_url, tmp_path):
    tree = {"w": torch.arange(40_000.0).reshape(200, 200)}
    st.save(tree, f"{s3_url}/ours")
    for to in ("safetensors", "torch", "dcp"):
        st.export(f"{s3_url}/ours", tmp_path / to, to)
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        s3.put(f"{s3_url}/{file.relative_to(tmp_path)}", file.read_bytes())
    for to in ("safetensors", "torch", "dcp"):
        assert_same(st.load(f"{s3_url}/{to}"), tree)
    s3.put(f"{s3_url}/dcp/__0_0.distcp", b"PK" * 50)
    with pytest.raises(st.CorruptError, match="truncated: it has 100 bytes"):
        st.open(f"{s3_url}/dcp")
    with pytest.raises(ValueError, match="local path"):
        st.export(tree, f"{s3_url}/out", "torch")


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_cast_that_overflows_names_the_array(path, dtype):
    tree = {"mask": np.array([1, -np.inf], "float32"), "large": np.array([1, 1e6], "float32")}
    with pytest.warns(UserWarning, match=f"too large for {dtype} .* in: large\\."):
        st.export(tree, path, to="torch", dtype=dtype)


@pytest.mark.filterwarnings("ignore:The safetensors hold only")
def test_the_model_is_found_where_pytorchs_tutorials_put_it(tmp_path):
    model, file = {"fc.weight": torch.ones(2)}, tmp_path / "a.safetensors"
    for tree in ({"model_state_dict": model}, {"app": {"model": model}}):
        st.export(tree | {"loss": torch.ones(())}, file, to="safetensors", overwrite=True)
        assert list(load_file(file)) == ["fc.weight"]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_safetensors_with_a_wrappers_prefix_come_with_a_warning(path, prefix):
    with pytest.warns(UserWarning, match="wrapper's prefix"):
        st.export({f"{prefix}fc.weight": torch.ones(2)}, path, to="safetensors")
