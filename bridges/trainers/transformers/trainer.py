"""The methods of Hugging Face's `Trainer` that statetree replaces."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer_utils import has_length

import statetree as st
from statetree.extend import (
    MEMORY,
    TIMEOUT,
    Call,
    Request,
    Selection,
    StateTreeError,
    Transaction,
    find_world,
    guarded,
    join_background_save,
    locate,
    save_later,
)

from ..plain import load_plain
from . import checks, output, position, state
from .position import Batching, Lengths, Position, Start

log = logging.getLogger("statetree")

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = transformers.Trainer


@dataclass(frozen=True)
class _Resume:
    """`tree` is None if the stock Trainer's code loads the checkpoint."""

    path: str
    tree: Any
    progress: dict[str, Any]
    position: Position | None

    @property
    def step(self) -> int:
        return int(self.progress["global_step"])

    @property
    def is_ours(self) -> bool:
        return isinstance(self.tree, st.Checkpoint)


@dataclass
class _Training:
    """What one call of `train` has learnt so far."""

    resume: _Resume | None = None
    lengths: Lengths | None = None
    batching: Batching | None = None
    start: Start = field(default_factory=Start)
    saving: Future[None] | None = None
    epoch_rng: dict[str, Any] | None = None  # the random generators as this epoch began
    own_rng: dict[str, Any] | None = None  # this rank's, while it replays a saved epoch's start
    is_running: bool = False


