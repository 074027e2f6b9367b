"""One primitive for every norm, and one for its gradient. Norms differ only in their axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxgrad._base import internals
from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import rules, sharding
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.rules import Rule, Runs
from jaxgrad._native.call import Buffer, KernelCall, accumulator, attributes
from jaxgrad.ops.epilogue import NO_EPILOGUE, Epilogue
from jaxgrad.ops.primitive import bind, define
from jaxgrad.ops.smooth import make_smooth, summed_to

# With no weights of its own, a row up to this long gets ones, so that many rows make one tile.
_SHORT_ROW = 4096
# Below this, XLA's few loops cost less than a call.
_SMALL_BYTES = 32 << 10


@dataclass(frozen=True)
class Normalization(Spec):
    """(x, scale, bias, perhaps a residual) to (y, mean, variance).

    The gradient takes (dy, mean, variance, x, scale, bias), and as its residual, a term for dx.
    """

    axes: tuple[int, ...]
    epsilon: float
    centres: bool  # If not, the mean is zero and the variance is the mean square.
    dtype: np.dtype  # Of y, or of dx.
    epilogue: Epilogue = NO_EPILOGUE

    def with_axis(self, axis: int) -> Self:
        return replace(self, axes=tuple(a + (a >= axis) for a in self.axes))

    def batch_axis(self, preferred: int) -> int:
        return min(preferred, *self.axes)

    def mixes(self, axis: int) -> bool:
        return axis in self.axes

    def kept(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(1 if a in self.axes else n for a, n in enumerate(shape))


def normalize(
    spec: Normalization, policy: Policy, x: jax.Array, scale: Any, bias: Any, *residual: jax.Array
) -> list[jax.Array]:
    """The weights have x's rank, or are None."""
    return bind(norm_p, spec, policy, x, *_weights(x, scale, bias), *residual)


def gradients(
    spec: Normalization, policy: Policy, given: Sequence[jax.Array], *inputs: Any
) -> list[jax.Array]:
    """Those of x, the scale and the bias. `given` are dy, the mean and the variance."""
    x, scale, bias, *addend = inputs
    weights = _weights(x, scale, bias)
    dx, *sums = bind(norm_grad_p, spec, policy, *given, x, *_alike(spec, x, *weights), *addend)
    return [dx, *map(summed_to, sums, weights)]


def _weights(x: jax.Array, scale: Any, bias: Any) -> list[jax.Array]:
    pairs = (scale, 1), (bias, -0.0)  # Adding this zero changes no sign.
    wide, units = accumulator(x.dtype), (1,) * x.ndim
    return [jnp.full(units, rest, wide) if w is None else w.astype(wide) for w, rest in pairs]


def _weights_shape(spec: Normalization, x: Any, scale: Any, bias: Any) -> tuple[int, ...]:
    """The kernel's loops go by the axes along which the weights vary."""
    shape = jnp.broadcast_shapes(scale.shape, bias.shape)
    if any(n != 1 for n in shape):
        return shape
    inner = range(min(spec.axes), x.ndim)
    varying = [a for a in inner if a not in spec.axes]
    size = math.prod(x.shape[a] for a in inner)
    if not varying and isinstance(size, int) and size <= _SHORT_ROW:
        varying = list(inner)
    return tuple(n if a in varying else 1 for a, n in enumerate(x.shape))


def _alike(spec: Normalization, x: jax.Array, *weights: jax.Array) -> list[jax.Array]:
    shape = _weights_shape(spec, x, *weights)
    entries = tuple(sharding.following(shape, sharding.partitions(jax.typeof(x))))
    return [sharding.broadcast(w, shape, entries) for w in weights]


# ---- XLA version


def _norm_xla(
    spec: Normalization, x: jax.Array, scale: jax.Array, bias: jax.Array, *residual: jax.Array
) -> list[jax.Array]:
    x = x.astype(accumulator(x.dtype))
    mean = x.mean(spec.axes, keepdims=True)
    mean = mean if spec.centres else jnp.zeros_like(mean)
    centred = x - mean if spec.centres else x
    variance = (centred * centred).mean(spec.axes, keepdims=True)
    y = centred * lax.rsqrt(variance + spec.epsilon) * scale + bias
    return [spec.epilogue(y.astype(spec.dtype), *residual), mean, variance]


