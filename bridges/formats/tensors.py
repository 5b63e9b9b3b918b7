"""The allow-list for torch's tensors: how each kind is pickled, and the lazy array for it."""

from collections.abc import Callable, Hashable
from math import prod
from typing import Any

from statetree.extend import (
    Box,
    CodedPiece,
    Coding,
    Damaged,
    DType,
    Mesh,
    Shape,
    Spec,
    as_dtype,
    dtype_name,
)

from ..layouts import LOW_BIT_CLASSES, Split, c_strides, named_sharding, partial_dtensor
from .arrays import Foreign, LowBit, Pieces, Reshaped, Storage, Strided
from .pickles import STORAGE, Reader, Record, Unreadable, name_of
from .pickling import Call

_STORAGES = {
    "bool": "torch.BoolStorage",
    "uint8": "torch.ByteStorage",
    "int8": "torch.CharStorage",
    "int16": "torch.ShortStorage",
    "int32": "torch.IntStorage",
    "int64": "torch.LongStorage",
    "float16": "torch.HalfStorage",
    "bfloat16": "torch.BFloat16Storage",
    "float32": "torch.FloatStorage",
    "float64": "torch.DoubleStorage",
    "complex64": "torch.ComplexFloatStorage",
    "complex128": "torch.ComplexDoubleStorage",
}
_UNTYPED = "torch.storage.UntypedStorage"
_DTYPES = {storage: dtype for dtype, storage in _STORAGES.items()} | {_UNTYPED: "uint8"}
_REBUILD = "torch._utils._rebuild_"


class TensorReader(Reader):
    """Reads one file's pickle. `storage` finds the bytes that the pickle knows by a key."""

    def __init__(self, where: object, storage: Callable[[str], Storage | None]) -> None:
        super().__init__(where, _TENSORS)
        self.storage = storage
        self.views: dict[Hashable, Strided] = {}  # equal views are one leaf, so that ties stay

    def array(self, record: Any) -> Foreign:
        """A tensor inside another. If it is opaque, so is the outer one."""
        found = self(record)
        if not isinstance(found, Foreign):
            raise Unreadable(found.name, found.why)
        return found


def pickled(spec: Spec, key: str) -> Call:
    """How torch pickles a contiguous tensor that is all of the storage `key`."""
    name = dtype_name(spec.dtype)
    kind, count = (_STORAGES[name], spec.size) if name in _STORAGES else (_UNTYPED, spec.nbytes)
    storage = Call(STORAGE, ("storage", Call(kind), key, "cpu", count))
    hooks = Call("collections.OrderedDict", ())
    args = storage, 0, spec.shape, c_strides(spec.shape), False, hooks
    if name in _STORAGES:
        return Call(f"{_REBUILD}tensor_v2", args)
    return Call(f"{_REBUILD}tensor_v3", (*args, Call(f"torch.{name}")))


def dtype_of(constant: Any) -> DType:
    """The dtype that a pickled torch dtype, or class of storages, stands for."""
    name = name_of(constant).replace("torch.cuda.", "torch.")
    try:
        return as_dtype(_DTYPES.get(name, name))
    except TypeError:
        raise Unreadable("tensor", f"NumPy has no dtype for {name}") from None


def item_size(storage: Any) -> int:
    """The bytes to an element of a class of storages, the quantized ones included."""
    name = name_of(storage)
    return (4 if "32" in name else 1) if ".Q" in name else dtype_of(storage).itemsize


def shape_of(size: Any) -> Shape:
    return tuple(map(int, size.args[0] if isinstance(size, Record) else size))


def _tensor(read: TensorReader, record: Record) -> Strided:
    saved, offset, size, strides, *rest = record.args
    _, kind, key, _, _, *view = saved.args
    dtype = dtype_of(rest.pop(2) if record.name.endswith("v3") else kind)
    offset += view[0][1] if view and view[0] else 0
    flags = frozenset(flag for flag, on in dict(*rest[2:3]).items() if on)
    spec, strides = Spec(shape_of(size), dtype), shape_of(strides)
    if (storage := read.storage(key)) is None:
        raise Damaged("the bytes of a tensor are missing")
    if not (spec.shape or storage.size):  # before torch 0.4, an empty tensor had no axes
        spec, strides = Spec((0,), dtype), (1,)
    tensor = Strided(spec, storage, offset, strides, flags)
    return read.views.setdefault((key, spec, offset, strides, flags), tensor)


def _subclass(read: TensorReader, record: Record) -> Any:
    rebuild, kind, args, state = record.args
    name = name_of(kind)
    last = name.rpartition(".")[2]
    if name in ("torch.Tensor", "torch.nn.parameter.Parameter"):  # it only had attributes
        return read(rebuild(*args))
    if name.startswith("torch.distributed.") and last == "ShardedTensor":
        return _sharded(read, *state[:3])
    if name.startswith("torch.distributed.") and last == "DTensor":
        record.state = state
        return _dtensor(read, Spec(shape_of(args[2]), dtype_of(args[1])), record.fields)
    if name.startswith("torchao.") and last in LOW_BIT_CLASSES:
        return _low_bit(
            read, Spec(shape_of(args[2]), dtype_of(args[1])), LOW_BIT_CLASSES[last], state
        )
    raise Unreadable(name)


