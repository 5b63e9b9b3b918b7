"""A stand-in for a machine with several GPUs, as a PyTorch backend named "standin".

Its tensors are ordinary `torch.Tensor`s whose memory torch will not let the host address. As under
CUDA, each thread has a current stream on each device, and work on a stream is done as late as
possible: when the host waits for it. So code that forgets to wait reads stale bytes. A copy to or
from host memory waits, unless it is `non_blocking` and that memory is pinned.

A process can have only one such backend, for good: call `install` in a process of the test's own.
"""

import contextlib
import ctypes
import threading
import types
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

NAME = "standin"
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex".split()
_EXTENSION_DEVICE = 12  # DLPack's number for a backend from outside torch

needs_stand_in = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no device backends in Python",
)


class Stream:
    def __init__(self, machine):
        self.machine, self.queue = machine, []

    def run(self):
        with self.machine.lock:
            while self.queue:
                self.queue.pop(0)()

    def synchronize(self):
        self.machine.count(waits=1)
        self.run()


class Machine(types.ModuleType):
    """What `torch.cuda` is to CUDA. `counts` has the waits, copies and bytes."""

    def __init__(self, devices):
        super().__init__(f"torch.{NAME}")
        self.devices, self.used, self.counts = devices, set(), Counter()
        self.lock, self.thread = threading.RLock(), threading.local()
        self.default_streams = [Stream(self) for _ in range(devices)]
        self.generators = [torch.Generator().manual_seed(i) for i in range(devices)]
        self.pinned, self.can_pin = {}, True

    def count(self, **amounts):
        with self.lock:
            self.counts.update(amounts)

    @contextlib.contextmanager
    def counting(self):
        self.counts = counts = Counter()
        yield counts
        self.counts = Counter()

    def index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None else index

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return self.devices

    def current_device(self):
        return getattr(self.thread, "device", 0)

    def set_device(self, device):
        self.thread.device = self.index(device)
        self.used.add(self.thread.device)

    def current_stream(self, device=None):
        index = self.index(device)
        self.used.add(index)  # under CUDA this would make a context there
        return getattr(self.thread, "streams", {}).get(index, self.default_streams[index])

    @contextlib.contextmanager
    def side_streams(self):
        """This thread works on new streams, for which the default ones do not wait."""
        self.thread.streams = {index: Stream(self) for index in range(self.devices)}
        yield
        for stream in vars(self.thread).pop("streams").values():
            stream.run()

    def later(self, tensor, value):
        """Queue a kernel that fills `tensor`."""
        self.current_stream(tensor.device).queue.append(lambda: on_host(tensor).fill_(value))

    def manual_seed_all(self, seed):
        for index, generator in enumerate(self.generators):
            generator.manual_seed(seed + index)

    def get_rng_state(self, device=None):
        return self.generators[self.index(device)].get_state()

    def set_rng_state(self, state, device=None):
        self.generators[self.index(device)].set_state(state)

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        self.used.add(self.current_device())
        self.count(pins=1)
        if not self.can_pin:
            self.thread.last_error = 2  # as in CUDA, the thread's next kernel reports it
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - at < size for at, size in list(self.pinned.items()))


def _is_ours(value):
    return torch.is_tensor(value) and value.device.type == NAME


def _relabelled(tensor, index):
    """The memory of a new CPU tensor, as that of a device."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    record = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(record + 8)[:] = _EXTENSION_DEVICE, index
    return torch.utils.dlpack.from_dlpack(capsule)


def on_host(tensor):
    """What a kernel sees of `tensor`."""
    if not _is_ours(tensor):
        return tensor
    old = tensor.untyped_storage()
    cpu = torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(old.data_ptr(), cpu, old.nbytes())
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    return view


def install(devices=4):
    """Give this process the devices, and return their `Machine`."""
    machine = Machine(devices)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, machine)
    setattr(torch._C, f"_{NAME}_hasPrimaryContext", machine.used.__contains__)

    def empty_strided(size, stride, *, dtype=None, device=None, **_):
        machine.used.add(index := machine.index(device))
        length = 1 + sum(max(n - 1, 0) * step for n, step in zip(size, stride, strict=True))
        flat = _relabelled(torch.empty(length, dtype=dtype, device="cpu"), index)
        return flat.as_strided(size, stride)

    def empty(size, *, memory_format=None, **options):
        like = torch.empty(size, device="meta", memory_format=memory_format)
        return empty_strided(size, like.stride(), **options)

    def copy(source, target, non_blocking=False):
        stream = machine.current_stream((source if _is_ours(source) else target).device)
        host = next((x for x in (source, target) if not _is_ours(x)), None)
        stream.queue.append(lambda: on_host(target).copy_(on_host(source)))
        if host is None:
            stream.run()
            return target
        way = "to_host" if host is target else "to_device"
        pinned = machine.is_pinned(host) and host.is_contiguous()
        machine.count(**{"copies": 1, way: host.nbytes, "pageable": host.nbytes * (not pinned)})
        if not (non_blocking and pinned):
            stream.synchronize()
        return target

    def kernel(op, *args, **options):
        if vars(machine.thread).pop("last_error", None):
            raise RuntimeError("an earlier call of the runtime on this thread has failed")
        ours = [x for x in tree_leaves((args, options)) if _is_ours(x)]
        device = ours[0].device if ours else options["device"]
        machine.current_stream(device).run()
        machine.count(waits=op is torch.ops.aten._local_scalar_dense.default)
        return _run_on_host(op, device, args, options)

    machine.kernels = ours = torch.library.Library("aten", "IMPL")
    ours.impl("empty.memory_format", empty, "PrivateUse1")
    ours.impl("empty_strided", empty_strided, "PrivateUse1")
    ours.impl("copy_", lambda target, source, *rest: copy(source, target, *rest), "PrivateUse1")
    for name in _VIEWS:
        view = getattr(torch.ops.aten, name).default
        ours.impl(name, partial(view.redispatch, _CPU), "PrivateUse1")
    machine.fallback = torch.library.Library("_", "IMPL")
    machine.fallback.fallback(kernel, "PrivateUse1")
    return machine


def _run_on_host(op, device, args, options):
    """torch's CPU kernel, with its results on `device`."""
    originals = {}

    def inward(value):
        view = torch.device("cpu") if isinstance(value, torch.device) else on_host(value)
        originals[id(view)] = value
        return view

    def outward(value):
        if id(value) in originals or not torch.is_tensor(value):
            return originals.get(id(value), value)
        new = torch.empty_like(value, device=device)
        on_host(new).copy_(value)
        return new

    args, options = tree_map(inward, (args, options))
    args = [  # the dispatcher hands over as a number what it had wrapped in a tensor
        torch.tensor(x) if str(formal.type) == "Tensor" and not torch.is_tensor(x) else x
        for x, formal in zip(args, op._schema.arguments, strict=False)
    ]
    out = options.get("out")
    if out is not None and not out.numel():  # it is about to be resized, which our memory cannot
        target, options["out"] = originals[id(out)], torch.empty(0, dtype=out.dtype)
        new = outward(op(*args, **options))
        view = new.untyped_storage(), 0, new.shape, new.stride()
        return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU, target, *view)
    return tree_map(outward, op(*args, **options))
