"""A convolution with the bias, the residual and the ReLU after it, and both of its weights'
gradients as one op."""

from dataclasses import replace
from typing import Any

import jax

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.candidate import Applied, Candidate
from jaxgrad._rewrite.canonical import Node, View, long_axes, without_units
from jaxgrad._rewrite.find import Candidates, fusion_at
from jaxgrad._rewrite.patterns.activations import beside_zero, is_built_anyway, rectified
from jaxgrad.ops.conv.primitives import conv_filter_and_bias_grad_p, conv_filter_grad_p, conv_p
from jaxgrad.ops.conv.spec import Convolution
from jaxgrad.ops.primitive import bind

# With fewer, a filter's gradient is quicker with x's channels in the lanes, and then sums no y.
_MANY_CHANNELS = 9


def _conv_behind(found: Candidates, x: View, *readers: Node) -> tuple[Applied, Any] | None:
    """A convolution that gives x to these alone and has no activation yet, and its nodes."""
    inner = found.behind(x, readers)
    if not inner or inner.is_direct or inner.primitive is not conv_p or not (op := inner.op):
        return None
    fits = without_units(op.results[0].shape) == without_units(x.shape)
    fits &= all(reader.size == x.node.size for reader in readers)
    return (op, inner.nodes) if fits and not op.spec.epilogue.activation else None


def _grown(op: Applied, node: Node, *operands: View, **epilogue: Any) -> Applied:
    spec = replace(op.spec, epilogue=replace(op.spec.epilogue, **epilogue))
    return Applied(conv_p, spec, op.operands + operands, (View(node, op.results[0].shape),))


@fusion_at("add", "add_any")
def bias_or_residual(found: Candidates, node: Node) -> Candidate | None:
    for i in range(2 * (len(node.operands) == 2)):
        y, other = node.operands[i], node.operands[1 - i]
        if y.node.source is other.node.source or not (behind := _conv_behind(found, y, node)):
            continue
        op, nodes = behind
        shape, had = op.results[0].shape, op.spec.epilogue
        bias = op.spec.bias_shape(shape)
        if not had and node.reads(1 - i) == tuple(bias[axis] for axis in long_axes(shape)):
            return Candidate.of(_grown(op, node, other.reshaped(bias), bias=True), nodes, [node])
        if not had.residual and other.node.size == node.size and is_built_anyway(other.node.source):
            grown = _grown(op, node, other.reshaped(shape), residual=True)
            return Candidate.of(grown, nodes, [node])
    return None


def _with_mask(spec: Convolution, policy: Policy, *operands: jax.Array) -> list[jax.Array]:
    y = bind(conv_p, spec, policy, *operands)
    return [y, y > 0]


@fusion_at("custom_jvp_call", "gt", "max")
def with_relu(found: Candidates, node: Node) -> Candidate | None:
    """A ReLU's gradient asks where its operand is positive, which its result tells too."""
    x = beside_zero(node) if node.name != "custom_jvp_call" else next(iter(node.operands), None)
    if not x or not (relu := rectified(x.node.source)):
        return None
    readers = relu.result, *relu.masks
    if node is not max(readers, key=lambda reader: reader.position):
        return None
    if not (behind := _conv_behind(found, x, *readers)):
        return None
    op = _grown(behind[0], relu.result, activation=relu.activation)
    fused = Candidate.of(op, behind[1], readers)
    return replace(fused, f=_with_mask, results=readers) if relu.masks else fused


@fusion_at("conv_general_dilated")
def filter_and_bias_gradients(found: Candidates, node: Node) -> Candidate | None:
    """The bias's is a sum of the same cotangent, over all but its channels."""
    op = found.op_at(node, conv_filter_grad_p)
    if not op or op.spec.groups * op.spec.outputs < _MANY_CHANNELS:
        return None
    y = op.operands[1]
    bias = op.spec.bias_shape(y.shape)
    summed = [i for i, axis in enumerate(long_axes(y.shape)) if bias[axis] == 1]
    for total in y.node.source.readers:
        if total.name != "reduce_sum" or total.position > node.position:
            continue
        if total.reads(0) == without_units(y.shape) and total.form()["axes"] == summed:
            results = (*op.results, View(total, bias))
            both = Applied(conv_filter_and_bias_grad_p, op.spec, op.operands, results)
            return Candidate.of(both, found.nodes_at(node), [total])
    return None
