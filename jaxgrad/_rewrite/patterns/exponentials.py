"""Recognises exp(x - max(x)), which softmax, log-softmax and logsumexp all begin with."""

import functools
import math
from typing import NamedTuple

from jaxgrad._rewrite.algebra import axes
from jaxgrad._rewrite.algebra.axes import Layout
from jaxgrad._rewrite.canonical import Node, View


class Shifted(NamedTuple):
    exp: Node
    difference: Node
    x: View
    axes: tuple[int, ...]  # The long ones that the maximum is taken along.
    maximum: Node
    is_transposed: bool  # Whether that was taken with x's axes in another order.
    is_stopped: bool  # Whether the shift has no derivative.
    is_guarded: bool  # Whether it is zero where the maximum is not finite.


def shifted(exp: Node) -> Shifted | None:
    difference = exp.operands[0].node.source
    if (
        difference.name != "sub"
        or not exp.size == difference.operands[0].node.size == difference.size
    ):
        return None
    return axes.with_axes_of(difference.shape, functools.partial(_read, exp, difference))


def _read(exp: Node, difference: Node, layout: Layout) -> Shifted | None:
    x, shift = difference.operands
    node, rows = shift.node.source, axes.of_operand(layout, difference.shape, shift)
    along = tuple(a for a, (m, n) in enumerate(zip(shift.shape, x.shape, strict=True)) if m != n)
    steps = set[str]()
    while node.name != "reduce_max":
        inner = [view.node.source for view in node.operands]
        if node.name == "transpose":
            rows = axes.untransposed(rows, node)
        elif node.name == "max" and -math.inf in (constants := [y.constant for y in inner]):
            del inner[constants.index(-math.inf)]
        elif node.name != "stop_gradient" and not (node.name == "select_n" and _is_guard(*inner)):
            return None
        steps.add(node.name)
        if (node := inner[-1]).size != shift.node.size:
            return None

    [of_maximum], source = node.operands, x.node.source
    while source is not of_maximum.node.source and source.name == "transpose":
        layout, source = axes.untransposed(layout, source), source.operands[0].node.source
        steps.add("transpose")
    parts = (
        enumerate(axes.apart(layout, of_maximum.shape))
        if source is of_maximum.node.source
        else None
    )
    if not parts or rows != axes.together(
        [p for a, p in parts if a not in node.params["axes"]], node.shape
    ):
        return None
    flags = (name in steps for name in ("transpose", "stop_gradient", "select_n"))
    return Shifted(exp, difference, x, along, node, *flags)


def _is_guard(test: Node, *cases: Node) -> bool:
    is_finite = test.name == "is_finite" and test.given[0].source is cases[-1]
    return is_finite and len(cases) == 2 and cases[0].constant == 0
