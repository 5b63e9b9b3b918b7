import dataclasses

import numpy as np
import pytest
import torch

import statetree as st
from tests.ranks import free_port, on_ranks

RUNS = "jax_runs"
VALUES = np.arange(8 * 12, dtype=np.float32).reshape(8, 12)


def test_an_optax_run_goes_on_with_another_number_of_devices(launch):
    def run(r):
        halfway = r.train(r.initial(0, devices=2), 3)
        st.save(halfway, "ckpt")
        never_stopped = r.train(halfway, 3)
        for devices, tolerance in (2, 0), (4, 1e-6):
            state = st.restore(r.initial(1, devices), "ckpt")
            assert r.jax.tree.structure(state) == r.jax.tree.structure(halfway)
            moment = state["opt"][1].inner_state[0].mu["w"]
            assert moment.sharding == r.sharding((devices,), "x")
            state = r.train(state, 3)
            np.testing.assert_array_equal(
                *(r.jax.random.key_data(s["key"]) for s in (state, never_stopped))
            )
            got, wanted = (
                r.jax.tree.leaves((s["params"], s["opt"])) for s in (state, never_stopped)
            )
            for a, b in zip(got, wanted, strict=True):
                assert (a.dtype, a.weak_type) == (b.dtype, b.weak_type)
                np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)
        shapes = r.jax.eval_shape(lambda: r.initial(1, 2))
        state = r.train(st.load("ckpt", shapes), 3)
        np.testing.assert_allclose(state["params"]["w"], never_stopped["params"]["w"], atol=1e-6)

    launch(1, run)


def test_an_array_goes_from_any_sharding_to_any_other(launch):
    def run(r):
        jax = r.jax
        shardings = [
            r.sharding((4,), "x"),
            r.sharding((3,), None, "x"),
            r.sharding((2, 2), "y", "x"),
            r.sharding((2, 2), ("y", "x")),
            r.sharding((2, 2), "y"),
            r.sharding((4,)),
            jax.NamedSharding(jax.make_mesh((2, 2), ("a", "b")), jax.P("a", "b")),
            jax.sharding.SingleDeviceSharding(jax.devices()[2]),
        ]
        st.save([jax.device_put(VALUES + i, s) for i, s in enumerate(shardings)], "ckpt")
        saved = st.open("ckpt")
        assert saved[2].spec.sharding == st.NamedSharding(
            st.Mesh([[0, 1], [2, 3]], ("x", "y")), st.P("y", "x")
        )
        for sharding in shardings:
            like = [jax.ShapeDtypeStruct((8, 12), "float32", sharding=sharding)] * len(shardings)
            for i, array in enumerate(st.load("ckpt", like)):
                assert array.sharding == sharding
                for shard in array.addressable_shards:
                    np.testing.assert_array_equal(shard.data, VALUES[shard.index] + i)
        for i, array in enumerate(st.load("ckpt")):
            assert isinstance(array, jax.Array)
            np.testing.assert_array_equal(array, VALUES + i)
        np.testing.assert_array_equal(saved[3][2:5, 7], VALUES[2:5, 7] + 3)
        live = jax.device_put(VALUES, shardings[2])
        moved = st.restore(jax.device_put(0 * VALUES, shardings[1]), live)
        assert moved.sharding == shardings[1] and (np.asarray(moved) == VALUES).all()

    launch(1, run)


def test_jax_reads_what_pytorch_ranks_wrote_and_they_read_it_back(launch, tmp_path):
    def linear(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(12, 8, dtype=torch.bfloat16)

    def write(rank):
        st.save(torch.distributed.fsdp.fully_shard(linear(0)), tmp_path / "torch")

    def double(r):
        like = {"weight": r.sharding((2, 2), "x", "y"), "bias": r.sharding((4,), "x")}
        like = {
            name: r.jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=like[name])
            for name, leaf in st.open("torch").items()
        }
        params = st.load("torch", like)
        assert {shard.data.shape for shard in params["weight"].addressable_shards} == {(4, 6)}
        st.save(r.jax.tree.map(lambda x: 2 * x, params), "jax")

    def read(rank):
        model = st.restore(torch.distributed.fsdp.fully_shard(linear(1)), tmp_path / "jax")
        for name, value in linear(0).named_parameters():
            assert torch.equal(getattr(model, name).full_tensor(), 2 * value)

    on_ranks(3, write)
    launch(1, double)
    on_ranks(2, read)


