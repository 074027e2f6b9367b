"""The public functions of max pooling."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad.ops.pool import calls
from jaxgrad.ops.pool.average import Padding, Sizes
from jaxgrad.ops.pool.max_primitives import max_pool_p
from jaxgrad.ops.pool.max_xla import lowest
from jaxgrad.ops.pool.windows import Maxima
from jaxgrad.ops.primitive import bind

__all__ = [
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]


def max_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The maxima of 1-D windows of ``(..., C, L)``. The arguments are those of `max_pool3d`.

    Examples:
      >>> jaxgrad.max_pool1d(jnp.array([[3.0, 1.0, 4.0, 4.0]]), 2, return_indices=True)
      (Array([[3., 4.]], dtype=float32), Array([[0, 2]], dtype=int32))
    """
    options = (dilation, ceil_mode, return_indices, channels_last)
    return _torch_pool(1, x, kernel_size, stride, padding, *options, implementation)


def max_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The maxima of 2-D windows of ``(..., C, H, W)``. The arguments are those of `max_pool3d`.

    Examples:
      >>> jaxgrad.max_pool2d(jnp.ones((8, 32, 32, 3)), 3, 2, 1, channels_last=True).shape
      (8, 16, 16, 3)
    """
    options = (dilation, ceil_mode, return_indices, channels_last)
    return _torch_pool(2, x, kernel_size, stride, padding, *options, implementation)


def max_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The maxima of 3-D windows, as `torch.nn.functional.max_pool3d` gives them.

    The index and the gradient go to a window's first maximum, or to its last NaN.

    Args:
      x: an array of real numbers, of shape ``(..., C, D, H, W)``, with any number of batch axes.
      kernel_size: the window's size, as one integer or one for each axis.
      stride: the step between windows, likewise. None means ``kernel_size``.
      padding: how far windows reach past each end: ``"SAME"``, ``"VALID"``, one integer, or for
        each axis an integer or a ``(low, high)`` pair. An integer may be half the dilated window.
      dilation: the step between a window's elements.
      ceil_mode: whether to keep a last window that overhangs the padded input.
      return_indices: whether to give each maximum's position in its flattened map too.
      channels_last: whether the shape is ``(..., D, H, W, C)``.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The maxima, in the layout and the dtype of ``x``, or a pair of them and their indices.

    Examples:
      >>> jaxgrad.max_pool3d(jnp.arange(16).reshape(1, 2, 2, 4), 2)
      Array([[[[13, 15]]]], dtype=int32)
    """
    options = (dilation, ceil_mode, return_indices, channels_last)
    return _torch_pool(3, x, kernel_size, stride, padding, *options, implementation)


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The maxima of windows, as `flax.linen.max_pool` gives them, and with XLA's gradient.

    Args:
      inputs: an array of shape ``(..., *window axes, features)``, with any number of batch axes.
      window_shape: the window's size along each window axis. There are kernels for up to three.
      strides: the step between windows along each. None means 1.
      padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, or a ``(low, high)`` pair for each.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The maxima, in the layout and the dtype of ``inputs``.

    Examples:
      >>> jaxgrad.max_pool(jnp.ones((8, 32, 32, 3)), (2, 2), strides=(2, 2)).shape
      (8, 16, 16, 3)
    """
    request = calls.flax_request("max_pool", window_shape, strides, padding)
    x = arguments.array(inputs, "max_pool", "inputs")
    return _pool(x, request, (1,) * len(request.sizes), False, resolve(implementation))


def adaptive_max_pool1d(
    x: ArrayLike,
    output_size: int | Sequence[int | None] | None,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The maxima of bins of ``(..., C, L)``. See `adaptive_max_pool3d` for the arguments.

    Examples:
      >>> jaxgrad.adaptive_max_pool1d(jnp.array([[1.0, 2.0, 6.0]]), 2)
      Array([[2., 6.]], dtype=float32)
    """
    return _adaptive_pool(1, x, output_size, return_indices, channels_last, implementation)


