"""The emulator's tests again, built with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import emulator

pytestmark = pytest.mark.ci


@pytest.fixture(scope="module")
def sanitized_python():
    emulator.build(sanitize=True)
    # ASan must be loaded first, and must find the C++ runtime there to intercept exceptions.
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = os.environ | {
        emulator.SANITIZE_VARIABLE: "1",
        "LD_PRELOAD": " ".join(libraries),
        # Python never frees everything, and ASan's shadow stacks do not follow fibers.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments],
        env=env,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "selection",
    [
        ["tests/cuda/test_random_shapes.py"],
        ["tests/cuda/test_strategies.py", "-k", "SHUFFLED"],
        pytest.param(["tests/cuda/test_large_arrays.py"], marks=pytest.mark.stress),
        pytest.param(["tests/ops", "-k", "emulator and test_each_kind"], marks=pytest.mark.stress),
    ],
    ids=lambda selection: selection[0],
)
def test_no_finding(sanitized_python, selection):
    done = sanitized_python("-m", "pytest", "-qx", "--capture=sys", *selection)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("shared overrun", "heap-buffer-overflow"),
        ("misaligned shared vector", "misaligned address"),
    ],
)
def test_a_planted_fault_is_found(sanitized_python, fault, finding):
    program = f"from tests.cuda.test_emulator import reverse_rows; reverse_rows({fault!r})"
    assert finding in sanitized_python("-c", program).stderr
