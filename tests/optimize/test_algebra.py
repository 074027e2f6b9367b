"""Norms, attention and cross-entropy as people write them, and programs that only look so."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from tests.optimize.checks import assert_equivalent, assert_layer_is_absorbed, backward, layers_in
from tests.support.harness import noise, with_vjp
from tests.support.layers import attention, band, normalized

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these rewrites are for the CPU"),
]

# ---- Norms

# Equal sizes, so that a shape cannot tell one axis from another.
X, W, B = noise((6, 6, 6)), noise((6,), seed=1), noise((6,), seed=2)


def by_moments(x, axes=-1):
    mean = x.mean(axes, keepdims=True)
    variance = jnp.maximum(0, (x**2).mean(axes, keepdims=True) - mean**2)
    return (x - mean) * lax.rsqrt(variance + 1e-3)


def folded(x, w, b):
    """With the statistics as results, and a scale that is computed after them."""
    mean, variance = x.mean((0, 1)), x.var((0, 1))
    moving = lax.stop_gradient(0.1 * mean + variance)
    factor = (variance + 1e-3) ** -0.5 * (1 + w)
    return x * factor + (b - mean * factor), moving


def in_groups(x, w, b):
    unit = by_moments(x.reshape(6, 2, -1)).reshape(x.shape)
    return jax.nn.silu(unit * w[:, None] + b[:, None])


NORMS = {
    "by its deviation": lambda x, w, b: (
        w * (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1)[..., None] + 1e-5) + b
    ),
    "in a residual block": lambda x, w, b: jnp.sin(x) * 0 + by_moments(x) * w + b,
    "RMS": lambda x, w, b: normalized(x, -1, centres=False) * w,
    "across an axis": lambda x, w, b: normalized(x, 1) * w[:, None] + b[:, None],
    "with a scale for each example": lambda x, w, b: by_moments(x) * jnp.outer(w, b)[:, None],
    "folded": folded,
    "in groups, with SiLU": in_groups,
    "with a ReLU": lambda x, w, b: jax.nn.relu(by_moments(x, (0, 1)) * w + b),
    "of each instance": lambda x, w, b: by_moments(x, 1) * w + b,
    "under vmap": lambda x, w, b: jax.vmap(lambda x: jax.nn.standardize(x) * w, 1, 1)(x),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_found_with_its_gradients(name):
    assert_layer_is_absorbed("norm", NORMS[name], X, W, B)


def test_two_norms_may_share_a_sum_and_its_relu():
    def block(x, w, b):
        return jax.nn.relu(by_moments(x, (0, 1)) * w + by_moments(jnp.sin(x), (0, 1)) * b)

    assert sorted(layers_in(with_vjp(block), X, X, W, B)) == [
        "norm",
        "norm",
        "norm_grad",
        "norm_grad",
    ]


def centred(x):
    return x - x.mean(-1, keepdims=True)


def scaled(x, variance):
    return centred(x) * lax.rsqrt(variance + 1e-5)


NOT_NORMS = {
    "an unbiased variance": lambda x: scaled(x, x.var(-1, keepdims=True, ddof=1)),
    "the variance along another axis": lambda x: scaled(x, x.var(1, keepdims=True)),
    "a transposed variance": lambda x: scaled(x, x.var(-1).T[..., None]),
    "another array's variance": lambda x: scaled(x, jnp.sin(x).var(-1, keepdims=True)),
    "the mean square": lambda x: scaled(x, (x * x).mean(-1, keepdims=True)),
    "a floor": lambda x: scaled(x, jnp.maximum(x.var(-1, keepdims=True), 1.0)),
    "a stopped variance": lambda x: scaled(x, lax.stop_gradient(x.var(-1, keepdims=True))),
    "epsilon after the root": lambda x: centred(x) / (x.std(-1, keepdims=True) + 0.1),
    "rounding on the way": lambda x: scaled(
        x, x.var(-1, keepdims=True).astype(jnp.float8_e5m2).astype(x.dtype)
    ),
}


@pytest.mark.parametrize("name", NOT_NORMS)
def test_what_only_looks_like_a_norm_is_left_alone(name):
    assert layers_in(with_vjp(NOT_NORMS[name]), X, X) == []


def test_statistics_that_have_gradients_keep_them():
    def f(x):
        return by_moments(x, (0, 1)), x.mean((0, 1)), x.var((0, 1))

    cotangents = X, W, B
    assert "norm" in layers_in(with_vjp(f), cotangents, X)
    with jaxgrad.default_implementation("kernel"):
        assert_equivalent(
            jax.jit(with_vjp(jaxgrad.jit(f)))(cotangents, X), jax.jit(with_vjp(f))(cotangents, X)
        )


def test_a_scale_that_depends_on_the_statistics_does_not_wait_for_itself():
    layers_in(lambda x: (by_moments(x, (0, 1)) * jnp.sin(x.mean((0, 1))),), X)


def test_a_mask_still_hides_a_nan():
    x, rows = X.copy(), np.arange(6) > 0
    x[0, 0, 0] = np.nan
    for f in (by_moments, jax.nn.softmax):
        layers_in(lambda x, rows, f=f: f(x) * rows[:, None], x, rows)


# ---- Attention

Q, K, V = (noise((2, 12, 4, 12), seed=seed) for seed in range(3))
SOME, BIAS = noise((2, 1, 12, 12)) > -0.5, noise((4, 12, 12))


def by_hand(q, k, v, scores=lambda s: s, weights=lambda w: w):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    s = scores(q @ k.mT / jnp.sqrt(12.0))
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return (weights(e / e.sum(-1, keepdims=True)) @ v).swapaxes(1, 2)


def dropped(w):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, w.shape), w / 0.8, 0)


def lower_triangle():
    return jnp.tril(jnp.ones((12, 12))) > 0


ATTENTIONS = {
    "jax.nn's, grouped": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2]),
    "jax.nn's, with everything": lambda q, k, v: jax.nn.dot_product_attention(
        q, k, v, BIAS[None], SOME, is_causal=True, key_value_seq_lengths=jnp.array([5, 12])
    ),
    "with repeated keys": lambda q, k, v: attention(q, k[:, :, :2], v[:, :, :2]),
    "of one token": lambda q, k, v: attention(q[:, :1], k, v, mask=SOME[:, :, :1]),
    "with dropout": partial(by_hand, weights=dropped),
    "with a negated mask": partial(
        by_hand, scores=lambda s: jnp.where(~lower_triangle(), -jnp.inf, s)
    ),
    "with wholly masked rows": partial(attention, mask=band(12, 12, 3, -2), fill=-1e4),
    "with rows of NaNs": partial(attention, mask=band(12, 12, 3, -2), fill=-np.inf),
    "with those set to zero": partial(
        by_hand,
        scores=lambda s: jnp.where(SOME & lower_triangle(), s, -jnp.inf),
        weights=lambda w: jnp.where(SOME & lower_triangle(), w, 0),
    ),
    "with a mild fill, then scaled": partial(
        by_hand, scores=lambda s: jnp.where(lower_triangle(), s, -1) * 2
    ),
    "with stripes": partial(attention, mask=(np.arange(12) + np.arange(12)[:, None]) % 2 == 0),
    "with two biases": lambda q, k, v: jnp.einsum(
        "bhts,bshd->bthd",
        jax.nn.softmax((jnp.einsum("bthd,bshd->bhts", q, k) + BIAS) / 3 - SOME),
        v,
    ),
    "along the queries": lambda q, k, v: jnp.einsum(
        "bhts,bthd->bshd", jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k), 2), v
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_found_with_its_gradients(name):
    assert_layer_is_absorbed("attention", ATTENTIONS[name], Q, K, V)


def test_a_bias_gets_its_gradient_and_frozen_values_get_none():
    assert_layer_is_absorbed("attention", lambda q, bias: attention(q, K, V, bias), Q, BIAS)


def scaled_first(x, w, b):
    """As flax writes it, so that no array is ever only normalized."""
    return (x - x.mean(-1, keepdims=True)) * (lax.rsqrt(x.var(-1, keepdims=True) + 1e-3) * w) + b


ENDS = {
    "a norm": ("norm", NORMS["by its deviation"], (X, W, B)),
    "a norm that scales first": ("norm", scaled_first, (X, W, B)),
    "attention": ("attention", ATTENTIONS["jax.nn's, with everything"], (Q, K, V)),
    "attention with dropout": ("attention", ATTENTIONS["with dropout"], (Q, K, V)),
}


@pytest.mark.parametrize("name", ENDS)
def test_a_layer_is_found_where_its_result_is_squared_or_never_read(name):
    kernel, f, args = ENDS[name]
    squared = jax.value_and_grad(lambda args: (f(*args) ** 2).mean())
    assert layers_in(squared, args) == [kernel, f"{kernel}_grad"]
    assert layers_in(backward(f), noise(args[0].shape, seed=9), *args) == [kernel, f"{kernel}_grad"]


def with_weights(q, k, v):
    kept = []
    return by_hand(q, k, v, weights=lambda w: kept.append(w) or w), kept


NOT_ATTENTIONS = {
    "with its weights": (with_weights, "also used for something else"),
    "capped": (partial(by_hand, scores=jnp.tanh), "not a scaled product"),
    "a bias after a mask": (
        partial(by_hand, scores=lambda s: jnp.where(SOME, s, -3) + BIAS),
        "not a scaled product",
    ),
    "two fills": (
        partial(by_hand, scores=lambda s: jnp.where(SOME.mT, jnp.where(SOME, s, -3), -1)),
        "not a scaled product",
    ),
    "squared weights": (partial(by_hand, weights=jnp.square), None),
    "weights times a bias": (partial(by_hand, weights=lambda w: w * BIAS), None),
    "transposed weights": (partial(by_hand, weights=lambda w: w.mT), None),
}


@pytest.mark.parametrize("name", NOT_ATTENTIONS)
def test_what_only_looks_like_attention_is_left_alone(name):
    f, reason = NOT_ATTENTIONS[name]
    assert "attention" not in layers_in(f, Q, K, V)
    assert not reason or reason in str(jaxgrad.explain(f, Q, K, V).near_misses)


@pytest.mark.parametrize("outside", [False, True], ids=["differentiated first", "rewritten first"])
def test_layers_under_scan_and_checkpoint(outside):
    @jax.checkpoint
    def layer(x, w):
        h = normalized(x, -1) * w
        return x + attention(h, h @ jnp.diag(w), h * 2, mask=lower_triangle()) * w, None

    def model(x, weights):
        return lax.scan(layer, x, weights)[0]

    args = Q, Q, noise((3, 12)) / 2
    step = with_vjp(jaxgrad.jit(model) if outside else model)
    assert set(layers_in(step, *args, want=with_vjp(model))) == {
        "attention",
        "attention_grad",
        "norm",
        "norm_grad",
    }


# ---- Cross-entropy

LOGITS, IDS = noise((3, 5, 5)) * 3, np.int32([[0, 4, 2, -1, 1], [5, 1, 1, 3, -6], [2, 2, 0, 4, 3]])


def at_ids(x, **options):
    return jnp.take_along_axis(x, IDS[..., None], -1, **options)[..., 0]


LOSSES = {
    "taken": lambda x: -at_ids(jax.nn.log_softmax(x)),
    "taken and clipped": lambda x: -at_ids(jax.nn.log_softmax(x), mode="clip"),
    "by logsumexp": lambda x: jax.nn.logsumexp(x, -1) - at_ids(x),
    "one-hot": lambda x: -(jax.nn.one_hot(IDS, 5) * jax.nn.log_softmax(x)).sum(-1),
    "dense": lambda x: -(jnp.abs(LOGITS) * jax.nn.log_softmax(x)).sum(-1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_is_found_with_its_gradient(name):
    x = LOGITS.copy()
    x[0, 0, 1], x[2, 1, 3], x[2, 2, 2], x[2, 3] = -np.inf, np.nan, np.inf, -np.inf
    assert_layer_is_absorbed("exp_sums", LOSSES[name], x)


def unstopped(x):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize("f", [jax.nn.softmax, jax.nn.log_softmax, unstopped, LOSSES["dense"]])
def test_a_rewritten_softmax_has_the_second_derivatives_of_the_program(f):
    def curvature(f):
        return jax.grad(lambda x: jnp.sin(jax.grad(lambda x: jnp.sin(f(x) / 8).sum())(x)).sum())

    assert "exp_sums" in layers_in(curvature(jaxgrad.jit(f)), LOGITS / 3, want=curvature(f))


NOT_SOFTMAXES = {
    "along another axis": partial(jax.nn.log_softmax, axis=1),
    "shifted by a transposed maximum": lambda x: jnp.exp(x - x.max(-1)[:, None]).sum(-1),
    "shifted by another's maximum": lambda x: jnp.exp(x - jnp.abs(x).max(-1, keepdims=True)).sum(
        -1
    ),
    "summed along another axis": lambda x: jnp.exp(x - x.max(-1, keepdims=True)).sum(1),
}


@pytest.mark.parametrize("name", NOT_SOFTMAXES)
def test_what_only_looks_like_softmax_is_left_alone(name):
    assert layers_in(NOT_SOFTMAXES[name], LOGITS) == []
