"""What the core asks of JAX: its arrays, with their shardings, and its typed random keys."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental
import numpy as np

from statetree.extend import (
    Array,
    ArrayKind,
    Box,
    Bridge,
    Copy,
    LiveObject,
    Mesh,
    NamedSharding,
    P,
    Part,
    Shape,
    Spec,
    StateTreeError,
    copy,
)

# JAX 0.7, the last that runs on NumPy 1.26, has it in `jax.experimental`.
_enable_x64: Any = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


class _Buffer:
    """One box of an array that is being loaded. It is on the host only until it is full."""

    def __init__(self, shape: Shape, dtype: Any, devices: list[Any], committed: bool) -> None:
        self.shape, self.dtype, self._devices, self._committed = shape, dtype, devices, committed
        self._values: Array | None = None
        self._lacking, self._lock = Box.whole(shape).size, threading.Lock()
        self.arrays: list[jax.Array] = []
        if not self._lacking:
            self._send(np.empty(shape, dtype))

    def __getitem__(self, index: Any) -> "_Window":
        return _Window(self, index)

    def put(self, index: Any, values: Array) -> None:
        if values.shape == self.shape:
            return self._send(values)
        with self._lock:
            if self._values is None:
                self._values = np.empty(self.shape, self.dtype)
            self._values[index] = values
            self._lacking -= values.size
            if not self._lacking:
                self._send(self._values)
                self._values = None

    def _send(self, values: Array) -> None:
        # JAX's settings are per thread, and this is not the thread that checked the dtype.
        for device in self._devices:
            with _enable_x64(True), jax.default_device(device):
                self.arrays.append(jax.device_put(values, device if self._committed else None))
        jax.block_until_ready(self.arrays)  # type: ignore[no-untyped-call]


class _Window(NamedTuple):
    buffer: _Buffer
    at: Any


class _Loading:
    """Stands for a `jax.Array`, which cannot be written to, while its boxes are read."""

    def __init__(self, spec: Spec, sharding: Any, weak: bool) -> None:
        self.shape, self.dtype, self.sharding, self.weak = spec.shape, spec.dtype, sharding, weak
        if sharding is None:  # stays uncommitted, so that `jit` may move it to the other arguments
            boxes = {Box.whole(spec.shape): list(jax.device_put(np.int32(0)).devices())}
        else:
            boxes = _boxes(sharding, spec.shape)
        self.buffers = {
            box: _Buffer(box.shape, spec.dtype, devices, sharding is not None)
            for box, devices in boxes.items()
        }

    def finish(self) -> jax.Array:
        arrays = [array for buffer in self.buffers.values() for array in buffer.arrays]
        whole = arrays[0]
        if self.sharding is not None:
            kind = self.sharding.memory_kind
            arrays = [jax.device_put(a, a.sharding.with_memory_kind(kind)) for a in arrays]
            whole = jax.make_array_from_single_device_arrays(self.shape, self.sharding, arrays)
        if self.weak:  # only a Python number makes a weakly typed array
            weak = jax.numpy.full(self.shape, self.dtype.type().item())
            whole = jax.device_put(weak.at[...].set(np.asarray(whole)), self.sharding)
        return whole


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*at.indices(length)) for at, length in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _boxes(sharding: Any, shape: Shape) -> dict[Box, list[Any]]:
    """Each distinct box, with the devices that hold it."""
    boxes: dict[Box, list[Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        boxes.setdefault(_box(index, shape), []).append(device)
    return boxes


def _sharding(array: Any) -> Any:
    """The array's sharding over real devices, or None if it is not bound to any."""
    sharding = getattr(array, "sharding", None)
    if sharding is None or (isinstance(array, jax.Array) and not array.committed):
        return None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        if sharding.mesh.empty:
            return None
        if not hasattr(jax.sharding, "get_mesh"):
            raise TypeError(
                f"its mesh has no devices, and JAX {jax.__version__} cannot tell the current mesh; "
                "give it a sharding over a jax.sharding.Mesh"
            )
        mesh = jax.sharding.get_mesh()
        if mesh.shape != sharding.mesh.shape:
            raise TypeError("its mesh has no devices; make the call under jax.set_mesh")
        sharding = sharding.update(mesh=mesh)
    if not sharding.is_fully_addressable:
        raise TypeError(
            "a JAX array that spans several processes is not supported. Gather it first, with "
            "jax.experimental.multihost_utils.process_allgather, and let one process save"
        )
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise TypeError("its devices hold partial sums; reduce them first")
    return sharding


