import argparse
import os

import numpy as np
import pytest
import torch
from torchao.optim import AdamW8bit

import statetree as st

from . import task

RUNS = "lightning_runs"
LAST = "run/last.ckpt"


def assert_trained(outputs, steps):
    np.testing.assert_allclose(outputs, task.uninterrupted(steps), atol=2e-5)


@pytest.mark.parametrize(
    "stages",
    [
        [("single", 1), ("ddp", 2), ("ddp", 3)],
        [("fsdp2", 2), ("fsdp2", 3), ("tp", 2), ("single", 1)],
        [("fsdp", 2), ("flat", 3), ("fsdp2", 2), ("fsdp", 2)],
    ],
    ids=["ddp", "model-parallel", "fsdp"],
)
def test_a_run_goes_on_under_other_strategies_and_rank_counts(launch, tmp_path, stages):
    for done, (name, count) in enumerate(stages):
        outputs = launch(count, lambda r, n=name, d=done: r.fit(n, d + 1, LAST if d else None))
        assert_trained(outputs, 3 * (done + 1))
    saved = st.open(tmp_path / LAST)
    assert saved["global_step"] == 3 * len(stages)
    assert saved["optimizer_states"][0]["state"]["net.2.weight"]["exp_avg"].shape == (7, 192)


def test_adamw8bit_resumes_under_the_model_parallel_strategy(launch, tmp_path):
    def fit(epochs, resume=None):
        return lambda r: r.fit(
            "fsdp2", epochs, resume, "AdamW8bit", callbacks=r.ModelCheckpoint("run", save_top_k=-1)
        )

    never_stopped, first = launch(2, fit(2)), "run/epoch=0-step=3.ckpt"
    np.testing.assert_array_equal(launch(2, fit(2, first)), never_stopped)
    np.testing.assert_allclose(launch(3, fit(2, first)), never_stopped, atol=2e-3)
    np.testing.assert_allclose(never_stopped, task.uninterrupted(6, AdamW8bit), atol=2e-3)
    stored = sum(f.stat().st_size for f in (tmp_path / first).rglob("*") if f.is_file())
    assert stored < 10 * 128 * 192  # a weight and two float32 moments would take 12 bytes each


def test_model_checkpoint_keeps_the_best_and_the_last_and_removes_the_rest(launch, tmp_path):
    def fit(epochs, resume):
        def run(r):
            keep = r.ModelCheckpoint("run", "{epoch}-{score:.1f}", "score", save_top_k=2)
            keep.save_last = True
            trainer = r.trainer("ddp", epochs, [keep], use_distributed_sampler=False)
            trainer.fit(r.Model(), r.loader("ddp"), ckpt_path=resume)
            assert len(keep.best_k_models) == 2
            return trainer.test(dataloaders=r.loader("ddp"), ckpt_path="best", verbose=False)

        return run

    launch(2, fit(2, None))
    [result] = launch(3, fit(4, "last"))
    kept = ["epoch=1-score=0.4.ckpt", "epoch=2-score=0.6.ckpt", "last.ckpt"]
    assert sorted(os.listdir(tmp_path / "run")) == kept
    best = np.square(task.uninterrupted(6) - task.rows()[:, :7].numpy()).mean()
    assert result["loss"] == pytest.approx(best, rel=1e-4)


def test_a_linked_last_checkpoint_resumes_and_is_never_written_through(launch, tmp_path):
    def run(r):
        def fit(epochs, last, resume):
            keep = r.ModelCheckpoint("run", "{epoch}", save_last=last, save_top_k=-1)
            keep._enable_version_counter = False
            return r.fit("single", epochs, resume, callbacks=keep)

        fit(2, "link", None)
        assert os.readlink(LAST) == "epoch=1.ckpt"
        return fit(3, True, "last")

    assert_trained(launch(1, run), 9)
    steps = {p.name: st.open(p)["global_step"] for p in (tmp_path / "run").iterdir()}
    assert steps == {"epoch=0.ckpt": 3, "epoch=1.ckpt": 6, "epoch=2.ckpt": 9, "last.ckpt": 9}


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_a_run_that_lightning_saved_goes_on_in_the_same_folder(launch, tmp_path, name):
    launch(2, lambda r: r.fit(name, 1, classes=r.L.pytorch.strategies))
    assert not (tmp_path / LAST / "statetree.json").exists()
    assert_trained(launch(2, lambda r: r.fit(name, 2, LAST)), 6)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=1-step=6.ckpt", "last.ckpt"]
    assert st.open(tmp_path / LAST)["global_step"] == 6


