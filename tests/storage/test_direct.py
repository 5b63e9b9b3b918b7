"""Restores that read past the page cache: the same values and errors, and who is left to cache."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import statetree as st
from statetree.storage import disk
from tests.ranks import on_ranks
from tests.s3 import unavailable

LAYOUTS = ("directory", "packed")


@pytest.fixture(autouse=True)
def plain_disk(tmp_path):
    if not disk.is_plain_disk(tmp_path.stat().st_dev):
        pytest.skip("direct reads are used only on ext4 and XFS")
    if not shutil.which("fincore"):
        unavailable("fincore, of util-linux, is not installed")


def large_files(path):
    return sorted(
        f for f in path.rglob("*") if f.is_file() and f.stat().st_size > disk.LEAST_DIRECT
    )


def evict(path):
    for file in large_files(path):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert cached(path) == 0


def cached(path):
    """The share of the checkpoint that is in the page cache, as `fincore` sees it."""
    files = large_files(path)
    listed = subprocess.check_output(["fincore", "-nbo", "RES", *files]).split()
    return sum(map(int, listed)) / sum(file.stat().st_size for file in files)


def sample():
    rng = np.random.default_rng(0)
    return {
        "rows": rng.random((3001, 1001), "float32"),  # two objects, whose last chunk is padded
        "odd": rng.integers(0, 255, 1_000_003, "uint8"),
        "wide": rng.random((2, 3, 100_003)) * 1j,
        "small": rng.random(7),
    }


TARGETS = {
    "same": np.zeros_like,
    "strided": lambda x: np.zeros_like(x, order="F"),
    "cast": lambda x: np.zeros_like(x, "float64" if x.dtype == "float32" else None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_cold_restore_gives_the_values_and_leaves_the_cache_alone(tmp_path, layout, target):
    tree = sample()
    st.save(tree, tmp_path / "c", layout=layout)
    evict(tmp_path)
    found = st.restore(st.tree.map(TARGETS[target], tree), tmp_path / "c")
    np.testing.assert_equal(found, tree)
    assert cached(tmp_path) < 0.75  # a probe that the disk answers at once lets a part in


@pytest.mark.parametrize("how", ["load", "index", "small budget"])
def test_other_reads_fill_the_cache(tmp_path, how):
    tree, path = sample(), tmp_path / "c"
    st.save(tree, path)
    evict(path)
    read = {
        "load": lambda: st.load(path),
        "index": lambda: {name: leaf[...] for name, leaf in st.open(path).items()},
        "small budget": lambda: st.restore(st.tree.map(np.zeros_like, tree), path, memory=8 << 20),
    }
    np.testing.assert_equal(read[how](), tree)
    assert cached(path) > 0.9


def test_what_is_cached_is_not_read_from_the_disk(tmp_path, monkeypatch):
    tree = sample()
    st.save(tree, tmp_path / "c")
    monkeypatch.setattr(disk, "_buffer", None)
    np.testing.assert_equal(st.restore(st.tree.map(np.zeros_like, tree), tmp_path / "c"), tree)


def test_a_disk_that_refuses_direct_reads_is_read_as_usual(tmp_path, monkeypatch):
    tree = sample()
    st.save(tree, tmp_path / "c")
    evict(tmp_path)
    monkeypatch.setattr(disk, "_ALIGN", 1)  # to which the kernel says EINVAL
    np.testing.assert_equal(st.restore(st.tree.map(np.zeros_like, tree), tmp_path / "c"), tree)
    assert cached(tmp_path) > 0.9


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "damage, said",
    [
        (flip(1 << 20), "fails its checksum"),
        (flip((1 << 19) + 5), "wrong stamp"),
        (flip(-9), "damaged index"),
        (lambda data: data[:-1], "bytes where|cut short"),
        (lambda data: data[: 1 << 20], "bytes where|cut short"),
    ],
)
def test_damage_is_named_as_ever(tmp_path, layout, damage, said):
    st.save({"w": np.ones((1024, 1024), "float32")}, tmp_path / "c", layout=layout)
    (file,) = large_files(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    evict(tmp_path)
    with pytest.raises(st.CorruptError, match=f"^w of .*({said})"):
        st.restore({"w": np.zeros((1024, 1024), "float32")}, tmp_path / "c")


def cached_after_restores(rank, path):
    values, shares = torch.from_numpy(sample()["rows"]), []
    mesh = init_device_mesh("cpu", (2,))
    st.save({"w": values}, path)
    for placement in (Shard(0), Shard(1), Replicate(), None):
        target = torch.zeros_like(values)
        target = distribute_tensor(target, mesh, [placement]) if placement else target
        if rank == 0:
            evict(path)
        dist.barrier()
        st.restore({"w": target}, path)
        shares.append(cached(path))
        assert torch.equal(target.full_tensor() if placement else target, values)
        dist.barrier()
    return shares


def test_what_several_ranks_read_goes_through_the_cache(tmp_path):
    rows, *shared = on_ranks(2, cached_after_restores, tmp_path / "c")[0]
    assert rows < 0.75 and min(shared) > 0.9


@pytest.mark.parametrize("flat", [False, True])
def test_a_shard_is_filled_where_it_lies_whatever_its_sharding_says(tmp_path, flat):
    elsewhere = st.BoxSharding({0: [((0,), (4,))]}, flat=flat)
    st.save({"w": np.arange(8.0)}, tmp_path / "c")
    assert on_ranks(2, restored_shard, tmp_path / "c", elsewhere) == [[2, 3, 4]] * 2


def restored_shard(rank, path, sharding):
    target = st.Shard(np.zeros(3), (8,), (2,), sharding=sharding)
    return st.restore({"w": target}, path)["w"].data.tolist()
