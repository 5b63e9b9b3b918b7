"""`save(base=)` writes only what changed, and each checkpoint still stands alone."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import zarr

import statetree as st
from statetree.storage.local import LocalFolder
from tests.faults import before, flip_a_bit
from tests.ranks import Ranks
from tests.storage import reader
from tests.storage.samples import files, manifest_of, same, share, use_tiny_chunks, whole


def on_disk(*folders):
    """The bytes of all files, those with several names counted once."""
    found = (os.stat(folder / name) for folder in folders for name in files(folder))
    return sum({status.st_ino: status.st_size for status in found}.values())


def shared(folder):
    return manifest_of(folder)["shared"]


def frozen_and_head(step, leaves=8, size=1 << 18):
    """Every other leaf is a small one that changes, as an adapter does."""
    tree = {}
    for i in range(leaves):
        tree[f"frozen{i}"] = np.random.default_rng(i).random(size, "float32")
        tree[f"lora{i}"] = np.full(size // 100, step, "float32")
    return tree


FROZEN = 8 << 20


@pytest.mark.parametrize("save", [st.save, st.save_async])
def test_five_steps_hold_the_frozen_bytes_once_and_each_stands_alone(tmp_path, layout, save):
    steps = [tmp_path / str(step) for step in range(5)]
    for step, path in enumerate(steps):
        if future := save(frozen_and_head(step), path, base=steps[step - 1], layout=layout):
            future.result()
    assert list(map(shared, steps)) == [0, *[FROZEN] * 4]
    assert on_disk(*steps) <= 1.02 * (FROZEN + 5 * FROZEN // 100)
    shutil.copytree(steps[1], tmp_path / "copy")
    for path in steps[:3]:
        shutil.rmtree(path)
    for step, path in [(1, tmp_path / "copy"), (3, steps[3]), (4, steps[4])]:
        assert same(st.load(path), frozen_and_head(step))
        assert same(reader.read(path), frozen_and_head(step))


def test_only_a_save_with_a_base_is_in_format_2_and_plain_zarr_reads_it(tmp_path):
    st.save(whole(0), tmp_path / "plain")
    st.save(whole(0), tmp_path / "first", base=tmp_path / "plain")
    st.save(whole(0), tmp_path / "second", base=tmp_path / "first")
    assert [manifest_of(tmp_path / x)["version"] for x in ("plain", "first", "second")] == [1, 2, 2]
    assert shared(tmp_path / "first") == 0 < shared(tmp_path / "second")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at __index")
        group = zarr.open_group(tmp_path / "second/arrays", mode="r")
        assert set(group.keys()) == set(whole(0)) - {"scalar", "seed"}
    np.testing.assert_array_equal(group["rows"], whole(0)["rows"])


def test_many_small_leaves_are_packed_and_still_shared(tmp_path):
    tree = {f"w{i}": np.full(256, i, "float32") for i in range(3000)}
    for step in range(5):
        tree[f"w{step * 700}"] += 0.5
        st.save(tree, tmp_path / str(step), base=tmp_path / str(step - 1))
    assert manifest_of(tmp_path / "4")["layout"] == "packed"
    assert on_disk(tmp_path) <= 2.5 * on_disk(tmp_path / "0")
    assert same(st.load(tmp_path / "4"), tree)


def test_a_pack_that_is_mostly_outdated_is_written_anew_and_shared_from_then_on(tmp_path):
    for step in range(3):
        tree = {"frozen": np.ones(1000), "trained": np.full(9000, step + 0.5)}
        st.save(tree, tmp_path / str(step), base=tmp_path / str(step - 1), layout="packed")
        assert on_disk(tmp_path / str(step)) < 85_000
    assert [shared(tmp_path / str(step)) for step in range(3)] == [0, 0, 8000]


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_of_a_tree_are_all_saved(tmp_path, layout, seed):
    dice, tree = np.random.default_rng(seed), {}
    for step in range(12):
        for name in map(str, dice.integers(12, size=3)):
            array, edit = tree.get(name), dice.integers(5)
            if array is None or not array.size:
                tree[name] = dice.random(int(dice.choice([6, 6000, 60_000])), "float32")
            elif edit < 2:
                array.reshape(-1)[dice.integers(array.size)] += 1
            else:  # the same bytes, as something else or nowhere
                other = array.view("int32") if edit == 2 else array.reshape(-1, 2 + step % 2)
                tree[name] = other if edit < 4 else tree.pop(name)[:0]
        tree = {name: array for name, array in tree.items() if array.size}
        path, memory = tmp_path / str(step), int(dice.choice([1, 1, 2])) << 20
        st.save(tree, path, base=tmp_path / str(step - 1), layout=layout, memory=memory)
        assert same(st.load(path), tree) and same(reader.read(path), tree)
    assert any(shared(tmp_path / str(step)) for step in range(12))


def test_a_change_that_autograd_cannot_see_is_saved(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(4)))
    optimizer = torch.optim.AdamW(model[2].parameters(), fused=True)
    model[2].weight.grad = torch.ones(4, 4)
    st.save(model.requires_grad_(False), tmp_path / "0", base=tmp_path / "none")
    model[0].weight.data[0, 0] += 1
    model[1].weight.numpy()[3, 3] *= -1
    optimizer.step()
    st.save(model, tmp_path / "1", base=tmp_path / "0")
    torch.testing.assert_close(dict(st.load(tmp_path / "1")), model.state_dict(), rtol=0, atol=0)
    assert shared(tmp_path / "1") == 64


def objects(folder):
    return [folder / name for name in files(folder) if "/c/" in name or "packs/" in name]


def of_another_step(base):
    other, tree = base.with_name("other"), frozen_and_head(0, leaves=2)
    layout = manifest_of(base)["layout"]
    st.save({name: x + 1 for name, x in tree.items()}, other, base=other, layout=layout)
    for theirs, ours in zip(objects(other), objects(base), strict=True):
        shutil.copy(theirs, ours)


HARMS = {
    "missing": shutil.rmtree,
    "without objects": lambda base: [file.unlink() for file in objects(base)],
    "cut short": lambda base: [os.truncate(x, x.stat().st_size - 1) for x in objects(base)],
    "without an index": lambda base: shutil.rmtree(base / "arrays/__index"),
    "with a damaged index": lambda base: flip_a_bit(base, "arrays/__index/0"),
    "with a damaged manifest": lambda base: flip_a_bit(base, "statetree.json"),
    "with other bytes": of_another_step,
    "a file": lambda base: (shutil.rmtree(base), base.write_text("text")),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_base_that_is_of_no_use_costs_only_time(tmp_path, layout, harm, caplog):
    base, tree = tmp_path / "0", frozen_and_head(0, leaves=2)
    st.save(tree, base, base=base, layout=layout)
    HARMS[harm](base)
    with caplog.at_level(logging.INFO, "statetree"):
        st.save(tree, tmp_path / "1", base=base, layout=layout)
    assert f"0 B is shared with {base} (" in caplog.text
    assert st.verify(tmp_path / "1") is None and same(st.load(tmp_path / "1"), tree)


def test_a_base_on_another_file_system_or_replaced_meanwhile_costs_only_time(tmp_path, layout):
    base, tree, replaced = tmp_path / "0", frozen_and_head(0, leaves=2), []
    st.save(tree, base, base=base, layout=layout)
    st.save({k: x + 1 for k, x in tree.items()}, tmp_path / "new", base=base, layout=layout)

    def cross_device():
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    def replace_base():
        replaced.append(token := object())
        if replaced[0] is token:
            shutil.rmtree(base)
            os.rename(tmp_path / "new", base)

    for fault in (cross_device, replace_base):
        with before(os, "link", fault):
            st.save(tree, tmp_path / fault.__name__, base=base, layout=layout)
        assert same(st.load(tmp_path / fault.__name__), tree)
    assert replaced


def test_an_object_of_another_step_is_damage_and_so_is_its_index(tmp_path, layout):
    for step in (0, 1):
        tree = {"w": np.full(9, step)}
        st.save(tree, tmp_path / str(step), base=tmp_path / "0", layout=layout)
    shutil.copy(*objects(tmp_path / "0"), *objects(tmp_path / "1"))
    with pytest.raises(st.CorruptError, match="wrong stamp"):
        st.load(tmp_path / "1")
    shutil.copytree(tmp_path / "0/arrays", tmp_path / "1/arrays", dirs_exist_ok=True)
    with pytest.raises(st.CorruptError, match="another checkpoint"):
        st.load(tmp_path / "1")


def test_damage_that_was_seen_is_not_shared_again(tmp_path):
    tree = {"w": np.ones(9), "sound": np.zeros(5)}
    for step in (0, 1):
        st.save(tree, tmp_path / str(step), base=tmp_path / "0")
    flip_a_bit(tmp_path / "0")  # and so in step 1
    with pytest.raises(st.CorruptError):
        st.verify(tmp_path / "0")
    for name, base, expected in [("2", "0", 0), ("3", "1", 40), ("4", "3", 112)]:
        st.save(tree, tmp_path / name, base=tmp_path / base)
        assert shared(tmp_path / name) == expected and same(st.load(tmp_path / name), tree)


def test_a_checkpoint_can_be_its_own_base(path, layout):
    for step in range(3):
        st.save(frozen_and_head(step), path, base=path, overwrite=True, layout=layout)
    assert shared(path) == FROZEN and same(st.load(path), frozen_and_head(2))
    assert sorted(os.listdir(path)) == ["arrays.2", "statetree.json"]


def test_a_write_never_goes_through_a_hard_link(tmp_path):
    (tmp_path / "older").write_bytes(b"kept")
    os.link(tmp_path / "older", tmp_path / "0")
    LocalFolder(str(tmp_path)).write("0", b"new")
    assert [(tmp_path / name).read_bytes() for name in ("older", "0")] == [b"kept", b"new"]


def test_diff_reads_no_object_that_both_have(tmp_path, layout):
    table = np.random.default_rng(0).random((64, 4096), "float32")
    trees = [{"frozen": np.ones(1 << 18), "table": table.copy()} for _ in range(2)]
    trees[1]["table"][63, 0] += 2
    for step, tree in enumerate(trees):
        st.save(tree, tmp_path / str(step), base=tmp_path / "0", layout=layout, memory=1 << 20)
    read, real = [], LocalFolder.read_into

    def counted(folder, key, offset, buffers, total):
        read.append(sum(map(len, buffers)))
        real(folder, key, offset, buffers, total)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFolder, "read_into", counted)
        (row,) = st.diff(tmp_path / "0", tmp_path / "1")
    assert table.nbytes < sum(read) < 1.2 * table.nbytes  # one side of it gives the norm
    assert (row["path"], row["differing"]) == ("table", 1)
    assert row["relative"] == pytest.approx(2 / np.linalg.norm(table))


def test_a_run_shares_with_the_step_that_it_last_saved_or_restored(path):
    with st.Run(path, incremental=True, keep=2) as run:
        for step in range(4):
            run.save(step, frozen_and_head(step))
    with st.Run(path, incremental=True) as run:
        run.save(4, run.restore(frozen_and_head(9), 2))
    assert [shared(path / str(step)) for step in (2, 3, 4)] == [FROZEN, FROZEN, FROZEN + 8 * 10484]
    assert same(st.load(path / "4"), frozen_and_head(2))
    assert sorted(os.listdir(path)) == ["2", "3", "4"]
    command = [sys.executable, "-m", "statetree", "ls", path, "--json"]
    rows = json.loads(subprocess.check_output(command))
    assert [row["shared"] for row in rows] == [shared(path / str(step)) for step in (2, 3, 4)]


ranks = Ranks(3)


@ranks
def test_every_sharding_is_shared_and_restores_on_other_ranks(rank, folder):
    use_tiny_chunks()
    arrays = {name: x for name, x in whole(0).items() if name not in ("deep", "scalar", "seed")}
    total = sum(x.nbytes for x in [*arrays.values(), *whole(0)["deep"].values()])
    for layout in ("directory", "packed"):
        first, second = folder / layout / "0", folder / layout / "1"
        st.save(share(0, rank, 3), first, base=first, layout=layout)
        st.save(share(0, rank, 3), second, base=first, layout=layout)
        assert shared(second) == total
        assert same(st.load(second), whole(0)) and same(reader.read(second), whole(0))
        assert not st.diff(first, second)
        st.save(share(1, rank, 3), second, base=second, layout=layout, overwrite=True)
        lazy, loaded = st.diff(first, second), st.diff(st.load(first), st.load(second))
        assert lazy.changed == loaded.changed
        assert lazy.column("relative") == pytest.approx(loaded.column("relative"))


@ranks
def test_replicas_are_shared_across_world_sizes_and_other_shards_are_written(rank, folder):
    use_tiny_chunks()
    st.save(share(0, rank, 3), folder / "three", base=folder / "none")
    st.save(whole(0), alone := folder / f"alone{rank}", base=folder / "three", collective=False)
    assert shared(alone) >= whole(0)["shared"].nbytes and same(st.load(alone), whole(0))
    st.save(share(0, rank, 3), folder / "again", base=folder / "alone0")
    assert shared(folder / "again") and same(st.load(folder / "again"), whole(0))


def test_retention_and_an_overwrite_leave_no_file_behind(tmp_path, layout):
    with st.Run(tmp_path / "run", keep=1, incremental=True, layout=layout) as run:
        for step in range(3):
            run.save(step, whole(step))
            st.save(whole(step), one := tmp_path / "one", base=one, overwrite=True, layout=layout)
    assert os.listdir(tmp_path / "run") == ["2"]
    assert sorted(os.listdir(one)) == [manifest_of(one)["folder"], "statetree.json"]
