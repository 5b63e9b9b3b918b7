import os

import numpy as np
import pytest
import torch

import statetree as st

from . import task

RUNS = "lightning_runs"


def assert_trained(outputs, steps):
    np.testing.assert_allclose(outputs, task.uninterrupted(steps), atol=2e-5)


@pytest.mark.parametrize(
    "stages",
    [
        [("single", 1), ("ddp", 2), ("fsdp2", 3), ("tp", 2), ("single", 1)],
        [("fsdp", 2), ("fsdp", 3)],
    ],
    ids=["ddp-and-model-parallel", "fsdp"],
)
def test_a_run_goes_on_under_other_strategies_and_rank_counts(launch, stages):
    for done, (name, count) in enumerate(stages):
        outputs = launch(count, lambda r, n=name, d=done: r.fabric_fit(n, 2 * d + 2, d > 0))
        assert_trained(outputs, 2 * done + 2)


def test_adamw8bit_resumes_under_the_model_parallel_strategy(launch):
    def first(r):
        fabric, state = r.fabric_state("fsdp2", 0, "AdamW8bit")
        r.fabric_train("fsdp2", fabric, state, 3)
        fabric.save("state.ckpt", state)
        return r.fabric_train("fsdp2", fabric, state, 6)

    never_stopped = launch(2, first)
    resumed = launch(3, lambda r: r.fabric_fit("fsdp2", 6, True, "AdamW8bit"))
    np.testing.assert_allclose(resumed, never_stopped, atol=2e-3)


def test_a_file_that_fabric_saved_resumes_and_is_replaced(launch, tmp_path):
    launch(1, lambda r: r.fabric_fit("single", 2, classes=r.L.fabric.strategies))
    assert (tmp_path / "state.ckpt").is_file()
    assert_trained(launch(2, lambda r: r.fabric_fit("ddp", 4, True)), 4)
    assert [p.name for p in tmp_path.iterdir()] == ["state.ckpt"]
    assert st.open(tmp_path / "state.ckpt")["step"] == 4


def test_a_save_that_fails_leaves_fabrics_file_as_it_was(launch):
    def run(r):
        torch.save({"step": 1}, "state.ckpt")
        fabric, state = r.fabric_state("single", 0)
        with pytest.raises(TypeError, match="odd"):
            fabric.save("state.ckpt", state | {"odd": object()})
        return fabric.load("state.ckpt")

    assert launch(1, run) == {"step": 1}


def test_partial_loads_filters_and_raw_loads_work_as_in_fabric(launch):
    def run(r):
        trained = r.fabric_fit("single", 2)
        fabric, state = r.fabric_state("single", 1)
        rest = fabric.load("state.ckpt", {"model": state["model"]})
        np.testing.assert_array_equal(task.outputs(state["model"]), trained)
        assert (rest["step"], rest["schedule"]["last_epoch"]) == (2, 2)
        assert not torch.is_tensor(rest["optim"]["state"]["0.bias"]["exp_avg"])
        with pytest.raises(st.MismatchError, match="epoch"):
            fabric.load("state.ckpt", {"step": 0, "epoch": 0})
        with pytest.warns(UserWarning, match="epoch"):
            fabric.load("state.ckpt", some := {"step": 0, "epoch": 0}, strict=False)
        assert some == {"step": 2, "epoch": 0}

        fabric, state = r.fabric_state("single", 1)
        whole = fabric.load("state.ckpt")
        for key in ("model", "optim", "schedule"):
            state[key].load_state_dict(whole[key])
        assert_trained(r.fabric_train("single", fabric, state | {"step": whole["step"]}, 4), 4)

        fabric.save("biases", state, filter={"model": lambda name, _: "bias" in name})
        assert list(st.open("biases")["model"]) == ["0.bias", "2.bias"]

        st.save(task.network(0), "raw")
        fabric.load_raw("raw", state["model"])
        assert_trained(task.outputs(state["model"]), 0)

    launch(1, run)


def test_fabrics_wrappers_can_be_given_to_save_and_restore_themselves(launch):
    def first(r):
        fabric, state = r.fabric_state("ddp", 0)
        r.fabric_train("ddp", fabric, state, 2)
        st.save(state, "state.ckpt")
        assert list(st.open("state.ckpt")["optim"]["state"])[0] == "0.weight"

    def second(r):
        fabric, state = r.fabric_state("fsdp", 1)
        return r.fabric_train("fsdp", fabric, st.restore(state, "state.ckpt"), 4)

    launch(2, first)
    assert_trained(launch(2, second), 4)


def test_a_run_goes_on_from_s3(launch, s3_url):
    environ = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}

    def stage(r, resume):
        os.environ.update(environ)
        fabric, state = r.fabric_state("ddp" if task.ranks()[1] > 1 else "single", int(resume))
        if resume:
            fabric.load(s3_url, state)
        outputs = r.fabric_train("ddp", fabric, state, state["step"] + 2)
        fabric.save(s3_url, state)
        return outputs

    launch(2, lambda r: stage(r, False))
    assert_trained(launch(1, lambda r: stage(r, True)), 4)
