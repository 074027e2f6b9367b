"""The primitives along edges. The sum over edges e of

    weights[e] * x[senders[e]] * y[receivers[e]]

is linear in each of the three, so two primitives give every derivative: `messages` gives y, or with
the edges reversed x, and `messages_grad` the weights. Neither builds an array of messages. A
segment sum is the case in which edge e leads from row e, with no weight.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import rules, sharding
from jaxgrad._core.op import Op, replaced
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._native.call import Buffer, KernelCall, attributes
from jaxgrad.ops.edges import xla
from jaxgrad.ops.edges.spec import Edges
from jaxgrad.ops.primitive import bind, define, define_linear, make_bilinear

# ---- Kernel call

# With this much more than the least scratch, a GPU sorts even a few ids in the fewest rounds.
_SPARE_BYTES = 4 << 10
# The bounds of xla_ffi/cpu/edges/tables.cc.
_NARROW_ROW, _PART_ELEMENTS, _MOST_PARTS = 4, 16 << 10, 64


def _rows(spec: Edges, x: Any, count: int | None = None) -> Buffer:
    """As (batch axes, rows, groups, width)."""
    start, end = spec.axis + 1, spec.axis + 1 + spec.weighted_axes
    rows = x.shape[spec.axis] if count is None else count
    groups, width = math.prod(x.shape[start:end]), math.prod(x.shape[end:])
    return Buffer.like(x, (*x.shape[: spec.axis], rows, groups, width))


def _ids(spec: Edges, *ids: Any) -> list[Buffer]:
    return [Buffer.like(end, spec.compact(end)) for end in ids]


def _weights(spec: Edges, x: Any, ids: Any) -> Buffer:
    return Buffer.like(x, _rows(spec, x, ids.shape[spec.axis]).shape[:-1])


def _sum_call(spec: Edges, x: Any, *rest: Any) -> KernelCall:
    ends, weights = _ids(spec, *rest[:2]), [_weights(spec, x, w) for w in rest[2:]]
    *batch, count = ends[0].shape
    least = math.prod(batch) * (20 * count + 8 * spec.segments + 256)
    return KernelCall(
        "edge_sum_v1",
        (_rows(spec, x), *ends, *weights),
        (_rows(spec, x, spec.segments),),
        attributes(outside=spec.outside),
        least + _SPARE_BYTES,
        cuda_bytes=max(least - _room_for_tables(spec, x), 0) if len(rest) == 1 else 0,
    )


def _room_for_tables(spec: Edges, x: Any) -> Any:
    """A CPU sums narrow rows with no sort, into a table of doubles for each part of them."""
    *batch, _, groups, width = _rows(spec, x).shape
    if groups * width > _NARROW_ROW or x.dtype.itemsize > 4:
        return math.inf
    parts = min(x.size // _PART_ELEMENTS + 1, _MOST_PARTS)
    # Each example has room for a table's margins, since each may be on a device of its own.
    return parts * math.prod(batch) * 8 * (spec.segments * groups * width + 64)


def _take_call(spec: Edges, y: Any, ids: Any) -> KernelCall:
    operands = _rows(spec, y), *_ids(spec, ids)
    return KernelCall("edge_take_v1", operands, (_rows(spec, y, spec.sources),))


def _dots_call(spec: Edges, x: Any, receivers: Any, senders: Any, y: Any) -> KernelCall:
    return KernelCall(
        "edge_dots_v1",
        (_rows(spec, x), *_ids(spec, receivers, senders), _rows(spec, y)),
        (_weights(spec, x, senders),),
        attributes(outside=spec.outside),
    )


# ---- When the kernel wins


# XLA adds one row after another, on one thread. Sorting the ids pays from rows of so many elements
# on, and from half as many where the edges are many.
_WIDE_DATA, _WIDE_MESSAGES, _MANY_EDGES = 128, 32, 100_000
# Sums that fit in this many elements need no sort. Rows of 5 to 15 then waste most of a vector.
_SMALL_TABLE, _EDGES_PER_ROW, _AWKWARD_ROWS = 32 << 10, 64, range(5, 16)
# With more segments than this for each edge, the time goes into writing zeros.
_SPARSE = 4


def _is_sparse(use: Use) -> bool:
    return bool(use.spec.segments > _SPARSE * use.call.operands[1].shape[-1])


def _are_wide(use: Use, least: int) -> bool:
    *_, groups, width = use.call.operands[0].shape
    is_large = use.call.operands[1].size >= _MANY_EDGES
    return groups * width >= (least // 2 if is_large else least)


def _has_awkward_rows(use: Use) -> bool:
    return use.call.operands[0].shape[-1] in _AWKWARD_ROWS


def _fits_a_table(use: Use) -> bool:
    data, segments = use.call.operands[0], use.spec.segments
    *_, count, _, width = data.shape
    fits = segments * width <= _SMALL_TABLE and count >= _EDGES_PER_ROW * segments
    return fits and data.dtype == jnp.float32 and not _has_awkward_rows(use)


_NOT_AWKWARD = f"in rows that are not of {_AWKWARD_ROWS[0]} to {_AWKWARD_ROWS[-1]}"
_NARROW = Rule("narrow", Runs.AS_WRITTEN, "XLA is quicker on narrow rows")
_MOSTLY_EMPTY = Rule(
    "mostly_empty",
    Runs.AS_WRITTEN,
    "most segments are empty",
    f"Over {_SPARSE} segments for each id",
    _is_sparse,
)
_SUM_ON_CPU = (
    rules.SMALL,
    _MOSTLY_EMPTY,
    Rule(
        "one_thread",
        Runs.KERNEL,
        "XLA adds on one thread",
        f"Rows of {_WIDE_DATA} elements or more, or of half as many with {_MANY_EDGES:,} ids; or a "
        f"float32 result of up to {_SMALL_TABLE:,} elements with {_EDGES_PER_ROW} ids for each "
        f"segment, {_NOT_AWKWARD}",
        lambda use: _are_wide(use, _WIDE_DATA) or _fits_a_table(use),
    ),
    Rule(
        "widens",
        Runs.KERNEL,
        "XLA would first widen every row",
        f"Half precision, {_NOT_AWKWARD}",
        lambda use: use.call.operands[0].dtype.itemsize == 2 and not _has_awkward_rows(use),
    ),
    _NARROW,
)
_SUM_ON_GPU = (
    Rule(
        "atomics",
        Runs.KERNEL,
        "XLA adds with atomics, so its runs differ",
        "A direct call, whatever was measured",
        lambda use: use.spec.reproducible,
        for_speed=False,
    ),
    rules.AT_THE_LIMIT,
)
_TAKE_ON_CPU = (Rule("gathers", Runs.AS_WRITTEN, "XLA gathers rows well, and can fuse that"),)
_MESSAGES_ON_CPU = (
    _NARROW.where(
        f"Rows under {_WIDE_MESSAGES} elements, or under half as many with {_MANY_EDGES:,} edges",
        lambda use: not _are_wide(use, _WIDE_MESSAGES),
    ),
    _MOSTLY_EMPTY,
    rules.SMALL_LOOP,
    rules.SLICED,
    Rule("builds_messages", Runs.KERNEL, "XLA would build every message"),
)
_DOTS_ON_CPU = (
    Rule(
        "narrow_weights",
        Runs.AS_WRITTEN,
        _NARROW.reason,
        f"Each weight covers under {_AWKWARD_ROWS.start} elements",
        lambda use: use.call.operands[0].shape[-1] < _AWKWARD_ROWS.start,
    ),
    *_MESSAGES_ON_CPU,
)


# ---- Primitives


def _type(spec: Edges, x: ShapedArray, shape: tuple[int, ...], rows: Any = None) -> ShapedArray:
    """`rows` is how the result's rows are sharded."""
    entries = replaced(
        tuple(sharding.within(shape, x.shape, sharding.partitions(x))), spec.axis, rows
    )
    return x.update(shape=shape, weak_type=False, sharding=x.sharding.update(spec=jax.P(*entries)))


