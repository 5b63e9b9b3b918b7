"""`statetree.bridges.dcp`, in programs that were written for torch.distributed.checkpoint."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import statetree as st
import statetree.bridges.dcp as dcp
from tests import training
from tests.bridges.test_data_position import Stream, make, take
from tests.ranks import on_ranks
from tests.trees import assert_same
from tests.versions import torch_from

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class App:
    """The `Stateful` of PyTorch's tutorials."""

    def __init__(self, wrap=None, seed=0, flat=False):
        torch.manual_seed(seed)
        rows = 1 if torch_from("2.13") else 2  # older get_state_dict fails on FSDP1's empty shards
        self.model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, rows))
        if wrap == "fsdp1":
            self.model = FullyShardedDataParallel(
                self.model, device_id=torch.device("cpu"), use_orig_params=True
            )
        elif wrap == "fsdp2":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optim = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optim, [1, 5], 0.5)
        self.options, self.step = StateDictOptions(flatten_optimizer_state_dict=flat), 0

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optim, options=self.options)
        return {"model": model, "optim": optim, "step": self.step}

    def load_state_dict(self, state):
        dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optim, **dicts, options=self.options)
        self.step = state["step"]

    @property
    def state(self):
        return {"app": self, "scheduler": self.scheduler}

    def train(self, until):
        """Every rank takes the whole batch, so the world size changes no loss."""
        losses = []
        while self.step < until:
            (loss := self.model(training.batch(self.step)).square().mean()).backward()
            self.optim.step()
            self.scheduler.step()
            self.optim.zero_grad()
            self.step += 1
            losses.append(loss.item())
        return losses


def test_a_program_resumes_its_old_checkpoint_and_then_ours_at_other_world_sizes(tmp_path):
    def first(_):
        losses = (app := App("fsdp2")).train(2)
        torch_dcp.save(app.state, checkpoint_id=tmp_path / "2")

        (app := App("fsdp1")).train(2)
        dcp.save(app.state, storage_writer=dcp.FileSystemWriter(tmp_path / "fsdp1"))
        for path in ("fsdp1", "2"):
            dcp.load((new := App("fsdp1", 1)).state, checkpoint_id=tmp_path / path)
            np.testing.assert_allclose(new.train(4), truth[2:4], rtol=1e-4)
        return losses

    def second(_):
        dcp.load((app := App("fsdp2", 1)).state, checkpoint_id=tmp_path / "2")
        losses, group = app.train(4), dist.new_group(backend="gloo")
        future = dcp.async_save(app.state, checkpoint_id=tmp_path / "4", process_group=group)
        later = app.train(7)
        future.result()
        dcp.load((app := App("fsdp2", 2)).state, checkpoint_id=tmp_path / "4")
        assert app.train(7) == later
        return losses

    truth = App().train(7)
    losses = on_ranks(2, first)[0] + on_ranks(3, second)[0]
    dcp.load((app := App(seed=3)).state, checkpoint_id=tmp_path / "4")
    np.testing.assert_allclose(losses + app.train(7), truth, rtol=1e-4)
    assert (tmp_path / "4/statetree.json").exists() and not (tmp_path / "4/.metadata").exists()


@pytest.mark.parametrize("saver", [torch_dcp, dcp])
def test_a_module_and_its_optimizer_resume_as_they_are_with_a_fresh_optimizer(saver, path):
    def make_state():
        return training.adam(training.mlp())

    saver.save(training.trained(make_state), checkpoint_id=path)
    dcp.load(state := training.build(make_state, 1), checkpoint_id=path)
    training.train(state, range(3, 6))
    assert_same(training.snapshot(state), training.snapshot(training.trained(make_state, 6)))


class Settings:
    def __init__(self, rate):
        self.rate = rate


def assorted(n):
    return {
        "step": n,
        "a": {"b.c": torch.full((2,), n), "by_number": {3: n}, "none": None, "pair": (n, n)},
        "lists": [[n] * n, {"t": torch.full((), n)}],
        "array": np.arange(n),
        "buffer": io.BytesIO(b"x" * n),
        "settings": Settings(n),
    }


