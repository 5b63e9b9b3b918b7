"""The jobs of docs/clusters.md, taken from that page, survive being stopped."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.slurm import cluster
from tests.test_elastic import EXAMPLE, job  # noqa: F401

PAGE = (Path(__file__).parent.parent / "docs/clusters.md").read_text()
pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1]


def stops_with_all_saved(job):  # noqa: F811
    """The next start takes up the very step at which the last one stopped."""
    step = job.resumes(ranks=2)
    before = job.log.read_text().rpartition("starting at step")[0]
    assert step == int(re.findall(r"^step (\d+) loss", before, re.M)[-1])


def test_the_slurm_script_survives_a_requeue_and_the_time_limit(job, tmp_path):  # noqa: F811
    job, script = job(steps=600), tmp_path / "job.sh"
    script.write_text(block("sh"))
    job.log.touch()
    with cluster() as slurm:

        def state():
            return slurm("squeue", "--noheader", "--states=all", "--format=%T", "--job", number)

        def start_again():
            while state() != "PENDING":
                assert state() in ("RUNNING", "COMPLETING", "PENDING"), job.log.read_text()[-3000:]
                time.sleep(0.2)
            slurm("scontrol", "update", f"JobId={number}", "StartTime=now")

        options = ["--parsable", "--ntasks-per-node=1", f"--output={job.log}"]
        program = [sys.executable, EXAMPLE, job.run, f"--steps={job.steps}"]
        number = slurm("sbatch", *options, script, *program)
        assert job.resumes(ranks=2) == 0
        slurm("scontrol", "requeue", number)
        start_again()
        stops_with_all_saved(job)
        slurm("scontrol", "update", f"JobId={number}", "TimeLimit=5")  # the notice is now due
        start_again()
        slurm("scontrol", "update", f"JobId={number}", "TimeLimit=60")
        stops_with_all_saved(job)
        while state() in ("RUNNING", "COMPLETING"):
            time.sleep(0.2)
        assert state() == "COMPLETED"
    job.ends_like_a_run_left_alone()


def test_the_kubernetes_command_survives_the_eviction_of_either_pod(job):  # noqa: F811
    job = job(steps=90)
    _, manifest = yaml.safe_load_all(block("yaml"))
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    environ = os.environ | {v["name"]: v["value"] for v in container["env"] if "value" in v}

    def start_pod(index):
        here = {
            "torchrun": [shutil.which("torchrun", path=Path(sys.executable).parent)],
            "--nproc-per-node=8": ["--nproc-per-node=1"],
            "--node-rank=$(INDEX)": [f"--node-rank={index}"],
            "--master-addr=train-0.train": ["--master-addr=127.0.0.1", f"--master-port={job.port}"],
            "train.py": [EXAMPLE],
            "s3://bucket/runs/a": [job.run, f"--steps={job.steps}"],
        }
        command = [str(new) for word in container["command"] for new in here.get(word, [word])]
        with job.log.open("a") as log:
            job.agents.append(
                psutil.Popen(command, env=environ, stdout=log, stderr=subprocess.STDOUT)
            )

    start_pod(0), start_pod(1)
    assert job.resumes(ranks=2) == 0
    for evicted in (1, 0):
        job.agents[evicted].terminate()
        assert all(pod.wait(120) != 0 for pod in job.agents)  # so the Job replaces them all
        job.kill_all()
        start_pod(0), start_pod(1)
        stops_with_all_saved(job)
    job.ends_like_a_run_left_alone()
