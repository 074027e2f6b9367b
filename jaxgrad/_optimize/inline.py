"""Inlines nested `jit` calls, as XLA will, so that an op's real neighbours can be seen."""

from typing import Any

import jax
from jax.core import Atom
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgrad._tracing import calls_library_op


def inlined(jaxpr: Jaxpr) -> Jaxpr:
    eqns: list[JaxprEqn] = []
    outvars = _copy(jaxpr, {}, None, False, eqns)
    return jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=jaxpr.debug_info)


def _is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether the equation is a `jit` that says nothing beyond its body."""
    if eqn.primitive.name != "jit":
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        eqn.effects
        or eqn.ctx.xla_metadata
        or params["jaxpr"].consts
        or params["compiler_options_kvs"]
        or any((*params["in_layouts"], *params["out_layouts"]))
        or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    )


def _copy(
    jaxpr: Jaxpr, renamed: dict[Var, Atom], caller: Any, blame_caller: bool, eqns: list[JaxprEqn]
) -> list[Atom]:
    """Appends the equations to `eqns`. `caller` is the source of the call, or None at the top."""

    def read(atoms: list[Atom]) -> list[Atom]:
        return [renamed.get(x, x) if isinstance(x, Var) else x for x in atoms]

    for eqn in jaxpr.eqns:
        source, outvars = eqn.source_info, eqn.outvars
        if caller is not None:
            source = source.replace(
                name_stack=caller.name_stack + source.name_stack,
                traceback=caller.traceback if blame_caller else source.traceback,
            )
        if _is_plain_call(eqn):
            body = eqn.params["jaxpr"].jaxpr
            scope = source.replace(name_stack=source.name_stack.extend(eqn.params["name"]))
            arguments = dict(zip(body.invars, read(eqn.invars), strict=True))
            results = _copy(body, arguments, scope, calls_library_op(eqn), eqns)
            renamed.update(zip(outvars, results, strict=True))
            continue
        if caller is not None:  # One body may be inlined many times.
            outvars = [Var(var.aval) for var in outvars]
            renamed.update(zip(eqn.outvars, outvars, strict=True))
        eqns.append(eqn.replace(invars=read(eqn.invars), outvars=outvars, source_info=source))
    return read(jaxpr.outvars)
