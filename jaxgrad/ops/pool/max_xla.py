"""Max pooling in plain XLA, one axis after another.

`reduce_window` will not do: it gives no indices, drops NaNs on jax 0.10.2, and has no gradient if
it is dilated.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._base.arguments import is_static
from jaxgrad._core.sums import padded
from jaxgrad._native.call import accumulator
from jaxgrad.ops.pool.windows import Maxima, Windows, along_every_axis

# A window of up to this many elements is unrolled, so that XLA fuses it. A larger one is a loop.
_FEW_STEPS = 27


class _Best(NamedTuple):
    """Of some elements in their order. Without indices, it has only the first field."""

    maximum: Any
    chosen: Any = None
    index: Any = None
    has_nan: Any = None


def lowest(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if np.isinf(np.float32(np.inf).astype(dtype)) else jnp.finfo(dtype).min
    return False if dtype == jnp.bool_ else jnp.iinfo(dtype).min


def _are_few(steps: Any) -> bool:
    return is_static(steps) and steps <= _FEW_STEPS


def _fold(steps: Any, item: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
    total = item(0)
    if not _are_few(steps):
        return lax.fori_loop(1, steps, lambda k, total: combine(total, item(k)), total)
    for k in range(1, steps):
        total = combine(total, item(k))
    return total


def _then(as_xla: bool, a: _Best, b: _Best) -> _Best:
    maximum = jnp.maximum(a.maximum, b.maximum)
    if a.index is None:
        return _Best(maximum)
    if as_xla:  # It forgets all that came before a NaN.
        moves = b.has_nan | ~(a.chosen >= b.chosen)
    else:
        moves = (a.index < 0) | (b.chosen > a.chosen) | (b.chosen != b.chosen)
    chosen, index = (
        lax.select(moves, *pair) for pair in ((b.chosen, a.chosen), (b.index, a.index))
    )
    return _Best(maximum, chosen, index, a.has_nan | b.has_nan if as_xla else None)


def _along(best: _Best, axis: int, w: Windows, dilation: int, as_xla: bool) -> _Best:
    bottom = lowest(best.maximum.dtype)
    fills = _Best(
        *(
            None if x is None else fill
            for x, fill in zip(best, (bottom, bottom, -1, False), strict=True)
        )
    )
    taps = (w.window - 1) // dilation + 1 if w.window else w.most_elements()
    if w.window and _are_few(taps) and is_static(w.size) and w.window <= 2 * w.size:
        high = max(w.end - w.size, 0)
        best = jax.tree.map(
            lambda x, fill: padded(x, axis, w.pad_low, high, fill=fill), best, fills
        )

        def tap(k: Any) -> _Best:
            limits = k * dilation, k * dilation + (w.count - 1) * w.stride + 1, w.stride
            return jax.tree.map(lambda x: lax.slice_in_dim(x, *limits, axis=axis), best)

    else:
        first, end = w.elements()
        if w.window:
            xp, o = w.positions(w.count)
            start = o * w.stride - w.pad_low
            # Only XLA's rule for ties looks at padding, and one element of it stands for all.
            first = xp.maximum(start, -1) if as_xla else first + (start - first) % dilation
            end = xp.minimum(start + w.window, w.size + 1)
            first, taps = xp.minimum(first, w.size), jax.core.min_dim(taps, w.size + 2)

        def tap(k: Any) -> _Best:
            # A window that has run out reads its last element again, which changes nothing.
            at = first + jnp.minimum(k, jnp.maximum(end - 1 - first, 0) // dilation) * dilation
            at = jnp.where(at < 0, w.size, at)
            return jax.tree.map(
                lambda x, fill: jnp.take(x, at, axis, mode="fill", fill_value=fill), best, fills
            )

    return _fold(taps, tap, partial(_then, as_xla))


def _own_indices(spec: Maxima, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    sizes = shape[spec.axis : spec.end]
    indices = lax.iota(dtype, math.prod(sizes)).reshape(sizes)
    return lax.broadcast_in_dim(indices, shape, range(spec.axis, spec.end))


def pool(spec: Maxima, x: jax.Array) -> list[jax.Array]:
    best = _Best(x)
    if spec.indices:
        own = _own_indices(spec, x.shape, spec.index_dtype(x.dtype))
        best = _Best(x, x, own + jnp.zeros_like(x, own.dtype), x != x if spec.as_xla else None)
    for i in reversed(range(len(spec.windows))):
        best = _along(best, spec.axis + i, spec.windows[i], spec.dilations[i], spec.as_xla)
    return [best.maximum, best.index] if spec.indices else [best.maximum]


def pool_grad(spec: Maxima, dout: jax.Array, indices: jax.Array) -> jax.Array:
    """A gather: each element compares its own index with that of each window that holds it."""
    own = _own_indices(spec, spec.unpooled(dout.shape), indices.dtype)
    most = [w.most_holders() for w in spec.windows]

    def term(k: Any) -> jax.Array:
        terms, named = dout.astype(accumulator(dout.dtype)), indices
        for i, w in enumerate(spec.windows):
            first, end = w.holders()
            at = first + k // math.prod(most[i + 1 :]) % most[i]
            terms = jnp.take(terms, at, spec.axis + i, mode="clip")
            named = jnp.take(
                named, jnp.where(at < end, at, w.count), spec.axis + i, mode="fill", fill_value=-1
            )
        return jnp.where(named == own, terms, 0)

    return _fold(math.prod(most), term, lax.add).astype(dout.dtype)


def chosen(spec: Maxima, x: jax.Array, indices: jax.Array) -> jax.Array:
    """The elements that the indices name, and zero for padding."""

    def flat(array: jax.Array) -> jax.Array:
        positions = math.prod(array.shape[spec.axis : spec.end])
        return array.reshape(*array.shape[: spec.axis], positions, *array.shape[spec.end :])

    picked = jnp.take_along_axis(flat(x), flat(jnp.maximum(indices, 0)), spec.axis, mode="clip")
    return jnp.where(indices < 0, 0, picked.reshape(indices.shape))


def gathered(spec: Maxima, dx: jax.Array, x: jax.Array) -> jax.Array:
    """JAX's own tangent of `reduce_window`."""
    every = along_every_axis(enumerate(spec.windows, spec.axis), x.shape)
    return lax.select_and_gather_add_p.bind(
        dx,
        x,
        select_prim=lax.ge_p,
        window_dimensions=tuple(w.window for w in every),
        window_strides=tuple(w.stride for w in every),
        padding=tuple((w.pad_low, w.pad_high) for w in every),
        base_dilation=(1,) * x.ndim,
        window_dilation=(1,) * x.ndim,
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def pool_in_jax(spec: Maxima, x: jax.Array) -> list[jax.Array]:
    """As `pool`, with `pool_grad` for its gradient."""
    return pool(spec, x)


@pool_in_jax.defjvp
def _pool_in_jax_jvp(spec: Maxima, primals: Any, tangents: Any) -> Any:
    maxima, indices = pool_in_jax(dataclasses.replace(spec, indices=True), *primals)
    if _are_few(math.prod(w.most_holders() for w in spec.windows)):
        gradient = jax.named_scope("jaxgrad_max_pool_grad")(partial(pool_grad, spec))
        [tangent] = jax.linear_transpose(lambda dout: gradient(dout, indices), maxima)(*tangents)
    else:  # JAX cannot transpose the loop. The gradient is then a scatter.
        tangent = chosen(spec, tangents[0].astype(accumulator(maxima.dtype)), indices).astype(
            maxima.dtype
        )
    if not spec.indices:
        return [maxima], [tangent]
    return [maxima, indices], [tangent, np.zeros(indices.shape, jax.dtypes.float0)]
