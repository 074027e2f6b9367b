"""Convolutions in plain XLA: lax's own, except where XLA:CPU is slow at that or at its gradient."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._native.call import accumulator
from jaxgrad.ops.conv.spec import Convolution

# Past this, a term for each tap takes too long to compile.
_MOST_TAPS = 128

# An XLA version of a convolution. It takes maps with one batch axis, and a filter with none.
Version = Callable[[Convolution, jax.Array, jax.Array], jax.Array]


def _numbers(spec: Convolution) -> lax.ConvDimensionNumbers:
    rank = len(spec.axes)
    if not spec.channels_last:
        return lax.ConvDimensionNumbers(*[tuple(range(rank + 2))] * 3)
    maps = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(maps, (rank + 1, rank, *range(rank)), maps)


def as_lax_takes_it(spec: Convolution, w: jax.Array) -> jax.Array:
    w = w.reshape(spec.stored_filter_shape)
    w = jnp.swapaxes(w, *_numbers(spec).rhs_spec[:2]) if spec.swapped else w
    return lax.rev(w, _numbers(spec).rhs_spec[2:]) if spec.flipped else w


def _by_lax(spec: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(
        x,
        as_lax_takes_it(spec, w),
        [axis.stride for axis in spec.axes],
        [(axis.pad_low, axis.pad_high) for axis in spec.axes],
        [axis.spacing for axis in spec.axes],
        [axis.dilation for axis in spec.axes],
        _numbers(spec),
        spec.groups,
        precision=spec.precision,
    )


def _padded(spec: Convolution, x: jax.Array, which: range) -> tuple[Convolution, jax.Array]:
    """Applies the spacing and the padding of some axes, for channels that come last."""
    axes, config = list(spec.axes), [(0, 0, 0)] * x.ndim
    for i in which:
        a = axes[i]
        config[i + 1] = a.pad_low, a.pad_high, a.spacing - 1
        size = a.pad_low + a.spaced + a.pad_high
        axes[i] = dataclasses.replace(a, size=size, spacing=1, pad_low=0, pad_high=0)
    return dataclasses.replace(spec, axes=tuple(axes)), lax.pad(x, x.dtype.type(0), config)


def _under_tap(spec: Convolution, x: jax.Array, tap: tuple[int, ...]) -> jax.Array:
    """What a tap of the first few axes reads of a padded x."""
    for i, (k, a) in enumerate(zip(tap, spec.axes, strict=False), 1):
        start = k * a.dilation
        x = lax.slice_in_dim(x, start, start + (a.count - 1) * a.stride + 1, a.stride, i)
    return x


def _by_taps(spec: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """XLA would compute a dense gradient for a grouped filter, and keep its diagonal."""
    spec, x = _padded(spec, x, range(len(spec.axes)))
    x = x.reshape(*x.shape[:-1], spec.groups, spec.inputs)
    w = w.reshape(*w.shape[:-1], spec.groups, spec.outputs)

    def term(tap: tuple[int, ...]) -> jax.Array:
        read = _under_tap(spec, x, tap)
        if spec.inputs == 1:
            return read * lax.expand_dims(w[tap][0], range(x.ndim - 2))
        return jnp.einsum("...gi,igo->...go", read, w[tap], precision=spec.precision)

    y = reduce(lax.add, map(term, itertools.product(*(range(a.taps) for a in spec.axes))))
    return y.reshape(*y.shape[:-2], -1)


def _by_slices(spec: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """A 3-D convolution as one in 2-D, with the depth taps among the channels."""
    spec, x = _padded(spec, x, range(1))
    depth, *others = spec.axes
    x = jnp.concatenate([_under_tap(spec, x, (k,)) for k in range(depth.taps)], -1)
    flat = dataclasses.replace(spec, axes=tuple(others), inputs=depth.taps * spec.inputs)
    y = _by_lax(flat, x.reshape(-1, *x.shape[2:]), jnp.moveaxis(w, 0, 2))
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _by_product(spec: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Windows that lie side by side are the rows of one matrix."""
    if not spec.cuts_patches:
        other, w = spec.transposed(), jnp.flip(jnp.swapaxes(w, -1, -2), range(len(spec.axes)))
        y = jnp.zeros_like(x, shape=(x.shape[0], *(a.count for a in spec.axes), spec.outputs))
        return jax.linear_transpose(lambda y: _by_product(other, y, w), y)(x)[0]
    spec, x = _padded(spec, x, range(len(spec.axes)))
    for i, a in enumerate(spec.axes, 1):
        step = a.stride if a.taps == 1 else 1
        x = lax.slice_in_dim(x, 0, (a.count - 1) * a.stride + a.taps, step, i)
    x = x.reshape(x.shape[0], *(n for a in spec.axes for n in (a.count, a.taps)), spec.inputs)
    rows = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    matrix = w.reshape(-1, spec.outputs)
    y = jnp.dot(rows.reshape(-1, len(matrix)), matrix, precision=spec.precision)
    return y.reshape(x.shape[0], *(a.count for a in spec.axes), spec.outputs)


