"""Puts masks and scalars back into the loop that JAX has taken them out of.

When it differentiates a scan, JAX computes what does not change beforehand. A layer in the body is
then given its causal mask, its fill and its count as plain arrays, and could not be recognised.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgrad._base.tracing import parts_of_scan

# XLA fuses these into their reader, so that computing them again costs nothing.
_CHEAP = frozenset(
    {"add", "and", "broadcast_in_dim", "convert_element_type", "div", "eq", "ge", "gt", "iota"}
    | {"le", "lt", "mul", "ne", "neg", "not", "or", "reshape", "select_n", "sqrt", "sub"}
)
_MOST_STEPS = 48

Recipes = dict[Var, list[JaxprEqn]]  # The equations behind each constant, in order.


def note(eqn: JaxprEqn, recipes: Recipes) -> None:
    """Adds the equation's result, if it is a constant."""
    if eqn.primitive.name not in _CHEAP:
        return
    if all(not np.ndim(x.val) if isinstance(x, Literal) else x in recipes for x in eqn.invars):
        steps = dict.fromkeys(step for x in eqn.invars if isinstance(x, Var) for step in recipes[x])
        if len(steps) < _MOST_STEPS:
            recipes[eqn.outvars[0]] = [*steps, eqn]


def _is_of_note(x: Any, steps: list[JaxprEqn]) -> bool:
    return x.aval.dtype == bool or all(step.primitive.name != "iota" for step in steps)


def with_constants_inside(eqn: JaxprEqn, recipes: Mapping[Var, list[JaxprEqn]]) -> JaxprEqn:
    """A scan or a call whose body computes those itself, or else the very same equation."""
    if not (key := {"scan": "jaxpr", "closed_call": "call_jaxpr"}.get(eqn.primitive.name)):
        return eqn
    body = eqn.params[key].jaxpr
    count = parts_of_scan(eqn, body)[0] if key == "jaxpr" else len(eqn.invars)
    invars, steps = list(body.invars), list[JaxprEqn]()
    for i, x in enumerate(eqn.invars[:count]):
        if not isinstance(x, Var) or x not in recipes or not _is_of_note(x, recipes[x]):
            continue
        own: dict[Any, Var] = {step.outvars[0]: Var(step.outvars[0].aval) for step in recipes[x]}
        own[x], invars[i] = invars[i], Var(invars[i].aval)
        for step in recipes[x]:
            operands = [own[y] if isinstance(y, Var) else y for y in step.invars]
            steps.append(step.replace(operands, [own[step.outvars[0]]]))
    if not steps:
        return eqn
    body = body.replace(invars=invars, eqns=[*steps, *body.eqns], debug_info=body.debug_info)
    return eqn.replace(params=eqn.params | {key: eqn.params[key].replace(jaxpr=body)})
