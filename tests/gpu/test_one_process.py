"""Tensors, streams and generators of devices, with no process group."""

import pytest
import torch

import statetree as st
from tests.gpu.training import assert_equal, describe
from tests.training import adam, assert_resumes, batch, mlp
from tests.trees import DTYPES, array_of


@pytest.fixture(params=["save", "save_async"])
def save(request):
    """Saves a tree, and calls `then` as soon as the tree may be changed again."""

    def save(tree, path, then=lambda: None):
        future = getattr(st, request.param)(tree, path)
        then()
        if future is not None:
            future.result()

    return save


def described(tree):
    return {name: describe(tensor) for name, tensor in tree.items()}


def on_the_host(tree):
    return {name: describe(tensor.cpu()) for name, tensor in tree.items()}


def assert_round_trips(make, save, path):
    """`make(seed)` gives a dict of tensors."""
    old = make(0)
    save(old, path)
    assert_equal(described(st.load(path)), on_the_host(old), "loaded")
    assert_equal(described(st.load(path, like=make(1))), described(old), "loaded like another")
    st.restore(new := make(1), path)
    assert_equal(described(new), described(old), "restored in place")


def keep_busy(device):
    """Queues some 0.2 s of work, so that what is queued next has not run when a save begins."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(400_000_000)


def test_tensors_of_every_dtype_round_trip_and_keep_their_device(device, save, path):
    def make(seed):
        return {
            f"{dtype} {shape}": array_of(dtype, shape, seed, True).to(device)
            for dtype in DTYPES
            for shape in [(), (0,), (30, 7)]
            if hasattr(torch, dtype)
        }

    assert_round_trips(make, save, path)


def test_views_and_tensors_larger_than_any_buffer_round_trip(device, save, path):
    side = 9001 if device.type == "cuda" else 301

    def make(seed):
        torch.manual_seed(seed)
        images = torch.randn(4, 3, 5, 7, device=device)
        return {
            "large": torch.randn(side, side, device=device),
            "transposed": torch.randn(side // 3, side // 2, device=device).t(),
            "sliced": torch.randn(50, 60, device=device)[3::2, 5:40:3],
            "unaligned": torch.randn(101, device=device).bfloat16()[1:],
            "channels last": images.to(memory_format=torch.channels_last),
            "conjugated": torch.randn(9, 5, dtype=torch.complex64, device=device).conj(),
            "on the host": torch.randn(7),
        }

    assert_round_trips(make, save, path)


def test_a_save_sees_the_work_queued_on_a_side_stream_and_none_after(device, save, tmp_path):
    module = torch.get_device_module(device)
    with module.stream(module.Stream()):
        tensor = torch.zeros(1024, 1024, device=device)
        tree = {"tensor": tensor, "view": tensor.t()[:100], "number": tensor[0, 0]}
        for i in (1, 2, 3):  # the first may be too slow to overtake anything
            keep_busy(device)
            tensor.fill_(i)
            save(tree, tmp_path / str(i), then=tensor.zero_)
    for i in (1, 2, 3):
        found = {name: x.unique().tolist() for name, x in st.load(tmp_path / str(i)).items()}
        assert found == dict.fromkeys(tree, [i])


def test_a_restore_comes_after_the_work_queued_on_a_side_stream(device, path):
    st.save(torch.ones(1024, 1024), path)
    module = torch.get_device_module(device)
    with module.stream(module.Stream()):
        tensor = torch.zeros(1024, 1024, device=device)
        for _ in range(3):
            keep_busy(device)
            tensor.fill_(7)
            st.restore(tensor, path)
            assert tensor.cpu().unique().tolist() == [1]


def test_background_saves_in_a_row_each_keep_their_own_values(device, tmp_path):
    tree = {"weight": torch.zeros(2048, 2048, device=device), "host": torch.zeros(3)}
    futures = []
    for i in (1, 2, 3):
        keep_busy(device)
        for tensor in tree.values():
            tensor.add_(1)
        futures.append(st.save_async(tree, tmp_path / str(i)))
    tree["weight"].zero_()
    for i, future in enumerate(futures, 1):
        future.result()
        assert all(tensor.eq(i).all() for tensor in st.load(tmp_path / str(i)).values())


@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_training_resumes_with_the_saved_options(device, option, path):
    if option == "capturable" and device.type == "cpu":
        pytest.skip("only a GPU captures graphs")
    assert_resumes(
        lambda: adam(mlp().to(device), **{option: True}),
        path,
        into=lambda: adam(mlp().to(device)),
        loss=lambda state, step: state["model"](batch(step).to(device)).square().mean(),
    )


def test_work_queued_on_two_devices_is_saved_and_each_gets_its_own(two_devices, save, tmp_path):
    module = torch.get_device_module(two_devices[1])
    # On its default stream, a copy from the second device would wait without being told to.
    side = torch.cuda.Stream(two_devices[1]) if module is torch.cuda else module.Stream()
    with module.stream(side):
        module.set_device(two_devices[0])
        tensors = [torch.zeros(1024, 1024, device=device) for device in two_devices]
        for i in (1, 2, 3):
            keep_busy(two_devices[1])
            tensors[0].fill_(i)
            tensors[1].fill_(-i)
            save(tensors, tmp_path / str(i), then=tensors[1].zero_)
    for i in (1, 2, 3):
        found = st.restore([torch.zeros_like(x) for x in tensors], tmp_path / str(i))
        assert [x.device for x in found] == two_devices
        assert [x.cpu().unique().tolist() for x in found] == [[i], [-i]]


def assert_generators_come_back(devices, save, path):
    """Both the global generator of each device and one of the program's own."""

    def seeded(seed):
        torch.manual_seed(seed)
        return {"rng": st.RNG(), "own": [torch.Generator(x).manual_seed(seed) for x in devices]}

    def draw(tree):
        pairs = zip(devices * 2, [None] * len(devices) + tree["own"], strict=True)
        return [torch.rand(5, device=device, generator=own).tolist() for device, own in pairs]

    draw(tree := seeded(0))
    torch.rand(9, device=devices[-1])  # so that no two global generators are in one state
    save(tree, path)
    expected = draw(tree)
    assert draw(st.restore(seeded(1), path)) == expected


def test_the_generator_of_the_device_comes_back(device, save, path):
    assert_generators_come_back([device], save, path)


def test_the_generators_of_two_devices_come_back(two_devices, save, path):
    assert_generators_come_back(two_devices, save, path)
