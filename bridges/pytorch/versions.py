"""The differences between the versions of torch that statetree supports, from 2.6 on.

Where it can, each looks for the feature, because vendors' builds stray from the version numbers.
"""

import uuid
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

_SCOPE_KEY = "statetree/scope"

# From 2.10 on, a strided shard cuts an axis by its factor and then each part by the ranks. Before,
# it made all those pieces in one cut, which gives other lengths where the axis does not divide.
CUTS_STRIDED_SHARDS_ONCE = torch.__version__ < "2.10.0.dev0"


def dtype_named(name: str) -> torch.dtype:
    """torch's dtype of this name. `float8_e8m0fnu` came with torch 2.7."""
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"torch {torch.__version__} has no dtype {name}. Upgrade torch, or read this array as "
            "NumPy, with statetree.open."
        )
    return dtype


def new_connection(store: "dist.Store", server: "dist.TCPStore") -> "dist.Store":
    """A second connection to `server`, which lies under the prefixes of `store`.

    It has the keys of `scoped_store(store, server)`. `Store.clone` came with torch 2.8.
    """
    if hasattr(store, "clone"):
        clone: dist.Store = store.clone()
        return clone
    timeout = server.timeout  # type: ignore[attr-defined]
    client = dist.TCPStore(server.host, server.port, timeout=timeout, wait_for_workers=False)
    return dist.PrefixStore(_scope(store), client)


def scoped_store(store: "dist.Store", server: "dist.TCPStore") -> "dist.Store":
    """The keys of `new_connection(store, server)`, over the connection that exists already."""
    return store if hasattr(store, "clone") else dist.PrefixStore(_scope(store), server)


def _scope(store: "dist.Store") -> str:
    """A prefix that stands for those of `store`, which torch does not reveal.

    They keep apart the jobs, and the restarts of a job, that share a server. The first rank to ask
    leaves a random name under them, so exactly the ranks with the same prefixes get the same name.
    """
    return store.compare_set(_SCOPE_KEY, "", uuid.uuid4().hex).decode()


@cache
def enable_fsdp2_on_cpu() -> None:
    """Patch torch 2.6 and 2.7 so that FSDP2 trains on a CPU as it does from 2.8 on.

    This is for the examples and the tests. statetree itself never calls it: checkpoints need none
    of it, and neither does training on a GPU.
    """
    if not hasattr(torch.cpu.Stream, "record_event"):
        _add_events_to_cpu_streams()
    if torch.__version__ < "2.8":
        _hide_gathers_from_autograd()
        _average_over_gloo()


def _add_events_to_cpu_streams() -> None:
    stream: Any = torch.cpu.Stream
    stream.record_event = lambda _: torch.cpu.Event()
    stream.wait_event = lambda _, event: None


def _hide_gathers_from_autograd() -> None:
    """On a CPU, 2.6 takes the gather before a backward pass for a change to the weights."""
    groups: Any = import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    copy_out = groups.foreach_all_gather_copy_out
    keep_version = torch.autograd.grad_mode._unsafe_preserve_version_counter

    def copy_out_unseen(result: Any, parameters: Any, group: Any) -> None:
        with ExitStack() as stack:
            for parameter in parameters:
                for output in parameter.all_gather_outputs:
                    stack.enter_context(keep_version(output))
            copy_out(result, parameters, group)

    groups.foreach_all_gather_copy_out = copy_out_unseen


def _average_over_gloo() -> None:
    """FSDP2 asks for the average of float32 and bfloat16 gradients, and gloo gives it their sum.

    For float16 it asks for the sum and divides by itself, so that way is taken for every dtype.
    """
    collectives: Any = import_module("torch.distributed.fsdp._fully_shard._fsdp_collectives")
    factors = collectives._get_gradient_divide_factors

    def divide_factors(shard: Any, replicate: Any, dtype: torch.dtype, *more: Any) -> Any:
        is_gloo = dist.get_backend(shard) == "gloo"
        return factors(shard, replicate, torch.float16 if is_gloo else dtype, *more)

    collectives._get_gradient_divide_factors = divide_factors
