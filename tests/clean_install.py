"""`python tests/clean_install.py WHEEL` checks what a wheel holds, and installs and runs it in a
new environment of that Python, with no compiler on PATH. It needs only the standard library."""

import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
RUNTIMES = r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so"


def run(*command, cwd, **variables):
    ours = ("JAXGRAD_", "PYTHONPATH")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_wheel(wheel, folder):
    """Gives the names of its compiled modules."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        modules = [Path(archive.extract(name, folder)) for name in names if name.endswith(".so")]
    assert {"jaxgrad/py.typed", "jaxgrad/_cpu.pyi", "jaxgrad/_cuda.pyi"} <= set(names)
    assert all(name.startswith("jaxgrad") for name in names)
    assert modules
    linked = ["nanobind", "robin_map", *["cuda" for m in modules if m.name.startswith("_cuda")]]
    for licence in ("LICENSE", "NOTICE", *(f"{name}/" for name in linked)):
        assert any(f".dist-info/licenses/{licence}" in name for name in names), licence
    for module in modules:
        assert ("abi3" in module.name) == ("abi3" in Path(wheel).name)
        exported = run("nm", "-D", "--defined-only", "-j", module, cwd=folder).split()
        assert exported == [f"PyInit_{module.name.split('.')[0]}"]
        libraries = run("ldd", module, cwd=folder).splitlines()
        assert [line for line in libraries if not re.search(RUNTIMES, line)] == []
    return {module.name.split(".")[0] for module in modules}


def check_installed(python, with_cuda):
    """Runs the self-check, and the README's first snippet that needs only JAX."""
    report = run(python, "-m", "jaxgrad", cwd=python.parent, PATH="")
    assert report.count(": ok") >= 6
    assert ("cuda kernels: loaded" in report) == with_cuda
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    run(python, "-c", next(s for s in snippets if "keras" not in s), cwd=python.parent, PATH="")


def main(wheel):
    with tempfile.TemporaryDirectory() as folder:
        modules, python = check_wheel(wheel, folder), Path(folder, "env/bin/python")
        run(sys.executable, "-m", "venv", "env", cwd=folder)
        install = python, "-m", "pip", "install", "--only-binary=:all:"
        run(*install, "jax", cwd=folder, PATH="")
        start = time.perf_counter()
        run(*install, wheel, cwd=folder, PATH="")
        seconds = time.perf_counter() - start
        check_installed(python, "_cuda" in modules)
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, installed in {seconds:.1f} s, works")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
