"""Our Hugging Face Trainer, against the stock one that never stopped."""

import itertools
import json
import os
import shutil
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statetree as st
from tests.bridges.deepspeed.runs import INSTALLED as DEEPSPEED
from tests.faults import file_size_limit, flip_a_bit, writes_held
from tests.ranks import Died

RUNS = "transformers_runs"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.integration)


@pytest.mark.parametrize("stop_at, accumulation", [(5, 1), slow(7, 1), slow(5, 2)])
def test_it_resumes_bit_for_bit_with_dropout_and_one_checkpoint(launch, stop_at, accumulation):
    def run(r):
        batches = {"batch": 8, "gradient_accumulation_steps": 2} if accumulation > 1 else {}
        r.train(r.trainer(save_total_limit=1, **batches), stop_at=stop_at)
        assert r.folders() == [f"checkpoint-{stop_at - 1}"]
        job = r.trainer(model=r.llama(1), save_total_limit=1, **batches)
        assert_array_equal(r.train(job, True), r.truth(**batches))
        assert [entry["step"] for entry in job.state.log_history[:-1]] == list(range(1, 10))
        assert r.folders() == ["checkpoint-9"]

    launch(1, run)


def test_it_resumes_on_two_ranks_bit_for_bit_and_then_on_three(launch):
    def on_two(r):
        r.trainer(folder=(own := f"new-{r.task.ranks()[0]}"))
        assert r.transformers.trainer_utils.get_last_checkpoint(own) is None
        r.train(r.trainer(folder="noisy"), stop_at=5)
        assert_array_equal(r.train(r.trainer(model=r.llama(1), folder="noisy"), True), r.truth())
        r.train(r.trainer(model=r.llama(0, 0)), stop_at=5)
        return r.truth(r.llama(0, 0))

    truth = launch(2, on_two)
    assert_allclose(
        launch(3, lambda r: r.train(r.trainer(model=r.llama(1, 0)), True)), truth, 0, 2e-6
    )


@pytest.mark.parametrize("stride", [19, slow(1)])
@pytest.mark.timeout(1800)
def test_it_resumes_after_a_kill_at_any_moment_of_a_save(launch, tmp_path, stride):
    """The first save, the second, and the removal of the first, with one checkpoint kept."""
    options = {"max_steps": 4, "save_total_limit": 1}
    truth, starts = launch(1, lambda r: r.truth(r.noisy(0), **options)), set()

    def killed(r, moment):
        with r.killed_at(moment):
            r.train(r.trainer(model=r.noisy(0), **options))

    def resumed(r):
        last = r.transformers.trainer_utils.get_last_checkpoint("run")
        job = r.trainer(model=r.noisy(0), **options)
        return r.train(job, last), 4 - job.model.calls

    for moment in itertools.count(2, stride):
        if launch(1, partial(killed, moment=moment), may_die=True) is not Died:
            break
        weights, start = launch(1, resumed)
        assert_array_equal(weights, truth)
        assert start >= max(starts, default=0), "a checkpoint that was whole is gone"
        starts.add(start)
        left = os.listdir(tmp_path / "run")
        assert left == ["checkpoint-4"] or start == 4
        shutil.rmtree(tmp_path / "run")
    assert starts == {0, 2, 4}


def test_a_checkpoint_has_named_state_and_no_pickle_and_a_run_reads_it(launch, tmp_path):
    def run(r):
        with mock.patch("torch.save", None):
            r.train(job := r.trainer())
        return job.model.lm_head.weight.detach().numpy(), job.state.log_history

    head, log = launch(1, run)
    saved = st.open(tmp_path / "run/checkpoint-9")
    assert " ".join(saved) == "model optim scheduler rng epoch_rng trainer_state position"
    assert_array_equal(saved["model/lm_head.weight"], head)
    assert st.stats(tmp_path / "run/checkpoint-8", "model/model.norm.weight")[0]["update"] > 0
    assert set(os.listdir(saved.path)) == {"arrays", "statetree.json", "trainer_state.json"}
    assert json.loads(Path(saved.path, "trainer_state.json").read_text())["log_history"] == log[:-1]
    losses = st.Run(tmp_path / "run").history("loss").column("value")
    assert losses == [log[step - 1]["loss"] for step in (2, 4, 6, 8, 9)]


