"""What each rule recognises and fuses, and the near misses that it must leave alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from tests.optimize.checks import backward, ours, primitives, rewritten, sum_pool
from tests.support.harness import noise

X, Y, ROW = noise((4, 6)), noise((4, 6), seed=1), noise((6,))
Z, W = noise((4, 6), jnp.complex64), noise((6,), jnp.complex64)
VOLUME = noise((2, 7, 8, 6, 3))
COUNTS = np.array([2, 0, 5, 1], np.int32)

pool = partial(sum_pool, window=(1, 3, 3, 2, 1), strides=(1, 2, 2, 2, 1))


def mean_without_padding(x):
    return pool(x, padding="SAME") / pool(jnp.ones((1, *x.shape[1:-1], 1)), padding="SAME")


# name: (function, arguments, the op that it becomes, which is then all that it computes)
ONE_OP = {
    "tile": (lambda x: jnp.tile(x, (2, 3)), [X], "tile"),
    "tile to more axes": (lambda x: jnp.tile(x, (2, 1, 3)), [X], "tile"),
    "tile of a unit axis": (lambda x: jnp.tile(x, (5, 1)), [ROW[None]], "tile"),
    "tile by hand": (lambda x: jnp.broadcast_to(x, (3, 4, 6)).reshape(12, 6), [X], "tile"),
    "tiles": (lambda x: jnp.tile(jnp.tile(x, (2, 1)), (2, 3)), [X], "tile"),
    "repeat": (lambda x: jnp.repeat(x, 3, 0), [X], "repeat"),
    "flat repeat": (lambda x: jnp.repeat(x, 3), [X], "repeat"),
    "repeats": (lambda x: x.repeat(2, 0).repeat(3, 1).repeat(2, 0), [X], "repeat"),
    "repeat by counts": (lambda x: jnp.repeat(x, COUNTS, 0), [X], "ragged_repeat"),
    "flip": (jnp.flip, [X], "flip"),
    "reversed slice": (lambda x: x[:, ::-1], [X], "flip"),
    "flips": (lambda x: jnp.flip(jnp.flip(x, (1, 2)), (2, 3)), [VOLUME], "flip"),
    "product": (jnp.multiply, [X, Y], "multiply"),
    "product with a row": (jnp.multiply, [X, ROW], "multiply"),
    "product with a scalar": (jnp.multiply, [ROW[0], X], "multiply"),
    "outer product": (jnp.multiply, [X[:, :1], ROW[None]], "multiply"),
    "product with a broadcast": (
        lambda x, y: x * jnp.broadcast_to(y, (4, 6)),
        [X, ROW],
        "multiply",
    ),
    "product with a repeat": (lambda x, y: x * jnp.repeat(y, 3, 1), [X, Y[:, :2]], "multiply"),
    "product with a tile": (lambda x, y: jnp.tile(y, 2) * x, [X, ROW[:3]], "multiply"),
    "sum pooling": (pool, [VOLUME], "avg_pool"),
    "average pooling": (lambda x: pool(x, padding="SAME") / 18, [VOLUME], "avg_pool"),
    "another divisor": (lambda x: pool(x) / -5, [VOLUME], "avg_pool"),
    "padding that does not count": (mean_without_padding, [VOLUME], "avg_pool"),
    "pooling with unit strides": (
        lambda x: sum_pool(x, (3, 2), (1, 1), "SAME") / 6,
        [X],
        "avg_pool",
    ),
    "pooling of a padded array": (
        lambda x: sum_pool(jnp.pad(x, 1), (3, 3), (2, 1)),
        [X],
        "avg_pool",
    ),
    "pooling between transposes": (lambda x: sum_pool(x.T, (3, 1), (2, 1)).T / 3, [X], "avg_pool"),
}
FREE = {"jit", "rewritten", "reshape", "broadcast_in_dim", "squeeze"}


def computed(f, *args):
    with jaxgrad.default_implementation("kernel"):
        return [name for name in primitives(jaxgrad.optimize(f), *args) if name not in FREE]


@pytest.mark.parametrize("name", ONE_OP)
def test_it_becomes_one_op(name):
    f, args, op = ONE_OP[name]
    assert rewritten(f, *args) == [op]
    assert computed(f, *args) == [f"jaxgrad_{op}"]


@pytest.mark.parametrize("name", [name for name in ONE_OP if name != "pooling of a padded array"])
def test_its_gradient_becomes_one_op(name):
    f, args, op = ONE_OP[name]
    dout = noise(jax.eval_shape(f, *args).shape, seed=2)
    gradient = op if op == "flip" else f"{op}_grad"  # Nothing tells a flip from its gradient.
    assert rewritten(backward(f), dout, *args) == [gradient]
    assert set(computed(backward(f), dout, *args)) <= {f"jaxgrad_{gradient}", "reduce_sum"}


@pytest.mark.parametrize(
    "f", [lambda x, y: x * y.conj(), lambda x, y: x.conj() * y, lambda x, y: x.conj() * y.conj()]
)
def test_a_product_absorbs_conjugation(f):
    assert rewritten(f, Z, W) == ["multiply"]
    assert computed(f, Z, W) == ["jaxgrad_multiply"]
    assert rewritten(backward(f), Z + 1, Z, W) == ["multiply_grad"]


@pytest.mark.parametrize("total", [5, 8, 11])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_repeat_by_traced_counts_is_cut_or_filled_alike(axis, total):
    def both(x, counts):
        y, pullback = jax.vjp(lambda x: jnp.repeat(x, counts, axis, total_repeat_length=total), x)
        return y, pullback(y)

    assert rewritten(both, X[:, :4], COUNTS) == ["ragged_repeat", "ragged_repeat_grad"]


def test_flips_that_cancel_leave_nothing():
    assert rewritten(lambda x: jnp.flip(jnp.flip(x)), X) == []
    assert computed(lambda x: jnp.flip(jnp.flip(x)), X) == []


def test_a_gradient_that_nobody_reads_is_dropped():
    optimized = jaxgrad.optimize(lambda d, x, y: jaxgrad.mul_grad(x, y, d)[1])
    (row,) = jaxgrad.explain(optimized, Y, X, ROW)
    assert (row.op, row.results) == ("multiply_grad", ((1, 6),))


def test_a_use_that_is_dead_does_not_prevent_fusion():
    def f(x):
        once = jnp.repeat(x, 2, 0)
        jnp.sin(once)
        return jnp.repeat(once, 2, 1)

    assert rewritten(f, X) == ["repeat"]


def test_own_calls_are_fused_with_plain_ones():
    def f(x, y):
        return jaxgrad.multiply(x, jaxgrad.repeat(jnp.repeat(y, 2, 0), 3, 1))

    assert rewritten(f, noise((512, 384)), noise((256, 128)), implementation="auto") == ["multiply"]


def twice(first, second):
    return lambda x: (y := first(x), second(y))


USED_TWICE = {
    "repeats": (twice(lambda x: x.repeat(2, 0), lambda y: y.repeat(2, 1)), X, ["repeat"] * 2),
    "flips": (twice(jnp.flip, jnp.flipud), X, ["flip"] * 2),
    "a tile": (twice(lambda x: jnp.tile(x, 2), lambda y: y * 3), X, ["tile", "multiply"]),
    "a conjugate": (twice(jnp.conj, lambda y: y * W), Z, ["conj", "multiply"]),
    "a product": (twice(lambda x: x * Y, jnp.sum), X, ["multiply", "reduce_sum"]),
    "window sums": (twice(pool, lambda y: y / 18), VOLUME, ["avg_pool", "div"]),
}


@pytest.mark.parametrize("name", USED_TWICE)
def test_an_intermediate_with_another_use_is_not_fused(name):
    f, x, steps = USED_TWICE[name]
    rewritten(f, x)
    assert [step.removeprefix("jaxgrad_") for step in computed(f, x)] == steps


def wrong_counts(x):
    """The divisor comes from other windows, of the same number."""
    return sum_pool(x, (3, 1), (1, 1), "SAME") / sum_pool(jnp.ones((4, 1)), (2, 1), (1, 1), "SAME")


def transposed_counts(x):
    """The divisor comes from the same windows, along the other axis."""
    return sum_pool(x, (3, 1), (1, 1), "SAME") / sum_pool(jnp.ones((1, 4)), (1, 3), (1, 1), "SAME")


@pytest.mark.parametrize(
    "f",
    [
        wrong_counts,
        transposed_counts,
        lambda x: sum_pool(x, (2, 2), (2, 2)) / 2.5,
        lambda x: sum_pool(x, (2, 2), (2, 2)) / 0,
        lambda x: 4 / sum_pool(x, (2, 2), (2, 2)),
    ],
)
def test_a_division_that_is_no_mean_stays(f):
    rewritten(f, X[:, :4])
    assert "div" in computed(f, X[:, :4])


def almost_by_counts(x, counts):
    starts = jnp.cumsum(jnp.roll(counts, 1).at[0].set(1))
    return jnp.take(x, jnp.cumsum(jnp.zeros(8, jnp.int32).at[starts].add(1)) - 1, 0)


NEAR_MISSES = {
    "a min window": lambda x: lax.reduce_window(x, np.inf, lax.min, (2, 2), (2, 2), "VALID"),
    "a dilated window": lambda x: sum_pool(x, (2, 2), (1, 1), window_dilation=(1, 2)),
    "a dilated base": lambda x: sum_pool(x, (2, 2), (1, 1), [(0, 0)] * 2, base_dilation=(2, 1)),
    "windows of only padding": lambda x: sum_pool(x, (2, 2), (1, 1), [(2, 0), (0, 0)]),
    "negative padding": lambda x: sum_pool(x, (2, 2), (1, 1), [(-1, 0), (0, -1)]),
    "four window axes": lambda x: sum_pool(x.reshape(2, 2, 2, 3), (2,) * 4, (1,) * 4),
    "a window of integers": lambda x: sum_pool(x.astype(int), (2, 2), (2, 2)),
    "a reshape that is no repeat": lambda x: jnp.broadcast_to(x[..., None], (4, 6, 2)).reshape(
        8, 6
    ),
    "a reshape that transposes": lambda x: lax.reshape(
        jnp.broadcast_to(x[..., None], (4, 6, 2)), (4, 12), (0, 2, 1)
    ),
    "a sum over no copies": lambda x: x.reshape(3, 2, 4).sum(1),
    "a plain broadcast": lambda x: jnp.broadcast_to(x, (2, 4, 6)),
    "a gather": lambda x: jnp.take(x, jnp.cumsum(COUNTS) - 5, 0),
    "other indices from counts": lambda x: almost_by_counts(x, jnp.asarray(COUNTS)),
    "a product of integers": lambda x: x.astype(int) * COUNTS[:, None],
    "a product with a mask": lambda x: jnp.log(x) * (x > 0),
    "an empty array": lambda x: jnp.flip(jnp.tile(x[:0], (2, 2))) * 2,
    "random keys": lambda x: jax.random.key_data(jnp.flip(jax.random.split(jax.random.key(0)))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_untouched(name):
    f = NEAR_MISSES[name]
    assert rewritten(f, X) == []
    assert computed(f, X) == [step for step in primitives(f, jnp.asarray(X)) if step not in FREE]


def test_padding_that_is_not_zero_stays():
    def f(x):
        return sum_pool(lax.pad(x, 1.0, [(1, 1, 1), (0, 0, 0)]), (2, 1), (1, 1))

    assert rewritten(f, X) == ["avg_pool"]
    assert "pad" in computed(f, X)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_pooling_is_rounded_once_as_a_direct_call_is(dtype):
    x = noise(VOLUME.shape, dtype)

    def both(x):
        y, pullback = jax.vjp(lambda x: pool(x) / 18, x)
        return y, *pullback(y)

    assert ours(jaxgrad.optimize(both), x) == ["avg_pool", "avg_pool_grad"]
    direct = partial(jaxgrad.avg_pool, window_shape=(3, 3, 2), strides=(2, 2, 2))
    y, pullback = jax.vjp(direct, x)
    for got, want in zip(jaxgrad.optimize(both)(x), (y, *pullback(y)), strict=True):
        assert got.dtype == dtype
        np.testing.assert_array_equal(got, want)


def test_complex_pooling_is_recognised():
    x = noise(VOLUME.shape, jnp.complex64)
    assert rewritten(pool, x) == ["avg_pool"]
    assert rewritten(backward(pool), pool(x), x) == ["avg_pool_grad"]
