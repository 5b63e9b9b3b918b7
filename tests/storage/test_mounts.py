"""Mounted buckets and NFS.

The first tests run on real FUSE mounts of the S3 server. rclone's can rename and lock, so
`like_mountpoint` takes that away. The others run on a disk, with stand-ins for a mount's habits.
"""

import errno
import fcntl
import os
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

import numpy as np
import pytest
import torch

import statetree as st
from statetree.storage import local, mounts
from statetree.storage.commit import Transaction
from statetree.storage.folder import locate
from tests.mounts import mounted
from tests.ranks import Ranks, on_ranks
from tests.storage.samples import LAYOUTS, contents, same, share, whole

SHORT_CACHES = "--dir-cache-time=1s", "--attr-timeout=0.5s"


def refuse(code):
    return mock.Mock(side_effect=OSError(code, os.strerror(code)))


@contextmanager
def like_mountpoint(code=errno.ENOSYS):
    """A stand-in for a mount without rename, links or locks."""
    with ExitStack() as stack:
        for owner, names in [(os, ("replace", "rename", "link")), (fcntl, ("lockf", "fcntl"))]:
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, refuse(code)))
        yield


@pytest.fixture
def machines(s3, s3_url, tmp_path):
    with (
        mounted(s3.endpoint, s3_url, tmp_path / "a", *SHORT_CACHES) as a,
        mounted(s3.endpoint, s3_url, tmp_path / "b", *SHORT_CACHES) as b,
    ):
        yield a, b


def restores(rank, seed, restore):
    found, expected = restore(share(99, rank, 2)), share(seed, rank, 2)
    assert found["seed"] == seed
    assert all((found[key].data == expected[key].data).all() for key in ("rows", "columns", "flat"))


@pytest.mark.parametrize("renames", [True, pytest.param(False, marks=pytest.mark.integration)])
def test_two_machines_save_overwrite_and_read_at_once(machines, s3, s3_url, renames):
    def work(rank):
        path = machines[rank] / "ckpt"
        assert not path.exists()  # which the mount now remembers
        with ExitStack() if renames else like_mountpoint():
            for seed, layout in enumerate(LAYOUTS):
                st.save(share(seed, rank, 2), path, layout=layout, overwrite=True)
                assert same(st.load(path), whole(seed))
                restores(rank, seed, lambda tree: st.restore(tree, path))

    on_ranks(2, work)
    assert same(st.load(f"{s3_url}/ckpt"), whole(1))
    assert {key.split("/")[0] for key in s3.keys(f"{s3_url}/ckpt")} == {
        "arrays.1",
        "statetree.json",
    }


def test_two_machines_keep_a_run_and_swap_places(machines, s3, s3_url):
    def work(rank):
        with like_mountpoint():
            for start, machine in [(0, rank), (2, 1 - rank)]:
                path = machines[machine] / "run"
                with st.Run(path, keep=2, incremental=True, layout="packed") as run:
                    if start:
                        restores(rank, start, run.restore)
                    for step in (start + 1, start + 2):
                        run.save(step, share(step, rank, 2))

    on_ranks(2, work)
    assert {key.split("/")[0] for key in s3.keys(f"{s3_url}/run")} == {"3", "4"}
    assert same(st.Run(f"{s3_url}/run").restore(whole(0)), whole(4))


def test_a_marker_is_in_the_bucket_while_it_is_locked(machines, s3, s3_url):
    first = Transaction(locate(path := machines[0] / "ckpt"), overwrite=False)
    assert s3.keys(f"{s3_url}/ckpt") == [first.marker]
    assert on_ranks(1, lambda _: locate(path).marker_owner(first.marker), group=False) == ["alive"]
    first.abort()
    assert not s3.keys(s3_url)


@pytest.mark.integration
def test_mounts_of_different_places_are_refused(machines, s3, s3_url):
    def work(rank):
        with pytest.raises(st.StateTreeError, match="On rank 1: .* not the folder .* for 4 s"):
            st.save(share(0, rank, 2), machines[rank] / str(rank), timeout=8)

    on_ranks(2, work)
    assert not s3.keys(s3_url)


@pytest.mark.parametrize("size", [10, 1 << 18])
def test_an_upload_that_fails_as_its_file_is_closed_fails_the_save(s3_url, proxy, tmp_path, size):
    with mounted(proxy.endpoint, s3_url, tmp_path / "a", "--low-level-retries=1") as mount:
        proxy.fault = lambda r: 403 if r.method in ("PUT", "POST") and "/w/c/" in r.target else None
        with pytest.raises(OSError, match="w/c/0"):
            st.save({"w": np.ones(size)}, mount / "ckpt", layout="directory")
        assert not (mount / "ckpt/statetree.json").exists()