def test_training_goes_on_while_a_save_is_written(launch):
    def run(r):
        with writes_held() as gate:

            def release():
                assert not os.path.exists("run/checkpoint-4/statetree.json")
                gate.set()

            r.train(r.trainer(save_steps=4, callbacks=[r.At(7, release)]))
        resumed = r.train(r.trainer(model=r.llama(1), folder="other"), "run/checkpoint-4")
        assert_array_equal(resumed, r.truth())

    launch(1, run)


def test_a_callback_finds_the_checkpoint_whole_and_its_files_go_with_it(launch):
    def run(r):
        class Upload(r.TrainerCallback):
            def on_save(self, args, state, control, **_):
                st.verify(folder := f"run/checkpoint-{state.global_step}")
                Path(folder, "notes").mkdir()
                Path(folder, "notes/a.txt").touch()

        r.train(r.trainer(callbacks=[Upload()], save_total_limit=2))
        assert r.folders() == ["checkpoint-8", "checkpoint-9"]

    launch(1, run)


def test_a_logger_holds_training_up_only_if_it_uploads_checkpoints(launch):
    def run(r):
        from transformers.integrations.integration_utils import WandbCallback, WandbLogModel

        from statetree.bridges.trainers.transformers.checks import readers

        logger = object.__new__(WandbCallback)
        for setting in WandbLogModel:
            logger._log_model = setting
            assert bool(readers([logger])) == (setting == WandbLogModel.CHECKPOINT)

    launch(1, run)


def test_a_failed_save_ends_training_and_the_last_checkpoint_stays(launch):
    def run(r):
        r.train(r.trainer(save_total_limit=1), stop_at=3)
        with file_size_limit(100), mock.patch("builtins.print"), pytest.raises(OSError):
            r.train(r.trainer(save_total_limit=1), True)
        assert_array_equal(r.train(r.trainer(save_total_limit=1), True), r.truth())
        assert r.folders() == ["checkpoint-9"]

    launch(1, run)


@pytest.mark.parametrize("count", [1, slow(2)])
def test_the_best_model_is_loaded_at_the_end_though_it_came_before_a_resume(launch, count):
    def run(r):
        def job(kind=r.Trainer, seed=0, **options):
            options |= {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 1}
            options |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
            made = r.trainer(kind, r.llama(seed), **options)
            made.compute_metrics = lambda _: {"score": -abs(made.state.global_step - 4)}
            return made

        r.train(job(), stop_at=7)
        assert r.folders() == ["checkpoint-4", "checkpoint-6"]
        assert_array_equal(r.train(resumed := job(seed=1), True), r.train(job(r.Stock, folder="t")))
        assert resumed.state.best_model_checkpoint == "run/checkpoint-4"
        assert r.folders() == ["checkpoint-4"]

    launch(count, run)


def test_it_resumes_the_stock_trainers_checkpoints_and_removes_none(launch):
    def run(r):
        truth = r.train(r.trainer(r.Stock))
        for step in (8, 9):  # as a kill leaves them
            Path(f"run/checkpoint-{step}/trainer_state.json").write_text('{"epo')
        with pytest.warns(UserWarning) as caught:
            assert_array_equal(
                r.train(r.trainer(model=r.llama(1), save_total_limit=1), True), truth
            )
        said = " ".join(str(warning.message) for warning in caught)
        assert "resumes from run/checkpoint-6" in said and "moved to run/replaced-1-" in said
        ours = [f"checkpoint-{step}" for step in (2, 4, 6, 9)]
        assert r.folders() == [*ours, "replaced-1-checkpoint-8", "replaced-1-checkpoint-9"]
        assert_array_equal(r.train(r.trainer(model=r.llama(1)), "run/checkpoint-4"), truth)

    launch(1, run)


