"""Does everything that needs a real GPU, and writes one report.

It needs nvcc and, in this Python: jax with its CUDA plugin, nanobind, scikit-build-core, CMake,
pytest and PyTorch. It uses no network and installs nothing outside its own folder.
"""

import argparse
import dataclasses
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]
ON_DEVICE = [*PYTEST, "tests/cuda/test_strategies.py", "-k", "on_the_device"]

DESCRIBE = """
import jax, jaxgrad._cuda as kernels
print("jax", jax.__version__, "on", [device.device_kind for device in jax.devices()])
print("kernels built for", kernels.architectures(), kernels.why_unusable())
assert jax.default_backend() == "gpu", "JAX sees no GPU"
assert not kernels.why_unusable()
"""


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    seconds: int  # After this it is stopped, so that the report is always written.
    env: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float
    output: str


def stages(folder: Path, bench_filter: list[str]) -> list[list[Step]]:
    """The steps of one stage run side by side. The benchmark has the GPU to itself."""
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    install += ["--no-deps", "--upgrade", f"--target={folder / 'site'}", str(ROOT)]
    install += [f"--config-settings=build-dir={folder / 'cmake'}"]
    building = {"JAXGRAD_CUDA": "ON", "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count())}

    # Each buffer is an allocation of its own, or an overrun would stay inside XLA's pool.
    unpooled = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    sanitizer += ["--kernel-name", "kns=jaxgrad"]
    checks = [
        Step("every strategy", ON_DEVICE, 180),
        Step("in CUDA graphs", ON_DEVICE, 180, {"XLA_FLAGS": "--xla_gpu_graph_min_graph_size=1"}),
        *(
            Step(tool, [*sanitizer, f"--tool={tool}", *ON_DEVICE], 180, unpooled)
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
        *(
            Step(path.stem, [*PYTEST, str(path), "-k", "kernel and not emulator"], 180)
            for path in sorted(ROOT.glob("tests/ops/test_*.py"))
        ),
    ]
    bench = [sys.executable, "-m", "bench", "--shapes=main", "--rounds=1", *bench_filter]
    bench += [f"--out={folder / 'bench.json'}", "--against", "auto", "jnp", "torch", "limit"]
    return [
        [Step("build", install, 600, building)],
        [Step("device", [sys.executable, "-c", DESCRIBE], 60)],
        checks,
        [Step("benchmark", bench, 330)],
    ]


def run_stage(steps: list[Step], folder: Path) -> list[Outcome]:
    path = [str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }

    def run(step: Step) -> Outcome:
        start, output = time.monotonic(), ""
        if not shutil.which(step.command[0]):
            return Outcome(step, f"not run: no {step.command[0]}", 0, output)
        with open(folder / f"{step.name.replace(' ', '-')}.log", "w+") as log:
            try:
                code = subprocess.run(
                    step.command,
                    cwd=ROOT,
                    env=env | step.env,
                    stdout=log,
                    stderr=log,
                    timeout=step.seconds,
                ).returncode
                verdict = "FAILED" if code else "passed"
            except subprocess.TimeoutExpired:
                verdict = "TIMED OUT"
            log.seek(0)
            output = log.read()
        print(f"{step.name}: {verdict}", flush=True)
        return Outcome(step, verdict, time.monotonic() - start, output)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(run, steps))


def render(outcomes: list[Outcome]) -> str:
    lines = ["# GPU check", "", "| Step | Outcome | Seconds |", "|---|---|--:|"]
    lines += [f"| {o.step.name} | {o.verdict} | {o.seconds:.0f} |" for o in outcomes]
    for o in outcomes:
        if o.step.name in ("device", "benchmark") or (o.verdict != "passed" and o.output):
            lines += ["", f"## {o.step.name}", "", "```", *o.output.splitlines()[-400:], "```"]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument(
        "--match", default="", help="benchmark only the cases with this in their name"
    )
    parser.add_argument(
        "--keep-going", action="store_true", help="with no GPU, rehearse the rest on the CPU"
    )
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    outcomes: list[Outcome] = []
    for steps in stages(folder, [f"--match={args.match}"]):
        outcomes += run_stage(steps, folder)
        (folder / "report.md").write_text(render(outcomes))
        last = outcomes[-1]
        needed = ("build",) if args.keep_going else ("build", "device")
        if last.step.name in needed and last.verdict != "passed":
            print(last.output[-3000:])
            break
    print(f"Wrote {folder / 'report.md'}.")
    sys.exit(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
