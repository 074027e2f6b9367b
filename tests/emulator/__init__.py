"""Runs the CUDA kernels on the host. `load()` builds the emulator if need be, and imports it."""

import contextlib
import functools
import os
from pathlib import Path
from types import ModuleType

import pytest

from jaxgrad._native import backends
from tests.support import tools

SANITIZE_VARIABLE = "JAXGRAD_SANITIZE_EMULATOR"


def build(sanitize: bool = False) -> Path:
    """Brings the emulator up to date, and returns its path. The first build takes minutes."""
    if os.environ.get("JAXGRAD_CUDA", "").strip().upper() != "ON":
        pytest.skip("set JAXGRAD_CUDA=ON to emulate the CUDA kernels", allow_module_level=True)
    option, variant = f"-DJAXGRAD_SANITIZE={sanitize}", "-sanitized" * sanitize
    return tools.build_module(Path(__file__).parent, "emulator", option, variant=variant)


@functools.cache
def load() -> ModuleType:
    return tools.import_module(build(sanitize=SANITIZE_VARIABLE in os.environ))


@functools.cache
def _backend() -> backends.Backend | str:
    return backends.register(backends.Backend(load(), "jaxgrad_emulated_"), "cpu")


def as_cpu_kernels() -> contextlib.AbstractContextManager[None]:
    """A context in which programs for the CPU call the CUDA kernels, threads in shuffled order."""
    return backends.substituted("cpu", _backend())
