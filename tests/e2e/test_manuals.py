"""The installed man pages and completion keep up with the programs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import paper
import pytest
from rig import PREFIX, PROGRAMS, lacking

pytestmark = pytest.mark.heavy
NAMES = ("dsctl", "dsparamd", "dsrun", "dsworker")
FRAMEWORK = Path("/usr/share/bash-completion/bash_completion")


def in_help(program):
    """Its options and its commands."""
    text = subprocess.check_output([PROGRAMS / program, "--help"], text=True)
    return set(re.findall(r"^  (--[a-z-]+)", text, re.M)), set(
        re.findall(r"^  ([a-z]+) ", text.split("Options:")[0], re.M)
    )


@pytest.mark.parametrize("program", NAMES)
def test_a_man_page_has_an_entry_for_each_option_and_command_and_no_other(program):
    if not shutil.which("mandoc"):
        lacking("mandoc")
    page = PREFIX / f"share/man/man1/{program}.1"
    subprocess.run(["mandoc", "-Tlint", "-Wwarning", page], check=True)
    options = {f"-{name}" for name in re.findall(r"^\.It Fl (\S+)", page.read_text(), re.M)}
    commands = set(re.findall(r"^\.It Cm (\S+)", page.read_text(), re.M))
    assert (options, commands) == in_help(program) and "--help" in options


def complete(line, cwd=None):
    """What a tab at the end of the line offers. Words are split at = too, as readline does."""
    if not FRAMEWORK.exists():
        lacking("bash-completion")
    words = re.split(r" |(?==)|(?<==)", line)
    script = """source "$1"; source "$2"; COMP_LINE=$3; shift 3
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMP_POINT=${#COMP_LINE}
        read -r _ _ function _ < <(complete -p "$1")
        "$function" "$1"
        printf '%s\\n' "${COMPREPLY[@]}" """
    ours = PREFIX / "share/bash-completion/completions" / words[0]
    env = os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    offers = subprocess.check_output(
        ["bash", "-c", script, "bash", FRAMEWORK, ours, line, *words], env=env, cwd=cwd, text=True
    )
    return set(filter(None, offers.splitlines()))


@pytest.mark.parametrize("program", NAMES)
def test_completion_offers_every_option(program):
    assert complete(f"{program} --") == in_help(program)[0]


def test_completion_offers_commands_values_and_files(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job.json").touch()
    assert complete("dsctl --job-dir job ") == in_help("dsctl")[1]
    for line, offers in {
        "dsctl --json st": {"status", "stop"},
        "dsctl plan j": {"job", "job.json"},
        "dsctl stop ": set(),
        "dsworker --device c": {"cpu", "cuda"},
        "dsworker --log-level=w": {"warning"},
        "dsparamd --job-dir j": {"job"},
        "dsparamd --config j": {"job", "job.json"},
        "dsparamd --workers ": set(),
        "dsrun --workers=2 -- dswork": {"dsworker"},
    }.items():
        assert complete(line, tmp_path) == offers, line


def test_completion_offers_workers_names_as_text(make_job):
    job = make_job(paper.endless())
    job.listening()
    job.worker("--name=$(touch expanded)")
    job.status_when(lambda status: status["workers"])
    assert complete("dsctl --job-dir=job drain ", job.home) == {r"\$\(touch\ expanded\)"}
    assert not (job.home / "expanded").exists()
