"""`jnp.flip`, which is its own gradient."""

import jax.numpy as jnp

from jaxgrad._rewrite.candidate import Applied, Candidate
from jaxgrad._rewrite.canonical import Node, long_axes
from jaxgrad._rewrite.find import Candidates, fusion
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, pattern
from jaxgrad.ops.flip import Reversal, flip_grad_p, flip_p


@pattern(
    lambda spec, x: jnp.flip(x, spec.axes),
    flip_p,
    [Example(Reversal((0,)), [(2,)])],
    needs={"rev": None},
)
def flip(m: Match) -> Guess:
    axes = tuple(a for a in long_axes(m.result.shape) if a in m.result.params["dimensions"])
    return (Reversal(axes),) if axes else None


@fusion
def flips(found: Candidates, node: Node) -> Candidate | None:
    """Two flips reverse the axes that only one of them names."""
    if not (pair := found.pair(node, flip_p, flip_grad_p)):
        return None
    inner, outer, nodes = pair
    spec = Reversal(tuple(sorted({*inner.spec.axes} ^ {*outer.spec.axes})))
    if not spec.axes:
        return Candidate(_same, None, inner.operands, (node,), nodes)
    return Candidate.of(Applied(outer.primitive, spec, inner.operands, outer.results), nodes)


def _same(spec: None, policy: object, x: object) -> object:
    return x
