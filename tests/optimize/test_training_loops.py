"""Real libraries' loops reach the same weights with jaxgrad, compile as often, and run kernels."""

import collections
import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from jaxgrad._dispatch import lowering
from tests.support.harness import noise

optax = pytest.importorskip("optax")

IMAGES, LABELS, STEPS = noise((8, 12, 12, 3)), np.arange(8) % 4, 5


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def linen_loop(jit):
    nn = pytest.importorskip("flax.linen")
    train_state = pytest.importorskip("flax.training.train_state")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.avg_pool(nn.relu(nn.Conv(8, (3, 3))(x)), (3, 3), (2, 2))
            return nn.Dense(4)(x.reshape(8, -1))

    @jit(donate_argnums=0)
    def step(state, x):
        gradients = jax.grad(lambda p: cross_entropy(state.apply_fn(p, x)))(state.params)
        return state.apply_gradients(grads=gradients)

    params = jax.jit(Net().init)(jax.random.key(0), IMAGES)
    state = train_state.TrainState.create(apply_fn=Net().apply, params=params, tx=optax.sgd(0.1))
    for _ in range(STEPS):
        state = step(state, IMAGES)
    return state.params


def nnx_loop(_):
    nnx = pytest.importorskip("flax.nnx")

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.norm = nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.drop, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(200, 4, rngs=rngs)

        def __call__(self, x):
            x = nnx.avg_pool(nnx.relu(self.norm(self.conv(x))), (3, 3), (2, 2))
            return self.head(self.drop(x).reshape(8, -1))

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(x)))(model))

    model = nnx.jit(lambda: Net(nnx.Rngs(0)))()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(STEPS):
        step(model, optimizer, IMAGES)
    return nnx.state(model, (nnx.Param, nnx.BatchStat))


def equinox_loop(_):
    eqx = pytest.importorskip("equinox")
    keys, nn = jax.random.split(jax.random.key(0)), eqx.nn
    layers = [nn.Conv2d(3, 8, 3, key=keys[0]), nn.Lambda(jnp.tanh), nn.AvgPool2d(3, 2)]
    model = nn.Sequential([*layers, nn.Lambda(jnp.ravel), nn.Linear(128, 4, key=keys[1])])

    @eqx.filter_jit
    def step(model, x):
        gradients = eqx.filter_grad(lambda model: cross_entropy(jax.vmap(model)(x)))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients))

    for _ in range(STEPS):
        model = step(model, IMAGES.transpose(0, 3, 1, 2))
    return eqx.filter(model, eqx.is_array)


def keras_fit(_):
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    nn = keras.layers
    layers = [nn.Conv2D(8, 3, activation="relu"), nn.AveragePooling2D(3, 2), nn.Flatten()]
    model = keras.Sequential([keras.Input((12, 12, 3)), *layers, nn.Dense(4)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(IMAGES, LABELS, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return model.get_weights(), model.predict(IMAGES, verbose=0)


def observed(loop, jit, context):
    """The weights, how often each training step was compiled, and the ops that got kernels."""
    compiles = collections.Counter()

    def note(event, seconds, fun_name="", **_):
        compiles[fun_name] += event.endswith("backend_compile_duration") and "step" in fun_name

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with context(), lowering.recording() as record:
            weights = jax.tree.leaves(loop(jit))
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    kernels = {key[0] for key, routes in record.items() if any(route.call for route in routes)}
    return weights, +compiles, kernels


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The libraries' own.
@pytest.mark.parametrize("loop", [linen_loop, nnx_loop, equinox_loop, keras_fit])
def test_a_loop_trains_alike(loop):
    want, compiles, kernels = observed(loop, jax.jit, contextlib.nullcontext)
    assert compiles
    assert not kernels
    line = (jaxgrad.jit, contextlib.nullcontext) if loop is linen_loop else (None, jaxgrad.enable)
    got, our_compiles, kernels = observed(loop, *line)
    assert our_compiles == compiles
    assert kernels >= {"avg_pool", "avg_pool_grad"}
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
