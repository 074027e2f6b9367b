"""The matrix products that get a kernel, and those that leave their loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from jaxgrad._native import devices
from jaxgrad.ops.epilogue import Epilogue
from jaxgrad.ops.product import multiplies_pairs
from tests.optimize.checks import assert_equivalent, equations, kernels
from tests.support.harness import noise, wide, with_vjp

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these rewrites are for the CPU"),
]


def checked(f, *args):
    """The equations that it is rewritten to, at any depth."""
    assert_equivalent(jaxgrad.jit(f)(*args), jax.jit(f)(*args))
    return list(equations(jaxgrad.jit(f).trace(*args).jaxpr.jaxpr))


def specs(f, *args):
    return [e.params["spec"] for e in checked(f, *args) if e.primitive.name == "jaxgrad_product"]


# Equal sizes, so that a shape cannot tell one axis from another.
X, W, B = noise((48, 48)), noise((48, 48), seed=1), noise((48,))


@pytest.mark.parametrize(
    "formula",
    [
        "ab,cb->ac",
        "ba,bc->ca",
        "abc,abd->acd",
        "bac,dab->cad",
        "abc,cbd->da",
        "abc,d->abcd",
        "abcd,d->cab",
    ],
)
def test_any_dimension_numbers(formula):
    sizes = {2: 48, 3: 20, 4: 17}[max(map(len, formula.split("->")[0].split(",")))]
    args = [
        noise((sizes,) * len(s), seed=i) for i, s in enumerate(formula.split("->")[0].split(","))
    ]
    assert len(specs(partial(jnp.einsum, formula), *args)) == (formula != "abc,d->abcd")


def test_a_transposed_operand_is_read_in_place():
    names = [eqn.primitive.name for eqn in checked(lambda x, w: (x.T @ w.T).T, X, W)]
    assert "jaxgrad_product" in names and "transpose" not in names


@pytest.mark.parametrize(
    ("f", "epilogue"),
    [
        (lambda x, w, b: jax.nn.relu(x @ w + b + x), Epilogue(True, True, "relu")),
        (lambda x, w, b: x @ w + b[:, None], Epilogue()),
        (lambda x, w, b: (x @ w).T + b, Epilogue(True)),
        (lambda x, w, b: (y := x @ w) + y, Epilogue()),
    ],
)
def test_what_follows_it_is_fused(f, epilogue):
    assert [spec.epilogue for spec in specs(f, X, W, B)] == [epilogue]
    assert specs(with_vjp(f), X, X, W, B)


def test_with_avx2_a_large_product_gets_the_kernel_only_in_half_precision(monkeypatch):
    monkeypatch.setattr(devices, "instruction_set", lambda: "avx2")
    x = noise((272, 272))
    assert specs(lambda x, w: x @ w.T, *[x.astype(jnp.bfloat16)] * 2)
    assert not specs(lambda x, w: x @ w.T, x, x)


def test_a_product_that_is_written_twice_runs_once():
    def f(x, w):
        return jnp.sin((x @ w).T), jnp.cos((x @ w).T)

    names = [eqn.primitive.name for eqn in checked(f, X, W)]
    assert names.count("jaxgrad_product") == 1 and "dot_general" not in names


def test_a_product_does_not_read_past_the_result_of_attention():
    def f(q, k, v, w):
        weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k))
        return jnp.einsum("qhd,hdo->qo", jnp.einsum("hqk,khd->qhd", weights, v), w)

    args = *(noise((64, 2, 32), seed=seed) / 4 for seed in range(3)), noise((2, 32, 64))
    names = {eqn.primitive.name for eqn in checked(with_vjp(f), noise((64, 64)), *args)}
    assert {"jaxgrad_attention", "jaxgrad_product"} <= names and "exp" not in names


@pytest.mark.parametrize(
    ("dtype", "axes", "want"),
    [(jnp.bfloat16, (0, 1), ["reduce"]), (jnp.bfloat16, (2,), []), (jnp.float32, (0, 1), [])],
)
def test_the_gradient_of_a_bias_in_half_precision_gets_a_kernel(dtype, axes, want):
    f, x = jaxgrad.jit(partial(lax.reduce_sum, axes=axes)), noise((8, 200, 256), dtype)
    assert kernels(f, x) == want
    if want:
        np.testing.assert_allclose(wide(f(x)), wide(x).sum(axes), rtol=2**-8, atol=1e-3)


def test_a_transformation_outside_sees_jaxs_own_product():
    def f(x, w):
        return jax.nn.relu(x @ w.T)

    for transformed in (with_vjp, lambda f: jax.vmap(lambda s, x, w: f(x * s, w), (0, None, None))):
        assert_equivalent(
            jax.jit(transformed(jaxgrad.jit(f)))(X, X, W), jax.jit(transformed(f))(X, X, W)
        )


def test_large_float32_products_and_other_dtypes_are_left_alone():
    large = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    assert kernels(jaxgrad.jit(jnp.matmul), large, large) == []
    for x in (X.astype(np.int32), X * 1j, X[:8, :8]):
        assert specs(jnp.matmul, x, x) == []


def test_float32_is_narrowed_only_if_the_program_asks_for_bfloat16():
    x = noise((400, 400))

    def error(f):
        return np.abs(jaxgrad.jit(f)(x, x) - wide(x) @ wide(x)).max()

    assert error(partial(jnp.matmul, precision="default")) < 1e-3
    with jax.default_matmul_precision("bfloat16"):
        assert error(partial(jnp.matmul, precision="highest")) < 1e-3
        assert (1e-2 < error(lambda a, b: a @ b) < 1) == multiplies_pairs()


# ---- Loops

XS, WEIGHTS = noise((6, 5, 40)), [noise((40, 40), seed=seed) / 8 for seed in (1, 2)]


def recurrent(weights, xs, cell=lambda f: f, **options):
    def step(h, x):
        h = jnp.tanh(x @ weights[0].T + h @ weights[1]) * jnp.cos(h)
        return h, h

    return lax.scan(cell(step), jnp.zeros_like(xs[0]), xs, **options)[1]


def products_in_loops(f, *args):
    loops = (eqn for eqn in checked(f, *args) if eqn.primitive.name == "scan")
    inside = (equations(loop.params["jaxpr"].jaxpr) for loop in loops)
    return [
        sum(eqn.primitive.name in ("dot_general", "jaxgrad_product") for eqn in eqns)
        for eqns in inside
    ]


@pytest.mark.parametrize("options", [{}, {"reverse": True, "unroll": 2}], ids=str)
def test_only_the_recurrent_products_stay_in_a_loop(options):
    assert products_in_loops(with_vjp(partial(recurrent, **options)), XS, WEIGHTS, XS) == [1, 1]


@pytest.mark.parametrize("side", [0, 1])
def test_the_weights_that_stay_in_a_loop_are_transposed_before_it(side):
    def f(w, xs):
        def step(h, x):
            h = jnp.tanh(x + (jnp.einsum("bi,oi->bo", h, w) if side else (w @ h.T).T))
            return h, h

        return lax.scan(step, xs[0], xs)[1]

    xs = noise((6, 48, 40))
    assert [spec.transposed[1] for spec in specs(f, WEIGHTS[0], xs)] == [False]


def test_a_checkpoint_keeps_its_products():
    assert (
        products_in_loops(with_vjp(partial(recurrent, cell=jax.checkpoint)), XS, WEIGHTS, XS)[1] > 4
    )


def test_a_loop_that_stores_little_is_given_no_large_array():
    def last(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h + x @ w), None), jnp.zeros((5, 400)), xs)[0]

    assert products_in_loops(last, noise((40, 400)), XS) == [1]


@pytest.mark.parametrize(
    "update",
    [
        lambda total, x, h: (total * 0.5 + x.T @ h, None),
        lambda total, x, h: (total + x.T @ h, total),
        lambda total, x, h: (total + jnp.abs(x.T @ h), None),
        lambda total, x, h: (total + (term := x.T @ h), term),
        lambda total, x, h: (total + x.T @ h + 1, None),
    ],
    ids=["decayed", "read", "not linear", "its terms read", "with a constant"],
)
def test_what_only_looks_like_a_sum_of_products_stays(update):
    def f(xs):
        def step(state, x):
            h = jnp.sin(state[0] + x)
            total, y = update(state[1], x, h)
            return (h, total), (h, y)

        return lax.scan(step, (xs[0], jnp.ones((40, 40))), xs)

    assert products_in_loops(f, XS) == [1]