def test_keys_and_odd_arrays_come_back_as_they_were(launch):
    def run(r):
        jax, jnp = r.jax, r.jnp

        def tree(n):
            keys = jax.random.split(jax.random.key(n), 4)
            large = jnp.arange(1 << 23, dtype="float32").reshape(2, -1) + n  # read block by block
            return {
                "keys": [
                    jax.random.key(n, impl="rbg"),
                    jax.device_put(keys, r.sharding((4,), "x")),
                ],
                "raw": jax.random.PRNGKey(n),
                "weak": [jnp.asarray(n + 0.5), jnp.full((3,), n + 0.5), jnp.asarray(n)],
                "typed": [
                    jnp.full(3, n, t) for t in "bool bfloat16 float8_e4m3fn complex64".split()
                ],
                "empty": jnp.zeros((0, 3)),
                "large": large,
            }

        st.save(saved := tree(1), "ckpt")
        target = tree(0)
        before = target["large"]
        for found in st.restore(target, "ckpt"), st.load("ckpt", tree(0)), st.load("ckpt"):
            for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(saved), strict=True):
                assert isinstance(a, jax.Array) and (a.shape, a.dtype) == (b.shape, b.dtype)
                assert (a == b).all()
        assert target["keys"][1].sharding.is_equivalent_to(saved["keys"][1].sharding, 1)
        assert [a.weak_type for a in target["weak"]] == [True] * 3
        assert before[0, 0] == 0

        zeros = jnp.zeros(3)  # one array often stands for several, since none can be written to
        st.save({"a": zeros + 1, "b": zeros + 2}, "two")
        found = st.restore({"a": zeros, "b": zeros}, "two")
        assert (found["a"][0], found["b"][0]) == (1, 2)
        assert st.restore({"a": zeros, "b": zeros}, "two", skip="b")["b"][0] == 0
        with pytest.raises(st.MismatchError, match="c"):
            st.restore({"a": zeros, "b": zeros, "c": zeros}, "two")

    launch(1, run)


def test_nodes_that_are_registered_with_jax_are_nodes(launch):
    def run(r):
        jax, jnp = r.jax, r.jnp

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass(frozen=True)
        class TrainState:
            params: dict
            apply: object = dataclasses.field(metadata={"static": True})

        @jax.tree_util.register_pytree_node_class
        class Pair:
            def __init__(self, *two):
                self.two = two

            def tree_flatten(self):
                return self.two, None

            @classmethod
            def tree_unflatten(cls, _, two):
                return cls(*two)

        def state(n):
            return TrainState({"pair": Pair(jnp.full(2, n), jnp.full(3, 2 * n))}, jnp.dot)

        st.save(state(1), "ckpt")
        found = st.restore(state(0), "ckpt")
        assert found.apply is jnp.dot
        assert [a.tolist() for a in found.params["pair"].two] == [[1, 1], [2, 2, 2]]
        assert st.open("ckpt")["params"]["pair"][1].shape == (3,)

    launch(1, run)


def test_a_background_save_outlives_donated_arrays(launch):
    def run(r):
        array = r.jax.device_put(VALUES, r.sharding((4,), "x")) + 0
        saving = st.save_async({"w": array}, "ckpt")
        r.jax.jit(lambda x: -x, donate_argnums=0)(array).block_until_ready()
        saving.result()
        return st.open("ckpt")["w"][...]

    np.testing.assert_array_equal(launch(1, run), VALUES)


def test_what_jax_cannot_store_or_hold_is_refused(launch):
    def run(r):
        jax, jnp = r.jax, r.jnp
        with pytest.raises(TypeError, match="w: .*inside jit"):
            jax.jit(lambda x: st.save({"w": x}, "ckpt"))(1.0)
        gone = jnp.ones(3)
        gone.delete()
        with pytest.raises(ValueError, match="w .*deleted or donated"):
            st.save({"w": gone}, "ckpt")
        with pytest.raises((TypeError, ValueError), match="w"):
            st.save({"w": jax.ShapeDtypeStruct((3,), "float32")}, "ckpt")
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
            st.save({"w": jnp.full(3, 1 << 40, "int64")}, "ckpt")
            assert st.load("ckpt")["w"].tolist() == [1 << 40] * 3
        with pytest.raises(st.StateTreeError, match="jax_enable_x64"):
            st.load("ckpt")

    launch(1, run)


def test_jax_in_several_processes_is_refused_unless_each_acts_alone(launch):
    address = f"127.0.0.1:{free_port()}"

    def run(r):
        jax, rank = r.jax, torch.distributed.get_rank()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        jax.distributed.initialize(
            address,
            2,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        spread = jax.make_array_from_callback((8, 12), r.sharding((8,), "x"), VALUES.__getitem__)
        with pytest.raises(TypeError, match="w: .*several processes"):
            st.save({"w": spread}, "ckpt")
        st.save({"w": jax.device_put(VALUES + rank, jax.local_devices()[1])}, f"own{rank}")
        with pytest.raises(TypeError, match="w: .*several processes"):
            st.restore({"w": spread}, f"own{rank}")
        np.testing.assert_array_equal(st.load(f"own{rank}")["w"], VALUES + rank)
        jax.distributed.shutdown()

    launch(2, run)
