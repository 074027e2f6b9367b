"""`python -m jaxgrad tune`: measures the default rule's thresholds on this machine."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxgrad._commands.check import local_devices
from jaxgrad._native import backends
from jaxgrad._tune import thresholds


def tune(out: Path, budget: float, families: Sequence[str] | None) -> int:
    usable = [
        device
        for device in local_devices()
        if not isinstance(backends.backend_for(backends.platform_of(device), [device]), str)
    ]
    if not usable:
        print("No device here has kernels. `python -m jaxgrad` says why.", file=sys.stderr)
        return 1
    choices = thresholds.tune_defaults(usable, budget, families or thresholds.FAMILIES)
    choices.save(out)
    print(f"{choices}\nTo use these, set JAXGRAD_CHOICES={shlex.quote(str(out))}")
    return 0