def adaptive_max_pool2d(
    x: ArrayLike,
    output_size: int | Sequence[int | None] | None,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The maxima of bins of ``(..., C, H, W)``. See `adaptive_max_pool3d` for the arguments.

    Examples:
      >>> jaxgrad.adaptive_max_pool2d(jnp.ones((8, 3, 30, 40)), 7).shape
      (8, 3, 7, 7)
    """
    return _adaptive_pool(2, x, output_size, return_indices, channels_last, implementation)


def adaptive_max_pool3d(
    x: ArrayLike,
    output_size: int | Sequence[int | None] | None,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The maxima of a given number of bins, as in `torch.nn.functional.adaptive_max_pool3d`.

    The bins are those of `adaptive_avg_pool3d`, and ties and NaNs are as in `max_pool3d`.

    Args:
      x: an array of real numbers, of shape ``(..., C, D, H, W)``, with any number of batch axes.
      output_size: the number of bins, as one integer or one for each axis. None keeps an axis.
      return_indices: whether to give each maximum's position in its flattened map too.
      channels_last: whether the shape is ``(..., D, H, W, C)``.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The maxima, in the layout and the dtype of ``x``, or a pair of them and their indices.

    Examples:
      >>> jaxgrad.adaptive_max_pool3d(jnp.ones((2, 4, 9, 10, 11)), (1, None, 4)).shape
      (2, 4, 1, 10, 4)
    """
    return _adaptive_pool(3, x, output_size, return_indices, channels_last, implementation)


def _torch_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    return_indices: Any,
    channels_last: Any,
    implementation: Implementation | None,
) -> Any:
    name = f"max_pool{rank}d"
    sizes = calls.for_each_axis(kernel_size, rank, name, "kernel_size")
    steps = calls.for_each_axis(dilation, rank, name, "dilation")
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, steps, strict=True)]
    request = calls.Sliding(
        name,
        calls.for_each_axis(spans, rank, name, "the dilated kernel_size"),
        calls.torch_strides(stride, sizes, name),
        calls.read_padding(padding, rank, name),
        arguments.flag(channels_last, name, "channels_last"),
        arguments.flag(ceil_mode, name, "ceil_mode"),
    )
    indices = arguments.flag(return_indices, name, "return_indices")
    return _pool(arguments.array(x, name, "x"), request, steps, indices, resolve(implementation))


def _adaptive_pool(
    rank: int,
    x: Any,
    output_size: Any,
    return_indices: Any,
    channels_last: Any,
    implementation: Implementation | None,
) -> Any:
    name = f"adaptive_max_pool{rank}d"
    request = calls.binned_request(name, rank, output_size, channels_last)
    indices = arguments.flag(return_indices, name, "return_indices")
    return _pool(
        arguments.array(x, name, "x"), request, (1,) * rank, indices, resolve(implementation)
    )


@arguments.staged(arrays=1)
def _pool(
    x: jax.Array,
    request: calls.Sliding | calls.Binned,
    dilations: tuple[int, ...],
    indices: bool,
    policy: Policy,
) -> Any:
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{request.function}: the input must be real numbers, got {x.dtype}")
    x, first, windows = calls.placed(x, request)
    spec = Maxima(first, windows, dilations, request.function == "max_pool", indices)
    argument = "padding" if isinstance(request, calls.Sliding) else "output_size"
    arguments.check_size(spec.pooled(x.shape), x.dtype, request.function, argument)
    if x.size == 0:  # Any windows that there are hold only padding.
        maxima = jnp.full_like(x, lowest(x.dtype), shape=spec.pooled(x.shape))
        return (maxima, jnp.zeros_like(maxima, int)) if indices else maxima
    maxima, *positions = bind(max_pool_p, spec, policy, x)
    return (maxima, positions[0].astype(int)) if indices else maxima
