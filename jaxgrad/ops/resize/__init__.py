"""`torch.nn.functional.interpolate`."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.arguments import is_static
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._native.call import accumulator
from jaxgrad.ops.pool.primitives import avg_pool_p
from jaxgrad.ops.pool.windows import Pooling, Windows
from jaxgrad.ops.primitive import bind
from jaxgrad.ops.resize.bands import Band, Resizing
from jaxgrad.ops.resize.filters import Filtered, Nearest
from jaxgrad.ops.resize.primitives import resize_p

__all__ = ["interpolate"]

_NAME = "interpolate"
# For each mode, its filter and its number of axes, unless it has no filter and takes 1 to 3.
_MODES: dict[str, tuple[str, int] | None] = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
    "lanczos": ("lanczos", 2),
}
# Positions along an axis are counted in an int32.
_MAX_EXTENT = 2**31 - 1


def interpolate(
    x: ArrayLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Resizes signals, images or volumes, as `torch.nn.functional.interpolate` does.

    Sums are carried in at least float32 and rounded once. The gradient is a gather too, so it has
    the same bits on every run. uint8 stays uint8, and saturates. Other integers keep their dtype in
    the nearest modes, and are otherwise promoted to floats.

    Args:
      x: an array of shape ``(N, C, ...)``, with one to three axes to resize.
      size: their new sizes, as one integer or one for each axis.
      scale_factor: in place of ``size``, what to multiply them by before they are rounded down.
      mode: ``"nearest"``, ``"nearest-exact"`` or ``"area"``; for one axis ``"linear"``; for two
        ``"bilinear"``, ``"bicubic"`` or ``"lanczos"``; for three ``"trilinear"``.
      align_corners: whether the first and last elements keep their places, and not the outer edges
        of those elements. It is not for the first three modes.
      recompute_scale_factor: whether the results are spaced by the ratio of the sizes, and not by
        the reciprocal of ``scale_factor``.
      antialias: whether the filter widens as an axis shrinks, as Pillow's does. It is for the modes
        with two axes, and ``"lanczos"`` needs it.
      channels_last: whether the shape is ``(N, ..., C)``.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The resized array, in the layout of ``x``.

    Examples:
      >>> jaxgrad.interpolate(jnp.array([[[0.0, 8.0]]]), 5, mode="linear", align_corners=True)
      Array([[[0., 2., 4., 6., 8.]]], dtype=float32)
    """
    x = arguments.array(x, _NAME, "x")
    if not 3 <= np.ndim(x) <= 5:
        raise ValueError(
            f"{_NAME}: x must have a batch axis, a channel axis and 1 to 3 to resize, "
            f"got shape {np.shape(x)}"
        )
    rank = np.ndim(x) - 2
    if (size is None) == (scale_factor is None):
        raise ValueError(
            f"{_NAME}: exactly one of size and scale_factor must be given, "
            f"got {size!r} and {scale_factor!r}"
        )
    request = _Request(
        None if size is None else _for_each_axis(size, rank, "size", _size),
        None
        if scale_factor is None
        else _for_each_axis(scale_factor, rank, "scale_factor", _factor),
        mode.lower() if isinstance(mode, str) else mode,
        None if align_corners is None else arguments.flag(align_corners, _NAME, "align_corners"),
        arguments.flag(recompute_scale_factor or False, _NAME, "recompute_scale_factor"),
        arguments.flag(antialias, _NAME, "antialias"),
        arguments.flag(channels_last, _NAME, "channels_last"),
    )
    request.check(rank)
    return _interpolate(x, request, resolve(implementation))


