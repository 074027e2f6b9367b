"""Repeat with a count for each element, and its transpose, the segment sum."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxgrad._base import arguments
from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import rules, sharding
from jaxgrad._core.neighbours import Place
from jaxgrad._core.op import Op, Spec, replaced
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._native.call import Buffer, KernelCall, accumulator, attributes, scratch_for_sums
from jaxgrad.ops.primitive import bind, define_linear


def ragged_repeat(
    x: jax.Array, counts: jax.Array, axis: int, total: int, policy: Policy
) -> jax.Array:
    """Repeats `x` along `axis` by one count or by one for each element, to a length of `total`."""
    segments = x.shape[axis]
    if segments == 0:
        return x  # As jnp does: there is nothing to fill `total` with.
    arguments.check_size(replaced(x.shape, axis, total), x.dtype, "repeat", "total_repeat_length")
    narrow = arguments.is_static(total) and total <= np.iinfo(np.int32).max
    index = np.int32 if narrow else jnp.result_type(int)
    if arguments.is_static(total) and total > np.iinfo(index).max:
        raise ValueError(f"repeat: a total_repeat_length of 2**31 or more needs x64, got {total}")

    if counts.dtype != jnp.bool_ and jnp.iinfo(counts.dtype).max > np.iinfo(index).max:
        most = jnp.full_like(counts, np.iinfo(index).max)
        # Not a minimum, for which `jet` takes only floats.
        counts = lax.select(counts > most, most, counts)
        counts = lax.select(counts > 0, counts, jnp.zeros_like(counts))
    counts = jnp.broadcast_to(sharding.gathered(counts, [0]).astype(index), (segments,))
    counts = counts.reshape(replaced((1,) * x.ndim, axis, segments))
    return bind(ragged_repeat_p, Segments(axis, total), policy, x, counts)


@dataclass(frozen=True)
class Segments(Spec):
    """Segment s of `axis` covers the next `counts[s]` of its `rows` rows.

    The counts have the array's rank. They share its leading `batch_rank` axes and are broadcast
    along the others. The last segment takes all the rows that remain.
    """

    axis: int
    rows: int
    batch_rank: int = 0

    def batch_axis(self, preferred: int) -> int:
        return 0

    def with_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, axis=self.axis + 1, batch_rank=self.batch_rank + 1)

    def mixes(self, axis: int) -> bool:
        return axis == self.axis

    def compact(self, counts: Any) -> tuple[int, ...]:
        """The shape of the counts without their broadcast axes."""
        return (*counts.shape[: self.batch_rank], counts.shape[self.axis])


# ---- XLA version


def _segment_of_each_row(counts: jax.Array, rows: int) -> jax.Array:
    # No step is over `rows`, so an unsigned sum passes `rows` before it can wrap.
    unsigned = np.dtype(f"u{counts.dtype.itemsize}")
    limit = jnp.asarray(rows, counts.dtype)
    ends = jnp.cumsum(jnp.clip(counts[:-1], 0, limit).astype(unsigned))
    if not arguments.is_static(rows, counts.size) or counts.size * rows > np.iinfo(unsigned).max:
        positions, passed = jnp.arange(ends.size), ends >= limit.astype(unsigned)
        first = jnp.min(positions, where=passed, initial=ends.size)
        ends = jnp.where(positions < first, ends, limit.astype(unsigned))
    ends = jnp.minimum(ends, limit.astype(unsigned)).astype(counts.dtype)
    starts = jnp.zeros(rows, counts.dtype).at[ends].add(1, mode="drop", indices_are_sorted=True)
    return jnp.cumsum(starts)


def _for_each_batch(
    f: Callable[[jax.Array, jax.Array, int], jax.Array],
    spec: Segments,
    x: jax.Array,
    counts: jax.Array,
) -> jax.Array:
    def one(x: jax.Array, counts: jax.Array) -> jax.Array:
        return f(x, _segment_of_each_row(counts, spec.rows), spec.axis - spec.batch_rank)

    for _ in range(spec.batch_rank):
        one = jax.vmap(one)
    return one(x, counts.reshape(spec.compact(counts)))


def _ragged_repeat_xla(spec: Segments, x: jax.Array, counts: jax.Array) -> jax.Array:
    def take(x: jax.Array, segment: jax.Array, axis: int) -> jax.Array:
        rows = x.at[(slice(None),) * axis + (segment,)]
        return rows.get(mode="promise_in_bounds", indices_are_sorted=True)

    return _for_each_batch(take, spec, x, counts)


def _segment_sum_xla(spec: Segments, dout: jax.Array, counts: jax.Array) -> jax.Array:
    def add(dout: jax.Array, segment: jax.Array, axis: int) -> jax.Array:
        sums = jnp.zeros(replaced(dout.shape, axis, counts.shape[spec.axis]), dout.dtype)
        rows = sums.at[(slice(None),) * axis + (segment,)]
        return rows.add(dout, mode="promise_in_bounds", indices_are_sorted=True)

    return _for_each_batch(add, spec, dout.astype(accumulator(dout.dtype)), counts).astype(
        dout.dtype
    )


# ---- Kernel call


def _call(name: str, spec: Segments, x: Any, counts: Any, length: int, sums: int = 0) -> KernelCall:
    compact = spec.compact(counts)
    offsets = 8 * math.prod(compact[:-1]) * (compact[-1] + 1)
    subtotals = offsets // 512  # With room for these, many blocks of a GPU share the running sum.
    return KernelCall(
        name,
        (Buffer.like(x), Buffer.like(counts, compact)),
        (Buffer.like(x, replaced(x.shape, spec.axis, length)),),
        attributes(axis=spec.axis),
        offsets + subtotals + sums,
        cuda_bytes=offsets + subtotals,
    )


def _ragged_repeat_call(spec: Segments, x: Any, counts: Any) -> KernelCall:
    return _call("ragged_expand_v1", spec, x, counts, spec.rows)


def _segment_sum_call(spec: Segments, dout: Any, counts: Any) -> KernelCall:
    # At worst, one segment holds every row.
    total = Buffer.like(dout, replaced(dout.shape, spec.axis, 1))
    sums = scratch_for_sums(Buffer.like(dout), [total])
    return _call("segment_sum_v1", spec, dout, counts, counts.shape[spec.axis], sums)


# ---- When the kernel wins

# The kernels take a step for each segment of each slab, whatever its count, and XLA one for each
# element that it copies or adds. These are the costs in XLA's steps: to start a slab, and of a
# segment.
_COPY_COSTS, _SUM_COSTS = (48, 6), (16, 1.5)
# Unless the counts are constant, XLA first finds each row's segment, at about this cost for each
# row and segment.
_COPY_INDEX_COST, _SUM_INDEX_COST = 24, 2


def _has_few_elements(costs: tuple[float, float], index_cost: float, use: Use) -> bool:
    spec, (x, counts) = use.spec, use.call.operands
    slabs, row = math.prod(x.shape[: spec.axis]), math.prod(x.shape[spec.axis + 1 :])
    segments = counts.shape[-1]
    theirs = slabs * spec.rows * row
    if use.neighbours.operands[1] is not Place.CONSTANT:
        theirs += index_cost * (counts.size + spec.rows)
    return theirs < slabs * (costs[0] + costs[1] * segments)


def _has_wide_rows(use: Use) -> bool:
    return math.prod(use.call.operands[0].shape[use.spec.axis + 1 :]) >= rules.WIDE_GATHER


def _fuses(use: Use) -> bool:
    places = use.neighbours.operands[0], *use.neighbours.results
    return _has_wide_rows(use) and not any(place.in_memory for place in places)


def _on_cpu(costs: tuple[float, float], index_cost: float) -> tuple[Rule, ...]:
    few = Rule(
        "few_elements",
        Runs.AS_WRITTEN,
        "XLA is quicker where there are few elements for each count",
        "Few elements for each count, as with short rows or mostly zero counts",
        functools.partial(_has_few_elements, costs, index_cost),
    )
    return few, *rules.NEARLY_ALWAYS


_COPY_ON_CPU = (
    rules.FUSES.where(f"Rows of {rules.WIDE_GATHER} or more, with neither end in memory", _fuses),
    *_on_cpu(_COPY_COSTS, _COPY_INDEX_COST),
)
_ON_GPU = (
    dataclasses.replace(
        rules.IN_MEMORY, id="many_kernels", reason="XLA takes many kernels for a repeat by counts"
    ),
    rules.FUSES,
)


# ---- Primitives


def _ragged_repeat_type(spec: Segments, x: ShapedArray, counts: ShapedArray) -> ShapedArray:
    return sharding.resized(x, replaced(x.shape, spec.axis, spec.rows))


def _segment_sum_type(spec: Segments, dout: ShapedArray, counts: ShapedArray) -> ShapedArray:
    return sharding.resized(dout, replaced(dout.shape, spec.axis, counts.shape[spec.axis]))


def _even_counts(spec: Segments, x: jax.Array, ones: jax.Array) -> list[jax.Array]:
    each, spare = divmod(spec.rows, ones.shape[spec.axis])
    return [x, ones * each + (lax.broadcasted_iota(ones.dtype, ones.shape, spec.axis) < spare)]


def _example(x: jax.Array) -> jax.Array:
    return ragged_repeat(x, jnp.arange(50) % 4, 2, 73, resolve(None))


_op = functools.partial(Op, on_gpu=_ON_GPU, guards=True, full_operands=2, sample=_even_counts)
ragged_repeat_p, ragged_repeat_grad_p = define_linear(
    _op(
        "ragged_repeat",
        _ragged_repeat_type,
        _ragged_repeat_xla,
        _ragged_repeat_call,
        computes=False,
        gains_backward=_has_wide_rows,
        on_cpu=_COPY_ON_CPU,
        example=_example,
    ),
    _op(
        "ragged_repeat_grad",
        _segment_sum_type,
        _segment_sum_xla,
        _segment_sum_call,
        computes=True,
        anchors=lambda spec: True,
        on_cpu=_on_cpu(_SUM_COSTS, _SUM_INDEX_COST),
    ),
)
