"""A DeepSpeed engine in a tree, against training that never stopped."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import statetree as st
from tests.bridges import flat_runs
from tests.bridges.deepspeed import runs
from tests.bridges.deepspeed.runs import Net
from tests.bridges.flat_runs import assert_same
from tests.ranks import Ranks, on_ranks

pytestmark = runs.INSTALLED

SETUPS = [(stage, dtype) for stage in (1, 2, 3) for dtype in runs.DTYPES]
FEW = [(1, "float32"), (3, "bfloat16")]
WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8}}
NUMBERS = itertools.count()
two, slow = Ranks(2), pytest.mark.integration


def save_all(rank, folder, setups):
    """Each setup after 3 steps, in both formats; and what it then goes on to."""
    found = {}
    for stage, dtype in setups:
        run, go_on = runs.reference(stage, dtype, scheduler=WARMUP)
        st.save(run, folder / f"{stage}-{dtype}")
        run.save_checkpoint(folder / f"own-{stage}-{dtype}")
        found[stage, dtype] = runs.masters(run), runs.weights(run.module), go_on()
    return found


def resume_all(rank, folder, truths, is_exact):
    for (stage, dtype), (masters, weights, (losses, last)) in truths.items():
        ours, own = f"{stage}-{dtype}", f"own-{stage}-{dtype}/global_step3"
        for into, source in ((stage, ours), (stage % 3 + 1, ours), (stage, own)):
            run = runs.moved(runs.engine(into, dtype, seed=1, scheduler=WARMUP))
            assert st.restore(run, folder / source) is run
            assert run.global_steps == 3
            assert_same(runs.masters(run), masters)
            assert_same(runs.weights(run.module), weights)
            found = runs.train(run, range(3, 6)), runs.weights(run.module)
            if is_exact and into == stage:
                assert_same(found, (losses, last), (ours, source))
            else:  # a step moves a weight by about 7e-3
                close = 1e-5 if dtype == "float32" else 2e-2
                torch.testing.assert_close(found, (losses, last), rtol=close, atol=close / 10)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    return folder, on_ranks(2, save_all, folder, SETUPS)[0]


def test_an_engine_saved_on_two_ranks_resumes_on_three(saved):
    folder, truths = saved
    on_ranks(3, resume_all, folder, {setup: truths[setup] for setup in FEW}, False)


@slow
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_each_stage_resumes_at_any_world_size_from_our_checkpoint_and_its_own(saved, count):
    # A mean over 1, 2 or 4 equal gradients is exact, and one over 3 is rounded.
    on_ranks(count, resume_all, *saved, count != 3)


@pytest.mark.parametrize(("stage", "dtype"), SETUPS)
def test_a_checkpoint_has_master_weights_and_moments_under_the_bare_names(saved, stage, dtype):
    folder, truths = saved
    ours = st.load(folder / f"{stage}-{dtype}")
    own = st.load(folder / f"own-{stage}-{dtype}" / "global_step3")
    masters, shapes = truths[stage, dtype][0], {n: p.shape for n, p in Net().named_parameters()}
    for tree in (ours, own):
        assert list(tree["model"]) == list(Net().state_dict())
        assert_same({name: tree["model"][name] for name in masters}, masters)
        assert tree["model"]["head.weight"] is tree["model"]["embed.weight"]
        assert {n: e["exp_avg_sq"].shape for n, e in tree["optim"]["state"].items()} == shapes
        assert (tree["global_steps"], tree["global_samples"]) == (3, 24)
    assert list(ours) == list(own)
    assert_same(dict(ours["optim"]["state"]), dict(own["optim"]["state"]))
    assert ours["optim"]["param_groups"] == own["optim"]["param_groups"]


def under_fsdp2(dtype, seed):
    model, mesh = Net(seed), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(getattr(torch, dtype)))
    return {"model": model, "optim": runs.adamw(model)}


def through_fsdp2(folder, setups):
    for stage, dtype in setups:
        run, go_on = runs.reference(stage, dtype)
        st.save(run, there := folder / f"{stage}-{dtype}")
        run.save_checkpoint(folder / "own", tag=there.name)
        losses, _ = go_on()
        for source in (folder / "own" / there.name, there):
            job = st.restore(under_fsdp2(dtype, 1), source, only=["model", "optim"])
            flat_runs.train(job, [3], runs.batch)
            assert runs.loss(job["model"], 4).item() == pytest.approx(losses[1], rel=1e-5)
        st.save(job | {"global_steps": 4}, back := folder / f"back-{stage}-{dtype}")
        again = runs.engine(stage, dtype, seed=2)
        with pytest.warns(UserWarning, match="lacks these counters.*: global_samples, skipped"):
            st.restore(again, back)
        assert runs.train(again, [4, 5]) == pytest.approx(losses[1:], rel=1e-5)
        assert again.global_steps == 6
        torch.testing.assert_close(runs.masters(again), runs.masters(run))


@two
def test_an_engine_goes_into_fsdp2_and_back(rank, folder):
    through_fsdp2(folder, FEW)


@slow
@two
def test_every_other_stage_and_dtype_goes_into_fsdp2_and_back(rank, folder):
    through_fsdp2(folder, [setup for setup in SETUPS if setup not in FEW])


def partly_frozen(seed):
    model = Net(seed)
    model.blocks[0].requires_grad_(False)
    model.norm.register_parameter("gain", nn.Parameter(torch.tensor(1.0 + seed)))  # 0-d
    model.norm.register_forward_hook(lambda module, _, out: out * module.gain)
    return model


def assert_resumes(folder, stage, dtype="bfloat16", make=Net, own=True, **options):
    """From our checkpoint and from DeepSpeed's `own`, bit for bit."""
    run, go_on = runs.reference(stage, dtype, model=make(0), **options)
    st.save_async({"engine": run}, ours := folder / str(next(NUMBERS))).result()
    run.save_checkpoint(folder / "own", tag=ours.name)
    truth = go_on()
    for source in (ours, {"engine": st.open(folder / "own" / ours.name)})[: 1 + own]:
        again = runs.engine(stage, dtype, model=make(1), **options)
        st.restore({"engine": again}, source)
        assert_same((runs.train(again, range(3, 6)), runs.weights(again.module)), truth)
    return run, again


