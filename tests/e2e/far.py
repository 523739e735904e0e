"""A head, and a machine far from it, as network namespaces. Nothing in them can reach anything else.

guest 10.0.0.2 --- 10.0.0.1 router 192.0.2.2 ~~~ link.c ~~~ 192.0.2.1 head
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from hosts import Host, ip, namespaces
from rig import BUILD, lacking

PORT = 29500

# It hides the guest's address, and lets through only what the guest opens to the head's one port.
HOME_ROUTER = f"""table inet router {{
    chain input {{ type filter hook input priority 0; policy drop; }}
    chain forward {{
        type filter hook forward priority 0; policy drop;
        ct state established accept
        iifname lan tcp dport {PORT} accept
    }}
    chain postrouting {{ type nat hook postrouting priority 100; oifname job masquerade; }}
}}"""


class Site:
    def __init__(self, head, router, guest):
        self.head, self.router, self.guest = Host(head, 1, None), Host(router, 2, None), Host(guest, 3, None)
        self.guest.address = "10.0.0.2"
        self.endpoint = f"{self.head.address}:{PORT}"

    def away(self, hidden):
        """What to run a guest under. To it, the directory `hidden` is empty."""
        return [*self.guest.apart, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]


@contextlib.contextmanager
def site(bits_per_s=1e9, round_trip_s=0.002, capture=None, firewalled=True):
    if not (shutil.which("nft") and Path("/dev/net/tun").exists()):
        lacking("nftables and /dev/net/tun")
    with namespaces(f"dsparam-{os.getpid()}-{role}" for role in ("head", "router", "guest")) as names:
        made, (head, router, guest) = Site(*names), names
        words = [
            BUILD / "tests/e2e/link",
            str(bits_per_s),
            str(round_trip_s / 2),
            *([capture] if capture else []),
        ]
        with subprocess.Popen([*made.router.enter, *words], stdout=subprocess.PIPE) as link:
            try:
                assert link.stdout.readline() == b"ready\n"
                ip(f"-n {router} link set wan0 netns {head} name job")
                ip(f"-n {router} link set wan1 name job")
                ip(f"-n {router} link add name lan type veth peer name lan netns {guest}")
                for name, device, address in (
                    (head, "job", made.head.address),
                    (router, "job", made.router.address),
                    (router, "lan", "10.0.0.1"),
                    (guest, "lan", made.guest.address),
                ):
                    ip(f"-n {name} address add {address}/24 dev {device}")
                    ip(f"-n {name} link set {device} up txqueuelen 10000")
                ip(f"-n {guest} route add default via 10.0.0.1")
                forward = "echo 1 >/proc/sys/net/ipv4/ip_forward"
                subprocess.run([*made.router.enter, "sh", "-c", forward], check=True)
                if firewalled:
                    subprocess.run(
                        [*made.router.enter, "nft", "-f-"], input=HOME_ROUTER, text=True, check=True
                    )
                else:
                    ip(f"-n {head} route add 10.0.0.0/24 dev job")
                yield made
            finally:
                link.kill()
