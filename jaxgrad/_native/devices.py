"""Names a device closely enough that a timing on one holds for another of that name."""

import functools
import os
import platform
import re
from pathlib import Path
from typing import Any

from jaxgrad._native import backends


@functools.cache
def processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"(?:model name|CPU part)\s*: (.*)", listing.read_text())
    return found[1] if found else platform.machine()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def instruction_set() -> str:
    """The one that the CPU's kernels use."""
    from jaxgrad._cpu import instruction_set as in_use

    return in_use()


def name_of(platform: str, devices: tuple[Any, ...] | None = None) -> str:
    """With no `devices`, a program may run on any of the platform's."""
    if platform == "cpu":
        return f"{processor()} ({cores()} cores, {instruction_set()})"
    kinds = {device.device_kind for device in devices or backends.local_devices(platform)}
    return " and ".join(sorted(kinds)) or platform
