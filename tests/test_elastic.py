"""examples/elastic.py under torchrun ends at the loss of a run that nobody killed."""

import os
import random
import re
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import psutil
import pytest

import statetree as st
from tests.ranks import free_port, on_ranks

EXAMPLE = Path(__file__).parent.parent / "examples/elastic.py"
pytestmark = pytest.mark.timeout(1800)


class Job:
    """torchrun agents that meet on loopback, and write to one log."""

    def __init__(self, folder, steps):
        self.run, self.log, self.steps = folder / "run", folder / "log", steps
        self.agents, self.port, self._read = [], free_port(), 0

    def start(self, nodes, workers):
        command = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=100"]
        command += [f"--nnodes={nodes}", f"--nproc-per-node={workers}", "--local-addr=127.0.0.1"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
        command += [f"--rdzv-conf=is_host={int(not self.agents)},last_call_timeout=2"]
        command += [EXAMPLE, self.run, f"--steps={self.steps}", "--pause=0.05"]
        with self.log.open("a") as log:
            self.agents.append(
                psutil.Popen(map(str, command), stdout=log, stderr=subprocess.STDOUT)
            )

    def expect(self, pattern, patience=180):
        """The next match in the log."""
        deadline = time.monotonic() + patience
        while not (match := re.compile(pattern, re.M).search(self.log.read_text(), self._read)):
            assert time.monotonic() < deadline, self.log.read_text()[-5000:]
            time.sleep(0.02)
        self._read = match.end()
        return match

    def resumes(self, ranks):
        """Wait until the job has started on `ranks` and has saved again; give its first step."""
        step = int(self.expect(rf"^starting at step (\d+) on {ranks} ranks")[1])
        self.expect(rf"^step {step + 10} ")  # by now the save of 5 steps before has ended
        return step

    def kill_agent(self):
        agent = self.agents.pop()
        with suppress(psutil.NoSuchProcess):
            for process in [agent, *agent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        agent.wait()

    def kill_all(self):
        while self.agents:
            self.kill_agent()
        self.port = free_port()

    def ends_like_a_run_left_alone(self):
        loss = float(self.expect(rf"^step {self.steps} loss (\S+)\n")[1])
        assert all(agent.wait(120) == 0 for agent in self.agents)
        alone, steps = self.run.with_name("alone"), self.steps

        def left_alone(rank):
            os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
            os.environ.update(MASTER_PORT=str(free_port()))
            sys.argv[1:] = [str(alone), f"--steps={steps}", "--pause=0"]
            with redirect_stdout(StringIO()) as printed:
                runpy.run_path(str(EXAMPLE), run_name="__main__")
            return float(printed.getvalue().split()[-1])

        assert loss == pytest.approx(on_ranks(1, left_alone, group=False)[0], rel=1e-4)
        ours, theirs = (st.Run(run).open()["model"] for run in (self.run, alone))
        for name in theirs:
            assert ours[name][...] == pytest.approx(theirs[name][...], abs=1e-4)
        assert sorted(path.name for path in self.run.iterdir()) == sorted(
            map(str, (self.steps - 5, self.steps))
        )


@pytest.fixture
def job(tmp_path):
    with ExitStack() as stack:

        def make(steps):
            job = Job(tmp_path, steps)
            stack.callback(job.kill_all)
            return job

        yield make


def test_a_killed_worker_does_not_change_the_loss(job):
    job = job(steps=60)
    job.start("1:1", workers=2)
    assert job.resumes(ranks=2) == 0
    job.agents[0].children()[-1].kill()
    assert job.resumes(ranks=2) > 0
    job.ends_like_a_run_left_alone()


@pytest.mark.soak
def test_a_job_is_killed_again_and_again_and_comes_back_on_other_ranks(job):
    job, chance, starts = job(steps=250), random.Random(0), []
    for ranks in (2, 3, 1):
        job.start("1:1", ranks)
        for _ in range(2):
            starts.append(job.resumes(ranks))
            time.sleep(chance.uniform(0, 0.3))
            chance.choice(job.agents[0].children()).kill()
        starts.append(job.resumes(ranks))
        job.kill_all()
    job.start("1:1", 2)
    assert starts == sorted(set(starts))
    job.ends_like_a_run_left_alone()


@pytest.mark.soak
def test_two_agents_lose_a_worker_and_then_a_whole_node(job, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    job = job(steps=150)
    job.start("1:2", workers=1)
    job.start("1:2", workers=2)
    first = job.resumes(ranks=3)
    job.agents[1].children()[0].kill()
    second = job.resumes(ranks=3)
    job.kill_agent()
    assert first < second < job.resumes(ranks=1)
    job.ends_like_a_run_left_alone()
