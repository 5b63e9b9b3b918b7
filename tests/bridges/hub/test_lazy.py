"""Lazy tensors give what real ones do, for all that transformers' rules do to a weight."""

import pytest
import torch

import statetree as st
from statetree.bridges.pytorch.hub.lazy import LazyTensor

EDITS = {
    "chunk": lambda x: torch.chunk(x, 4, dim=-1),
    "split": lambda x: torch.split(x, [1, 0, 3], dim=0),
    "unbind": lambda x: [part.contiguous() for part in x.unbind(1)],
    "stack": lambda x: [torch.stack([x, x[:, :, :].float()], dim=-1)],
    "cat": lambda x: [torch.cat([x[:, -1:], x[:, ::2], torch.ones(4, 1, 6)], dim=1)],
    "rope": lambda x: [x.view(2, 2, 3, 6).transpose(1, 2).reshape(12, 6)],
    "permute": lambda x: [x.permute(2, 0, 1).contiguous().flatten(1).T],
    "squeeze": lambda x: [x[:1, :1].squeeze(1), x[-1].t().unsqueeze(0), x.unflatten(0, (-1, 2))],
    "index": lambda x: [x[:, [0, 2, -1]].flatten(0, 1)],
    "pad": lambda x: [torch.cat([x, x.new_zeros(2, 3, 6)])[:5].to(torch.float16)],
}


@pytest.fixture
def saved(path):
    st.save({"x": (x := torch.randn(4, 3, 6).bfloat16())}, path)
    return x, st.open(path)["x"]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_reads_nothing_and_gives_torchs_values(saved, name, monkeypatch):
    x, leaf = saved
    with monkeypatch.context() as patch:
        for method in ("read", "take", "jobs"):
            patch.setattr(type(leaf), method, None)
        results = EDITS[name](LazyTensor(leaf))
    for lazy, real in zip(results, EDITS[name](x), strict=True):
        found = lazy.array.to_torch()
        assert found.dtype == real.dtype and torch.equal(found, real)


@pytest.mark.parametrize(
    "edit", [torch.exp, lambda x: x.view(torch.int16), lambda x: x.zero_(), lambda x: x[[0], [1]]]
)
def test_any_other_operation_is_refused(saved, edit):
    with pytest.raises(NotImplementedError, match="lazy array"):
        edit(LazyTensor(saved[1]))
