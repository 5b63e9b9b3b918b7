"""Small jobs for Hugging Face's Trainer. The stock one, never stopped, is their truth."""

import gc
import os
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback, TrainingArguments

from statetree.bridges.trainers.transformers import Checkpointing, Trainer  # noqa: F401
from statetree.storage.local import LocalFolder
from tests.bridges.deepspeed import runs as deepspeed_runs
from tests.bridges.trainers import task
from tests.faults import before

Stock = transformers.Trainer
_ = transformers.LlamaForCausalLM  # imported once, before the ranks fork
gc.freeze()  # the Trainer collects garbage at each start
MANUAL = Path(__file__).parents[3] / "docs" / "trainers.md"
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def llama(seed, dropout=0.3, kind=LlamaConfig, **options):
    torch.manual_seed(seed)
    config = kind(attention_dropout=dropout, tie_word_embeddings=True, **SIZES, **options)
    return AutoModelForCausalLM.from_config(config)


def tokens(count=36):
    rows = torch.randint(3, 16, (count, 5), generator=torch.Generator().manual_seed(7))
    return [{"input_ids": row, "labels": row} for row in rows]


class Recorder(nn.Module):
    """Notes which samples it is trained on."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(1)), []

    def forward(self, number):
        self.seen.append(number.tolist())
        return {"loss": (self.weight * number).mean()}


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.randn(5)), 0

    def forward(self, input_ids):
        self.calls += 1
        return {"loss": nn.functional.dropout(self.weight * input_ids).square().mean()}


def noisy(seed):
    """One weight, so that a save has few moments."""
    torch.manual_seed(seed)
    return Noisy()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Stopped(Exception):
    pass


class At(TrainerCallback):
    """Calls `action` as the step after `step` begins."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def stop():
    raise Stopped


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def arguments(folder="run", batch=12, kind=TrainingArguments, **options):
    """Three steps make an epoch of `tokens()`, at any world size."""
    count = task.ranks()[1]
    defaults = {"max_steps": 9, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True}
    defaults |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1}
    defaults |= {"use_cpu": True, "ddp_backend": "gloo" if count > 1 else None}
    return kind(folder, per_device_train_batch_size=batch // count, **defaults | options)


def trainer(kind=Trainer, model=None, data=None, callbacks=(), **options):
    model, data = llama(0) if model is None else model, data or tokens()
    sets = {"train_dataset": data, "eval_dataset": tokens(4)}
    return kind(model, arguments(**options), **sets, callbacks=list(callbacks))


def train(job, resume=None, stop_at=None):
    """The weights at the end, or None if the job was stopped once it had done `stop_at` steps."""
    job.add_callback(At(stop_at, stop))
    try:
        job.train(resume_from_checkpoint=resume)
    except Stopped:
        return None
    if job.is_deepspeed_enabled:
        with deepspeed_runs.start().zero.GatheredParameters(list(job.model.parameters())):
            return weights(job.model)
    return weights(job.model)


def weights(model):
    whole = (x.full_tensor() if isinstance(x, DTensor) else x for x in model.state_dict().values())
    return torch.cat([x.flatten().float() for x in whole]).numpy()


def truth(model=None, **options):
    return train(trainer(Stock, model, folder="truth", save_strategy="no", **options))


def folders(folder="run"):
    return sorted(os.listdir(folder))


@contextmanager
def killed_at(number):
    """SIGKILL just before the `number`th change that this process makes under run/."""
    left = [number]

    def tick():
        left[0] -= 1
        if left[0] == 0:
            kill()

    def audit(event, args):
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event in ("os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.link"):
            if "checkpoint-" in str(args[0]):
                tick()

    sys.addaudithook(audit)
    with before(LocalFolder, "write", tick):
        yield
    left[0] = -1


def sft(is_ours=True, dropout=0.2, **options):
    """TRL's SFTTrainer with LoRA. Ours is the class that the manual defines."""
    import datasets
    import peft
    import tokenizers
    import trl

    manual = {}
    exec(re.search(r"```py\n(import trl\n.*?class .*?\n)", MANUAL.read_text(), re.S)[1], manual)
    words = tokenizers.models.WordLevel({str(n): n for n in range(16)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
    data = datasets.Dataset.from_list([{"input_ids": row["labels"].tolist()} for row in tokens()])
    return (manual["SFTTrainer"] if is_ours else trl.SFTTrainer)(
        llama(0, 0),
        arguments(kind=trl.SFTConfig, bf16=False, **options),
        train_dataset=data,
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, lora_dropout=dropout, task_type="CAUSAL_LM"),
    )


def sharded(seed, how):
    """A job on two ranks. accelerate shards only on a GPU, so its checks are turned off."""
    from accelerate import DistributedType, ParallelismConfig
    from accelerate.state import AcceleratorState

    if how == "plugin":
        real = AcceleratorState.__init__

        def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
            real(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
            if fsdp_plugin:
                self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

        AcceleratorState.__init__ = with_fsdp
        return trainer(model=llama(seed, 0), fsdp=True, fsdp_config={"version": 2})
    ParallelismConfig._validate_accelerator = lambda *_: None
    llama(seed, 0).save_pretrained(f"base-{seed}")
    torch.distributed.barrier()
    config = transformers.distributed.DistributedConfig(**{how: 2})
    model = AutoModelForCausalLM.from_pretrained(f"base-{seed}", distributed_config=config)
    return trainer(model=model, batch=24 if how == "tp_size" else 12)


def zero(stage, seed=0, kind=Trainer, dropout=0, lora=False, more=(), **options):
    """A job under DeepSpeed, for which accelerate would find no backend on a CPU."""
    from accelerate import DistributedType, PartialState

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    # After a job of stage 3, the next model would be initialized in another way.
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    deepspeed_runs.start()
    config = deepspeed_runs.config(stage, **dict(more))
    config |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    config |= {"zero_allow_untested_optimizer": True, "gradient_accumulation_steps": "auto"}
    model = llama(0 if lora else seed, dropout)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2))
    options |= {"deepspeed": config, "use_cpu": False, "ddp_backend": None}
    return trainer(kind, model, **options)
