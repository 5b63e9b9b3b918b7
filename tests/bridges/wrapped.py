"""One small model under every wrapper, and its whole state as PyTorch itself gathers it."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.versions import torch_from

WORDS, WIDTH, BATCH = 13, 6, 12  # few of these sizes divide by a rank count
HIDDEN = 7 if torch_from("2.8") else 8  # before, FSDP2 over tensor parallelism needs even shards


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.block = Block()
        self.head = nn.Linear(WIDTH, 2)  # fewer rows than ranks

    def forward(self, words):
        return self.head(self.block(self.embed(words)))


_meshes = {}


def mesh(**sizes):
    """Meshes are kept, since each new one connects process groups."""
    key = tuple(sizes.items())
    if key not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


def tensor_parallel(net, over: DeviceMesh):
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    parallelize_module(net.block, over, plan)
    return net


def fully_shard(net, over):
    fsdp.fully_shard(net.block, mesh=over)
    return fsdp.fully_shard(net, mesh=over)


def wrap(net, wrapper):
    count = dist.get_world_size()
    if wrapper in ("ddp", "zero"):
        # Without the flag DDP regroups gradients after its first step, and adds in another order.
        return nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    if wrapper.startswith("fsdp1"):
        return FSDP(
            net,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            device_id=torch.device("cpu"),
            use_orig_params=wrapper == "fsdp1-orig",
        )
    if wrapper == "fsdp2":
        return fully_shard(net, mesh(dp=count))
    if wrapper == "hsdp":
        return fully_shard(net, mesh(copy=2, dp=count // 2))
    if wrapper == "tp":
        return tensor_parallel(net, mesh(tp=count))
    if wrapper == "fsdp2-tp":
        both = mesh(dp=count // 2, tp=2)
        return fully_shard(tensor_parallel(net, both["tp"]), both["dp"])
    assert wrapper == "plain"
    return net


@dataclass
class Job:
    model: Any
    optim: Any
    wrapper: str

    @staticmethod
    def new(wrapper, seed=0):
        torch.manual_seed(seed)
        model = wrap(Net(), wrapper)
        if wrapper == "zero":
            optim = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        else:
            optim = torch.optim.AdamW(model.parameters(), lr=0.01)
        return Job(model, optim, wrapper)

    @property
    def tree(self):
        return {"model": self.model, "optim": self.optim}

    def train(self, steps):
        """The loss of each step, on a batch that is the same however it is dealt to the ranks."""
        count = dist.get_world_size()
        twins = {"plain": count, "tp": count, "fsdp2-tp": 2}.get(self.wrapper, 1)
        losses = []
        for step in steps:
            words = torch.randint(WORDS, (BATCH,), generator=torch.Generator().manual_seed(step))
            words = words.chunk(count // twins)[dist.get_rank() // twins]
            loss = nn.functional.cross_entropy(self.model(words), words % 2)
            loss.backward()
            self.optim.step()
            self.optim.zero_grad()
            losses.append(loss.detach().float() / count)
        shares = [torch.empty(len(losses)) for _ in range(count)]
        dist.all_gather(shares, torch.stack(losses))  # all_reduce adds in an order of its own
        return sum(shares).tolist()

    def whole(self):
        """Every weight and every entry of optimizer state, gathered without statetree."""
        if self.wrapper.startswith("fsdp1"):
            kept = fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
            kind = fsdp.StateDictType.FULL_STATE_DICT
            with warnings.catch_warnings(action="ignore"):
                with FSDP.state_dict_type(self.model, kind, optim_state_dict_config=kept):
                    weights = self.model.state_dict()
                    state = FSDP.optim_state_dict(self.model, self.optim)["state"]
        else:
            bare = self.model.module if self.wrapper in ("ddp", "zero") else self.model
            weights, own = bare.state_dict(), getattr(self.optim, "optim", self.optim).state
            state = {name: own[p] for name, p in bare.named_parameters() if p in own}
        if self.wrapper == "zero":
            shares = [None] * dist.get_world_size()
            dist.all_gather_object(shares, state)
            state = {name: entry for share in shares for name, entry in share.items()}
        found = {f"model/{name}": value for name, value in weights.items()}
        for name, entry in state.items():
            found |= {f"optim/state/{name}/{key}": value for key, value in entry.items()}
        return {path: gathered(value) for path, value in found.items()}


def gathered(tensor):
    """A NumPy copy of the whole tensor."""
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.detach().numpy().copy()


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        assert (found[path].shape, found[path].dtype) == (value.shape, value.dtype), path
        assert found[path].tobytes() == value.tobytes(), path


def at(tree, path):
    for key in path.split("/"):
        tree = tree[key]
    return tree
