"""The optimizers of pytorch_optimizer and schedulefree, each resumed in several ways."""

import inspect
import random
import warnings
from functools import partial

import numpy as np
import pytorch_optimizer as po
import schedulefree
import torch
import torch.distributed as dist
from torch import nn

import statetree as st

STEPS = 3  # before each of the two saves, and after the last

# Options that make rare events, such as a new basis, happen within a few steps.
_OFTEN = {
    "precondition_frequency": 4,
    "preconditioning_compute_steps": 2,
    "start_preconditioning_step": 1,
    "update_proj_gap": 4,
    "update_interval": 4,
    "inverse_steps": 4,
    "num_iterations": 20,
    "num_data": 100,
    "max_iter": 2,
    "rank": 4,
    "leading_basis": 2,
}
_LOW_RANK = {"rank": 4, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"}
_MUONS = "Muon AdaMuon AdaGO NorMuon MuonClip DistributedMuon".split()


def _build(kind, model, **options):
    name, takes = kind.__name__, inspect.signature(kind).parameters
    options = {key: value for key, value in _OFTEN.items() if key in takes} | options
    parameters = list(model.parameters())
    if "foreach" in takes and hasattr(parameters[0], "placements"):
        options["foreach"] = False  # DTensor lacks many of those operators
    matrices, others = ([p for p in parameters if (p.ndim == 2) == is_2d] for is_2d in (1, 0))
    if name in _MUONS:
        parameters = [
            {"params": matrices[1:], "use_muon": True},
            {"params": matrices[:1] + others, "use_muon": False},
        ]
    elif name in ("GaLore", "Fira", "APOLLO", "Conda"):
        parameters = [{"params": matrices, **_LOW_RANK}, {"params": others}]
    elif name in ("SpectralSphere", "LoRARite"):
        parameters = matrices if name == "SpectralSphere" else matrices[1:]
    if "params" in takes:
        options["params"] = parameters
    if "model" in takes:
        options["model"] = model
    if "base_optimizer" in takes:
        options["base_optimizer"] = torch.optim.AdamW
    if name == "GSAM":
        base = options["base_optimizer"] = torch.optim.AdamW(parameters)
        options["rho_scheduler"] = type("Constant", (), {"step": lambda _: 0.05})()
        options["params"] = base.param_groups
    for inner in {"optimizer", "base"} & takes.keys():
        is_base = inner == "base"  # schedulefree's wrappers write to its state before it does
        options[inner] = (torch.optim.SGD if is_base else torch.optim.AdamW)(parameters, 0.01)
    return kind(**options)


def _classes():
    for package in (po, schedulefree):
        for name, kind in sorted(vars(package).items()):
            is_optimizer = inspect.isclass(kind) and hasattr(kind, "zero_grad")
            if is_optimizer and not issubclass(kind, nn.Module):
                if kind.__module__.startswith(package.__name__):
                    yield f"{package.__name__}.{name}", partial(_build, kind)


OPTIMIZERS = dict(_classes())


def build(make, wrapper, seed):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8, bias=False)
    model = nn.Sequential(*layers)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrapper == "fsdp2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optim": make(model)}


def train(state, steps):
    model, optimizer = state["model"], state["optim"]
    name, rank = type(optimizer).__name__, dist.get_rank() if dist.is_initialized() else 0
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in steps:
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(step)
        data = torch.randn(12, 6, generator=torch.Generator().manual_seed(100 * rank + step))

        def forward(data=data):
            return (model(data) - 1).square().mean()

        def closure():
            with torch.enable_grad():
                model.zero_grad()
                (loss := forward()).backward(create_graph=name in ("AdaHessian", "SophiaH"))
            return (None, loss) if name == "GSAM" else loss

        if hasattr(optimizer, "fused_backward"):
            optimizer.fused_backward(forward(), 0.01)
        elif name == "SafeFP16Optimizer":
            optimizer.zero_grad()
            optimizer.backward(forward())
            optimizer.step()
        elif name.endswith(("SAM", "Closure", "LBFGS", "AliG")):
            closure()
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    return state


def weights(state):
    found = state["model"].state_dict().values()
    return torch.cat([getattr(p, "full_tensor", p.clone)().flatten() for p in found])


def everywhere(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _torch_save(state, folder):
    """Each rank's state dicts in a file of its own. Gives this rank's file, and all of them."""
    folder.mkdir(parents=True, exist_ok=True)
    mine = folder / f"rank{dist.get_rank() if dist.is_initialized() else 0}.pt"
    torch.save({key: value.state_dict() for key, value in state.items()}, mine)
    return mine, everywhere(mine)


def by_pytorch(old, new, folder):
    saved = torch.load(_torch_save(old, folder)[0], weights_only=False)
    for key, value in new.items():
        value.load_state_dict(saved[key])


def by_checkpoint(old, new, folder):
    st.save(old, folder)
    st.restore(new, folder)


def by_file(old, new, folder):
    mine, files = _torch_save(old, folder)
    st.restore(new, st.open(files) if files[1:] else mine)


def run(make, wrapper, resume=None, folder=None):
    """The weights after three stretches of training, with `resume` into new objects between."""
    state = train(build(make, wrapper, 0), range(STEPS))
    for i in (1, 2):
        if resume:
            old, state = state, build(make, wrapper, i)
            resume(old, state, folder / f"{resume.__name__}-{i}")
        train(state, range(i * STEPS, (i + 1) * STEPS))
    return weights(state)


def outcomes(make, wrapper, folder):
    """For each way to resume, "exact", "differs" or its error; None if training itself fails.

    Some optimizers make DDP's replicas drift apart, and then the save is refused: "drifted".
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = run(make, wrapper)
        except Exception:
            return None
        if not all(everywhere(bool(expected.isfinite().all()))):
            return None
        has_drifted = any(not torch.equal(other, expected) for other in everywhere(expected))
        found = {}
        for resume in (by_pytorch, by_checkpoint, by_file):
            try:
                same = torch.equal(run(make, wrapper, resume, folder), expected)
                found[resume.__name__] = "exact" if all(everywhere(same)) else "differs"
            except Exception as error:
                is_right = has_drifted and "holds different values on rank 0" in str(error)
                found[resume.__name__] = (
                    "drifted" if is_right else f"{type(error).__name__}: {error}"
                )
    return found
