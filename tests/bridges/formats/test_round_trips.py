"""What is read back from an export equals what went in, or a warning named the difference.

Each export is read by statetree and by the format's own library. Three changes are the formats'
nature, and need no warning: arrays come back as tensors, NumPy's scalars as Python's, and
safetensors has dotted names in place of nesting.
"""

import argparse
import dataclasses
import enum
import re
import tempfile
import warnings
from collections import ChainMap, Counter, OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import safetensors.torch
import torch
from hypothesis import assume, given, settings
from omegaconf import OmegaConf
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import statetree as st
from statetree.bridges.formats import export
from statetree.tree.paths import shown
from tests import trees
from tests.tree import corpus

from .models import adam, build, train

FORMATS = pytest.mark.parametrize("to", ["safetensors", "torch", "dcp"])
ABSENT = object()
# The refusals that are right, each for a tree that its format cannot hold at all.
REFUSALS = "no named array|safetensors cannot hold|would be '|would be \"|DCP would call both"


@st.register
class Phase(enum.Enum):
    warmup = 1


class Mode(enum.IntEnum):
    fast = 1


class Settings(pydantic.BaseModel):
    lr: float = 0.1


@pytest.fixture(autouse=True)
def warnings_name_every_path(monkeypatch):
    monkeypatch.setattr(export, "first_few", lambda names, _: ", ".join(names))


def parts(node):
    """A node's children by key, found without the code under test; None for a leaf."""
    if OmegaConf.is_dict(node):
        return OmegaConf.to_container(node)
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, argparse.Namespace | SimpleNamespace | Settings):
        return vars(node)
    if hasattr(node, "_fields"):
        return node._asdict()
    if type(node) in (list, tuple, deque):
        return dict(enumerate(node))
    if isinstance(node, corpus.Custom):
        return {"inner": node.inner}
    if dataclasses.is_dataclass(type(node)):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def is_array(leaf):
    return isinstance(leaf, np.ndarray | torch.Tensor)


def facts(node):
    """All of a leaf that must come back, or of a node its class."""
    if is_array(node) and not getattr(node, "is_sparse", False):
        return str(node.dtype).removeprefix("torch."), tuple(node.shape), trees.bits(node)
    if parts(node) is None:
        return trees.facts(node.item() if isinstance(node, np.generic) else node)
    is_dict = type(node) is OrderedDict or type(node).__module__.startswith("statetree")
    return dict if is_dict else (type(node), node.maxlen) if type(node) is deque else type(node)


def leaves(node, path=()):
    if below := parts(node):
        for key, child in below.items():
            yield from leaves(child, (*path, key))
    else:
        yield path, node


def differences(sent, back, path=()):
    """The path of each difference, and whether a warning about what lies above it will do."""
    mine, theirs = parts(sent), parts(back)
    if back is ABSENT:
        yield from ((at, True) for at, _ in leaves(sent, path))
        return
    renamed = mine and theirs and any(key not in mine for key in theirs)
    if facts(sent) != facts(back) or renamed:
        yield path, False
    for key, child in (mine or {}).items() if theirs is not None else ():
        if key in theirs or not renamed:
            yield from differences(child, theirs.get(key, ABSENT), (*path, key))


def flat_differences(sent, back, root):
    back = dict(back)
    for path, leaf in leaves(sent):
        name = ".".join(map(str, path[len(root) :]))
        if not (is_array(leaf) and path[: len(root)] == root and name in back):
            yield path, True
        else:
            assert facts(back.pop(name)) == facts(leaf), path
    for name in back:  # the parts of a tensor that was taken apart
        yield (*root, *name.split(".")), True


def read_back(path, to, said):
    yield st.load(path)
    if to == "safetensors":
        yield safetensors.torch.load_file(path)
    elif to == "torch":
        yield torch.load(path, weights_only="weights_only=False" not in said)
    else:
        try:
            dcp_to_torch_save(path, f"{path}.pt")
        except CheckpointException:  # at the gap that an empty dict leaves in a list, in any save
            assert "leaves out empty dicts" in said
            return
        yield torch.load(f"{path}.pt", weights_only=False)


def check(tree, to, through_a_checkpoint):
    """Returns what the warnings said, or None if the export was refused."""
    sent = {"x": tree} if to == "dcp" and type(tree) is not dict else tree
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        source, out = sent, Path(folder, f"out.{to}")
        if through_a_checkpoint:
            st.save(sent, source := Path(folder, "ckpt"))
        try:
            st.export(source, out, to)
        except (TypeError, ValueError) as error:
            assert re.search(REFUSALS, str(error)) and not out.exists(), error
            return None
        said = "\n".join(str(warning.message) for warning in caught)
        results = list(read_back(out, to, said))

    def is_named(path):
        return re.search(rf"[:,] {re.escape(shown(path))}(,|\.$)", said, re.MULTILINE)

    root = ("model",) if "only the model at model" in said else ()
    for back in results:
        found = (
            flat_differences(sent, back, root) if to == "safetensors" else differences(sent, back)
        )
        for path, may_be_above in found:
            places = [path[:n] for n in range(len(path) + 1)] if may_be_above else [path]
            assert any(map(is_named, places)), (path, said)
    return said


