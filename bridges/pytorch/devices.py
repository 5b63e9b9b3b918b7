"""Accelerators: waiting for them, copying to and from them, and hashing on them.

Nothing here touches a device that the process is not using, since that would take memory on it.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from statetree.extend import Array, Box, blocks, ceil_div, start_thread

log = logging.getLogger("statetree")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_HASHED = 2 << 20  # words at a time; each takes about 20 bytes of device memory
_WORDS = {1: torch.uint8, 2: torch.int16}


def accelerators() -> Iterator[tuple[str, Any]]:
    """Each kind of accelerator that this torch knows, with its module, such as `torch.cuda`."""
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        if hasattr(module := getattr(torch, name, None), "current_stream"):
            yield name, module


def in_use(name: str, module: Any) -> list[int]:
    if not module.is_initialized():
        return []
    is_used = getattr(torch._C, f"_{name}_hasPrimaryContext", None) or module.memory_reserved
    return [index for index in range(module.device_count()) if is_used(index)]


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and device.type in dict(accelerators())


def synchronize() -> None:
    """Finish the work that this thread has queued, on every device: our threads use other streams.

    Other streams are left alone. One may hold a receive that waits for a rank which is saving.
    """
    for name, module in accelerators():
        for index in in_use(name, module):
            module.current_stream(index).synchronize()


def copy(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy the second tensor of each pair into the first, and wait once for each device."""
    queued: dict[torch.device, bool] = {}
    try:
        with torch.inference_mode():  # in which any tensor may be written to
            for target, source in pairs:
                device = source.device if target.is_cpu else target.device
                if device not in queued:
                    queued[device] = has_streams(device)
                # torch would conjugate on the host, before a queued copy has arrived there.
                target.copy_(source.resolve_conj().resolve_neg(), non_blocking=queued[device])
    finally:
        for device in filter(queued.get, queued):
            getattr(torch, device.type).current_stream(device).synchronize()


def pin(memory: Array, device: torch.device) -> Callable[[], object] | None:
    """Lock `memory` in place, so that copies need not wait; give the function that undoes it.

    torch's own pinned allocator would round the size up to a power of two.
    """
    if not hasattr(getattr(torch, device.type, None), "cudart"):
        return None
    address = memory.ctypes.data
    if _call_runtime(device, "cudaHostRegister", address, memory.nbytes, _PORTABLE):
        return partial(_call_runtime, device, "cudaHostUnregister", address)
    _report_unpinned()
    return None


def _call_runtime(device: torch.device, function: str, *arguments: int) -> bool:
    """Whether the call succeeded.

    CUDA keeps a failure as its thread's last error, which torch would raise at that thread's next
    kernel. So the call gets a thread of its own.
    """
    module, results = getattr(torch, device.type), []

    def call() -> None:
        module.set_device(device)  # a new thread starts on device 0
        results.append(int(getattr(module.cudart(), function)(*arguments)))

    thread = threading.Thread(target=call, name="statetree-pin")
    try:
        start_thread(thread)
    except RuntimeError:  # no more threads are to be had
        return False
    thread.join()
    return results == [0]


@cache
def _report_unpinned() -> None:
    log.warning(
        "Host memory could not be pinned, so copies to and from the GPU are slower. Check the "
        "limit on locked memory (ulimit -l)."
    )


def hashes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For each tensor, a few integers on its device that depend on every bit and on its place.

    A block's hash is the sum of its 32-bit words, each times a random odd 64-bit weight. Integer
    sums do not depend on their order, so every device gives the same.
    """
    longest = min(_HASHED, max(tensor.numel() * ceil_div(tensor.itemsize, 4) for tensor in tensors))
    weights = {device: _weights(longest, device) for device in {t.device for t in tensors}}
    found = []
    for tensor in tensors:
        whole, sums = Box.whole(tuple(tensor.shape)), []
        for box in blocks(whole, _HASHED // ceil_div(tensor.itemsize, 4)):
            block = tensor[box.index(whole)].resolve_conj().resolve_neg().contiguous()
            words = block.as_strided((box.size,), (1,)).view(
                _WORDS.get(block.itemsize, torch.int32)
            )
            sums.append((words * weights[tensor.device][: len(words)]).sum())
        found.append(torch.stack(sums))
    return found


def _weights(count: int, device: torch.device) -> torch.Tensor:
    weights = torch.arange(1, count + 1, device=device)
    for factor in (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
        weights *= factor
        weights ^= weights >> 31
    return weights | 1
