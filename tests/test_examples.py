"""The examples that the README names run as they are."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, folder, **environ):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, cwd=folder, env=os.environ | environ, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_quickstart_goes_on_where_it_stopped(tmp_path):
    outputs = [run("quickstart.py", tmp_path) for _ in range(2)]
    first, second = (re.match(r"step (\d+), loss (\S+)", text).groups() for text in outputs)
    assert (first[0], second[0]) == ("10", "20")
    assert float(second[1]) < float(first[1])


@pytest.mark.soak
def test_the_demo_resumes_without_the_model_hub(tmp_path):
    output = run("demo.py", tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "random weights" in output and "The curves agree" in output
