"""Recognises exp(x - max(x)), which softmax, log-softmax and logsumexp all begin with."""

import math
from typing import NamedTuple

from jaxgrad._rewrite.canonical import Node, View, without_units


class Shifted(NamedTuple):
    exp: Node
    difference: Node
    x: View  # In the shape in which its maximum is taken.
    maximum: Node
    is_stopped: bool  # Whether the shift has no derivative.
    is_guarded: bool  # Whether it is zero where the maximum is not finite.

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(a for a in map(int, self.maximum.params["axes"]) if self.x.shape[a] > 1)


def shifted(exp: Node) -> Shifted | None:
    difference = exp.operands[0].node.source
    if difference.name != "sub" or exp.operands[0].node.size != exp.size:
        return None
    x, shift = difference.operands
    node, is_stopped, is_guarded = shift.node.source, False, False
    while node.name != "reduce_max":
        inner = [view.node.source for view in node.operands]
        if node.name == "stop_gradient":
            is_stopped = True
        elif node.name == "max" and -math.inf in (constants := [y.constant for y in inner]):
            del inner[constants.index(-math.inf)]
        elif node.name == "select_n" and _is_guard(*inner):
            is_guarded = True
        else:
            return None
        if (node := inner[-1]).size != shift.node.size:
            return None
    [of_maximum] = node.operands
    kept = [1 if a in node.params["axes"] else n for a, n in enumerate(of_maximum.shape)]
    rows = tuple(k for k, n in zip(kept, of_maximum.shape, strict=True) if n != 1)
    is_aligned = without_units(of_maximum.shape) == without_units(difference.shape)
    if of_maximum.node.source is not x.node.source or not is_aligned or difference.reads(1) != rows:
        return None
    return Shifted(exp, difference, of_maximum, node, is_stopped, is_guarded)


def _is_guard(test: Node, *cases: Node) -> bool:
    is_finite = test.name == "is_finite" and test.given[0].source is cases[-1]
    return is_finite and len(cases) == 2 and cases[0].constant == 0
