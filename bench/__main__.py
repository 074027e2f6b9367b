"""Times jaxgrad beside native XLA, PyTorch and the memory limit."""

import argparse
import importlib.util
import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jax

from bench import (
    data_parallel,
    layers,
    machine,
    models,
    ops,
    optimized,
    overhead,
    programs,
    report,
    scaling,
    small_programs,
    steps,
)
from bench.cases import FAMILIES, all_cases
from bench.drawn import drawn_cases
from bench.torch_peer import TorchPeer
from jaxgrad import _cpu

SUITES = (
    "ops",
    "layers",
    "models",
    "programs",
    "steps",
    "optimized",
    "overhead",
    "scaling",
    "small",
    "parallel",
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "--suite", nargs="+", choices=SUITES, default=["ops"], help="what to measure (default: ops)"
    )
    add("--op", nargs="+", choices=FAMILIES, help="only these ops")
    add("--match", default="", metavar="TEXT", help="only cases and steps whose names contain this")
    add("--shapes", choices=("main", "extra", "all"), default="all", help="which single ops")
    add("--seed", type=int, help="draws the small programs and the shapes of ops and layers")
    add(
        "--size",
        nargs="+",
        choices=steps.SIZES,
        default=["medium"],
        help="the sizes of the whole steps",
    )
    add(
        "--against",
        nargs="*",
        choices=ops.CONTENDERS[1:],
        default=ops.CONTENDERS[1:],
        help="what to time beside the kernels",
    )
    add("--rounds", type=int, default=12, help="how many turns each contender has")
    add("--keep-memory", action="store_true", help="keep XLA's buffers mapped, as enable() does")
    add("--no-huge-pages", action="store_true", help="turn transparent huge pages off for this run")
    add(
        "--out",
        type=Path,
        default=Path("build/bench.json"),
        help="the JSON file; the chart goes beside it",
    )
    add(
        "--compare",
        nargs=2,
        type=Path,
        metavar=("BEFORE", "AFTER"),
        help="compare two JSON files, and measure nothing",
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    if not {"jnp", "xla"} & set(args.against):
        parser.error("--against must include jnp or xla, to check the results with")
    return args


def _jobs(
    args: argparse.Namespace, torch: TorchPeer | None
) -> list[tuple[str, Callable[[], Iterable[report.Row]]]]:
    contenders = ["kernel", *args.against]
    cases = [
        case
        for case in (all_cases() if args.seed is None else drawn_cases(args.seed))
        if case.op in (args.op or FAMILIES)
        and args.match in case.name
        and args.shapes != ("main" if case.extra else "extra")
        and (case.has_cuda_kernels or jax.default_backend() == "cpu")
    ]
    chosen_steps = [
        (step, size) for step in steps.STEPS if args.match in step.__name__ for size in args.size
    ]
    jobs = {
        "ops": [partial(ops.measure, case, contenders, torch, args.rounds) for case in cases],
        "layers": [
            partial(layers.measure, args.seed or 0, index, torch, args.rounds)
            for index, layer in enumerate(layers.drawn_layers(args.seed or 0))
            if args.match in f"{layer.kind} {layer.label}"
        ],
        "models": [
            partial(models.measure, name, torch, args.rounds)
            for name in models.MODELS
            if args.match.lower() in name.lower()
        ],
        "programs": [
            partial(programs.measure, name, args.rounds)
            for name in programs.PROGRAMS
            if args.match in name
        ],
        "steps": [partial(steps.measure, *pair, contenders, args.rounds) for pair in chosen_steps],
        "optimized": [partial(optimized.measure, args.rounds)],
        "overhead": [partial(overhead.measure, args.rounds)],
        "small": [
            partial(small_programs.measure, args.seed or 0, index, args.match, args.rounds)
            for index in range(small_programs.COUNT)
        ],
        "parallel": [
            partial(data_parallel.measure, name, args.rounds) for name in data_parallel.NETWORKS
        ],
        "scaling": [partial(scaling.measure, args.rounds)],
    }
    return [(suite, job) for suite in args.suite for job in jobs[suite]]


def _with_progress(jobs: list[Any]) -> Iterable[Any]:
    if importlib.util.find_spec("tqdm") is None:
        return jobs
    return importlib.import_module("tqdm").tqdm(jobs, unit="case", disable=None)


def _save(run: report.Run, path: Path) -> None:
    """In one step, so that a run that is stopped leaves every row that it finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + ".part")
    unfinished.write_text(json.dumps(run, indent=1))
    unfinished.replace(path)


def _draw(run: report.Run, path: Path) -> None:
    has_limits = any("limit" in row["seconds"] for row in run.get("ops", ()))
    if not has_limits and "models" not in run:
        return
    try:
        from bench import chart
    except ModuleNotFoundError:
        print("Install matplotlib to get a chart.")
        return
    title = ", ".join(f"{k}: {v}" for k, v in run["machine"].items())
    if has_limits:
        chart.draw_ops(run["ops"], title, picture := path.with_suffix(".png"))
        print(f"Wrote {picture}.")
    if "models" in run:
        chart.draw_models(run["models"], title, picture := path.with_suffix(".models.png"))
        print(f"Wrote {picture}.")


def main() -> None:
    args = _arguments()
    if args.compare:
        print(report.compare(*(json.loads(path.read_text()) for path in args.compare)))
        return
    # JAX would take most of a GPU's memory at once, and PyTorch needs some.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "parallel" in args.suite:
        jax.config.update("jax_num_cpu_devices", data_parallel.DEVICES)
    if args.no_huge_pages:
        machine.disable_huge_pages()
    with_torch = bool({"ops", "layers", "models"} & set(args.suite)) and "torch" in args.against
    with_torch &= TorchPeer.is_installed()
    torch = TorchPeer("cpu" if jax.default_backend() == "cpu" else "cuda") if with_torch else None
    run: report.Run = {"machine": machine.describe(with_torch)}
    try:
        if not (jobs := _jobs(args, torch)):
            raise SystemExit("No case matches these filters.")
        for suite, job in _with_progress(jobs):
            # Models and programs are timed both with and without kept memory.
            _cpu.recycle_buffers(args.keep_memory and suite not in ("models", "programs"))
            for row in job():
                run.setdefault(suite, []).append(row)
                _save(run, args.out)
    finally:
        if torch:
            torch.close()
    print(report.render(run))
    print(f"\nWrote {args.out}.")
    _draw(run, args.out)


if __name__ == "__main__":
    main()
