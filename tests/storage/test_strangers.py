"""A checkpoint from a stranger runs no code, gives away no other file, and costs little."""

import copy
import json
import os
import random
import shutil
import sys
import tracemalloc
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import statetree as st
from statetree.format import manifest
from statetree.tree.values import _DECODERS
from tests.storage import golden
from tests.storage.samples import manifest_of, same, sealed, whole

JUNK = [
    None,
    True,
    0,
    1,
    -1,
    3,
    2**31,
    2**63,
    10**30,
    0.5,
    1e308,
    "",
    "a",
    "..",
    "/",
    "0x1",
    "AA==",
]
JUNK += ["O", "V8", "(2,)f4", "float32", "\ud800", "jax", [], {}, [0], [-1], [2**40], [2**40] * 2]
JUNK += [[[]], [[0, 1]], [None], ["a"], ["0x1", "0x0"], ["<f4", ""], [[0, 2**20]], {"a": 1}]
JUNK += [{"type": "array", "number": 0}, {"type": "dict", "keys": [], "items": []}]
TYPES = [*_DECODERS, "str", "array", "tuple", "deque", "dict", "model", "optimizer", "object"]
TYPES += ["ranks", "own", "named", "flat", "boxes"]


def rewrite(folder, doc):
    (folder / "statetree.json").write_bytes(sealed(doc))


@contextmanager
def refused(match, within=4 << 20):
    tracemalloc.start()
    try:
        with pytest.raises(st.CorruptError, match=match):
            yield
        assert tracemalloc.get_traced_memory()[1] < within
    finally:
        tracemalloc.stop()


def places(doc):
    """Each container in `doc` with each of its keys."""
    for key in list(doc) if isinstance(doc, dict) else range(len(doc)):
        yield doc, key
        if isinstance(doc[key], dict | list):
            yield from places(doc[key])


def use(folder):
    """What one does with a stranger's checkpoint. Only statetree's own errors may come out."""
    with warnings.catch_warnings(), suppress(st.StateTreeError):
        warnings.simplefilter("ignore")
        opened = st.open(folder)
        repr(opened)
        for read in (lambda: st.verify(folder), lambda: st.load(opened)):
            with suppress(st.StateTreeError):
                read()


def parts(doc):
    """The manifest cut into small ones, each with one child of its tree."""
    for item in doc["tree"]["items"]:
        item = copy.deepcopy(item)
        leaves = [node for node, key in places([item]) if key == "number"]
        arrays = [doc["arrays"][leaf["number"]] for leaf in leaves]
        forms = [doc["forms"][array["form"]] for array in arrays]
        for number, leaf in enumerate(leaves):
            leaf["number"], arrays[number] = number, arrays[number] | {"form": number}
        yield json.dumps(doc | {"tree": [item], "arrays": arrays, "forms": forms})


def fuzz(folder, count):
    dice, texts = random.Random(count), list(parts(manifest_of(folder)))
    for _ in range(count):
        doc, changes = json.loads(dice.choice(texts)), []
        for _ in range(dice.choice([1, 1, 2, 3])):
            node, key = dice.choice(list(places(doc))[4:])
            if dice.random() < 0.15:
                changes.append((key, node.pop(key), "removed"))
                continue
            near = [node[key] + 1, node[key] * 2] * 9 if type(node[key]) is int else []
            junk = copy.deepcopy(dice.choice(TYPES if key == "type" else JUNK + near))
            changes.append((key, node[key], junk))
            node[key] = junk
        rewrite(folder, doc)
        try:
            use(folder)
        except Exception as error:
            error.add_note(f"after the changes {changes}")
            raise


def test_only_our_errors_come_of_a_changed_manifest(layout, path):
    fuzz(golden.unpack(layout, path), 250)


@pytest.mark.soak
def test_only_our_errors_come_of_many_changed_manifests(layout, path):
    fuzz(golden.unpack(layout, path), 4000)


def test_only_our_errors_come_of_any_value_under_any_tag(path):
    st.save({}, path)
    doc = manifest_of(path)
    for tag in TYPES:
        for junk in JUNK:
            value = {"type": tag, "value": junk}
            tree = {"type": "dict", "keys": [value], "items": [value]}
            rewrite(path, doc | {"tree": tree})
            with warnings.catch_warnings(), suppress(st.CorruptError):
                warnings.simplefilter("ignore")
                repr(st.open(path))


def test_only_our_errors_come_of_a_changed_index(originals, path):
    shutil.copytree(originals / "packed/0", path)
    file = path / "arrays/packs/0/index"
    keys = list(json.loads(file.read_bytes()))
    docs = [dict.fromkeys(keys, place) for place in (*JUNK, [0, 2**61], ["../../x", 0], [2**50, 0])]
    for text in [*map(json.dumps, docs + JUNK[::4]), "[" * 100_000]:
        file.write_text(text)
        with pytest.raises(st.CorruptError, match="packs/0"):
            st.load(path)


