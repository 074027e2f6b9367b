"""`jaxgrad.jit` does what `jax.jit` does. Most tests run on both, and so say what that is."""

import functools
import gc
import inspect
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from jaxgrad._rewrite import find
from jaxgrad._rewrite.pattern import PATTERNS, Example, Pattern
from tests.optimize.checks import assert_equivalent, ours, sum_pool
from tests.support.harness import custom_calls, noise

X = jnp.asarray(noise((64, 48)))

both = pytest.mark.parametrize("jit", [jax.jit, jaxgrad.jit], ids=["jax", "jaxgrad"])


def smooth(x, width=3, *, gain=1.0):
    """A moving sum."""
    return sum_pool(x, (1, width), (1, 1)) * gain


def test_it_runs_the_kernels_through_each_of_jaxs_stages():
    f = jaxgrad.jit(smooth, static_argnames="width")
    want = jax.jit(smooth, static_argnames="width")(X, 5, gain=2.0)
    compiled = f.trace(X, 5, gain=2.0).lower().compile()
    assert custom_calls(compiled) == custom_calls(f.lower(X, width=5).compile()) == ["pool"]
    assert_equivalent([f(X, 5, gain=2.0), compiled(X, gain=2.0)], [want, want])
    assert f.eval_shape(X, 5).shape == want.shape


def test_it_has_the_functions_name_and_signature():
    f = jaxgrad.jit(static_argnums=1)(smooth)
    assert (f.__name__, f.__doc__, f.__wrapped__) == ("smooth", "A moving sum.", smooth)
    assert inspect.signature(f) == inspect.signature(smooth)
    assert "@jit_smooth" in f.lower(X, 2).as_text()


@both
def test_it_traces_as_often(jit):
    seen = []

    def f(x, rate, mode):
        seen.append((jax.typeof(rate).weak_type, mode))
        return smooth(x) * rate

    for rate, mode in [(0.1, "a"), (0.2, "a"), (np.float32(0.2), "a"), (0.3, "b"), (0.4, "a")]:
        jit(f, static_argnames="mode")(X, rate, mode)
    assert seen == [(True, "a"), (False, "a"), (True, "b")]
    jitted = jit(f, static_argnames="mode")
    jitted.clear_cache()
    jitted(X, 0.1, "a")
    assert len(seen) == 4


@both
def test_weak_types_and_results_that_are_not_traced(jit):
    y, number, nothing = jit(lambda a: (a * 2, 3, None))(1.5)
    assert (jax.typeof(y).weak_type, int(number), nothing) == (True, 3, None)


@both
def test_donation(jit):
    x = X + 0
    jit(lambda x, y: jnp.flip(y) + x, donate_argnames="x")(x, X)
    assert x.is_deleted()


@both
def test_shardings(jit):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    rows = jax.NamedSharding(mesh, jax.P("i"))
    y = jit(smooth, in_shardings=rows, out_shardings=rows)(np.asarray(X))
    assert y.sharding == rows
    np.testing.assert_allclose(y, smooth(X), atol=1e-5)


@pytest.mark.parametrize(
    ("f", "args", "options"),
    [
        (lambda x, flag: x if flag else -x, (X, True), {}),
        (lambda x: "text", (X,), {}),
        (smooth, ("text",), {}),
        (smooth, (X, [3]), {"static_argnums": 1}),
        (smooth, (X,), {"static_argnames": "missing"}),
        (smooth, (X,), {"donate_argnums": 7}),
    ],
)
def test_the_same_errors(f, args, options):
    errors = []
    for jit in (jax.jit, jaxgrad.jit):
        with pytest.raises((TypeError, ValueError)) as caught:
            jit(f, **options)(*args)
        errors.append((caught.type, "argument flag" in str(caught.value)))
    assert errors[0] == errors[1]


@both
def test_methods(jit):
    class Layer:
        gain = 2.0

        @functools.partial(jit, static_argnums=0)
        def apply(self, x):
            return smooth(x, gain=self.gain)

        def plain(self, x):
            return smooth(x, gain=self.gain)

    assert_equivalent([Layer().apply(X), jit(Layer().plain)(X)], [smooth(X, gain=2.0)] * 2)


