"""Runs the cases that are named, or all, and prints a Markdown table. tests/bench/run sets the stage."""

import argparse
import os
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import bad_workers
import boundary
import fleet
import guests
import kills
import overlap
import replicas
import text
import unchanged
import unequal

CASES = {
    "boundary": boundary.one_host,
    "workers": boundary.on_workers,
    "hosts": boundary.two_hosts,
    "link": boundary.slow_link,
    "nodes": boundary.nodes,
    "overlap": overlap.against_ddp,
    "dsworker": text.dsworker,
    "engine": text.engine,
    "script": unchanged.against_torchrun,
    "straggler": fleet.straggler,
    "unequal": unequal.against_their_sum,
    "churn": fleet.churn,
    "replicas": replicas.cost,
    "failover": replicas.failover,
    "kills": kills.against_restarts,
    "bad": bad_workers.beside,
    "crowd": fleet.crowd,
    "memory": text.memory,
    "reproducible": text.reproducible,
    "local": guests.quality,
    "far": guests.slow_link,
    "long": guests.long_link,
}


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    ucx = subprocess.check_output(["pkg-config", "--modversion", "ucx"], text=True).strip()
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed", "torchft")
    )
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else os.uname().machine}, "
        f"OpenBLAS's {text.blas().openblas_get_corename().decode()} kernels, UCX {ucx}, {packages}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--quick", action="store_true", help="one round, and the smallest sizes only")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")

    print(f"{machine()}\n\n| Work | dsparam | Against | | Ratio | Aim |\n|---|---|---|---|---|---|")
    for case in arguments.cases or CASES:
        for row in CASES[case](arguments.quick):
            print(row, flush=True)


if __name__ == "__main__":
    main()
