"""`conv_general_dilated`, with the arguments of lax's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._base.tracing import type_of
from jaxgrad._core import sharding
from jaxgrad._dispatch.decision import refuse_kernel
from jaxgrad.ops import in_jax
from jaxgrad.ops.conv import layouts

__all__ = ["conv_general_dilated"]

_NAME = "conv_general_dilated"


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, which also fits the argument of that name in flax's layers.

    On a CPU, convolutions in up to three dimensions and their gradients run as kernels. Sums are
    carried in at least float32 and rounded once. All else is left to XLA.

    Args:
      lhs: the maps, with a batch axis, a channel axis and the axes to convolve.
      rhs: the filter, in the dtype of ``lhs``.
      window_strides: the step between outputs along each axis.
      padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, or a ``(low, high)`` pair for each axis.
      lhs_dilation: the step between the elements of ``lhs``, for a transposed convolution.
      rhs_dilation: the step between the filter's taps.
      dimension_numbers: the layouts, such as ``("NHWC", "HWIO", "NHWC")``. None is channels first.
      feature_group_count: the groups of channels. With one for each channel, it is depthwise.
      batch_group_count: the groups of the batch.
      precision: ``"highest"`` asks for direct sums. Otherwise a dense convolution may use minimal
        filtering, whose error is within 3e-6 of the result's norm.
      preferred_element_type: the result's dtype. One other than the operands' is left to XLA.
      out_sharding: the result's sharding.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      The convolved maps.

    Examples:
      >>> x, w = jnp.arange(5.0).reshape(1, 1, 5), jnp.array([[[1.0, 10.0]]])
      >>> jaxgrad.conv_general_dilated(x, w, (1,), "VALID")
      Array([[[10., 21., 32., 43.]]], dtype=float32)
    """

    def steps(value: Any, name: str) -> tuple[int, ...] | None:
        return None if value is None else arguments.integers(value, _NAME, name, 1)

    if isinstance(padding, str):
        padding = arguments.padding_name(padding, _NAME)
    else:
        pairs = arguments.entries(padding, _NAME, "padding")
        padding = tuple([arguments.integers(pair, _NAME, "padding") for pair in pairs])  # type: ignore[misc]
        if any(len(pair) != 2 for pair in padding):
            raise ValueError(
                f"{_NAME}: padding must have a (low, high) pair for each axis, got {pairs}"
            )
    if isinstance(dimension_numbers, lax.ConvDimensionNumbers):
        dimension_numbers = lax.ConvDimensionNumbers(*map(tuple, dimension_numbers))
    elif isinstance(dimension_numbers, list):
        dimension_numbers = tuple(dimension_numbers)
    options = {
        "window_strides": arguments.integers(window_strides, _NAME, "window_strides", 1),
        "padding": padding,
        "lhs_dilation": steps(lhs_dilation, "lhs_dilation"),
        "rhs_dilation": steps(rhs_dilation, "rhs_dilation"),
        "dimension_numbers": dimension_numbers,
        "feature_group_count": arguments.integer(
            feature_group_count, _NAME, "feature_group_count", 1
        ),
        "batch_group_count": arguments.integer(batch_group_count, _NAME, "batch_group_count", 1),
        "precision": tuple(precision) if isinstance(precision, list) else precision,
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
    }
    operands = arguments.array(lhs, _NAME, "lhs"), arguments.array(rhs, _NAME, "rhs")
    return _conv(*operands, tuple(options.items()), resolve(implementation))


@arguments.staged(arrays=2)
def _conv(lhs: jax.Array, rhs: jax.Array, options: Any, policy: Policy) -> jax.Array:
    """lax checks the arguments against the arrays, and settles the padding and the layouts."""
    given = dict(options)
    for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"):
        if isinstance(given[name], tuple) and len(given[name]) != lhs.ndim - 2:
            raise ValueError(
                f"{_NAME}: {name} must have an entry for each axis of lhs {lhs.shape} besides the "
                f"batch and the channels, got {given[name]}"
            )
    stock: Callable[..., jax.Array] = partial(lax.conv_general_dilated, **given)
    eqn = jax.make_jaxpr(stock)(lhs, rhs).eqns[-1]
    result = type_of(eqn.outvars[0])
    arguments.check_size(result.shape, result.dtype, _NAME, "padding")
    reading = layouts.read(eqn)
    if not isinstance(reading, str):
        return sharding.resharded(reading(policy, lhs, rhs), result)
    if 0 not in (lhs.size, rhs.size, result.size):
        refuse_kernel(_NAME, reading, policy)
    with jax.named_scope(in_jax.SCOPE):
        return stock(lhs, rhs)
