"""The rewrites. Each offers an op for one equation, and may build on the offers before it."""

from collections.abc import Callable

from jax.extend.core import JaxprEqn

from jaxgrad._optimize import expansions, flips, pools, products, ragged
from jaxgrad._optimize.graph import Graph, Op, View
from jaxgrad._primitive import RULES as PRIMITIVES

Rule = Callable[[Graph, JaxprEqn], Op | None]


def own_call(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """A call of jaxgrad that leaves the implementation open."""
    if eqn.primitive not in PRIMITIVES or eqn.params["implementation"] not in ("auto", "alone"):
        return None
    operands, results = tuple(map(graph.view, eqn.invars)), tuple(map(View.of, eqn.outvars))
    return Op(eqn.primitive, eqn.params["spec"], operands, results)


# Each rule sees the whole program, from first equation to last, before the next one does.
RULES: tuple[Rule, ...] = (
    own_call,
    flips.flip,
    flips.chain,
    expansions.tile,
    expansions.broadcast_and_merge,
    expansions.split_and_sum,
    expansions.chain,
    ragged.take_by_counts,
    ragged.add_by_counts,
    pools.window_sum,
    pools.padded_window_sum,
    pools.between_transposes,
    pools.division_after,
    pools.division_before,
    products.product,
    products.conjugated_factor,
    products.broadcast_factor,
    products.expanded_factor,
    products.summed_product,
    products.product_summed_over_copies,
    products.both_gradients,
)
