"""Other libraries' files: DCP, `torch.save`, safetensors, npz and Orbax. None is imported."""

from .detect import is_list_of_files, open_files, open_path
from .export import write
from .flat import name_parts
from .verify import verify

__all__ = ["is_list_of_files", "name_parts", "open_files", "open_path", "verify", "write"]