tied = torch.ones(2)
MORE = {
    "ties": {"a": tied, "b": tied},
    "numbers as keys": {"a": {"0": 1, "1": 2}, "b": {0: tied}, "c": Counter(x=1)},
    "an optimizer's keys": {"a": {"param_groups": [1]}, "w": tied},
    "other mappings": {"a": ChainMap({"w": tied}), "b": [{}], "c": [{}, tied, {}]},
    "enums": {"a": Mode.fast, "b": {Mode.fast: "x"}, "c": {Mode.fast}, "w": tied},
    "namespaces": {"a": argparse.Namespace(lr=0.1, w=tied), "b": SimpleNamespace(mode=Mode.fast)},
    "configs": {"a": Settings(), "b": OmegaConf.create({"lr": 1, "deep": {"x": 2}}), "w": tied},
    "leaf types": {"phase": Phase.warmup, "sparse": torch.eye(2).to_sparse(), "w": tied},
    **{f"value {n}": {"w": tied, "x": trees.ODD_VALUES[n::5]} for n in range(5)},
}


@FORMATS
@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_the_corpus_comes_back(to, through_a_checkpoint):
    for name, tree in (corpus.TREES | MORE).items():
        said = check(tree, to, through_a_checkpoint)
        assert said is not None or name == "odd keys", name


@FORMATS
@settings(max_examples=25)
@given(trees.trees())
def test_any_tree_comes_back(to, tree):
    dtypes = {str(getattr(leaf, "dtype", "")) for leaf in st.tree.leaves(tree)}
    assume(hasattr(torch, "float8_e8m0fnu") or "float8_e8m0fnu" not in dtypes)  # torch 2.6
    check({"tree": tree, "w": tied}, to, False)


@pytest.mark.soak
@FORMATS
@settings(max_examples=600)
@given(trees.trees())
def test_many_trees_come_back(to, tree):
    for through_a_checkpoint in (False, True):
        check({"tree": tree, "w": tied}, to, through_a_checkpoint)


@FORMATS
def test_what_a_format_can_express_brings_no_warning(tmp_path, path, to):
    model = build()
    train(model, optimizer := adam(model))
    rest = {} if to == "safetensors" else {"optim": optimizer, "step": 2}
    st.save({"model": model} | rest, path, metadata={"job": "a"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        st.export(path, tmp_path / "out", to)
    assert st.open(tmp_path / "out").metadata["job"] == "a"


@FORMATS
def test_metadata_comes_back_or_is_named(tmp_path, path, to):
    metadata = {"lr": 0.5, "sizes": (1, 2), "best": "w", "format": "mine", "job": "é"}
    st.save({"w": tied}, path, metadata=metadata)
    if to == "safetensors":
        with pytest.warns(UserWarning, match="as JSON: lr, sizes|cannot hold.*: best, format"):
            st.export(path, tmp_path / "out", to)
        metadata = {"lr": "0.5", "sizes": "[1, 2]", "format": "pt", "job": "é"}
    else:
        st.export(path, tmp_path / "out", to)
        assert [list(tree) for tree in read_back(tmp_path / "out", to, "")] == [["w"]] * 2
    assert st.open(tmp_path / "out").metadata == metadata and list(st.open(tmp_path / "out")) == [
        "w"
    ]


@FORMATS
def test_a_quantized_weight_is_exported_with_the_warning_that_it_will_not_load(tmp_path, path, to):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := torch.nn.Sequential(torch.nn.Linear(16, 8)), Int8WeightOnlyConfig())
    if type(model[0].weight).__name__ == "AffineQuantizedTensor":
        pytest.skip("This torchao's weights hold a layout object, which cannot be stored.")
    st.save({"model": model}, path)
    with pytest.warns(UserWarning) as caught:
        st.export(path, tmp_path / "out", to)
    assert re.search(r"load_state_dict will not take.*: model/0.weight\.", str(caught[0].message))


def test_low_bit_moments_and_an_objects_numpy_arrays_are_named(tmp_path):
    from torchao.optim import AdamW8bit

    model = torch.nn.Linear(64, 64, bias=False)
    model.weight.grad = torch.ones(64, 64)
    (optimizer := AdamW8bit(model.parameters())).step()
    tree = {"model": model, "optim": optimizer, "rng": np.random.RandomState(0)}
    with pytest.warns(UserWarning) as caught:
        st.export(tree, tmp_path / "out", "torch", dtype="float16")
    said = "\n".join(str(warning.message) for warning in caught)
    for text in ("low-bit.*weight/exp_avg,", "get tensors back.*: rng", "moments to 0.*exp_avg_sq"):
        assert re.search(text, said)
