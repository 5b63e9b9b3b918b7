"""Plain values as JSON."""

import sys

import pytest
import torch

from statetree.tree import codec
from statetree.tree.nodes import children


def test_torchs_values_pass_through_a_process_without_torch(monkeypatch):
    values = [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), {torch.int8: 1}]
    doc = codec.encode(values)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        read = codec.decode(doc)
        assert repr(read[0]) == "torch.bfloat16" and children(read[0]) is None
        assert read == codec.decode(doc)
        again = codec.encode(read)
    assert codec.decode(again) == values


@pytest.mark.parametrize("base", [int, float, str, bytes, list, tuple, set])
def test_a_subclass_of_a_plain_type_is_refused_since_it_would_lose_its_class(base):
    with pytest.raises(TypeError, match="a is a Own"):
        codec.encode({"a": type("Own", (base,), {})()})