def _sharded(read: TensorReader, shards: list[Record], whole: Record, group: Record) -> Pieces:
    spec = Spec(
        shape_of(whole.fields["size"]), dtype_of(whole.fields["tensor_properties"].state[0])
    )
    pieces = []
    for shard in shards:
        array = read.array(shard.fields["tensor"])
        offset = shape_of(shard.fields["metadata"].fields["shard_offsets"])
        pieces.append((Box(offset, array.shape), array))
    return Pieces(spec, pieces, (group.fields["global_rank"], group.fields["global_world_size"]))


def _dtensor(read: TensorReader, spec: Spec, fields: dict[str, Any]) -> Any:
    layout = fields["_spec"].fields
    saved = layout["mesh"].fields
    sizes, place = _mesh_shape(saved), saved["_coordinate_on_dim"]
    if place is None:  # this rank is not on the mesh
        return Pieces(spec, [])
    placements = [(name_of(each).rpartition(".")[2], each.fields) for each in layout["placements"]]
    if any(name.endswith("Partial") for name, _ in placements):
        local = read.array(fields["_local_tensor"])
        if stored := partial_dtensor(local, spec.shape, sizes, placements):
            return stored
    axes = tuple(map(str, range(len(sizes))))
    mesh = Mesh.from_json({"axes": axes, "shape": sizes, "first": 0, "strides": c_strides(sizes)})
    sharding = named_sharding(mesh, list(map(_split, layout["placements"])), len(spec.shape))
    if sharding is None:
        raise Unreadable("DTensor", "its placement is _StridedShard")
    (rank,) = mesh.at(dict(zip(axes, place, strict=True)))
    piece = sharding.regions(spec.shape, rank)[0], read.array(fields["_local_tensor"])
    saver = saved.get("_rank")
    if saver is None and "_layout" not in saved:  # the tensor of ranks says who stands at `place`
        saver = int(read.array(saved["mesh"])[tuple(place)])
    pieces = Pieces(spec, [piece], None if saver is None else (saver, prod(sizes)))
    pieces.placed = sharding
    return pieces


def _split(placement: Record) -> Split:
    kind = name_of(placement).rpartition(".")[2]
    if kind not in ("Replicate", "Shard", "_StridedShard"):
        raise Unreadable("DTensor", f"its placement is {kind}")
    fields = placement.fields
    return None if kind == "Replicate" else (fields["dim"], fields.get("split_factor", 1))


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" not in mesh:  # older versions of torch keep a tensor of ranks
        return shape_of(mesh["mesh"].args[2])
    layout = mesh["_layout"].fields
    axes = (
        [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    )
    return tuple(axis if isinstance(axis, int) else prod(axis) for axis in axes)


def _low_bit(read: TensorReader, spec: Spec, bits: int, fields: dict[str, Any]) -> LowBit:
    codes, scales = read.array(fields["codes"]), read.array(fields["scale"])
    table = read.array(fields["qmap"])[...].astype("<f4").tobytes() if "qmap" in fields else None
    coding = Coding(bits, spec.size // scales.size, table)
    piece = CodedPiece(Box.whole(spec.shape), coding, Reshaped(codes, (codes.size,)), scales)
    return LowBit(spec, piece, (codes, scales))


def _refused(name: str, why: str) -> Callable[[Reader, Record], Any]:
    def build(*_: Any) -> Any:
        raise Unreadable(name, why)

    return build


_TENSORS: dict[str, Callable[[Any, Record], Any]] = {
    f"{_REBUILD}tensor": _tensor,
    f"{_REBUILD}tensor_v2": _tensor,
    f"{_REBUILD}tensor_v3": _tensor,
    f"{_REBUILD}parameter": lambda read, record: read(record.args[0]),
    f"{_REBUILD}parameter_with_state": lambda read, record: read(record.args[0]),
    "torch.nn.parameter.Parameter": lambda read, record: read((record.args or record.state)[0]),
    f"{_REBUILD}device_tensor_from_cpu_tensor": lambda read, record: read(record.args[0]),
    f"{_REBUILD}meta_tensor_no_storage": _refused("tensor", "it was saved from the meta device"),
    f"{_REBUILD}sparse_tensor": _refused("tensor", "it is sparse"),
    f"{_REBUILD}qtensor": _refused("tensor", "it is quantized"),
    "torch._tensor._rebuild_from_type_v2": _subclass,
    # Before torch 1.13 a ShardedTensor was pickled as any object is.
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor": lambda read, record: _sharded(
        read, *record.state[:3]
    ),
}
