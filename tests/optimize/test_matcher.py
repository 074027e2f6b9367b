"""The matcher, on patterns of its own: one definition finds both passes of a layer.

Each stands in as a function that is marked by a `jit`, with derivatives written by hand.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgrad
from jaxgrad._rewrite import find
from jaxgrad._rewrite.canonical import Graph
from jaxgrad._rewrite.inline import Level
from jaxgrad._rewrite.pattern import Example, Pattern, Phase
from tests.optimize.checks import assert_equivalent, equations
from tests.support.harness import noise

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU takes plain JAX ops"),
]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def our_softmax(axis, policy, x):
    return jax.jit(softmax, static_argnums=0)(axis, x)


def softmax(axis, x):
    return jax.nn.softmax(x, axis)


@functools.partial(jax.jit, static_argnums=0)
def softmax_grad(axis, x, dy):
    y = softmax(axis, x)
    return y * (dy - (y * dy).sum(axis, keepdims=True))


our_softmax.defvjp(
    lambda axis, policy, x: (our_softmax(axis, policy, x), x),
    lambda axis, policy, x, dy: (softmax_grad(axis, x, dy),),
)


def read_softmax(m):
    return -1, m.shape(0)


class Norm(NamedTuple):
    epsilon: float


def layer_norm(spec, x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + spec.epsilon) * scale + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def our_layer_norm(spec, policy, *arrays):
    return jax.jit(layer_norm, static_argnums=0)(spec, *arrays)


@functools.partial(jax.jit, static_argnums=0)
def layer_norm_grad(spec, x, scale, dy):
    rstd, rows = lax.rsqrt(x.var(-1, keepdims=True) + spec.epsilon), tuple(range(x.ndim - 1))
    unit, g = (x - x.mean(-1, keepdims=True)) * rstd, dy * scale
    dx = rstd * (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True))
    return dx, (dy * unit).sum(rows), dy.sum(rows)


our_layer_norm.defvjp(
    lambda spec, policy, *arrays: (our_layer_norm(spec, policy, *arrays), arrays[:2]),
    lambda spec, policy, kept, dy: layer_norm_grad(spec, *kept, dy),
)


def read_layer_norm(m):
    [epsilon] = (x.constant for x in m["rsqrt"].given[0].given if x.constant is not None)
    shape = m["integer_pow"].shape
    return Norm(epsilon), shape, shape[-1:], shape[-1:]


SOFTMAX = Pattern(
    read_softmax,
    softmax,
    our_softmax,
    [Example(1, [(2, 3)], wrt) for wrt in (0, None)],
    {"exp": None, "custom_jvp_call": None},
    Phase.FUSED,
)
LAYER_NORM = Pattern(
    read_layer_norm,
    layer_norm,
    our_layer_norm,
    [Example(Norm(0.5), [(2, 3), (3,), (3,)], wrt) for wrt in (0, 1, None)],
    {"rsqrt": "layer_norm"},
    Phase.FUSED,
    together=(0, 1, 2),
)


@pytest.fixture(autouse=True)
def with_the_layers(monkeypatch):
    monkeypatch.setattr(find, "PATTERNS", [SOFTMAX, LAYER_NORM])
    monkeypatch.setattr(find, "LAYERS", [])


def found(f, *args):
    """The name and the number of results of what stands in, once the values are checked."""
    ours = jaxgrad.jit(lambda *args: f(*args))
    assert_equivalent(ours(*args), jax.jit(f)(*args))
    calls = [e for e in equations(ours.trace(*args).jaxpr.jaxpr) if e.primitive.name == "rewritten"]
    marks = {"softmax", "softmax_grad", "layer_norm", "layer_norm_grad"}

    def name(call):
        return next(
            n for e in equations(call.params["ours"]) if (n := e.params.get("name")) in marks
        )

    return [(name(call), len(call.outvars)) for call in calls]


def norm(x, scale, bias, epsilon=1e-5, axis=-1):
    centred = x - x.mean(axis, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axis, keepdims=True) + epsilon) * scale + bias


def block(x, scale, bias, w, norm=norm):
    h = norm(x, scale, bias)
    return x + jax.nn.softmax(h @ w @ h.mT) @ h


X, SCALE, BIAS, W = noise((2, 5, 8)), noise((8,), seed=1), noise((8,), seed=2), noise((8, 8)) / 4
FORWARD = [("layer_norm", 1), ("softmax", 1)]


def step(f, argnums=(0, 1, 2, 3)):
    return jax.value_and_grad(lambda *args: jnp.sin(f(*args)).sum(), argnums)


def test_both_are_found_in_a_residual_block():
    assert found(block, X, SCALE, BIAS, W) == FORWARD


@pytest.mark.parametrize(("argnums", "results"), [((0, 1, 2, 3), 3), ((0,), 1), ((1, 2), 2)])
def test_their_gradients_are_found_too(argnums, results):
    backward = [("softmax_grad", 1), ("layer_norm_grad", results)]
    assert found(step(block, argnums), X, SCALE, BIAS, W) == FORWARD + backward


def test_nothing_is_left_of_two_blocks_in_a_row():
    f, args = step(lambda x, *rest: block(block(x, *rest), *rest)), (X, SCALE, BIAS, W)
    assert len(found(f, *args)) == 8
    left = {eqn.primitive.name for eqn in jaxgrad.jit(f).trace(*args).jaxpr.eqns}
    assert not left & {"exp", "rsqrt", "reduce_max", "integer_pow", "div"}


def commuted(x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    return bias + scale * (lax.rsqrt(1e-3 + (centred**2).mean(-1, keepdims=True)) * centred)


def with_other_unit_axes(x, scale, bias):
    centred = x - x.mean(-1)[..., None]
    return centred * lax.rsqrt((centred**2).mean(-1) + 1e-5)[..., None] * scale[None] + bias


def centred_twice(x, scale, bias):
    variance = ((x - x.mean(-1, keepdims=True)) ** 2).mean(-1, keepdims=True)
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(variance + 1e-5) * scale + bias


def broadcast_by_hand(x, scale, bias):
    return norm(x, *(jnp.broadcast_to(y, x.shape) for y in (scale, bias)))


@pytest.mark.parametrize("f", [commuted, with_other_unit_axes, centred_twice, broadcast_by_hand])
def test_other_spellings_are_the_same_layer(f):
    assert found(f, X, SCALE, BIAS) == found(jax.vmap(f, (0, None, None)), X, SCALE, BIAS)
    assert found(jax.named_scope("not_a_norm")(f), X, SCALE, BIAS) == [("layer_norm", 1)]


def unbiased(x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).sum(-1, keepdims=True) / 7 + 1e-5) * scale + bias


def of_another_array(x, scale, bias):
    variance = ((x[::-1] - x.mean(-1, keepdims=True)) ** 2).mean(-1, keepdims=True)
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(variance + 1e-5) * scale + bias


def with_its_mean(x, scale, bias):
    return norm(x, scale, bias), x.mean(-1, keepdims=True)


LOOKALIKES = {
    "another axis": functools.partial(norm, axis=1),
    "another divisor": unbiased,
    "another array": of_another_array,
    "a scale for each row": lambda x, scale, bias: norm(x, scale[:, None], bias),
    "a mean that is read": with_its_mean,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_it_is_left_alone(name):
    f = jax.named_scope("layer_norm")(LOOKALIKES[name])
    assert found(f, noise((2, 8, 8)), SCALE, BIAS) == []


def test_the_matcher_says_what_differs():
    pattern = Pattern(**vars(LAYER_NORM) | {"needs": {"add": "layer_norm"}})
    find.PATTERNS[:] = [pattern]
    graph = Graph(Level(jax.make_jaxpr(unbiased)(X, SCALE, BIAS).jaxpr).flat)
    [(name, miss)] = find.Candidates(graph, "auto").misses.values()
    assert name == "layer_norm" and miss.reason.endswith("in its constant")
