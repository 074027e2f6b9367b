"""Does all that needs a real GPU, the most valuable first, and writes a report as it goes.

It needs nvcc and, in this Python: jax with its CUDA plugin, nanobind, scikit-build-core, CMake and
pytest. It uses no network and installs nothing outside its own folder. The exit status is 1 if a
step failed, and otherwise 2 if the deadline cut one short.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAGES = ("build", "self-check", "strategies", "shapes", "steps", "sanitizers")
PASSED, FAILED, LATE = "passed", "FAILED", "out of time"

# XLA's first run of a program only warms up. The second records its CUDA graph, and the third
# updates that for other buffers.
RUNS = 3

# The most that a stage may take of the time that is left, if another follows.
SHARES = {"strategies": 0.5, "shapes": 0.5, "steps": 0.7}
# Of a log that the report quotes.
LAST_LINES = 60

DESCRIBE = """
import jax, jaxgrad._cuda as kernels
print("jax", jax.__version__, "on", [device.device_kind for device in jax.devices()])
print(kernels.kernel_count(), "kernels for", kernels.architectures())
print("CUDA toolkit", kernels.toolkit_version(), "and driver", kernels.driver_version())
assert jax.default_backend() == "gpu", "JAX sees no GPU"
"""


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    quoted: bool = False  # Whether its output is in the report even if it passes.
    finds: str = ""  # For a planted fault: what the command must fail with.
    figures: Path | None = None  # The benchmark's JSON, which grows by a row at a time.


@dataclasses.dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float = 0
    output: str = ""


def plan(folder: Path, out: Path, match: str) -> dict[str, list[Step]]:
    """The steps of one stage run side by side. A benchmark has the GPU to itself."""
    python = sys.executable
    install = [python, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps"]
    install += ["--upgrade", f"--target={folder / 'site'}", str(ROOT)]
    install += [f"--config-settings=build-dir={folder / 'cmake'}"]
    building = {"JAXGRAD_CUDA": "ON", "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count())}

    pytest = [python, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]
    on_device = [*pytest, "-k", "on_the_device"]
    on_device += ["tests/cuda/test_strategies.py", "tests/cuda/test_write_back.py"]
    op_tests = sorted(ROOT.glob("tests/ops/test_*.py"))

    def bench(name: str, *options: str) -> list[Step]:
        figures = out / f"{name}.json"
        command = [python, "-m", "bench", f"--match={match}", f"--out={figures}", *options]
        return [Step(name, command, figures=figures)]

    def sanitized(tool: str, *options: str) -> list[str]:
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"]
        return [*sanitizer, python, "-m", "tests.cuda.exact_allocations", *options]

    graphs = {"XLA_FLAGS": "--xla_gpu_graph_min_graph_size=1"}
    return {
        "build": [Step("build", install, building)],
        "self-check": [
            Step("device", [python, "-c", DESCRIBE], quoted=True),
            Step("self-check", [python, "-m", "jaxgrad"], quoted=True),
        ],
        "strategies": [
            Step("every strategy", on_device),
            Step("in CUDA graphs", on_device, graphs),
            *(Step(p.stem, [*pytest, str(p), "-k", "kernel and not emulator"]) for p in op_tests),
        ],
        "shapes": bench(
            "bench", "--shapes=main", "--rounds=1", "--against", "auto", "jnp", "torch", "limit"
        ),
        "steps": bench("steps", "--suite=steps", "--rounds=2"),
        "sanitizers": [
            Step("planted overrun", sanitized("memcheck", "--overrun"), finds="Invalid __global__"),
            *(Step(tool, sanitized(tool)) for tool in ("memcheck", "racecheck", "synccheck")),
        ],
    }


def run(step: Step, env: dict[str, str], out: Path, deadline: float) -> Outcome:
    if not shutil.which(step.command[0]):
        return Outcome(step, f"skipped: there is no {step.command[0]}")
    if step.figures:
        step.figures.unlink(missing_ok=True)
    if (start := time.monotonic()) >= deadline:
        return Outcome(step, LATE)
    log = out / f"{step.name.replace(' ', '-')}.log"
    with log.open("w") as sink:
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=env | step.env, stdout=sink, stderr=sink, process_group=0
        )
    try:
        code = process.wait(deadline - start)
    except subprocess.TimeoutExpired:
        code = None
    finally:
        with contextlib.suppress(ProcessLookupError):  # Compilers and PyTorch's process go too.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    output = log.read_text(errors="replace")
    as_wanted = code != 0 and step.finds in output if step.finds else code == 0
    verdict = LATE if code is None else PASSED if as_wanted else FAILED
    return Outcome(step, verdict, time.monotonic() - start, output)


def render(outcomes: list[Outcome]) -> str:
    """Markdown for a bug report. Paths are cut down to what does not name the user."""
    lines = ["# jaxgrad's GPU check", "", "| Step | Outcome | Seconds |", "|---|---|--:|"]
    lines += [f"| {o.step.name} | {o.verdict} | {o.seconds:.0f} |" for o in outcomes]
    for o in outcomes:
        section = []
        if o.step.figures and o.step.figures.exists():
            tables = runpy.run_path(str(ROOT / "bench/report.py"))["render"]
            section += ["", tables(json.loads(o.step.figures.read_text()))]
        if o.output.strip() and (o.step.quoted or o.verdict != PASSED):
            section += ["", *(f"    {line}" for line in o.output.splitlines()[-LAST_LINES:])]
        lines += ["", f"## {o.step.name}", *section] if section else []
    return "\n".join([*lines, ""]).replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/")


def arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=ROOT / "build/gpu-check", help="keeps the build")
    add("--out", type=Path, help="gets the report, logs and figures (default: the same folder)")
    add("--deadline", type=float, default=570, help="seconds for it all (default: 570)")
    add("--stages", nargs="+", type=str.lower, choices=STAGES, default=STAGES)
    add("--match", default="", help="benchmark only the cases with this in their name")
    add("--keep-going", action="store_true", help="with no GPU, rehearse the rest on the CPU")
    args = parser.parse_args(argv)
    if not args.deadline > 0:
        parser.error(f"--deadline must be a positive number of seconds, got {args.deadline}")
    return args


def main(argv: list[str]) -> int:
    args = arguments(argv)
    deadline = time.monotonic() + args.deadline
    folder, out = args.folder.resolve(), (args.out or args.folder).resolve()
    out.mkdir(parents=True, exist_ok=True)
    path = [str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
    env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    wanted = {*args.stages, *([] if (folder / "site/jaxgrad").exists() else ["build"])}
    stages = [stage for stage in plan(folder, out, args.match).items() if stage[0] in wanted]
    needed = {"build"} if args.keep_going else {"build", "device"}
    outcomes = {step.name: Outcome(step, "not run") for _, steps in stages for step in steps}

    def note(*finished: Outcome) -> None:
        for outcome in finished:
            outcomes[outcome.step.name] = outcome
            print(f"{outcome.step.name}: {outcome.verdict}", flush=True)
        (out / "report.md").write_text(render(list(outcomes.values())))

    note()
    for name, steps in stages:
        share = 1 if name == stages[-1][0] else SHARES.get(name, 1)
        until = deadline - (deadline - time.monotonic()) * (1 - share)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for done in as_completed([pool.submit(run, step, env, out, until) for step in steps]):
                note(done.result())
        if any(step.name in needed and outcomes[step.name].verdict != PASSED for step in steps):
            break
    print(f"Wrote {out / 'report.md'}.")
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    return 1 if FAILED in verdicts else 2 if LATE in verdicts else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