@slow
@two
def test_frozen_and_0d_parameters_resume(rank, folder):
    for stage in (1, 2, 3):
        assert_resumes(folder, stage, make=partly_frozen)


@slow
@two
def test_the_options_that_move_partitions_resume(rank, folder):
    offload = {"offload_optimizer": {"device": "cpu"}}
    for stage, options in [
        (0, {"dtype": "float32"}),
        (1, {"data_types": {"grad_accum_dtype": "fp32"}}),  # another class of optimizer
        (2, {"zero": {"round_robin_gradients": True}}),
        (2, {"zero": {"parameter_alignment": True, "round_robin_gradients": True}}),
        (2, {"zero": {"elastic_checkpoint": True}}),
        (2, {"zero": offload, "zero_force_ds_cpu_optimizer": False}),
        (3, {"zero": {"sub_group_size": 30}}),
        (3, {"zero": offload | {"offload_param": {"device": "cpu"}}}),
        (3, {"gradient_accumulation_steps": 3}),
        (2, {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9)}),
        (3, {"optimizer": lambda model: torch.optim.Adagrad(model.parameters(), 0.01)}),
    ]:
        lenient = {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
        try:
            assert_resumes(folder, stage, **lenient | options)
        except Exception as error:
            error.add_note(f"Stage {stage} with {options}")
            raise


@slow
@two
def test_float16_resumes_with_its_loss_scale(rank, folder):
    runs.start().get_accelerator().is_fp16_supported = lambda: True  # slowly, on any CPU
    half = {"enabled": True, "initial_scale_power": 16, "hysteresis": 1, "loss_scale_window": 2}
    for stage in (2, 3):
        run, again = assert_resumes(folder, stage, "float32", fp16=half)
        assert 0 < run.skipped_steps == again.skipped_steps < 6
        assert vars(run.optimizer.loss_scaler) == vars(again.optimizer.loss_scaler)


@slow
@two
def test_deepspeeds_own_view_of_the_moments_follows_a_restore(rank, folder):
    get = runs.start().utils.safe_get_full_optimizer_state
    one_group = {"optimizer": lambda model: torch.optim.AdamW(model.parameters())}
    for stage in (1, 3):
        run, _ = runs.reference(stage, **one_group)
        st.save(run, path := folder / str(stage))
        again = st.restore(runs.engine(stage, seed=1, **one_group), path)
        saved = st.load(path)["optim"]["state"]
        for each in (run, again):
            for name, p in each.module.named_parameters():
                assert torch.equal(get(p, "exp_avg"), saved[name]["exp_avg"])


@slow
@two
def test_weights_alone_go_into_an_engine_and_outlast_its_next_step(rank, folder):
    for stage, dtype in SETUPS:
        fresh = runs.engine(stage, dtype, seed=5)
        start = {name: x.to(getattr(torch, dtype)) for name, x in Net(5).state_dict().items()}
        start["shift"] = fresh.module.shift
        run = st.restore(runs.engine(stage, dtype, seed=1), {"model": start}, only="model")
        assert runs.train(run, range(3)) == runs.train(fresh, range(3))


@slow
@two
def test_a_checkpoint_from_before_the_first_step_takes_the_moments_away(rank, folder):
    for stage in (2, 3):
        st.save(fresh := runs.engine(stage), folder / str(stage))
        run = st.restore(runs.moved(runs.engine(stage, seed=1)), folder / str(stage))
        assert runs.train(run, range(3)) == runs.train(fresh, range(3))


@two
def test_a_bare_module_is_saved_whole_and_its_restore_is_refused(rank, folder):
    for stage, dtype in [*FEW, (0, "bfloat16")]:
        run, go_on = runs.reference(stage, dtype)
        st.save({"model": run.module}, path := folder / f"{stage}-{dtype}")
        before, saved = runs.weights(run.module), st.load(path)["model"]
        assert_same({name: saved[name] for name in before}, before)
        with pytest.raises(st.MismatchError, match="DeepSpeed engine.*Restore the engine"):
            st.restore(run.module, Net(1).state_dict())
        if stage:
            with pytest.raises(st.MismatchError, match="DeepSpeed"):
                st.restore(run.module.blocks, Net(1).blocks.state_dict())
        assert_same(runs.weights(run.module), before)
        with pytest.raises(st.StateTreeError, match="DeepSpeed.*Put the engine in the tree"):
            st.save({"model": run.module, "optim": run.optimizer}, folder / "refused")
        with pytest.raises(st.StateTreeError, match="captured module.*DeepSpeed"):
            st.restore(st.capture(run.module), Net(1).state_dict())


@two
def test_the_empty_tensors_of_a_stage_3_state_dict_are_refused(rank, folder):
    run, _ = runs.reference(3)
    gc.unfreeze()  # the parameters are found through the collector
    st.save({"engine": run, "empty": torch.empty(0)}, folder / "empty")
    for weights in (run.module.state_dict(), dict(run.module.named_parameters())):
        with pytest.raises(TypeError, match="placeholder.*DeepSpeed.*put the engine"):
            st.save({"empty": torch.empty(0), "model": weights}, folder / "refused")


@two
def test_the_torch_optimizer_inside_an_engine_is_refused(rank, folder):
    for stage in (1, 3):
        run, _ = runs.reference(stage)
        with pytest.raises(st.StateTreeError, match="DeepSpeed.*Put the engine in the tree"):
            st.save({"model": run.module, "optim": run.basic_optimizer}, folder / "refused")


@two
def test_a_module_under_zero_init_is_filled_before_an_engine_has_it(rank, folder):
    st.save(Net(5), folder / "weights")
    with runs.start().zero.Init(config_dict_or_path=runs.config(3)):
        model = Net(1)
    assert model.embed.weight.numel() == 0
    st.restore(model, folder / "weights")
    assert runs.train(runs.engine(3, model=model), range(3)) == runs.train(
        runs.engine(3, seed=5), range(3)
    )


@slow
@two
def test_an_engine_without_an_optimizer_resumes(rank, folder):
    for stage in (0, 3):
        st.save(runs.engine(stage, "bfloat16", optimizer=None), path := folder / str(stage))
        truth = runs.loss(runs.engine(stage, "bfloat16", optimizer=None), 0)
        run = runs.engine(stage, "bfloat16", seed=1, optimizer=None)
        with torch.no_grad():
            assert runs.loss(run, 0) != truth
            assert runs.loss(st.restore(run, path), 0) == truth


class Failing:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if dist.get_rank() == 1:
            raise ValueError("only on rank 1")


@two
def test_no_rank_waits_for_weights_that_another_will_not_send(rank, folder):
    run = runs.engine(2)
    st.save({"first": Failing(), "engine": run}, folder / "ckpt")
    with pytest.raises(Exception, match="only on rank 1"):
        st.restore({"first": Failing(), "engine": run}, folder / "ckpt")
    if rank == 0:
        with pytest.raises(st.MismatchError, match="DeepSpeed.*on all of them"):
            st.restore({"engine": run}, folder / "ckpt", only="engine", collective=False)


@slow
@two
def test_a_checkpoint_that_does_not_fit_changes_nothing(rank, folder):
    for stage in (2, 3):
        run, go_on = runs.reference(stage, "bfloat16")
        truth = runs.reference(stage, "bfloat16")[1]()
        job = flat_runs.train(
            {"model": (model := Net(1)), "optim": runs.adamw(model)}, [0], runs.batch
        )
        job["optim"].state[model.norm.bias]["step"] += 1
        with pytest.raises(st.MismatchError, match="separate parameter groups"):
            st.restore(run, job)
        assert_same(go_on(), truth)


@two
def test_what_is_not_supported_is_refused_by_name(rank, folder):
    deepspeed = runs.start()
    with pytest.raises(st.StateTreeError, match="DeepSpeed with half precision but no ZeRO"):
        st.capture(runs.engine(0, "bfloat16"))
    run = runs.engine(2)
    run.module.norm.weight.data = run.module.norm.weight.data.clone()
    with pytest.raises(st.StateTreeError, match="DeepSpeed with parameters that were moved"):
        st.capture(run)
    run = runs.engine(3)
    del run.optimizer.fp16_groups
    with pytest.raises(st.StateTreeError, match=r"DeepSpeed 0\.\S+ does not keep.*fp16_groups"):
        st.capture(run)
    experts = deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
    run = runs.engine(0, model=experts)
    with pytest.raises(st.StateTreeError, match="DeepSpeed with expert parallelism"):
        st.capture(run)
    run.save_checkpoint(folder)
    with pytest.raises(st.StateTreeError, match="with expert parallelism"):
        st.open(folder / "global_step0")


@slow
@two
def test_more_of_the_engines_options_resume(rank, folder):
    assert_resumes(folder, 3, zero={"zero_hpz_partition_size": 2})
    assert_resumes(folder, 2, "float32", torch_autocast={"enabled": True, "dtype": "bfloat16"})
    half = {"enabled": True, "dtype": "float16"}  # DeepSpeed itself does not save its GradScaler
    assert_resumes(folder, 3, "float32", own=False, torch_autocast=half)
    assert_resumes(folder, 2, make=lambda seed: compiled(Net(seed)))


def compiled(model):
    model.blocks = torch.compile(model.blocks)
    return model


@slow
@two
def test_a_hub_model_goes_into_an_engine_and_out_to_the_hub(rank, folder):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=11, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    first, tokens = transformers.LlamaForCausalLM(config), runs.batch(0)[None]
    first.save_pretrained(folder / "hub")
    dist.barrier()
    for stage in (2, 3):
        run = runs.engine(stage, model=transformers.LlamaForCausalLM(config))
        st.restore(run, {"model": st.open(folder / "hub")}, only="model")
        output = run(tokens, labels=tokens)
        torch.testing.assert_close(output.logits, first(tokens).logits)
        run.backward(output.loss)
        run.step()
        st.save(run, path := folder / str(stage))
        if rank == 0:
            st.export(st.open(path)["model"], folder / f"out{stage}", to="huggingface")
        dist.barrier()
        out = transformers.AutoModelForCausalLM.from_pretrained(folder / f"out{stage}")
        with torch.no_grad():
            torch.testing.assert_close(out(tokens).logits, run(tokens).logits)


@slow
@two
def test_pipelines_and_moved_states_are_refused_by_name(rank, folder):
    deepspeed = runs.start()
    run, _ = runs.reference(2, "bfloat16")
    st.save(run, folder / "ckpt")
    truth = runs.masters(run)
    run.offload_states()
    with pytest.raises(st.StateTreeError, match="DeepSpeed with .*moved"):
        st.capture(run)
    run.reload_states()
    assert_same(runs.masters(st.restore(runs.moved(run), folder / "ckpt")), truth)
    layers = deepspeed.pipe.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2)
    run = runs.engine(0, model=layers)
    with pytest.raises(st.StateTreeError, match="DeepSpeed with pipeline parallelism"):
        st.capture(run)