def plain(state):
    return state | {"buffer": state["buffer"].getvalue(), "settings": vars(state["settings"])}


@pytest.mark.parametrize("saver", [torch_dcp, dcp])
def test_load_gives_what_dcps_own_gives(saver, tmp_path):
    unwanted = {"more": torch.ones(1), "a": assorted(5)["a"] | {"more": 1}}
    saver.save(assorted(5) | unwanted, checkpoint_id=tmp_path / "c")
    torch_dcp.save(assorted(5) | unwanted, checkpoint_id=tmp_path / "truth")
    found, expected = assorted(1), assorted(1)
    inner, tensor = found["a"], found["a"]["b.c"]
    assert dcp.load(found, checkpoint_id=tmp_path / "c") is None
    torch_dcp.load(expected, checkpoint_id=tmp_path / "truth")
    expected["a"]["by_number"] = {3: 5}  # DCP adds the key "3", and leaves 3 as it was
    assert_same(plain(found), plain(expected))
    assert found["step"] == 5 and found["a"] is inner and inner["b.c"] is tensor

    nested = {"a.b": {"c": torch.zeros(2, dtype=torch.int64)}}
    dcp.load(nested, storage_reader=dcp.FileSystemReader(tmp_path / "c"))
    assert nested["a.b"]["c"].tolist() == [5, 5]


def test_what_is_missing_is_an_error_unless_the_planner_allows_it(path):
    dcp.save({"w": torch.ones(2), "progress": {"step": 5}}, checkpoint_id=path)
    state = {"w": torch.zeros(2), "progress": {"step": 0, "tokens": 7}, "new": np.ones(1)}
    with pytest.raises(st.MismatchError, match="allow_partial_load") as error:
        dcp.load(state, checkpoint_id=path)
    assert error.value.missing == ["new", "progress.tokens"] and not state["w"].any()
    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_same(
        state, {"w": torch.ones(2), "progress": {"step": 5, "tokens": 7}, "new": np.ones(1)}
    )
    with pytest.raises(st.MismatchError, match=r"saved float32\[2\], wanted float32\[3\]"):
        dcp.load({"w": torch.zeros(3)}, checkpoint_id=path)


def test_state_that_a_fresh_optimizer_does_not_ask_for_is_not_dropped_in_silence(path):
    (app := App()).train(1)
    dcp.save({"optim": app.optim.state_dict()}, checkpoint_id=path)
    with pytest.warns(UserWarning, match=r"are not loaded: optim\.state\."):
        dcp.load({"optim": App().optim.state_dict()}, checkpoint_id=path)


PROCESS = getattr(getattr(torch_dcp.state_dict_saver, "AsyncCheckpointerType", 0), "PROCESS", 1)


class Planner(torch_dcp.DefaultSavePlanner):
    pass


