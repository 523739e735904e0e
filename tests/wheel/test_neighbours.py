"""The bundled libraries beside the system's, and the switch between the two copies of UCX."""

import re
import subprocess
from pathlib import Path

import paper
import pytest
from installed import TOOLS, output
from rig import ROOT, lacking

MESSAGES = {"DSPARAM_DATA_PATH": "messages"}
GLIBC = re.compile(r"/(ld-linux-x86-64|lib(c|dl|m|pthread|rt))\.so")


@pytest.fixture(scope="module")
def system_lib():
    return Path(output("pkg-config", "--variable=libdir", "ucx").strip()).resolve()


@pytest.fixture(scope="module")
def example(wheel, tmp_path_factory):
    library = tmp_path_factory.mktemp("example") / "line_fit.so"
    headers = ["-I", ROOT / "worker/include", "-I", ROOT / "common/include"]
    sources = [ROOT / "examples/line_fit.c", wheel.lib / "libdsparam.so.0"]
    subprocess.run(["cc", "-shared", "-fPIC", *headers, *sources, "-o", library], check=True)
    return library


def ucx_directories(pid):
    return {
        Path(path).parent
        for path in re.findall(r"/\S*uc[pmst]\S*\.so\S*", Path(f"/proc/{pid}/maps").read_text())
    }


# The second is as a cluster's module would leave it, and its UCX has the very version of ours.
SURROUNDINGS = {
    "plain": {},
    "cluster": {
        "LD_LIBRARY_PATH": f"{TOOLS}/lib",
        "UCX_MODULE_DIR": f"{TOOLS}/lib/ucx",
        "UCX_MODULES": "cma",
        "UCX_MEM_EVENTS": "yes",
    },
}


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
@pytest.mark.parametrize("order", ["before", "after"])
def test_a_worker_trains_beside_another_ucx_and_no_symbol_crosses(
    wheel, make_job, example, order, surroundings
):
    job = make_job((ROOT / "examples/line_fit.json").read_text(), MESSAGES | {"UCX_NET_DEVICES": "lo"})
    tracing = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": job.home / "bindings", "LD_BIND_NOW": "1"}
    settings = [f"{name}={value}" for name, value in (SURROUNDINGS[surroundings] | tracing).items()]
    worker = ["env", *settings, wheel.python, Path(__file__).with_name("neighbour.py"), order, example]
    run = wheel.dsrun(job, "--workers=2", "--restarts=0", "--", *worker).exits(0)
    assert run.out.splitlines() == ["y = 3.000 x -2.000"] * 2 and run.log.count("as messages") == 2

    trace = "".join(file.read_text() for file in job.home.glob("bindings.*"))
    bindings = set(re.findall(r"binding file (\S+) \[0\] to (\S+) \[0\]: \w+ symbol `(\w+)'", trace))
    assert {"ucs_init", "dsparam_ucs_status_string"} & {name for _, _, name in bindings}
    assert any(user.endswith("/libucp.so.0") for user, _, _ in bindings)
    ours = str(wheel.native)
    crossings = {
        (user, definer, name)
        for user, definer, name in bindings
        if (ours in user) != (ours in definer) and user != str(example)
        if not GLIBC.search(definer) and name not in ("environ", "__environ", "stdin", "stdout", "stderr")
    }
    assert crossings == set()


@pytest.mark.parametrize("choice", ["", "bundled", "system"])
def test_the_switch_chooses_the_ucx_of_daemons_and_workers(wheel, make_job, system_lib, choice):
    """The library path and the plugins that the environment names are the system's."""
    env = {"DSPARAM_UCX": choice, "LD_LIBRARY_PATH": str(system_lib), "UCX_MODULE_DIR": f"{system_lib}/ucx"}
    job = make_job(paper.endless(paper.SEVERAL_CHUNKS), MESSAGES | env)
    run = wheel.dsrun(job, "--workers=2")
    run.says("listening on")
    status = job.status_when(lambda status: status["step"] > 2 and len(status["workers"]) == 2)
    assert {worker["data_path"] for worker in status["workers"]} == {"messages"}
    expected = system_lib if choice == "system" else wheel.lib
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    assert [ucx_directories(pid) - {expected / "ucx"} for pid in children] == [{expected}] * 3
    job.start(wheel.bin / "dsctl", "--job-dir", job.dir, "stop").exits(0)
    run.exits(0)
    paper.check(job)

    shown = job.start(wheel.bin / "dsrun", "--version").exits(0).out.splitlines()[1]
    assert re.fullmatch(rf"UCX 1\.\d+\.\d+ \({choice or 'bundled'}.*\) in {re.escape(str(expected))}", shown)


def test_an_unknown_choice_is_refused_by_name(wheel, make_job):
    job = make_job(paper.config(), {"DSPARAM_UCX": "rdma"})
    run = wheel.dsrun(job)
    assert run.wait(60) != 0 and "DSPARAM_UCX takes system or bundled, not 'rdma'" in run.log


def test_a_clusters_settings_for_rdma_lead_to_the_switch(wheel, make_job):
    run = wheel.dsrun(make_job(paper.config(), MESSAGES | {"UCX_TLS": "rc"}))
    assert run.wait(60) != 0 and "RDMA needs DSPARAM_UCX=system" in run.log


@pytest.mark.parametrize(
    "state, choice, warns", [("4: ACTIVE", "", True), ("1: DOWN", "", False), ("4: ACTIVE", "bundled", False)]
)
def test_whoever_has_rdma_is_told_of_the_switch(wheel, make_job, state, choice, warns):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        lacking("root, to make a mount namespace")
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    setup = f'mount -t tmpfs none /sys/class && mkdir -p {port} && echo "$0" >{port}/state && exec "$@"'
    job = make_job(paper.config(), {"DSPARAM_UCX": choice})
    run = wheel.dsrun(job, under=["unshare", "--mount", "sh", "-c", setup, state]).exits(0)
    assert len(re.findall(r"has RDMA \(mlx5_0\).*DSPARAM_UCX=system", run.log)) == warns
