"""Where no kernel runs, a rewritten program is the one that was written."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import jet
from jax.sharding import AxisType, NamedSharding

import jaxgrad
from jaxgrad._base import internals
from tests.optimize.checks import assert_equivalent, kernels, ours, sum_pool
from tests.support.harness import custom_calls, noise, with_vjp

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU's rules")

X = noise((4, 16, 16, 8))


def maxima(x, window):
    return lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")


def depthwise(x):
    w = jnp.cos(jnp.arange(72.0)).reshape(3, 3, 1, 8)
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 8)


def smooth(x):
    return sum_pool(x, (1, 3, 3, 1), (1,) * 4, "SAME") / 9


LAYERS = {
    "a global maximum": lambda x: maxima(x, (1, 16, 16, 1)),
    "max pooling": lambda x: maxima(x, (1, 2, 2, 1)),
    "average pooling": smooth,
    "a convolution": depthwise,
    "a resize": lambda x: jax.image.resize(x, (4, 24, 24, 8), "linear"),
}


def step(layer):
    return jax.value_and_grad(lambda x: jnp.sin(layer(x)).sum())


def instructions(program):
    return Counter(re.findall(r" = (\S+ [a-z-]+)\(", program.as_text()))


# Each pass of a resize works out its own matrices, which XLA may then shard otherwise.
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "a resize"])
def test_under_a_sharding_that_it_would_gather_xla_gets_the_same_instructions(name):
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    f, x = step(LAYERS[name]), jax.device_put(X, NamedSharding(mesh, jax.P(None, "rows")))
    assert kernels(jaxgrad.jit(f), X)
    want = instructions(jax.jit(f).lower(x).compile())
    assert instructions(jaxgrad.jit(f).lower(x).compile()) == want
    with jaxgrad.enable(keep_memory=False):
        assert instructions(jax.jit(f).lower(x).compile()) == want


@pytest.mark.parametrize("name", LAYERS)
def test_for_another_platform_it_lowers_to_the_same_ops(name):
    def ops(jit):
        text = jit(step(LAYERS[name])).trace(X).lower(lowering_platforms=("tpu",)).as_text()
        return set(re.findall(r"stablehlo\.(\w+)", text))

    assert ops(jaxgrad.jit) == ops(jax.jit)


@pytest.mark.parametrize("name", LAYERS)
def test_under_enable_an_op_carries_its_route(name, monkeypatch):
    f = step(LAYERS[name])
    want = kernels(jaxgrad.jit(f), X)
    monkeypatch.setattr(internals, "being_lowered", pytest.fail)
    with jaxgrad.enable(keep_memory=False):
        assert kernels(f, X) == kernels(jaxgrad.jit(f), X) == want


def test_an_outer_rewrite_decides_an_inner_one_anew():
    inner, x = jaxgrad.jit(jnp.flip), noise((512, 512))
    assert kernels(inner, x) == ["reverse"]
    assert ours(jaxgrad.jit(lambda x: jnp.sin(inner(x))), x) == []


def test_what_would_gain_only_backward_runs_as_written():
    def f(x, gain):
        return jnp.sin(jnp.cos(x) * gain)

    args = noise((512, 512)), noise((512,))
    assert ours(jaxgrad.jit(f), *args) == ["multiply"]
    got, want = (instructions(jit(f).lower(*args).compile()) for jit in (jaxgrad.jit, jax.jit))
    assert got == want


def in_a_tangent_rule(f):
    g = jax.custom_jvp(jnp.sin)
    g.defjvp(lambda primals, tangents: (g(*primals), f(*tangents)))
    return jax.grad(lambda x: jnp.sin(jax.checkpoint(g)(x)).sum())


TRANSFORMATIONS = {
    "linear_transpose": lambda f: lambda x: jax.linear_transpose(f, x)(x),
    "a tangent rule": in_a_tangent_rule,
    "vjp": lambda f: lambda x: with_vjp(f)(x, x),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_sees_our_ops(name):
    f, want = (TRANSFORMATIONS[name](jit(smooth)) for jit in (jaxgrad.jit, jax.jit))
    assert "pool_grad" in kernels(f, X)
    assert_equivalent(jax.jit(f)(X), jax.jit(want)(X))


def test_jet_sees_them_too():
    y, [term] = jet.jet(jaxgrad.jit(smooth), (jnp.asarray(X),), ([jnp.cos(X)],))
    assert_equivalent((y, term), (smooth(X), smooth(jnp.cos(X))))


@pytest.mark.parametrize("name", LAYERS)
def test_under_pmap_each_device_runs_the_kernels_of_one(name):
    f, x = step(LAYERS[name]), np.stack([X, X[::-1]])
    mapped, want = jax.pmap(f, devices=jax.devices("cpu")[:2]), kernels(jaxgrad.jit(f), X)
    plain = jax.device_get(mapped(x))
    with jaxgrad.enable(keep_memory=False):
        assert sorted(custom_calls(mapped.lower(x).compile())) == want
        assert_equivalent(jax.device_get(mapped(x)), plain)
