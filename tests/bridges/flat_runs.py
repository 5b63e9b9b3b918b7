"""A small model under each kind of FSDP1, its training, and PyTorch's own dicts of it."""

import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """No size divides by 2, 3 or 4, and the head is tied to the embedding."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 5)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(5)
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(5))

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.embed(x) + self.shift)))


def fsdp1(model, orig=False, nested=True, strategy="FULL_SHARD", mesh=None, **options):
    warnings.filterwarnings("ignore", module="torch")
    return FSDP(
        model,
        device_id=torch.device("cpu"),
        use_orig_params=orig,
        auto_wrap_policy=ModuleWrapPolicy({Block}) if nested else None,
        sharding_strategy=ShardingStrategy[strategy],
        device_mesh=mesh and init_device_mesh("cpu", mesh),
        **options,
    )


def fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def job(model, optimizer=torch.optim.AdamW):
    return {"model": model, "optim": optimizer(model.parameters(), lr=0.01)}


def batch(step):
    seed = step * 10 + (dist.get_rank() if dist.is_initialized() else 0)
    return torch.randint(11, (4,), generator=torch.Generator().manual_seed(seed))


def train(state, steps, batch=batch):
    for step in steps:
        state["optim"].zero_grad()
        state["model"](batch(step)).float().square().mean().backward()
        state["optim"].step()
    return state


@contextmanager
def dict_type(model, kind, rank0_only=False):
    configs = ()
    if kind == "full":
        configs = (
            FullStateDictConfig(offload_to_cpu=False, rank0_only=rank0_only),
            FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=rank0_only),
        )
    with FSDP.state_dict_type(model, StateDictType[f"{kind.upper()}_STATE_DICT"], *configs):
        yield


def own_dicts(state, kind="full", rank0_only=False):
    """What FSDP1 itself gives for the model and the optimizer."""
    model, optimizer = state["model"], state["optim"]
    with dict_type(model, kind, rank0_only):
        if kind == "local":
            return model.state_dict(), optimizer.state_dict()
        return model.state_dict(), FSDP.optim_state_dict(model, optimizer)


def local_dicts(state):
    """This rank's own memory: the parameters as the optimizer sees them, and its state."""
    return [p.detach() for p in state["model"].parameters()], state["optim"].state_dict()


def assert_same(a, b, path=()):
    """`a` and `b` have the same keys, types and bits."""
    if isinstance(a, dict):
        assert isinstance(b, dict) and a.keys() == b.keys(), (path, list(a), b and list(b))
        for key in a:
            assert_same(a[key], b[key], (*path, key))
        return
    assert type(a) is type(b), (path, type(a), type(b))
    if isinstance(a, list | tuple):
        assert_same(dict(enumerate(a)), dict(enumerate(b)), path)
    elif isinstance(a, ShardedTensor):
        assert a.metadata() == b.metadata(), (path, a.metadata(), b.metadata())
        assert_same(*([(s.metadata, s.tensor) for s in x.local_shards()] for x in (a, b)), path)
    elif isinstance(a, DTensor):
        assert (a.device_mesh, a.placements, a.shape) == (b.device_mesh, b.placements, b.shape)
        assert_same(a.to_local().detach(), b.to_local().detach(), path)
    elif torch.is_tensor(a):
        assert a.dtype == b.dtype and torch.equal(a, b), (path, a, b)
    else:
        assert a == b, (path, a, b)