def test_load_from_checkpoint_builds_the_module_and_warns_of_what_it_lacks(launch):
    def run(r):
        class Odd(r.Model):
            def __init__(self, seed, optimizer, act=torch.nn.ReLU, args=None, scale=None):
                super().__init__(seed, optimizer)
                self.save_hyperparameters()

        def model(*given):
            return Odd(*given, args=argparse.Namespace(a=1), scale=torch.ones(2))

        trained, said = r.warned(lambda: r.fit("single", 1, model=model))
        assert "['act'] cannot be stored" in said
        loaded = r.ours.load_from_checkpoint(Odd, LAST, seed=5)
        assert (loaded.hparams.seed, loaded.hparams.scale.tolist()) == (5, [1, 1])
        assert loaded.hparams.args == argparse.Namespace(a=1)
        np.testing.assert_array_equal(task.outputs(loaded), trained)
        with pytest.raises(IsADirectoryError):
            Odd.load_from_checkpoint(LAST)

        r.fit("single", 1, classes=r.L.pytorch.strategies, callbacks=r.ModelCheckpoint("a", "b"))
        loaded = r.ours.load_from_checkpoint(r.Model, "a/b.ckpt")
        np.testing.assert_array_equal(task.outputs(loaded), trained)

    launch(1, run)


def test_hooks_edit_the_checkpoint_as_they_do_in_lightning(launch, tmp_path):
    def fit(name, epochs, resume):
        def run(r):
            class Edits(r.Model):
                def on_save_checkpoint(self, checkpoint):
                    checkpoint["state_dict"]["old"] = checkpoint["state_dict"].pop("net.2.bias")
                    checkpoint["noise"] = torch.full((3,), float(self.global_rank))

                def on_load_checkpoint(self, checkpoint):
                    checkpoint["state_dict"]["net.2.bias"] = checkpoint["state_dict"].pop("old")
                    assert checkpoint["noise"].tolist() == [0, 0, 0]

            return r.fit(name, epochs, resume, model=Edits)

        return run

    launch(2, fit("fsdp2", 1, None))
    assert_trained(launch(2, fit("tp", 2, LAST)), 6)
    assert_trained(launch(1, fit("single", 3, LAST)), 9)
    assert "old" in st.open(tmp_path / LAST)["state_dict"]


def test_lightnings_callbacks_and_a_batch_norm_resume_bit_for_bit(launch):
    def run(r):
        from lightning.pytorch import callbacks

        class Normed(r.Model):
            def __init__(self, seed, optimizer):
                super().__init__(seed, optimizer)
                self.net.insert(1, torch.nn.BatchNorm1d(192))

        def fit(epochs, resume):
            used = [
                callbacks.EarlyStopping("score", patience=9),
                callbacks.Timer("01:00:00:00"),
                callbacks.WeightAveraging(),
                r.ModelCheckpoint("run", "{epoch}", save_top_k=-1),
            ]
            return r.fit("ddp", epochs, resume, model=Normed, callbacks=used)

        np.testing.assert_array_equal(fit(3, None), fit(3, "run/epoch=0.ckpt"))

    launch(2, run)


def test_each_rank_gets_its_own_loader_position_back(launch):
    def fit(steps, resume):
        def run(r):
            from torchdata.stateful_dataloader import StatefulDataLoader

            seen = []

            class Looks(r.Model):
                def training_step(self, batch):
                    seen.append(batch[0, 0].item())
                    return super().training_step(batch)

            torch.manual_seed(task.ranks()[0])
            data = StatefulDataLoader(task.rows(), 4, shuffle=True)
            keep = r.ModelCheckpoint("run", "{step}", every_n_train_steps=2, save_top_k=-1)
            name = "ddp" if task.ranks()[1] > 1 else "single"
            trainer = r.trainer(name, 1, keep, max_steps=steps, use_distributed_sampler=False)
            return seen, r.warned(lambda: trainer.fit(Looks(), data, ckpt_path=resume))[1]

        return run

    whole = [seen for seen, _ in launch(2, fit(5, None), every=True)]
    resumed = [seen for seen, _ in launch(2, fit(5, "run/step=2.ckpt"), every=True)]
    assert whole[0] != whole[1]
    assert resumed == [seen[2:] for seen in whole]
    assert "positions were saved for 2 ranks" in launch(1, fit(5, "run/step=2.ckpt"))[1]


def test_a_checkpoint_that_does_not_fit_is_refused_with_the_way_out(launch):
    def run(r):
        class Wider(r.Model):
            def __init__(self, seed=1, optimizer="AdamW"):
                super().__init__(seed, optimizer)
                self.head = torch.nn.Linear(7, 7)

        r.fit("single", 1, callbacks=r.ModelCheckpoint("run", "weights", save_weights_only=True))
        with pytest.raises(KeyError, match="contains only the model"):
            r.fit("single", 2, "run/weights.ckpt")
        trainer, model = r.trainer("single", 1), Wider()
        with pytest.raises(st.MismatchError, match="(?s)head.weight.*strict_loading"):
            trainer.test(model, r.loader("single"), "run/weights.ckpt")
        model.strict_loading = False
        with pytest.warns(UserWarning, match="head.weight"):
            trainer.test(model, r.loader("single"), "run/weights.ckpt", verbose=False)
        assert_trained(task.outputs(model), 3)

        st.save({"model": model}, "other")
        with pytest.raises(st.StateTreeError, match="not saved by a Lightning Trainer"):
            r.fit("single", 2, "other")
        with pytest.raises(FileNotFoundError):
            r.fit("single", 2, "nowhere.ckpt")
        with pytest.raises(FileExistsError, match="holds other files"):
            trainer.save_checkpoint("run")
        trainer.save_checkpoint("packed", storage_options={"layout": "packed"})
        assert not os.path.exists("packed/arrays/state_dict")

    launch(1, run)


