"""Lowers a traced program, and gives a row for each op of ours in it and for each near miss."""

import functools
import sysconfig
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxgrad._base import tracing
from jaxgrad._core import lowering, sharding
from jaxgrad._core.decision import Route, Site
from jaxgrad._core.op import OPS
from jaxgrad._core.primitive import COMPOSITES
from jaxgrad._explain.report import Finding, Row
from jaxgrad._optimize import emit, misses
from jaxgrad._optimize.program import near_misses


class Listed(NamedTuple):
    row: Row
    # The arguments of `timing.seconds_and_limit`, unless the op is empty.
    alone: tuple[Any, ...] | None


def listed(traced: Any) -> list[Listed]:
    with lowering.recording() as record:
        traced.lower()
    found = []
    for eqn, sources, (site, route) in _lowered(_live(traced), record):
        operands, results = _on_one_device(eqn)
        row = _row(eqn, operands, results, site, route, sources)
        alone = eqn.primitive, eqn.params["spec"], row.implementation, operands, results
        is_empty = not all(x.size for x in operands + results)
        found.append(Listed(row, None if is_empty else (*alone, site.platform)))
    return found


def missed(traced: Any, platform: str) -> Iterator[Finding]:
    for miss in near_misses(_live(traced), platform):
        *operands, result = miss.types
        yield Finding(
            op=miss.op,
            source=_source_line((miss.source, source_info_util.current())),
            operands=tuple(x.shape for x in operands),
            results=(result.shape,),
            dtype=result.dtype,
            reason=miss.reason,
            hint=miss.hint,
            bytes_read=_bytes(operands),
            bytes_written=_bytes([result]),
        )


def restated_plainly(jaxpr: Jaxpr) -> int:
    """How many equations the rewrite replaced with JAX's own ops."""
    return sum(
        not any(_own_equations(inner, ())) if emit.is_restated(eqn) else restated_plainly(inner)
        for eqn in jaxpr.eqns
        for inner in jaxprs_in_params(eqn.params)
    )


def _live(traced: Any) -> Jaxpr:
    return tracing.without_dead_code(traced.jaxpr.jaxpr)


def _bytes(types: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in types)


def _lowered(jaxpr: Jaxpr, record: lowering.Record) -> Iterator[tuple[JaxprEqn, Any, Any]]:
    """Pairs our equations with what was recorded for them, in the order of lowering."""
    entries: dict[JaxprEqn, tuple[Site, Route]] = {}  # A function called twice is lowered once.
    for eqn, sources in _own_equations(jaxpr, (source_info_util.current(),)):
        op = OPS[eqn.primitive].name, eqn.params["spec"], eqn.params["implementation"]
        pending = record.get((*op, *(x.aval for x in eqn.invars)))
        if not pending:  # It is in a branch for another platform.
            continue
        if eqn not in entries:
            # An op whose lowering is cached has one entry for all its equations.
            entries[eqn] = pending.pop(0) if len(pending) > 1 else pending[0]
        yield eqn, sources, entries[eqn]


def _own_equations(
    jaxpr: Jaxpr, callers: tuple[Any, ...], in_library: bool = False
) -> Iterator[tuple[JaxprEqn, tuple[Any, ...]]]:
    """Our equations at any depth, each with the sources that lead to it, innermost first."""
    for eqn in jaxpr.eqns:
        sources = callers if in_library else (eqn.source_info, *callers)
        if eqn.primitive in OPS:
            yield eqn, sources
        elif eqn.primitive in COMPOSITES:
            with eqn.ctx.manager:
                expand = functools.partial(COMPOSITES[eqn.primitive], **eqn.params)
                body = jax.make_jaxpr(expand)(*(x.aval for x in eqn.invars))
            yield from _own_equations(body.jaxpr, sources, True)
        else:
            for inner in jaxprs_in_params(eqn.params):
                yield from _own_equations(
                    inner, sources, in_library or tracing.calls_library_op(eqn)
                )


def _on_one_device(eqn: JaxprEqn) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
    """The operands and the results, cut down to one shard where their types say how."""
    operands, results = (list(map(tracing.type_of, side)) for side in (eqn.invars, eqn.outvars))
    mesh = sharding.mesh_of(operands)
    entries = sharding.kept_partitions(eqn.params["spec"], operands)
    return [tuple(sharding.shard_of(x, mesh, entries) for x in s) for s in (operands, results)]


def _row(
    eqn: JaxprEqn, operands: Any, results: Any, site: Site, route: Route, sources: tuple[Any, ...]
) -> Row:
    backend = site.backend
    return Row(
        op=OPS[eqn.primitive].name,
        source=_source_line(sources),
        operands=tuple(x.shape for x in operands),
        results=tuple(x.shape for x in results),
        dtype=max((x.dtype for x in (operands[0], *results)), key=lambda dtype: dtype.itemsize),
        implementation="kernel" if route.call else "xla",
        reason=route.reason,
        strategy=route.call.strategy(backend)
        if route.call and not isinstance(backend, str)
        else None,
        bytes_read=_bytes(operands),
        bytes_written=_bytes(results),
        rewritten=any(map(emit.is_marked, sources)),
        hint=misses.hint_for(route),
    )


def _source_line(sources: tuple[Any, ...]) -> str:
    """The innermost line of the user's own, or else that of a library such as flax."""
    installed = (*map(sysconfig.get_path, ("purelib", "platlib", "stdlib")), "<frozen ")
    frames = (frame for source in sources if source.traceback for frame in source.traceback.frames)
    lines = [(f.file_name, f.line_num) for f in frames if not tracing.is_own_file(f.file_name)]
    lines.sort(key=lambda line: line[0].startswith(installed))
    return "{}:{}".format(*lines[0]) if lines else "unknown"
