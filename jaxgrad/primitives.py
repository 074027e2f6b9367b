"""The primitives that jaxgrad's functions trace to, for code that interprets jaxprs.

Each has two parameters: ``spec``, a frozen description of the op's arguments, and
``implementation``, a name or measured `Choices`. All operands and results of one equation have
the same rank.
"""

from jaxgrad._native import backends
from jaxgrad.ops.conv.primitives import conv_filter_grad_p, conv_p
from jaxgrad.ops.edges.primitives import (
    messages_grad_p,
    messages_p,
    segment_sum_grad_p,
    segment_sum_p,
)
from jaxgrad.ops.flip import flip_grad_p, flip_p
from jaxgrad.ops.hermitian import hermitian_complete_grad_p, hermitian_complete_p
from jaxgrad.ops.multiply.primitives import multiply_grad_p, multiply_p, multiply_tangent_p
from jaxgrad.ops.pool.max_primitives import max_pool_grad_p, max_pool_p, max_pool_tangent_p
from jaxgrad.ops.pool.primitives import avg_pool_grad_p, avg_pool_p
from jaxgrad.ops.ragged import ragged_repeat_grad_p, ragged_repeat_p
from jaxgrad.ops.repeat import repeat_grad_p, repeat_p
from jaxgrad.ops.resize.primitives import resize_grad_p, resize_p
from jaxgrad.ops.tile import tile_grad_p, tile_p

# The custom calls that the primitives can lower to. `jax.export` takes only those it is told of.
KERNEL_TARGETS = backends.targets()

__all__ = [
    "KERNEL_TARGETS",
    "avg_pool_grad_p",
    "avg_pool_p",
    "conv_filter_grad_p",
    "conv_p",
    "flip_grad_p",
    "flip_p",
    "hermitian_complete_grad_p",
    "hermitian_complete_p",
    "max_pool_grad_p",
    "max_pool_p",
    "max_pool_tangent_p",
    "messages_grad_p",
    "messages_p",
    "multiply_grad_p",
    "multiply_p",
    "multiply_tangent_p",
    "ragged_repeat_grad_p",
    "ragged_repeat_p",
    "repeat_grad_p",
    "repeat_p",
    "resize_grad_p",
    "resize_p",
    "segment_sum_grad_p",
    "segment_sum_p",
    "tile_grad_p",
    "tile_p",
]
