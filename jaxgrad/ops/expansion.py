"""What tile and repeat share: both are a broadcast between two reshapes."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxgrad._core import rules, sums
from jaxgrad._core.neighbours import Place
from jaxgrad._core.op import Op, Spec, inserted
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._native.call import Buffer, KernelCall, accumulator, scratch_for_sums
from jaxgrad.ops.primitive import define_linear

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Expansion(Spec):
    """Makes each axis `counts[axis]` times as long. Every count is at least 1."""

    counts: tuple[int, ...]

    def split(self, size: int, count: int) -> tuple[int, int]:
        """An expanded axis as two: that of the elements and that of the copies, outermost first."""
        raise NotImplementedError

    def with_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, counts=inserted(self.counts, axis, 1))

    def expanded(self, shape: Shape) -> Shape:
        return tuple(size * count for size, count in zip(shape, self.counts, strict=True))

    def reduced(self, shape: Shape) -> Shape:
        return tuple(size // count for size, count in zip(shape, self.counts, strict=True))

    def views(self, shape: Shape) -> tuple[Shape, Shape]:
        """Shapes for an array and for its expansion, such that one broadcasts to the other."""
        small: list[int] = []
        full: list[int] = []
        for size, count in zip(shape, self.counts, strict=True):
            if count == 1 or size == 1:
                small.append(size)
                full.append(size * count)
            else:
                small += self.split(size, 1)
                full += self.split(size, count)
        return tuple(small), tuple(full)


# ---- XLA version


def _expand_xla(spec: Expansion, x: jax.Array) -> jax.Array:
    small, full = spec.views(x.shape)
    return jnp.broadcast_to(x.reshape(small), full).reshape(spec.expanded(x.shape))


def _reduce_xla(spec: Expansion, dout: jax.Array) -> jax.Array:
    shape = spec.reduced(dout.shape)
    small, full = spec.views(shape)
    copies = [axis for axis in range(len(full)) if small[axis] != full[axis]]
    local = [] if any(map(spec.mixes, range(dout.ndim))) else copies
    wide = dout.reshape(full).astype(accumulator(dout.dtype))
    return sums.widened(wide, copies, dout.dtype, unsharded=local).astype(dout.dtype).reshape(shape)


# ---- Kernel call


def _expand_call(spec: Expansion, x: Any) -> KernelCall:
    small, full = spec.views(x.shape)
    return KernelCall("expand_v1", (Buffer.like(x, small),), (Buffer.like(x, full),))


def _reduce_call(spec: Expansion, dout: Any) -> KernelCall:
    small, full = (Buffer.like(dout, view) for view in spec.views(spec.reduced(dout.shape)))
    return KernelCall("reduce_v1", (full,), (small,), (), scratch_for_sums(full, [small]))


# ---- When the kernel wins

# XLA is so slow at sums along the last axis that the kernel wins far sooner.
_MIN_BYTES_FOR_SHORT_SUMS = 64 << 10
# With fewer copies of whole rows than this, XLA folds their sum into a matrix product before it.
_MANY_COPIES = 16
# XLA sums copies of rows this long about as fast as the kernel does.
_WIDE_ROW = 16
# And runs of this many copies along the last axis, which are rows to it.
_LONG_RUN = 32


def _is_small(use: Use) -> bool:
    is_along_rows = use.call.results[0].shape[-1] == 1
    return use.call.nbytes < (_MIN_BYTES_FOR_SHORT_SUMS if is_along_rows else rules.MIN_BYTES)


def _is_not_over_float32_rows(use: Use) -> bool:
    [dout], [dx] = use.call.operands, use.call.results
    return dout.dtype != jnp.float32 or dx.shape[-1] < dout.shape[-1] < _LONG_RUN


def _has_few_copies(use: Use) -> bool:
    return use.call.operands[0].size < _MANY_COPIES * use.call.results[0].size


def _reads_from_memory(use: Use) -> bool:
    [place] = use.neighbours.operands
    return place.in_memory and not (place is Place.MATRIX_PRODUCT and _has_few_copies(use))


def _fuses(use: Use) -> bool:
    is_wide = use.call.results[0].shape[-1] >= _WIDE_ROW
    return is_wide or _has_few_copies(use) or rules.XLA_FOLDS_INTO_SUMS


_REDUCE_ON_CPU = (
    rules.SMALL.where(
        f"{rules.SMALL.condition}, or {_MIN_BYTES_FOR_SHORT_SUMS >> 10} KiB "
        "for copies along the last axis",
        _is_small,
    ),
    Rule(
        "broadcast_cotangent",
        Runs.AS_WRITTEN,
        "its cotangent is a broadcast, which XLA never builds",
        "The cotangent is a broadcast, as that of a plain sum is",
        lambda use: use.neighbours.operands[0] is Place.BROADCAST,
    ),
    rules.NOT_FLOAT32_ROWS.where(
        f"Not float32, or under {_LONG_RUN} copies along the last axis", _is_not_over_float32_rows
    ),
    rules.COTANGENT_IN_MEMORY.where(
        f"The cotangent is in memory, and no matrix product with under {_MANY_COPIES} copies",
        _reads_from_memory,
    ),
    rules.FUSES.where(
        f"Under {_MANY_COPIES} copies, rows of {_WIDE_ROW} or more, or JAX before 0.12", _fuses
    ),
    rules.SLOW_SUM,
)


def _has_large_gradient(use: Use) -> bool:
    [y], [place] = use.call.results, use.neighbours.operands
    large = y.nbytes >= _MIN_BYTES_FOR_SHORT_SUMS and jnp.issubdtype(y.dtype, jnp.floating)
    return large and place is not Place.CONSTANT


# ---- Primitives


def _expand_type(spec: Expansion, x: ShapedArray) -> ShapedArray:
    return x.update(shape=spec.expanded(x.shape))


def _reduce_type(spec: Expansion, dout: ShapedArray) -> ShapedArray:
    return dout.update(shape=spec.reduced(dout.shape))


def define_expansion(name: str, example: Callable[[Any], Any]) -> tuple[Primitive, Primitive]:
    return define_linear(
        Op(
            name,
            _expand_type,
            _expand_xla,
            _expand_call,
            computes=False,
            on_cpu=rules.WHERE_FREE,
            guards=True,
            broadcasts=Expansion.views,
            gains_backward=_has_large_gradient,
            example=example,
        ),
        Op(
            f"{name}_grad",
            _reduce_type,
            _reduce_xla,
            _reduce_call,
            computes=True,
            on_cpu=_REDUCE_ON_CPU,
            guards=True,
        ),
    )
