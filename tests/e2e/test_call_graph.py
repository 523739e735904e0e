"""tests/call-graph, on tiny projects that Meson builds."""

import subprocess

from rig import ROOT

ONE_WAY = {
    "server/a.c": "int b(void), c(void); int a(void) { return b() + c(); }",
    "server/head/b.c": "int c(void); int b(void) { return c(); }",
    "worker/lib/c.c": "int c(void) { return 0; }",
    "worker/lib/d.c": "int a(void); int d(void) { return a(); }",
}


def build(root, sources, product=None):
    """Builds `product`, or all, and under tests/ a copy of each source with COPY defined."""
    product = list(sources) if product is None else product
    copies = [f"../{name}" for name in sources]
    files = sources | {
        "meson.build": f"project('tiny', 'c')\nstatic_library('product', {product})\nsubdir('tests')",
        "tests/meson.build": f"static_library('copies', {copies}, c_args: '-DCOPY')",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    subprocess.run(["meson", "setup", "build"], cwd=root, check=True)
    subprocess.run(["ninja", "-C", "build"], cwd=root, check=True)
    return root / "build"


def check(build_dir):
    result = subprocess.run([ROOT / "tests/call-graph", build_dir], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_one_way_calls_pass_whatever_the_tests_copies_do(tmp_path):
    back_edge = "int a(void); int c(void) {\n#ifdef COPY\nreturn a();\n#endif\nreturn 0; }"
    assert check(build(tmp_path, ONE_WAY | {"worker/lib/c.c": back_edge})) == (
        0,
        "0 of 4 files are in circles.\n",
    )


def test_each_circle_is_printed_with_its_symbols(tmp_path):
    planted = {
        "server/a.c": "int b(void); int a(void) { return b(); }",
        "worker/lib/c.c": "int a(void); int c(void) { return a(); }",
        "server/x.c": "int y(void); int count; int x(void) { return y(); }",
        "server/y.c": "extern int count; int a(void); int y(void) { return count + a(); }",
    }
    status, output = check(build(tmp_path, ONE_WAY | planted))
    assert status == 1
    assert output.splitlines() == [
        "A circle of 3 files:",
        "  server/a.c -> server/head/b.c: b",
        "  server/head/b.c -> worker/lib/c.c: c",
        "  worker/lib/c.c -> server/a.c: a",
        "A circle of 2 files:",
        "  server/x.c -> server/y.c: y",
        "  server/y.c -> server/x.c: count",
        "5 of 6 files are in circles.",
    ]


def test_it_cannot_pass_on_files_that_it_has_not_read(tmp_path):
    build_dir = build(tmp_path, ONE_WAY, product=list(ONE_WAY)[:-1])
    assert check(build_dir) == (2, f"call-graph: error: {build_dir} has no object for worker/lib/d.c\n")
    subprocess.run(["ninja", "-C", build_dir, "clean"], check=True)
    assert check(build_dir) == (2, f"call-graph: error: {build_dir} has no object for {', '.join(ONE_WAY)}\n")
    for source in (tmp_path / "server").rglob("*.c"):
        source.unlink()
    assert check(build_dir) == (2, f"call-graph: error: {tmp_path}/server has no source files\n")
    assert check(tmp_path / "nowhere")[0] == 2
