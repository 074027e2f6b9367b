import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from tests.support.draws import drawing
from tests.support.harness import REAL, assert_rounded, dtype_name, noise, wide, with_vjp

pytestmark = pytest.mark.usefixtures("x64", "quick_compiles")

CALLS = ["max_pool", "max_pool_grad"]
layouts = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])


def sliding(size, window, stride, low=0, high=0, dilation=1):
    span = (window - 1) * dilation + 1
    return [range(s, s + span, dilation) for s in range(-low, size + high - span + 1, stride)]


def bins(size, count):
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def exact(x, windows, as_xla=False):
    """The maxima and the indices for maps of shape (batch, channels, ...), an element at a time."""
    sizes, counts = x.shape[2:], tuple(map(len, windows))
    maxima = np.full((*x.shape[:2], *counts), -np.inf)
    indices = np.full(maxima.shape, -1)
    for o in np.ndindex(counts):
        at, chosen = (..., *o), None
        for position in itertools.product(*(along[i] for along, i in zip(windows, o, strict=True))):
            inside = all(0 <= i < n for i, n in zip(position, sizes, strict=True))
            if not inside and not as_xla:
                continue
            value = x[..., *position] if inside else np.full(x.shape[:2], -np.inf)
            moves = chosen is None or (
                ~(chosen >= value) if as_xla else (value > chosen) | np.isnan(value)
            )
            chosen = value if chosen is None else np.where(moves, value, chosen)
            indices[at] = np.where(
                moves, np.ravel_multi_index(position, sizes) if inside else -1, indices[at]
            )
            maxima[at] = np.maximum(maxima[at], value)
    return maxima, indices


def scattered(dout, indices, shape):
    dx = np.zeros((*shape[:2], np.prod(shape[2:]) + 1))
    batch, channel = np.indices(dout.shape)[:2]
    np.add.at(dx, (batch, channel, indices), dout)
    return dx[..., :-1].reshape(shape)


def awkward(shape, dtype=np.float32):
    """With many ties, and with NaNs and infinities alone and in runs."""
    values = np.array([-np.inf] * 6 + [0, 1, 1, 2, 3, -1, np.inf, np.nan])
    x = np.random.default_rng(shape).choice(values, shape)
    x[:, ::3] = np.round(2 * noise(x[:, ::3].shape))
    return x.astype(dtype)


def check(run, f, x, windows, channels_last, as_xla=False):
    """`f` gives maxima and indices, or for flax's, only maxima."""
    maxima, indices = exact(wide(x), windows, as_xla)
    dout = noise(maxima.shape, x.dtype)

    def moved(x):
        results = jax.tree.leaves(f(jnp.moveaxis(x, 1, -1) if channels_last else x))
        y, *rest = (jnp.moveaxis(a, -1, 1) if channels_last else a for a in results)
        return y, rest

    def both(dout, x):
        y, pullback, rest = jax.vjp(moved, x, has_aux=True)
        return y, rest, *pullback(dout)

    for y, rest, dx in run(both, dout, x, calls=CALLS):
        assert y.dtype == x.dtype
        np.testing.assert_array_equal(wide(y), maxima)
        for got in rest:
            np.testing.assert_array_equal(got, indices, strict=True)
        sums = (scattered(terms, indices, x.shape) for terms in (wide(dout), np.abs(wide(dout))))
        assert_rounded(dx, *sums, x.dtype)
    for y, _ in run(moved, x, calls=CALLS[:1]):
        np.testing.assert_array_equal(wide(y), maxima)


def check_sliding(run, shape, window, stride, pad, dilation, channels_last, dtype=np.float32):
    pool = getattr(jaxgrad, f"max_pool{len(shape) - 2}d")
    windows = [sliding(n, window, stride, pad, pad, dilation) for n in shape[2:]]

    def f(x):
        return pool(x, window, stride, pad, dilation, False, True, channels_last=channels_last)

    check(run, f, awkward(shape, dtype), windows, channels_last)


@layouts
@pytest.mark.parametrize(
    "case",
    [
        ((2, 70, 9, 11), 3, 2, 1, 1),
        ((1, 3, 4, 6, 5), 2, 2, 0, 1),
        ((2, 9, 40), 3, 1, 2, 2),
        ((1, 66, 7, 8), 7, 1, 3, 1),
        ((3, 1, 30), 2, 5, 0, 1),
        ((1, 2, 5), 40, 3, 20, 1),
        ((19, 3, 5, 9), 2, 2, 0, 1),
    ],
    ids=str,
)
def test_windows(run, case, channels_last):
    check_sliding(run, *case, channels_last)


@layouts
@pytest.mark.parametrize("kernels", ["kernel"], indirect=True)
@pytest.mark.parametrize(
    "case",
    [
        ((1, 64, 50, 40), 3, 2, 1, 1),
        ((1, 33, 60, 61), 58, 2, 0, 1),
        ((1, 2, 40_000), 9000, 9000, 0, 2),
        ((1, 17, 40, 45), 5, 1, 2, 1),
        ((1, 2, 9, 12, 13), 4, 1, 1, 1),
        ((1, 2, 2300), 2260, 1, 0, 1),
    ],
    ids=str,
)
def test_maps_and_windows_larger_than_a_stage(kernels, case, channels_last):
    check_sliding(kernels, *case, channels_last)


