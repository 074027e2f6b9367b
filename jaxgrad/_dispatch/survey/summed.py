"""Does a broadcast reach a sum, with no array on the way that XLA would have to build?"""

from collections.abc import Sequence
from typing import Any

from jaxgrad._core.neighbours import Summed
from jaxgrad._dispatch.survey.flow import SLICES, Array, Flow, Kind, Step

_SUMS = frozenset({"reduce", "reduce_sum", "reduce_window_sum"})
# Primitives that may change which axis of an array is the outermost.
_MOVES = SLICES | {"gather", "reshape", "transpose"}
# XLA:CPU runs a smaller sum on one thread.
_THREADED_SUM = 4096


def among(flow: Flow, is_part: bool) -> dict[Array, Summed]:
    spread: set[Array] = set()  # Those that XLA can reduce to one broadcast.
    for array in flow.arrays:
        step = array.step
        if array.kind is Kind.FUSED:
            copies = step.name in ("broadcast_in_dim", "tile") or (step.op and step.op.broadcasts)
            is_spread = copies or _are_spread(step.operands, spread)
        else:
            is_spread = array.kind is not Kind.UNFUSED and not spread.isdisjoint(array.sources)
        if is_spread:
            spread.add(array)

    summed: dict[Array, Summed] = {}

    def note(arrays: Sequence[Array], how: Summed) -> None:
        for array in arrays:
            if array in spread and (array.size or 0) >= _THREADED_SUM:
                summed[array] = max(summed.get(array, how), how)

    for step in flow.steps:
        if not spread.isdisjoint(step.operands) and (how := _summing(step, spread)):
            note(step.operands, how)
    note(flow.outputs if is_part else (), Summed.OUTERMOST)
    for array in reversed(flow.arrays):
        if array in summed:
            moves = array.kind is Kind.FUSED and array.step.name in _MOVES
            note(array.sources, Summed.MOVED if moves else summed[array])
    return summed


def _are_spread(operands: Sequence[Array], spread: set[Array]) -> bool:
    """Whether all the largest are broadcasts, which XLA may move past the op that reads them."""
    most = max((array.size or 0 for array in operands), default=0)
    return most > 1 and all(array in spread or (array.size or 0) < most for array in operands)


def _summing(step: Step, spread: set[Array]) -> Summed:
    """How it sums its operands, if XLA can make those one broadcast."""
    if step.name == "dot_general":  # XLA makes a sum of products of one with no free axes.
        return Summed.OUTERMOST if spread.issuperset(step.operands) else Summed.NEVER
    is_sum = step.name in _SUMS or (step.op and step.op.computes)
    if not is_sum or not _are_spread(step.operands, spread):
        return Summed.NEVER
    before, after = step.operands[0].size, step.results[0].size
    if before is None or after is None or after >= before > 0:
        return Summed.NEVER
    x: Any = step.eqn.invars[0].aval
    y, outermost = step.results[0].aval, next((a for a, n in enumerate(x.shape) if n != 1), 0)
    if step.name == "reduce_sum":
        return Summed.OUTERMOST if outermost in step.eqn.params["axes"] else Summed.INSIDE
    is_kept = x.ndim == y.ndim and x.shape[outermost] == y.shape[outermost]
    return Summed.INSIDE if is_kept else Summed.OUTERMOST
