"""Steps for random programs: each pattern as users write it, and what only looks like one.

A step is `f(r, x, other)`, where `r` is a `random.Random` and `other` holds small integers. It
takes any shape and inexact dtype, keeps that dtype, and passes JAX's strictest promotion rules.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.optimize.checks import sum_pool

# A program that has grown past this many elements is cut down again.
MAX_SIZE = 2000


def axis_of(r, x):
    return r.randrange(x.ndim)


def factor(r, shape, source):
    """An array of this shape, which depends on `source`."""
    return jnp.sin(jnp.resize(source, tuple(shape)) + r.random())


def ids(r, shape, count, beyond=0):
    return np.array(
        [r.randrange(-beyond, count + beyond) for _ in range(math.prod(shape))], "i4"
    ).reshape(shape)


def tile(r, x, other):
    return jnp.tile(x, [r.choice([1, 2, 3]) for _ in range(r.randint(1, x.ndim))])


def repeat(r, x, other):
    return jnp.repeat(x, r.randint(1, 3), axis_of(r, x))


def repeat_by_counts(r, x, other):
    axis = axis_of(r, x)
    counts = jnp.array([r.randint(0, 3) for _ in range(x.shape[axis])])
    return jnp.repeat(x, counts, axis, total_repeat_length=r.randint(1, 9))


def flip(r, x, other):
    return jnp.flip(x, r.sample(range(x.ndim), r.randint(1, x.ndim)))


def multiply(r, x, other):
    y = factor(r, [r.choice([1, n, n]) for n in x.shape], other)
    y = r.choice([y, y, y.conj(), jnp.broadcast_to(y, x.shape), 1.5, x])
    return x * y if r.random() < 0.5 else y * x


def multiply_by_expansion(r, x, other):
    counts = [r.choice([c for c in (1, 2, 3) if n % c == 0]) for n in x.shape]
    y = factor(
        r,
        [r.choice([1, n // c]) if c == 1 else n // c for n, c in zip(x.shape, counts, strict=True)],
        other,
    )
    if r.random() < 0.5:
        return x * jnp.tile(y, counts)
    for axis, count in enumerate(counts):
        y = jnp.repeat(y, count, axis)
    return y * x


def pool(r, x, other):
    window = [r.randint(1, min(n, 3)) for n in x.shape]
    strides = [r.choice([1, 1, 2, 3]) for _ in x.shape]
    padding = r.choice(
        ["VALID", "SAME", tuple((r.randint(0, 1), r.randint(0, 2)) for _ in x.shape)]
    )
    sums = sum_pool(x, window, strides, padding)
    if padding == "SAME" and r.random() < 0.5:
        return sums / sum_pool(jnp.ones_like(x), window, strides, padding)
    return sums / r.choice([1, int(np.prod(window)), 7, 0.3])


def pool_between_transposes(r, x, other):
    order = r.sample(range(x.ndim), x.ndim)
    back = np.argsort(order) if r.random() < 0.7 else order
    return pool(r, x.transpose(order)[None], other).sum(0).transpose(back)


def dilated_window(r, x, other):
    return sum_pool(x, (2,) * x.ndim, (1,) * x.ndim, "SAME", window_dilation=(2,) * x.ndim)


def max_window(r, x, other):
    """Of exact values, with ties, since a rounding could move a maximum."""
    values = jnp.resize(other.real, x.shape)
    values = jnp.where(values < -1, -np.inf, values)
    window, strides = ([r.randint(1, most) for _ in x.shape] for most in (3, 2))
    sign, op = r.choice([(1, lax.max), (1, lax.max), (-1, lax.min)])
    start = np.array(-sign * np.inf, values.dtype)
    best = lax.reduce_window(sign * values, start, op, window, strides, "SAME")
    best = jnp.where(jnp.isinf(best), best.clip(-1, 1), best).astype(x.dtype)
    return x[tuple(slice(None, None, stride) for stride in strides)] * best


def convolution(r, x, other):
    x = x.reshape(1, *x.shape, 1) if x.ndim < 3 else x
    rank, last = x.ndim - 2, r.random() < 0.5
    channels = x.shape[-1 if last else 1]
    groups, taps = r.choice([1, channels]), [r.randint(1, 3) for _ in range(rank)]
    w = factor(r, (groups * r.choice([1, 2, 8]), channels // groups, *taps), other) / 2
    w = r.choice([w, jnp.flip(w, range(2, w.ndim)), jnp.flip(w, -1), jnp.flip(w, 0)])
    maps = (0, rank + 1, *range(1, rank + 1)) if last else tuple(range(x.ndim))
    strides, spacing = r.sample([r.choice([taps, [1] * rank]), [1] * rank], 2)
    padding = [(r.randint(0, k - 1), k - 1) for k in taps]
    numbers = lax.ConvDimensionNumbers(maps, tuple(range(x.ndim)), maps)
    return lax.conv_general_dilated(x, w, strides, padding, spacing, None, numbers, groups)


def layer(r, x, other):
    x = x.reshape(1, x.shape[0] if x.ndim else 1, -1)
    y = lax.conv(x, factor(r, (9, x.shape[1], 3), other) / 4, (1,), "SAME")
    y += factor(r, r.choice([(9, 1), (9, 1), (9, 1), y.shape, y.shape[2:]]), other)
    return r.choice([jax.nn.relu, jnp.abs, lambda y: jnp.maximum(y, 0), lambda y: y])(y)


def filter_along_an_axis(r, x, other):
    axis = axis_of(r, x)
    rows = jnp.moveaxis(x, axis, -1)
    y = lax.conv(rows.reshape(-1, 1, rows.shape[-1]), factor(r, (1, 1, 3), other), (1,), "SAME")
    shape = r.choice([rows.shape, rows.shape, rows.shape[::-1]])
    return jnp.moveaxis(y.reshape(shape), -1, r.choice([axis, axis, 0]))


def resize(r, x, other):
    shape = [r.choice([n, 2 * n, max(n - 1, 1), 3]) for n in x.shape]
    method = r.choice(["nearest", "linear", "cubic", "lanczos5"])
    y = jax.image.resize(x, shape, method, antialias=r.random() < 0.7)
    if r.random() < 0.3:
        y += jax.image.resize(jnp.full((2,) * x.ndim, phase(x)), shape, method)
    return y


def phase(x):
    return np.array(0.6 + 0.8j if jnp.iscomplexobj(x) else -1, x.dtype)


def constant_matrix(r, x, other):
    """Banded or dense, and real or complex."""
    i, j = (lax.broadcasted_iota("i4", (x.shape[-1], 5), axis) for axis in (0, 1))
    matrix = jnp.cos((i * j).astype(x.dtype)) * r.choice([1, phase(x)])
    return x @ r.choice([matrix, jnp.where(abs(i - j) < 2, matrix, 0)])


def constant_indices(r, x, other):
    at = jnp.arange(r.randint(1, 9)) * r.randint(1, 3) // 2 - r.randint(0, 1)
    at = r.choice([at, at % len(x), at.clip(0, len(x) - 1)[::-1]])
    return x.at[at].get(mode=r.choice(["clip", "fill"]), fill_value=r.choice([0, 2]))


def sum_by_ids(r, x, other):
    count, start = r.randint(1, 5), r.choice([0, 0, 0, 1])
    rows = jnp.full((count, *x.shape[1:]), start, x.dtype).at[ids(r, x.shape[:1], count, 2)]
    return r.choice([rows.add, rows.add, rows.subtract])(x, mode=r.choice(["drop", "clip"]))


def messages(r, x, other):
    edges = r.randint(1, 9)
    senders = x.at[ids(r, (edges,), len(x), r.randint(0, 1))]
    terms = senders.get(mode=r.choice(["clip", "fill"]), fill_value=r.choice([0, 0, 2]))
    w = factor(r, [r.choice([1, n, n]) for n in terms.shape], other)
    terms = r.choice([terms, terms * w, w * terms, terms + w, terms * (w.real > 0).astype(x.dtype)])
    return jax.ops.segment_sum(terms, ids(r, (edges,), 4, 1), 4)


def mean_over_runs(r, x, other):
    run = r.choice([n for n in (1, 2, 3) if x.shape[-1] % n == 0])
    split = x.reshape(*x.shape[:-1], *r.choice([(-1, run), (-1, run), (run, -1)]))
    if r.random() < 0.3:  # The divisor's shape makes a whole sum look like sums of runs.
        whole = x.reshape(*x.shape[:-1], 1, -1).sum(-1)
        return whole / jnp.full((*x.shape[:-1], x.shape[-1] // run), run, x.dtype)
    return split.sum(-1) / r.choice([run, run, 5])


def dropout(r, x, other):
    keep = jax.random.bernoulli(jax.random.key(r.randrange(9)), 0.5, (4096,))
    return x * jnp.resize(keep, x.shape).astype(x.dtype)


def sum_over_leading_axes(r, x, other):
    axes = r.sample(range(x.ndim), r.randint(1, x.ndim)) if r.random() < 0.3 else range(x.ndim)
    y = factor(r, (*x.shape, 2), other) / x.size
    summed = (tuple(axes), tuple(axes))
    return lax.dot_general(x[..., None], y, (summed, ((), ()))).reshape(-1, 2)


def broadcast_and_reshape(r, x, other):
    """Sometimes a tile or a repeat, and sometimes neither."""
    copies, shape = jnp.expand_dims(x, at := r.randint(0, x.ndim)), list(x.shape)
    shape[axis_of(r, x)] *= 2
    return jnp.broadcast_to(copies, (*x.shape[:at], 2, *x.shape[at:])).reshape(shape)


def reshape_and_sum(r, x, other):
    if x.size % 2:
        return x.sum(axis_of(r, x), keepdims=True)
    axis = r.choice([axis for axis, n in enumerate(x.shape) if n % 2 == 0])
    shape, at = list(x.shape), r.randint(0, x.ndim)
    shape[axis] //= 2
    return x.reshape(*shape[:at], 2, *shape[at:]).sum(at)


def matrix_product(r, x, other):
    return x @ factor(r, (x.shape[-1], r.randint(2, 4)), other)


def in_control_flow(r, x, other):
    seed, step = r.random(), r.choice(STEPS[:-1])

    def body(x):
        return step(random.Random(seed), x, other)

    wrappers = [jax.jit, jax.checkpoint, lambda f: lambda x: lax.map(f, x[None])[0]]
    return r.choice(wrappers)(body)(x)


STEPS = [
    *(tile, repeat, repeat_by_counts, flip, multiply, multiply, multiply_by_expansion),
    *(pool, pool_between_transposes, dilated_window, max_window, mean_over_runs),
    *(convolution, layer, filter_along_an_axis, resize, constant_matrix, constant_indices),
    *(sum_by_ids, messages, dropout, sum_over_leading_axes),
    *(broadcast_and_reshape, reshape_and_sum, matrix_product, in_control_flow),
]

# Every name that the rewrite has any reason to look at.
MISLEADING = "my_resize/AdaptivePool/transpose(jvp(f))/jaxgrad.rewritten"


def program(plan):
    """Each step has a seed of its own, since the program must be the same in every trace."""

    def f(x, other):
        kept = []
        for step, seed, is_used_twice, scope in plan:
            with jax.named_scope(scope):
                x = step(random.Random(seed), x, other)
            if is_used_twice:
                kept.append(x)
            if x.size > MAX_SIZE:
                x = x[(slice(6),) * x.ndim]
        return [x, *kept]

    return f


def drawn(r, first, length):
    """A program that starts with this step."""
    steps = [first]
    while len(steps) < length:  # Patterns span like neighbours.
        steps.append(r.choice(STEPS) if r.random() < 0.7 else steps[-1])
    scopes = ["layer", MISLEADING]
    return program([(s, r.randrange(2**16), r.random() < 0.2, r.choice(scopes)) for s in steps])
