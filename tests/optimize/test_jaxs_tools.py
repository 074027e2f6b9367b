"""JAX's checks, policies and hints see a rewritten program as they see the one that was written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxgrad
from tests.optimize.checks import assert_equivalent, ours, sum_pool
from tests.support.harness import noise

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, W = noise((2, 8, 8, 16)), noise((3, 3, 1, 16))


@pytest.fixture(autouse=True)
def every_candidate():
    with jaxgrad.default_implementation("kernel"):
        yield


def test_a_reused_key_is_found():
    f, key = jaxgrad.jit(lambda k: jax.random.bernoulli(k, 0.5, (128, 128))), jax.random.key(0)
    f(key)
    with jax.debug_key_reuse(True):
        f(key)
        with pytest.raises(jax.errors.KeyReuseError):
            f(key)
        with jaxgrad.enable(), pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda k: f.__wrapped__(k) & f.__wrapped__(k))(jax.random.key(1))


def error_of(f, checks, *args):
    return checkify.checkify(f, checks)(*args)[0].get()


IDS = np.arange(12, dtype=np.int32) % 5

BY_IDS = {
    "sum": lambda ops, x, ids: ops.segment_sum(x, ids, 5),
    "clipped": lambda ops, x, ids: ops.segment_sum(x, ids, 5, mode="clip"),
    "senders": lambda ops, x, ids: ops.segment_sum(x[ids] * x, IDS, 5),
    "receivers": lambda ops, x, ids: ops.segment_sum(x[IDS], ids, 5),
}


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("name", BY_IDS)
def test_checkify_finds_an_id_out_of_range(name, direct):
    def stock(x, ids):
        return BY_IDS[name](jax.ops, x, ids)

    f = (lambda x, ids: BY_IDS[name](jaxgrad, x, ids)) if direct else jaxgrad.jit(stock)
    x, bad = jnp.ones((12, 4)), np.where(np.arange(12) == 7, 99, IDS)
    assert ours(f, x, IDS)
    assert error_of(f, checkify.index_checks, x, IDS) is None
    want = error_of(stock, checkify.index_checks, x, bad)
    assert "index 99" in want and error_of(f, checkify.index_checks, x, bad) == want
    if (
        direct and name == "senders"
    ):  # The gather is JAX's own, and checkify fails on it if batched.
        return
    for batched in (jax.vmap(f, (None, 0)), jax.vmap(jax.grad(lambda *a: f(*a).sum()), (None, 0))):
        assert "index 99" in error_of(batched, checkify.index_checks, x, np.stack([IDS, bad]))


def maxima(x, window=(1, 3, 2, 1)):
    return lax.reduce_window(x, -np.inf, lax.max, window, (1,) * x.ndim, "SAME")


@pytest.mark.parametrize(
    "f",
    [
        maxima,
        lambda x: jax.vjp(maxima, x)[1](x),
        lambda x: jax.image.resize(x, (2, 16, 16, 16), "nearest"),
    ],
)
def test_checkify_blames_no_op_that_only_passes_a_nan_on(f):
    x = np.where(X > 2, np.nan, X)
    assert ours(jaxgrad.jit(f), x)
    assert error_of(jaxgrad.jit(f), checkify.nan_checks, x) is None


def test_a_max_pools_derivatives_are_jaxs_at_ties_infinities_and_nans():
    x = np.random.default_rng(0).choice(np.float32([0, 1, -np.inf, -np.inf, np.nan]), X.shape)
    x[0] = np.nan_to_num(x[0], neginf=0)

    def derivatives(f):
        def back(dout):
            return jax.vjp(f, x)[1](dout)[0]

        tangent = jax.linearize(f, x)[1](X)
        return jax.jvp(f, (x,), (X,))[1], tangent, back(X), jax.vjp(back, X)[1](X)

    want = jax.jit(lambda: derivatives(maxima))()
    for f in (jaxgrad.jit(maxima), lambda x: jaxgrad.max_pool(x, (3, 2), padding="SAME")):
        assert_equivalent(jax.jit(derivatives, static_argnums=0)(f), want)


def depthwise(x):
    return lax.conv_general_dilated(x, W, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 16)


@pytest.mark.parametrize("jit", [jaxgrad.jit, jaxgrad.optimize])
def test_debug_nans_names_the_op_that_was_written(jit):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="conv_general_dilated"):
        jit(depthwise)(np.full_like(X, np.inf))


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(
    ("op", "layer", "policy", "calls"),
    [
        ("conv", depthwise, "dots_saveable", 2),
        ("conv", depthwise, "dots_with_no_batch_dims_saveable", 3),
        ("conv", depthwise, "nothing_saveable", 3),
        ("resize", lambda x: jax.image.resize(x, (2, 9, 9, 16), "linear"), "dots_saveable", 2),
        ("resize", lambda x: jax.image.resize(x, (2, 9, 9, 16), "linear"), "nothing_saveable", 3),
    ],
)
def test_a_policy_saves_what_it_would_have(op, layer, policy, calls, inside):
    """Differentiation adds one call of either op, and recomputing it another."""

    def checkpointed(f):
        return jax.checkpoint(f, policy=getattr(jax.checkpoint_policies, policy))

    def loss(x):
        return jnp.sin(layer(x)).sum()

    f = checkpointed(jaxgrad.jit(loss)) if inside else jaxgrad.jit(checkpointed(loss))
    assert ours(jax.value_and_grad(f), X).count(op) == calls
    assert_equivalent(jax.jit(jax.grad(f))(X), jax.jit(jax.grad(loss))(X))


if hasattr(jax, "Inline"):

    @pytest.mark.parametrize("when", [jax.Inline.XLA_EARLY, jax.Inline.XLA_LATE])
    def test_a_call_that_xla_is_to_inline_stays_a_call(when):
        inner = jax.jit(lambda x: sum_pool(x, (1, 3, 3, 1), (1,) * 4), inline=when)
        text = jaxgrad.jit(lambda x: inner(x) + 1).lower(X).as_text()
        assert when.value in text and "jaxgrad_pool" in text


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, ids: jax.ops.segment_sum(x[ids] * w, ids, 512),
        lambda x, w, ids: jax.ops.segment_sum(x[ids] * w.ravel().reshape(w.shape), ids, 512),
        lambda x, w, ids: x * w,
    ],
)
def test_a_mask_that_the_caller_cast_still_stops_a_nan(layer, dtype):
    mask, ids = noise((512, 512), bool), np.arange(512)
    x = np.where(mask, 1, np.nan).astype(dtype)

    def both_passes(layer, x, mask):
        y, back = jax.vjp(lambda x: layer(x, mask.astype(dtype), ids), x)
        return y, *back(x)

    run = jax.jit(both_passes, static_argnums=0)
    with jaxgrad.default_implementation("auto"):
        assert ours(jaxgrad.jit(layer), x, x, ids)
        got, want = (np.float32(run(jit(layer), x, mask)) for jit in (jaxgrad.jit, jax.jit))
    np.testing.assert_array_equal(got, want)
    assert dtype == jnp.bfloat16 or (got == mask).all()  # XLA:CPU widens that, and loses the mask.
