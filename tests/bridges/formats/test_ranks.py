"""What several ranks saved: DCP folders, and files written one a rank."""

import inspect
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard

import statetree as st
from tests.ranks import on_ranks
from tests.versions import needs

from .models import adam, assert_same, build, train, truth

RANKS = 3
FILES = ["sharded", "sharded-orig", "local", "local-orig", "raw", "raw-orig", "dtensors"]
FOLDERS = ["dcp-fsdp1", "dcp-fsdp1-orig", "dcp-fsdp2", "dcp-flat", "dcp-alone", "dcp-positions"]
SAVES_ALONE = "use_collectives" in inspect.signature(dcp.save).parameters
ALONE = pytest.param("dcp-alone", marks=needs(SAVES_ALONE, "DCP's use_collectives= (torch 2.9)"))


def fsdp1(model, orig=False):
    options = {"device_id": torch.device("cpu"), "use_orig_params": orig}
    for place in (1, 2):
        model[place] = FSDP(model[place], **options)
    return FSDP(model, **options)


def fsdp2(model):
    for module in (model[1], model[2], model):
        fully_shard(module)
    return model


def convolution(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
        memory_format=torch.channels_last
    )


def save_all(rank, folder):
    warnings.simplefilter("ignore")

    def save(name, weights, moments):
        torch.save({"model": weights, "optim": moments, "step": 2}, folder / f"{name}.{rank}.pt")

    def save_dcp(name, weights, moments, **options):
        state = {"model": weights, "optim": moments, "step": 2}
        dcp.save(state, checkpoint_id=folder / name, **options)

    for suffix in ("", "-orig"):
        model = fsdp1(build(), bool(suffix))
        train(model, optimizer := adam(model))
        with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            state = model.state_dict(), FSDP.optim_state_dict(model, optimizer)
            save("sharded" + suffix, *state)
            save_dcp("dcp-fsdp1" + suffix, *state)
        with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
            save("local" + suffix, model.state_dict(), FSDP.optim_state_dict(model, optimizer))
            save("raw" + suffix, model.state_dict(), optimizer.state_dict())
        model = FSDP(convolution(0), device_id=torch.device("cpu"), use_orig_params=bool(suffix))
        model.module[1].running_mean += rank
        with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
            torch.save(model.state_dict(), folder / f"conv{suffix}.{rank}.pt")
    model = fsdp2(build())
    train(model, optimizer := adam(model))
    save("dtensors", model.state_dict(), optimizer.state_dict())
    save_dcp("dcp-fsdp2", *get_state_dict(model, optimizer))
    if SAVES_ALONE:
        save_dcp("dcp-alone", *get_state_dict(model, optimizer), use_collectives=False)
    save_dcp("dcp-positions", model.state_dict(), optimizer.state_dict())
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    save_dcp("dcp-flat", *get_state_dict(model, optimizer, options=flat))
    return truth(model, optimizer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function from a name to its source, and the full state that all of them hold."""
    folder = tmp_path_factory.mktemp("ranks")
    expected = on_ranks(RANKS, save_all, folder)[0]
    return lambda name: sorted(folder.glob(f"{name}.*.pt")) or folder / name, expected


def assert_close(found, expected):
    """FSDP1 and FSDP2 average gradients in different orders."""
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [ALONE if n == "dcp-alone" else n for n in FILES + FOLDERS])
def test_it_restores_into_a_plain_model_with_no_process_group(saved, name):
    source, expected = saved
    model = build(1)
    state = st.restore({"model": model, "optim": adam(model), "step": 0}, source(name))
    assert_close(truth(model, state["optim"]), expected)
    assert state["step"] == 2
    train(model, state["optim"], 1)
    assert {float(entry["step"]) for entry in state["optim"].state.values()} == {3}
    st.verify(source(name))


def test_all_of_them_restore_under_fsdp_at_another_rank_count(saved):
    source, expected = saved
    sources = [source(name) for name in FILES + FOLDERS if SAVES_ALONE or name != "dcp-alone"]

    def restore(rank):
        warnings.simplefilter("ignore")
        found = []
        for number, each in enumerate(sources):
            for wrap in (fsdp1, fsdp2) if "raw" in str(each) else [(fsdp1, fsdp2)[number % 2]]:
                model = wrap(build(1))
                state = st.restore({"model": model, "optim": adam(model), "step": 0}, each)
                found.append(truth(model, state["optim"]))
        return found

    for found in on_ranks(2, restore)[0]:
        assert_close(found, expected)


@pytest.mark.parametrize("name", ["dtensors", "dcp-fsdp2", ALONE])
def test_the_arrays_are_the_saved_ones_bit_for_bit(saved, name):
    source, expected = saved
    assert_same(st.load(source(name))["model"], expected["model"])
    rows = st.open(source(name))["model"]["0.weight"][2:6, 1:]
    assert rows.tolist() == expected["model"]["0.weight"][2:6, 1:].tolist()


def test_the_order_of_the_files_does_not_matter(saved):
    source, expected = saved
    model = build(1)
    state = {"model": model, "optim": adam(model), "step": 0}
    st.restore(state, st.open(reversed(source("raw"))))
    assert_close(truth(model, state["optim"]), expected)


@pytest.mark.parametrize("name", ["conv", "conv-orig"])
def test_channels_last_weights_are_named_and_buffers_that_differ_are_rank_0s(saved, name):
    with pytest.warns(UserWarning, match="rank 0's: 1.running_mean"):
        model = st.restore(convolution(1), saved[0](name))
    assert_same(model.state_dict(), convolution(0).state_dict())


def test_channels_last_weights_are_named_under_fsdp1_too(saved):
    def restore(rank, sources):
        warnings.simplefilter("ignore")
        models = [FSDP(convolution(1), device_id=torch.device("cpu")) for _ in sources]
        return [st.restore(*pair).state_dict() for pair in zip(models, sources, strict=True)]

    for found in on_ranks(2, restore, [saved[0]("conv"), saved[0]("conv-orig")])[0]:
        assert_same(found, convolution(0).state_dict())


def test_local_dicts_say_that_they_need_the_model(saved, tmp_path):
    opened = st.open(saved[0]("local"))
    for use in (
        lambda: st.load(opened),
        lambda: opened["model"]["_flat_param"][:],
        lambda: st.save(opened, tmp_path / "copy"),
        lambda: st.export(opened, tmp_path / "copy", "safetensors"),
        lambda: st.restore({"0.weight": torch.zeros(7, 3)}, opened["model"]),
    ):
        with pytest.raises((st.StateTreeError, TypeError), match="need the model to name"):
            use()
    named = st.load(opened["model"], like=build(1))
    assert_close(dict(named), saved[1]["model"])


def test_a_model_of_another_architecture_cannot_name_a_local_dict(saved):
    untied = build()
    untied[3].weight = nn.Parameter(torch.zeros(7, 3))
    with pytest.raises(st.MismatchError, match="_flat_param.* has 28 elements.* has 49"):
        st.restore(untied, st.open(saved[0]("local"))["model"])


@pytest.mark.parametrize("name", ["sharded", "local", "dtensors"])
def test_a_missing_or_repeated_rank_is_named(saved, name):
    files = saved[0](name)
    with pytest.raises(st.CorruptError, match=r"ranks \[1\] of 3 are missing"):
        st.open(files[::2])
    with pytest.raises(st.CorruptError, match=r"pass them all.*open\(\[files\]\)"):
        st.open(files[0])
    with pytest.raises(st.StateTreeError, match="One rank saved both"):
        st.open([*files, files[0]])


def test_a_list_is_files_only_where_that_is_clear():
    assert st.load(["a", "b"]) == ["a", "b"]
    with pytest.raises(FileNotFoundError, match="rank0.pt"):
        st.load(["rank0.pt", "rank1.pt"])
    with pytest.raises(FileNotFoundError, match="empty list"):
        st.open([])


def test_fsdp2_over_tensor_parallelism_and_low_bit_moments_are_read(tmp_path):
    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 6))

    def save(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel
        from torchao.optim import AdamW8bit

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        model = fully_shard(parallel.parallelize_module(net(), mesh["tp"], plan), mesh=mesh["dp"])
        torch.save(model.state_dict(), tmp_path / f"{rank}.pt")
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "2d")
        model = fully_shard(net())
        optimizer = AdamW8bit(model.parameters())
        model(torch.ones(128)).sum().backward()
        optimizer.step()
        dcp.save({"optim": optimizer.state_dict()}, checkpoint_id=tmp_path / "low")
        return optimizer.state[model[0].weight]["exp_avg"].to_local().dequantize()

    moment = torch.cat(on_ranks(4, save))
    assert_same(st.load(list(tmp_path.glob("*.pt"))), net().state_dict())
    assert_same(st.load(tmp_path / "2d"), net().state_dict())
    assert_same(st.load(tmp_path / "low")["optim"]["state"][0]["exp_avg"], moment)


def save_interleaved(rank, folder):
    mesh, placements = init_device_mesh("cpu", (2,)), [_StridedShard(0, split_factor=2)]
    local = torch.arange(8.0).view(2, 2, 2)[:, rank].flatten()
    tensor = DTensor.from_local(local, mesh, placements, shape=(8,), stride=(1,))
    torch.save({"w": tensor, "step": 1}, folder / f"{rank}.pt")


def test_a_saved_shard_of_several_boxes_is_refused_rather_than_read_as_one(tmp_path):
    on_ranks(2, save_interleaved, tmp_path)
    files = sorted(tmp_path.glob("*.pt"))
    with pytest.raises(st.MismatchError, match="_StridedShard"):
        st.restore({"w": torch.zeros(8), "step": 0}, files)
    with pytest.raises(TypeError, match="_StridedShard"):
        st.export(files, tmp_path / "out", "torch")
    with pytest.raises(st.StateTreeError, match="_StridedShard"):
        st.open(files)["w"][0][...]
