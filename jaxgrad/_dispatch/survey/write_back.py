"""May a result be fused into an in-place update of an array that its op still reads?

That needs an update of the very same array, and two can only be one if they are of one size. So
this works with sets of sizes, which have a bit for each.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

from jaxgrad._dispatch.survey.flow import Array, Flow

_UPDATES = frozenset({"addupdate", "call_exported", "dynamic_update_slice", "swap"})
_ANY_SIZE = -1
_OUTSIDE = 1  # The arrays of a program that this one is a part of.


class WriteBack:
    def __init__(self, flow: Flow, is_part: bool) -> None:
        self._bits: dict[int, int] = {}
        unrolled = [body for body in flow.bodies if body.step.eqn.params.get("unroll", 1) != 1]

        # For each array, its own size and those of all the arrays that it may be computed from.
        self._reads = reads = dict.fromkeys(flow.inputs, _OUTSIDE * is_part)
        reads |= {array: _ANY_SIZE for body in unrolled for array in body.inputs}
        for array in flow.arrays:
            own = reads.get(array, 0) | self._bit(array.size)
            reads[array] = own | _union(reads[source] for source in array.sources)

        # For each array, the sizes of the arrays that it may be written into in place.
        self._updates = updates = dict.fromkeys(flow.arrays, 0)
        for step in flow.steps:
            if step.name in _UPDATES or step.name.startswith("scatter"):
                is_known = step.name != "call_exported" and not step.scope.on_shards
                size = (step.operands[0].size or None) if is_known else None
                for array in step.operands[1:] if size else step.operands:
                    updates[array] |= self._bit(size)
        for body in unrolled:  # One step's results go on to the updates of the next.
            within = _union(updates[array] for array in body.arrays)
            updates |= {array: updates[array] | within for array in body.outputs}
        updates |= {array: updates[array] | _OUTSIDE * is_part for array in flow.outputs}
        for array in reversed(flow.arrays):
            for source in array.sources:
                updates[source] |= updates[array]

    def is_between(self, operands: Sequence[Array], results: Sequence[Array]) -> bool:
        return any(self._reads[x] & self._updates[y] for x in operands for y in results)

    def _bit(self, size: int | None) -> int:
        return _ANY_SIZE if size is None else self._bits.setdefault(size, 2 << len(self._bits))


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
