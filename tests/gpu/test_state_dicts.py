"""The state-dict bridges, which unlike `save` and `restore` use the model's process group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import statetree as st
from statetree.bridges import fsdp1, fsdp2
from tests.gpu.training import Block, Setup, assert_equal, build, describe, snapshot, step, wrap

BRIDGES = {"fsdp1": fsdp1, "fsdp2": fsdp2}


def narrow_net(seed):
    """Its first weight has two rows, so a third rank takes no part in moving it."""
    torch.manual_seed(seed)
    return nn.Sequential(Block(1, 2), Block(2, 9))


def described(state_dict):
    return {name: describe(tensor.cpu()) for name, tensor in state_dict.items()}


def in_a_new_group(device, wrapper, seed):
    """Wrapping does not communicate, so the group has not made a call when this returns."""
    return wrap(narrow_net(seed), Setup(wrapper), device, dist.new_group())


def held(model):
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: describe(tensor) for name, tensor in tensors}


def as_wrapped(device, wrapper):
    return held(in_a_new_group(device, wrapper, seed=0))


def gathered(device, wrapper, rank0_only):
    model = in_a_new_group(device, wrapper, seed=0)
    full = BRIDGES[wrapper].to_state_dict(st.capture(model), model, rank0_only=rank0_only)
    return full and described(full)


def scattered(device, wrapper):
    model = in_a_new_group(device, wrapper, seed=1)
    full = narrow_net(0).state_dict() if dist.get_rank() == 0 else None
    return held(st.restore(model, BRIDGES[wrapper].from_state_dict(full, model)))


@pytest.mark.parametrize("to", ["rank0", "all"])
@pytest.mark.parametrize("wrapper", BRIDGES)
def test_gathering_a_full_dict_can_be_the_first_call_of_a_group(job, wrapper, to):
    job.reference(as_wrapped, wrapper)
    for rank, found in enumerate(job.run(gathered, wrapper, to == "rank0")):
        if rank and to == "rank0":
            assert found is None
        else:
            assert_equal(found, described(narrow_net(0).state_dict()), f"rank {rank}")


@pytest.mark.parametrize("wrapper", BRIDGES)
def test_scattering_a_full_dict_can_be_the_first_call_of_a_group(job, wrapper):
    expected = job.reference(as_wrapped, wrapper)
    for rank, found in enumerate(job.run(scattered, wrapper)):
        assert_equal(found, expected[rank], f"rank {rank}")


def stepped(device, setup):
    step(device, state := build(device, setup, seed=0))
    return state


def after_one_step(device, setup):
    return snapshot(stepped(device, setup))


def through_dicts(device, setup, kind):
    old, new = stepped(device, setup), build(device, setup, seed=1)
    bridge, live = BRIDGES[setup.wrapper], {key: old[key] for key in ("model", "optim")}
    captured, source = st.capture(live), {"step": old["step"]}
    for key in live:
        state_dict = bridge.to_state_dict(captured[key], old["model"], old["optim"], kind)
        source[key] = bridge.from_state_dict(state_dict, new["model"], new["optim"])
    return snapshot(st.restore(new, source))


@pytest.mark.parametrize("kind", ["full", "sharded"])
@pytest.mark.parametrize("wrapper", BRIDGES)
def test_weights_and_moments_come_back_from_a_state_dict(job, wrapper, kind):
    expected = job.reference(after_one_step, setup := Setup(wrapper, "fused"))
    for rank, found in enumerate(job.run(through_dicts, setup, kind)):
        assert_equal(found, expected[rank], f"rank {rank}")
