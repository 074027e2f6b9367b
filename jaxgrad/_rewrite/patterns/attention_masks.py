"""Takes a mask of attention apart, so that XLA need not build it whole."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad._rewrite.algebra import axes
from jaxgrad._rewrite.algebra.axes import Axis, Order
from jaxgrad._rewrite.algebra.region import Input, source_of
from jaxgrad._rewrite.canonical import View
from jaxgrad._rewrite.constants import Recipe, uniform
from jaxgrad.ops.attention.primitives import ENDLESS

_MOST_EVALUATED = 1 << 28  # Elements of a constant mask that are worked out while compiling.


class Mask(NamedTuple):
    given: Input
    is_negated: bool = False


def factors(mask: Mask) -> Iterator[Mask]:
    """Boolean arrays that are all true just where the mask is."""
    mask = mask._replace(given=source_of(mask.given))
    (view, layout), is_negated = mask
    node = view.node.source

    def operand(x: View, negated: bool = is_negated) -> Mask:
        return Mask(Input(x, axes.of_operand(layout, node.shape, x)), negated)

    if uniform(node) == (not is_negated):
        return
    if node.name == "not":
        yield from factors(operand(node.operands[0], not is_negated))
    elif node.name == ("or" if is_negated else "and"):
        for x in node.operands:
            yield from factors(operand(x))
    elif node.name in ("eq", "ne") and uniform(node.operands[1].node) == 0:
        # flax carries its masks as floats.
        cast = node.operands[0]
        inner = cast.node.source
        if inner.name == "convert_element_type" and inner.given[0].dtype == bool:
            booleans = View(inner.given[0], cast.shape)
            yield from factors(operand(booleans, is_negated != (node.name == "eq")))
        else:
            yield mask
    else:
        yield mask


def window_of(mask: Mask, queries: Axis, keys: Axis) -> tuple[int, int] | None:
    """How far back and ahead a query sees, if the mask is a constant band."""
    node, order = mask.given.view.node.source, mask.given.order
    if not node.is_fixed or node.size > _MOST_EVALUATED or not {queries, keys} <= {*order}:
        return None
    return _window(Recipe(node), mask.is_negated, order, queries, keys)


@functools.lru_cache(maxsize=64)
def _window(
    recipe: Recipe, is_negated: bool, order: Order, queries: Axis, keys: Axis
) -> tuple[int, int] | None:
    seen = recipe.evaluate().reshape([axis.size for axis in order])
    seen = np.moveaxis(seen, (order.index(queries), order.index(keys)), (-2, -1))
    first = seen[(0,) * (seen.ndim - 2)]
    # Each diagonal must be uniform, and those that are open must be side by side.
    if not (seen == first).all() or not np.array_equal(first[1:, 1:], first[:-1, :-1]):
        return None
    diagonals = np.concatenate([first[:0:-1, 0], first[0]]) != is_negated
    [distances] = np.nonzero(diagonals)
    if not distances.size or distances[-1] - distances[0] >= distances.size:
        return None
    back, ahead = queries.size - 1 - int(distances[0]), int(distances[-1]) - (queries.size - 1)
    return ENDLESS if diagonals[0] else back, ENDLESS if diagonals[-1] else ahead
