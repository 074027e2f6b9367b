"""Pooling that is written as a mean over a reshape, by hand or by equinox."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Phase, both_passes, pattern
from jaxgrad._rewrite.patterns.chains import Along, Bins, along
from jaxgrad._rewrite.patterns.expansion import merging
from jaxgrad._rewrite.patterns.pool import over_windows
from jaxgrad.ops.pool.primitives import avg_pool_p
from jaxgrad.ops.pool.windows import Pooling, Windows, along_every_axis
from jaxgrad.ops.repeat import Repetition

# XLA sums runs this long as well as a kernel does, unless it must widen them first.
_LONG_RUN = 16


def _mean(spec: Pooling, x: jax.Array) -> jax.Array:
    split = [n for w in along_every_axis(spec.axes, x.shape) for n in (w.count, w.window)]
    return lax.reduce_sum(x.reshape(split), range(1, len(split), 2)) / spec.divisor


@pattern(
    _mean,
    avg_pool_p,
    both_passes(Pooling(0, (Windows(6, 3, 2, 2),), divisor=2), (6,)),
    needs={"div": None},
    phase=Phase.SPECIAL,
)
def mean_over_runs(m: Match) -> Guess:
    found = merging(m)
    if not found or not isinstance(found[0], Repetition):
        return None
    runs, shape = found[0].counts, found[1]
    windows = [Windows(n, n // run, run, run) for n, run in zip(shape, runs, strict=True)]
    is_long = max(runs) >= _LONG_RUN and m.result.dtype.itemsize > 2
    # A whole axis is a plain sum, as in a norm over groups of channels.
    if is_long or any(w.count == 1 < w.window for w in windows):
        return None
    spec = over_windows(windows, math.prod(runs))
    return (spec, shape) if isinstance(spec, Pooling) else None


def _uneven(spec: Along, x: jax.Array) -> jax.Array:
    [(axis, bins)] = spec.bands
    short, longer = divmod(bins.size, bins.count)

    def means(start: int, count: int, run: int) -> jax.Array:
        part = lax.slice_in_dim(x, start, start + count * run, axis=axis).transpose(spec.order)
        return lax.reduce_sum(part.reshape(*part.shape[:-1], count, run), [x.ndim]) / run

    parts = means(0, longer, short + 1), means(longer * (short + 1), bins.count - longer, short)
    return jnp.concatenate(parts, -1)


_EXAMPLES = [
    Example(Along(((order[-1], Bins(size, 4)),), order), [(size, size)])
    for order in ((0, 1), (1, 0))
    for size in (6, 10)
]


@pattern(_uneven, along, _EXAMPLES, needs={"concatenate": None})
def uneven_bins(m: Match) -> Guess:
    """equinox takes the means of the two parts of an axis, with that axis last, and joins them."""
    shape = m["slice"].given[0].shape
    axis = next((a for a, n in enumerate(m["slice"].shape) if n != shape[a]), None)
    if axis is None or not jnp.issubdtype(m.result.dtype, jnp.floating):
        return None
    order = (*(a for a in range(len(shape)) if a != axis), axis)
    order = tuple(m["transpose"].params["permutation"]) if "transpose" in m else order
    bins = Bins(shape[axis], m.result.shape[-1])
    is_uneven = bins.size > bins.count and bins.size % bins.count and order[-1] == axis
    return (Along(((axis, bins),), order),) if is_uneven else None