def test_it_pickles_where_jaxs_does():
    copy = pickle.loads(
        pytest.importorskip("cloudpickle").dumps(jaxgrad.jit(smooth, static_argnums=1))
    )
    assert ours(copy, X, 4) == ["avg_pool"]
    assert_equivalent(copy(X, 4), smooth(X, 4))


@both
def test_it_keeps_no_function_alive(jit):
    def f(x):
        return x + 1

    jit(f)(X)
    reference = weakref.ref(f)
    del f
    gc.collect()
    assert reference() is None


@both
def test_effects_and_references(jit):
    seen, total = [], jax.new_ref(jnp.zeros((64, 46)))

    @jit
    def f(x):
        jax.debug.callback(lambda: seen.append(1))
        total[...] += smooth(x)

    f(X), f(X), jax.effects_barrier()
    assert seen == [1, 1]
    assert_equivalent(total[...], 2 * smooth(X))


def test_a_rewritten_program_gets_the_same_ops_again():
    step = jaxgrad.jit(jax.value_and_grad(lambda x: (smooth(x) ** 2).sum()))
    assert ours(step, X) == ours(jaxgrad.jit(step), X) == ["avg_pool", "avg_pool_grad"]


def test_a_failing_pattern_warns_once_and_spares_only_its_op(monkeypatch):
    def broken(match):
        raise KeyError("planted")

    sines = Pattern(broken, lambda _, x: jnp.sin(x), None, [Example(None, [(2,)])], {"sin": None})
    monkeypatch.setattr(find, "_reported", set())
    monkeypatch.setattr(find, "PATTERNS", [*PATTERNS, sines])
    with pytest.warns(RuntimeWarning, match="pattern broken failed with KeyError") as caught:
        f = jaxgrad.jit(lambda x: jnp.sin(smooth(jnp.sin(x))))
        assert_equivalent(f(X), jnp.sin(smooth(jnp.sin(X))))
    assert len(caught) == 1
    assert ours(f, X) == ["avg_pool"]


def test_a_bad_function_is_named():
    with pytest.raises(TypeError, match="jit: fun must be a function"):
        jaxgrad.jit(X)


@both
def test_a_step_may_update_and_return_its_nnx_arguments(jit):
    nnx = pytest.importorskip("flax.nnx")

    def step(norm, *, x):
        return norm(x), norm

    _, norm = jit(step)(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), x=jnp.ones((4, 3)))
    np.testing.assert_allclose(norm.mean[...], 0.01, rtol=1e-4)


@pytest.mark.parametrize("jit", [jax.jit, jaxgrad.jit, jaxgrad.optimize])
def test_no_tracer_leaks(jit):
    with jax.checking_leaks():
        assert_equivalent(jit(lambda x: {"y": smooth(x), "x": x})(X), {"y": smooth(X), "x": X})


@pytest.mark.parametrize("conv", [jax.lax.conv_general_dilated, jaxgrad.conv_general_dilated])
@pytest.mark.parametrize("taps", [1, 2])
def test_x64_may_be_on_for_a_part_of_the_function(conv, taps):
    def f(conv, x):
        with jax.enable_x64(True):
            x = x.astype("float64").reshape(4, 4, 4, 48) + 2.0**-40
            return (conv(x, jnp.ones((4, 4, 1, taps)), (1, 1), "VALID") % 1 * 2.0**40).astype("f4")

    got = jaxgrad.jit(f, static_argnums=0)(conv, X.round())
    np.testing.assert_array_equal(got, np.full(got.shape, 4 * taps))


@pytest.mark.parametrize("precision", ["TF32_TF32_F32", "BF16_BF16_F32_X3", "F16_F16_F16", "high"])
def test_a_convolution_that_becomes_a_product_takes_any_default_precision(precision):
    def step(x, w):
        return jax.value_and_grad(lambda *a: jax.lax.conv(*a, (1, 1), "SAME").std(), (0, 1))(x, w)

    args = noise((2, 16, 8, 8)), noise((32, 16, 1, 1))
    with jax.default_matmul_precision(precision):
        assert "conv" in ours(jaxgrad.jit(step), *args)
        assert_equivalent(jaxgrad.jit(step)(*args), jax.jit(step)(*args))
