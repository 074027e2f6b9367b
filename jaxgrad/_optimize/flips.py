"""Rules for `jnp.flip`."""

from jax.extend.core import JaxprEqn

from jaxgrad._optimize.graph import Graph, Op, View
from jaxgrad.ops.flip import Reversal, flip_grad_p, flip_p

FLIPS = (flip_p, flip_grad_p)


def flip(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """rev(x)"""
    if eqn.primitive.name != "rev":
        return None
    x = graph.view(eqn.invars[0])
    axes = tuple(sorted(int(axis) for axis in eqn.params["dimensions"] if x.shape[axis] != 1))
    primitive = flip_grad_p if graph.is_backward(eqn) else flip_p
    return Op(primitive, Reversal(axes), (x,), (View.of(eqn.outvars[0]),)) if axes else None


def chain(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """flip(flip(x)), which reverses the axes that only one of them names."""
    outer = graph.op_at(eqn, *FLIPS)
    inner = outer and graph.fusible_op(outer.operands[0], *FLIPS)
    if not outer or not inner or inner.results[0].shape != outer.operands[0].shape:
        return None
    axes = tuple(sorted(set(inner.spec.axes) ^ set(outer.spec.axes)))
    return Op(outer.primitive, Reversal(axes), inner.operands, outer.results)