def _after_cropping(spec: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """jax 0.10.2 gets a grouped filter's gradient wrong if the padding is negative."""
    return _by_lax(*_padded(spec, x, range(len(spec.axes))), w)


def _on_cpu(spec: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    dtype, version = x.dtype, None
    x, w = x.astype(accumulator(dtype)), w.astype(accumulator(dtype))
    if spec.groups > 1 or spec.inputs == spec.outputs == 1:
        version = _by_taps if spec.taps <= _MOST_TAPS else _after_cropping
    elif spec.is_matrix_product:
        version = _by_product
    elif len(spec.axes) == 3 and spec.axes[0].taps <= _MOST_TAPS:
        version = _by_slices
    if version is None:
        return _by_lax(spec, x, w).astype(dtype)

    w = as_lax_takes_it(spec, w)
    simple = dataclasses.replace(spec, channels_last=True, flipped=False, swapped=False)
    if spec.channels_last:
        return version(simple, x, w).astype(dtype)
    y = version(simple, jnp.moveaxis(x, 1, -1), jnp.moveaxis(w, (0, 1), (-1, -2)))
    return jnp.moveaxis(y, -1, 1).astype(dtype)


def _batched(version: Version, spec: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    shared = w.shape[0] == 1
    if x.ndim > len(spec.axes) + 2:
        inner = partial(_batched, version, spec)
        return jax.vmap(inner, (0, None))(x, w[0]) if shared else jax.vmap(inner)(x, w)
    return (
        version(spec, x, w[0]) if shared else _batched(version, spec, x[:, None], w[:, None])[:, 0]
    )


def _filter_grad(version: Version, spec: Convolution, x: jax.Array, y: jax.Array) -> jax.Array:
    like = jnp.zeros_like(x, shape=spec.filter_shape(x.shape))
    return jax.linear_transpose(partial(_batched, version, spec, x), like)(y)[0]


def _conv(version: Version, spec: Convolution, x: jax.Array, w: jax.Array, *rest: Any) -> jax.Array:
    return spec.epilogue(_batched(version, spec, x, w), *rest)


def bias_grad(spec: Convolution, y: jax.Array) -> jax.Array:
    summed = [axis for axis, n in enumerate(spec.bias_shape(y.shape)) if n == 1]
    return y.sum(summed, accumulator(y.dtype), keepdims=True).astype(y.dtype)


def with_bias_grad(
    version: Version, spec: Convolution, x: jax.Array, y: jax.Array
) -> list[jax.Array]:
    return [version(spec, x, y), bias_grad(spec, y)]


conv, conv_on_cpu = partial(_conv, _by_lax), partial(_conv, _on_cpu)
filter_grad, filter_grad_on_cpu = partial(_filter_grad, _by_lax), partial(_filter_grad, _on_cpu)


def _for_this_machine(
    f: Callable[..., jax.Array], spec: Convolution, *operands: jax.Array
) -> jax.Array:
    """With no branch in the jaxpr. Either version is right on any platform."""
    return f(_on_cpu if jax.default_backend() == "cpu" else _by_lax, spec, *operands)


conv_in_jax = partial(_for_this_machine, _conv)
filter_grad_in_jax = partial(_for_this_machine, _filter_grad)
