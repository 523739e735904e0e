"""Usage: neighbour.py before|after LIBRARY

A worker whose process also has the system's UCX, OpenSSL and other libraries, all in the global scope, from
before or after libdsparam's are loaded. LIBRARY is examples/line_fit.c.
"""

import ctypes as c
import os
import ssl
import sys

import dsparam

OTHERS = ("libssl.so.3", "libuv.so.1", "libjansson.so.4", "libprotobuf-c.so.1", "libsodium.so.23")
FIELD_FEATURES, FEATURE_TAG = 1, 1


def start_other_ucx():
    """Returns a function that makes a worker of it, and runs that."""
    for name in OTHERS:
        c.CDLL(name, c.RTLD_GLOBAL)
    ucp, context = c.CDLL("libucp.so.0", c.RTLD_GLOBAL), c.c_void_p()
    params = (c.c_uint64 * 32)(FIELD_FEATURES, FEATURE_TAG)
    assert ucp.ucp_init_version(1, 12, params, None, c.byref(context)) == 0

    def use():
        worker = c.c_void_p()
        assert ucp.ucp_worker_create(context, (c.c_uint64 * 32)(), c.byref(worker)) == 0
        ucp.ucp_worker_progress(worker)
        ucp.ucp_worker_destroy(worker)

    use()
    return use


def load_ours():
    def environment():
        getenv = c.CDLL(None).getenv
        getenv.restype = c.c_char_p
        return [getenv(name) for name in (b"UCX_MODULES", b"UCX_MEM_EVENTS", b"UCX_HANDLE_ERRORS")]

    before = environment()
    assert "bundled" in dsparam.ucx_version() and environment() == before
    return c.CDLL(sys.argv[2], c.RTLD_GLOBAL)


assert os.environ["UCX_NET_DEVICES"] == "lo"
if sys.argv[1] == "before":
    use_other, example = start_other_ucx(), load_ours()
else:
    example, use_other = load_ours(), start_other_ucx()
assert example.main() == 0
use_other()
assert len(ssl.RAND_bytes(16)) == 16
