"""Which ops get their kernel, as the compiled program shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from jaxgrad._core.rules import XLA_FOLDS_INTO_SUMS
from jaxgrad._dispatch.faults import BARRIERS_HOLD
from tests.optimize.checks import (
    assert_equivalent,
    kernels,
    ours,
    primitives,
    rewritten,
    sum_pool,
)
from tests.support.harness import noise

X, ROW = noise((512, 512)), noise((512,))

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason='a GPU has its own "auto" rule')


def convolved(x):
    return lax.conv(x[None, None], jnp.ones((1, 1, 1, 1)), (1, 1), "VALID")[0, 0]


IN_MEMORY = {
    "the program": lambda x: x,
    "a matrix product": lambda x: x @ x,
    "a convolution": convolved,
    "an FFT": lambda x: jnp.fft.irfft(jnp.fft.rfft(x)),
    "another custom call": lambda x: jaxgrad.flip(x, implementation="kernel"),
    "pooling": lambda x: sum_pool(x, (2, 2), (1, 1), "SAME"),
}


@on_cpu
@pytest.mark.parametrize("multiply", [jnp.multiply, jaxgrad.multiply], ids=["jnp", "jaxgrad"])
@pytest.mark.parametrize("name", IN_MEMORY)
def test_an_op_between_arrays_in_memory_gets_its_kernel(name, multiply):
    around = IN_MEMORY[name]
    f = jaxgrad.optimize(lambda x, y: around(multiply(around(x), jnp.cos(y))))
    assert kernels(f, X, ROW).count("multiply") == 1


FUSED_AWAY = {
    "a product of something computed": lambda ops, x: ops.multiply(jnp.sin(x), x[0]),
    "a product that is computed on": lambda ops, x: ops.multiply(x, x[0]) + 1,
    "a repeat in a product": lambda ops, x: x * ops.repeat(x[:, :16], 32, -1) + 1,
    "a tile in a sum": lambda ops, x: (jnp.sin(ops.tile(x[:32, :32], (16, 16))) * x).sum(),
    "a product with a constant": lambda ops, x: ops.multiply(x @ x, 0.5),
    "a flip": lambda ops, x: ops.flip(x, 0) + x,
}


@pytest.mark.parametrize("ops", [jnp, jaxgrad], ids=["jnp", "jaxgrad"])
@pytest.mark.parametrize("name", FUSED_AWAY)
def test_what_xla_would_fuse_away_is_left_to_it(name, ops):
    optimized = jaxgrad.optimize(lambda x: FUSED_AWAY[name](ops, x))
    builds_the_terms = name == "a tile in a sum" and not XLA_FOLDS_INTO_SUMS
    assert kernels(optimized, X) == (["multiply_grad"] if builds_the_terms else [])
    assert_equivalent(optimized(X), jax.jit(lambda x: FUSED_AWAY[name](jnp, x))(X))


def test_a_small_op_that_is_left_to_xla_keeps_its_equations():
    def f(x):
        return jnp.sin(jnp.repeat(jnp.tile(x * x[0], 2), 2, 0))

    assert primitives(jaxgrad.optimize(f), X[:4, :4]) == ["jit", *primitives(f, jnp.ones((4, 4)))]


@pytest.mark.parametrize(
    ("implementation", "after", "want"), [("xla", lambda y: y, []), ("kernel", jnp.sin, ["expand"])]
)
def test_an_explicit_implementation_stays(implementation, after, want):
    f = jaxgrad.optimize(lambda x: after(jaxgrad.tile(x, 4, implementation=implementation)))
    assert kernels(f, X) == want


def test_a_default_of_xla_leaves_only_pooling_to_rewrite():
    f = jaxgrad.optimize(lambda x: (jnp.tile(x, 2), sum_pool(x, (2, 2), (2, 2))))
    with jaxgrad.default_implementation("xla"):
        assert (ours(f, X), kernels(f, X)) == ([], [])
        assert "reduce_window_sum" not in primitives(f, X)
        assert_equivalent(f(X), (jnp.tile(X, 2), sum_pool(X, (2, 2), (2, 2))))
    assert ours(f, X) == ["tile", "avg_pool"]


LOSSES = {
    "multiply_grad": (lambda x, y: jnp.sin((jnp.cos(x) * y) @ X.T[:, :8] / 64).sum(), [X, ROW]),
    "reduce": (lambda x: (jnp.tile(x, (16, 16)) @ X).max(0).sum(), [X[:32, :32]]),
    "pool_grad": (lambda x: jnp.sin(sum_pool(jnp.cos(x), (3, 3), (2, 2)) / 9).sum(), [X]),
    "segment_sum": (lambda x: jnp.sin(jnp.repeat(x, np.arange(len(X)) % 3, 0)).sum(), [X]),
}


@on_cpu
@pytest.mark.parametrize("kernel", LOSSES)
def test_grad_gets_the_backward_kernel_on_either_side(kernel):
    loss, args = LOSSES[kernel]
    argnums = range(len(args))
    want = jax.jit(jax.grad(loss, argnums))(*args)
    for f in jax.grad(jaxgrad.optimize(loss), argnums), jaxgrad.optimize(jax.grad(loss, argnums)):
        assert kernel in kernels(f, *args)
        assert_equivalent(jax.jit(f)(*args), want)


WRITERS = {
    "at": lambda x, y: x.at[1:].set(y),
    "dynamic_update_slice": lambda x, y: lax.dynamic_update_slice(x, y, (1, 0)),
    "through arithmetic": lambda x, y: x.at[1:].set(jnp.abs(y)),
    "inside checkpoint": jax.checkpoint(lambda x, y: x.at[1:].set(y)),
}
FLIPS = {
    "jnp": jnp.flipud,
    "checkpoint": jax.checkpoint(jnp.flipud),
    "jaxgrad": lambda x: jaxgrad.flip(x, 0),
}


@on_cpu
@pytest.mark.parametrize("flip", FLIPS)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_flip_that_feeds_a_slice_update_is_not_miscompiled(writer, flip):
    @jaxgrad.optimize
    def f(x):
        x = x * 2
        return WRITERS[writer](x, FLIPS[flip](x[1:])).reshape(1, 6, 2)

    x = jnp.arange(12.0).reshape(6, 2)
    assert kernels(f, x) == ([] if BARRIERS_HOLD else ["reverse"])
    assert f(x)[0, :, 0].tolist() == [0, 20, 16, 12, 8, 4]


def test_a_call_that_xla_inlines_is_no_boundary():
    tiled = jax.checkpoint(lambda x: jnp.tile(x, 4))
    assert kernels(jaxgrad.optimize(lambda x: jnp.sin(tiled(x))), X) == []
    assert kernels(jaxgrad.optimize(tiled), X) == ["expand"]


@pytest.mark.parametrize(("rows", "expected"), [(4, []), (512, ["flip"])])
def test_only_a_large_op_gets_its_kernel_inside_a_loop(rows, expected):
    f = jaxgrad.optimize(lambda x: lax.fori_loop(0, 3, lambda _, x: jnp.flip(x), x))
    assert ours(f, X[:rows]) == expected


@pytest.mark.parametrize(("after", "results"), [(lambda dx: dx, 2), (jnp.sin, 1)])
def test_a_gradient_that_xla_would_fuse_stays_out_of_the_call(after, results):
    @jaxgrad.optimize
    def f(dout, x, y):
        dx, dy = jax.vjp(jnp.multiply, x, y)[1](dout)
        return after(dx), dy

    (row,) = jaxgrad.explain(f, X, X, ROW)
    assert (row.op, len(row.results)) == ("multiply_grad", results)


def test_gradients_written_by_hand_share_a_call_too():
    def f(dout, x, y):
        return dout * y, (dout * x).sum(0)

    assert rewritten(f, X, X + 1, ROW, implementation="auto") == ["multiply_grad"]


def test_a_cotangent_that_is_a_broadcast_is_never_built():
    step = jax.grad(lambda x: jnp.tile(x, (16, 16)).sum())
    assert ours(jaxgrad.optimize(step), X[:32, :32]) == []


@on_cpu
def test_the_gradient_of_global_pooling_is_left_to_fuse():
    def loss(x):
        return (jnp.sin(x) * sum_pool(x, (1, 512), (1, 512))).sum()

    for f in jax.grad(jaxgrad.optimize(loss)), jaxgrad.optimize(jax.grad(loss)):
        assert "pool_grad" not in kernels(f, X)
        assert_equivalent(jax.jit(f)(X), jax.grad(loss)(X))
