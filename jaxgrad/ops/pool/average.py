"""The public functions of average pooling."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._native.call import accumulator
from jaxgrad.ops.pool import calls
from jaxgrad.ops.pool.primitives import avg_pool_p
from jaxgrad.ops.pool.windows import Pooling
from jaxgrad.ops.primitive import bind

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
]

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

# The kernels take a window in a time that does not depend on its width, but only along a single
# axis. From this much overlap on, that pays for a call for each.
_OVERLAP_FOR_OWN_CALL = 128


def avg_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Averages over 1-D windows of ``(..., C, L)``. The arguments are those of `avg_pool3d`.

    Examples:
      >>> jaxgrad.avg_pool1d(jnp.array([[6.0, 12.0, 18.0]]), 3, 1, "SAME", count_include_pad=False)
      Array([[ 9., 12., 15.]], dtype=float32)
    """
    options = (ceil_mode, count_include_pad, divisor_override, channels_last)
    return _torch_pool(1, x, kernel_size, stride, padding, *options, implementation)


def avg_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Averages over 2-D windows of ``(..., C, H, W)``. The arguments are those of `avg_pool3d`.

    Examples:
      >>> jaxgrad.avg_pool2d(jnp.ones((8, 32, 32, 3)), 2, channels_last=True).shape
      (8, 16, 16, 3)
    """
    options = (ceil_mode, count_include_pad, divisor_override, channels_last)
    return _torch_pool(2, x, kernel_size, stride, padding, *options, implementation)


def avg_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Averages over 3-D windows, as `torch.nn.functional.avg_pool3d` does.

    Sums are carried in at least float32 and rounded once. Integers are promoted to floats.

    Args:
      x: an array of shape ``(..., C, D, H, W)``, with any number of batch axes.
      kernel_size: the window's size, as one integer or one for each axis.
      stride: the step between windows, likewise. None means the window's size.
      padding: the zeros added around each axis: ``"SAME"``, ``"VALID"``, one integer, or for each
        axis an integer or a ``(low, high)`` pair. An integer may be up to half the window, and
        each of a pair must be less than the window.
      ceil_mode: whether to keep a last window that overhangs the padded input.
      count_include_pad: whether padding counts in a mean's divisor. An overhang never does.
      divisor_override: a nonzero integer to divide every sum by instead.
      channels_last: whether the shape is ``(..., D, H, W, C)``.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The means, in the layout of ``x``.

    Examples:
      >>> jaxgrad.avg_pool3d(jnp.arange(16.0).reshape(1, 2, 2, 4), 2)
      Array([[[[6.5, 8.5]]]], dtype=float32)
    """
    options = (ceil_mode, count_include_pad, divisor_override, channels_last)
    return _torch_pool(3, x, kernel_size, stride, padding, *options, implementation)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    count_include_pad: bool = True,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Averages over windows, as `flax.linen.avg_pool` does.

    Sums are carried in at least float32 and rounded once. There are kernels for up to three
    window axes.

    Args:
      inputs: an array of shape ``(..., *window axes, features)``, with any number of batch axes.
      window_shape: the window's size along each window axis.
      strides: the step between windows along each. None means 1.
      padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, or a ``(low, high)`` pair for each.
      count_include_pad: whether padding counts in a mean's divisor.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The means, in the layout of ``inputs``.

    Examples:
      >>> jaxgrad.avg_pool(jnp.ones((8, 32, 32, 3)), (2, 2), strides=(2, 2)).shape
      (8, 16, 16, 3)
    """
    request = dataclasses.replace(
        calls.flax_request("avg_pool", window_shape, strides, padding),
        count_padding=arguments.flag(count_include_pad, "avg_pool", "count_include_pad"),
    )
    return _pool(arguments.array(inputs, "avg_pool", "inputs"), request, resolve(implementation))


def adaptive_avg_pool1d(
    x: ArrayLike,
    output_size: int | Sequence[int | None] | None,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Averages ``(..., C, L)`` to a given size. See `adaptive_avg_pool3d` for the arguments.

    Examples:
      >>> jaxgrad.adaptive_avg_pool1d(jnp.array([[1.0, 2.0, 6.0]]), 2)
      Array([[1.5, 4. ]], dtype=float32)
    """
    return _adaptive_pool(1, x, output_size, channels_last, implementation)


