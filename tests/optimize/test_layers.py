"""A convolution's bias, residual and ReLU, and its bias's gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from jaxgrad.ops.epilogue import Epilogue
from tests.optimize.checks import assert_equivalent, equations, rewritten
from tests.support.harness import noise, with_vjp

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these rewrites are for the CPU"),
]

SIDE = 12  # As many as the channels, so that a shape cannot tell a bias from a row.
ARGS = X, W, B = noise((2, SIDE, SIDE, SIDE)), noise((3, 3, SIDE, SIDE)) / 8, noise((SIDE,))


def conv(x, w):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout)


def epilogues(f, *args):
    """Those of its convolutions, once its results are checked."""
    assert_equivalent(jaxgrad.jit(f)(*args), jax.jit(f)(*args))
    found = equations(jax.make_jaxpr(jaxgrad.jit(f))(*args).jaxpr)
    return [eqn.params["spec"].epilogue for eqn in found if eqn.primitive.name == "jaxgrad_conv"]


@jax.custom_jvp
def straight_through(x):
    return jnp.maximum(x, 0)


straight_through.defjvps(lambda dx, y, x: dx)


def used_again(x, w, b):
    y = conv(x, w) + b
    return jax.nn.relu(y), y


LAYERS = {
    "a block": (lambda x, w, b: jax.nn.relu(b + conv(x, w) + x), Epilogue(True, True, "relu")),
    "a maximum": (lambda x, w, b: jnp.maximum(0, conv(x, w)), Epilogue(activation="max")),
    "a bias along a row": (lambda x, w, b: conv(x, w) + b[:, None], Epilogue()),
    "a residual that XLA fuses": (lambda x, w, b: conv(x, w) + jnp.tanh(x), Epilogue()),
    "itself twice": (lambda x, w, b: (y := conv(x, w)) + y, Epilogue()),
    "a bias after the ReLU": (
        lambda x, w, b: jax.nn.relu(conv(x, w)) + b,
        Epilogue(activation="relu"),
    ),
    "a maximum with one": (lambda x, w, b: jnp.maximum(conv(x, w) + b, 1), Epilogue(True)),
    "another derivative": (lambda x, w, b: straight_through(conv(x, w) + b), Epilogue(True)),
    "a broadcast mask": (
        lambda x, w, b: (jax.nn.relu(y := conv(x[:1], w)), y > jnp.zeros_like(x)),
        Epilogue(),
    ),
    "used again": (used_again, Epilogue(True)),
    "another comparison": (lambda x, w, b: (jax.nn.relu(y := conv(x, w)), y < 0), Epilogue()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_only_what_the_kernel_computes_is_absorbed(name):
    f, wanted = LAYERS[name]
    assert epilogues(f, *ARGS) == [wanted]


@pytest.mark.parametrize(
    ("first", "groups", "channels", "side"),
    [(False, 1, 40, 12), (True, 1, 40, 12), (False, 40, 40, 9), (True, 9, 9, 40)],
    ids=["minimal filtering", "channels first", "lanes of groups", "lanes of tiles"],
)
def test_a_training_step_has_its_mask_and_its_bias_gradient_from_the_kernels(
    first, groups, channels, side
):
    def f(x, w, b):
        layout = None if first else ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups)
        return jax.nn.relu(y + (b[:, None, None] if first else b) + x)

    maps, taps = (3, side, side, channels), (3, 3, channels // groups, channels)
    shapes = (np.take(maps, [0, 3, 1, 2]), taps[::-1]) if first else (maps, taps)
    args = [noise(tuple(shape)) / 4 for shape in (shapes[0], *shapes, (channels,))]
    assert "conv_filter_and_bias_grad" in rewritten(with_vjp(f), *args, implementation="auto")
    wanted = [Epilogue(True, True, "relu"), Epilogue(residual=groups == 1)]
    assert epilogues(with_vjp(f), *args) == wanted


def test_a_sum_over_other_axes_is_no_bias_gradient():
    f = with_vjp(lambda x, w, b: conv(x, w) + b[:, None])
    assert "conv_filter_grad" in rewritten(f, X, *ARGS, implementation="auto")


def test_a_relu_keeps_a_nan():
    x, f = X.copy(), LAYERS["a block"][0]
    x[0, 3, 4, 5] = np.nan
    np.testing.assert_array_equal(*(np.isnan(jit(f)(x, W, B)) for jit in (jaxgrad.jit, jax.jit)))


@pytest.mark.parametrize("name", ["a block", "a maximum"])
def test_a_later_gradient_has_the_programs_own_slope_at_zero(name):
    f, args = LAYERS[name][0], (X, 0 * X, W, 0 * B)
    assert_equivalent(*(jax.jit(with_vjp(g))(*args) for g in (jaxgrad.jit(f), f)))


def test_a_fused_step_may_be_batched_and_differentiated():
    def transformed(step):
        return jax.jit(jax.vmap(lambda b: jax.jvp(step, (X, X, W, b), (X, X, W, b))))

    step, biases = with_vjp(LAYERS["a block"][0]), noise((2, SIDE))
    assert_equivalent(*(transformed(f)(biases) for f in (jaxgrad.jit(step), step)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_fused_step_may_be_sharded_by_its_batch(kind):
    step, kinds = with_vjp(LAYERS["a block"][0]), (getattr(jax.sharding.AxisType, kind),)
    want = jax.jit(step)(X, *ARGS)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), kinds, devices=jax.devices("cpu")[:2])):
        x, w, b = jax.device_put(ARGS, (jax.P("d"), jax.P(), jax.P()))
        program = jaxgrad.jit(step).lower(x, x, w, b).compile()
        got = jax.device_get(program(x, x, w, b))
    assert "conv_filter_and_bias_grad" in program.as_text()
    assert_equivalent(got, jax.device_get(want))
