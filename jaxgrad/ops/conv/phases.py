"""Fills the kernels' vectors where one side has few channels, by taking phases as channels.

Every `spacing` outputs in a row read the same elements of x, and every `stride` elements of x in a
row are read by the same outputs. That helps a vocoder's last layer and a patch embedding.
Every phase must have as many taps, since a zero in the place of one would spread a NaN.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad.ops.conv import xla
from jaxgrad.ops.conv.primitives import conv_filter_grad_p, conv_p
from jaxgrad.ops.conv.spec import Convolution, Taps
from jaxgrad.ops.primitive import bind

# So many fill half of the widest vector.
_FEW_CHANNELS = 8
# With a shorter stride, the copy of x costs more than it saves.
_LONG_STRIDE = 4
# With so many, the kernel has few products for each, and moving y afterwards costs less.
_MANY_PHASES = 16


def _splits(a: Taps) -> bool:
    return a.spacing == 1 or (a.stride == a.dilation == 1 and a.taps % a.spacing == 0)


def _plain(a: Taps) -> tuple[Taps, int]:
    """The axis of one phase, and the outputs of all phases that come before the first of `a`."""
    if a.spacing == 1:
        return a, 0
    first, skipped = divmod(a.spacing - 1 - a.pad_low, a.spacing)
    count, taps = -(-(skipped + a.count) // a.spacing), a.taps // a.spacing
    return Taps(a.size, taps, 1, 1, 1, -first, count + taps - 1 + first - a.size), skipped


def conv(spec: Convolution, policy: Policy, x: jax.Array, w: jax.Array) -> jax.Array:
    """As `conv_p`, with one batch axis."""
    if merged := _merged(spec):
        return bind(conv_p, merged, policy, _merged_maps(spec, merged, x), _merged_filter(spec, w))
    is_spaced = any(a.spacing > 1 for a in spec.axes) and all(map(_splits, spec.axes))
    gains = spec.outputs < _FEW_CHANNELS or math.prod(a.spacing for a in spec.axes) >= _MANY_PHASES
    if is_spaced and gains and spec.groups == 1:
        return _by_output_phases(spec, policy, x, w)
    return bind(conv_p, spec, policy, x, w)


def filter_grad(spec: Convolution, policy: Policy, x: jax.Array, y: jax.Array) -> jax.Array:
    """As `conv_filter_grad_p`, with one batch axis."""
    if not (merged := _merged(spec)):
        return bind(conv_filter_grad_p, spec, policy, x, y)
    dw = bind(conv_filter_grad_p, merged, policy, _merged_maps(spec, merged, x), y)
    like = jnp.zeros_like(dw, shape=spec.filter_shape(x.shape))
    return jax.linear_transpose(partial(_merged_filter, spec), like)(dw)[0]


def _merged(spec: Convolution) -> Convolution | None:
    """With the phases of x's last axis among its channels, if that gains."""
    *others, a = spec.axes
    fits = spec.groups == a.dilation == a.spacing == 1 and a.taps % a.stride == 0
    if not fits or a.stride < _LONG_STRIDE or spec.inputs >= _FEW_CHANNELS or spec.outputs == 1:
        return None
    taps = a.taps // a.stride
    axes = (*others, Taps(a.count + taps - 1, taps, 1, 1, 1, 0, 0))
    return dataclasses.replace(
        spec, axes=axes, inputs=spec.inputs * a.stride, flipped=False, swapped=False
    )


def _merged_maps(spec: Convolution, merged: Convolution, x: jax.Array) -> jax.Array:
    a, size = spec.axes[-1], merged.axes[-1].size
    ends = [(0, 0, 0)] * x.ndim
    ends[-1 - spec.channels_last] = a.pad_low, size * a.stride - a.size - a.pad_low, 0
    x = lax.pad(x, x.dtype.type(0), ends) if any(map(any, ends)) else x
    if spec.channels_last:
        return x.reshape(*x.shape[:-2], size, -1)
    return _last_among_channels(x, a.stride)


def _merged_filter(spec: Convolution, w: jax.Array) -> jax.Array:
    w, stride = xla.as_lax_takes_it(spec, w), spec.axes[-1].stride
    if spec.channels_last:
        return w.reshape(1, *w.shape[:-3], w.shape[-3] // stride, -1)
    w = _last_among_channels(w, stride)
    return w.reshape(1, -1, *w.shape[2:])


def _last_among_channels(x: jax.Array, phases: int) -> jax.Array:
    x = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, phases), -1, 2)
    return x.reshape(len(x), -1, *x.shape[3:])


def _by_output_phases(spec: Convolution, policy: Policy, x: jax.Array, w: jax.Array) -> jax.Array:
    phases, rank = [a.spacing for a in spec.axes], len(spec.axes)
    axes, skipped = zip(*map(_plain, spec.axes), strict=True)
    outputs, last = math.prod(phases) * spec.outputs, spec.channels_last
    plain = dataclasses.replace(spec, axes=axes, outputs=outputs, flipped=False, swapped=False)
    taps, ways = range(0, 2 * rank, 2), range(1, 2 * rank, 2)

    w = xla.as_lax_takes_it(spec, w)
    w = w if last else jnp.moveaxis(w, (0, 1), (-1, -2))
    w = w.reshape(
        *(n for a, p in zip(axes, phases, strict=True) for n in (a.taps, p)), *w.shape[-2:]
    )
    order = (
        (*taps, 2 * rank, *ways, 2 * rank + 1) if last else (*ways, 2 * rank + 1, 2 * rank, *taps)
    )
    w = jnp.flip(w, ways).transpose(order).reshape(plain.filter_shape(x.shape))

    y = bind(conv_p, plain, policy, x, w)
    y = (y if last else jnp.moveaxis(y, 1, -1)).reshape(
        len(x), *(a.count for a in axes), *phases, -1
    )
    y = y.transpose(0, *(n for i in range(1, rank + 1) for n in (i, i + rank)), -1)
    y = y.reshape(len(x), *(a.count * p for a, p in zip(axes, phases, strict=True)), -1)
    for i, (a, start) in enumerate(zip(spec.axes, skipped, strict=True), 1):
        y = lax.slice_in_dim(y, start, start + a.count, axis=i)
    return y if last else jnp.moveaxis(y, -1, 1)