@pytest.mark.parametrize("first", ["Trainer", "Stock"])
@pytest.mark.parametrize("before, after", [(12, 5), slow(8, 12), slow(4, 4)])
def test_another_global_batch_skips_no_sample_and_ends_with_the_epochs(
    launch, first, before, after
):
    def run(r):
        def seen(kind, batch, **how):
            data = [{"number": number} for number in range(96)]
            job = r.trainer(kind, r.Recorder(), data, batch=batch, max_steps=-1, num_train_epochs=2)
            r.train(job, **how)
            return sum(job.model.seen, [])

        head = seen(getattr(r, first), before, stop_at=4)
        middle = seen(r.Trainer, after, resume=True, stop_at=6)
        tail = seen(r.Trainer, after, resume=True)
        whole, repeated = seen(r.Stock, before), len(head) % after
        assert head[: len(head) - repeated] + middle + tail == whole

    launch(1, run)


@pytest.mark.integration
def test_with_max_steps_another_global_batch_still_takes_them_all(launch):
    def run(r):
        r.train(r.trainer(batch=18), stop_at=6)  # three epochs
        with pytest.warns(UserWarning, match="global batch is now 4, and was 18"):
            r.train(job := r.trainer(batch=4), True)
        assert job.state.global_step == 9 and job.state.epoch == pytest.approx(3 + 3 / 9)

    launch(1, run)


@pytest.mark.parametrize("stop_at", [slow(3), 5, slow(7)])
def test_a_stream_resumes_at_its_sample_in_any_pass_over_it(launch, stop_at):
    def run(r):
        data = r.Stream(r.tokens())
        r.train(r.trainer(data=data), stop_at=stop_at)
        assert_array_equal(
            r.train(r.trainer(model=r.llama(1), data=data), True), r.truth(data=data)
        )

    launch(1, run)


@pytest.mark.parametrize("count", [1, slow(2)])
def test_an_order_that_the_global_generator_drew_is_drawn_again(launch, count):
    def run(r):
        def job():
            return r.trainer(train_sampling_strategy="group_by_length", save_steps=1)

        r.train(job(), stop_at=3)  # between two epochs, and then twice within one
        r.train(job(), True, stop_at=4)
        r.train(job(), True, stop_at=5)
        assert_array_equal(r.train(job(), True), r.truth(train_sampling_strategy="group_by_length"))

    launch(count, run)


def test_an_epoch_whose_last_step_was_saved_is_still_evaluated(launch):
    def run(r):
        options = {"eval_strategy": "epoch", "batch": 8, "gradient_accumulation_steps": 2}
        r.train(r.trainer(save_steps=3, **options), stop_at=4)
        assert_array_equal(r.train(job := r.trainer(**options), True), r.truth(**options))
        assert [e["step"] for e in job.state.log_history if "eval_loss" in e] == [3, 6, 9]

    launch(1, run)


def test_a_run_that_had_ended_takes_no_further_step(launch):
    def run(r):
        done = r.train(r.trainer(max_steps=4, lr_scheduler_type="constant"))
        again = r.trainer(model=r.llama(1), max_steps=4, lr_scheduler_type="constant")
        assert_array_equal(r.train(again, True), done)

    launch(1, run)


@pytest.mark.integration
def test_it_resumes_from_an_edited_copy_which_has_no_json(launch):
    def run(r):
        r.train(r.trainer(), stop_at=5)
        st.save(st.tree.map(lambda leaf: leaf, st.open("run/checkpoint-4")), "copy")
        assert_array_equal(r.train(r.trainer(model=r.llama(1)), Path("copy")), r.truth())

    launch(1, run)


@pytest.mark.parametrize("is_first", [True, slow(False)])
def test_a_subclass_keeps_its_own_saving_and_loading_in_either_order(launch, is_first):
    def run(r):
        class Theirs(r.Stock):
            def _save_checkpoint(self, model, trial):
                os.makedirs(folder := f"run/checkpoint-{self.state.global_step}")
                Path(folder, "early").write_text("a")
                super()._save_checkpoint(model, trial)
                Path(folder, "late").write_text("b")

            def _load_optimizer_and_scheduler(self, checkpoint):
                super()._load_optimizer_and_scheduler(checkpoint)
                self.found = [Path(checkpoint, name).read_text() for name in ("early", "late")]

        mine = type("Mine", (r.Checkpointing, Theirs)[:: 1 if is_first else -1], {})
        r.train(r.trainer(mine), stop_at=5)
        assert "optim" in st.open("run/checkpoint-4")
        assert_array_equal(r.train(job := r.trainer(mine, r.llama(1)), True), r.truth())
        assert job.found == ["a", "b"]

    launch(1, run)


