"""Tensors that NumPy cannot view are staged through host memory, a block at a time."""

import weakref

import pytest
import torch

import statetree as st
from statetree.arrays import staging
from tests.training import adam, assert_resumes, batch, mlp
from tests.trees import DTYPES, array_of, assert_same

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_staging_holds_no_more_than_the_limit(path, monkeypatch):
    """A conjugated tensor has no view, so it takes the path of a device's, on a CPU."""
    st.save(old := torch.randn(1000, 1000, dtype=torch.complex64).conj(), path)
    made, peaks, empty = [], [], staging.empty

    def watched(specs, data):
        made.extend(map(weakref.ref, arrays := empty(specs, data)))
        peaks.append(sum(x.nbytes for ref in list(made) if (x := ref()) is not None))
        return arrays

    monkeypatch.setattr(staging, "empty", watched)
    monkeypatch.setattr(staging, "BATCH", 1 << 20)
    assert_same(st.restore(torch.zeros_like(old).t().conj(), path, memory=4 << 20), old)
    assert len(peaks) >= 8 and max(peaks) <= 4 << 20


@cuda
def test_device_tensors_of_every_dtype_round_trip_and_keep_their_device(path):
    old = [array_of(dtype, shape, 0, True) for dtype in DTYPES for shape in [(), (0,), (30, 7)]]
    old.append(torch.randn(3000, 3000).t())
    st.save([tensor.cuda() for tensor in old], path)
    assert_same(st.load(path), old)
    like = [torch.empty_like(tensor, device="cuda") for tensor in old]
    for found in (st.load(path, like=like), st.restore(like, path)):
        assert all(tensor.is_cuda for tensor in found)
        assert_same(found, old)


@cuda
def test_work_queued_on_a_side_stream_is_saved(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(4000, 4000, device="cuda")
        for _ in range(200):
            tensor += 1
        st.save(tensor, path)
    assert st.load(path).eq(200).all()


@cuda
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=repr)
def test_training_on_a_device_resumes_with_the_saved_options(options, path):
    assert_resumes(
        lambda: adam(mlp().cuda(), **options),
        path,
        into=lambda: adam(mlp().cuda()),
        loss=lambda state, step: state["model"](batch(step).cuda()).square().mean(),
    )
