"""`jnp.flip`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.rules import WHERE_FREE
from jaxgrad._dispatch import faults
from jaxgrad._native.call import Buffer, KernelCall, attributes
from jaxgrad.ops.primitive import bind, define_linear

__all__ = ["flip"]


def flip(
    m: ArrayLike,
    axis: int | Sequence[int] | None = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Reverses an array along any set of axes in one pass, as `jax.numpy.flip` does.

    Args:
      m: the array.
      axis: an axis, a sequence of distinct axes, or None for all.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      An array of the shape and dtype of ``m``.

    Examples:
      >>> jaxgrad.flip(jnp.array([[1, 2], [3, 4]]), -1)
      Array([[2, 1],
             [4, 3]], dtype=int32)
    """
    axes = None if axis is None else arguments.integers(axis, "flip", "axis")
    return _flip(arguments.array(m, "flip", "m"), axes, resolve(implementation))


@arguments.staged(arrays=1)
def _flip(x: jax.Array, axes: tuple[int, ...] | None, policy: Policy) -> jax.Array:
    named = range(x.ndim) if axes is None else arguments.distinct_axes(axes, x.ndim, "flip", "axis")
    moved = tuple(axis for axis in sorted(named) if x.shape[axis] != 1)
    return bind(flip_p, Reversal(moved), policy, x) if moved else x


@dataclass(frozen=True)
class Reversal(Spec):
    axes: tuple[int, ...]

    def with_axis(self, axis: int) -> "Reversal":
        return Reversal(tuple(a + (a >= axis) for a in self.axes))

    def mixes(self, axis: int) -> bool:
        return axis in self.axes


# ---- XLA version


def _flip_xla(spec: Reversal, x: jax.Array) -> jax.Array:
    return lax.rev(x, spec.axes)


def _flip_in_jax(spec: Reversal, x: jax.Array) -> jax.Array:
    """Nothing is known of its readers while it is traced, so it may be written back."""
    y = _flip_xla(spec, x)
    return (
        lax.platform_dependent(y, cpu=lax.optimization_barrier, default=lambda y: y)
        if faults.BARRIERS_HOLD and not faults.ARE_FIXED
        else y
    )


# ---- Kernel call


def _flip_call(spec: Reversal, x: Any) -> KernelCall:
    return KernelCall(
        "reverse_v1", (Buffer.like(x),), (Buffer.like(x),), attributes(axes=spec.axes)
    )


# ---- Primitives


def _flip_type(spec: Reversal, x: ShapedArray) -> ShapedArray:
    return x


# A flip is its own transpose. The second name tells the passes apart in profiles and in `explain`.
_FLIP = Op(
    "flip",
    _flip_type,
    _flip_xla,
    _flip_call,
    computes=False,
    on_cpu=WHERE_FREE,
    guards=True,
    in_jax=_flip_in_jax,
)
flip_p, flip_grad_p = define_linear(
    replace(_FLIP, example=lambda x: flip(x, (1, 3))), replace(_FLIP, name="flip_grad")
)
