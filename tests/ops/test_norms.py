"""Layer norm, RMS norm, group norm and batch norm."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from tests.support.harness import dtype_name, kernels_only, noise, on_the_cpu, wide
from tests.support.layers import assert_near, check_both_passes, normalized

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has these kernels"),
]


def along(axes, shape, dtype, rms=False):
    sizes = tuple(shape[a] for a in axes)
    placed = [n if a in axes else 1 for a, n in enumerate(shape)]
    weights = [noise(sizes, dtype, seed) for seed in (1, 2)][: 2 - rms]

    def plain(x, scale, *bias):
        y = normalized(x, axes, 1e-3, not rms) * scale.reshape(placed)
        return y + bias[0].reshape(placed) if bias else y

    f = jaxgrad.rms_norm if rms else jaxgrad.layer_norm
    return partial(f, axis=axes, epsilon=1e-3), plain, (noise(shape, dtype), *weights)


def by_channel(groups, last, shape, dtype):
    """Batch norm if there are no groups."""
    axis = len(shape) - 1 if last else 1
    others = tuple(a for a in range(len(shape)) if a != axis)

    def plain(x, *weights):
        scale, bias = (jnp.expand_dims(w, others) for w in weights)
        if not groups:
            return normalized(x, others) * scale + bias, x.mean(others), x.var(others)
        split = jnp.moveaxis(x, axis, 1)
        unit = normalized(split.reshape(len(x), groups, -1), -1).reshape(split.shape)
        return jnp.moveaxis(unit, 1, axis) * scale + bias

    def ours(x, *weights):
        if groups:
            return jaxgrad.group_norm(x, groups, *weights, channels_last=last)
        return jaxgrad.batch_norm(x, *weights, channels_last=last)

    return (
        ours,
        plain,
        (noise(shape, dtype), *(noise(shape[axis : axis + 1], dtype, s) for s in (1, 2))),
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=dtype_name)
@on_the_cpu
def test_values_and_gradients(run, dtype):
    calls = [
        along((1,), (301, 530), dtype),
        along((1, 2), (7, 3, 5), jnp.float16),
        along((1,), (3, 21, 70), dtype),
        along((2,), (2, 9, 64), dtype, rms=True),
        by_channel(4, True, (3, 9, 11, 24), dtype),
        by_channel(3, False, (2, 6, 5000), dtype),
        by_channel(0, True, (9, 700, 20), dtype),
        by_channel(0, False, (30, 3, 47, 47), dtype),
    ]
    check_both_passes(run, "norm", calls)


@on_the_cpu
def test_without_weights(run):
    calls = [
        (jaxgrad.layer_norm, partial(normalized, axes=-1), (noise((5, 33)),)),
        (jaxgrad.layer_norm, partial(normalized, axes=-1), (noise((2, 5000)),)),
        (partial(jaxgrad.layer_norm, axis=0), partial(normalized, axes=0), (noise((5, 33)),)),
        (lambda x: jaxgrad.batch_norm(x)[0], partial(normalized, axes=(0, 2)), (noise((5, 3, 7)),)),
    ]
    check_both_passes(run, "norm", calls)


@pytest.mark.parametrize("axes", [(1,), (0,)], ids=["along lines", "down columns"])
@kernels_only
def test_a_large_mean_costs_no_more_than_its_own_rounding(run, axes):
    """One line begins far from its mean, which misleads a first look at it."""
    x = noise((600, 600)) + np.float32(1e4)
    x[0, :64] = x[:64, 0] = 0

    def statistics(x):
        y = jaxgrad.layer_norm(x, axis=axes)
        return y, jaxgrad.batch_norm(x[None] if axes == (1,) else x[::-1])[2]

    for y, variance in run(statistics, x, calls=["norm"] * 2):
        np.testing.assert_allclose(variance, wide(x).var(axes), rtol=1e-6)
        exact = (wide(x) - wide(x).mean(axes, keepdims=True)) / wide(x).std(axes, keepdims=True)
        np.testing.assert_allclose(y, exact, atol=np.spacing(np.float32(1e4)) * 0.6)


@on_the_cpu
def test_a_nan_or_an_infinity_reaches_only_its_own_statistics(run):
    x = noise((6, 40))
    x[1, 3], x[4, 39] = np.nan, np.inf
    calls = [
        (partial(jaxgrad.layer_norm, axis=axis), partial(normalized, axes=axis), (x,))
        for axis in (0, 1)
    ]
    check_both_passes(run, "norm", calls)


def test_arguments_as_people_type_them():
    x = np.arange(24).reshape(2, 3, 4)
    want = jaxgrad.layer_norm(x.astype(np.float32), axis=(1, 2), epsilon=0.0)
    np.testing.assert_array_equal(
        jaxgrad.layer_norm(x, axis=[np.int64(-1), 1], epsilon=np.int8(0)), want
    )
    assert_near(jaxgrad.group_norm(x, np.int32(1), epsilon=jnp.float32(0)), wide(want))
    assert jaxgrad.rms_norm(np.ones((0, 3))).shape == (0, 3)


X = np.ones((2, 6), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jaxgrad.layer_norm(X, X),
            r"layer_norm: scale must have the shape \(6,\), got \(2, 6\)",
        ),
        (lambda: jaxgrad.layer_norm(X, None, [1]), "bias must be an array"),
        (lambda: jaxgrad.layer_norm(X, axis=2), "axis 2 is out of bounds"),
        (lambda: jaxgrad.layer_norm(X, axis=()), "axis must name at least one"),
        (lambda: jaxgrad.rms_norm(X, epsilon=-1), "rms_norm: epsilon must not be negative"),
        (lambda: jaxgrad.rms_norm(X, epsilon="1"), "epsilon must be a real number"),
        (lambda: jaxgrad.rms_norm(X, epsilon=np.nan), "epsilon must be finite"),
        (lambda: jax.jit(lambda e: jaxgrad.rms_norm(X, epsilon=e))(1.0), "epsilon must be static"),
        (lambda: jaxgrad.rms_norm(X * 1j), "x must be real numbers"),
        (lambda: jaxgrad.group_norm(X, 4), "num_groups 4 must divide the 6 channels"),
        (lambda: jaxgrad.group_norm(X, 0), "num_groups must be at least 1"),
        (lambda: jaxgrad.batch_norm(X[0]), "x must have a batch axis and a channel axis"),
        (lambda: jaxgrad.batch_norm(X[:0]), "x must have an element for each channel"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
