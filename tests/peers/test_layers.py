"""The libraries' own norms, attention and losses are found, and ours give PyTorch's values."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from tests.optimize.checks import assert_equivalent, assert_layer_is_absorbed, equations
from tests.support.catalogue import compiled
from tests.support.harness import noise, with_vjp

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are for the CPU"),
]

X, MASK, IDS = noise((2, 6, 8)), noise((2, 1, 6, 6)) > -0.5, noise((2, 6), jnp.int32) % 8
KEY = partial(jax.random.key, 0)


def check(kernel, f, weights):
    """With weights that are not ones and zeros."""
    leaves, structure = jax.tree.flatten(weights)
    leaves = [noise(w.shape, w.dtype, seed) / 2 for seed, w in enumerate(leaves)]
    assert_layer_is_absorbed(kernel, f, structure.unflatten(leaves), X)


FLAX = {
    "LayerNorm": lambda nn: (nn.LayerNorm(), {}),
    "RMSNorm": lambda nn: (nn.RMSNorm(), {}),
    "GroupNorm": lambda nn: (nn.GroupNorm(2), {}),
    "BatchNorm": lambda nn: (nn.BatchNorm(False), {}),
    "attention": lambda nn: (
        nn.MultiHeadDotProductAttention(2, dropout_rate=0.2, deterministic=False),
        {"mask": MASK, "dropout_rng": KEY()},
    ),
}


@pytest.mark.parametrize("name", FLAX)
def test_flax(name):
    layer, options = FLAX[name](pytest.importorskip("flax.linen"))
    state = jax.jit(partial(layer.init, **options))(KEY(), X)

    def f(weights, x):
        y, updates = layer.apply(state | {"params": weights}, x, mutable=["batch_stats"], **options)
        return y, jax.lax.stop_gradient(updates)

    check("attention" if name == "attention" else "norm", f, state["params"])


def test_nnx():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = {
        "norm": nnx.LayerNorm(8, rngs=rngs),
        "attention": nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs),
    }
    for kernel, layer in layers.items():
        structure, weights, rest = nnx.split(layer, nnx.Param, ...)
        check(kernel, lambda w, x, s=structure, rest=rest: nnx.merge(s, w, rest)(x), weights)


EQUINOX = {
    "LayerNorm": lambda nn: (nn.LayerNorm(8), jax.vmap),
    "LayerNorm over channels": lambda nn: (
        nn.LayerNorm(6),
        partial(jax.vmap, in_axes=1, out_axes=1),
    ),
    "GroupNorm": lambda nn: (nn.GroupNorm(3, 6), lambda f: f),
    "attention": lambda nn: (
        nn.MultiheadAttention(2, 8, dropout_p=0.2, key=KEY()),
        lambda f: lambda x: f(x, x, x, MASK[0, 0], key=KEY()),
    ),
}


@pytest.mark.parametrize("name", EQUINOX)
def test_equinox(name):
    eqx = pytest.importorskip("equinox")
    layer, calling = EQUINOX[name](eqx.nn)
    weights, rest = eqx.partition(layer, eqx.is_array)
    kernel = "attention" if name == "attention" else "norm"
    check(kernel, lambda w, x: jax.vmap(calling(eqx.combine(w, rest)))(x), weights)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_haiku():
    hk = pytest.importorskip("haiku")
    layers = {
        "norm": lambda x: hk.LayerNorm(-1, True, True)(x),
        "attention": lambda x: hk.MultiHeadAttention(2, 4, w_init=jnp.ones)(x, x, x, MASK),
    }
    for kernel, layer in layers.items():
        init, apply = hk.without_apply_rng(hk.transform(layer))
        check(kernel, apply, jax.eval_shape(init, KEY(), X))


def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNormalization", {}),
        ("BatchNormalization", {}),
        ("GroupNormalization", {"groups": 2}),
        ("MultiHeadAttention", {"num_heads": 2, "key_dim": 4}),
        ("MultiHeadAttention", {"num_heads": 2, "key_dim": 4, "dropout": 0.2, "seed": 0}),
    ],
)
def test_keras(name, options):
    layer, attends = getattr(keras().layers, name)(**options), "Attention" in name
    more = {"training": True} | (
        {"attention_mask": MASK[:, 0], "use_causal_mask": True} if attends else {}
    )
    layer.build(*[X.shape] * (1 + attends))
    state = [variable.value for variable in layer.non_trainable_variables]

    def f(weights, x):
        return layer.stateless_call(weights, state, *[x] * (1 + attends), **more)[0]

    check("attention" if attends else "norm", f, [v.value for v in layer.trainable_variables])


def test_losses():
    optax, sparse = pytest.importorskip("optax"), keras().losses.sparse_categorical_crossentropy
    for loss in (
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, IDS),
        lambda x: optax.softmax_cross_entropy(x, np.abs(X)),
        lambda x: sparse(IDS, x, from_logits=True),
    ):
        assert_layer_is_absorbed("exp_sums", loss, X)


def test_pytorchs_values_and_gradients():
    torch = pytest.importorskip("torch")
    F, w, b, q = torch.nn.functional, noise((6,)), noise((6,), seed=1), noise((2, 70, 4, 8))

    def attend(*arrays):
        heads = (x.transpose(1, 2) for x in arrays)
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )

    pairs = [
        (jaxgrad.layer_norm, lambda x, *w: F.layer_norm(x, (6,), *w), (X.mT, w, b)),
        (jaxgrad.rms_norm, lambda x, w: F.rms_norm(x, (6,), w, 1e-6), (X.mT, w)),
        (
            lambda x, *w: jaxgrad.group_norm(x, 2, *w),
            lambda x, *w: F.group_norm(x, 2, *w),
            (X, w, b),
        ),
        (
            lambda *xs: jaxgrad.batch_norm(*xs)[0],
            lambda x, *w: F.batch_norm(x, None, None, *w, True),
            (X, w, b),
        ),
        (
            partial(jaxgrad.dot_product_attention, is_causal=True),
            attend,
            (q, q[:, :, :2] + 1, -q[:, :, 2:]),
        ),
        (
            lambda x: jaxgrad.softmax_cross_entropy(x, IDS),
            lambda x: F.cross_entropy(x.mT, torch.tensor(IDS).long(), reduction="none"),
            (X,),
        ),
    ]
    for ours, theirs, args in pairs:
        leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in args]
        y = theirs(*leaves)
        dout = noise(tuple(y.shape), seed=9)
        want = y, *torch.autograd.grad(y, leaves, torch.tensor(dout).double())
        got = compiled("kernel", with_vjp(ours), dout, *args)(dout, *args)
        assert_equivalent(got, tuple(jnp.asarray(x.detach().float().numpy()) for x in want))


def recurrent_layers():
    nn, eqx = pytest.importorskip("flax.linen"), pytest.importorskip("equinox")
    xs = noise((3, 5, 32))
    for cell in (nn.OptimizedLSTMCell(32), nn.GRUCell(32)):
        yield nn.RNN(cell).apply, jax.eval_shape(nn.RNN(cell).init, KEY(), xs), xs

    def scanned(cell, xs):
        return jax.lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(32), xs)[1]

    yield jax.vmap(scanned, (None, 0)), eqx.nn.GRUCell(32, 32, key=KEY()), xs
    layer = keras().layers.LSTM(32, return_sequences=True)
    layer.build(xs.shape)
    yield (
        lambda w, xs: layer.stateless_call(w, [v.value for v in layer.non_trainable_variables], xs)[
            0
        ],
        layer.trainable_variables,
        xs,
    )


def test_the_weights_gradients_leave_a_recurrent_loop():
    for f, weights, xs in recurrent_layers():
        args = xs, jax.tree.map(lambda w: noise(w.shape) / 6, weights), xs
        ours = jaxgrad.jit(with_vjp(f))
        assert_equivalent(ours(*args), jax.jit(with_vjp(f))(*args))
        loops = [e for e in equations(ours.trace(*args).jaxpr.jaxpr) if e.primitive.name == "scan"]
        inside = [e for loop in loops for e in equations(loop.params["jaxpr"].jaxpr)]
        assert loops and max(x.aval.size for e in inside for x in e.outvars) < 32 * 32