def test_nothing_that_a_checkpoint_names_is_imported(path):
    st.save({"w": np.arange(3), "point": golden.Point(1, 2)}, path)
    text = (path / "statetree.json").read_text()
    doc = json.loads(text.replace('"Point"', '"this.s"').replace('"numpy"', '"this"'))
    rewrite(path, doc)
    assert st.open(path)["point"] == {"x": 1, "y": 2}
    use(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("outside", ["../../{}", "a/../../../{}", "{root}/{}", "file://{root}/{}"])
def test_no_name_in_a_manifest_leads_out_of_the_folder(saved, outside):
    shutil.copytree(saved / "arrays", saved.parent / "outside")
    for place, name in (("key", "outside/rows"), ("folder", "outside")):
        doc = manifest_of(saved)
        (doc["arrays"][0] if place == "key" else doc)[place] = outside.format(
            name, root=saved.parent
        )
        sound = (saved / "statetree.json").read_bytes()
        rewrite(saved, doc)
        with pytest.raises(st.CorruptError, match="manifest"):
            st.open(saved)
        (saved / "statetree.json").write_bytes(sound)


def test_no_pipe_or_loop_of_links_blocks(saved, layout):
    os.mkfifo(saved.parent / "pipe")
    inner = ["rows", "rows/c/0/0", "rows/zarr.json"]
    inner = inner if layout == "directory" else ["packs", "packs/0/0", "packs/0/index"]
    for name in ["statetree.json", "arrays", *(f"arrays/{name}" for name in inner)]:
        file = saved / name
        moved = file.rename(saved.parent / "outside")
        for replace in (
            lambda at: at.symlink_to(saved.parent / "pipe"),
            lambda at: at.symlink_to(saved.parent / "nothing"),
            os.mkfifo,
            lambda at: at.symlink_to(at),
        ):
            replace(file)
            with pytest.raises(st.CorruptError, match="link|regular file|missing"):
                st.load(saved)
            file.unlink()
        file.symlink_to(moved)
        assert same(st.load(saved), whole(0))
        file.unlink()
        moved.rename(file)


def test_a_mark_that_is_a_pipe_does_not_block_a_save(saved):
    os.mkfifo(saved / f"unfinished-{'0' * 32}-7")
    st.save(whole(1), saved, overwrite=True)
    assert same(st.load(saved), whole(1))


def test_a_huge_file_is_refused_unread(saved, layout):
    name = "arrays/rows/zarr.json" if layout == "directory" else "arrays/packs/0/index"
    for file in (name, "statetree.json"):
        os.truncate(saved / file, 1 << 33)
        with refused("limit"):
            st.restore(whole(1), saved)


def test_a_manifest_past_a_limit_is_refused_before_it_is_built(path):
    st.save({"w": np.arange(3)}, path)
    doc = manifest_of(path)
    text = json.dumps(doc | {"crc32c": "0" * 8, "tree": "TREE"}, separators=(",", ":"))
    trees = {
        "nodes": "[" + "[]," * manifest.MAX_NODES + "0]",
        "values": "[" + "0," * manifest.MAX_VALUES + "0]",
        "arrays": "[" + '{"form":0},' * manifest.MAX_ARRAYS + "0]",
        "nested": "[" * 200 + "]" * 200,
        "recursion|nested": "[" * 100_000 + "]" * 100_000,
    }
    for match, tree in trees.items():
        rewrite(path, text.replace('"TREE"', tree))
        with refused(match, within=len(tree) + (4 << 20)):
            st.open(path)
    meshes = [{"axes": ["a"], "shape": [2**20 - n], "first": 0, "strides": [1]} for n in range(99)]
    shardings = [{"type": "named", "mesh": mesh, "partition": []} for mesh in meshes]
    ranks = [{"ranks": [[0, 2**20 - n]]} for n in range(999)]
    for changes in ([{"sharding": sharding} for sharding in shardings], ranks):
        rewrite(path, doc | {"forms": [doc["forms"][0] | change for change in changes]})
        with refused("ranks in all"):
            st.open(path)
    rewrite(path, doc | {"arrays": doc["arrays"] * 2})
    with refused("two arrays"):
        st.open(path)


def test_a_huge_chunk_is_refused_with_the_limit(path, layout):
    st.save({"w": np.ones(4, "uint8")}, path, layout=layout)
    doc = manifest_of(path)
    doc["forms"][0] |= dict.fromkeys(("shape", "object", "chunk"), [3 << 29])
    rewrite(path, doc)
    for read in (st.load, st.verify, lambda path: st.open(path)["w"][0]):
        with refused("chunks of 1,610,612,736 bytes, and the limit is 16,777,216"):
            read(path)


def test_a_save_refuses_what_could_not_be_opened(path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_BYTES", 10_000)
    with pytest.raises(st.StateTreeError, match="Keep bulk data in arrays"):
        st.save({"text": "x" * 10_000, "w": np.ones(3)}, path)
    assert not path.exists()


def test_the_limits_leave_room_for_a_million_leaves(path):
    names = [f"layers.{n // 100}.experts.{n % 100}.up_proj.weight" for n in range(1000)]
    st.save({name: np.ones(2) for name in names}, path, layout="packed")
    data = (path / "statetree.json").read_bytes()
    assert len(data) * 1000 < manifest.MAX_BYTES and 1_000_000 < manifest.MAX_ARRAYS
    assert data.count(b",") * 1000 < manifest.MAX_VALUES
    assert (data.count(b"[") + data.count(b"{")) * 1000 < manifest.MAX_NODES


@pytest.mark.parametrize("shape", [[10**15, 3], [4, 10**15], [2**28, 2**28], [2**62, 2**62]])
def test_a_shape_that_the_files_cannot_back_is_refused_in_little_memory(path, layout, shape):
    st.save({"w": np.ones((4, 3), "uint8")}, path, layout=layout)
    doc = manifest_of(path)
    doc["forms"][0]["shape"] = shape
    rewrite(path, doc)
    st.verify  # noqa: B018  (its imports are not counted)
    for read in (st.load, st.verify, lambda path: st.open(path)["w"][...]):
        with refused("damaged", within=64 << 20):
            read(path)
