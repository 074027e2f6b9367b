"""What tile and repeat share: both are a broadcast between two reshapes."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxgrad import _sums
from jaxgrad._kernels import Buffer, KernelCall, accumulator, scratch_for_sums
from jaxgrad._primitive import define_linear
from jaxgrad._rules import Rules, Spec, inserted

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
    sums = _sums.widened(wide, copies, dout.dtype, unsharded=local)
    return sums.astype(dout.dtype).reshape(shape)


# ---- Kernel call


def _expand_call(spec: Expansion, x: Any) -> KernelCall:
    small, full = spec.views(x.shape)
    return KernelCall("expand_v1", (Buffer.like(x, small),), (Buffer.like(x, full),))


def _reduce_call(spec: Expansion, dout: Any) -> KernelCall:
    small, full = (Buffer.like(dout, view) for view in spec.views(spec.reduced(dout.shape)))
    return KernelCall("reduce_v1", (full,), (small,), (), scratch_for_sums(full, [small]))


# ---- Rules


def _expand_type(spec: Expansion, x: ShapedArray) -> ShapedArray:
    return x.update(shape=spec.expanded(x.shape))


def _reduce_type(spec: Expansion, dout: ShapedArray) -> ShapedArray:
    return dout.update(shape=spec.reduced(dout.shape))


def define_expansion(name: str) -> tuple[Primitive, Primitive]:
    return define_linear(
        Rules(name, _expand_type, _expand_xla, _expand_call, computes=False),
        Rules(
            f"{name}_grad",
            _reduce_type,
            _reduce_xla,
            _reduce_call,
            computes=True,
            depends_on_origin=True,
        ),
    )
