"""Tensors that NumPy cannot view are staged through host memory, a block at a time."""

import weakref

import torch

import statetree as st
from statetree.arrays import staging
from tests.trees import assert_same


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
