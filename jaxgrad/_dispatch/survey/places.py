"""Would an array be in memory if no kernel read or wrote it?"""

from collections.abc import Sequence

from jaxgrad._core.neighbours import Place
from jaxgrad._dispatch import faults
from jaxgrad._dispatch.survey.flow import CONTROL_FLOW, SLICES, Array, Flow, Kind, Step

# If all the operands of one of these are broadcasts, XLA treats its result as a broadcast too.
_SCALES = frozenset({"add", "add_any", "convert_element_type", "div", "mul", "neg"})
# An array is sliced if no more than one element in this many is read.
_SMALL_PART = 4


class Places:
    def __init__(self, flow: Flow, platform: str) -> None:
        has_anchors = platform == "cpu"  # On a GPU, no kernel is taken whatever its neighbours.
        barriers_hold = faults.BARRIERS_HOLD or platform != "cpu"
        self._origins: dict[Array, Place] = {}
        self._stored = {array for array in flow.arrays if array.is_handed_on}
        for step in flow.steps:
            is_anchor = has_anchors and step.op and step.op.anchors(step.eqn.params["spec"])
            if is_anchor or (barriers_hold and step.name == "optimization_barrier"):
                self.anchor(step.operands, step.results)
            elif step.kind is Kind.UNFUSED:
                self._stored.update(step.operands)
        for array in flow.arrays:
            origin = self._origins.setdefault(array, self._origin(array))
            if origin.in_memory and origin is not Place.CONSTANT:
                self._stored.add(array)

    def anchor(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        self._stored.update(operands, results)
        self._origins.update(dict.fromkeys(results, Place.UNFUSED))

    def of_operand(self, array: Array) -> Place:
        origin = self._origins[array]
        return Place.MEMORY if array in self._stored and not origin.in_memory else origin

    def of_result(self, array: Array) -> Place:
        size = array.size or 0
        read = sum(
            (r.results[0].size or 0) if r and r.name in SLICES else size for r in array.readers
        )
        if read * _SMALL_PART <= size:
            return Place.SLICED
        return Place.MEMORY if array in self._stored else Place.FUSABLE

    def _origin(self, array: Array) -> Place:
        step: Step = array.step
        match array.kind:
            case Kind.ARGUMENT:
                return Place.MEMORY
            case Kind.CONSTANT:
                return Place.CONSTANT
            case Kind.UNFUSED:
                return Place.MATRIX_PRODUCT if step.name == "dot_general" else Place.UNFUSED
            case Kind.RESULT:
                return Place.UNFUSED if step.name in CONTROL_FLOW else Place.FUSABLE
            case Kind.INPUT:
                outer = self.of_operand(array.sources[0]) if step.is_paired else Place.FUSABLE
                is_copied = step.name in CONTROL_FLOW and outer is not Place.CONSTANT
                return Place.MEMORY if is_copied else outer
        if step.name == "broadcast_in_dim":
            return Place.BROADCAST
        if step.name == "optimization_barrier":  # Even one that does not hold hides a constant.
            return Place.FUSABLE
        origins = [self._origins[x] for x in step.operands]
        if set(origins) == {Place.CONSTANT} and not step.eqn.effects and not step.op:
            return Place.CONSTANT
        if step.name in _SCALES and array.size is not None:
            pairs = zip(step.operands, origins, strict=True)
            if all(place is Place.BROADCAST or (x.size or 0) < array.size for x, place in pairs):
                return Place.BROADCAST
        return Place.FUSABLE
