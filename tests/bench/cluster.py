"""Two network namespaces that stand for two hosts, the link between them, and a daemon on each."""

import contextlib
import subprocess
from pathlib import Path

from hosts import hosts
from rig import wait_until

BURST_S = 0.008  # An idle link saves up this much time, which is two ticks of the kernel's clock.


@contextlib.contextmanager
def two_machines():
    """The second has its own process ids, so that memory is shared within each and never between them."""
    with hosts(2) as machines, subprocess.Popen([*machines[1].apart, "sleep", "infinity"]) as keeper:
        try:
            children = Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children")
            first = wait_until(children.read_text, "the second machine").strip()
            wait_until(lambda: Path(f"/proc/{first}/comm").read_text() == "sleep\n", "its /proc")
            machines[1].enter = ["nsenter", f"--target={first}", "--pid", "--mount", "--net"]
            machines[1].enter += ["setpriv", "--pdeathsig=KILL"]  # Or killing nsenter would leave its child.
            yield machines
        finally:
            keeper.kill()


def limit(machines, bits_per_second):
    """The rate is that of each direction."""
    burst = max(round(bits_per_second / 8 * BURST_S), 1 << 17)
    shape = f"tc qdisc replace dev job root tbf rate {bits_per_second:.0f}bit burst {burst} latency 100ms"
    for machine in machines:
        subprocess.run([*machine.enter, *shape.split()], check=True)


def start_daemons(job, workers, machines):
    """Without `machines`, there is one daemon on this host."""
    if not machines:
        return job.listening(f"--workers={workers}")
    listen = ["--listen", f"{machines[0].address}:7000"]
    job.listening(f"--workers={workers}", "--shards=2", *listen, "--threads=1", under=machines[0].enter)
    job.shard(1, "--threads=1", under=machines[1].enter).says("shard 1")
