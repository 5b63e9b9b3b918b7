"""Checkpoints that the real Orbax wrote."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch import nn

import statetree as st
from tests.ranks import on_ranks

from . import orbax_job
from .models import bytes_read
from .orbax_job import LAYOUTS

pytestmark = pytest.mark.skipif(not find_spec("orbax"), reason="Orbax is not installed")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", orbax_job.__name__, folder]
    subprocess.run(command, env=os.environ | devices, check=True, timeout=240)
    return folder


def picture(tree):
    def facts(x):
        return (x.dtype, x.shape, np.asarray(x).tobytes()) if hasattr(x, "dtype") else (type(x), x)

    return {path: facts(leaf) for path, leaf in st.tree.glob(tree).items()}


EXPECTED = picture(orbax_job.values() | {"params": orbax_job.params()})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_opens_with_what_was_saved(written, path, layout):
    opened = st.open(written / layout)
    assert picture(opened) == EXPECTED and opened["none"] is None and opened["empty"] == {}
    kernel = pickle.loads(pickle.dumps(opened["params"]["Dense_0"]["kernel"]))
    assert kernel[2:5, ::-3].tolist() == orbax_job.random(6, 10)[2:5, ::-3].tolist()
    st.verify(written / layout)
    st.save(opened, path)
    assert picture(st.open(path)) == EXPECTED


def test_a_managers_step_is_its_tree_or_its_items(written):
    step, items = st.open(written / "run/100"), st.open(written / "items/1")
    assert step.metadata == {"job": "a"} and picture(step["params"]) == picture(orbax_job.params())
    assert picture(st.open(written / "run/100/default")) == picture(step)
    assert items["config"] == {"a": [1]} and items["state"]["w"].chunks == (1200, 1000)


def test_a_jax_job_resumes_from_it_with_optaxs_state_and_a_typed_key(written):
    assert (written / "resumed").read_text() == "True"


def test_a_jax_models_weights_restore_into_pytorch_ranks_with_a_rename(written):
    def restore(rank):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 5))
        torch.distributed.fsdp.fully_shard(model)
        params = st.tree.map(lambda x: x.T, st.open(written / "run/100")["params"])
        names = {"Dense_0": "0", "Dense_1": "2", "kernel": "weight"}
        st.restore(model, st.tree.rename(params, names))
        assert not {"jax", "orbax"} & sys.modules.keys()
        return model(torch.from_numpy(orbax_job.INPUT)).detach().numpy()

    for output in on_ranks(2, restore):
        np.testing.assert_allclose(output, np.load(written / "output.npy"), rtol=1e-5, atol=1e-5)


def test_nested_dicts_that_do_not_fit_the_modules_are_a_mismatch():
    model, w = nn.Sequential(nn.Sequential(nn.Linear(1, 1, bias=False))), np.ones((1, 1), "f")
    assert st.restore(model, {"0": [{"weight": w}]})[0][0].weight.item() == 1
    for source in ({"0": {"0": {"kernel": w}}}, {"0": {"0": {"weight": w}}, "0.0.weight": w}):
        with pytest.raises(st.MismatchError):
            st.restore(model, source)


def test_opening_reads_no_array_and_a_chunk_is_read_once_however_it_is_sliced(written):
    expected, _ = orbax_job.random(2400, 1000), st.open(written / "items/1")
    before, leaf = bytes_read(), st.open(written / "items/1")["state"]["w"]
    assert bytes_read() - before < 100_000
    for start in range(0, 1200, 100):
        assert np.array_equal(leaf[start : start + 100], expected[start : start + 100])
    assert bytes_read() - before < 0.55 * expected.nbytes
    assert np.array_equal(leaf[1100:1300, 5:9], expected[1100:1300, 5:9])


@pytest.mark.parametrize(
    "name, pattern",
    [
        ("files-2", "params.Dense_0.kernel/*"),
        ("files-3", "params.Dense_0.kernel/**/*"),
        ("ocdbt-3", "d/*"),
        ("items/1", "state/ocdbt.process_0/d/*"),
    ],
)
def test_a_lost_or_cut_file_is_damage_and_never_zeros(written, path, name, pattern):
    shutil.copytree(written / name, path)
    files = [file for file in path.glob(pattern) if file.is_file()]
    files = [file for file in files if file.name not in (".zarray", "zarr.json")]
    for harm in (lambda file: os.truncate(file, file.stat().st_size // 2), os.unlink):
        list(map(harm, files))
        with pytest.raises(st.CorruptError, match="is damaged"):
            st.verify(path)


def test_an_unfinished_or_replaced_checkpoint_is_not_read(written, path):
    opened = st.open(shutil.copytree(written / "files-2", path))
    path.rename(unfinished := f"{path}.orbax-checkpoint-tmp")
    with pytest.raises(FileNotFoundError, match="unfinished Orbax"):
        st.open(unfinished)
    shutil.copytree(written / "files-2", path)
    with pytest.raises(st.CorruptError, match="changed or removed after it was opened"):
        opened["half"][...]
    doc = json.loads((path / "_METADATA").read_text())
    doc["tree_metadata"]["('half',)"]["key_metadata"][0]["key"] = "../half"
    (path / "_METADATA").write_text(json.dumps(doc))
    with pytest.raises(st.CorruptError, match="not in its folder"):
        st.open(path)
    (path / "_METADATA").unlink()
    with pytest.raises(st.StateTreeError, match="no _METADATA, which is not supported"):
        st.open(path)


def test_it_is_read_from_s3(written, s3, s3_url):
    for name in ("run/100", "files-3"):
        for file in filter(os.path.isfile, (written / name).rglob("*")):
            s3.put(f"{s3_url}/{file.relative_to(written)}", file.read_bytes())
        assert picture(st.open(f"{s3_url}/{name}")) == picture(st.open(written / name))
