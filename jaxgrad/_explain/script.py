"""`python -m jaxgrad run --explain`: watches a script's jitted functions, and reports on those
that took its time."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxgrad._base import internals, tracing
from jaxgrad._explain import explain, layout, verdicts
from jaxgrad._explain.report import Report

_STAND_INS = jax.ShapeDtypeStruct, jax.ref.AbstractRef
# A function with less of the jitted time than this is not worth compiling twice more.
_LEAST_SHARE = 0.03
# Comparing takes at least one call under each `jit`, and one to judge the results by.
_LEAST_CALLS = 3


@dataclass
class _Function:
    """A jitted function, as it was called with its largest arguments."""

    program: ClosedJaxpr
    # Each argument and where it was. A copy on the host survives donation, and leaves a GPU's
    # memory to the script.
    arguments: list[tuple[Any, Any]]
    calls: int = 0
    seconds: float = 0  # Of all its calls, without compiling.


class _Watcher:
    def __init__(self) -> None:
        self.functions: dict[str, _Function] = {}
        self._compiled_at = 0.0

    def lowered(self, program: ClosedJaxpr, platforms: Any) -> ClosedJaxpr:
        if _is_users(program):
            stand_ins = [(_stand_in(aval), None) for aval in program.in_avals]
            self.functions.setdefault(_name(program), _Function(program, stand_ins))
        return program

    def compiled(self, event: str, *args: Any, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self._compiled_at = time.monotonic()

    def called(self, program: ClosedJaxpr, args: Sequence[Any], call: Callable[[], Any]) -> None:
        function = self.functions.setdefault(_name(program), _Function(program, []))
        is_larger = program is not function.program and _size(program) > _size(function.program)
        if is_larger or not function.calls:
            function.program, function.arguments = program, _copies(program, args)
        function.calls += 1
        jax.block_until_ready(args)
        start = time.monotonic()
        try:
            jax.block_until_ready(call())
        finally:
            function.seconds += time.monotonic() - max(start, self._compiled_at)


@contextlib.contextmanager
def explaining(out: Path | None, budget: float) -> Iterator[None]:
    """At its end, spends about `budget` seconds on the jitted functions, other than JAX's own."""
    watcher, start = _Watcher(), time.monotonic()
    internals.before_lowering.add(watcher.lowered, first=True)
    jax.monitoring.register_event_duration_secs_listener(watcher.compiled)
    try:
        with internals.around_calls(_is_users, watcher.called):
            yield
    finally:
        internals.before_lowering.remove(watcher.lowered)
        reports = _report(watcher.functions, time.monotonic() - start, budget)
        if out:
            out.write_text(json.dumps({k: v.to_dict() for k, v in reports.items()}, indent=1))


def _name(program: ClosedJaxpr) -> str:
    return program.jaxpr.debug_info.func_src_info


def _is_users(program: ClosedJaxpr) -> bool:
    file = program.jaxpr.debug_info.func_filename
    return bool(file and not tracing.is_own_file(file))


def _size(program: ClosedJaxpr) -> int:
    return sum(getattr(aval, "size", 0) for aval in program.in_avals)


def _copies(program: ClosedJaxpr, given: Sequence[Any]) -> list[tuple[Any, Any]]:
    is_local = all(getattr(x, "is_fully_addressable", True) for x in given)
    if program.effects or len(given) != len(program.in_avals) or not is_local:
        return [(_stand_in(aval), None) for aval in program.in_avals]
    return [(_on_host(x), x.sharding if getattr(x, "committed", False) else None) for x in given]


def _stand_in(aval: Any) -> Any:
    """A ref keeps its own type, since JAX would take a `ShapeDtypeStruct` for an array."""
    return (
        aval
        if isinstance(aval, jax.ref.AbstractRef)
        else jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    )


def _on_host(x: Any) -> Any:
    """On a CPU, NumPy's view of an array would stop it from being donated."""
    x = x[...] if isinstance(x, jax.Ref) else x  # Newer JAX lowers a pure function of its value.
    return jax.tree.map(lambda x: x.copy(), jax.device_get(x)) if tracing.is_array(x) else x


def _explained(function: _Function, measure: bool, budget: float) -> Report:
    arguments = [
        x if isinstance(x, _STAND_INS) else jax.device_put(x, place)
        for x, place in function.arguments
    ]
    return explain(jaxpr_as_fun(function.program), *arguments, measure=measure, budget=budget)


def _report(functions: dict[str, _Function], seconds: float, budget: float) -> dict[str, Report]:
    """The costliest comes first, and each gets its share of what is left of the budget."""
    if not functions:
        print("jaxgrad: the script jitted no function. Put jax.jit on its step.", file=sys.stderr)
        return {}
    deadline, total = time.monotonic() + budget, sum(f.seconds for f in functions.values())
    notable = {name: f for name, f in functions.items() if f.seconds >= _LEAST_SHARE * total}
    reports, outcomes = {}, []
    for name, function in sorted(functions.items(), key=lambda item: -item[1].seconds):
        left, report = deadline - time.monotonic(), None
        least = _LEAST_CALLS * function.seconds / max(function.calls, 1)
        is_notable = notable.pop(name, None) is not None
        why_not = f"it needs a --budget of over {budget - left + least:.2g}" * (left <= least)
        why_not = why_not if is_notable else "it took little of the time"
        if left > 0 and is_notable:
            others = sum(f.seconds for f in notable.values())
            share = function.seconds / (function.seconds + others) if others else 1
            print(f"\n==== {name}\n", file=sys.stderr)
            try:
                report = reports[name] = _explained(function, not why_not, max(share * left, least))
                print(report, file=sys.stderr)
                why_not = why_not or report.not_run or ""
            except Exception as error:  # It must not hide the other reports, or the script's error.
                why_not = f"jaxgrad could not explain it: {error!r}"
        step = report.step if report is not None else None
        outcomes.append(verdicts.Outcome(name, function.calls, function.seconds, step, why_not))
    text = layout.as_text(verdicts.of_script(outcomes, seconds))
    print(f"\n==== The whole script\n\n{text}", file=sys.stderr)
    return reports
