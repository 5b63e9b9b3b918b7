"""What the tests use that an old torch, or a library that fits it, lacks."""

import pytest
import torch


def needs(present, feature):
    """Marks a test as skipped unless the feature is present."""
    return pytest.mark.skipif(not present, reason=f"needs {feature}")


def torch_from(version):
    """For a change in behaviour, which no attribute reveals."""
    return torch.__version__ >= version
