"""`jnp.flip`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxgrad import _arguments
from jaxgrad._config import Choice, Implementation, resolve
from jaxgrad._kernels import Buffer, KernelCall, attributes
from jaxgrad._primitive import bind, define_linear
from jaxgrad._rules import Rules, Spec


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
    axes = None if axis is None else _arguments.integers(axis, "flip", "axis")
    return _flip(_arguments.array(m, "flip", "m"), axes, resolve(implementation))


@_arguments.staged(arrays=1)
def _flip(x: jax.Array, axes: tuple[int, ...] | None, choice: Choice) -> jax.Array:
    named = (
        range(x.ndim) if axes is None else _arguments.distinct_axes(axes, x.ndim, "flip", "axis")
    )
    moved = tuple(axis for axis in sorted(named) if x.shape[axis] != 1)
    return bind(flip_p, Reversal(moved), choice, x) if moved else x


@dataclass(frozen=True)
class Reversal(Spec):
    axes: tuple[int, ...]

    def with_axis(self, axis: int) -> "Reversal":
        return Reversal(tuple(a + (a >= axis) for a in self.axes))

    def mixes(self, axis: int) -> bool:
        return axis in self.axes


# ---- XLA version


def _flip_xla(spec: Reversal, x: jax.Array) -> jax.Array:
    # XLA:CPU can fuse a reversal into an in-place update of the array that it is still reading.
    # From jaxlib 0.11 on, a barrier prevents that.
    return lax.platform_dependent(
        lax.rev(x, spec.axes), cpu=lax.optimization_barrier, default=lambda y: y
    )


# ---- Kernel call


def _flip_call(spec: Reversal, x: Any) -> KernelCall:
    return KernelCall(
        "reverse_v1", (Buffer.like(x),), (Buffer.like(x),), attributes(axes=spec.axes)
    )


# ---- Rules


def _flip_type(spec: Reversal, x: ShapedArray) -> ShapedArray:
    return x


# A flip is its own transpose. The second name tells the passes apart in profiles and in `explain`.
flip_p, flip_grad_p = define_linear(
    Rules("flip", _flip_type, _flip_xla, _flip_call, computes=False),
    Rules("flip_grad", _flip_type, _flip_xla, _flip_call, computes=False),
)
