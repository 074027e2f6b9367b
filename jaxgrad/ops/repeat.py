"""`jnp.repeat`. A count for each element goes on to ragged.py."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._core import sharding
from jaxgrad._dispatch.decision import refuse_kernel
from jaxgrad.ops.expansion import Expansion, define_expansion
from jaxgrad.ops.primitive import bind
from jaxgrad.ops.ragged import ragged_repeat

__all__ = ["repeat"]


def repeat(
    a: ArrayLike,
    repeats: ArrayLike | Sequence[int],
    axis: int | Sequence[int] | None = None,
    *,
    total_repeat_length: int | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Repeats each element of an array, as `jax.numpy.repeat` does, on one axis or several.

    The gradient is one sum over each element's copies, carried in at least float32.

    Args:
      a: the array.
      repeats: one count, or an array with a count for each element along ``axis``. With several
        axes, one static count or one for each axis. A negative count is an error, or counts as 0
        if it is traced.
      axis: the axis, a sequence of axes, or None to flatten ``a`` first.
      total_repeat_length: the length of the result along ``axis``, needed when ``repeats`` is
        traced. Copies past it are dropped, and the last element fills any room that is left.
      out_sharding: the sharding of the result, under an explicit mesh.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      ``a`` with the repeated axes made longer.

    Examples:
      >>> jaxgrad.repeat(jnp.array([1, 2, 3]), jnp.array([2, 0, 1]))
      Array([1, 1, 3], dtype=int32)
      >>> jaxgrad.repeat(jnp.array([[1, 2]]), (2, 2), axis=(0, 1))
      Array([[1, 1, 2, 2],
             [1, 1, 2, 2]], dtype=int32)
    """
    x, policy = arguments.array(a, "repeat", "a"), resolve(implementation)
    axes = None if axis is None else arguments.integers(axis, "repeat", "axis")
    if axes is None and out_sharding is not None:
        x = sharding.flattened(jnp.asarray(x))
    total = total_repeat_length
    if total is not None:
        total = arguments.integer(total, "repeat", "total_repeat_length", 0)

    if axes is not None and arguments.is_sequence(axis):
        result = _repeat(x, _count_for_each(axes, repeats, total), axes, policy)
    elif total is None and (type(repeats) is int or not arguments.is_static(repeats)):
        result = _repeat(x, arguments.integers(repeats, "repeat", "repeats", 0), axes, policy)
    else:
        result = _repeat_by_array(
            x, arguments.array(repeats, "repeat", "repeats"), axes, total, policy
        )
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _count_for_each(axes: tuple[int, ...], repeats: Any, total: int | None) -> tuple[int, ...]:
    if total is not None:
        raise ValueError(f"repeat: total_repeat_length needs a single axis, got axis={axes}")
    counts = arguments.integers(repeats, "repeat", "repeats", 0)
    if not arguments.is_sequence(repeats):
        return counts * len(axes)
    if len(counts) != len(axes):
        raise ValueError(f"repeat: repeats must have a count for each of axis={axes}, got {counts}")
    return counts


def _locate(
    shape: tuple[int, ...], axes: tuple[int, ...] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape that is repeated, which for no axis or a scalar is flat, and the axes in it."""
    if axes is None or (axes and not shape):
        shape = (np.prod(shape, dtype=object) if shape else 1,)
    return shape, arguments.distinct_axes(
        (0,) if axes is None else axes, len(shape), "repeat", "axis"
    )


def _repeat_by_array(
    x: Any, repeats: Any, axes: tuple[int, ...] | None, total: int | None, policy: Policy
) -> jax.Array:
    shape, (axis,) = _locate(np.shape(x), axes)
    dtype = jnp.result_type(repeats)
    if not (jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_):
        raise TypeError(f"repeat: repeats must be integers, got {dtype}")
    if np.size(repeats) not in (1, shape[axis]):
        raise ValueError(
            f"repeat: repeats must be one count, or one for each of the {shape[axis]} elements "
            f"along the axis, got shape {np.shape(repeats)}"
        )
    on_host = not isinstance(repeats, jax.core.Tracer) and getattr(
        repeats, "is_fully_addressable", True
    )
    if total is None or on_host:
        context = "repeat: repeats must be static, unless total_repeat_length is given."
        counts = np.ravel(jax.extend.core.concrete_or_error(np.asarray, repeats, context))
        least, most = (int(counts.min()), int(counts.max())) if counts.size else (0, 0)
        if least < 0:
            raise ValueError(f"repeat: repeats must not be negative, got {least}")
        if least == most and total in (None, most * shape[axis]):
            return _repeat(x, (most,), axes, policy)
        if total is None:
            total = int(counts.sum(dtype=np.int64 if most * counts.size < 2**63 else object))
        if not isinstance(repeats, jax.Array):
            # Without x64, JAX would wrap a count that does not fit in 32 bits.
            repeats = np.minimum(counts.astype(np.uint64), jnp.iinfo(jnp.result_type(int)).max)
    return _repeat_ragged(x, repeats, axes, total, policy)


@arguments.staged(arrays=1)
def _repeat(
    x: jax.Array, counts: tuple[int, ...], axes: tuple[int, ...] | None, policy: Policy
) -> jax.Array:
    shape, axes = _locate(x.shape, axes)
    x, count_on = x.reshape(shape), dict(zip(axes, counts, strict=True))
    every = [count_on.get(axis, 1) for axis in range(x.ndim)]
    arguments.check_size(Repetition(tuple(every)).expanded(shape), x.dtype, "repeat", "repeats")
    if not arguments.is_static(*counts):
        refuse_kernel("repeat", "kernels need static shapes", policy)
        for axis, count in count_on.items():
            x = jnp.repeat(x, count, axis)
        return x
    for axis in (axis for axis in axes if count_on[axis] == 0):
        x, every[axis] = lax.slice_in_dim(sharding.gathered(x, [axis]), 0, 0, axis=axis), 1
    return bind(repeat_p, Repetition(tuple(every)), policy, x) if max(every, default=1) > 1 else x


@arguments.staged(arrays=2)
def _repeat_ragged(
    x: jax.Array, counts: jax.Array, axes: tuple[int, ...] | None, total: int, policy: Policy
) -> jax.Array:
    shape, (axis,) = _locate(x.shape, axes)
    return ragged_repeat(x.reshape(shape), counts.ravel(), axis, total, policy)


class Repetition(Expansion):
    """Copies of each element, which stay in its shard."""

    def split(self, size: int, count: int) -> tuple[int, int]:
        return size, count

    def mixes(self, axis: int) -> bool:
        return False


repeat_p, repeat_grad_p = define_expansion("repeat", lambda x: repeat(x, 3, -1))
