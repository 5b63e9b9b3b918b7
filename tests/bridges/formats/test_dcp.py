import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import statetree as st

from .models import adam, assert_same, build, bytes_read, train
from .test_torch_save import MakesAFolder, odd_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_nesting_comes_back(path):
    saved = odd_tensors() | {"a.b": {"c": [{"d": torch.ones(1)}, {}, 5]}, "pair": (1, [2])}
    dcp.save(saved, checkpoint_id=path)
    assert_same(st.load(path), saved)


def test_keys_that_dcp_turned_into_text_are_the_targets(path):
    def job():
        model = build()
        optimizer = adam(model)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])

    _, _, scheduler = job()
    others = {"by_text": {"0": 1.5}, "by_number": {0: torch.ones(1)}}
    dcp.save({"sched": scheduler.state_dict()} | others, checkpoint_id=path)
    model, optimizer, scheduler = job()
    target = {"sched": scheduler, "by_text": {"0": 0.0}, "by_number": {0: torch.zeros(1)}}
    st.restore(target, path)
    train(model, optimizer, 1)
    scheduler.step()
    assert scheduler.get_last_lr() == [pytest.approx(0.001)]
    assert_same({key: target[key] for key in others}, others)


def test_what_lightning_saves_beside_the_arrays_is_in_the_tree(path):
    dcp.save({"model": {"w": torch.ones(2)}}, checkpoint_id=path)
    torch.save({"global_step": 3}, path / "meta.pt")
    assert_same(st.load(path), {"global_step": 3, "model": {"w": torch.ones(2)}})


def test_a_slice_costs_what_it_reads(path):
    dcp.save({"w": torch.arange(4e6).reshape(2000, 2000)}, checkpoint_id=path)
    st.open(path)["w"][0, 0]
    before = bytes_read()
    assert st.open(path)["w"][3, :2].tolist() == [6000, 6001]
    assert bytes_read() - before < 50_000


def test_damage_is_named(path):
    dcp.save({"w": torch.ones(100)}, checkpoint_id=path)
    shard, index = path / "__0_0.distcp", path / ".metadata"
    for file in (shard, index):
        whole = file.read_bytes()
        for data, why in [
            (whole[:-40], "is truncated"),
            (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ]:
            file.write_bytes(data)
            with pytest.raises(st.CorruptError, match=f"{file.name} {why}"):
                st.open(path)
        file.write_bytes(whole)
    with pytest.raises(st.StateTreeError, match="Open the folder"):
        st.open(index)
    shard.rename(path / "other.distcp")
    with pytest.raises(st.CorruptError, match="__0_0.distcp is missing"):
        st.open(path)
    index.unlink()
    with pytest.raises(FileNotFoundError, match="unfinished DCP checkpoint"):
        st.open(path)


def test_the_metadata_can_run_nothing_and_name_no_file_outside(tmp_path, path):
    dcp.save({"w": torch.ones(2), "hook": MakesAFolder(tmp_path / "ran")}, checkpoint_id=path)
    assert "mkdir" in repr(st.open(path)["hook"])
    metadata = dcp.FileSystemReader(path).read_metadata()
    for place in metadata.storage_data.values():
        place.relative_path = f"../{path.name}/{place.relative_path}"
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(st.CorruptError, match="not in its folder"):
        st.open(path)
    (path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(st.StateTreeError, match="mkdir"):
        st.open(path)
    assert not (tmp_path / "ran").exists()
