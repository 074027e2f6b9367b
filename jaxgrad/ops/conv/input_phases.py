"""Takes the phases of a long stride as channels of x, where it has few, as in a patch embedding."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad.ops.conv import xla
from jaxgrad.ops.conv.primitives import conv_filter_grad_p, conv_p
from jaxgrad.ops.conv.spec import Convolution, Taps
from jaxgrad.ops.primitive import bind

# Fewer input channels than this leave over half of the widest vector idle.
_FEW_CHANNELS = 8
# With a shorter stride, the copy of x costs more than it saves.
_LONG_STRIDE = 4


def conv(spec: Convolution, policy: Policy, x: jax.Array, w: jax.Array) -> jax.Array:
    """As `conv_p`, with one batch axis."""
    if merged := _merged(spec):
        return bind(conv_p, merged, policy, _merged_maps(spec, merged, x), _merged_filter(spec, w))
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