def test_what_cannot_be_resumed_is_an_error_that_says_why(launch):
    def run(r):
        with pytest.raises(ValueError, match="No valid checkpoint"):
            r.train(r.trainer(), True)
        r.train(r.trainer(), stop_at=5)
        with pytest.raises(FileNotFoundError, match="checkpoint-3: no such folder"):
            r.train(r.trainer(), "run/checkpoint-3")
        with pytest.raises(st.MismatchError, match="q_proj.bias"):
            r.train(r.trainer(model=r.llama(0, attention_bias=True)), True)
        st.save({"model": r.llama(0)}, "weights")
        with pytest.raises(st.StateTreeError, match="no trainer_state"):
            r.train(r.trainer(), "weights")
        flip_a_bit("run/checkpoint-4", "statetree.json")
        with pytest.raises(st.CorruptError):
            r.train(r.trainer(), True)
        r.train(r.trainer(folder="small", save_only_model=True), stop_at=3)
        with pytest.warns(UserWarning, match="has no optim or scheduler"):
            r.train(r.trainer(folder="small"), True)

    launch(1, run)


def test_a_moved_method_or_an_unsupported_option_is_refused_before_the_first_step(launch):
    def run(r):
        def refused(why, job=None):
            with pytest.raises(st.StateTreeError, match=why):
                r.train(job or r.trainer(), stop_at=0)

        refused("save_on_each_node", r.trainer(save_on_each_node=True))
        own = type("Own", (r.Trainer,), {"_save_scaler": lambda self, output_dir: None})
        refused("Own._save_scaler", r.trainer(own))
        with mock.patch.object(r.Stock, "_save_checkpoint", lambda self, model: None):
            refused(r"_save_checkpoint takes \(model\).*tested with 5")
        with mock.patch.object(r.Stock, "_maybe_log_save_evaluate", lambda self: None):
            refused("_save_checkpoint is no longer called")
        del r.Stock._load_rng_state
        refused("_load_rng_state is gone")

    launch(1, run)


needs_trl = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")


@needs_trl
def test_the_mixin_resumes_trls_lora_bit_for_bit_and_saves_only_the_adapter(launch):
    def run(r):
        truth = r.train(r.sft(False, folder="stock"))
        r.train(r.sft(save_total_limit=1), stop_at=5)
        names = list(st.open("run/checkpoint-4")["model"])
        assert len(names) == 8 and all(".lora_" in name for name in names)
        assert r.folders() == ["README.md", "checkpoint-4"]  # TRL's own saving has run too
        assert_array_equal(r.train(r.sft(), True), truth)
        assert_array_equal(r.train(r.sft(folder="later"), "stock/checkpoint-4"), truth)

    launch(1, run)


@pytest.mark.integration
@needs_trl
def test_trls_lora_resumes_at_another_world_size_and_exports_an_adapter(launch):
    def first(r):
        r.train(r.sft(dropout=0), stop_at=5)
        return r.train(r.sft(False, 0, folder="stock"))

    def exported(r):
        import peft

        st.export("run/checkpoint-9", "adapter", to="huggingface")
        return r.weights(peft.PeftModel.from_pretrained(r.llama(0, 0), "adapter"))

    truth, resumed = launch(2, first), launch(3, lambda r: r.train(r.sft(dropout=0), True))
    assert_allclose(resumed, truth, 0, 2e-6)
    assert_array_equal(launch(1, exported), resumed)


@pytest.mark.integration
@pytest.mark.parametrize("how", ["plugin", "fsdp_size", "tp_size"])
def test_a_sharded_model_resumes_under_ddp_and_back(launch, how):
    def train(r, seed, **options):
        weights = r.train(job := r.sharded(seed, how), **options)
        assert any(isinstance(weight, r.DTensor) for weight in job.model.parameters())
        return weights

    launch(2, partial(train, seed=0, stop_at=3))
    launch(3, lambda r: r.train(r.trainer(model=r.llama(1, 0)), True, stop_at=5))
    resumed = launch(2, partial(train, seed=1, resume=True))
    assert_allclose(resumed, launch(1, lambda r: r.truth(r.llama(0, 0))), 0, 2e-6)


