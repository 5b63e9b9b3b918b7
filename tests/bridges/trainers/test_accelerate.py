import os

import numpy as np
import pytest
import torch

import statetree as st

from . import task

RUNS = "accelerate_runs"


def test_a_run_goes_on_at_other_rank_counts(launch, tmp_path):
    def stage(done, sharded):
        def run(r):
            job = r.Job(seed=done, sharded=sharded)
            if done:
                r.load_state(job.accelerator, "state")
            outputs = job.train(3 * done + 3)
            assert r.save_state(job.accelerator, "state") == "state"
            return outputs, job.accelerator.scaler.get_scale()

        return run

    for done, (count, sharded) in enumerate([(2, False), (3, False), (2, True), (1, False)]):
        outputs, scale = launch(count, stage(done, sharded))
        np.testing.assert_allclose(outputs, task.uninterrupted(3 * done + 3), atol=2e-5)
        assert scale == 65536 * 2 ** ((3 * done + 3) // 2)
    saved = st.open(tmp_path / "state")
    assert saved["optimizer"]["state"]["2.weight"]["exp_avg"].shape == (7, 192)


@pytest.mark.parametrize(
    "stop, loading",
    [
        (3, {}),
        (6, {"use_seedable_sampler": True}),
        (4, {"use_seedable_sampler": True, "use_stateful_dataloader": True}),
        (3, {"use_seedable_sampler": True, "use_stateful_dataloader": True}),
        (6, {"use_seedable_sampler": True, "dispatch_batches": True}),
    ],
    ids=["generator", "seedable", "stateful", "stateful-last-batch", "dispatched"],
)
def test_a_shuffled_run_with_random_numbers_resumes_bit_for_bit(launch, stop, loading):
    options = {"shuffle": True, "noisy": True} | loading

    def run(r):
        never_stopped = r.Job(0, **options).train(9, save_at=stop)
        job = r.Job(1, **options)
        r.load_state(job.accelerator, "state")
        assert job.progress.steps == stop
        np.testing.assert_array_equal(job.train(9), never_stopped)

    launch(2, run)


def test_a_shuffled_order_that_cannot_come_back_is_warned_of(launch):
    def run(r):
        r.Job(0, shuffle=True).train(4, save_at=4)
        with pytest.warns(UserWarning, match="use_seedable_sampler"):
            r.load_state(r.Job(0, shuffle=True).accelerator, "state")

    launch(1, run)


def test_a_stateful_loader_starts_its_epoch_again_at_another_rank_count(launch):
    def resume(r):
        job = r.Job(1, use_stateful_dataloader=True)
        with pytest.warns(UserWarning, match="positions were saved for 2 ranks"):
            r.load_state(job.accelerator, "state")
        return len(list(job.loader)), job.progress.steps

    launch(2, lambda r: r.Job(0, use_stateful_dataloader=True).train(4, save_at=4))
    assert launch(1, resume) == (3, 4)


def test_automatic_naming_counts_on_from_accelerates_own_and_keeps_the_limit(launch, tmp_path):
    def first(r):
        job = r.Job(0, project={"total_limit": 2})
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            r.load_state(job.accelerator)
        job.train(3)
        job.accelerator.save_state()

    def later(r):
        job = r.Job(1, project={"total_limit": 2})
        path = r.load_state(job.accelerator)
        for _ in range(2):
            outputs = job.train(job.progress.steps + 3)
            r.save_state(job.accelerator)
        return os.path.basename(path), outputs

    folder = tmp_path / "project/checkpoints"
    launch(1, first)
    assert launch(2, later)[0] == "checkpoint_0"
    assert sorted(os.listdir(folder)) == ["checkpoint_1", "checkpoint_2"]
    (folder / "checkpoint_3").mkdir()  # as a save that was killed leaves it
    loaded, outputs = launch(1, later)
    assert loaded == "checkpoint_2"
    assert sorted(os.listdir(folder)) == ["checkpoint_3", "checkpoint_4"]
    np.testing.assert_allclose(outputs, task.uninterrupted(15), atol=2e-5)


def test_hooks_run_and_the_step_comes_back(launch):
    def run(r):
        job, seen = r.Job(0), []

        def on_save(models, weights, folder):
            torch.save(weights.pop()["2.bias"], f"{folder}/bias.pt")

        job.accelerator.register_save_state_pre_hook(on_save)
        job.accelerator.register_load_state_pre_hook(
            lambda models, folder: seen.append((models.pop(), torch.load(f"{folder}/bias.pt")))
        )
        for job.accelerator.step in (4, 5):
            r.save_state(job.accelerator, "state")
        job.train(3)
        r.load_state(job.accelerator, "state")
        assert job.accelerator.step == 5
        assert seen[0][0] is job.net and torch.equal(seen[0][1], task.network(0)[2].bias)
        np.testing.assert_array_equal(task.outputs(job.net), task.uninterrupted(0))

    launch(1, run)


def test_wrong_use_is_refused_before_anything_changes(launch):
    def run(r):
        from accelerate import DistributedType

        job = r.Job(0)
        for call in (r.save_state, r.load_state):
            with pytest.raises(ValueError, match="needs a path"):
                call(job.accelerator)
            with pytest.raises(TypeError, match="Accelerator first"):
                call("state", job.accelerator)
        with pytest.raises(FileNotFoundError):
            r.load_state(job.accelerator, "state")
        r.save_state(job.accelerator, "state")
        trained = job.train(3)
        job.accelerator.register_for_checkpointing(r.Progress())
        with pytest.raises(st.MismatchError, match="custom_1"):
            r.load_state(job.accelerator, "state")
        np.testing.assert_array_equal(task.outputs(job.net), trained)
        r.load_state(job.accelerator, "state", skip="custom_1")
        assert job.progress.steps == 0
        job.accelerator.state.distributed_type = DistributedType.DEEPSPEED
        with pytest.raises(st.StateTreeError, match="DEEPSPEED"):
            r.save_state(job.accelerator, "state")

    launch(1, run)


def test_accelerates_wrappers_can_be_given_to_save_and_restore_themselves(launch):
    def stage(done):
        def run(r):
            job = r.Job(done, sharded=not done)
            state = [job.net, job.optim, job.schedule, job.progress]
            if done:
                st.restore(state, "0")
            outputs = job.train(3 * done + 3)
            st.save(state, str(done))
            assert "0.weight" in st.open(str(done))[1]["state"]
            return outputs

        return run

    launch(2, stage(0))
    np.testing.assert_allclose(launch(1, stage(1)), task.uninterrupted(6), atol=2e-5)
