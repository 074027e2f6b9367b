"""`jax.ops.segment_sum`."""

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
from jaxgrad._core.checked_ids import checked_ids
from jaxgrad.ops.edges.primitives import segment_sum_p
from jaxgrad.ops.edges.spec import Edges, as_ids
from jaxgrad.ops.primitive import bind

__all__ = ["segment_sum"]

_NAME = "segment_sum"


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: lax.GatherScatterMode | str | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Adds up the rows that share an id, as `jax.ops.segment_sum` does.

    Sums are carried in at least float32 and rounded once. The kernels use no atomics, so they give
    the same bits on every run, on a GPU too.

    Args:
      data: an array with a row for each id.
      segment_ids: integers, in any order. A row whose id is negative, or is ``num_segments`` or
        more, is dropped, and its gradient is zero.
      num_segments: the rows of the result. None means one more than the largest id, and needs ids
        that are not traced.
      indices_are_sorted: a hint for the XLA version. The kernels do not rely on it.
      unique_indices: accepted, and not needed.
      bucket_size: likewise, since the kernels add up any long segment in blocks.
      mode: ``"clip"`` moves an id that is out of range to the nearest segment. JAX's other modes
        drop its row.
      out_sharding: the result's sharding, under explicit sharding. By default its rows are
        replicated.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      An array of shape ``(num_segments, *data.shape[1:])``, in the dtype of ``data``.

    Examples:
      >>> jaxgrad.segment_sum(jnp.array([1.0, 2.0, 4.0, 8.0]), jnp.array([2, 0, 2, -1]))
      Array([2., 0., 5.], dtype=float32)
    """
    data = arguments.array(data, _NAME, "data")
    ids = arguments.array(segment_ids, _NAME, "segment_ids")
    if not jnp.issubdtype(jnp.result_type(ids), jnp.integer):
        raise TypeError(f"{_NAME}: segment_ids must be integers, got {jnp.result_type(ids)}")
    arguments.flag(unique_indices, _NAME, "unique_indices")
    if bucket_size is not None:
        arguments.integer(bucket_size, _NAME, "bucket_size", 1)
    sums = _segment_sum(
        data,
        ids,
        _count(ids)
        if num_segments is None
        else arguments.integer(num_segments, _NAME, "num_segments", 0),
        arguments.flag(indices_are_sorted, _NAME, "indices_are_sorted"),
        _clips(mode),
        resolve(implementation),
    )
    return sums if out_sharding is None else jax.sharding.reshard(sums, out_sharding)


def _count(ids: Any) -> int:
    context = f"{_NAME}: num_segments must be given where segment_ids are traced."
    known = jax.extend.core.concrete_or_error(np.asarray, ids, context)
    return max(int(known.max()) + 1, 0) if known.size else 0


def _clips(mode: Any) -> bool:
    try:
        given = lax.GatherScatterMode.from_any(mode.lower() if isinstance(mode, str) else mode)
    except ValueError:
        raise ValueError(
            f"{_NAME}: mode must be None, 'drop', 'fill', 'clip' or 'promise_in_bounds', "
            f"got {mode!r}"
        ) from None
    return given is lax.GatherScatterMode.CLIP


@arguments.staged(arrays=2)
def _segment_sum(
    data: jax.Array, ids: jax.Array, segments: int, are_sorted: bool, clips: bool, policy: Policy
) -> jax.Array:
    if not jnp.issubdtype(data.dtype, jnp.number):
        raise TypeError(f"{_NAME}: data must be numbers, got {data.dtype}")
    row, ids = data.shape[1:], jnp.atleast_1d(ids)
    if data.shape[:1] not in ((), (1,), ids.shape[-1:]):
        raise ValueError(
            f"{_NAME}: segment_ids must have an id for each row of data, got shapes {ids.shape} "
            f"and {data.shape}"
        )
    arguments.check_size((segments, *row), data.dtype, _NAME, "num_segments")
    if arguments.is_static(segments) and segments > np.iinfo(jnp.result_type(int)).max:
        raise ValueError(f"{_NAME}: a num_segments of 2**31 or more needs x64, got {segments}")
    if data.shape != (*ids.shape, *row) or ids.ndim > 1:
        data = jnp.broadcast_to(data, (*ids.shape, *row)).reshape(ids.size, *row)
        ids = sharding.flattened(ids)
    spec = Edges(0, ids.size, segments, are_sorted=are_sorted, reproducible=True)
    ids = checked_ids(policy, ids, (segments, *row), 0)
    ids = lax.expand_dims(as_ids(ids, segments, clips), range(1, data.ndim))
    return bind(segment_sum_p, spec, policy, data, ids)
