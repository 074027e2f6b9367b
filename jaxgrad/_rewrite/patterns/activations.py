"""Recognises the activations and residuals that a kernel can apply itself."""

import functools
from typing import Any, NamedTuple

import jax

from jaxgrad._dispatch.survey.flow import UNFUSED
from jaxgrad._rewrite.candidate import traced_in
from jaxgrad._rewrite.canonical import Graph, Node, View
from jaxgrad.ops.epilogue import Activation


class Rectified(NamedTuple):
    activation: Activation
    result: Node
    masks: list[Node]  # Where the operand is positive, which a ReLU's gradient asks.


@functools.lru_cache(maxsize=256)
def _relu_form(context: Any, aval: Any) -> dict[str, Any]:
    return Graph(traced_in(context, jax.nn.relu, [aval]).jaxpr).outputs[0].form()


def _is_relu(node: Any) -> bool:
    """With JAX's own derivative."""
    is_call = node.name == "custom_jvp_call"
    return is_call and node.form() == _relu_form(node.eqn.ctx, node.atom.aval)


def beside_zero(node: Node) -> View | None:
    """The operand that it compares with zero, or takes the maximum of with it."""
    for x, zero in (node.operands, node.operands[::-1])[: 1 + (node.name == "max")]:
        if repr(zero.node.constant) == "0.0":
            return x
    return None


def is_built_anyway(x: Node) -> bool:
    """Whether a residual would be in memory even if no kernel read it."""
    return x.constant is None and (not x.name or x.name in UNFUSED or len(set(x.readers)) > 1)


def rectified(x: Node) -> Rectified | None:
    """The ReLU of a node that nothing else reads."""
    if not 0 < len(x.readers) <= 2 or any(reader.size != x.size for reader in x.readers):
        return None
    relu, *masks = sorted(x.readers, key=lambda reader: reader.name == "gt")
    if any(mask.name != "gt" or not beside_zero(mask) for mask in masks):
        return None
    if relu.name == "max" and beside_zero(relu):
        return Rectified("max", relu, masks)
    return Rectified("relu", relu, masks) if _is_relu(relu) else None
