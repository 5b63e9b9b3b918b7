"""One small problem for all trainers. A step's batch is the same twelve rows at any rank count."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

BATCH, STEPS_PER_EPOCH = 12, 3


def ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def rows():
    return torch.randn(BATCH * STEPS_PER_EPOCH, 128, generator=torch.Generator().manual_seed(7))


def network(seed):
    """The first weight is quantized by AdamW8bit on 1, 2 and 3 ranks; the last splits unevenly."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 192), nn.Tanh(), nn.Linear(192, 7))


def loss(net, batch):
    return (net(batch) - batch[:, :7]).square().mean()


def optimizer(parameters, kind=torch.optim.AdamW):
    optim = kind(parameters, lr=0.01, eps=1e-3)  # a large eps keeps rounding from being amplified
    return optim, torch.optim.lr_scheduler.StepLR(optim, 2, 0.7)


def outputs(net):
    """What the network has learnt, in a form that does not depend on how it is sharded."""
    with torch.no_grad():
        out = net(rows())
    return (out.full_tensor() if isinstance(out, DTensor) else out).float().numpy()


def uninterrupted(steps, kind=torch.optim.AdamW):
    """The outputs after `steps` steps of plain PyTorch."""
    net = network(0)
    optim, schedule = optimizer(net.parameters(), kind)
    for step in range(steps):
        loss(net, rows().split(BATCH)[step % STEPS_PER_EPOCH]).backward()
        optim.step()
        optim.zero_grad()
        schedule.step()
    return outputs(net)