@contextmanager
def _changed(args: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(args, name)
    setattr(args, name, value)
    try:
        yield
    finally:
        setattr(args, name, before)


class _Checkpoints(_Stock):  # type: ignore[misc]
    """Stands right above the stock Trainer, so the overrides of every subclass still run."""

    @wraps(transformers.Trainer.__init__)  # type: ignore[misc]
    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        self._training = _Training()
        with ExitStack() as stack:
            if args and getattr(model, "is_distributed_loading_by_transformers", False):
                # The stock Trainer refuses such a model, as it could not save the optimizer.
                stack.enter_context(_changed(args, "save_only_model", True))
            super().__init__(model, args, *more, **options)
        # Rank 0 does so too, but the others may get to `get_last_checkpoint` before it.
        os.makedirs(self.args.output_dir, exist_ok=True)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checks.require_methods(_Stock)
        checks.require_supported(self, _Stock)
        resume = self._open_resume(resume_from_checkpoint) if resume_from_checkpoint else None
        self._training = training = _Training(resume, is_running=True)
        if readers := checks.readers(self.callback_handler.callbacks):
            log.info("Training waits for each save, for the on_save of %s.", ", ".join(readers))
        try:
            with ExitStack() as stack:
                folder = resume and resume.path
                if resume and output.read_state(resume.path) != resume.progress:
                    # The stock `train` reads that file itself. Ours is a copy, which may be lost.
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    Path(folder, output.STATE).write_text(json.dumps(resume.progress))
                return super().train(folder, *args, **kwargs)
        finally:
            training.is_running = False
            join_background_save()

    # ---- Resuming

    def _open_resume(self, asked: Any) -> _Resume | None:
        asked = asked if asked is True else os.fspath(asked)
        join_background_save()
        with Call(find_world(None, self._is_collective), "Trainer.train", TIMEOUT) as call:
            path = call.all_reduce((), lambda _: output.choose(self.args.output_dir, asked))
            if path is None:
                return None
            tree = state.open_saved(path, self.model)
            if not isinstance(tree, st.Checkpoint):
                return _Resume(path, tree, output.read_state(path) or {}, None)
            if "trainer_state" not in tree:
                raise StateTreeError(
                    f"No Trainer wrote {path}: it has no trainer_state. To start from its weights, "
                    "pass it to statetree.restore before training."
                )
            place = Position(**load_plain(tree["position"])) if "position" in tree else None
            return _Resume(path, tree, load_plain(tree["trainer_state"]), place)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        training = self._training
        lengths = Lengths(*super().set_initial_training_values(args, dataloader))
        accumulation = args.gradient_accumulation_steps
        is_split = self.accelerator.split_batches
        rows = self._train_batch_size if is_split else lengths.global_batch // accumulation
        training.batching = batching = Batching(rows, accumulation, has_length(dataloader))
        if (resume := training.resume) and not args.ignore_data_skip:
            epoch, step = resume.progress["epoch"], resume.step
            saved = resume.position or position.estimate(epoch, step, lengths, batching)
            start = position.start_at(saved, step, lengths, batching)
            is_same = saved.global_batch == rows * accumulation
            if is_same and args.save_strategy == "steps" and args.eval_strategy == "epoch":
                start = position.before_epoch_end(start, lengths, batching)  # to evaluate it
            training.start = start
            lengths = position.lengths_from(start, step, lengths, batching, args.max_steps < 0)
            if not is_same and self.is_world_process_zero():
                output.warn(
                    f"The global batch is now {rows * accumulation}, and was "
                    f"{saved.global_batch or 'another'} in {resume.path}. Epoch {start.epoch} goes "
                    f"on after sample {start.batches * rows}, and training ends at step "
                    f"{lengths.max_steps}."
                )
            if batching.has_length and not self.accelerator.use_seedable_sampler:
                output.warn("With use_seedable_sampler=False, the order of samples may not resume.")
        training.lengths = lengths
        return lengths

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        stock: tuple[int, int] = super()._init_training_state(max_steps, *args, **kwargs)
        training = self._training
        if training.resume and self.state.global_step >= max_steps:
            return self.state.num_train_epochs, 0  # the stock loop would take one step too many
        is_placed = training.resume and training.lengths and not self.args.ignore_data_skip
        return (training.start.epoch, training.start.batches) if is_placed else stock

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        """Everything is restored at once, when the model is wrapped and the optimizer exists."""
        prepared = super()._prepare_for_training(
            max_steps, train_dataloader, resume_from_checkpoint and self._stock_folder
        )
        if (resume := self._training.resume) and resume.tree is not None:
            if (lacking := state.restore_all(self, resume.tree)) and self.args.should_save:
                output.warn(f"{resume.path} has no {' or '.join(lacking)}, so that starts afresh.")
            self._load_optimizer_and_scheduler(resume.path)  # for a subclass's own state
            self._load_scaler(resume.path)
        return prepared

    @property
    def _stock_folder(self) -> str | None:
        resume = self._training.resume
        return resume.path if resume and resume.tree is None else None

    @property
    def _restores_itself(self) -> bool:
        training = self._training
        return bool(training.is_running and training.resume and not self._stock_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._restores_itself:
            return
        if output.is_committed(resume_from_checkpoint):
            self._load_weights(os.fspath(resume_from_checkpoint), model)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._restores_itself:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if not self._restores_itself:
            super()._load_scaler(checkpoint)

    def _run_epoch(self, model: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        """A sampler may draw from the global generators, as that of `group_by_length` does."""
        training, generators = self._training, st.RNG().value
        resume, start, lengths = training.resume, training.start, training.lengths
        if resume and lengths and start.batches and epoch == start.epoch:
            if start.batches >= lengths.batches_per_epoch:
                self._load_rng_state(resume.path)  # the stock loop would, after its first batch
            elif resume.is_ours and "epoch_rng" in resume.tree:
                training.own_rng = generators.state_dict()
                wanted = {"rng": st.PerRank(generators, resize=lambda saved: saved[0])}
                source = {"rng": resume.tree["epoch_rng"]}
                st.restore(wanted, source, collective=self._is_collective)
        if resume and not training.epoch_rng and not start.batches:
            self._load_rng_state(resume.path)  # now, since the stock loop would be too late for us
        training.epoch_rng = generators.state_dict()
        return super()._run_epoch(model, epoch, *args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        training = self._training
        resume, own, training.own_rng = training.resume, training.own_rng, None
        if own:  # they stay at another world size
            st.RNG().value.load_state_dict(own)
        if not (resume and resume.is_ours):
            super()._load_rng_state(checkpoint)
        elif "rng" in resume.tree:
            source = {"rng": resume.tree["rng"]}
            st.restore({"rng": st.RNG()}, source, collective=self._is_collective)

    def _load_best_model(self) -> None:
        self._wait_for_save()
        if not self._load_weights(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_weights(self, path: str, model: Any = None) -> bool:
        model = self.model if model is None else model
        if (tree := state.open_saved(path, model)) is not None:
            state.restore(self, {"model": model}, tree)
        return tree is not None

    # ---- Saving

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._wait_for_save()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        output_dir, step = self._get_output_dir(trial), self.state.global_step
        if best := self.state.best_global_step:
            if (folder := output.step_folder(output_dir, best)).is_dir() or best == step:
                self.state.best_model_checkpoint = str(folder)
        self._training.saving = self._start_save(output.step_folder(output_dir, step))
        if not self._training.is_running or checks.readers(self.callback_handler.callbacks):
            self._wait_for_save()

    @guarded
    def _start_save(self, folder: Path) -> Future[None]:
        tree: dict[str, Any] = {}
        world = find_world(None, self._is_collective)
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint

        def after_commit(progress: str) -> None:
            with suppress(OSError):  # for other tools; a resume reads the checkpoint's own copy
                (folder / output.STATE).write_text(progress)
            output.remove_old(folder, limit, best)

        def request(call: Call) -> Request:
            if self.args.save_only_model:
                tree.update(model=self.model)
            else:
                tree.update(state.live_state(self), rng=st.RNG())
                if self._training.epoch_rng:
                    tree["epoch_rng"] = st.PerRank(self._training.epoch_rng)
            asked = replace(
                Request.of(locate(folder), True, None, "auto", MEMORY, "check"),
                selection=Selection(None, state.frozen_base(self.model) or None),
            )
            progress = state.progress_text(self)
            if not world.is_coordinator:
                return asked
            tree["trainer_state"] = json.loads(progress)  # the ranks' logs differ in their timings
            if place := self._position():
                tree["position"] = asdict(place)
            output.make_room(folder)
            return replace(
                asked,
                before_begin=partial(output.remove_stopped, folder),
                transaction=partial(Transaction, shares_folder=True),
                after_commit=partial(after_commit, progress),
            )

        return save_later(world, f"Trainer's save of {folder.name}", TIMEOUT, tree, request)

    def _position(self) -> Position | None:
        training = self._training
        if training.resume and training.resume.step == self.state.global_step:
            return training.resume.position  # `state.epoch` still counts the old run's batches
        if not (training.lengths and training.batching):
            return None
        return position.position_at(
            self.state.epoch, training.lengths, training.batching, training.start.extra_steps
        )

    def _wait_for_save(self) -> None:
        saving, self._training.saving = self._training.saving, None
        if saving:
            saving.result()

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        """With a limit of 1, only the best stays. The stock code would remove others' folders."""
        self._wait_for_save()
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        if limit != 1 or best is None:
            return super()._finalize_training(trial, *args, **kwargs)
        if self.args.should_save and output.is_committed(best):
            if Path(best).parent == Path(self._get_output_dir(trial)):
                output.remove_old(Path(best), limit, best)
        with _changed(self.args, "save_total_limit", None):
            return super()._finalize_training(trial, *args, **kwargs)

    @property
    def _is_collective(self) -> bool:
        return bool(self.args.world_size > 1)


class Checkpointing:
    """Gives a subclass of Hugging Face's `Trainer` statetree's checkpoints.

    ```py
    class SFTTrainer(Checkpointing, trl.SFTTrainer): ...
    ```

    Whatever the order of the bases, the subclass's own overrides run, and reach statetree's
    methods through `super()`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, _Checkpoints):
            bases = [base for base in cls.__bases__ if base is not _Stock]
            cls.__bases__ = (*bases, _Checkpoints)
        super().__init_subclass__(**kwargs)


class Trainer(Checkpointing, _Checkpoints):
    """Hugging Face's `Trainer`, with the same arguments, whose checkpoints statetree writes.

    They are written in the background, are whole or absent after a kill, hold no pickle, and resume
    at any world size. `resume_from_checkpoint` takes the stock Trainer's checkpoints too.
    """
