"""Prints what a bug report needs to know of this machine. Fails if torch finds no GPU."""

import os
import platform
import resource
import subprocess
import sys


def driver():
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def main():
    try:
        import torch
    except ImportError as error:
        sys.exit(f"{sys.executable} cannot import torch ({error}). Choose one with PYTHON=.")
    if "--rehearse" not in sys.argv and not torch.cuda.is_available():
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "a CPU build"
        sys.exit(
            f"No GPU: torch {torch.__version__} ({build}) in {sys.executable} finds none.\n"
            "Choose another Python with PYTHON=, or run it all on the CPU with REHEARSE=1."
        )
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    names = [f"{card.name} ({card.total_memory >> 30} GiB)" for card in cards]
    gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "none"
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limit = "unlimited" if locked == resource.RLIM_INFINITY else f"{locked >> 10:,} KiB"
    print(f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}, NCCL {nccl}")
    print(f"GPU: {gpus or 'none'}; driver: {driver()}; locked memory: {limit}")


if __name__ == "__main__":
    main()