def _sum_type(spec: Edges, x: ShapedArray, *_: ShapedArray) -> ShapedArray:
    return _type(spec, x, replaced(x.shape, spec.axis, spec.segments))


def _take_type(spec: Edges, y: ShapedArray, ids: ShapedArray) -> ShapedArray:
    shape = replaced(y.shape, spec.axis, spec.sources)
    return _type(spec, y, shape, sharding.partitions(ids)[spec.axis])


def _dots_type(spec: Edges, x: ShapedArray, ids: ShapedArray, *_: ShapedArray) -> ShapedArray:
    return _type(spec, x, spec.weights_shape(x, ids))


def _random_ends(spec: Edges, x: jax.Array, *ones: jax.Array) -> list[jax.Array]:
    ends = (
        jax.random.randint(jax.random.key(i), ids.shape, 0, rows, ids.dtype)
        for i, (ids, rows) in enumerate(zip(ones, (spec.segments, spec.sources), strict=False))
    )
    return [x, *ends, *ones[2:]]


def _example_ids(x: jax.Array, step: int) -> jax.Array:
    return jnp.broadcast_to(jnp.arange(50, dtype="i4")[:, None] * step % 13 - 1, (*x.shape[:3], 1))


def _segment_sum_example(x: jax.Array) -> jax.Array:
    return bind(segment_sum_p, Edges(2, 50, 11), resolve(None), x, _example_ids(x, 5))


def _messages_example(x: jax.Array) -> jax.Array:
    ends = _example_ids(x, 5), _example_ids(x, 3)
    return bind(messages_p, Edges(2, 50, 11), resolve(None), x, *ends, x[..., :1])


_op = partial(Op, computes=True, full_operands=4, sample=_random_ends)
segment_sum_p, segment_sum_grad_p = define_linear(
    _op(
        "segment_sum",
        _sum_type,
        xla.segment_sum,
        _sum_call,
        on_cpu=_SUM_ON_CPU,
        on_gpu=_SUM_ON_GPU,
        example=_segment_sum_example,
    ),
    _op(
        "segment_sum_grad",
        _take_type,
        xla.take,
        _take_call,
        computes=False,
        on_cpu=_TAKE_ON_CPU,
    ),
)
messages_p = define(
    _op(
        "messages",
        _sum_type,
        xla.messages,
        _sum_call,
        on_cpu=_MESSAGES_ON_CPU,
        with_mask=xla.masked_messages,
        example=_messages_example,
    )
)
messages_grad_p = define(
    _op("messages_grad", _dots_type, xla.dots, _dots_call, on_cpu=_DOTS_ON_CPU)
)


def _x_from(
    spec: Edges, policy: Policy, y: Any, _: Any, receivers: Any, senders: Any, *w: Any
) -> Any:
    return bind(messages_p, spec.reversed(), policy, y, senders, receivers, *w)


make_bilinear(
    messages_p,
    {
        0: _x_from,
        3: lambda spec, policy, y, *given: bind(messages_grad_p, spec, policy, *given[:3], y),
    },
    Edges.linear,
)
make_bilinear(
    messages_grad_p,
    {
        0: lambda spec, policy, w, *given: _x_from(spec, policy, given[3], *given[:3], w),
        3: lambda spec, policy, w, *given: bind(messages_p, spec, policy, *given[:3], w),
    },
    Edges.linear,
)
