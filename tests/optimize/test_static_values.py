"""What `optimize` holds static, and the mistakes that this invites."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from tests.optimize.checks import sum_pool
from tests.support.harness import custom_calls, noise

X = jnp.asarray(noise((64, 48)))


@jaxgrad.optimize
def smooth(x, width):
    return sum_pool(x, (1, width), (1, 1))


def test_it_lowers_and_pickles():
    compiled = smooth.lower(X, 3).compile()
    assert custom_calls(compiled) == ["pool"]
    np.testing.assert_array_equal(compiled(X, 3), smooth(X, 3))
    with pytest.raises(TypeError, match="static arguments differ"):
        compiled(X, 4)
    assert pickle.loads(pickle.dumps(smooth)) is smooth


def test_numpy_scalars_are_traced_unless_their_value_is_needed():
    seen = []
    step = jaxgrad.optimize(lambda x, rate: seen.append(1) or x * rate)
    for rate in np.linspace(0.1, 0.5, 5, dtype=np.float32):
        np.testing.assert_array_equal(step(X, rate), X * rate)
    assert len(seen) == 1
    assert [smooth(X, np.int64(n)).shape[1] for n in (2, 9)] == [47, 40]


def test_a_leaf_that_keeps_recompiling_is_named_once():
    step = jaxgrad.optimize(lambda state: state["w"] * state["step"])
    with pytest.warns(RuntimeWarning, match=r"args\[0\]\['step'\].*jaxgrad\.jit") as caught:
        for count in range(6):
            step({"w": X, "step": count})
    assert len(caught) == 1


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    value: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize("values", [(1, True), (2, 2.0), (0.0, -0.0), (0j, -0j)], ids=str)
@pytest.mark.parametrize(
    "wrap", [lambda v: v, Config, Module, lambda v: {v: X}, lambda v: Config((v,))]
)
def test_equal_values_that_differ_are_compiled_apart(values, wrap):
    describe = jaxgrad.optimize(lambda given: str(jax.tree.map(np.shape, given)) + repr(given)[:20])
    assert len({describe(wrap(value)) for value in values}) == 2


def test_no_tracer_leaks_through_a_result_that_is_no_pytree():
    for wrap in (Config, lambda loss: lambda: loss):
        with pytest.raises(TypeError, match="holds traced arrays"):
            jaxgrad.optimize(lambda x, wrap=wrap: wrap(x.sum()))(X)
    assert jaxgrad.optimize(lambda x: Config(x.shape))(X) == Config((64, 48))


def test_a_lost_update_to_an_nnx_parameter_or_optimizer_is_an_error():
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")
    norm = nnx.BatchNorm(48, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(norm, optax.adam(0.1), wrt=nnx.Param)

    def step(norm, optimizer):
        optimizer.update(norm, nnx.grad(lambda norm: norm(X).sum())(norm))
        return norm, optimizer

    def replace(norm):
        norm.scale = nnx.Param(norm.scale[...] * 2)

    for kept, lost in ((1, r"args\[0\].*bias"), (0, r"args\[1\]")):
        with pytest.raises(ValueError, match=f"updates a copy of {lost}"):
            jaxgrad.optimize(lambda *args, kept=kept: step(*args)[kept])(norm, optimizer)
    with pytest.raises(ValueError, match=r"updates a copy of args\[0\].*scale"):
        jaxgrad.optimize(replace)(norm)
    assert jaxgrad.optimize(step)(norm, optimizer)[0].bias[...].all()


def test_lost_nnx_statistics_warn():
    nnx = pytest.importorskip("flax.nnx")
    norm = nnx.BatchNorm(48, rngs=nnx.Rngs(0))
    with pytest.warns(RuntimeWarning, match=r"updates a copy of args\[0\].*mean"):
        jaxgrad.optimize(lambda norm, x: norm(x))(norm, X)
    _, updated = jaxgrad.optimize(lambda norm, x: (norm(x), norm))(norm, X)
    assert updated.mean[...].any()
