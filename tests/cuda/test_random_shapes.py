"""Seeded random calls of every kernel, with any alignment and any amount of scratch."""

import math

import numpy as np
import pytest
from hypothesis import assume, note

from tests.cuda import calls
from tests.cuda.calls import C64, C128, INEXACT, REAL, Axis
from tests.support.draws import drawing

MOVABLE = (*INEXACT, np.dtype("uint8"))
# Around the widths of vectors, warps, blocks and tiles.
EXTENTS = (1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 12, 16, 17, 24, 32, 33, 40, 64, 100, 128, 257, 264)
EXTENTS += (1030, 4104, 9001)
MAX_ELEMENTS = 60_000


def random_shape(rng, rank=None):
    extents = []
    for _ in range(rank or rng.integers(1, 6)):
        extents.append(rng.choice([n for n in EXTENTS if n * math.prod(extents) <= MAX_ELEMENTS]))
    return tuple(extents[i] for i in rng.permutation(len(extents)))


def broadcast_from(rng, shape):
    return tuple(rng.choice((1, n)) for n in shape)


def some_axes(rng, rank):
    return rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()


def flags(rng, count):
    return rng.integers(2, size=count).tolist()


def expand(rng):
    full = random_shape(rng)
    return calls.expand(broadcast_from(rng, full), full, rng.choice(MOVABLE))


def reduce(rng):
    full = random_shape(rng)
    return calls.reduce(broadcast_from(rng, full), full, rng.choice(INEXACT))


def reverse(rng):
    shape = random_shape(rng)
    return calls.reverse(shape, some_axes(rng, len(shape)), rng.choice(MOVABLE))


def factor_pair(rng):
    full, dtype = random_shape(rng), rng.choice(INEXACT)
    x = rng.choice((full, broadcast_from(rng, full)))
    y = tuple(n if m == 1 else rng.choice((1, n)) for n, m in zip(full, x, strict=True))
    real = np.finfo(dtype).dtype if dtype in (C64, C128) else dtype
    return x, y, dtype, rng.choice((dtype, real))


def multiply(rng):
    x, y, dtype, y_dtype = factor_pair(rng)
    return calls.multiply(x, y, dtype, flags(rng, 2), y_dtype)


def multiply_grad(rng):
    x, y, dtype, y_dtype = factor_pair(rng)
    return calls.multiply_grad(x, y, dtype, rng.choice(((0,), (1,), (0, 1), (1, 0))), y_dtype)


def independent_terms(rng):
    """As under vmap, where no result need have the shape of a factor."""
    full, dtype = random_shape(rng), rng.choice(INEXACT)
    parts = [(rng.choice((full, *[broadcast_from(rng, full)] * 2)), dtype) for _ in range(4)]
    return calls.multiply_terms((full, dtype), parts[:2], parts[2:], flags(rng, 2), flags(rng, 2))


