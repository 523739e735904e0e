"""What other tests read of the emulated GPUs' memory."""

import os
import subprocess
import sys

from emulator import peak_bytes, used_bytes
from test_cuda import emulated

MIB = 1 << 20
CHARGER = """
import ctypes, os, sys
charge = ctypes.CDLL(os.environ["DSPARAM_CUDA_MODULE"]).emulator_charge
for line in sys.stdin:
    print(charge(0, ctypes.c_longlong(int(line))), flush=True)
"""


def charges(process, mebibytes):
    print(mebibytes * MIB, file=process.stdin, flush=True)
    return int(process.stdout.readline()) == 0


def test_processes_share_a_gpus_memory_and_a_dead_one_gives_it_back(tmp_path):
    env = os.environ | emulated(
        DSPARAM_EMULATED_MACHINE=str(tmp_path),
        DSPARAM_EMULATED_GPUS="3",
        DSPARAM_EMULATED_MIB="10",
        CUDA_VISIBLE_DEVICES="1",
    )

    def start():
        pipe = subprocess.PIPE
        return subprocess.Popen([sys.executable, "-c", CHARGER], env=env, stdin=pipe, stdout=pipe, text=True)

    with start() as first, start() as second:
        assert charges(first, 6) and charges(second, 3)
        assert not charges(second, 2) and not charges(second, -4)
        assert charges(second, -1)
        assert used_bytes(tmp_path) == [0, 8 * MIB, 0]
        first.kill()
        first.wait()
        assert used_bytes(tmp_path) == [0, 2 * MIB, 0]
        assert charges(second, 5)
    assert used_bytes(tmp_path) == [0, 0, 0]
    assert peak_bytes(tmp_path) == [0, 9 * MIB, 0]
