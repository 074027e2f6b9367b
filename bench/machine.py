"""What a run's figures depend on."""

import ctypes
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax

from jaxgrad._native import devices

_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


def _find(path: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(path).read_text()) if os.path.exists(path) else None
    return match[1] if match else None


def disable_huge_pages() -> None:
    """For this process and its children, on Linux."""
    if platform.system() != "Linux" or ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0):
        raise SystemExit("--no-huge-pages needs Linux")


def describe(with_torch: bool) -> dict[str, str]:
    facts = {"jax": jax.__version__}
    if with_torch:
        facts["torch"] = importlib.metadata.version("torch")
    if jax.default_backend() != "cpu":
        return {"device": jax.devices()[0].device_kind} | facts
    pages = _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]")
    if pages and ctypes.CDLL(None).prctl(_PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1:
        pages = "disabled"
    return {
        "device": devices.processor(),
        "cores": str(devices.cores()),
        "instruction set": devices.instruction_set(),
        "huge pages": pages or "unknown",
    } | facts