def ragged(rng):
    batch, outer, rows, inner = random_shape(rng, 4)
    if rng.integers(2):
        batch, outer, rows = 1, 1, batch * outer * rows
    segments = min(rng.choice(EXTENTS), max(MAX_ELEMENTS // (batch * outer * inner), 1))
    shares = rng.bulk().dirichlet(np.full(segments, rng.choice((0.05, 1, 50))), batch)
    counts = np.round(shares * rows * rng.choice((0.5, 1, 1, 2))).astype(rng.choice(("i4", "i8")))
    if rng.integers(3) == 0:
        limits = np.iinfo(counts.dtype)
        hostile = rng.bulk().choice([limits.min, -1, limits.max], counts.shape)
        counts = np.where(rng.bulk().random(counts.shape) < 0.1, hostile, counts).astype(
            counts.dtype
        )
    return counts, outer, rows, inner


def ragged_expand(rng):
    return calls.ragged_expand(*ragged(rng), rng.choice(MOVABLE))


def segment_sum(rng):
    return calls.segment_sum(*ragged(rng), rng.choice(INEXACT))


def edges(rng):
    batch, count, groups, width = random_shape(rng, 4)
    if rng.integers(2):
        batch, count = 1, batch * count
    rows = [
        min(rng.choice(EXTENTS), max(MAX_ELEMENTS // (batch * groups * width), 1)) for _ in "xy"
    ]
    ids = rng.bulk().zipf(rng.choice((1.01, 3)), (batch, count)) % (rows[1] + 2) - 1
    return ids.astype(np.int32), rows[1], (groups, width), rng.choice(REAL), rows[0]


def edge_sum(rng):
    *given, sources = edges(rng)
    return calls.edge_sum(*given, *rng.choice(((), (sources,), (sources, True))))


def edge_take(rng):
    return calls.edge_take(*edges(rng)[:-1])


def edge_dots(rng):
    return calls.edge_dots(*edges(rng))


def resize(rng):
    batch, *sizes, channels = random_shape(rng, rng.integers(3, 6))
    if rng.integers(2):
        batch, channels = batch * channels, 1
    axes = [(n, rng.choice((n // 3 + 1, n, 2 * n, n + 3)), rng.choice((1, 2, 4, 5))) for n in sizes]
    return calls.resize(batch, axes, channels, rng.choice(INEXACT))


def spectrum(rng):
    full = random_shape(rng)
    axes = some_axes(rng, len(full))
    return full, rng.choice((axes, sorted(axes)))


def mirror(rng):
    return calls.mirror(*spectrum(rng), rng.choice(MOVABLE), *flags(rng, 1))


def fold(rng):
    return calls.fold(*spectrum(rng), rng.choice(INEXACT), *flags(rng, 1))


def pooled_axis(rng, size, count_padding):
    if rng.integers(4) == 0:
        return Axis(size, bins=rng.choice((1, 2, 3, 7, max(size // 2, 1), min(size + 3, 300))))
    window = rng.choice((1, 2, 2, 3, 3, 4, 9, size // 2 + 1, size))
    stride = rng.choice((1, 2, 3, window, window, window + 1))
    # A window that lies wholly in uncounted padding has no mean.
    most = window + 1 if count_padding else window - 1
    low, high = (min(rng.choice((0, 0, 1, window // 2, window + 1)), most) for _ in range(2))
    assume(window <= low + size + high)
    return Axis(size, window, stride, low, high, ceil=bool(count_padding and rng.integers(2)))


def pooling(rng):
    batch, *sizes, channels = random_shape(rng, rng.integers(3, 6))
    if rng.integers(2):
        batch, channels = batch * channels, 1
    [count_padding] = flags(rng, 1)
    axes = [pooled_axis(rng, size, count_padding) for size in sizes]
    means = batch * channels * math.prod(axis.count for axis in axes)
    terms = means * math.prod(axis.window or 1 for axis in axes)
    assume(max(sizes) <= 2000 and means <= 4 * MAX_ELEMENTS and terms <= 100 * MAX_ELEMENTS)
    return batch, axes, channels, rng.choice(INEXACT), count_padding, rng.choice((0, 0, 0, -3))


def small_windows(rng):
    """Those that the strips take, and their near misses."""
    batch, *sizes, channels = random_shape(rng, rng.integers(4, 6))
    if rng.integers(2):
        batch, channels = batch * channels, 1
    window, stride = rng.choice(((3, 2), (3, 1), (2, 2)))
    axes = [Axis(n, window, stride, *rng.integers(0, window, 2).tolist()) for n in sizes]
    assume(all(window <= axis.low + axis.size + axis.high for axis in axes) and max(sizes) <= 2000)
    assume(batch * channels * math.prod(axis.count for axis in axes) <= 4 * MAX_ELEMENTS)
    return rng.choice((calls.pool, calls.pool_grad))(batch, axes, channels, rng.choice(REAL[:3]))


def sliding_windows(rng):
    """Sums and maxima at stride 1, and their gradients."""
    batch, *sizes, channels = random_shape(rng, rng.integers(3, 6))
    if rng.integers(2):
        batch, channels = batch * channels, 1
    windows = [rng.choice((1, 2, 3, 5, 9, 13, min(n, 40))) for n in sizes]
    axes = [
        Axis(n, k, 1, *rng.integers(0, k, 2).tolist()) for n, k in zip(sizes, windows, strict=True)
    ]
    assume(all(axis.window <= axis.low + axis.size + axis.high for axis in axes))
    results = batch * channels * math.prod(axis.count for axis in axes)
    assume(max(sizes) <= 2000 and results <= 4 * MAX_ELEMENTS)
    make = rng.choice((calls.pool, calls.pool_grad, calls.max_pool, calls.max_pool_grad))
    call = make(batch, axes, channels, rng.choice(REAL[:3]))
    return calls.maxima_alone(call) if make is calls.max_pool and rng.integers(2) else call


def pool(rng):
    return calls.pool(*pooling(rng))


def pool_grad(rng):
    return calls.pool_grad(*pooling(rng))


@drawing(150)
@pytest.mark.parametrize(
    "generate",
    [
        *(expand, reduce, reverse, multiply, multiply_grad, independent_terms),
        *(ragged_expand, segment_sum, mirror, fold, pool, pool_grad, small_windows),
        *(sliding_windows, edge_sum, edge_take, edge_dots, resize),
    ],
)
def test_random_calls_match_numpy(generate, for_examples):
    @for_examples
    def check(rng):
        call = generate(rng).with_scratch(rng.choice((0, 40, 3000, *[calls.AMPLE_SCRATCH] * 4)))
        note(str(call))
        calls.check(call, skew=rng.choice((0, 0, 0, 0, 1, 2)))