def _named(sharding: Any) -> NamedSharding | None:
    """Our word for a JAX sharding, with device ids for ranks."""
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return None
    names = sharding.mesh.axis_names
    if not names or not all(isinstance(name, str) for name in names):
        return None
    return NamedSharding(Mesh(sharding.mesh.device_ids, names), P(*sharding.spec))


class JaxKind(ArrayKind):
    """Takes a `jax.Array` or, as a model for one, a `jax.ShapeDtypeStruct`."""

    name = "jax"
    over_ranks = False
    mutable = False

    def accepts(self, array: Any) -> bool:
        return not _is_key(array)

    def spec(self, array: Any) -> Spec:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "an array inside jit, grad or vmap has no values; make the call outside"
            )
        return Spec(array.shape, array.dtype, _named(_sharding(array)))

    def parts(self, array: Any) -> list[Part]:
        if isinstance(array, _Loading):
            return [Part(box, buffer) for box, buffer in array.buffers.items()]
        if not self.has_data(array):
            return [Part(Box.whole(tuple(array.shape)), None)]
        shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        parts = (Part(_box(shard.index, array.shape), shard.data) for shard in shards)
        # On the host NumPy's view takes a shard's place, since a slice of that is no copy.
        return [Part(box, x if (view := self.view(x)) is None else view) for box, x in parts]

    def identity(self, array: Any) -> tuple[Hashable, ...]:
        return (id(array),)

    def has_data(self, array: Any) -> bool:
        if isinstance(array, jax.core.Tracer):
            return True  # `spec` says what is wrong with it
        return isinstance(array, jax.Array) and not array.is_deleted()

    def empty(self, spec: Spec, like: Any = None) -> _Loading:
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
            raise StateTreeError(
                f"JAX would cut an array {spec} to 32 bits. Turn on jax_enable_x64, or load it "
                "like a NumPy array."
            )
        alike = like is not None and tuple(like.shape) == spec.shape
        weak = alike and like.weak_type
        weak = weak and jax.dtypes.result_type(spec.dtype.type().item()) == spec.dtype
        return _Loading(spec, _sharding(like) if alike else None, weak)

    def writable(self, array: Any) -> _Loading:
        return self.empty(self.spec(array), array)

    def filled(self, array: _Loading) -> jax.Array:
        return array.finish()

    def view(self, data: Any) -> Array | None:
        if isinstance(data, np.ndarray):
            return data
        on_host = isinstance(data, jax.Array) and all(d.platform == "cpu" for d in data.devices())
        return np.asarray(data) if on_host else None

    def to_host(self, copies: Sequence[Copy]) -> None:
        with _enable_x64(True):
            for values, data in copies:
                # JAX keeps an array's host copy for as long as the array, so it is a copy's.
                copy(values, data if isinstance(data, np.ndarray) else np.asarray(data.copy()))

    def from_host(self, copies: Sequence[Copy]) -> None:
        for values, window in copies:
            # JAX may go on using the memory that it is given, which must not be a shared buffer.
            window.buffer.put(window.at, values if values.flags.owndata else values.copy())


def _is_key(obj: Any) -> bool:
    return isinstance(obj, jax.Array | jax.ShapeDtypeStruct) and jax.numpy.issubdtype(
        obj.dtype, jax.dtypes.prng_key
    )


def _open_key(key: Any) -> LiveObject:
    if isinstance(key, jax.Array):
        state = {"data": jax.random.key_data(key), "impl": str(jax.random.key_impl(key))}
    else:
        data = jax.eval_shape(jax.random.key_data, key)
        state = {"data": data.update(sharding=_sharding(key))}
    return LiveObject(state, {"class": _KEY, "type": _KEY}, _make_key)


def _make_key(state: dict[str, Any]) -> jax.Array:
    return jax.random.wrap_key_data(state["data"], impl=state["impl"])  # type: ignore[no-any-return]


_KEY = "jax.key"

KIND = JaxKind()
MAKERS = {_KEY: _make_key}
BRIDGES = (Bridge(_is_key, lambda key, _: _open_key(key)),)


def kind_of(cls: type[Any]) -> ArrayKind | None:
    ours = jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer, _Loading, _Buffer, _Window
    return KIND if issubclass(cls, ours) else None
