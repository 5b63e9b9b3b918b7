"""A JAX job on two devices, which has the real Orbax write into the folder that it is given."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

LAYOUTS = {
    "ocdbt-2": {"use_ocdbt": True, "use_zarr3": False},
    "ocdbt-3": {"use_ocdbt": True, "use_zarr3": True},
    "files-2": {"use_ocdbt": False, "use_zarr3": False},
    "files-3": {"use_ocdbt": False, "use_zarr3": True},
}
INPUT = np.linspace(-1, 1, 12, dtype="float32").reshape(2, 6)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def params():
    """Flax's names and layout."""
    sizes = {"Dense_0": (6, 10), "Dense_1": (10, 5)}
    return {
        name: {"kernel": random(*size), "bias": random(size[1])} for name, size in sizes.items()
    }


def values():
    arrays = {"half": random(3).astype(ml_dtypes.bfloat16), "zeros": np.zeros((2, 2), "int8")}
    plain = {"step": 3, "lr": 0.5, "done": True, "name": "é", "none": None, "empty": {}}
    return arrays | plain | {"a.b/c": [1, np.arange(2)], "single": np.array(2.5)}


def main(folder):
    import jax
    import optax
    import orbax.checkpoint as ocp

    import statetree as st

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.sharding.PartitionSpec("d"))
    weights = jax.tree.map(lambda x: jax.device_put(x, rows if x.ndim > 1 else None), params())
    for name, layout in LAYOUTS.items():
        tree = values() | {"params": weights}
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)).save(folder / name, tree)

    def state(weights, seed):
        moments = jax.tree.map(lambda x: x + seed, optax.adam(0.1).init(weights))
        return {"params": weights, "opt": moments, "key": jax.random.key(seed), "by": {7: seed}}

    with ocp.CheckpointManager(folder / "run") as manager:
        args = ocp.args.StandardSave(state(weights, 1))
        manager.save(100, args=args, custom_metadata={"job": "a"})
    with ocp.CheckpointManager(folder / "items") as manager:
        large = ocp.args.StandardSave({"w": jax.device_put(random(2400, 1000), rows)})
        manager.save(1, args=ocp.args.Composite(state=large, config=ocp.args.JsonSave({"a": [1]})))

    first, second = weights.values()
    hidden = jax.numpy.tanh(INPUT @ first["kernel"] + first["bias"])
    np.save(folder / "output.npy", hidden @ second["kernel"] + second["bias"])

    restored = st.restore(state(jax.tree.map(lambda x: x * 0, weights), 2), folder / "run/100")
    same = jax.tree.map(lambda a, b: bool(np.all(a == b)), restored, state(weights, 1))
    (folder / "resumed").write_text(str(jax.tree.all(same)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
