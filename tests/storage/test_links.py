"""A checkpoint whose files are symbolic links, as in a Hugging Face cache or under DVC."""

import shutil

import numpy as np
import pytest

import statetree as st
from tests.storage.samples import same, whole

SECRET = "hunter2"


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def link_files(folder, blobs):
    """Move each file to `blobs`, under a name that says nothing, and leave a link."""
    blobs.mkdir()
    for number, file in enumerate(files(folder)):
        file.symlink_to(file.rename(blobs / str(number)))
    return files(blobs)


def test_a_tree_of_links_opens_and_is_replaced_without_touching_the_cache(saved, layout):
    before = link_files(saved, blobs := saved.parent / "blobs")
    st.verify(saved)
    assert same(st.restore(whole(1), saved), whole(0))
    st.save(whole(1), saved, overwrite=True, layout=layout)
    assert same(st.load(saved), whole(1)) and files(blobs) == before


def test_retention_removes_links_and_not_what_they_lead_to(path, tmp_path):
    with st.Run(path, keep=1) as run:
        run.save(1, whole(0))
        run.wait()
        before = link_files(path / "1", tmp_path / "blobs")
        run.save(2, whole(1))
    assert not (path / "1").exists() and files(tmp_path / "blobs") == before


@pytest.mark.parametrize("linked", ["arrays", "arrays/rows"])
def test_a_save_does_not_write_through_a_link_that_a_dead_save_seems_to_have_left(
    path, tmp_path, linked
):
    st.save(whole(0), tmp_path / "theirs", layout="directory")
    before = files(tmp_path / "theirs")
    (path / linked).parent.mkdir(parents=True)
    (path / linked).symlink_to(tmp_path / "theirs" / linked)
    (path / f"unfinished-{'0' * 32}-0").touch()
    st.save(whole(1), path, layout="directory")
    assert same(st.load(path), whole(1)) and files(tmp_path / "theirs") == before


def test_a_link_to_another_checkpoints_file_is_damage(saved, other):
    shutil.rmtree(saved / "arrays")
    (saved / "arrays").symlink_to(other / "arrays")
    with pytest.raises(st.CorruptError, match="wrong stamp"):
        st.load(saved)


@pytest.mark.parametrize("to", ["statetree", "safetensors", "torch", "dcp"])
def test_no_error_quotes_a_linked_file(path, tmp_path, to, layout):
    tree, secret = {"w": np.ones(3)}, tmp_path / "private"
    path.mkdir()
    source = path / "model.pt" if to == "torch" else path
    st.save(tree, path, layout=layout) if to == "statetree" else st.export(tree, source, to)
    texts = [f"{SECRET} is the password", f'{{"version": 271828, "{SECRET}": 1}}', f"F{SECRET}\n"]
    for file, sound in files(path).items():
        file.unlink()
        file.symlink_to(secret)
        for text in [*(text.encode() for text in texts), b"\x80\2F" + SECRET.encode() + b"\xff\n"]:
            secret.write_bytes(text.ljust(len(sound)))
            try:
                st.verify(source)
            except st.StateTreeError as error:
                assert SECRET not in str(error) and "271828" not in str(error)
            else:  # beside the one file that it lists, an index is not read
                assert file.name.endswith(".index.json")
        secret.write_bytes(sound)
        st.verify(source)
        file.unlink()
        file.write_bytes(sound)


@pytest.mark.parametrize("name, to", [("m.pt", "torch"), ("m.safetensors", "safetensors")])
def test_an_export_replaces_a_link_and_not_what_it_leads_to(tmp_path, name, to):
    (tmp_path / "blob").write_text("cached")
    (tmp_path / name).symlink_to("blob")
    with pytest.raises(FileExistsError):
        st.export({"w": np.ones(2)}, tmp_path / name, to)
    st.export({"w": np.ones(2)}, tmp_path / name, to, overwrite=True)
    assert (tmp_path / "blob").read_text() == "cached" and st.open(tmp_path / name)["w"][1] == 1
