"""torchtitan's Trainer with our manager. `make test-torchtitan` has the environment for these."""

import os
import warnings
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

import statetree as st
from tests.ranks import on_ranks
from tests.versions import needs

from .torchtitan_runs import configure, fit_to_cpu, train, write_data

pytestmark = [
    needs(find_spec("torchtitan"), "torchtitan, which `make test-torchtitan` installs"),
    pytest.mark.timeout(1500),
]


@pytest.fixture
def root(tmp_path):
    write_data(tmp_path / "data")
    return tmp_path


def launch(count, fn):
    """Runs `fn(stock, ours)` on ranks, with the `Config` of torchtitan's manager and of ours."""

    def run(_):
        fit_to_cpu()
        from torchtitan.components.checkpointer import CheckpointManager as Stock

        from statetree.bridges.trainers.torchtitan import CheckpointManager

        return fn(Stock.Config, CheckpointManager.Config)

    return on_ranks(count, run, timeout=1200)[-1]  # a pipeline's last rank has the loss


def test_a_run_goes_from_torchtitans_checkpoints_to_ours_and_back_bit_for_bit(root):
    def run(stock, ours):
        truth = train(configure(root, None), until=7)
        losses = train(configure(root, stock(interval=2)), until=2)
        options = {"interval": 1, "keep_latest_k": 2}
        losses |= train(configure(root, ours(**options, async_mode="async"), seed=1), until=4)
        losses |= train(configure(root, ours(**options), seed=2), until=6)
        if dist.get_rank() == 0:
            with warnings.catch_warnings(action="ignore"):
                st.export(root / "checkpoint/step-6", root / "back/step-6", "dcp")
        dist.barrier()
        losses |= train(configure(root, stock(folder="back"), seed=3), until=7)
        assert losses == truth and len(set(truth.values())) == 7

    launch(2, run)
    assert sorted(os.listdir(root / "checkpoint")) == ["step-2", "step-5", "step-6"]
    assert (root / "checkpoint/step-2/.metadata").exists()
    assert (root / "checkpoint/step-6/statetree.json").exists()
    assert st.Run(root / "checkpoint").open()["train_state/step"] == 6


TENSOR = {"tensor_parallel_degree": 2}
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "1F1B"}
INTERLEAVED = PIPELINE | {"pipeline_parallel_schedule": "Interleaved1F1B"}


@pytest.mark.integration
def test_a_run_resumes_under_other_mixes_of_fsdp_tensor_and_pipeline_parallelism(root):
    """Every mix has a data-parallel size of 2, at which torchtitan's loader resumes."""

    def on_four(stock, ours):
        truth = train(configure(root, None, **TENSOR), until=7)
        losses = train(configure(root, stock(interval=1), **TENSOR), until=1)
        for step, mix in enumerate([INTERLEAVED, TENSOR, PIPELINE], 2):
            manager = ours(interval=1, async_mode="async_with_pinned_mem")
            losses |= train(configure(root, manager, seed=step, **mix), until=step)
        return truth, losses

    truth, losses = launch(4, on_four)
    losses |= launch(2, lambda _, ours: train(configure(root, ours(), seed=9), until=7))
    assert losses == pytest.approx(truth, rel=1e-5)


@pytest.mark.integration
def test_another_data_parallel_size_resumes_all_but_the_loader_as_under_dcp(root):
    def run(stock, ours):
        found = []
        for name, manager in ("stock", stock), ("ours", ours):
            train(configure(root, manager(folder=name, interval=2), **INTERLEAVED), until=2)
            resumed = manager(folder=name, interval=3, exclude_from_loading=["dataloader"])
            found.append(train(configure(root, resumed, seed=1), until=4))
        assert found[0] == found[1] and list(found[0]) == [3, 4]
        for step, mix in (2, {}), (3, TENSOR):
            with pytest.raises(Exception, match='exclude_from_loading=."dataloader".'):
                train(configure(root, ours(folder="ours", load_step=step), **mix), until=4)

    launch(2, run)


@pytest.mark.integration
def test_the_last_step_and_initial_weights_follow_torchtitans_options(root):
    def run(_, ours):
        for name, options in (
            ("bf16", {"export_dtype": "bfloat16"}),
            ("hf", {"last_save_in_hf": True}),
        ):
            config = configure(root, ours(folder=name, **options))
            config.training.steps = 3
            train(config, until=3)
        first = train(configure(root, None), until=1)
        found = []
        for name in ("bf16", "hf"):
            path = str(root / name / "step-3")
            manager = ours(initial_load_path=path, initial_load_in_hf=name == "hf")
            found.append(train(configure(root, manager, seed=1), until=1)[1])
        assert found[0] == pytest.approx(found[1], abs=0.01) and found[1] < first[1] - 0.1

    launch(1, run)
    last = st.load(root / "bf16/step-3")
    assert "optimizer" not in last and last["lm_head.weight"].dtype == torch.bfloat16


def test_a_method_that_has_moved_is_an_error_before_training(root):
    def run(stock, ours):
        del stock._owner._flattened_model_states_sd
        with pytest.raises(RuntimeError, match="for torchtitan 0.4.*_flattened_model_states_sd"):
            ours().build(model_parts=[])

    launch(1, run)


@pytest.mark.integration
def test_steps_in_a_bucket_are_found_and_removed(root, s3_url):
    def run(_, ours):
        options = {"folder": s3_url, "interval": 1, "keep_latest_k": 2}
        truth = train(configure(root, None), until=4)
        losses = train(configure(root, ours(**options, async_mode="async")), until=3)
        assert losses | train(configure(root, ours(**options), seed=1), until=4) == truth

    launch(1, run)
    assert st.Run(s3_url).steps() == [3, 4]


@pytest.mark.integration
def test_restore_itself_takes_torchtitans_checkpoint_under_another_split(root):
    def restore(engine):
        from torchtitan.components.checkpointer import ModelWrapper

        model = ModelWrapper(engine.model_parts)
        weights = dict(model.state_dict())
        others = {"optimizer": engine.optim.optimizers, "lr_scheduler": engine.optim.lr_schedulers}
        source = root / "checkpoint/step-2"
        st.restore(weights | others | {"train_state": engine}, source, skip="dataloader*")
        model.load_state_dict(weights)

    def run(stock, _):
        train(configure(root, stock(interval=2), **PIPELINE), until=2)
        manager = stock(exclude_from_loading=["dataloader"])
        truth = train(configure(root, manager, seed=1, **INTERLEAVED), until=4)
        assert train(configure(root, None, seed=2, **INTERLEAVED), 4, restore) == truth

    launch(2, run)
