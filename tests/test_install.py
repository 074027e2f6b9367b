"""Installs into clean environments outside the checkout. Each case compiles the kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clean_install import ROOT, check_installed, check_wheel, run


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for path in [*pyenv.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if path:
            return path
    pytest.skip(f"needs Python {version}")


@pytest.mark.stress
@pytest.mark.parametrize(
    ("source", "version", "compiler", "with_nvcc"),
    [
        ("wheel", "3.11", "g++", True),
        ("sdist", "3.13", "clang++", False),
        ("git", "3.13", "g++", False),
    ],
)
def test_a_clean_install_works(source, version, compiler, with_nvcc, tmp_path):
    for tool in [compiler, *["nvcc"] * with_nvcc]:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    run(find_python(version), "-m", "venv", "env", cwd=tmp_path)
    # An nvcc that does not work must be passed over as if there were none.
    settings = {"CXX": compiler} | ({} if with_nvcc else {"CUDACXX": shutil.which("false")})

    def python(*arguments):
        return run(tmp_path / "env/bin/python", *arguments, cwd=tmp_path, **settings)

    package = f"git+{ROOT.as_uri()}"
    if source != "git":
        run("git", "clone", ROOT, "checkout", cwd=tmp_path)
        python("-m", "pip", "install", "build")
        python("-m", "build", f"--{source}", "--outdir", "dist", "checkout")
        [package] = (tmp_path / "dist").iterdir()
        shutil.rmtree(tmp_path / "checkout")
    if source == "wheel":
        check_wheel(package, tmp_path / "unpacked")
    python("-m", "pip", "install", package)
    check_installed(tmp_path / "env/bin/python", with_nvcc)


def test_a_missing_compiler_says_what_to_do(tmp_path):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent)
    if not cmake:
        pytest.skip("needs cmake in this environment")
    environment = os.environ | {"CXX": str(tmp_path / "no-such-compiler")}
    done = subprocess.run(
        [cmake, "-S", ROOT, "-B", tmp_path], env=environment, capture_output=True, text=True
    )
    assert done.returncode != 0
    assert "jaxgrad needs a C++20 compiler" in done.stderr
