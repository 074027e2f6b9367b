"""Does XLA:CPU run a dense convolution, elementwise ops and a pooling tile by tile, in one loop?"""

from typing import Any

import jax.numpy as jnp

from jaxgrad._dispatch.survey.flow import Array, Flow, Kind, Step

_ELEMENTWISE = frozenset(
    {"add", "convert_element_type", "div", "erf", "exp", "integer_pow", "logistic", "max", "mul"}
    | {"neg", "sub", "tanh"}
)
# With this many input channels, our convolution gains more than XLA does by fusing the pooling.
_MANY_INPUTS = 12


def among(flow: Flow) -> set[Array]:
    """The arrays from such a convolution to its pooling, where nothing else reads any of them."""
    pipelines: dict[Array, list[Array]] = {}
    for step in flow.steps:
        if step.name == "conv_general_dilated" and _is_tiled(step.eqn):
            pipelines[step.results[0]] = [step.results[0]]
        elif step.name in _ELEMENTWISE:
            [y] = step.results
            if own := next(
                (pipelines[x] for x in step.operands if x in pipelines and x.size == y.size), None
            ):
                pipelines[y] = own
                own.append(y)

    found: set[Array] = set()
    for own in (own for start, own in pipelines.items() if start is own[0]):
        readers = (step for array in own for step in array.readers)
        others = [
            r for r in readers if not (r and r.results and pipelines.get(r.results[0]) is own)
        ]
        if len(others) == 1 and others[0] and _pools(others[0]) and others[0].operands[0] in own:
            found.update(own)
    return found


def _pools(step: Step) -> bool:
    return step.kind is Kind.FUSED and bool(step.op or step.name.startswith("reduce_window"))


def _is_tiled(conv: Any) -> bool:
    """Whether it is dense, in two dimensions and with channels last, in a dtype that XLA tiles,
    and has so few inputs that this beats the kernels."""
    params, numbers = conv.params, conv.params["dimension_numbers"]
    counts = params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]
    return (
        numbers.lhs_spec == numbers.out_spec == (0, 3, 1, 2)
        and conv.invars[0].aval.shape[-1] < _MANY_INPUTS
        and set(counts) == {1}
        and conv.outvars[0].aval.dtype in (jnp.float32, jnp.bfloat16)
    )
