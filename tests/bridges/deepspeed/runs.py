"""A small model under DeepSpeed on a CPU, its training, and its state as DeepSpeed gives it."""

import gc
import logging
import os
import warnings
from importlib.util import find_spec

import torch
import torch.distributed as dist

from tests.bridges import flat_runs
from tests.versions import needs

INSTALLED = needs(find_spec("deepspeed"), "DeepSpeed")
DTYPES = {"float32": {}, "bfloat16": {"bf16": {"enabled": True}}}


class Net(flat_runs.Net):
    def forward(self, x):
        hidden = self.embed(x)
        hidden = hidden + self.shift.to(hidden.dtype)  # DeepSpeed leaves buffers in float32
        return self.head(self.norm(self.blocks(hidden)))


def start():
    """Import DeepSpeed, on a rank whose process group exists."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    warnings.filterwarnings("ignore", category=FutureWarning)
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles its shared-memory collectives
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    gc.freeze()  # each new engine runs the collector many times
    return deepspeed


def adamw(model):
    """Two groups, as weight decay usually asks for."""
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1]
    rest = [p for p in trained if not any(p is matrix for matrix in matrices)]
    return torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0}], 0.01)


def config(stage, dtype="float32", zero=(), **more):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    # Stage 3 then keeps the biases gathered between steps, and releases the matrices.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 10, **buckets, **dict(zero)}
    # Clipping sums a norm by partition, so its last bit would depend on the world size.
    basics = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0}
    return {**basics, "zero_optimization": zero, **DTYPES[dtype], **more}


def engine(stage, dtype="float32", seed=0, model=None, optimizer=adamw, **more):
    model = Net(seed) if model is None else model
    return start().initialize(
        model=model, optimizer=optimizer and optimizer(model), config=config(stage, dtype, **more)
    )[0]


def batch(step):
    """The same on every rank, so that the mean gradient does not depend on the world size."""
    return torch.randint(11, (4,), generator=torch.Generator().manual_seed(step))


def loss(model, step):
    return model(batch(step)).float().square().mean()


def train(engine, steps):
    """The losses."""
    losses = []
    for step in steps:
        engine.backward(value := loss(engine, step))
        engine.step()
        losses.append(value.item())
    return losses


def weights(module):
    """The module's own parameters, whole."""
    with start().zero.GatheredParameters(list(module.parameters())):
        return {name: p.detach().clone() for name, p in module.named_parameters()}


def masters(engine):
    """The master weights, gathered by DeepSpeed."""
    get = start().utils.safe_get_full_fp32_param
    return {n: get(p).clone() for n, p in engine.module.named_parameters() if p.requires_grad}


def moved(engine):
    """Its next steps then show whatever a restore leaves stale."""
    train(engine, [99])
    with torch.no_grad():
        loss(engine, 98)
    return engine


def reference(stage, dtype="float32", **options):
    """What a run that never stopped has after 3 steps, and its next 3."""
    run = engine(stage, dtype, **options)
    train(run, range(3))
    return run, lambda: (train(run, range(3, 6)), weights(run.module))
