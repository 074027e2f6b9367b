"""Shows the policy of `jax.checkpoint` a primitive of ours as the JAX op that it stands for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import Saveable
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval as pe

from jaxgrad._base.tracing import allowing_types

# The primitives that JAX's policies tell apart.
_COSTLY = (lax.conv_general_dilated_p, lax.dot_general_p)


def saved_as(primitive: Primitive, stock: Callable[..., Any]) -> None:
    """`stock(spec, *operands)` is the op as JAX writes it."""
    pe.partial_eval_jaxpr_custom_rules[primitive] = partial(_rule, stock)


def _rule(
    stock: Callable[..., Any],
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    recomputed: Sequence[bool],
    eqn: JaxprEqn,
) -> tuple[Any, ...]:
    """Gives the equation for each pass, the same two flags for its result, and the residuals."""
    operands = zip(eqn.invars, recomputed, strict=True)
    residuals = [x for x, is_there in operands if isinstance(x, Var) and not is_there]
    if any(unknown):
        return None, eqn, [True], [True], residuals

    types = [x.aval for x in eqn.invars]
    with eqn.ctx.manager, allowing_types(types):
        written = jax.make_jaxpr(partial(stock, eqn.params["spec"]))(*types).eqns
    for shown in (eqn, *(step for step in written if step.primitive in _COSTLY)):
        verdict = policy(shown.primitive, *(x.aval for x in shown.invars), **shown.params)
        if verdict in (True, Saveable):
            return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], residuals