def test_a_file_that_shows_late_is_waited_for_and_one_that_never_does_is_damage(
    machines, s3, s3_url, monkeypatch
):
    st.save({"w": np.arange(5)}, path := machines[0] / "ckpt", layout="directory")
    data = s3.get(chunk := f"{s3_url}/ckpt/arrays/w/c/0")
    s3.put(f"{chunk}.other", b"")
    s3.put(chunk, None)
    opened = st.open(machines[1] / "ckpt")
    assert os.listdir(machines[1] / "ckpt/arrays/w/c") == ["0.other"]
    s3.put(chunk, data)
    assert opened["w"][:].tolist() == [0, 1, 2, 3, 4]
    (path / "arrays/w/c/0").unlink()
    monkeypatch.setattr(mounts, "LAG", 1.0)
    with pytest.raises(st.CorruptError, match="w/c/0 is missing"):
        st.load(path)


def test_the_empty_folders_of_a_removed_step_are_no_damage_and_do_not_block_a_save(machines):
    (machines[0] / "run/1/arrays/w/c").mkdir(parents=True)
    with st.Run(machines[0] / "run", layout="packed") as run:
        assert run.restore({"w": 0}) == {"w": 0}
        run.save(1, {"w": np.arange(2)})
    assert st.load(run.path(1))["w"].tolist() == [0, 1]


two_ranks = Ranks(2)


@contextmanager
def caching(seconds, where):
    """A stand-in for NFS, on which a file stays absent for a while once it is asked for."""
    real, first_asked = local.LocalFolder.version, {}

    def version(folder, key):
        waited = time.monotonic() - first_asked.setdefault(key, time.monotonic())
        return None if where and waited < seconds else real(folder, key)

    def names(folder, real=local.LocalFolder.names):
        return None if where else real(folder)

    with mock.patch.multiple(local.LocalFolder, version=version, names=names):
        yield


@two_ranks
def test_a_rank_waits_for_the_marker_and_then_for_the_manifest(rank, folder):
    with caching(0.5, rank == 1):
        st.save(share(0, rank, 2), folder / "ckpt")
        assert locate(folder / "ckpt").version("statetree.json")


@two_ranks
def test_nothing_waits_for_a_pin_or_for_a_step_that_on_commit_took_away(rank, folder):
    def move(step, path):
        os.rename(path, folder / f"moved-{step}")

    with mock.patch.object(mounts, "time", wraps=time) as clock:
        for options in ({"keep": 1}, {"on_commit": move}):
            with st.Run(folder / next(iter(options)), **options) as run:
                for step in (1, 2):
                    run.save(step, share(step, rank, 2))
    assert not clock.sleep.called and st.Run(folder / "keep").steps() == [2]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV])
def test_each_way_of_refusing_a_rename_is_understood(path, code):
    with like_mountpoint(code):
        for seed in (0, 1):
            st.save(whole(seed), path, overwrite=True)
    assert same(st.load(path), whole(1))
    assert sorted(os.listdir(path)) == ["arrays.1", "statetree.json"]


def test_a_mount_that_cannot_overwrite_either_keeps_the_old_checkpoint(path):
    def open_new(file, flags, *mode, real=os.open):
        if flags & os.O_TRUNC and os.path.exists(file):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real(file, flags, *mode)

    with like_mountpoint(), mock.patch.object(os, "open", open_new):
        st.save(whole(0), path)
        before = contents(path)
        with pytest.raises(PermissionError, match="neither rename.*--allow-overwrite"):
            st.save(whole(1), path, overwrite=True)
    assert contents(path) == before


def test_without_rename_a_save_that_was_revoked_does_not_commit(path):
    with like_mountpoint():
        slow = Transaction(locate(path), overwrite=False)
        slow.folder.unlock_marker(slow.marker)
        with mock.patch("statetree.storage.markers._machine", lambda: "0badf00d"):
            st.save(whole(1), path)
        with pytest.raises(FileExistsError, match="Another save"):
            slow.commit(b"{}")
        slow.abort()
    assert same(st.load(path), whole(1))


def test_inode_numbers_may_change_and_times_may_stand_still(tmp_path, monkeypatch):
    def stat(*args, real=os.stat, numbers=count(1), **options):  # noqa: B008
        found = real(*args, **options)
        return os.stat_result((found[0], next(numbers), *found[2:]), {"st_mtime_ns": 1})

    torch.save({"w": torch.arange(3)}, tmp_path / "a.pt")
    monkeypatch.setattr(local, "is_plain_disk", lambda device: False)
    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr("statetree.saving.save.time.time", lambda: 1.5)
    assert st.load(tmp_path / "a.pt")["w"].tolist() == [0, 1, 2]
    sizes, reader = set(), st.Run(tmp_path / "run", keep_best="min")
    with st.Run(tmp_path / "run", background=False) as run:
        run.save(2, {"a": 0}, metric=5)
        for metric, best in [(1, 1), (9, 2), (3, 1), (7, 2)]:
            run.save(1, {"a": 0}, metric=metric)
            assert reader.best == best
            sizes.add((tmp_path / "run/1/statetree.json").stat().st_size)
    assert len(sizes) < 4  # so the size did not give every change away
