"""The primitives of attention and of its gradient."""

import functools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import rules, sharding
from jaxgrad._core.op import Op, Spec, replaced
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._native.call import Buffer, KernelCall, accumulator, attributes
from jaxgrad.ops.primitive import bind, define
from jaxgrad.ops.smooth import make_smooth, of_some, summed_to

MOST_MASKS = 3
ENDLESS = 2**30  # A side of a window that hides nothing.
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Attention(Spec):
    """(q, k, v, perhaps a bias, perhaps a mask of weights to keep, masks) to (out, statistics):

        out = (softmax(masks ? scale * q . k + bias : fill) * (keep ? boost : 0)) . v

    All have their tokens along `axis`. The last axis has features, or for the bias and the masks,
    keys. Along the others, all but q may be broadcast.

    The gradient takes (dout, out, statistics) and those inputs. It gives dq, dk and dv in float32
    at least, and if it is `for_bias`, the gradient of the scores.
    """

    rank: int
    axis: int
    dtype: np.dtype  # Of the result.
    scale: float
    fill: float = -math.inf
    window: tuple[int, int] = (ENDLESS, ENDLESS)  # How far back and ahead a query sees.
    bias: bool = False
    keep: bool = False
    boost: float = 1.0
    for_bias: bool = False

    def with_axis(self, axis: int) -> Self:
        return replace(self, rank=self.rank + 1, axis=self.axis + (axis <= self.axis))

    def batch_axis(self, preferred: int) -> int:
        return min(preferred, self.rank - 1)

    def mixes(self, axis: int) -> bool:
        return axis in (self.axis, self.rank - 1)


def within_window(window: tuple[int, int], queries: int, keys: int) -> jax.Array:
    t, s = (lax.broadcasted_iota(jnp.int32, (queries, keys), axis) for axis in (0, 1))
    return (t - s <= window[0]) & (s - t <= window[1])


# ---- XLA version


def _attention_xla(spec: Attention, *operands: jax.Array) -> list[jax.Array]:
    q, k, v, *rest = (jnp.moveaxis(x, spec.axis, -2) for x in operands)
    wide = accumulator(jnp.result_type(q, k))
    scores = jnp.einsum("...td,...sd->...ts", q, k, preferred_element_type=wide) * spec.scale
    scores = scores + rest.pop(0).astype(wide) if spec.bias else scores
    keep = rest.pop(0) if spec.keep else None
    if spec.window != (ENDLESS, ENDLESS):
        rest.append(
            lax.expand_dims(within_window(spec.window, *scores.shape[-2:]), range(q.ndim - 2))
        )
    if rest:
        scores = jnp.where(functools.reduce(jnp.logical_and, rest), scores, wide.type(spec.fill))
    maxima = lax.stop_gradient(scores).max(-1, keepdims=True)
    powers = jnp.exp(scores - maxima)
    sums = powers.sum(-1, keepdims=True)
    weights = powers / sums * spec.boost
    weights = weights if keep is None else jnp.where(keep, weights, 0)
    out = jnp.einsum("...ts,...sd->...td", weights.astype(v.dtype), v, preferred_element_type=wide)
    statistics = jnp.concatenate([maxima, lax.stop_gradient(sums)], -1)
    return [jnp.moveaxis(y, -2, spec.axis) for y in (out.astype(spec.dtype), statistics)]


