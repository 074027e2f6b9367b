"""`python -m jaxgrad` reports the build, and checks each kernel against XLA on each device.

`python -m jaxgrad run train.py args...` runs a script under `jaxgrad.enable()`.
`python -m jaxgrad tune` measures the default rule's thresholds on this machine.
"""

import argparse
import contextlib
import os
import platform
import runpy
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxgrad
from jaxgrad import _cpu
from jaxgrad._base.config import Implementation
from jaxgrad._core.op import OPS
from jaxgrad._explain import script, thresholds
from jaxgrad._native import backends


def _agrees(op: Callable[[jax.Array], jax.Array], x: jax.Array) -> bool:
    def both_passes(x: jax.Array, implementation: Implementation) -> Any:
        with jaxgrad.default_implementation(implementation):
            y, pullback = jax.vjp(op, x)
            return y, *pullback(y)

    run = jax.jit(both_passes, static_argnums=1)
    pairs = zip(run(x, "kernel"), run(x, "xla"), strict=True)
    return all(np.allclose(got, want, rtol=1e-4, atol=1e-4) for got, want in pairs)


def _local_devices() -> list[Any]:
    found = (*jax.local_devices(), *backends.local_devices("cuda"), *backends.local_devices("cpu"))
    return list(dict.fromkeys(found))


def check() -> int:
    print(
        f"jaxgrad {jaxgrad.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"Python {platform.python_version()}"
    )
    print(f"instruction set: {_cpu.instruction_set()} (of {', '.join(_cpu.instruction_sets())})")
    for name in ("cpu", "cuda"):
        backend = backends.backend_for(name, devices=())
        print(f"{name} kernels: {backend if isinstance(backend, str) else 'loaded'}")

    values = np.random.default_rng(0).standard_normal((3, 11, 50, 35), np.float32)
    failures = 0
    for device in _local_devices():
        if isinstance(backend := backends.backend_for(backends.platform_of(device), [device]), str):
            print(f"{device}: XLA's own ops are used: {backend}")
            continue
        for op in OPS.values():
            if op.example and backends.platform_of(device) in op.platforms:
                agrees = _agrees(op.example, jax.device_put(values, device))
                verdict = "ok" if agrees else "DIFFERS FROM XLA"
                print(f"{device}: {op.name} and its gradient: {verdict}")
                failures += not agrees
    return int(failures > 0)


def run(target: str, arguments: list[str], is_module: bool) -> None:
    """Runs a script or a module as `python` would."""
    sys.argv = [target, *arguments]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")


def tune(out: Path, budget: float, families: Sequence[str]) -> int:
    usable = [
        device
        for device in _local_devices()
        if not isinstance(backends.backend_for(backends.platform_of(device), [device]), str)
    ]
    if not usable:
        print("No device here has kernels. `python -m jaxgrad` says why.", file=sys.stderr)
        return 1
    choices = thresholds.tune_defaults(usable, budget, families)
    choices.save(out)
    print(f"{choices}\nTo use these, set JAXGRAD_CHOICES={shlex.quote(str(out))}")
    return 0


def _file_to_write(text: str) -> Path:
    """Checked now, since the file is written only after minutes of work."""
    path = Path(text).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be more than 0 seconds, got {text!r}")


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxgrad", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    runner = commands.add_parser("run", help="speed up a script")
    add = runner.add_argument
    add("-m", action="store_true", help="run a module, as `python -m` does")
    add("--free-memory", action="store_true", help="keep no buffers between steps")
    add("--explain", action="store_true", help="at the end, report on each jitted function")
    add("--json", type=_file_to_write, metavar="FILE", help="explain, and save the reports too")
    add("script", nargs=argparse.PARSER, help="the script and its arguments")
    add = commands.add_parser("tune", help="measure when each kernel wins here").add_argument
    add("--out", type=_file_to_write, default="jaxgrad-choices.json", help="default: %(default)s")
    add("--budget", type=_seconds, default=600, help="in seconds; default: %(default)s")
    add("--op", nargs="+", type=str.lower, choices=thresholds.FAMILIES, help="only these")
    options = parser.parse_args(argv)
    if options.command is None:
        return check()
    if options.command == "tune":
        return tune(options.out, options.budget, options.op or thresholds.FAMILIES)
    target, *arguments = argv[-len(options.script) :]
    if not options.m and not os.path.exists(target):
        runner.error(f"there is no script {target!r}")
    jaxgrad.enable(keep_memory=not options.free_memory)
    explains = options.explain or options.json
    with script.explaining(options.json) if explains else contextlib.nullcontext():
        run(target, arguments, options.m)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
