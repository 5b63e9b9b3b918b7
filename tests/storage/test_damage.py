"""A damaged checkpoint gives a CorruptError that names the leaf, or the right values."""

import os
import random
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import statetree as st
from tests.storage.samples import (
    ARRAYS,
    LAYOUTS,
    bits,
    contents,
    files,
    flattened,
    flip,
    same,
    whole,
)


def _overwrite_a_range(file, dice, *_):
    data = bytearray(file.read_bytes())
    start = dice.randrange(len(data))
    stop = min(len(data), start + dice.randint(1, 600))
    data[start:stop] = dice.choice([bytes, dice.randbytes])(stop - start)
    file.write_bytes(data)


def _swap(file, dice, folder, other):
    """With another file, of the same size if there is one."""
    rest = [folder / name for name in files(folder) if folder / name != file]
    twin = dice.choice([f for f in rest if f.stat().st_size == file.stat().st_size] or rest)
    ours, theirs = file.read_bytes(), twin.read_bytes()
    file.write_bytes(theirs)
    twin.write_bytes(ours)


def _counterpart(file, folder, other):
    """The other save's file of that name. Format 2's packs have new names, so one of theirs."""
    same = other / file.relative_to(folder)
    return same if same.exists() else min(same.parent.iterdir())


def _splice(file, dice, folder, other):
    """As a copy leaves it that was cut short while it wrote over an older checkpoint."""
    at, older = dice.randrange(file.stat().st_size), _counterpart(file, folder, other)
    file.write_bytes(file.read_bytes()[:at] + older.read_bytes()[at:])


DAMAGES = {
    "flipped bit": lambda file, dice, *_: flip(file, dice.randrange(8 * file.stat().st_size)),
    "truncated": lambda file, dice, *_: os.truncate(file, dice.randrange(file.stat().st_size)),
    "missing": lambda file, *_: file.unlink(),
    "lengthened": lambda file, dice, *_: file.write_bytes(file.read_bytes() + dice.randbytes(9)),
    "overwritten in part": _overwrite_a_range,
    "swapped": _swap,
    "of another save": lambda file, dice, at, other: shutil.copy(
        _counterpart(file, at, other), file
    ),
    "half of another save": _splice,
}


def leaf_at(tree, path):
    for key in path.split("/"):
        tree = tree[key]
    return tree


def judge(folder):
    """What became of a damage. Fails on a wrong value, and where verify and reading disagree."""
    truth, unreadable = flattened(whole(0)), []
    try:
        opened = st.open(folder)
    except FileNotFoundError:
        assert not (folder / "statetree.json").exists()
        return "refused"
    except st.CorruptError:
        return "refused"
    if opened["seed"] == 1:  # the other save's whole manifest, over files that are not its own
        truth = {path: flattened(whole(1))[path] for path in truth}
    for path, expected in truth.items():
        try:
            assert bits(leaf_at(opened, path)) == bits(expected), path
        except st.CorruptError as error:
            assert error.leaves == [path] and path in str(error)
            unreadable.append(path)
    try:
        st.verify(folder)
    except st.CorruptError as error:
        assert error.leaves == unreadable
        assert unreadable or "zarr.json" in str(error)
        return "named" if unreadable else "reported"
    assert not unreadable
    return "harmless"


def damaged_once(folder, other, sound, name, damage, dice):
    DAMAGES[damage](folder / name, dice, folder, other)
    try:
        return judge(folder)
    except BaseException as error:
        error.add_note(f"{name} was {damage}")
        raise
    finally:
        for each in sound if damage == "swapped" else [name]:
            (folder / each).write_bytes(sound[each])


