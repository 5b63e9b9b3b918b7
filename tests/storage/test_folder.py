"""Paths as people spell them, and folders that hold something else."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import statetree as st
from statetree.storage.commit import Transaction
from statetree.storage.folder import locate
from tests.ranks import on_ranks
from tests.storage.samples import LAYOUTS, contents, files, manifest_of, same, sealed, whole

SMALL = {"w": np.arange(6), "step": 3}


def test_every_spelling_of_a_path_names_its_folder(tmp_path, layout, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real/sub").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/sub")
    (tmp_path / "dangling").symlink_to("to be made")
    spellings = {
        "~/a": "home/a",
        Path("~/b"): "home/b",
        "deep/er/c": "deep/er/c",
        "./d//": "d",
        "link/e": "real/sub/e",
        "link/../f": "real/f",
        "dangling": "to be made",
        (tmp_path / "a uri%").as_uri(): "a uri%",
    }
    odd = [" a b ", "100%", "%41", "#1?x=y", "12:30", "lr=1e-3,[a]*", "模型", "a\\b", "a|b", "-"]
    odd += ["a.__lock", "x" * 255, os.fsdecode(b"latin-\xe9")]
    for spelling, folder in (spellings | {name: name for name in odd}).items():
        st.save(SMALL, spelling, layout=layout)
        assert sorted(os.listdir(tmp_path / folder)) == ["arrays", "statetree.json"]
        st.save(SMALL, spelling, layout=layout, overwrite=True)
        assert same(st.load(spelling), SMALL)
    assert (tmp_path / "dangling").is_symlink()


def test_a_reader_keeps_its_folder_when_the_working_directory_or_a_link_changes(
    saved, other, monkeypatch
):
    monkeypatch.chdir(saved.parent)
    os.symlink(saved.name, "latest")
    opened = st.open("latest")
    os.unlink("latest")
    os.symlink(other, "latest")
    monkeypatch.chdir("/")
    assert same(st.load(opened), whole(0))


def test_a_checkpoint_can_be_moved_archived_or_linked(saved, tmp_path):
    moved = saved.rename(tmp_path / "moved")
    shutil.unpack_archive(shutil.make_archive(tmp_path / "a", "zip", moved), tmp_path / "unpacked")
    linked = shutil.copytree(moved, tmp_path / "linked", copy_function=os.link)
    st.save(whole(1), moved, overwrite=True)
    for folder in (tmp_path / "unpacked", linked):
        assert same(st.load(folder), whole(0))
        assert st.verify(folder) is None


def test_a_read_only_checkpoint_is_read_and_not_overwritten(originals, tmp_path):
    folders = [shutil.copytree(originals / name / "0", tmp_path / name) for name in LAYOUTS]

    def as_a_guest(rank):
        import ctypes

        if os.geteuid() == 0:  # permissions bind root only once it has given up its capabilities
            header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, none) == 0
        for folder in folders:
            with pytest.raises(PermissionError, match=folder.name):
                st.save(whole(1), folder, overwrite=True)
            assert same(st.restore(whole(1), folder), whole(0))
            assert st.verify(folder) is None

    inside = list(tmp_path.rglob("*"))
    for file in inside:
        file.chmod(0o555)
    try:
        on_ranks(1, as_a_guest, group=False)
    finally:
        for file in inside:
            file.chmod(0o755)


@pytest.mark.parametrize(
    "theirs",
    [
        {"notes.txt": b"mine"},
        {".hidden": b""},
        {"arrays/zarr.json": b'{"attributes":{}}', "arrays/w/c/0": b"mine"},
        {"statetree.json": b'{"my":"settings"}'},
        {"statetree.json/inner": b"mine"},
        {"arrays": b"a file"},
        {"50/statetree.json": b'{"format":"statetree",'},
    ],
    ids=lambda theirs: next(iter(theirs)),
)
def test_a_folder_of_other_files_is_refused_and_left_as_it_is(path, theirs):
    for name, data in theirs.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    for layout in LAYOUTS:
        with pytest.raises(FileExistsError, match="not a checkpoint|did not write"):
            st.save(SMALL, path, overwrite=True, layout=layout)
        assert contents(path) == theirs


def test_a_file_is_no_place_for_a_checkpoint(path):
    path.write_text("mine")
    for where in (path, path / "under"):
        with pytest.raises(FileExistsError, match="is a file"):
            st.save(SMALL, where, overwrite=True)
    assert path.read_text() == "mine"


def test_an_overwrite_keeps_what_others_put_in_the_checkpoint(saved, other, layout):
    theirs = {"config.yaml": b"a", "arrays/README": b"b", "arrays.1/rows/c/0/0": b"c"}
    for name, data in theirs.items():
        (saved / name).parent.mkdir(parents=True, exist_ok=True)
        (saved / name).write_bytes(data)
    elsewhere = shutil.copytree(other / "arrays", saved.parent / "elsewhere")
    (saved / "arrays/link").symlink_to(elsewhere)
    for seed in (1, 2):
        st.save(whole(seed), saved, overwrite=True, layout=layout)
    assert same(st.load(saved), whole(2))
    kept = {k: v for k, v in contents(saved).items() if not k.startswith(("arrays.3/", "state"))}
    assert kept == theirs
    assert contents(elsewhere) == contents(other / "arrays")


def test_a_checkpoint_is_replaced_only_when_asked_and_in_either_layout(saved):
    before = contents(saved)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        st.save(whole(1), saved)
    assert contents(saved) == before
    for generation, layout in enumerate([*LAYOUTS, "directory"], 1):
        st.save(whole(generation), saved, overwrite=True, layout=layout)
        assert sorted(os.listdir(saved)) == [f"arrays.{generation}", "statetree.json"]
        assert same(st.load(saved), whole(generation))


@pytest.mark.parametrize("manifest", [None, b"", b"garbage"])
def test_a_checkpoint_with_a_damaged_manifest_can_be_overwritten(saved, manifest):
    file = saved / "statetree.json"
    file.unlink() if manifest is None else file.write_bytes(manifest)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        st.save(SMALL, saved)
    st.save(SMALL, saved, overwrite=True)
    assert sorted(os.listdir(saved)) == ["arrays.1", "statetree.json"]


def test_what_is_not_a_checkpoint_says_what_it_is(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "run/50")
    shutil.copytree(saved / "arrays", tmp_path / "unfinished/arrays")
    newer = shutil.copytree(saved, tmp_path / "newer")
    (newer / "statetree.json").write_bytes(sealed(manifest_of(saved) | {"version": 3}))
    cases = {
        "run": (FileNotFoundError, "is a run folder.*run/50.*Run"),
        "unfinished": (FileNotFoundError, "unfinished checkpoint.*earlier"),
        "newer": (st.StateTreeError, "version 3.*Upgrade"),
        "absent": (FileNotFoundError, "does not exist"),
    }
    for name, (kind, text) in cases.items():
        for call in (st.open, st.verify, lambda folder: st.restore(whole(1), folder)):
            with pytest.raises(kind, match=text) as caught:
                call(tmp_path / name)
            assert type(caught.value) is kind


def test_a_second_writer_is_refused_while_the_first_lives(saved, layout):
    def second(rank=0):
        with pytest.raises(FileExistsError, match="Another save is writing"):
            st.save(whole(1), saved, overwrite=True, layout=layout)

    before, first = contents(saved), Transaction(locate(saved), overwrite=True)
    second()
    on_ranks(1, second, group=False)
    first.abort()
    assert contents(saved) == before


def test_racing_writers_and_a_reader_never_meet_a_mixture(path, layout):
    def write(rank):
        won = 0
        for seed in range(rank, 40, 2):
            try:
                st.save(whole(seed), path, overwrite=True, layout=layout)
                won += 1
            except FileExistsError:
                threading.Event().wait(0.003 * (1 + rank))
        return won

    st.save(whole(0), path, layout=layout)
    with ThreadPoolExecutor(1) as pool:
        writers = pool.submit(on_ranks, 2, write, group=False)
        while not writers.done():
            try:
                found = st.load(path)
                assert same(found, whole(found["seed"]))
            except st.CorruptError as error:
                assert "overwritten" in str(error)
    assert sum(writers.result()) > 0
    assert st.verify(path) is None
    assert {name.split("/")[0] for name in files(path)} == {
        manifest_of(path)["folder"],
        "statetree.json",
    }
