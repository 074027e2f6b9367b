"""The sums along the last axis that softmax and cross-entropy are made of, and their gradient."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import rules, sharding
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._native.call import Buffer, KernelCall, accumulator
from jaxgrad.ops.primitive import bind, define
from jaxgrad.ops.smooth import make_smooth


@dataclass(frozen=True)
class ExpSums(Spec):
    """x to the sums of exp(x - shift), and the maxima. The shift is `shift_for` those.

    With labels, the sums of labels * (x - shift) and of the labels come in between. Labels are like
    x, or else one int32 for each row, which stands for a one in that place if the row has it.

    The gradient takes the cotangents of the first one or two sums, the maxima, and the inputs.
    """

    rank: int

    def with_axis(self, axis: int) -> Self:
        return type(self)(self.rank + 1)

    def batch_axis(self, preferred: int) -> int:
        return min(preferred, self.rank - 1)

    def mixes(self, axis: int) -> bool:
        return axis == self.rank - 1


def shift_for(maxima: jax.Array) -> jax.Array:
    maxima = lax.stop_gradient(maxima)
    return jnp.where(jnp.abs(maxima) < jnp.inf, maxima, 0)


def as_classes(ids: jax.Array, count: int) -> jax.Array:
    """In int32, with -1 for any that is outside [0, count)."""
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    return jnp.where((ids >= 0) & (ids < count), ids.astype(jnp.int32), -1)


def picked(x: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, classes, -1, mode="clip")


def _are_classes(labels: Any) -> bool:
    return jnp.issubdtype(labels.dtype, jnp.integer)


# ---- XLA version


def _of_classes(x: jax.Array, classes: jax.Array, shift: jax.Array) -> list[jax.Array]:
    is_inside = (classes >= 0) & (classes < x.shape[-1])
    own = picked(x, classes).astype(shift.dtype) - shift
    return [jnp.where(is_inside, own, 0), is_inside.astype(shift.dtype)]


def _sums_xla(spec: ExpSums, x: jax.Array, labels: Any = None) -> list[jax.Array]:
    x, total = x.astype(accumulator(x.dtype)), partial(jnp.sum, axis=-1, keepdims=True)
    maxima = x.max(-1, keepdims=True)
    shift, more = shift_for(maxima), []
    if labels is not None and _are_classes(labels):
        more = _of_classes(x, labels, shift)
    elif labels is not None:
        labels = labels.astype(x.dtype)
        more = [total(labels * (x - shift)), total(labels)]
    return [total(jnp.exp(x - shift)), *more, maxima]


def _grad_xla(spec: ExpSums, dsums: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    given = operands[-2 if len(operands) > 2 else -1]
    x = given.astype(dsums.dtype)
    dx = dsums * jnp.exp(x - shift_for(lax.stop_gradient(x).max(-1, keepdims=True)))
    if len(operands) > 2:
        weights, labels = operands[0], operands[-1]
        if _are_classes(labels):
            places = lax.expand_dims(lax.iota(labels.dtype, x.shape[-1]), range(x.ndim - 1))
            dx += jnp.where(labels == places, weights, 0)
        else:
            dx += weights * labels.astype(x.dtype)
    return [dx.astype(given.dtype)]


# ---- Kernel call


def _sums_call(spec: ExpSums, x: Any, *labels: Any) -> KernelCall:
    rows = Buffer((*x.shape[:-1], 1), accumulator(x.dtype))
    operands = tuple(map(Buffer.like, (x, *labels)))
    return KernelCall("exp_sums_v1", operands, (rows,) * (2 * len(operands)))


def _grad_call(spec: ExpSums, *operands: Any) -> KernelCall:
    buffers = tuple(map(Buffer.like, operands))
    return KernelCall("exp_sums_grad_v1", buffers, (buffers[len(buffers) // 2 + 1],))


# ---- Primitives


def _sums_types(spec: ExpSums, x: ShapedArray, *labels: ShapedArray) -> list[ShapedArray]:
    rows = sharding.reduced(x, [x.ndim - 1]).update(dtype=accumulator(x.dtype), weak_type=False)
    return [rows] * (2 + 2 * len(labels))


def _grad_types(spec: ExpSums, *avals: ShapedArray) -> list[ShapedArray]:
    return [avals[len(avals) // 2 + 1].update(weak_type=False)]


def _pullback(
    spec: ExpSums, policy: Policy, wrt: Any, cotangents: Any, results: Any, inputs: Any
) -> dict[int, jax.Array]:
    x, maxima, found = inputs[0], results[-1], {}
    given = [jnp.zeros_like(maxima) if dy is None else dy for dy in cotangents]
    if 0 in wrt:
        [found[0]] = bind(exp_sums_grad_p, spec, policy, *given[: len(inputs)], maxima, *inputs)
    if 0 in wrt and cotangents[-1] is not None:
        back = jax.vjp(lambda x: x.max(-1, keepdims=True), x)[1]
        found[0] += back(cotangents[-1].astype(x.dtype))[0]
    if 1 in wrt:
        shifted = x.astype(maxima.dtype) - shift_for(maxima)
        found[1] = (given[1] * shifted + given[2]).astype(inputs[1].dtype)
    return found


def _example(x: jax.Array) -> jax.Array:
    return jnp.log(bind(exp_sums_p, ExpSums(x.ndim), resolve(None), x)[0])


# The kernel takes a row at a time, where XLA can fill its vectors with several.
_NARROW = 32
# Below this, XLA's few loops cost less than a call.
_SMALL_BYTES = 32 << 10


def _logits(use: Use) -> Buffer:
    return max(use.call.operands, key=lambda buffer: buffer.size)


_RULES = (
    rules.SMALL.where(
        f"The logits are under {_SMALL_BYTES >> 10} KiB",
        lambda use: _logits(use).nbytes < _SMALL_BYTES,
    ),
    Rule(
        "few_classes",
        Runs.AS_WRITTEN,
        "its rows are too short to fill the kernel's vectors",
        f"Under {_NARROW} classes",
        lambda use: _logits(use).shape[-1] < _NARROW,
    ),
    Rule("many_passes", Runs.KERNEL, "XLA would pass over the array several times"),
)
_op = partial(
    Op, computes=True, on_cpu=_RULES, on_gpu=(), anchors=lambda spec: True, multiple_results=True
)
exp_sums_p = define(
    _op(
        "exp_sums",
        _sums_types,
        _sums_xla,
        _sums_call,
        full_operands=2,
        example=_example,
    )
)
exp_sums_grad_p = define(_op("exp_sums_grad", _grad_types, _grad_xla, _grad_call, full_operands=5))
make_smooth(exp_sums_p, exp_sums_grad_p, _pullback)
