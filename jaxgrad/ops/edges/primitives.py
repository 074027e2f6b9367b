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
from jax.interpreters import ad

from jaxgrad._base.config import Choice, resolve
from jaxgrad._core import preference, sharding, taylor
from jaxgrad._core.op import Op, replaced
from jaxgrad._core.preference import Use, Verdict
from jaxgrad._core.primitive import bind, define, define_linear
from jaxgrad._native.call import Buffer, KernelCall, attributes
from jaxgrad.ops.edges import xla
from jaxgrad.ops.edges.spec import Edges

# ---- Kernel call

# With this much more than the least scratch, a GPU sorts even a few ids in the fewest rounds.
_SPARE_BYTES = 4 << 10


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
    )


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

_NARROW = Verdict(False, "XLA is quicker on narrow rows")
_MOSTLY_EMPTY = Verdict(False, "most segments are empty")
_ONE_THREAD = Verdict(True, "XLA adds on one thread")


def _is_sparse(use: Use) -> bool:
    return bool(use.spec.segments > _SPARSE * use.call.operands[1].shape[-1])


def _are_wide(use: Use, least: int) -> bool:
    *_, groups, width = use.call.operands[0].shape
    is_large = use.call.operands[1].size >= _MANY_EDGES
    return groups * width >= (least // 2 if is_large else least)


def _sum_on_cpu(use: Use) -> Verdict:
    (data, _), segments = use.call.operands, use.spec.segments
    *_, count, _, width = data.shape
    if use.call.nbytes < preference.MIN_BYTES:
        return preference.TOO_SMALL
    if _is_sparse(use):
        return _MOSTLY_EMPTY
    if _are_wide(use, _WIDE_DATA):
        return _ONE_THREAD
    if data.dtype.itemsize == 2 and width not in _AWKWARD_ROWS:
        return Verdict(True, "XLA would first widen every row")
    has_table = segments * width <= _SMALL_TABLE and count >= _EDGES_PER_ROW * segments
    if has_table and data.dtype == jnp.float32 and width not in _AWKWARD_ROWS:
        return _ONE_THREAD
    return _NARROW


def _messages_on_cpu(use: Use) -> Verdict:
    if not _are_wide(use, _WIDE_MESSAGES):
        return _NARROW
    if _is_sparse(use):
        return _MOSTLY_EMPTY
    verdict = preference.nearly_always(use)
    return Verdict(True, "XLA would build every message") if verdict.kernel else verdict


def _dots_on_cpu(use: Use) -> Verdict:
    return (
        _messages_on_cpu(use) if use.call.operands[0].shape[-1] >= _AWKWARD_ROWS.start else _NARROW
    )


def _sum_on_gpu(use: Use) -> Verdict:
    if use.spec.reproducible:
        return Verdict(True, "XLA adds with atomics, so its runs differ", for_speed=False)
    return preference.at_the_limit(use)


# ---- Rules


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
        on_cpu=_sum_on_cpu,
        on_gpu=_sum_on_gpu,
        example=_segment_sum_example,
    ),
    _op(
        "segment_sum_grad",
        _take_type,
        xla.take,
        _take_call,
        computes=False,
        on_cpu=lambda use: Verdict(False, "XLA gathers rows well, and can fuse that"),
    ),
)
messages_p = define(
    _op(
        "messages",
        _sum_type,
        xla.messages,
        _sum_call,
        on_cpu=_messages_on_cpu,
        example=_messages_example,
    )
)
messages_grad_p = define(
    _op("messages_grad", _dots_type, xla.dots, _dots_call, on_cpu=_dots_on_cpu)
)


def _x_from(spec: Edges, choice: Choice, y: Any, receivers: Any, senders: Any, *w: Any) -> Any:
    return bind(messages_p, spec.reversed(), choice, y, senders, receivers, *w)


def _messages_transpose(y: Any, x: Any, *rest: Any, spec: Edges, implementation: Choice) -> Any:
    if isinstance(y, ad.Zero):
        return [None] * (1 + len(rest))
    if ad.is_undefined_primal(x):
        dx = _x_from(spec, implementation, y, *rest)
        return sharding.resharded(dx, x.aval), *[None] * len(rest)
    dw = bind(messages_grad_p, spec, implementation, x, *rest[:2], y)
    return None, None, None, sharding.resharded(dw, rest[2].aval)


def _dots_transpose(
    w: Any, x: Any, receivers: Any, senders: Any, y: Any, *, spec: Edges, implementation: Choice
) -> Any:
    if isinstance(w, ad.Zero):
        return [None] * 4
    if ad.is_undefined_primal(x):
        dx = _x_from(spec, implementation, y, receivers, senders, w)
        return sharding.resharded(dx, x.aval), None, None, None
    dy = bind(messages_p, spec, implementation, x, receivers, senders, w)
    return None, None, None, sharding.resharded(dy, y.aval)


def _jvp_rule(
    primitive: Any, primals: Any, tangents: Any, *, spec: Edges, implementation: Choice
) -> Any:
    """The factors are the first operand and any fourth."""
    result, terms = bind(primitive, spec, implementation, *primals), []
    for i, own in ((0, spec.linear()), (3, spec)):
        if i < len(primals) and not isinstance(tangents[i], ad.Zero):
            terms += [
                bind(primitive, own, implementation, *replaced(tuple(primals), i, tangents[i]))
            ]
    return result, sum(terms[1:], terms[0])


for _primitive, _transpose in (messages_p, _messages_transpose), (messages_grad_p, _dots_transpose):
    ad.primitive_jvps[_primitive] = partial(_jvp_rule, _primitive)
    ad.primitive_transposes[_primitive] = _transpose
    taylor.FACTORS[_primitive] = (0,), (3,)