def _grad_xla(spec: Attention, dout: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    inputs = list(operands[2:])
    types = _grad_types(spec, *map(jax.typeof, (dout, *operands)))
    if spec.for_bias:
        whole = types[3]
        inputs[3] = sharding.broadcast(inputs[3], whole.shape, sharding.partitions(whole))
        inputs[3] = inputs[3].astype(whole.dtype)
    f, primals = of_some(lambda *xs: _attention_xla(spec, *xs)[0], range(len(types)), inputs)
    found = jax.vjp(f, *primals)[1](dout.astype(spec.dtype))
    return [dx.astype(like.dtype) for dx, like in zip(found, types, strict=True)]


# ---- Kernel call


def _attributes(spec: Attention) -> Any:
    names = "axis", "window", "bias", "keep", "scale", "fill", "boost"
    return attributes(**{name: getattr(spec, name) for name in names})


def _attention_call(spec: Attention, *operands: Any) -> KernelCall:
    q, _, v, *_ = operands
    rows = q.shape[:-1]
    results = Buffer((*rows, v.shape[-1]), spec.dtype), Buffer((*rows, 2), _FLOAT32)
    return KernelCall("attention_v1", tuple(map(Buffer.like, operands)), results, _attributes(spec))


def _grad_call(spec: Attention, *operands: Any) -> KernelCall:
    q, k, v = operands[3:6]
    shapes = [q.shape, k.shape, v.shape, (*q.shape[:-1], k.shape[spec.axis])][: 3 + spec.for_bias]
    results = tuple(Buffer(shape, _FLOAT32) for shape in shapes)
    buffers = tuple(map(Buffer.like, operands))
    return KernelCall("attention_grad_v1", buffers, results, _attributes(spec))


# ---- Primitives


def _rows_of(q: ShapedArray, width: int, dtype: Any) -> ShapedArray:
    rows = sharding.reduced(q, [q.ndim - 1])
    return rows.update(shape=(*q.shape[:-1], width), dtype=dtype, weak_type=False)


def _attention_types(spec: Attention, q: ShapedArray, *rest: ShapedArray) -> list[ShapedArray]:
    return [_rows_of(q, rest[1].shape[-1], spec.dtype), _rows_of(q, 2, accumulator(q.dtype))]


def _grad_types(spec: Attention, *avals: ShapedArray) -> list[ShapedArray]:
    q, k, _ = types = [x.update(dtype=accumulator(x.dtype), weak_type=False) for x in avals[3:6]]
    return [*types, _rows_of(q, k.shape[spec.axis], q.dtype)][: 3 + spec.for_bias]


def _pullback(
    spec: Attention, policy: Policy, wrt: Any, cotangents: Any, results: Any, inputs: Any
) -> dict[int, jax.Array]:
    if cotangents[0] is None:
        return {}
    q, k, v, *rest = inputs
    heads, entries = (
        jnp.broadcast_shapes(k.shape[:-1], v.shape[:-1]),
        sharding.partitions(jax.typeof(q)),
    )
    shapes = (*heads, k.shape[-1]), (*heads, v.shape[-1])
    k, v = (
        sharding.broadcast(x, shape, tuple(sharding.following(shape, entries)))
        for x, shape in zip((k, v), shapes, strict=True)
    )
    own = replace(spec, for_bias=spec.bias and 3 in wrt)
    found = bind(attention_grad_p, own, policy, cotangents[0], *results, q, k, v, *rest)
    return dict(enumerate(map(summed_to, found, inputs)))


def _example(x: jax.Array) -> jax.Array:
    spec = Attention(4, 2, x.dtype, 0.125, window=(ENDLESS, 0))
    return bind(attention_p, spec, resolve(None), x, x[:, :1], x[:, 1:2])[0]


# With fewer scores, XLA's few loops cost less than a call, unless they transpose a large cache.
_FEW_SCORES, _FEW_BYTES = 4096, 128 << 10
# With fewer in each head, most of the kernel's time goes to setting heads up.
_TINY_HEAD = 32


def _scores_shape(use: Use) -> tuple[int, ...]:
    first = 3 * (use.call.name == "attention_grad_v1")
    q, k = use.call.operands[first : first + 2]
    return replaced(q.shape, len(q.shape) - 1, k.shape[use.spec.axis])


def _has_tiny_heads(use: Use) -> bool:
    shape = _scores_shape(use)
    return shape[use.spec.axis] * shape[-1] < _TINY_HEAD


_RULES = (
    rules.SMALL.where(
        f"Under {_FEW_SCORES:,} scores and {_FEW_BYTES >> 10} KiB",
        lambda use: math.prod(_scores_shape(use)) < _FEW_SCORES and use.call.nbytes < _FEW_BYTES,
    ),
    Rule(
        "tiny_heads",
        Runs.AS_WRITTEN,
        "its heads are too small to fill the kernel's tiles",
        f"Under {_TINY_HEAD} scores in each head",
        _has_tiny_heads,
    ),
    Rule("builds_scores", Runs.KERNEL, "XLA would write out all the scores, several times"),
)


def _multiply_adds(spec: Attention, q: Any, k: Any, v: Any, *_: Any, passes: float = 1) -> float:
    """For the scores that the window leaves."""
    rows, keys = np.arange(q.shape[spec.axis]), k.shape[spec.axis]
    before, after = (min(n, rows.size + keys) for n in spec.window)
    seen = np.clip(rows + after + 1, 0, keys) - np.clip(rows - before, 0, keys)
    return passes * math.prod(q.shape[:-1]) * seen.mean() * (q.shape[-1] + v.shape[-1])


def _grad_multiply_adds(spec: Attention, *operands: Any) -> float:
    return _multiply_adds(spec, *operands[3:], passes=2.5)


_op = partial(
    Op, computes=True, on_cpu=_RULES, on_gpu=(), anchors=lambda spec: True, multiple_results=True
)
attention_p = define(
    _op(
        "attention",
        _attention_types,
        _attention_xla,
        _attention_call,
        example=_example,
        multiply_adds=_multiply_adds,
    )
)
attention_grad_p = define(
    _op(
        "attention_grad",
        _grad_types,
        _grad_xla,
        _grad_call,
        full_operands=6,
        multiply_adds=_grad_multiply_adds,
    )
)
make_smooth(attention_p, attention_grad_p, _pullback)