@pytest.mark.parametrize("dtype", [t for t in REAL if t != jnp.float32], ids=dtype_name)
@layouts
def test_each_dtype(run, dtype, channels_last):
    check_sliding(run, (2, 19, 6, 7), 3, 1, 1, 1, channels_last, dtype)


@layouts
def test_adaptive_bins(run, channels_last):
    def f(x):
        return jaxgrad.adaptive_max_pool3d(x, (None, 4, 7), True, channels_last=channels_last)

    check(run, f, awkward((2, 9, 2, 11, 5)), [bins(2, 2), bins(11, 4), bins(5, 7)], channels_last)


@drawing(4)
def test_flaxs_keeps_xlas_rule(run, for_examples):
    @for_examples
    def _(rng):
        shape = (2, rng.choice([1, 3, 20]), *rng.integers(3, 8, 2).tolist())
        window, strides = rng.integers(2, 4, 2).tolist(), rng.integers(1, 4, 2).tolist()
        pads = [rng.integers(0, 4, 2).tolist() for _ in window]
        windows = [
            sliding(n, k, s, *pad)
            for n, k, s, pad in zip(shape[2:], window, strides, pads, strict=True)
        ]
        check(
            run,
            lambda x: jaxgrad.max_pool(x, window, strides, pads),
            awkward(shape),
            windows,
            True,
            True,
        )


def test_flaxs_with_a_wide_window(run):
    def f(x):
        return jaxgrad.max_pool(x, (30,), (4,), [(33, 40)])

    check(run, f, awkward((2, 5, 9)), [sliding(9, 30, 4, 33, 40)], True, True)


def test_flaxs_with_windows_that_overlap_on_two_axes(run):
    def f(x):
        return jaxgrad.max_pool(x, (5, 6), (1, 1), [(6, 2), (0, 7)])

    windows = [sliding(9, 5, 1, 6, 2), sliding(11, 6, 1, 0, 7)]
    check(run, f, awkward((1, 19, 9, 11)), windows, True, True)


@pytest.mark.parametrize("has_nans", [True, False])
@pytest.mark.parametrize("as_xla", [True, False])
def test_padding_beside_ties_and_infinities(kernels, as_xla, has_nans):
    """Tiles without a NaN take a quicker loop, which must keep to either rule too."""
    x = awkward((9, 5, 7, 12))
    x[:, 1, :4] = -np.inf
    if not has_nans:
        x[~(x < np.inf)] = 2

    def f(x):
        if as_xla:
            return jaxgrad.max_pool(x, (3, 5), (1, 1), [(1, 1), (2, 2)])
        return jaxgrad.max_pool2d(x, (3, 5), 1, (1, 2), return_indices=True, channels_last=True)

    check(kernels, f, x, [sliding(7, 3, 1, 1, 1), sliding(12, 5, 1, 2, 2)], True, as_xla)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the rule is taken from XLA:CPU")
def test_the_rule_is_really_xlas():
    x = awkward((2, 6, 7, 8))

    def stock(x):
        return lax.reduce_window(
            x, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 1), [(0, 0)] * 2 + [(1, 1)] * 2
        )

    _, indices = exact(wide(x), [sliding(7, 3, 2, 1, 1), sliding(8, 2, 1, 1, 1)], as_xla=True)
    ones = np.ones(indices.shape, np.float32)
    np.testing.assert_array_equal(
        jax.jit(with_vjp(stock))(ones, x)[1], scattered(ones, indices, x.shape)
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.bool_], ids=dtype_name)
def test_integers_keep_their_dtype(dtype):
    x = (noise((2, 3, 9), np.int8) - 60).astype(dtype)
    maxima, indices = exact(wide(x), [sliding(9, 3, 2, 1, 1)])
    got = jaxgrad.max_pool1d(x, 3, 2, 1, return_indices=True)
    np.testing.assert_array_equal(got[0], maxima.astype(dtype), strict=True)
    np.testing.assert_array_equal(got[1], indices, strict=True)


def test_indices_are_int32_without_x64():
    with jax.enable_x64(False):
        assert jaxgrad.adaptive_max_pool1d(jnp.ones((1, 4)), 2, True)[1].dtype == np.int32


def test_empty_arrays():
    assert jaxgrad.max_pool2d(jnp.ones((0, 3, 4, 4)), 2).shape == (0, 3, 2, 2)
    assert jaxgrad.max_pool(jnp.ones((2, 3, 4)), (5,)).shape == (2, 0, 4)
    assert jaxgrad.max_pool(jnp.ones((0, 1)), (2,), padding=[(1, 1)]).tolist() == [[-np.inf]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 0}, "kernel_size"),
        ({"kernel_size": 4, "dilation": 3}, "kernel_size"),
        ({"dilation": 0}, "dilation"),
        ({"dilation": (1, 1, 1)}, "dilation"),
        ({"padding": 2}, "padding"),
        ({"return_indices": "yes"}, "return_indices"),
        ({"x": jnp.ones((1, 8, 8), jnp.complex64)}, "real numbers"),
        ({"x": jnp.ones((8, 8))}, "x must have"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=f"max_pool2d: .*{message}"):
        jaxgrad.max_pool2d(**{"x": jnp.ones((1, 8, 8)), "kernel_size": 2} | options)
