"""Where an operand comes from, the one thing about an op's neighbours that lowering can see."""

import enum
import math
from typing import Any

from jax.extend.mlir import ir


class Origin(enum.Enum):
    UNKNOWN = enum.auto()  # XLA may fuse its producer into the op.
    MEMORY = enum.auto()  # It is in memory whatever the op does.
    MATRIX_PRODUCT = enum.auto()  # It is in memory, unless XLA folds a plain sum into the product.
    BROADCAST = enum.auto()  # XLA would never write it out, as for the gradient of a sum.


_ELEMENTWISE = {f"stablehlo.{name}" for name in ("add", "convert", "divide", "multiply", "negate")}
# A cotangent is a broadcast and a scale or two, and the search must not grow with the program.
_MAX_DEPTH = 4


def _size(value: Any) -> int:
    return math.prod(ir.RankedTensorType(value.type).shape)


def origin_of(value: Any, depth: int = _MAX_DEPTH) -> Origin:
    """`value` is an MLIR value, in a lowering rule that is not cached."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        function: Any = owner.owner.operation
        is_main = (
            function.name == "func.func"
            and ir.StringAttr(function.attributes["sym_name"]).value == "main"
        )
        return Origin.MEMORY if is_main else Origin.UNKNOWN
    op = owner.operation
    if op.name in ("stablehlo.custom_call", "stablehlo.fft", "stablehlo.convolution"):
        return Origin.MEMORY
    if op.name == "stablehlo.dot_general":
        return Origin.MATRIX_PRODUCT
    if op.name == "stablehlo.broadcast_in_dim" and _size(op.operands[0]) < _size(value):
        return Origin.BROADCAST
    if depth > 0 and op.name in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
        return origin_of(op.operands[0], depth - 1)
    if depth > 0 and op.name in _ELEMENTWISE:
        origins = {origin_of(operand, depth - 1) for operand in op.operands}
        return Origin.BROADCAST if origins == {Origin.BROADCAST} else Origin.UNKNOWN
    return Origin.UNKNOWN
