"""Which of an optimizer's state is elementwise: one value for each element of its parameter.

Such state is sharded, flattened and cast as its parameter is. Other state is "replicated", or
"local" if it belongs to one shard. A checkpoint records the role of each array.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from statetree.extend import Path, Spec, is_array, walk

Role = Literal["elementwise", "replicated", "local"]
Entry = Mapping[Any, Any]  # the state of one parameter

STEP = ("step",)
# torch.optim's scalars, which the shape of a 0-d parameter cannot tell from its moments.
SCALARS: set[Path] = {STEP, ("mu_product",), ("eta",), ("mu",)}
# In torch.optim these always have their parameter's shape. Elsewhere a name says nothing.
_MOMENTS = "exp_avg exp_avg_sq max_exp_avg_sq exp_inf momentum_buffer square_avg acc_delta ax sum"
MOMENTS: set[Path] = {(key,) for key in _MOMENTS.split()}


def is_elementwise(key: Path, shape: Sequence[int], parameter_shape: Sequence[int]) -> bool:
    """Whether the array at `key` of a parameter's state is elementwise, to judge by its shape."""
    is_scalar = key == STEP or (not shape and key[:1] in SCALARS)
    return tuple(shape) == tuple(parameter_shape) and not is_scalar


def elementwise_keys(entries: Iterable[tuple[Sequence[int], Entry]]) -> set[Path]:
    """The keys that are elementwise in all of `entries`, each given with its parameter's shape.

    A flat parameter's entry is cut up for all its members or for none, and any may be 0-d.
    """
    fits: dict[Path, bool] = dict.fromkeys(SCALARS, False)
    for shape, entry in entries:
        for key, leaf in walk(entry):
            if is_array(leaf):
                fits[key] = fits.get(key, True) and is_elementwise(key, leaf.shape, shape)
    return {key for key, fit in fits.items() if fit}


def shard_rule(spec: Spec) -> dict[str, Any] | None:
    """How a parameter is cut, as JSON. Parallel slices of one mesh, such as `mesh["dp"]` under
    tensor parallelism, give the same.
    """
    doc = spec.sharding.to_json() if spec.sharding else None
    if not doc or "mesh" not in doc:
        return doc
    return doc | {"mesh": {key: value for key, value in doc["mesh"].items() if key != "first"}}