def _for_each_axis(value: Any, rank: int, name: str, read: Any) -> tuple[Any, ...]:
    values = tuple(map(read, arguments.entries(value, _NAME, name)))
    if arguments.is_sequence(value) and len(values) != rank:
        raise ValueError(f"{_NAME}: {name} must be one number or {rank}, got {values}")
    return values * (rank // len(values))


def _size(value: Any) -> int:
    return arguments.integer(value, _NAME, "size", 1)


def _factor(value: Any) -> float:
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        context = f"{_NAME}: scale_factor must be static, but it is traced."
        value = jax.extend.core.concrete_or_error(np.asarray, value, context).item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{_NAME}: scale_factor must be a number, got {value!r}")
    if not 0 < float(value) <= _MAX_EXTENT:
        raise ValueError(f"{_NAME}: scale_factor must be above 0 and under 2**31, got {value}")
    return float(value)


@dataclass(frozen=True)
class _Request:
    sizes: tuple[int, ...] | None
    factors: tuple[float, ...] | None
    mode: str
    align_corners: bool | None
    recomputes: bool
    antialias: bool
    channels_last: bool

    def check(self, rank: int) -> None:
        if not isinstance(self.mode, str) or self.mode not in _MODES:
            raise ValueError(f"{_NAME}: mode must be one of {list(_MODES)}, got {self.mode!r}")
        _, axes = _MODES[self.mode] or (None, None)
        for holds, complaint in (
            (axes in (None, rank), f"resizes {axes} of x's axes, but x has {rank} to resize"),
            (axes or self.align_corners is None, "takes no align_corners"),
            (axes == 2 or not self.antialias, "takes no antialias"),
            (self.mode != "lanczos" or self.antialias, "needs antialias=True"),
            (self.mode != "lanczos" or not self.align_corners, "takes no align_corners=True"),
        ):
            if not holds:
                raise ValueError(f"{_NAME}: mode {self.mode!r} {complaint}")
        if self.recomputes and self.sizes:
            raise ValueError(f"{_NAME}: recompute_scale_factor needs a scale_factor, not a size")

    def counts(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        def scaled(size: int, factor: float) -> int:
            if is_static(size):
                return math.floor(size * factor)
            ratio = Fraction(factor).limit_denominator(1 << 10)
            return size * ratio.numerator // ratio.denominator

        counts = self.sizes or tuple(map(scaled, sizes, self.factors or ()))
        if not all(0 < n <= _MAX_EXTENT for n in (*sizes, *counts) if is_static(n)):
            raise ValueError(
                f"{_NAME}: x and its {'size' if self.sizes else 'scale_factor'} must give axes of "
                f"1 to 2**31 - 1 elements, got {sizes} to {counts}"
            )
        return counts

    def band(self, i: int, size: int, counts: tuple[int, ...], dtype: Any) -> Band | None:
        """None for an axis that stays as it is."""
        step = 1 / self.factors[i] if self.factors and not self.recomputes else None
        count, is_small = counts[i], len(counts) == 2 and is_static(*counts) and sum(counts) <= 128
        if self.mode == "nearest" and is_small and count in (size, 2 * size):
            step = None  # PyTorch has a shortcut for small images, which overlooks the factor.
        if count == size and (step in (None, 1) or self.align_corners):
            return None
        if not (filtered := _MODES[self.mode]):
            return Nearest(size, count, step, self.mode == "nearest-exact")
        if count == size and (self.antialias or filtered[0] == "linear"):
            return None
        if self.antialias and not is_static(size, count):
            raise ValueError(f"{_NAME}: antialias needs static sizes, got {size} to {count}")
        real = jnp.finfo(accumulator(dtype)).dtype.type
        return Filtered(
            size, count, step, filtered[0], bool(self.align_corners), self.antialias, real
        )


@arguments.staged(arrays=1)
def _interpolate(x: jax.Array, request: _Request, policy: Policy) -> jax.Array:
    first, is_bytes = 2 - request.channels_last, x.dtype == jnp.uint8
    sizes = x.shape[first : first + x.ndim - 2]
    counts = request.counts(sizes)
    picks = request.mode.startswith("nearest")
    if is_bytes or not picks:
        x = arguments.promoted(x, _NAME)
    shape = (*x.shape[:first], *counts, *x.shape[first + len(counts) :])
    arguments.check_size(shape, x.dtype, _NAME, "size" if request.sizes else "scale_factor")

    if request.mode == "area":
        spec = Pooling(first, tuple(map(Windows.adaptive, sizes, counts)))
        x = bind(avg_pool_p, spec, policy, x) if spec.axes else x
    else:
        bands = {
            first + i: band
            for i, size in enumerate(sizes)
            if (band := request.band(i, size, counts, x.dtype))
        }
        x = bind(resize_p, Resizing(tuple(bands), tuple(bands.values())), policy, x) if bands else x
    return jnp.clip(jnp.floor(x + 0.5), 0, 255).astype(jnp.uint8) if is_bytes else x
