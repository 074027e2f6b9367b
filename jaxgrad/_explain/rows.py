"""Lowers a traced program, and gives a row for each op of ours in it and for each near miss."""

import functools
import re
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxgrad._base import tracing
from jaxgrad._core import sharding
from jaxgrad._core.op import OPS
from jaxgrad._dispatch import lowering, rewritten
from jaxgrad._dispatch.decision import Route
from jaxgrad._dispatch.rewritten import rewritten_p
from jaxgrad._explain import misses
from jaxgrad._explain.repeats import Values
from jaxgrad._explain.report import Finding, Row
from jaxgrad._rewrite.program import Rewrite
from jaxgrad.ops.primitive import COMPOSITES


class Listed(NamedTuple):
    row: Row
    # The arguments of `timing.time_alone`, unless the op is empty.
    alone: tuple[Any, ...] | None


def listed(traced: Any) -> list[Listed]:
    with lowering.recording() as record:
        traced.lower()
    found = []
    for eqn, written, sources, route, is_rewritten in _lowered(_live(traced), record):
        operands, results = _on_one_device(eqn)
        row = _row(eqn, written, operands, results, route, sources, is_rewritten)
        alone = eqn.primitive, eqn.params["spec"], row.implementation, operands, results
        is_empty = not all(x.size for x in operands + results)
        found.append(Listed(row, None if is_empty else (*alone, route.site.platform)))
    return found


def missed(rewrite: Rewrite) -> Iterator[Finding]:
    for op, operands, result, miss in misses.near_misses(rewrite):
        source = result.eqn and result.eqn.source_info
        yield Finding(
            op=op,
            source=_source_line((source, source_info_util.current())),
            layer=_layer([source] if source else []),
            as_written=tuple(x.shape for x in (*operands, result)),
            operands=tuple(x.shape for x in operands),
            results=(result.shape,),
            dtype=result.dtype,
            reason=miss.reason,
            hint=miss.hint,
            bytes_read=_bytes(x.atom.aval for x in operands),
            bytes_written=_bytes([result.atom.aval]),
        )


def respelled(jaxpr: Jaxpr) -> int:
    """How many times the rewrite put in nothing but JAX's own ops."""
    return sum(
        not rewritten.calls_in(eqn.params["ours"])
        if eqn.primitive is rewritten_p
        else respelled(inner)
        for eqn in jaxpr.eqns
        for inner in jaxprs_in_params(eqn.params)
    )


def _live(traced: Any) -> Jaxpr:
    return tracing.without_dead_code(traced.jaxpr.jaxpr)


def _bytes(types: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in types)


def _lowered(
    jaxpr: Jaxpr, record: lowering.Record
) -> Iterator[tuple[JaxprEqn, JaxprEqn, Any, Route, bool]]:
    """Pairs our equations with what was recorded for them, in the order of lowering."""
    routes: dict[Any, Route] = {}  # A function called twice is lowered once.
    for eqn, sources, holder in _own_equations(jaxpr, (source_info_util.current(),), Values()):
        op = OPS[eqn.primitive].name, eqn.params["spec"], eqn.params["implementation"]
        pending = record.get((*op, *(x.aval for x in _read_by(eqn))))
        if not pending:  # It is in a branch for another platform.
            continue
        if (eqn, holder) not in routes:
            # An op whose lowering is cached has one entry for all its equations.
            routes[eqn, holder] = pending.pop(0) if len(pending) > 1 else pending[0]
        is_marked = any(rewritten.SCOPE in str(source.name_stack) for source in sources)
        yield eqn, holder or eqn, sources, routes[eqn, holder], bool(holder) or is_marked


