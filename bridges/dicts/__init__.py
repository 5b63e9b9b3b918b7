"""What `bridges.plain`, `.fsdp1` and `.fsdp2` share: PyTorch's state dicts, in and out."""