def _grad_xla(spec: Normalization, dy: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    _, _, x, scale, bias, *addend = operands
    wide = accumulator(x.dtype)
    forward = replace(spec, dtype=wide)
    _, back = jax.vjp(lambda *inputs: _norm_xla(forward, *inputs)[0], x.astype(wide), scale, bias)
    dx, *sums = back(dy.astype(wide))
    return [sum((term.astype(wide) for term in addend), dx).astype(spec.dtype), *sums]


# ---- Kernel call


def _attributes(spec: Normalization) -> Any:
    activation = {None: 0, "relu": 1, "max": 1, "silu": 2}[spec.epilogue.activation]
    return attributes(
        axes=spec.axes, centres=spec.centres, activation=activation, epsilon=spec.epsilon
    )


def _norm_call(spec: Normalization, x: Any, scale: Any, bias: Any, *residual: Any) -> KernelCall:
    weights = Buffer.like(scale, _weights_shape(spec, x, scale, bias))
    statistics = Buffer.like(scale, spec.kept(x.shape))
    operands = Buffer.like(x), weights, weights, *map(Buffer.like, residual)
    results = Buffer(x.shape, spec.dtype), statistics, statistics
    return KernelCall("norm_v1", operands, results, _attributes(spec))


def _around_kernel(spec: Normalization, run: Any, x: jax.Array, *rest: jax.Array) -> Any:
    return run(spec, x, *_alike(spec, x, *rest[:2]), *rest[2:])


def _grad_call(spec: Normalization, *operands: Any) -> KernelCall:
    buffers = tuple(map(Buffer.like, operands))
    results = Buffer(buffers[3].shape, spec.dtype), *buffers[4:6]
    return KernelCall("norm_grad_v1", buffers, results, _attributes(spec))


# ---- Primitives


def _norm_types(spec: Normalization, x: ShapedArray, *_: ShapedArray) -> list[ShapedArray]:
    statistics = sharding.reduced(x, spec.axes).update(dtype=accumulator(x.dtype), weak_type=False)
    return [x.update(dtype=spec.dtype, weak_type=False), statistics, statistics]


def _grad_types(spec: Normalization, *avals: ShapedArray) -> list[ShapedArray]:
    x, scale, bias = (aval.update(weak_type=False) for aval in avals[3:6])
    return [x.update(dtype=spec.dtype), scale, bias]


class _Norm(Primitive):
    """Only a finished program keeps an epilogue. Any transformation sees it written out."""

    def bind(self, x: Any, scale: Any, bias: Any, *residual: Any, **params: Any) -> Any:
        spec = params["spec"]
        if not spec.epilogue or internals.is_staging():
            return super().bind(x, scale, bias, *residual, **params)
        bare = replace(spec, epilogue=Epilogue())
        y, *statistics = super().bind(x, scale, bias, **params | {"spec": bare})
        return [spec.epilogue(y, *residual), *statistics]


def _pullback(
    spec: Normalization, policy: Policy, wrt: Any, cotangents: Any, results: Any, inputs: Any
) -> dict[int, jax.Array]:
    (dy, dmean, dvariance), (_, mean, variance), x = cotangents, results, inputs[0]
    count, terms = math.prod(x.shape[a] for a in spec.axes), []
    if dmean is not None and spec.centres:
        terms.append(dmean / count + ad.zeros_like_aval(jax.typeof(x)).astype(mean.dtype))
    if dvariance is not None:
        terms.append((x.astype(mean.dtype) - mean) * (2 * dvariance / count))
    addend = [sum(terms[1:], terms[0])] if terms else []
    if dy is None:
        return {0: addend[0].astype(x.dtype)} if addend else {}
    own = replace(spec, dtype=x.dtype, epilogue=Epilogue(residual=bool(addend)))
    return dict(enumerate(gradients(own, policy, (dy, mean, variance), *inputs, *addend)))


def _example(x: jax.Array) -> jax.Array:
    spec = Normalization((1, 2), 1e-5, True, x.dtype)
    return normalize(spec, resolve(None), x, x[:1, :1, :1], None)[0] + x


_RULES = (
    rules.SMALL.where(
        f"x is under {_SMALL_BYTES >> 10} KiB",
        lambda use: use.call.results[0].nbytes < _SMALL_BYTES,
    ),
    Rule("many_passes", Runs.KERNEL, "XLA would pass over the array several times"),
)
_op = partial(
    Op, computes=True, on_cpu=_RULES, on_gpu=(), anchors=lambda spec: True, multiple_results=True
)
norm_p = define(
    _op("norm", _norm_types, _norm_xla, _norm_call, around_kernel=_around_kernel, example=_example),
    _Norm,
)
norm_grad_p = define(_op("norm_grad", _grad_types, _grad_xla, _grad_call, full_operands=7))
make_smooth(norm_p, norm_grad_p, _pullback)
