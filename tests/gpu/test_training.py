"""Training on ranks resumes bit for bit, with every tensor on the device where it was."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import statetree as st
from tests.gpu.training import (
    Setup,
    assert_equal,
    build,
    describe,
    optimizer,
    snapshot,
    step,
    wrap,
)

STEPS = 2  # before the checkpoint, and again after it

SETUPS = [
    *(Setup(wrapper, "fused") for wrapper in ("plain", "ddp", "fsdp1", "fsdp1_orig", "fsdp2")),
    *(Setup(wrapper, "8bit") for wrapper in ("plain", "ddp", "fsdp2")),
    *(Setup(wrapper, offload=True) for wrapper in ("fsdp1", "fsdp1_orig")),
    Setup("fsdp2"),
    Setup("fsdp2", "fused", offload=True),
    Setup("ddp", ema=True),
]


def finish(device, state):
    losses = torch.stack([step(device, state) for _ in range(STEPS)])
    return snapshot(state) | {"losses": describe(losses)}


def uninterrupted(device, setup):
    state = build(device, setup, seed=0)
    for _ in range(STEPS):
        step(device, state)
    return {"at the checkpoint": snapshot(state), "at the end": finish(device, state)}


# Each of these trains, saves, trains on, and restores into what `fresh` builds.


def save(device, state, fresh, path):
    for _ in range(STEPS):
        step(device, state)
    st.save(state, path)
    return finish(device, state), st.restore(fresh(), path)


def save_async(device, state, fresh, path):
    """At every step, since a later save uses again what the first has set up."""
    futures = []
    for _ in range(STEPS):
        step(device, state)
        futures.append(st.save_async(state, path / str(state["step"])))
    end = finish(device, state)
    for future in futures:
        future.result()
    return end, st.restore(fresh(), path / str(STEPS))


def run(device, state, fresh, path):
    with st.Run(path, keep=1, every=STEPS) as first:
        state = first.restore(state)
        for _ in range(STEPS):
            step(device, state)
            first.save(state["step"], state)
        end = finish(device, state)
    with st.Run(path) as second:
        return end, second.restore(fresh())


def interrupted(device, setup, way, path, meta=False):
    def fresh():
        return build(device, setup, seed=1, meta=meta) | {"rng": st.RNG()}

    end, state = way(device, build(device, setup, seed=0) | {"rng": st.RNG()}, fresh, path)
    return {"went on": end, "restored": snapshot(state), "resumed": finish(device, state)}


def assert_resumes(job, setup, way, path, meta=False):
    if (job.kind, setup.wrapper, setup.offload) == ("cpu", "fsdp1_orig", True):
        pytest.skip("offloading from a CPU to itself, FSDP1 carries gradients into the next step")
    expected = job.reference(uninterrupted, setup)
    found = job.run(interrupted, setup, way, path, meta)
    for rank, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_equal(ours["went on"], theirs["at the end"], f"rank {rank}, training past the save")
        assert_equal(ours["restored"], theirs["at the checkpoint"], f"rank {rank}, as restored")
        assert_equal(ours["resumed"], theirs["at the end"], f"rank {rank}, after resuming")
        if setup.optimizer == "8bit":
            assert any("quantized" in line for line in ours["restored"].values())
    return [ours["restored"] for ours in found]


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_training_resumes_bit_for_bit_from_a_save(job, setup, path):
    assert_resumes(job, setup, save, path)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_training_resumes_bit_for_bit_from_a_background_save(job, setup, path):
    assert_resumes(job, setup, save_async, path)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_training_resumes_bit_for_bit_from_a_run(job, setup, path):
    assert_resumes(job, setup, run, path)


@pytest.mark.parametrize("setup", [Setup("fsdp2", "fused"), Setup("fsdp2", "8bit")], ids=str)
def test_a_meta_model_comes_back_on_the_device(job, setup, path):
    for restored in assert_resumes(job, setup, save, path, meta=True):
        assert restored["model/parameter/0.weight"].startswith(job.kind)


def test_an_offloaded_meta_model_has_shards_on_the_host_and_buffers_on_the_device(job, path):
    setup = Setup("fsdp2", "fused", offload=True)
    for restored in assert_resumes(job, setup, save, path, meta=True):
        assert restored["model/parameter/0.weight"].startswith("cpu")
        assert restored["optim/exp_avg/0.weight"].startswith("cpu")
        assert restored["model/buffer/0.mean"].startswith(job.kind)


def untrained(device, setup):
    return snapshot(build(device, setup, seed=0))


def rewrapped(device, old, new, path):
    st.save(build(device, old, seed=0), path)
    return snapshot(st.restore(build(device, new, seed=1), path))


@pytest.mark.parametrize("change", ["fsdp1>fsdp2", "fsdp2>ddp", "ddp>fsdp1"])
def test_weights_restore_under_another_wrapper(job, change, path):
    old, new = (Setup(wrapper, "fused") for wrapper in change.split(">"))
    job.reference(untrained, old)
    expected = job.reference(untrained, new)
    for rank, found in enumerate(job.run(rewrapped, old, new, path)):
        assert_equal(found, expected[rank], f"rank {rank}")


def refusal(device, setup, in_background, path):
    state = build(device, setup, seed=0)
    if dist.get_rank() == 1:
        state["ema"][0].weight[101, 37] += 1000
    with pytest.raises(st.StateTreeError) as caught:
        st.save_async(state, path).result() if in_background else st.save(state, path)
    return str(caught.value)


@pytest.mark.parametrize("way", ["save", "save_async"])
def test_an_ema_copy_with_one_wrong_element_on_one_rank_is_refused(job, way, path):
    if job.count < 2:
        pytest.skip("needs two GPUs")
    job.reference(untrained, setup := Setup("ddp", ema=True))
    for message in job.run(refusal, setup, way == "save_async", path):
        assert "ema/0.weight" in message


def count_waits(work):
    """How often any thread blocks on the GPU during `work`.

    torch's sync debug mode sees blocking copies and waits for a stream, but not the other two.
    """

    def spy(owner):
        return mock.patch.object(owner, "synchronize", autospec=True, side_effect=owner.synchronize)

    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        spy(torch.cuda) as for_device,
        spy(torch.cuda.Event) as for_event,
    ):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    others = sum("called a synchronizing" in str(warning.message) for warning in caught)
    return for_device.call_count + for_event.call_count + others


def waits(device, setup, layers, path):
    """The waits of three reads of a number, and the most of any of three background saves."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 8), *(nn.Linear(8, 8) for _ in range(layers - 1)))
    model = wrap(model, setup, device)
    state = {"model": model, "optim": optimizer(model, setup.optimizer), "step": 0}
    loss = step(device, state)
    saves = [
        count_waits(lambda i=i: st.save_async(state, path / str(i)).result()) for i in range(3)
    ]
    return count_waits(lambda: [loss.item() for _ in range(3)]), max(saves)


@pytest.mark.parametrize("wrapper", ["plain", "ddp", "fsdp1_orig", "fsdp2"])
def test_a_background_save_waits_no_more_often_for_more_parameters(job, wrapper, path):
    if job.kind == "cpu":
        pytest.skip("only a GPU is waited for")
    job.reference(uninterrupted, setup := Setup(wrapper, "fused"))
    few, many = (job.run(waits, setup, layers, path / str(layers)) for layers in (10, 50))
    assert all(reads >= 3 for reads, _ in few), f"the count misses waits: {few}"
    assert max(saves for _, saves in many) <= max(saves for _, saves in few)
