"""Average pooling and its gradient in plain XLA ops.

Mostly one axis at a time: a window of k^3 then costs 3k additions, not k^3.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._base.arguments import is_static
from jaxgrad._core.op import replaced
from jaxgrad._core.sums import is_short, of_slices, padded
from jaxgrad._native.call import accumulator
from jaxgrad.ops.pool.windows import Pooling, Windows, along_every_axis

# An addition in a pass of its own costs about this many in one sum over the whole window, unless
# there are `_WIDE_ROWS` channels to vectorise over.
_PASS_COST, _WIDE_ROWS = 1.5, 16
# `reduce_window` adds in one chain, whose error grows with its length.
_LONGEST_SUM = 64
# From this much overlap on, two running sums are quicker than adding up each window.
WIDE_OVERLAP = 512


def _along(axis: int, ndim: int, table: Any) -> Any:
    return table.reshape(replaced((1,) * ndim, axis, -1))


def _divided(spec: Pooling, sums: jax.Array) -> jax.Array:
    real = jnp.finfo(sums.dtype).dtype
    constant, tables = float(spec.divisor or 1), []
    for axis, windows in spec.axes if spec.divisor == 0 else ():
        if windows.divides_by_window(spec.count_padding):
            constant *= windows.window
        else:
            table = windows.divisors(spec.count_padding)
            tables.append(_along(axis, sums.ndim, jnp.asarray(table.astype(real))))
    divisor = math.prod(tables, start=jnp.asarray(constant, real))
    if jnp.iscomplexobj(sums):
        return lax.complex(sums.real / divisor, sums.imag / divisor)
    return sums / divisor


def _window_sums(x: jax.Array, axes: dict[int, Windows]) -> jax.Array:
    every = along_every_axis(axes.items(), x.shape)
    sizes, strides = [w.window for w in every], [w.stride for w in every]
    padding = [(w.pad_low, w.end - w.size) for w in every]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, sizes, strides, padding)


def _sliding_sums(x: jax.Array, axis: int, window: int, low: int, count: int) -> jax.Array:
    """`count` windows at stride 1, from `low` before the first element. It may be negative."""
    w = Windows(x.shape[axis], count, window, pad_low=low)
    return padded(x, axis, low, w.end - w.size) if window == 1 else _window_sums(x, {axis: w})


def _are_short_rows(w: Windows) -> bool:
    side_by_side = w.window == w.stride and w.pad_low == 0 and is_static(w.end - w.size)
    return side_by_side and is_short(w.window) and w.end - w.size <= 0


def _row_sums(x: jax.Array, axis: int, w: Windows) -> jax.Array:
    """Written out, windows that lie side by side fuse into one pass over all the axes."""
    grid = (*x.shape[:axis], w.count, w.window, *x.shape[axis + 1 :])
    rows = lax.slice_in_dim(x, 0, w.end, axis=axis).reshape(grid)
    return of_slices(rows, axis + 1).squeeze(axis + 1)


def _range_sums(x: jax.Array, axis: int, begin: Any, end: Any, longest: int) -> jax.Array:
    """For each i, the sum of x[begin[i]:end[i]] along the axis."""
    if is_short(longest):

        def term(index: Any) -> jax.Array:
            rows = x.at[(slice(None),) * axis + (index.clip(max=x.shape[axis] - 1),)]
            return jnp.where(
                _along(axis, x.ndim, index < end), rows.get(mode="promise_in_bounds"), 0
            )

        return sum((term(begin + i) for i in range(1, longest)), term(begin))
    index = jnp.asarray(begin)[:, None] + jnp.arange(longest)[None]
    inside = (index < jnp.asarray(end)[:, None]).reshape(
        (1,) * axis + index.shape + (1,) * (x.ndim - axis - 1)
    )
    return jnp.where(inside, jnp.take(x, index, axis, mode="clip"), 0).sum(axis + 1)


def _wide_range_sums(x: jax.Array, axis: int, begin: Any, end: Any, block: int) -> jax.Array:
    """As `_range_sums`, for ranges of `block` or one less that only the axis's ends cut short.

    Each is a suffix of one block and a prefix of the next, so nothing is subtracted.
    """
    size = x.shape[axis]
    grid = padded(x, axis, 0, -size % block).reshape(
        *x.shape[:axis], -1, block, *x.shape[axis + 1 :]
    )

    def part(index: Any, wanted: Any, reverse: bool) -> jax.Array:
        sums = lax.cumsum(grid, axis + 1, reverse).reshape(replaced(x.shape, axis, -1))
        rows = sums.at[(slice(None),) * axis + (index.clip(0, size - 1),)]
        taken = rows.get(mode="promise_in_bounds", indices_are_sorted=True)
        return jnp.where(_along(axis, x.ndim, wanted & (begin < end)), taken, 0)

    within = begin % block != 0
    return part(begin, within, True) + part(
        end - 1, ~within | (begin // block != (end - 1) // block), False
    )


def _is_wide(w: Windows) -> bool:
    return w.overlap >= (_LONGEST_SUM if _is_irregular(w) else WIDE_OVERLAP)


def _is_irregular(windows: Windows) -> bool:
    """Whether to go by the bounds: bins are uneven, or a window or a step is mostly padding."""
    static = is_static(windows.size, windows.window)
    return windows.window == 0 or (
        static and max(windows.window, windows.stride) > 2 * windows.size
    )


def _gains_from_passes(axes: dict[int, Windows], shape: tuple[int, ...]) -> bool:
    """Whether a pass for each axis saves enough additions to pay for the arrays between them."""
    if not axes or not is_static(*(n for w in axes.values() for n in (w.window, w.stride))):
        return True
    in_passes = 0
    for w in axes.values():
        in_passes = in_passes * w.stride + w.window
    channels = math.prod(shape[max(axes) + 1 :])
    wide = is_static(channels) and channels >= _WIDE_ROWS
    at_once = math.prod(w.window for w in axes.values())
    return at_once > min(in_passes * (1 if wide else _PASS_COST), _LONGEST_SUM)


def pool(spec: Pooling, x: jax.Array) -> jax.Array:
    whole = [axis for axis, windows in spec.axes if windows.is_global]
    sums = x.sum(whole, accumulator(x.dtype), keepdims=True)
    sliding = {}
    for axis, w in spec.axes:
        if w.is_global:
            continue
        if _is_wide(w):
            sums = _wide_range_sums(sums, axis, *w.elements(), w.most_elements())
        elif _is_irregular(w):
            sums = _range_sums(sums, axis, *w.elements(), w.most_elements())
        elif _are_short_rows(w) and axis not in spec.uneven:
            sums = _row_sums(sums, axis, w)
        else:
            sliding[axis] = w
    if _gains_from_passes(sliding, x.shape):
        for axis, w in sliding.items():
            sums = _window_sums(sums, {axis: w})
    else:
        sums = _window_sums(sums, sliding)
    return _divided(spec, sums).astype(x.dtype)


def pool_by_windows(spec: Pooling, x: jax.Array) -> jax.Array:
    """One `reduce_window`, for regular windows."""
    sums = _window_sums(x.astype(accumulator(x.dtype)), dict(spec.axes))
    return _divided(spec, sums).astype(x.dtype)


def _spread(shares: jax.Array, axis: int, w: Windows) -> jax.Array:
    """Gives each element the sum of the shares of the windows that hold it.

    The axis is cut into rows of one stride, from its first element so that they line up with
    shards. Place p of row q is held by windows q + first to q + last, which change at most twice.
    """
    low = w.pad_low if is_static(w.pad_low) else 0  # Symbolic padding becomes part of the rows.
    start = w.pad_low - low
    rows = -(-(start + w.size) // w.stride)

    def held_at(place: int) -> jax.Array:
        first, last = (
            (place + low - w.window) // w.stride + 1,
            (place + low) // w.stride,
        )
        if first > last:
            return jnp.zeros((), shares.dtype)
        sums = _sliding_sums(shares, axis, last - first + 1, -first, rows)
        return jnp.expand_dims(sums, axis + 1)

    places = _along(axis + 1, shares.ndim + 1, jnp.arange(w.stride))
    grid = held_at(0)
    for place in sorted({-low % w.stride, (w.window - low) % w.stride} - {0}):
        grid = jnp.where(places < place, grid, held_at(place))
    grid = jnp.broadcast_to(grid, (*shares.shape[:axis], rows, w.stride, *shares.shape[axis + 1 :]))
    whole_rows = grid.reshape(replaced(shares.shape, axis, rows * w.stride))
    return lax.slice_in_dim(whole_rows, start, start + w.size, axis=axis)


def _spread_by_dilation(shares: jax.Array, axis: int, w: Windows) -> jax.Array:
    """As `_spread`, and slower, but XLA partitions it by exchanging only the shards' edges."""
    low, high = w.window - 1 - w.pad_low, w.size - w.end + w.window - 1
    return _sliding_sums(padded(shares, axis, low, high, w.stride - 1), axis, w.window, 0, w.size)


def pool_grad(spec: Pooling, dout: jax.Array) -> jax.Array:
    shares = _divided(spec, dout.astype(accumulator(dout.dtype)))
    for axis, w in reversed(spec.axes):
        if _is_wide(w):
            shares = _wide_range_sums(shares, axis, *w.holders(), w.most_holders())
        elif _is_irregular(w):
            shares = _range_sums(shares, axis, *w.holders(), w.most_holders())
        elif not w.is_global:
            spread = _spread_by_dilation if axis in spec.uneven else _spread
            shares = spread(shares, axis, w)
    return jnp.broadcast_to(shares.astype(dout.dtype), spec.unpooled(dout.shape))
