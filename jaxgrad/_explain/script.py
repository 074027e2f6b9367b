"""`python -m jaxgrad run --explain`: keeps the steps that a script compiles, to report on them."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxgrad._base import internals, tracing
from jaxgrad._explain import explain

_STAND_INS = jax.ShapeDtypeStruct, jax.ref.AbstractRef


class _Step(NamedTuple):
    program: ClosedJaxpr
    # Each argument of its first call and where that was. A copy on the host survives donation, and
    # leaves a GPU's memory to the script.
    arguments: list[tuple[Any, Any]]


@contextlib.contextmanager
def explaining(out: Path | None) -> Iterator[None]:
    """At its end, reports on each function that was jitted, other than JAX's own."""
    steps: dict[str, _Step] = {}

    def keep(program: ClosedJaxpr, platforms: Any) -> ClosedJaxpr:
        info = program.jaxpr.debug_info
        is_users = info.func_filename and not tracing.is_own_file(info.func_filename)
        if is_users and info.func_src_info not in steps:
            steps[info.func_src_info] = _Step(program, _arguments(program))
        return program

    internals.before_lowering.add(keep, first=True)
    try:
        yield
    finally:
        internals.before_lowering.remove(keep)
        _report(steps, out)


def _arguments(program: ClosedJaxpr) -> list[tuple[Any, Any]]:
    given = None if program.effects else internals.arguments_being_lowered()
    if given is None or len(given) != len(program.in_avals) or not all(map(_is_local, given)):
        return [(_stand_in(aval), None) for aval in program.in_avals]
    return [(_on_host(x), x.sharding if getattr(x, "committed", False) else None) for x in given]


def _stand_in(aval: Any) -> Any:
    """A ref keeps its own type, since JAX would take a `ShapeDtypeStruct` for an array."""
    return (
        aval
        if isinstance(aval, jax.ref.AbstractRef)
        else jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    )


def _is_local(x: Any) -> bool:
    return getattr(x, "is_fully_addressable", True)


def _on_host(x: Any) -> Any:
    """On a CPU, NumPy's view of an array would stop it from being donated."""
    x = x[...] if isinstance(x, jax.Ref) else x  # Newer JAX lowers a pure function of its value.
    return jax.tree.map(lambda x: x.copy(), jax.device_get(x)) if tracing.is_array(x) else x


def _report(steps: dict[str, _Step], out: Path | None) -> None:
    reports = {}
    if not steps:
        print("jaxgrad: the script jitted no function. Put jax.jit on its step.", file=sys.stderr)
    for name, (program, kept) in steps.items():
        print(f"\n==== {name}\n", file=sys.stderr)
        try:
            arguments = [
                x if isinstance(x, _STAND_INS) else jax.device_put(x, place) for x, place in kept
            ]
            report = explain(jaxpr_as_fun(program), *arguments, measure=True)
        except Exception as error:  # It must not hide the other reports, or the script's own error.
            print(f"jaxgrad could not explain it: {error!r}", file=sys.stderr)
            continue
        print(report, file=sys.stderr)
        reports[name] = report.to_dict()
    if out:
        out.write_text(json.dumps(reports, indent=1))
