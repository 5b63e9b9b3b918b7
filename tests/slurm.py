"""A real Slurm of two nodes on this machine, with its own key, ports and state."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.ranks import free_port
from tests.s3 import unavailable

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=60
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
NodeName=127.0.0.1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8
NodeName=127.0.0.2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def cluster():
    """Gives a function that runs a Slurm command and returns what it printed.

    The nodes are named by loopback addresses, so that a job can reach them by name.
    """
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        unavailable("Slurm is not installed: apt-get install slurmctld slurmd slurm-client munge")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path is short
        environ = os.environ | {"SLURM_CONF": str(home / "slurm.conf")}
        log = stack.enter_context((home / "log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=environ, stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        def slurm(*command):
            words = list(map(str, command))
            done = subprocess.run(words, env=environ, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr + (home / "log").read_text()[-3000:]
            return done.stdout.strip()

        def until(condition):
            deadline = time.monotonic() + 120
            while not condition():
                assert time.monotonic() < deadline, (home / "log").read_text()[-3000:]
                time.sleep(0.2)

        def cancel_jobs():
            slurm("scancel", "--me")
            until(lambda: not slurm("squeue", "--noheader"))

        ports = [free_port() for _ in range(3)]
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        (home / "slurm.conf").write_text(
            CONFIG.format(home=home, host=host, user=user, ports=ports)
        )
        (home / "munge.key").write_bytes(secrets.token_bytes(64))
        (home / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in ("127.0.0.1", "127.0.0.2"):
            start("slurmd", "-D", "-N", node)
        until(lambda: slurm("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        stack.callback(cancel_jobs)
        yield slurm
