"""All that a bridge uses of the core. The bundled ones import nothing else of it.

A bridge implements `ArrayKind` for a framework's arrays, `Bridge` and `Live` for its live objects,
or `Source` for its files. These names are not yet public: they may change in any release.
"""

from .arrays.checksums import checksums, compared_data
from .arrays.coding import Coded, CodedPiece, Coding
from .arrays.jobs import BLOCK, MEMORY, Job, require_wanted, run_jobs
from .arrays.kinds import ArrayKind, Copy, Part, Survey, require_kind
from .arrays.lazy import EditedArray, InlineArray, LazyArray, lazily
from .arrays.local import (
    LocalArray,
    as_local,
    as_source,
    empty_like,
    has_data,
    identity,
    is_array,
    local,
)
from .arrays.source import Array, Source, as_boxes, copy, overflowed, same_values, span_jobs
from .arrays.staging import from_host, host_values
from .errors import CorruptError, Damaged, MismatchError, StateTreeError
from .format.manifest import MANIFEST, generation_of
from .interrupts import Undo, cached_property, guarded, start_thread
from .live.capture import capture
from .live.objects import is_plain_object, object_state
from .live.protocol import Bridge, Conversion, Live, LiveModel, Owners, SelfMatching, Upgrades
from .live.registry import CLASSES, LiveObject, bridge_of, in_place, needs_extra
from .progress import Progress
from .ranks.call import Call
from .ranks.world import TIMEOUT, World, find_world
from .restoring.match import Allocate, Matcher
from .restoring.match_arrays import fill_made
from .restoring.match_ranks import dp_keys, own_value
from .restoring.open import resolve
from .restoring.reads import fill_array
from .restoring.restore import Excerpt, load, restore
from .restoring.steps import ABSENT, Done, Keep, Node, Step, Steps
from .saving.background import join_background_save
from .saving.save import Request, begin, save_now
from .saving.save_async import save_later
from .sharding.box import Box, Shape, blocks, ceil_div, cover_fault, unflatten
from .sharding.mesh import Mesh, P
from .sharding.ranks import ByRank, PerRank, rank_text
from .sharding.shardings import BoxSharding, FlatSharding, NamedSharding, Sharding
from .sharding.spec import ML_DTYPES, DType, Shard, Spec, as_dtype, can_cast, dtype_name, is_float
from .storage.commit import Transaction, find_markers
from .storage.disk import fsync
from .storage.drivers import wait
from .storage.folder import Folder, PathLike, locate
from .storage.local import LocalFolder
from .tree.classes import EnumValue, attributes
from .tree.codec import MALFORMED, decode, encode, ungroup
from .tree.flat_optimizers import flatten_optimizer, is_flat_optimizer, nest_optimizer
from .tree.nodes import (
    MAX_DEPTH,
    Root,
    children,
    fold,
    is_keyed,
    is_stateful,
    rebuild,
    transform,
    unwrap,
    walk,
)
from .tree.opaque import Opaque
from .tree.outline import describe
from .tree.paths import Path, Selection, first_few, shown, text
from .tree.plain import is_long
from .tree.states import (
    UNITED,
    Group,
    Member,
    ModelState,
    ObjectState,
    OptimizerState,
    State,
    versioned,
)
from .tree.values import Doc, TorchValue, dumps
from .tree.wrappers import WRAPPERS, is_wrapped, match_keys, match_versions, without_wrappers
