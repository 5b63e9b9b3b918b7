"""JAX on four CPU devices. Importing this starts no backend, so the host may still fork."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.01, 10), eps=1e-3),
)


def sharding(shape, *spec):
    """Over the first devices, arranged in `shape`, with axes named "x" and "y"."""
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return NamedSharding(jax.sharding.Mesh(devices, ("x", "y")[: len(shape)]), P(*spec))


def initial(seed, devices):
    key, sub = jax.random.split(jax.random.key(seed))
    params = {"w": jax.random.normal(sub, (8, 4)), "b": jnp.zeros(4)}
    params = jax.device_put(params, sharding((devices,), "x"))
    return {"params": params, "opt": OPTIMIZER.init(params), "key": key}


@jax.jit
def step(state):
    key, sub = jax.random.split(state["key"])
    x = jax.random.normal(sub, (6, 8))
    grads = jax.grad(lambda p: jnp.square(x @ p["w"] + p["b"] - 1).mean())(state["params"])
    updates, opt = OPTIMIZER.update(grads, state["opt"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt, "key": key}


def train(state, steps):
    for _ in range(steps):
        state = step(state)
    return state