def adaptive_avg_pool2d(
    x: ArrayLike,
    output_size: int | Sequence[int | None] | None,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Averages ``(..., C, H, W)`` to a given size. See `adaptive_avg_pool3d` for the arguments.

    Examples:
      >>> jaxgrad.adaptive_avg_pool2d(jnp.ones((8, 3, 30, 40)), 7).shape
      (8, 3, 7, 7)
    """
    return _adaptive_pool(2, x, output_size, channels_last, implementation)


def adaptive_avg_pool3d(
    x: ArrayLike,
    output_size: int | Sequence[int | None] | None,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Averages down or up to a given size, as `torch.nn.functional.adaptive_avg_pool3d` does.

    Bin ``i`` of ``m`` over ``n`` elements is ``[floor(i * n / m), ceil((i + 1) * n / m))``.
    Sums are carried in at least float32 and rounded once.

    Args:
      x: an array of shape ``(..., C, D, H, W)``, with any number of batch axes.
      output_size: the number of bins, as one integer or one for each axis. None keeps an axis.
      channels_last: whether the shape is ``(..., D, H, W, C)``.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The means, in the layout of ``x``.

    Examples:
      >>> jaxgrad.adaptive_avg_pool3d(jnp.ones((2, 4, 9, 10, 11)), (1, None, 4)).shape
      (2, 4, 1, 10, 4)
    """
    return _adaptive_pool(3, x, output_size, channels_last, implementation)


def _torch_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: Any,
    count_include_pad: Any,
    divisor_override: Any,
    channels_last: Any,
    implementation: Implementation | None,
) -> jax.Array:
    name = f"avg_pool{rank}d"
    sizes = calls.for_each_axis(kernel_size, rank, name, "kernel_size")
    divisor = 0
    if divisor_override is not None:
        divisor = arguments.integer(divisor_override, name, "divisor_override")
        if not 0 < abs(divisor) <= calls.MAX_EXTENT:
            raise ValueError(
                f"{name}: divisor_override must be nonzero and less than 2**60, got {divisor}"
            )
    request = calls.Sliding(
        name,
        sizes,
        calls.torch_strides(stride, sizes, name),
        calls.read_padding(padding, rank, name),
        arguments.flag(channels_last, name, "channels_last"),
        arguments.flag(ceil_mode, name, "ceil_mode"),
        arguments.flag(count_include_pad, name, "count_include_pad"),
        divisor,
    )
    return _pool(arguments.array(x, name, "x"), request, resolve(implementation))


def _adaptive_pool(
    rank: int, x: Any, output_size: Any, channels_last: Any, implementation: Implementation | None
) -> jax.Array:
    request = calls.binned_request(f"adaptive_avg_pool{rank}d", rank, output_size, channels_last)
    return _pool(arguments.array(x, request.function, "x"), request, resolve(implementation))


@arguments.staged(arrays=1)
def _pool(x: jax.Array, request: calls.Sliding | calls.Binned, policy: Policy) -> jax.Array:
    x, first, windows = calls.placed(x, request)
    function, spec, argument = request.function, Pooling(first, windows), "output_size"
    if isinstance(request, calls.Sliding):
        spec, argument = Pooling(first, windows, request.count_padding, request.divisor), "padding"
    x = arguments.promoted(x, function)
    arguments.check_size(spec.pooled(x.shape), x.dtype, function, argument)
    if not spec.axes and spec.divisor in (0, 1):
        return x
    if len(spec.axes) < 2 or max(w.overlap for _, w in spec.axes) < _OVERLAP_FOR_OWN_CALL:
        return bind(avg_pool_p, spec, policy, x)
    means, divisor = x.astype(accumulator(x.dtype)), spec.divisor
    for axis, along in spec.axes:
        means = bind(
            avg_pool_p, Pooling(axis, (along,), spec.count_padding, divisor), policy, means
        )
        divisor = 1 if divisor else 0
    return means.astype(x.dtype)
