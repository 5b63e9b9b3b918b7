"""Each format stays readable: by statetree, and by a reader that knows only docs/format.md."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import statetree as st
from statetree.format.manifest import folder_names
from statetree.tree.values import _DECODERS
from tests.storage import golden, reader
from tests.storage.samples import bits, manifest_of, same, whole

PAGE = (Path(__file__).parents[2] / "docs/format.md").read_text()


@pytest.fixture(params=[1, 2], ids="format{}".format)
def old(request, layout, path):
    return golden.unpack(layout, path, request.param)


def assert_arrays_are_golden(tree):
    expected, digests = golden.arrays(), json.loads((golden.HERE / "digests.json").read_text())
    for name in ("dtypes", "keys"):
        assert list(map(bits, tree[name].values())) == list(map(bits, expected[name].values()))
    for name in ("empty", "fsdp1"):
        assert bits(tree[name]) == bits(expected[name])
    assert golden.digest(tree["AdamW"]["model"]["0.weight"]) == digests.pop("weight")
    for key, digest in digests.items():
        name, moment = key.split("/")
        assert golden.digest(tree[name]["optim"]["state"]["0.weight"][moment]) == digest, key
    assert [(own["position"], len(own["array"])) for own in tree["own"]] == [(0, 3), (1, 4)]
    assert list(tree["loss"]) == [0, 0.5]


def test_the_golden_checkpoint_opens_whole(old):
    values, opened = golden.values(), st.open(old)
    assert st.verify(old) is None
    assert_arrays_are_golden(opened)
    assert same(st.load(opened["sample"]), whole(0))
    assert [(type(v), repr(v)) for v in opened["values"]] == [(type(v), repr(v)) for v in values]
    assert list(opened["keys"]) == golden.KEYS
    assert opened["tied"] is opened["dtypes"]["int8"]
    assert st.load(opened["point"], golden.Point(0, np.zeros(2, int))).y.tolist() == [0, 1]
    assert opened.metadata == golden.METADATA


def test_the_golden_checkpoint_restores_into_live_objects(old):
    digests, live = json.loads((golden.HERE / "digests.json").read_text()), golden.trainer()
    st.restore(live, st.open(old)["AdamW"])
    weight = live["model"][0].weight
    state = live["optim"].state[weight]
    assert golden.digest(weight.detach()) == digests["weight"]
    assert golden.digest(state["exp_avg_sq"]) == digests["AdamW/exp_avg_sq"]
    assert (state["step"], live["sched"].last_epoch) == (3, 3)
    assert live["optim"].param_groups[0]["lr"] == pytest.approx(0.001)


def test_a_reader_written_from_the_page_reads_what_is_saved_today(saved):
    assert same(reader.read(saved), whole(0))


def test_a_reader_written_from_the_page_reads_the_golden_checkpoint(old):
    assert_arrays_are_golden(reader.read(old))
    codings = [form["coding"] for form in manifest_of(old)["forms"] if "coding" in form]
    assert {(c["bits"], bool(c["table"])) for c in codings} == {(8, True), (4, True), (8, False)}


def test_the_page_names_every_field_and_type(old):
    text = (old / "statetree.json").read_text()
    written = set(re.findall(r'"type":"([\w.]+)"', text))
    assert set(_DECODERS) <= written
    fields = set(re.findall(r'"(\w+)":', re.sub(r'"(roles|kinds)":\{.*?\}', "", text)))
    assert [word for word in written | fields if not re.search(f'[`"]{word}[`"]', PAGE)] == []


def test_the_page_gives_the_names_that_keys_get():
    for name in folder_names(["a/b", "é", "~", "zarr.json", "__x", "..", "x.", "x.__lock", ""]):
        assert f"`{name}`" in PAGE
    assert folder_names(["W", "w"]) == ["W", "w~1"]
