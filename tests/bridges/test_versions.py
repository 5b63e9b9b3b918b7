"""What stands in for the features that an old torch lacks. These run on every version."""

import json
import re
import threading
import tomllib
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist

import statetree as st
from statetree.bridges.pytorch import versions
from tests.bridges.wrapped import Job
from tests.ranks import on_ranks

ROOT = Path(__file__).parents[2]


@pytest.fixture
def server():
    return dist.TCPStore("127.0.0.1", 0, 1, True, timedelta(seconds=60))


def job_store(server, attempt, has_clone):
    store = dist.PrefixStore("default_pg", dist.PrefixStore(attempt, server))
    if has_clone:
        return store
    return SimpleNamespace(compare_set=store.compare_set)


@pytest.mark.parametrize("has_clone", [True, False], ids=["as-installed", "without-clone"])
def test_new_connections_share_keys_exactly_where_the_prefixes_are_the_same(server, has_clone):
    first, same, restarted = (job_store(server, attempt, has_clone) for attempt in "001")
    versions.new_connection(first, server).set("key", "value")
    assert versions.new_connection(same, server).get("key") == b"value"
    assert versions.scoped_store(same, server).get("key") == b"value"
    assert not versions.new_connection(restarted, server).check(["key"])
    assert not server.check(["key"])


@pytest.mark.parametrize("has_clone", [True, False], ids=["as-installed", "without-clone"])
def test_a_new_connection_works_while_the_first_one_waits(server, has_clone):
    store = job_store(server, "0", has_clone)
    own, shared = versions.new_connection(store, server), versions.scoped_store(store, server)
    setter = threading.Timer(0.2, own.set, ["key", "value"])
    setter.start()
    shared.wait(["key"])
    setter.join()


def test_a_dtype_that_torch_lacks_is_named_and_still_reads_as_numpy(tmp_path, monkeypatch):
    scales = np.array([1, 2, 4], ml_dtypes.float8_e8m0fnu)
    header = json.dumps({"scales": {"dtype": "F8_E8M0", "shape": [3], "data_offsets": [0, 3]}})
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + scales.tobytes())
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)
    with pytest.raises(TypeError, match=r"torch \S+ has no dtype float8_e8m0fnu.*statetree.open"):
        st.load(path)
    assert st.open(path)["scales"][...].tobytes() == scales.tobytes()
    target = st.restore({"scales": torch.zeros(3)}, path)
    assert target["scales"].tolist() == [1, 2, 4]


def test_fsdp2_on_a_cpu_averages_gradients():
    def run(rank):
        plain, sharded = Job.new("plain"), Job.new("fsdp2")
        for job in (plain, sharded):
            job.model(torch.arange(5)).sum().backward()
        gradient = sharded.model.head.weight.grad.full_tensor()
        torch.testing.assert_close(gradient, plain.model.head.weight.grad)

    on_ranks(3, run)


def test_the_oldest_environment_holds_every_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["torch"]]
    floors = dict(re.findall(r"^(\S+)>=([\d.]+)", "\n".join(required), re.M))
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints-oldest.txt").read_text(), re.M))
    assert floors.keys() == {re.match(r"[\w-]+", line)[0] for line in required}
    for name, floor in floors.items():
        assert pins[name] in (floor, floor + ".0"), name
