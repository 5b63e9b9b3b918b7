"""Run finetune.py on 2 ranks, then 3, then in one process, beside a run that never stops."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from huggingface_hub import hf_hub_download

import statetree as st

SCRIPT = Path(__file__).with_name("finetune.py")
MODEL = "distilbert/distilgpt2"
TOLERANCE = 1e-3  # rank counts sum in different orders


def fetch_model() -> bool:
    try:
        for file in ("config.json", "model.safetensors", "tokenizer.json"):
            hf_hub_download(MODEL, file)
    except Exception as error:  # the hub's client raises many kinds
        print(f"{MODEL} cannot be fetched ({type(error).__name__}).")
        print("Using its architecture with random weights instead.")
        return False
    return True


def train(ranks: int, *arguments: str) -> dict[int, float]:
    """The loss at each step."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    print(f"{ranks} x {SCRIPT.name}", *arguments, flush=True)
    command = [sys.executable, *(torchrun if ranks > 1 else []), str(SCRIPT), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+) loss (\S+)", done.stdout)}


def compare(truth: dict[int, float], resumed: dict[str, dict[int, float]]) -> None:
    print(f"\nstep{'never stopped':>16}", *(f"{name:>12}" for name in resumed))
    for step, loss in truth.items():
        cells = (
            f"{curve[step]:12.6f}" if step in curve else " " * 12 for curve in resumed.values()
        )
        print(f"{step:4}{loss:16.6f}", *cells)
    joined = {step: loss for curve in resumed.values() for step, loss in curve.items()}
    gap = np.max([abs(joined[step] - loss) for step, loss in truth.items()])
    if not gap <= TOLERANCE:
        sys.exit(f"The curves part, by {gap:.1e}.")
    print(f"The curves agree to {gap:.1e}.")


def look_inside(path: str) -> None:
    name = "transformer.h.0.mlp.c_fc.weight"
    rows = st.open(path)["optim"]["state"][name]["exp_avg"][10:20]
    plain = zarr.open_group(f"{path}/arrays", mode="r")[f"optim/state/{name}/exp_avg"][10:20]
    np.testing.assert_array_equal(rows, plain)
    with np.printoptions(precision=2, edgeitems=2, threshold=0):
        print(f"\nRows 10 to 19 of Adam's first moment of {name}, from st.open:\n{rows}")
        print(f"And from plain zarr:\n{plain}")


def main(folder: str) -> None:
    flags = [] if fetch_model() else ["--random"]
    truth = train(2, "--until", "12", *flags)
    first, second = f"{folder}/4", f"{folder}/8"
    resumed = {
        "2 ranks": train(2, "--until", "4", "--save", first, *flags),
        "3 ranks": train(3, "--resume", first, "--until", "8", "--save", second, *flags),
        "1 process": train(1, "--resume", second, "--until", "12", *flags),
    }
    compare(truth, resumed)
    look_inside(second)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