def test_one_rank_of_a_job_may_load_and_save_with_a_one_device_trainer(launch):
    def run(r):
        r.fit("ddp", 1)
        if task.ranks()[0] == 0:
            alone = r.L.Trainer(strategy=r.ours.SingleDeviceStrategy(), devices=1, logger=False)
            alone.test(model := r.Model(seed=1), r.loader("tp"), LAST, verbose=False)
            alone.save_checkpoint("alone")
            return task.outputs(model)

    assert_trained(launch(2, run), 3)


def test_lightning_alone_resumes_from_an_export(launch):
    def leave(r):
        st.export(LAST, "left.ckpt", to="torch")
        assert_trained(task.outputs(r.Model.load_from_checkpoint("left.ckpt")), 3)
        return r.fit("single", 2, "left.ckpt", classes=r.L.pytorch.strategies)

    launch(2, lambda r: r.fit("fsdp2", 1))
    assert_trained(launch(1, leave), 6)


def test_the_mixin_switches_the_older_package_and_its_own_launcher(launch):
    def run(r):
        import pytorch_lightning as pl

        class Old(pl.LightningModule):
            def __init__(self, seed):
                super().__init__()
                self.net = task.network(seed)

            def training_step(self, batch):
                return task.loss(self.net, batch)

            def train_dataloader(self):
                return r.loader("ddp")

            configure_optimizers = r.Model.configure_optimizers

        class Forked(r.ours.Checkpointing, pl.strategies.DDPStrategy):
            pass

        torch.cuda._is_in_bad_fork = lambda: False  # true under a CUDA build, and no matter here
        for epochs, count in (1, 2), (2, 3):
            trainer = pl.Trainer(
                strategy=Forked(start_method="fork"),
                accelerator="cpu",
                devices=count,
                max_epochs=epochs,
                callbacks=pl.callbacks.ModelCheckpoint("run", save_last=True),
                logger=False,
            )
            model = Old(seed=epochs - 1)
            model.hparams.optimizer = "AdamW"
            trainer.fit(model, ckpt_path="last")
        return task.outputs(model.net)

    assert_trained(launch(1, run), 6)


def test_fsdp_and_compiled_modules_go_on_from_a_file_that_lightning_saved(launch):
    def compiled(r):
        class Compiled(r.Model):
            def __init__(self, seed, optimizer):
                super().__init__(seed, optimizer)
                self.net = torch.compile(self.net)

        return r.fit("single", 3, LAST, model=Compiled)

    launch(1, lambda r: r.fit("single", 1, classes=r.L.pytorch.strategies))
    launch(2, lambda r: r.fit("fsdp", 2, LAST))
    assert_trained(launch(1, compiled), 9)


def test_the_scaler_resumes_and_the_tuner_puts_the_model_back(launch):
    def run(r):
        from lightning.pytorch.plugins import MixedPrecision
        from lightning.pytorch.tuner import Tuner

        for epochs, scale in (1, 2.0), (2, 1.0):
            scaler = torch.amp.GradScaler("cpu", scale, growth_interval=1)
            resume = LAST if epochs > 1 else None
            r.fit("single", epochs, resume, plugins=MixedPrecision("16-mixed", "cpu", scaler))
        assert scaler.get_scale() == 2 * 2**6

        model = r.Model()
        model.lr = 0.01
        Tuner(r.trainer("single", 1)).lr_find(model, r.loader("single"), num_training=5)
        assert os.listdir() == ["run"]
        assert_trained(task.outputs(model), 0)

    launch(1, run)


def test_a_run_with_model_pruning_resumes_with_its_moments(launch, tmp_path):
    def run(r):
        for epochs in (1, 2):
            prune = r.L.pytorch.callbacks.ModelPruning("l1_unstructured", amount=0.1)
            keep = r.ModelCheckpoint("run", save_last=True)
            r.fit("single", epochs, LAST if epochs > 1 else None, callbacks=[prune, keep])

    launch(1, run)
    state = st.open(tmp_path / LAST)["optimizer_states"][0]["state"]
    assert {entry["step"].item() for entry in state.values()} == {6}
