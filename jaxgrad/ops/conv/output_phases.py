"""Runs a transposed convolution as a plain one with a channel for each phase of its outputs.

Every `spacing` outputs in a row read the same elements of x, and so can fill a vector together, as
in a vocoder's last layer. This waits for lowering: it computes a few outputs too many, whose zero
cotangents would carry a NaN to weights that do not depend on it.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad.ops.conv import xla
from jaxgrad.ops.conv.spec import Convolution, Taps

Kernel = Callable[..., list[jax.Array]]

# Fewer output channels than this leave over half of the widest vector idle.
_FEW_OUTPUTS = 8
# With this many phases the kernel has few products in each, so rearranging y afterwards is cheaper.
_MANY_PHASES = 16


def around(
    spec: Convolution, kernel: Kernel, x: jax.Array, w: jax.Array, *addends: jax.Array
) -> list[jax.Array]:
    phases = math.prod(a.spacing for a in spec.axes)
    gains = phases >= _MANY_PHASES or (phases > 1 and spec.outputs < _FEW_OUTPUTS)
    if gains and spec.groups == spec.batch_rank == len(w) == 1 and all(map(_splits, spec.axes)):
        return [spec.epilogue(_by_phases(spec.bare, kernel, x, w), *addends)]
    return kernel(spec, x, w, *addends)


def _splits(a: Taps) -> bool:
    """Every phase must have as many taps, since a zero in the place of one would spread a NaN."""
    return a.spacing == 1 or (a.stride == a.dilation == 1 and a.taps % a.spacing == 0)


def _plain(a: Taps) -> tuple[Taps, int]:
    """The axis of one phase, and the outputs of all phases that come before the first of `a`."""
    if a.spacing == 1:
        return a, 0
    first, skipped = divmod(a.spacing - 1 - a.pad_low, a.spacing)
    count, taps = -(-(skipped + a.count) // a.spacing), a.taps // a.spacing
    return Taps(a.size, taps, 1, 1, 1, -first, count + taps - 1 + first - a.size), skipped


def _by_phases(spec: Convolution, kernel: Kernel, x: jax.Array, w: jax.Array) -> jax.Array:
    phases, rank = [a.spacing for a in spec.axes], len(spec.axes)
    axes, skipped = zip(*map(_plain, spec.axes), strict=True)
    outputs, last = math.prod(phases) * spec.outputs, spec.channels_last
    plain = dataclasses.replace(
        spec, axes=axes, outputs=outputs, flipped=False, swapped=False, kept=(False,)
    )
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

    [y] = kernel(plain, x, w)
    y = (y if last else jnp.moveaxis(y, 1, -1)).reshape(
        len(x), *(a.count for a in axes), *phases, -1
    )
    y = y.transpose(0, *(n for i in range(1, rank + 1) for n in (i, i + rank)), -1)
    y = y.reshape(len(x), *(a.count * p for a, p in zip(axes, phases, strict=True)), -1)
    for i, (a, start) in enumerate(zip(spec.axes, skipped, strict=True), 1):
        y = lax.slice_in_dim(y, start, start + a.count, axis=i)
    return y if last else jnp.moveaxis(y, -1, 1)
