"""Does XLA see that an array was cast from booleans? It then multiplies by it with a select."""

from collections.abc import Sequence

from jaxgrad._dispatch.survey.flow import Array, Flow, Kind

_SEEN_THROUGH = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "reshard", "rev", "slice"}
    | {"sharding_constraint", "transpose"}
)


def among(flow: Flow) -> set[Array]:
    masks: set[Array] = set()
    for array in flow.arrays:
        is_boolean = array.size is not None and array.aval.dtype == bool
        if is_boolean or not masks.isdisjoint(_behind(array)):
            masks.add(array)
    return masks


def _behind(array: Array) -> Sequence[Array]:
    if array.kind is Kind.FUSED:
        return array.sources[:1] if array.step.name in _SEEN_THROUGH else ()
    is_copy = array.kind is Kind.RESULT or (array.kind is Kind.INPUT and array.step.is_paired)
    return array.sources if is_copy else ()