@pytest.mark.integration
def test_a_stock_checkpoint_with_the_hubs_names_resumes_and_ours_exports(launch):
    def run(r):
        def mixtral(seed):
            return r.llama(seed, kind=r.transformers.MixtralConfig, num_local_experts=2)

        truth = r.train(r.trainer(r.Stock, mixtral(0), folder="stock"))
        assert_array_equal(r.train(r.trainer(model=mixtral(1)), "stock/checkpoint-4"), truth)
        st.export("run/checkpoint-9", "hub", to="huggingface")
        assert_array_equal(r.weights(r.AutoModelForCausalLM.from_pretrained("hub")), truth)

    launch(1, run)


@pytest.mark.integration
def test_the_scaler_and_a_stateful_callback_resume(launch):
    def run(r):
        def job(kind=r.Trainer, **options):
            options |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
            patience = [r.transformers.EarlyStoppingCallback(3)]
            options |= {"restore_callback_states_from_checkpoint": True, "callbacks": patience}
            made = r.trainer(kind, **options)
            made.compute_metrics = lambda _: {"score": 0}
            made.accelerator.scaler = r.torch.amp.GradScaler("cpu", growth_interval=3)
            made.accelerator.native_amp, made.accelerator.state._mixed_precision = True, "fp16"
            return made

        r.train(job(), stop_at=5)
        truth = r.train(stock := job(r.Stock, folder="stock"))
        assert_array_equal(r.train(resumed := job(), True), truth)
        assert resumed.state.global_step == stock.state.global_step == 8
        assert (
            resumed.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale() > 2**16
        )

    launch(1, run)


WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}


@DEEPSPEED
@pytest.mark.integration
@pytest.mark.parametrize(
    "stage, options",
    [
        (2, {}),
        (3, {"lora": True}),
        (1, {"more": WARMUP | {"bf16": {"enabled": True}}, "bf16": True, "warmup_steps": 8}),
    ],
)
def test_under_deepspeed_it_resumes_its_own_and_the_stock_trainers_bit_for_bit(
    launch, stage, options
):
    def run(r):
        job = partial(r.zero, stage, dropout=0.3, **options)
        truth = r.train(job(kind=r.Stock, folder="stock"))
        r.train(job(save_total_limit=1), stop_at=5)
        assert_array_equal(r.train(job(1), True), truth)
        assert_array_equal(r.train(job(1, folder="later"), "stock/checkpoint-4"), truth)

    launch(2, run)


@DEEPSPEED
@pytest.mark.integration
def test_a_run_goes_from_deepspeed_to_ddp_and_back_at_other_world_sizes(launch, tmp_path):
    launch(2, lambda r: r.train(r.zero(3, kind=r.Stock), stop_at=3))
    assert st.stats(st.Run(tmp_path / "run").open(), "model/model.norm.weight")[0]["update"] > 0
    launch(3, lambda r: r.train(r.zero(2, 1), True, stop_at=5))
    launch(1, lambda r: r.train(r.trainer(model=r.llama(1, 0)), True, stop_at=7))
    resumed = launch(2, lambda r: r.train(r.zero(3, 1), True))
    assert_allclose(resumed, launch(1, lambda r: r.truth(r.llama(0, 0))), 0, 2e-6)


@DEEPSPEED
@pytest.mark.integration
def test_under_deepspeed_the_best_model_is_loaded_at_the_end(launch):
    def run(r):
        def train(kind, folder):
            options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
            job = r.zero(3, kind=kind, folder=folder, metric_for_best_model="score", **options)
            job.compute_metrics = lambda _: {"score": -abs(job.state.global_step - 4)}
            return r.train(job)

        assert_array_equal(train(r.Trainer, "run"), train(r.Stock, "stock"))

    launch(2, run)
