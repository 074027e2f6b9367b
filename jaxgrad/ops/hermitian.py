"""Hermitian completion: the full spectrum of a real signal from the half that `rfftn` gives."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._core import sharding
from jaxgrad._core.op import Op, Spec, replaced
from jaxgrad._core.rules import NEARLY_ALWAYS
from jaxgrad._native.call import Buffer, KernelCall, attributes
from jaxgrad.ops.primitive import bind, define_linear

__all__ = ["hermitian_complete"]

_NAME = "hermitian_complete"


def hermitian_complete(
    half: ArrayLike,
    n: int,
    axes: int | Sequence[int],
    *,
    conjugate: bool = True,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Turns ``rfftn(x, axes=axes)`` into ``fftn(x, axes=axes)``, in one pass.

    Args:
      half: the half spectrum. The last of ``axes`` must have ``n // 2 + 1`` elements.
      n: the full length of the last of ``axes``.
      axes: the axes that were given to ``rfftn``, in the same order.
      conjugate: whether the mirrored entries are conjugated. Pass False for a quantity that is
        symmetric rather than Hermitian.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      ``half`` with the last of ``axes`` extended to ``n``.

    Examples:
      >>> jaxgrad.hermitian_complete(jnp.array([4, 1 + 2j, 3]), 4, axes=[0])
      Array([4.+0.j, 1.+2.j, 3.+0.j, 1.-2.j], dtype=complex64)
    """
    return _hermitian_complete(
        arguments.array(half, _NAME, "half"),
        arguments.integer(n, _NAME, "n", 1),
        arguments.integers(axes, _NAME, "axes"),
        arguments.flag(conjugate, _NAME, "conjugate"),
        resolve(implementation),
    )


@arguments.staged(arrays=1)
def _hermitian_complete(
    half: jax.Array, n: int, axes: tuple[int, ...], conjugate: bool, policy: Policy
) -> jax.Array:
    if not axes:
        raise ValueError(f"{_NAME}: axes must name at least one axis, got ()")
    axes = arguments.distinct_axes(axes, half.ndim, _NAME, "axes")
    if half.shape[axes[-1]] != n // 2 + 1:
        raise ValueError(
            f"{_NAME}: for n={n}, half must have {n // 2 + 1} elements along axis {axes[-1]}, "
            f"got shape {half.shape}"
        )
    if n == n // 2 + 1:
        return half
    spec = Symmetry(axes, n, conjugate and jnp.iscomplexobj(half))
    return bind(hermitian_complete_p, spec, policy, half)


@dataclass(frozen=True)
class Symmetry(Spec):
    """Entry k is paired with entry -k along `axes`, the last of which has `n` entries in full."""

    axes: tuple[int, ...]
    n: int
    conjugate: bool

    @property
    def half(self) -> int:
        return self.n // 2 + 1

    def with_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, axes=tuple(a + (a >= axis) for a in self.axes))

    def mixes(self, axis: int) -> bool:
        return axis in self.axes


# ---- XLA version


def _partners(spec: Symmetry, part: jax.Array) -> jax.Array:
    """Maps entries 1 to n - half of the last axis to the entries from half on, and back."""
    part = lax.rev(part, spec.axes)
    for axis in spec.axes[:-1]:
        part = jnp.roll(part, 1, axis)
    return jnp.conj(part) if spec.conjugate else part


def _mirror_xla(spec: Symmetry, half: jax.Array) -> jax.Array:
    last = spec.axes[-1]
    sources = lax.slice_in_dim(half, 1, 1 + spec.n - spec.half, axis=last)
    return lax.concatenate([half, _partners(spec, sources)], last)


def _fold_xla(spec: Symmetry, dout: jax.Array) -> jax.Array:
    last = spec.axes[-1]
    own, mirrored = lax.split(dout, (spec.half, spec.n - spec.half), last)
    padding = replaced(((0, 0),) * dout.ndim, last, (1, 2 * spec.half - spec.n - 1))
    return own + jnp.pad(_partners(spec, mirrored), padding)


# ---- Kernel call


def _call(name: str, length: int, spec: Symmetry, x: Any) -> KernelCall:
    result = Buffer.like(x, replaced(x.shape, spec.axes[-1], length))
    settings = attributes(axes=spec.axes, conjugate=spec.conjugate)
    return KernelCall(name, (Buffer.like(x),), (result,), settings)


def _mirror_call(spec: Symmetry, half: Any) -> KernelCall:
    return _call("mirror_v1", spec.n, spec, half)


def _fold_call(spec: Symmetry, dout: Any) -> KernelCall:
    return _call("fold_v1", spec.half, spec, dout)


# ---- Primitives


def _mirror_type(spec: Symmetry, half: ShapedArray) -> ShapedArray:
    return sharding.resized(half, replaced(half.shape, spec.axes[-1], spec.n))


def _fold_type(spec: Symmetry, dout: ShapedArray) -> ShapedArray:
    return sharding.resized(dout, replaced(dout.shape, spec.axes[-1], spec.half))


hermitian_complete_p, hermitian_complete_grad_p = define_linear(
    Op(
        _NAME,
        _mirror_type,
        _mirror_xla,
        _mirror_call,
        computes=False,
        on_cpu=NEARLY_ALWAYS,
        anchors=lambda spec: True,
        example=lambda x: hermitian_complete(x, 69, (2, 3)),
    ),
    Op(
        f"{_NAME}_grad",
        _fold_type,
        _fold_xla,
        _fold_call,
        computes=True,
        on_cpu=NEARLY_ALWAYS,
        anchors=lambda spec: True,
    ),
)
