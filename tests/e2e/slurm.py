"""A real Slurm cluster. Each of two nodes has its own network, name and process ids, and two fake GPUs."""

import contextlib
import os
import re
import shutil
import subprocess
import time

from hosts import hosts
from rig import PROGRAMS, Process, lacking, wait_until

SETTINGS = """
ClusterName=test
SlurmctldHost=n1({addresses[0]})
SlurmUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=5
MailProg=/bin/true
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
PrivateData=nodes
GresTypes=gpu
NodeName=n1 NodeAddr={addresses[0]} CPUs=16 RealMemory=262144 Gres=gpu:2
NodeName=n2 NodeAddr={addresses[1]} CPUs=16 RealMemory=262144 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED")


def poll(condition, what):
    """Slowly, since each look starts a process."""
    return wait_until(lambda: condition() or time.sleep(0.1), what)


class Cluster:
    def __init__(self, home, machines, stack):
        self.home, self.machines, self.stack = home, machines, stack
        self.env = {"SLURM_CONF": f"{home}/slurm.conf", "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
        (home / "slurm.conf").write_text(SETTINGS.format(home=home, addresses=[m.address for m in machines]))
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-1]\n")
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused, but v2 would call on systemd.
        for i in (0, 1):
            (home / f"gpu{i}").symlink_to("/dev/null")
            (home / f"n{i + 1}").mkdir()

        subprocess.run(["mungekey", "--create", f"--keyfile={home}/munge.key"], check=True)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start(1, "munged", "--foreground", "--force", f"--socket={home}/munge.sock", *files)
        wait_until((home / "munge.sock").exists, "munged")
        self.start(1, "slurmctld", "-D", "-c")
        self.nodes = {f"n{i}": self.start(i, "slurmd", "-D") for i in (1, 2)}
        poll(lambda: self.run("sinfo", "--noheader", "--format=%D %t") == "2 idle", "the nodes")

    def start(self, node, *argv):
        """All that it starts in turn is ended with it."""
        script = f'hostname n{node} && "$@"; exit'
        named = ["unshare", "--uts", "sh", "-c", script, "sh"]
        process = Process(
            [*self.machines[node - 1].apart, *named, *argv], self.home / f"{argv[0]}-{node}", self.env
        )
        self.stack.callback(lambda: print(f"--- {process.stem.name}\n{process.log[-1200:]}"))
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def run(self, *argv):
        command = [*self.machines[0].enter, *map(str, argv)]
        return subprocess.check_output(command, env=os.environ | self.env, text=True).strip()

    def kill(self, process):
        """Takes a worker or a daemon of a status."""
        inside = f"--pid=/proc/{self.nodes[process['host']].pid}/ns/pid_for_children"
        subprocess.run(["nsenter", inside, "sh", "-c", f"kill -KILL {process['pid']}"], check=True)


class Batch:
    """A job of Slurm's, whose output goes to the home of one of ours."""

    def __init__(self, cluster, job, *argv, by=("sbatch",)):
        self.cluster, self.home = cluster, job.home
        self.id = cluster.run(*by, "--parsable", f"--chdir={job.home}", *argv)

    def __getitem__(self, field):
        found = re.search(rf"\b{field}=(\S*)", self.cluster.run("scontrol", "show", "job", self.id))
        return found and found[1]

    @property
    def log(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.home / f"slurm-{self.id}.out").read_text()
        return ""

    def says(self, text, times=1):
        poll(lambda: self.log.count(text) >= times or self["JobState"] in ENDED, repr(text))
        assert self.log.count(text) >= times

    def ends(self, state):
        poll(lambda: self["JobState"] in ENDED, "the end of Slurm's job")
        assert self["JobState"] == state
        return self


@contextlib.contextmanager
def cluster(home):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        lacking("root, and the packages slurmctld, slurmd, slurm-client and munge")
    with hosts(2) as machines, contextlib.ExitStack() as stack:
        yield Cluster(home, machines, stack)