def damage_at_random(originals, tmp_path, count):
    outcomes, dice = Counter(), random.Random(count)
    for layout in LAYOUTS:
        folder = shutil.copytree(originals / layout / "0", tmp_path / layout)
        sound, other = contents(folder), originals / layout / "1"
        for _ in range(count // 2):
            name, damage = dice.choice(list(sound)), dice.choice(list(DAMAGES))
            outcomes[damaged_once(folder, other, sound, name, damage, dice)] += 1
        assert judge(folder) == "harmless"
    return outcomes


@pytest.mark.parametrize("mode", ["", "incremental"])
def test_random_damage_never_gives_a_wrong_value(originals, mode, tmp_path):
    assert damage_at_random(originals / mode, tmp_path, 100)["named"] > 50


@pytest.mark.soak
@pytest.mark.parametrize("mode", ["", "incremental"])
def test_a_thousand_random_damages_never_give_a_wrong_value(originals, mode, tmp_path):
    found = damage_at_random(originals / mode, tmp_path, 1000)
    print(
        f"\n{found.total():,} damages, no wrong value: {found['named']} named their leaves, "
        f"{found['refused']} were refused at open, {found['reported']} hit only a Zarr group and "
        f"were reported by verify, {found['harmless']} changed nothing that is read"
    )


def test_the_loss_of_any_file_or_of_a_bit_in_it_is_noticed(saved, other):
    sound, dice = contents(saved), random.Random(0)
    for name in sound:
        for damage in ("missing", "flipped bit"):
            assert damaged_once(saved, other, sound, name, damage, dice) != "harmless", name


def test_every_byte_of_an_object_is_checked(path, layout):
    st.save({"w": np.arange(5, dtype="int16")}, path, layout=layout)
    file = path / {"directory": "arrays/w/c/0", "packed": "arrays/packs/0/0"}[layout]
    opened = st.open(path)
    for bit in range(0, 8 * file.stat().st_size, 7):
        flip(file, bit)
        with pytest.raises(st.CorruptError, match="^w of"):
            opened["w"][...]
        flip(file, bit)


def test_every_byte_of_the_manifest_is_checked(path):
    st.save({"w": np.arange(5), "step": 100}, path)
    for bit in range(0, 8 * (path / "statetree.json").stat().st_size, 7):
        flip(path / "statetree.json", bit)
        with pytest.raises(st.CorruptError):
            st.open(path)
        flip(path / "statetree.json", bit)


def test_sound_bytes_of_another_leaf_or_place_are_caught(path, layout):
    tree = {"a": np.arange(1 << 18, dtype="int32"), "b": -np.arange(1 << 18, dtype="int32")}
    for i, j in [(0, 1), (0, 8)]:  # two objects of one leaf, and the same object of two leaves
        st.save(tree, path, layout=layout, memory=1 << 20, overwrite=True)
        stored = [path / n for n in files(path) if n[-1].isdigit()]
        first, second = stored[i].read_bytes(), stored[j].read_bytes()
        assert len(stored) == 16 and len(first) == len(second)
        stored[i].write_bytes(second)
        with pytest.raises(st.CorruptError, match="^a of .*wrong stamp"):
            st.restore({key: np.zeros_like(value) for key, value in tree.items()}, path)


def test_array_metadata_is_checked_by_restore(path):
    st.save(whole(0), path, layout="directory")
    file = path / "arrays/rows/zarr.json"
    sound = file.read_text()
    for text in (sound.replace("float32", "int32"), (path / "arrays/twin/zarr.json").read_text()):
        file.write_text(text)
        with pytest.raises(st.CorruptError, match="rows/zarr.json"):
            st.restore(whole(1), path)
    file.write_text(sound.replace(",", ",\n  "))
    assert same(st.load(path), whole(0))


def test_each_arrays_metadata_is_checked_once_and_the_halves_share_that_work(path):
    tree = {f"w{i}": np.ones((2, 1 << 17), "u1") for i in range(12)}
    st.save(tree, path, layout="directory", memory=1 << 20)  # an object for each row
    noticed = []
    for name, leaf in st.open(path).items():
        (path / "arrays" / name / "zarr.json").write_text("{}")
        for row in (0, 1):
            try:
                leaf[row]
            except st.CorruptError:
                noticed.append((name, row))
    assert [name for name, _ in noticed] == list(tree)
    assert {row for _, row in noticed} == {0, 1}


def test_verify_lists_every_damaged_leaf(saved):
    assert st.verify(saved) is None
    shutil.rmtree(saved / "arrays")
    with pytest.raises(st.CorruptError) as caught:
        st.verify(saved)
    assert caught.value.leaves == ARRAYS
    assert all(f"  {name} " in str(caught.value) for name in ARRAYS)


def test_verify_lists_a_tied_array_under_each_name_and_cuts_a_long_message(path, layout):
    tied = np.ones(3)
    st.save({"in": tied, "out": tied, **{n: np.ones(2) for n in range(30)}}, path, layout=layout)
    shutil.rmtree(path / "arrays")
    with pytest.raises(st.CorruptError, match="and 12 more") as caught:
        st.verify(path)
    assert caught.value.leaves == ["in", "out", *map(str, range(30))]


def test_verify_holds_little_of_a_large_leaf_and_reads_it_to_the_end(path, layout):
    st.save({"w": np.zeros((4099, 4096), "float32")}, path, layout=layout)
    last = path / [name for name in files(path) if name.endswith(("/0", *"123456789"))][-1]
    flip(last, 8 * last.stat().st_size - 8000)
    st.verify  # noqa: B018  (its imports are not counted)
    tracemalloc.start()
    try:
        with pytest.raises(st.CorruptError, match="checksum"):
            st.verify(path, memory=16 << 20)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_reader_that_was_open_during_an_overwrite_gets_an_error(saved, layout):
    opened = st.open(saved)
    opened["twin"][...]
    st.save(whole(1), saved, layout=layout, overwrite=True)
    for name in ("rows", "twin"):
        with pytest.raises(st.CorruptError, match="overwritten or removed after it was opened"):
            opened[name][...]


def test_a_reader_never_gets_the_values_of_a_save_under_the_same_names(saved, other):
    opened = st.open(saved)
    shutil.rmtree(saved)
    shutil.copytree(other, saved)
    for name in ARRAYS:
        with pytest.raises(st.CorruptError, match="overwritten"):
            leaf_at(opened, name)[...]