def _own_equations(
    jaxpr: Jaxpr, callers: tuple[Any, ...], values: Values, in_library: bool = False
) -> Iterator[tuple[JaxprEqn, tuple[Any, ...], JaxprEqn | None]]:
    """Our equations at any depth, each with the sources that lead to it, innermost first, and with
    the equation in which the rewrite put it. The rewrite's repeats of a call are left out."""
    for eqn in jaxpr.eqns:
        sources = callers if in_library else (eqn.source_info, *callers)
        is_library = in_library or tracing.calls_library_op(eqn)
        values.add(eqn)
        if eqn.primitive in OPS:
            yield eqn, sources, None
        elif eqn.primitive is rewritten_p:
            with values.inlined(eqn, ours := eqn.params["ours"].jaxpr):
                new = filter(values.add, ours.eqns)
                yield from ((own, sources, eqn) for own in new if own.primitive in OPS)
        elif eqn.primitive.name == "jit":
            with values.inlined(eqn, called := eqn.params["jaxpr"].jaxpr):
                yield from _own_equations(called, sources, values, is_library)
        elif eqn.primitive in COMPOSITES:
            with eqn.ctx.manager, tracing.allowing_types(x.aval for x in eqn.invars):
                expand = functools.partial(COMPOSITES[eqn.primitive], **eqn.params)
                body = jax.make_jaxpr(expand)(*(x.aval for x in eqn.invars))
            yield from _own_equations(body.jaxpr, sources, Values(), True)
        else:
            for inner in jaxprs_in_params(eqn.params):
                yield from _own_equations(inner, sources, Values(), is_library)


def _read_by(eqn: JaxprEqn) -> list[Any]:
    return eqn.invars[: OPS[eqn.primitive].arity]


def _on_one_device(eqn: JaxprEqn) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
    """The operands and the results, cut down to one shard where their types say how."""
    operands, results = (list(map(tracing.type_of, side)) for side in (_read_by(eqn), eqn.outvars))
    mesh = sharding.mesh_of(operands)
    entries = sharding.kept_partitions(eqn.params["spec"], operands)
    return [tuple(sharding.shard_of(x, mesh, entries) for x in s) for s in (operands, results)]


def _row(
    eqn: JaxprEqn,
    written: JaxprEqn,
    operands: Any,
    results: Any,
    route: Route,
    sources: Any,
    is_rewritten: bool,
) -> Row:
    backend = route.site.backend
    return Row(
        op=OPS[eqn.primitive].name,
        source=_source_line(sources),
        layer=_layer(sources),
        as_written=tuple(tracing.type_of(x).shape for x in (*written.invars, *written.outvars)),
        operands=tuple(x.shape for x in operands),
        results=tuple(x.shape for x in results),
        dtype=max(operands[0].dtype, results[0].dtype, key=lambda dtype: dtype.itemsize),
        implementation="kernel" if route.call else "xla",
        reason=route.reason,
        strategy=route.call.strategy(backend)
        if route.call and not isinstance(backend, str)
        else None,
        bytes_read=_bytes(operands),
        bytes_written=_bytes(results),
        rewritten=is_rewritten,
        hint=misses.hint_for(route),
    )


def _layer(sources: Sequence[Any]) -> str:
    """The named scopes that lead to an equation, but for ours, private ones and einsum's."""
    entries = (entry for source in reversed(sources) for entry in source.name_stack.stack)
    names = (entry.name for entry in entries if type(entry).__name__ == "Scope")
    return "/".join(name for name in names if not re.match("jaxgrad|_|.*->", name))


def _source_line(sources: tuple[Any, ...]) -> str:
    """The innermost line of the user's own, or else that of a library such as flax."""
    installed = (*map(sysconfig.get_path, ("purelib", "platlib", "stdlib")), "<frozen ")
    frames = (frame for source in sources if source.traceback for frame in source.traceback.frames)
    lines = [(f.file_name, f.line_num) for f in frames if not tracing.is_own_file(f.file_name)]
    lines.sort(key=lambda line: line[0].startswith(installed))
    return "{}:{}".format(*lines[0]) if lines else "unknown"