@pytest.mark.parametrize(
    "function, options",
    [
        (dcp.save, {"planner": Planner()}),
        (dcp.save, {"storage_writer": object()}),
        (dcp.save, {"use_collectives": False}),
        (dcp.async_save, {"async_stager": object()}),
        (dcp.async_save, {"async_checkpointer_type": PROCESS}),
        (dcp.load, {"planner": Planner()}),
        (dcp.load, {"storage_reader": object()}),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(function, options, path):
    with pytest.raises(ValueError, match=f"cannot honour .*{next(iter(options))}="):
        function({"step": 1}, checkpoint_id=path, **options)
    assert not path.exists()


@pytest.mark.parametrize("function", [dcp.save, dcp.async_save])
@pytest.mark.parametrize("others", [{}, {"g": len}])
def test_what_only_pickle_could_store_is_named(function, others, path):
    with pytest.raises(TypeError, match="a/f.* the function len") as error:
        function({"a": {"f": len} | others}, checkpoint_id=path)
    assert "skip=" not in str(error.value) and not path.exists()


def test_a_save_replaces_a_checkpoint_and_deletes_nothing_of_dcps(path):
    torch_dcp.save({"step": 1}, checkpoint_id=path)
    before = {file: file.read_bytes() for file in path.iterdir()}
    with pytest.raises(FileExistsError, match="overwrite is False"):
        dcp.save({"step": 2}, storage_writer=dcp.FileSystemWriter(path, overwrite=False))
    for step in (2, 3):
        with pytest.warns(UserWarning, match="older checkpoint of DCP's"):
            dcp.save({"step": step}, checkpoint_id=path)
    with pytest.warns(UserWarning, match="which was loaded, and one of DCP's"):
        dcp.load(state := {"step": 0}, checkpoint_id=path)
    assert state == {"step": 3} and before == {file: file.read_bytes() for file in before}


class Refuses(Stream):
    def load_state_dict(self, state):
        if dist.get_rank() == 1:
            raise ValueError("not this")


def test_ranks_may_differ_as_under_dcp_and_the_place_in_the_data_is_not_lost(tmp_path):
    def state_of(dp_rank, rank, at):
        stats = {"mean": torch.full((2,), float(at and rank))}
        return {"stream": Stream(dp_rank, at and at + dp_rank), "stats": stats}

    def on_two(rank):
        take(loader := make(rank, 2), 5)
        stage = {"stage": {f"layer{rank}": torch.full((2,), rank + 1.0), f"n{rank}": rank}}
        inside = {"inside": {"loader": loader.state_dict()}}
        state = state_of(rank, rank, 7) | stage | inside | {"loader": loader}
        dcp.save(state, checkpoint_id=tmp_path / "ours")
        torch_dcp.save(state, checkpoint_id=tmp_path / "old")
        dcp.load(found := state_of(rank, rank, 0), checkpoint_id=tmp_path / "ours")
        assert found["stream"].at == 7 + rank and found["stats"]["mean"].tolist() == [rank] * 2
        dcp.load({"loader": (loader := make(rank, 2))}, checkpoint_id=tmp_path / "old")
        assert take(loader) == take(make(rank, 2))[20:]
        with pytest.raises(Exception, match="not this"):
            dcp.load({"stream": Refuses(rank)}, checkpoint_id=tmp_path / "ours")
        dcp.save({"rank": rank}, checkpoint_id=tmp_path / f"alone{rank}", no_dist=True)
        st.save({"stream": Stream(rank, 7 + rank)}, tmp_path / "native")
        return take(make(rank, 2), 5)

    def on_three(rank):
        with pytest.warns(UserWarning, match="all get rank 0's: stats.mean"):
            dcp.load(found := state_of(rank % 2, rank, 0), checkpoint_id=tmp_path / "ours")
        assert found["stream"].at == 7 + rank % 2
        dcp.load({"stream": (stream := Stream(rank % 2))}, checkpoint_id=tmp_path / "native")
        assert stream.at == 7 + rank % 2
        with pytest.raises(st.MismatchError, match="by 2 ranks.*not known for 3"):
            dcp.load({"loader": make(rank, 3)}, checkpoint_id=tmp_path / "old")
        kept = st.PerRank(make(rank, 3), "keep")
        dcp.load({"loader": kept}, checkpoint_id=tmp_path / "old")
        assert take(kept.value) == take(make(rank, 3))
        for path in ("old", "ours"):
            inside = {"inside": {"loader": make(rank, 3).state_dict()}}
            with pytest.warns(UserWarning, match="position from another world size"):
                dcp.load(inside, checkpoint_id=tmp_path / path)
        dcp.load({"loader": (loader := make(rank, 3))}, checkpoint_id=tmp_path / "ours")
        return take(loader)

    samples = sum(on_ranks(2, on_two) + on_ranks(3, on_three), [])
    assert set(samples) == set(range(96)) and len(samples) < 96 + 12
    assert st.load(tmp_path / "alone1") == {"rank": 1}
    stages = {"layer0": torch.ones(2), "n0": 0, "layer1": torch.full((2,), 2.0), "n1": 1}
    assert_same(st.load(st.open(tmp_path / "ours")["stage"]), stages)
    for path in ("ours", "native"):
        with warnings.catch_warnings(action="ignore"):
            st.export(tmp_path / path, tmp_path / f"{path}.dcp", "dcp")
        torch_dcp.load({"stream": (stream := Stream(1))}, checkpoint_id=tmp_path / f"{path}.dcp")
        assert stream.at == 8


class Optimizers:
    """A container whose state is flat, as torchtitan's is."""

    def __init__(self, app):
        self.app = app

    def state_dict(self):
        return get_optimizer_state_dict(self.app.model, self.app.optim, options=self.app.options)

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.app.model, self.app.optim, state, options=self.app.options)


def test_a_flattened_optimizer_goes_from_dcp_to_us_and_back(tmp_path):
    def contained(app):
        return {"model": app.model, "optimizer": Optimizers(app), "app": app}

    def bare(app):
        return {"model": app.model, "optimizer": app.optim}

    (app := App(flat=True)).train(2)
    torch_dcp.save(contained(app), checkpoint_id=tmp_path / "old")
    dcp.save(contained(app), checkpoint_id=tmp_path / "new")
    st.save(st.open(tmp_path / "old"), tmp_path / "converted")
    with warnings.catch_warnings(action="error"):
        st.export(tmp_path / "converted", tmp_path / "back", "dcp")
    keys = [
        set(torch_dcp.FileSystemReader(tmp_path / name).read_metadata().state_dict_metadata)
        for name in ("old", "back")
    ]
    assert keys[0] == keys[1]

    expected = training.snapshot(bare(app))
    loads = [lambda new: torch_dcp.load(contained(new), checkpoint_id=tmp_path / "back")]
    for path in (tmp_path / name for name in ("old", "new", "converted")):
        loads += [
            lambda new, path=path: st.restore(contained(new), path),
            lambda new, path=path: st.restore(contained(new), path, skip="app*"),
            lambda new, path=path: st.restore(bare(new), path, skip="app*"),
            lambda new, path=path: dcp.load({"app": new}, checkpoint_id=path),
        ]
    for load in loads:
        load(new := App(seed=1, flat=True))
        assert_same(training.snapshot(bare(new)), expected)


def test_a_container_gets_only_its_own_stage_of_a_flattened_optimizer(path):
    (app := App(flat=True)).train(1)
    torch_dcp.save({"optimizer": Optimizers(app)}, checkpoint_id=path)
    stage = App(flat=True)
    del stage.model[2]
    stage.optim = torch.optim.AdamW(stage.model.parameters())
    container, given = Optimizers(stage), {}
    container.load_state_dict = given.update
    st.restore({"optimizer": container}, path)
    assert given.keys() == container.state_dict().keys() | {
        f"param_groups.0.{name}.initial_lr" for name in ("weight", "bias")
    }
    assert_same(given["state.0.bias.exp_avg"], app.optim.state[app.model[0].bias]["exp_avg"])


def test_ddp_with_batch_norm_zero_and_groups_of_ranks(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        optim = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        return {"model": model, "optim": optim}

    def train(state, steps):
        for step in steps:
            state["model"](training.batch(2 * step + dist.get_rank())).square().mean().backward()
            state["optim"].step()
            state["optim"].zero_grad()
        return dict(state["model"].state_dict())

    def run(rank):
        train(state := build(0), range(2))
        dcp.save(state, checkpoint_id=tmp_path / "live")
        dcp.save({"model": state["model"].state_dict()}, checkpoint_id=tmp_path / "dict")
        for name in ("live", "dict"):
            dcp.load(
                found := {"model": build(1)["model"].state_dict()}, checkpoint_id=tmp_path / name
            )
            assert_same(dict(found["model"]), train(state, ()))
        dcp.load(new := build(1), checkpoint_id=tmp_path / "live")
        assert_same(train(new, range(2, 4)), train(state, range(2, 4)))

        group = [dist.new_group([each]) for each in range(2)][rank]
        options = {"checkpoint_id": tmp_path / str(rank), "process_group": group}
        dcp.async_save({"rank": rank}, **options).result()
        dcp.load(found := {"rank": None}, **options)
        assert found == {"rank": rank}

    on_ranks(2, run)
