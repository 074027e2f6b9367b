"""`softmax_cross_entropy`, and the exponential that it shares with attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from jaxgrad.ops.cross_entropy.primitives import ExpSums, exp_sums_grad_p
from jaxgrad.ops.primitive import bind
from tests.support.harness import dtype_name, kernels_only, noise, on_the_cpu, wide
from tests.support.layers import check_both_passes

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has these kernels"),
]

loss = jaxgrad.softmax_cross_entropy


def with_classes(x, ids, axis=-1):
    def plain(x):
        chosen = jnp.take_along_axis(x, jnp.expand_dims(ids, axis), axis).squeeze(axis)
        return jax.nn.logsumexp(x, axis) - chosen

    return lambda x: loss(x, ids, axis=axis), plain, (x,)


def with_weights(x, labels, axis=-1):
    def plain(x, labels):
        return -(labels * jax.nn.log_softmax(x, axis)).sum(axis)

    return partial(loss, axis=axis), plain, (x, labels)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=dtype_name)
@on_the_cpu
def test_values_and_gradients(run, dtype):
    rising = (noise((3, 5000)) + np.linspace(0, 30, 5000)).astype(dtype)
    calls = [
        with_classes(rising, np.array([0, 2048, 4999])),
        with_classes(noise((300, 517), dtype), np.arange(300, dtype=np.uint16)),
        with_classes(noise((2, 7, 3), dtype), np.int8([[0, -1, 6], [7, -8, 3]]), 1),
        with_weights(rising, abs(noise((3, 5000), dtype, 1))),
        with_weights(noise((2, 7, 3), dtype), noise((2, 7, 3), dtype, 1), (0, 2)),
    ]
    check_both_passes(run, "exp_sums", calls)


@on_the_cpu
def test_logits_that_are_huge_or_not_finite(run):
    x = noise((5, 3000))
    x[0] += 1e4
    x[1, :2500], x[2, 7], x[3] = -np.inf, np.nan, -np.inf
    check_both_passes(run, "exp_sums", [with_classes(x, np.full(5, 2999))])


@kernels_only
def test_the_exponential_is_within_two_ulp(run):
    x = np.linspace(-87, 88, 1_000_003, dtype=np.float32)[None]
    exact, one = np.exp(wide(x)), np.ones((1, 1), np.float32)

    def exp(x):
        return bind(exp_sums_grad_p, ExpSums(2), "kernel", one, 0 * one, x)[0]

    for got in run(exp, x, calls=["exp_sums_grad"]):
        assert (np.abs(got - exact) / np.spacing(exact.astype(np.float32))).max() < 2


def test_integer_one_hot_labels_are_weights():
    x = noise((3, 3))
    np.testing.assert_allclose(loss(x, np.eye(3, dtype=int)), loss(x, np.arange(3)), rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "axis", "message"),
    [
        (np.ones(2), -1, r"labels must be integers of shape \(2,\) or weights of shape \(2, 3\)"),
        (np.ones(3, int), -1, "labels must be integers of shape"),
        ([0, 1], -1, "labels must be an array"),
        (np.ones(2, int), 2, "axis 2 is out of bounds"),
        (np.ones(2, int), (), "logits .* must have a class along axis"),
    ],
)
def test_a_bad_argument_is_named(labels, axis, message):
    with pytest.raises((TypeError, ValueError), match=f"softmax_cross_entropy: {message}"):
        loss(np.ones((2, 3)), labels, axis=axis)
