"""Other libraries' files, such as DCP's and `torch.save`'s. None of those is imported."""

from .detect import is_list_of_files, open_files, open_path
from .export import write
from .flat import name_parts
from .verify import verify

__all__ = ["is_list_of_files", "name_parts", "open_files", "open_path", "verify", "write"]
