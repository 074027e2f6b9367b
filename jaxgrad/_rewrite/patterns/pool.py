"""Sum and average pooling through `reduce_window`, and their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.canonical import Shape, long_axes
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Miss, both_passes, pattern
from jaxgrad.ops.pool.primitives import avg_pool_p
from jaxgrad.ops.pool.windows import Pooling, Windows
from jaxgrad.ops.primitive import bind

# The kernels pool along at most this many neighbouring axes.
MAX_AXES = 3
# Larger divisors are no window's size, and float32 does not hold them all.
_MAX_DIVISOR = 2**24

PADDING = Miss("its padding is negative, or fills a window", "pad or slice before pooling")
_MANY_AXES = Miss(
    f"its windows span over {MAX_AXES} axes", "pool a few neighbouring axes at a time"
)
_OTHER_REDUCTION = Miss(
    "JAX does not know its reduction as a sum or a maximum",
    "reduce with lax.add from 0.0, or with lax.max from -inf",
)
DILATED = {
    "base_dilation": Miss("its input is dilated"),
    "window_dilation": Miss("its windows are dilated"),
}


class _Pool(NamedTuple):
    windows: tuple[Windows, ...]  # For each axis, after any transposition.
    divisor: int = 1
    counted: Shape | None = None  # If it divides by the same pooling of ones, their shape.
    order: Shape | None = None  # equinox pools between two transposes.
    pads_first: bool = False
    pooling: Any = None


def _pool(spec: _Pool, x: jax.Array) -> jax.Array:
    zero, windows = np.zeros((), x.dtype), spec.windows
    sizes, strides = [w.window for w in windows], [w.stride for w in windows]
    padding = [(w.pad_low, w.pad_high) for w in windows]
    x = x.transpose(spec.order) if spec.order else x
    if spec.pads_first:
        x, padding = lax.pad(x, zero, [(*ends, 0) for ends in padding]), [(0, 0)] * x.ndim
    y = lax.reduce_window(x, zero, lax.add, sizes, strides, padding)
    y = y.transpose(np.argsort(spec.order)) if spec.order else y
    if spec.counted:
        ones = jnp.ones(spec.counted, x.dtype)
        return y / lax.reduce_window(ones, zero, lax.add, sizes, strides, padding)
    return y if spec.divisor == 1 else y / spec.divisor


def _ours(spec: _Pool, policy: Policy, x: jax.Array) -> jax.Array:
    return bind(avg_pool_p, spec.pooling, policy, x)


def _examples() -> list[Example]:
    plain = _Pool((Windows(4, 4, 3, 1, 1, 1),) * 2)
    specs = [plain._replace(divisor=d, order=order) for d in (1, 9) for order in (None, (1, 0))]
    both = [
        e for spec in (*specs, plain._replace(counted=(4, 4))) for e in both_passes(spec, (4, 4))
    ]
    return both + [Example(plain._replace(divisor=d, pads_first=True), [(4, 4)]) for d in (1, 9)]


@pattern(
    _pool,
    _ours,
    _examples(),
    needs={"reduce_window_sum": "avg_pool", "reduce_window": "pool"},
    misses=DILATED | {"reduce_window": _OTHER_REDUCTION},
)
def avg_pool(m: Match) -> Guess:
    windows, order, counted = _windows(m), None, None
    divisor = m["div"].given[1].constant if "div" in m and not m.example.counted else 1
    if not 0 < abs(divisor) <= _MAX_DIVISOR or divisor != int(divisor):
        return None
    if m.example.counted:
        spread = dict(zip(long_axes([w.count for w in windows]), m["div"].reads(1), strict=False))
        counted = tuple(
            1 if w.is_identity and spread.get(a, 1) == 1 else w.size for a, w in enumerate(windows)
        )
    if m.example.order:
        long = long_axes([w.count if m.is_gradient else w.size for w in windows])
        moved = m["transpose"].form()["permutation"]
        if len(long) != len(moved):
            return None
        order = tuple(long[moved[long.index(a)]] if a in long else a for a in range(len(windows)))
    own = [windows[axis] for axis in np.argsort(order)] if order else windows
    pooling = over_windows(own, 0 if counted else int(divisor))
    if not isinstance(pooling, Pooling):
        return pooling
    spec = _Pool(tuple(windows), int(divisor), counted, order, m.example.pads_first, pooling)
    return spec, tuple(w.size for w in own)


def _windows(m: Match) -> list[Windows]:
    """JAX's gradient is a sum over windows too, of the cotangent with zeros put in."""
    total = next(x for x in m.all("reduce_window_sum") if x in m.inside)
    sizes, strides = total.params["window_dimensions"], total.params["window_strides"]
    shape, padding = total.given[0].shape, total.params["padding"]
    if "pad" in m and len(m["pad"].shape) == len(shape):
        shape, padding = m["pad"].given[0].shape, m["pad"].params["padding_config"]
    windows = []
    for n, count, size, stride, ends in zip(
        shape, total.shape, sizes, strides, padding, strict=True
    ):
        low, high, *between = ends
        if m.is_gradient:
            n, count, stride, low = count, n, sum(between) + 1, size - 1 - low
        else:
            count = (low + n + high - size) // stride + 1
        windows.append(Windows(*map(int, (n, count, size, stride, low, high))))
    return list(map(_trimmed, windows)) if m.is_gradient else windows


def _trimmed(w: Windows) -> Windows:
    """With no more padding after them than they reach, which a gradient cannot tell."""
    return dataclasses.replace(w, pad_high=max(w.end - w.size, 0))


def over_windows(windows: Sequence[Windows], divisor: int) -> Pooling | Miss | None:
    """Pooling with these windows along each axis. With a divisor of 0, it counts the elements."""
    own = list(map(_trimmed, windows))
    if not (pooled := [axis for axis, w in enumerate(own) if not w.is_identity]):
        return None
    if pooled[-1] - pooled[0] >= MAX_AXES:
        return _MANY_AXES
    is_cut = any(min(w.pad_low, w.pad_high) < 0 for w in windows)
    if is_cut or any(max(w.pad_low, w.pad_high) >= w.window for w in own):
        return PADDING
    first, last = pooled[0], pooled[-1]
    return Pooling(first, tuple(own[first : last + 1]), count_padding=divisor != 0, divisor=divisor)
