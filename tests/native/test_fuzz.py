"""Builds fuzz.cc for each sanitizer and for aarch64, and runs it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def build(name, flags, instruction_sets="all", settings=()):
    folder = HERE.parents[1] / "build" / f"fuzz-{name}"
    configure = ["cmake", "-S", HERE, "-B", folder, "-G", "Ninja", f"-DCMAKE_CXX_FLAGS=-O1 {flags}"]
    for command in (
        [*configure, *settings],
        ["cmake", "--build", folder, "-j", str(os.cpu_count())],
    ):
        subprocess.run(
            command, check=True, env=ENVIRONMENT | {"JAXGRAD_CPU_BUILDS": instruction_sets}
        )
    return folder / "fuzz"


def fuzz(command, shapes):
    """Shares the seeds between two processes."""
    share = shapes // 2
    runs = [
        subprocess.Popen(
            [*command, str(first), str(share)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for first in (0, share)
    ]
    for run in runs:
        output = run.communicate()[0]
        print(output)
        assert run.returncode == 0, output
        assert re.fullmatch(rf"{share} shapes passed on .*; [1-9]\d* runs used threads\n", output)


SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.mark.ci
def test_a_short_run_under_the_sanitizers():
    """On one instruction set, since each takes minutes to build."""
    fuzz([build("short", SANITIZERS, "native")], 1000)


@pytest.mark.stress
def test_no_kernel_touches_memory_that_is_not_its_own():
    fuzz([build("address", SANITIZERS)], 20000)


@pytest.mark.stress
def test_threads_never_race():
    # Older sanitizer runtimes cannot start under the address randomisation of newer kernels.
    fuzz(["setarch", "-R", build("thread", "-fsanitize=thread", "baseline")], 4000)


@pytest.mark.stress
def test_the_kernels_are_right_on_aarch64():
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    system = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    settings = [*system, f"-DCMAKE_CXX_COMPILER={compiler}"]
    fuzz([emulator, build("aarch64", "-static", settings=settings)], 3000)
