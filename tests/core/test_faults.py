"""XLA:CPU's miscompilations never reach an op of ours that is left to the default."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from jaxgrad._dispatch import faults
from tests.support.harness import custom_calls, noise

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the faults are the CPU's")

# ---- It can fuse an op into an in-place update of the array that the op still reads

# Each maps n rows of 2 to n rows of 2, and reads rows other than the one that it writes.
MOVERS = {
    "reverse": lambda x: jaxgrad.flip(x, 0),
    "pool": lambda x: jaxgrad.adaptive_avg_pool1d(x[:2], len(x), channels_last=True),
    "mirror": lambda x: jaxgrad.hermitian_complete(x[: len(x) // 2 + 1], len(x), (1, 0)),
    "ragged_expand": lambda x: jaxgrad.repeat(x[:2], np.array([len(x) - 1, 1]), 0),
    "multiply": lambda x: jaxgrad.multiply(x, x[:1]),
}

# The ways to write `move(x[1:])` back, of which `optimize` sees all or only a part.
PROGRAMS = {
    "jit": lambda update, move: jax.jit(lambda x: update(move, x)),
    "optimize": lambda update, move: jaxgrad.optimize(lambda x: update(move, x)),
    "by the caller": lambda update, move: jax.jit(lambda x: update(jaxgrad.optimize(move), x)),
    "in a branch": lambda update, move: jaxgrad.jit(
        lambda x: update(lambda t: lax.cond(True, move, lambda t: t, t), x)
    ),
}

X = np.arange(8, dtype=np.float32).reshape(4, 2)


def update(move, x):
    x = x * 2
    return x.at[1:].set(move(x[1:]) + 1).reshape(1, -1, 2)


def updated(move):
    want = X * 2
    want[1:] = np.asarray(move(want[1:].copy())) + 1
    return want[None]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("kernel", MOVERS)
def test_what_is_written_back_is_right(kernel, program):
    f = PROGRAMS[program](update, MOVERS[kernel])
    np.testing.assert_array_equal(f(X), updated(MOVERS[kernel]))
    lowered = f.lower(X)
    has_barrier = faults.BARRIERS_HOLD and "optimization_barrier" in lowered.as_text()
    assert faults.ARE_FIXED or has_barrier or custom_calls(lowered.compile()) == [kernel]


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("kernel", MOVERS)
def test_so_it_is_on_several_devices(kernel, kind):
    mesh = jax.make_mesh((2,), ("i",), (kind,), devices=jax.devices()[:2])
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P()))
    got = jax.jit(lambda x: update(MOVERS[kernel], x))(x)
    np.testing.assert_array_equal(got, updated(MOVERS[kernel]))


@pytest.mark.parametrize("kernel", MOVERS)
def test_so_it_is_in_an_export_and_around_one(kernel):
    move = MOVERS[kernel]
    whole = jax.export.export(jax.jit(lambda x: update(move, x)))(X)
    part = jax.export.export(jax.jit(move))(X[1:])
    np.testing.assert_array_equal(whole.call(X), updated(move))
    np.testing.assert_array_equal(jax.jit(lambda x: update(part.call, x))(X), updated(move))


def test_so_it_is_for_keys_which_have_no_kernel():
    def f(data):
        keys = jax.random.wrap_key_data(data * 2)
        return jax.random.key_data(keys.at[1:].set(jaxgrad.flip(keys[1:])).reshape(1, -1))

    assert jax.jit(f)(X.astype("u4"))[0, :, 0].tolist() == [0, 12, 8, 4]


def test_the_write_back_shows_without_the_protection(monkeypatch):
    """Where JAX still has it. This is what lets the tests above fail."""
    monkeypatch.setattr(faults, "can_strike", lambda *_: False)
    got = jax.jit(lambda x: update(MOVERS["reverse"], x))(X)[0, :, 0].tolist()
    assert (got == [0, 13, 9, 5]) == faults.ARE_FIXED


# ---- Its threads race where it sums outermost copies and another axis at once

MAP = noise((512, 512))

SUMS = {
    "scaled": lambda xp, x: (xp.tile(x, (2, 1)) * 0.1 + 1e-12).sum(0),
    "whole": lambda xp, x: xp.tile(x, (3, 1, 1)).mean(),
    "squared": lambda xp, x: (xp.tile(x, (2, 1)) * xp.tile(x + 1, (2, 1))).sum(0),
    "dot": lambda xp, x: xp.tile(x, (2, 1)).ravel() @ xp.tile(x, (2, 1)).ravel(),
    "transposed": lambda xp, x: xp.tile(x, (1, 2)).T.sum(0),
    "repeated": lambda xp, x: xp.repeat(x[None], 4, 0).sum((0, 1)),
}


@pytest.mark.parametrize("how", ["direct", "rewritten", "exported"])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_copies_is_right_on_every_call(name, how):
    f = jax.jit(lambda x: SUMS[name](jaxgrad, x))
    if how == "rewritten":
        f = jaxgrad.jit(lambda x: SUMS[name](jnp, x))
    elif how == "exported":
        f = jax.jit(jax.export.export(f)(MAP).call)
    x, want = jnp.asarray(MAP), SUMS[name](np, MAP.astype(np.float64))
    for _ in range(50):
        np.testing.assert_allclose(f(x), want, atol=1e-4 * np.abs(want).max())


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jaxgrad.tile(x, (2, 1)).sum(1),
        lambda x: jaxgrad.repeat(x, 2, 0).sum(),
        lambda x: (jaxgrad.tile(x[:256], (2, 1)) * x).sum(0),
        lambda x: jaxgrad.tile(x[:8, :8], (2, 1)).sum(),
    ],
)
def test_other_sums_of_copies_still_fuse(f):
    text = jax.jit(f).lower(MAP).as_text()
    assert "optimization_barrier" not in text and "custom_call" not in text
