"""`python -m jaxgrad` reports the build, and checks each kernel against XLA on each device.

`python -m jaxgrad run train.py args...` runs a script under `jaxgrad.enable()`.
`python -m jaxgrad tune` measures the default rule's thresholds on this machine.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

# The other commands import JAX, which `run` must leave to its script.
from jaxgrad._commands.run import run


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


def _family(text: str) -> str:
    from jaxgrad._tune.thresholds import FAMILIES

    if text.lower() not in FAMILIES:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(FAMILIES)}, got {text!r}")
    return text.lower()


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxgrad", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    runner = commands.add_parser("run", help="speed up a script")
    add = runner.add_argument
    add("-m", action="store_true", help="run a module, as `python -m` does")
    add("--free-memory", action="store_true", help="keep no buffers between steps")
    add("--explain", action="store_true", help="at the end, say whether jaxgrad helped")
    add("--budget", type=_seconds, help="explain, in so many seconds; default: 60")
    add("--json", type=_file_to_write, metavar="FILE", help="explain, and save the reports too")
    add("script", nargs=argparse.PARSER, help="the script and its arguments")
    add = commands.add_parser("tune", help="measure when each kernel wins here").add_argument
    add("--out", type=_file_to_write, default="jaxgrad-choices.json", help="default: %(default)s")
    add("--budget", type=_seconds, default=600, help="in seconds; default: %(default)s")
    add("--op", nargs="+", type=_family, help="only these families, such as pool")
    options = parser.parse_args(argv)
    if options.command is None:
        from jaxgrad._commands.check import check

        return check()
    if options.command == "tune":
        from jaxgrad._commands.tune import tune

        return tune(options.out, options.budget, options.op)
    command = list(argv[-len(options.script) :])
    if not options.m and not os.path.exists(command[0]):
        runner.error(f"there is no script {command[0]!r}")
    explains = options.explain or options.json or options.budget
    budget = (options.budget or 60) if explains else None
    run(command, options.m, not options.free_memory, budget, options.json)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
