"""Network namespaces that stand in for hosts. Nothing in them can reach anything else."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
from pathlib import Path

from rig import lacking, wait_until

NETWORKS = {"job": "192.0.2", "other": "198.51.100"}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Machine:
    """Gives processes another boot id, so that dsparam shares no memory between them and the rest. Unlike a
    host's, they keep their process ids, and may be forks. It differs only in its capitals, since UCX reads
    it too, as a number, and would not take loopback to another machine."""

    BOOT_ID = "/proc/sys/kernel/random/boot_id"

    def __init__(self, job):
        if os.geteuid() != 0:
            lacking("root, to make mount namespaces")
        self.file = job.home / "boot_id"
        self.file.write_text(Path(self.BOOT_ID).read_text().upper())
        self.enter = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            f'mount --bind "$0" {self.BOOT_ID} && exec "$@"',
            self.file,
        ]

    def move_here(self):
        """For a process that has one thread."""
        new_mount_namespace = 0x20000
        assert ctypes.CDLL(None).unshare(new_mount_namespace) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", self.file, self.BOOT_ID], check=True)


class Host:
    def __init__(self, name, number, switch):
        self.number, self.switch = number, switch
        self.name, self.address = name, f"{NETWORKS['job']}.{number}"
        self.enter = ["ip", "netns", "exec", name]
        # Its own process ids as well, so that dsparam takes it for another machine.
        self.apart = [*self.enter, "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]

    def bytes_on_the_link(self):
        """Those that it has received from the job's network, and those that it has sent there."""
        shown = subprocess.check_output(["ip", "-n", self.name, "-json", "-stats", "link", "show", "job"])
        return [json.loads(shown)[0]["stats64"][way]["bytes"] for way in ("rx", "tx")]

    def is_up(self):
        return subprocess.check_output(["ip", "-n", self.name, "link"]).count(b"state UP") == len(NETWORKS)

    @contextlib.contextmanager
    def dropping(self, incoming, outgoing=None):
        """Packets that match these rules of nftables vanish, and neither end is told."""
        if not shutil.which("nft"):
            lacking("nftables")
        rules = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} != lo {match} drop; }}\n"
            for hook, side, match in (
                ("prerouting", "iifname", incoming),
                ("postrouting", "oifname", outgoing),
            )
            if match is not None
        )
        subprocess.run(
            [*self.enter, "nft", "-f-"], input=f"table inet cut {{\n{rules}}}", text=True, check=True
        )
        yield
        subprocess.run([*self.enter, "nft", "delete table inet cut"], check=True)

    def cut_off(self):
        return self.dropping("", "")

    def firewalled(self):
        """It accepts no connection."""
        return self.dropping("tcp flags & (syn | ack) == syn")

    def cut_off_but_for(self, port):
        return self.dropping(f"tcp sport != {port}", f"tcp dport != {port}")

    def limit(self, rate):
        """Slows its link to the job's network, in both directions."""
        for name, device in ((self.name, "job"), (self.switch, f"job{self.number}")):
            command = f"tc -n {name} qdisc add dev {device} root tbf rate {rate} burst 64kb latency 50ms"
            subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def namespaces(names):
    with contextlib.ExitStack() as stack:
        for name in (names := list(names)):
            if (
                not shutil.which("ip")
                or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode
            ):
                lacking("root and iproute2, to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        yield names


@contextlib.contextmanager
def hosts(count):
    """Each has an interface on both networks, whose bridges are in a namespace of their own."""
    with namespaces(f"dsparam-{os.getpid()}-{i}" for i in range(count + 1)) as (switch, *names):
        for link, network in NETWORKS.items():
            ip(f"-n {switch} link add name {link} up type bridge")
            for i, name in enumerate(names, 1):
                ip(
                    f"-n {switch} link add name {link}{i} master {link} up "
                    f"type veth peer name {link} netns {name}"
                )
                ip(f"-n {name} address add {network}.{i}/24 dev {link}")
                ip(f"-n {name} link set {link} up")
        made = [Host(name, i, switch) for i, name in enumerate(names, 1)]
        wait_until(lambda: all(host.is_up() for host in made), "links")
        yield made
