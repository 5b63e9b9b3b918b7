"""torchtitan's own Trainer and debug model, on CPU ranks."""

import inspect
import json
import os
import types
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining

TOKENS = 16  # in a microbatch, which is one document


def _attention(self, q_THK, k_THK, v_THV, *, scale=None, **_):
    q, k, v = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1)


def _fit_schedule(schedule):
    """Gives one of torch's pipeline schedules the arguments that torch 2.15 added."""
    build = schedule.__init__
    known = inspect.signature(build).parameters

    def step(self, arg_mbs, kwarg_mbs, target_mbs, losses, loss_kwarg_mbs, **_):
        for stage in getattr(self, "_stages", None) or [self._stage]:
            stage.has_backward = True
            stage.clear_runtime_states()
        self._step_microbatches(arg_mbs, kwarg_mbs, target_mbs, losses, False, loss_kwarg_mbs[0])

    def __init__(self, stages, **options):
        build(self, stages, **{name: value for name, value in options.items() if name in known})

    if "loss_kwarg_mbs" not in inspect.signature(schedule.step).parameters:
        schedule.__init__, schedule.step = __init__, step


def fit_to_cpu():
    """torchtitan expects a GPU and torch 2.15. No checkpoint code changes."""
    from torchtitan.tools import utils

    if utils.device_type == "cpu":
        return
    nothing = lambda *_: None  # noqa: E731
    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = types.SimpleNamespace(
        set_device=nothing,
        synchronize=nothing,
        empty_cache=nothing,
        reset_peak_memory_stats=nothing,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 30),
        memory_stats=lambda _: {},
    )
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # for MoE only
        vars(pipelining).setdefault(name, None)
    _fit_schedule(pipelining.Schedule1F1B)
    _fit_schedule(pipelining.ScheduleInterleaved1F1B)
    divide = fsdp.FSDPModule.set_gradient_divide_factor

    def divide_apart(self, factor):  # gloo cannot scale while it sums
        divide(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    fsdp.FSDPModule.set_gradient_divide_factor = divide_apart
    policy = fsdp.MixedPrecisionPolicy
    if not hasattr(policy, "param_dtype_override_fn"):
        from torchtitan.distributed import fsdp as theirs

        theirs.MixedPrecisionPolicy = lambda param_dtype_override_fn, **rest: policy(**rest)
    from torchtitan.models.common.attention import attention

    attention.VarlenInnerAttention.forward = _attention


def write_data(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir()
    vocabulary = {word: i for i, word in enumerate(["<s>", "</s>", *map(str, range(50))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    rows = np.random.default_rng(0).integers(50, size=(200, TOKENS - 1))
    lines = (json.dumps({"text": " ".join(map(str, row))}) for row in rows)
    (folder / "text.jsonl").write_text("\n".join(lines))


def configure(root, checkpointer, seed=0, **parallelism):
    from torchtitan.components import data
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
    from torchtitan.config import DebugConfig, TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3 import build_model_config
    from torchtitan.observability.metrics import MetricsProcessor
    from torchtitan.trainer import Trainer

    parallelism = ParallelismConfig(num_pp_microbatches=2, **parallelism)
    model = build_model_config("debugmodel", seq_len=TOKENS, parallelism=parallelism)
    text = data.SingleDatasetConfig(
        source=data.IndexedJsonlSource.Config(patterns=(str(root / "data/text.jsonl"),)),
        processor=TextProcessor.Config(),
    )
    return Trainer.Config(
        model=replace(model, local_compile_regions=[]),
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=3),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=4 * TOKENS,
            max_context_length=TOKENS,
            steps=20,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        dataloader=data.GrainDataLoader.Config(
            dataset=data.ConcatThenSplitPackingConfig(dataset=text), shuffle=False
        ),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=seed),
        hf_assets_path=str(root / "data"),
        dump_folder=str(root),
        parallelism=parallelism,
        activation_remat=None,
        checkpointer=checkpointer,
    )


def train(config, until, prepare=lambda engine: None):
    """Resume if there is a checkpoint, and train. Gives the loss of each step, by its number."""
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()  # it would hand out the meshes of this process's last trainer
    trainer, losses = config.build(), {}
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.update({step: loss})
    trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < until
    try:
        prepare(trainer.engine)
        trainer.train()
    finally:
        trainer.close()
    return losses
