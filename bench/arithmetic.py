"""The multiply-adds that a function needs, and how fast this machine can do any."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxgrad._base.tracing import type_of, without_dead_code
from jaxgrad._explain.timing import peak_rate


def useful_flops(f: Callable[..., Any], *args: Any) -> float:
    """Those of its products and convolutions as direct sums, so minimal filtering can pass the
    peak. The zeros between spaced elements do not count, and padding does."""
    return _of_jaxpr(without_dead_code(jax.make_jaxpr(f)(*args).jaxpr))


def _of_jaxpr(jaxpr: Jaxpr) -> float:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(eqn: JaxprEqn) -> float:
    name, params = eqn.primitive.name, eqn.params
    if name not in ("conv_general_dilated", "dot_general"):
        return params.get("length", 1) * sum(map(_of_jaxpr, jaxprs_in_params(params)))
    other, result = type_of(eqn.invars[1]), type_of(eqn.outvars[0])
    if name == "dot_general":
        return (
            2 * result.size * math.prod(other.shape[a] for a in params["dimension_numbers"][0][1])
        )
    terms = other.size / other.shape[params["dimension_numbers"].rhs_spec[0]]
    return 2 * result.size * terms / math.prod(params["lhs_dilation"])


def peak_round(flops: float) -> float:
    """The seconds that so many take in float32, when every core does nothing else."""
    return flops / 2 / peak_rate()
