"""`slurm.sh` under a real Slurm of one node, in a network of its own."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.nodes import offline_environment
from tests.cluster.users import ROOT, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=all Nodes=localhost Default=YES State=UP
"""
# With processes of its own too, all of which end with the first.
DAEMONS = """
ip link set lo up
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
hostname localhost
munged --foreground --force --key-file=munge.key --socket=munge.socket --pid-file=munge.pid --seed-file=munge.seed &
until test -S munge.socket; do sleep 0.1; done
slurmctld -D &
slurmd -D -N localhost &
wait
"""
COUNTER = """
import os, pathlib, time
from hybrid.pipelines import Pipeline, Stop, open_run

class Count:
    count = 0

    def __init__(self, machine):
        self.machine = machine

    def __call__(self):
        if self.count and os.environ.get("SLURM_RESTART_COUNT"):
            return Stop([self.count, self.machine.cpus, self.machine.memory >> 20])
        self.count = 7
        pathlib.Path("counting").touch()
        time.sleep(0.1)

    def save(self):
        return bytes([self.count])

    def restore(self, state):
        self.count = state[0]

def build():
    with open_run(executor="inline") as session:
        return Pipeline("count").source(Count(session.machine), save_every=1000)
"""


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.skipif(
    not (shutil.which("slurmctld") and shutil.which("munged")) or os.getuid(), reason="needs Slurm, and root"
)
def test_a_job_keeps_to_its_share_and_at_its_time_limit_is_requeued_and_resumes(request):
    folder = Path(tempfile.mkdtemp(prefix="hy-", dir="/tmp"))
    request.addfinalizer(lambda: shutil.rmtree(folder, ignore_errors=True))
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "counter.py").write_text(COUNTER)
    options = {"cwd": folder, "text": True}
    options["env"] = offline_environment(folder / "home") | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "RAY_TMPDIR": str(folder),
    }
    with (folder / "daemons.log").open("w") as log:
        apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        daemons = subprocess.Popen([*apart, "sh", "-c", DAEMONS], stdout=log, stderr=log, **options)
    request.addfinalizer(lambda: (daemons.kill(), daemons.wait()))

    def slurm(*command):
        inside = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net", f"--uts=/proc/{daemons.pid}/ns/uts"]
        return subprocess.run([*inside, *command], capture_output=True, **options).stdout.strip()

    def state():
        assert daemons.poll() is None, (folder / "daemons.log").read_text()
        return slurm("squeue", "--noheader", "--states=all", "--format=%T")

    wait_until(lambda: (folder / "slurmd.pid").exists() and slurm("sinfo", "--noheader", "--format=%t") == "idle")
    # A test has no GPU to ask for, and a directive cannot be taken back on the command line.
    script = (ROOT / "examples/cluster/slurm.sh").read_text().replace("#SBATCH --gpus-per-node=1\n", "")
    (folder / "slurm.sh").write_text(script)
    sizes = ["--nodes=1", "--cpus-per-task=1", "--mem=3000", "--output=job.out", "--error=job.err"]
    job = slurm("sbatch", "--parsable", *sizes, "slurm.sh", "counter.py:build", "--out", "out", "--force")
    wait_until(lambda: (folder / "counting").exists() or state() == "FAILED")
    assert state() == "RUNNING", (folder / "job.err").read_text()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=3")
    wait_until(lambda: state() != "RUNNING")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert json.loads((folder / "out/summary.json").read_text())["status"] == "interrupted"
    wait_until(lambda: state() in ("COMPLETED", "FAILED"))
    assert (state(), json.loads((folder / "job.out").read_text())) == ("COMPLETED", [7, 1, 3000])
