"""The rewrite of sums by ids, of message passing, of resizes and of means over a reshape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from tests.optimize.checks import assert_equivalent, kernels, ours, primitives, rewritten
from tests.support.harness import noise

pytestmark = pytest.mark.usefixtures("quick_compiles")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the rule is the CPU's")

NODES, EDGES = 12, 40
# Negative ones wrap where JAX indexes, and some are out of range even so.
SENDERS, RECEIVERS = np.random.default_rng(0).integers(-NODES - 2, NODES + 2, (2, EDGES), np.int32)


def both_passes(f, differentiated=1):
    def both(*args):
        y, pullback = jax.vjp(lambda *own: f(*own, *args[differentiated:]), *args[:differentiated])
        return y, pullback(jnp.cos(jnp.nan_to_num(y)))

    return both


# ---- Sums by ids

SUMS = {
    "segment_sum": (lambda x, ids: jax.ops.segment_sum(x, ids, NODES), (EDGES, 5)),
    "clipped": (lambda x, ids: jax.ops.segment_sum(x, ids, NODES, mode="clip"), (EDGES, 2, 3)),
    "at.add": (lambda x, ids: jnp.zeros((NODES, 5)).at[ids].add(x), (EDGES, 5)),
    "indexing": (lambda x, ids: x[ids], (NODES, 5)),
    "an embedding": (lambda x, ids: jnp.take(x, ids.reshape(4, -1), 0), (NODES, 5)),
    "a later axis": (lambda x, ids: jnp.take(x, ids, 1, mode="clip"), (3, NODES, 5)),
    "under vmap": (
        lambda x, ids: jax.vmap(lambda x, i: x[i])(x, ids.reshape(4, -1)),
        (4, NODES, 5),
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_by_ids_keeps_its_wrapping_and_its_mode(name):
    f, shape = SUMS[name]
    assert rewritten(both_passes(f), noise(shape), SENDERS) == ["segment_sum"]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, ids: x.at[ids].add(1.0),
        lambda x, ids: jnp.zeros_like(x).at[ids, ids].add(1.0),
        lambda x, ids: jnp.zeros_like(x).at[ids, :2].add(1.0),
        lambda x, ids: jnp.zeros_like(x).at[ids].max(1.0),
        lambda x, ids: jax.ops.segment_sum(ids, ids, NODES),
    ],
    ids=["into an array", "two indices", "part of a row", "a maximum", "integers"],
)
def test_other_scatters_are_left_alone(f):
    assert rewritten(f, noise((NODES, NODES)), SENDERS) == []


def passing(take):
    return lambda x, w, s, r: jax.ops.segment_sum(take(x, s) * w, r, NODES - 2)


TAKES = {
    "indexing": lambda x, ids: x[ids],
    "NaN outside": lambda x, ids: jnp.take(x, ids, 0),
    "clipped": lambda x, ids: jnp.take(x, ids, 0, mode="clip"),
}


@pytest.mark.parametrize("weights", [(1, 1), (3, 1)], ids=str)
@pytest.mark.parametrize("take", TAKES)
def test_no_array_of_messages_is_built(take, weights):
    f, args = (
        passing(TAKES[take]),
        (noise((NODES, 3, 4)), noise((EDGES, *weights)), SENDERS, RECEIVERS),
    )
    assert sorted(rewritten(both_passes(f, 2), *args)) == ["messages", "messages", "messages_grad"]
    with jaxgrad.default_implementation("kernel"):
        assert "gather" not in primitives(jaxgrad.jit(both_passes(f, 2)), *args)
        # Differentiated after the rewrite, it has the same gradients.
        got = jax.jit(both_passes(jaxgrad.jit(f), 2))(*args)
    assert_equivalent(got, jax.jit(both_passes(f, 2))(*args))


@pytest.mark.parametrize(
    ("f", "wanted"),
    [
        (lambda x, w, s, r: jax.ops.segment_sum(x[s], r, 9), "messages"),
        (lambda x, w, s, r: jax.ops.segment_sum(w * x[s], r, 9), "messages"),
        (
            lambda x, w, s, r: jax.vmap(lambda x: passing(TAKES["indexing"])(x, w, s, r))(x[None]),
            "messages",
        ),
        (lambda x, w, s, r: jax.ops.segment_sum(x[s] * w[:1], r, 9), "segment_sum"),
        (
            lambda x, w, s, r: jax.ops.segment_sum(x.at[3].set(jnp.nan)[s] * (w > 0), r, 9),
            "segment_sum",
        ),
    ],
    ids=["no weights", "a weight for each element", "shared edges", "shared weights", "a mask"],
)
def test_kinds_of_weights(f, wanted):
    assert rewritten(f, noise((NODES, 6)), noise((EDGES, 6)), SENDERS, RECEIVERS)[-1] == wanted


@on_cpu
@pytest.mark.parametrize(
    ("width", "wanted"), [(128, ["edge_dots", "edge_sum", "edge_sum"]), (2, [])]
)
def test_the_default_takes_wide_rows(width, wanted):
    x, w = (jax.ShapeDtypeStruct(shape, "f4") for shape in ((NODES, width), (5000, 1)))
    ids = jax.ShapeDtypeStruct((5000,), "i4")
    assert (
        kernels(jaxgrad.jit(both_passes(passing(TAKES["indexing"]), 2)), x, w, ids, ids) == wanted
    )


# ---- Resizes


@on_cpu
@pytest.mark.parametrize(("side", "wanted"), [(200, ["resize"]), (50, [])])
def test_the_default_leaves_xla_the_nearest_elements_if_they_are_fewer(side, wanted):
    f = jaxgrad.jit(lambda x: jaxgrad.interpolate(x, (side, side), mode="nearest"))
    assert kernels(f, jax.ShapeDtypeStruct((8, 8, 99, 99), "f4")) == wanted


@pytest.mark.parametrize(
    ("shape", "size", "method"),
    [
        ((2, 7, 9, 3), (2, 14, 20, 3), "bilinear"),
        ((2, 3, 31, 40), (2, 3, 9, 17), "cubic"),
        ((30, 7), (11, 19), "lanczos3"),
        ((2, 4, 9, 5, 3), (2, 7, 4, 5, 6), "trilinear"),
        ((2, 6, 14, 3), (2, 9, 21, 3), "nearest"),
        ((3, 98, 10), (3, 49, 35), "nearest"),
    ],
    ids=str,
)
def test_a_resize_keeps_jaxs_values(shape, size, method):
    f, x = both_passes(lambda x: jax.image.resize(x, size, method)), noise(shape)
    assert set(rewritten(f, x)) == {"resize", "resize_grad"}
    with jaxgrad.default_implementation("kernel"):
        left = set(primitives(jaxgrad.jit(f), x))
    assert not {"dot_general", "gather", "scatter-add", "iota"} & left


@on_cpu
def test_a_resize_is_found_by_default_under_enable_and_vmap():
    f, x = jax.vmap(lambda x: jax.image.resize(x, (16, 16, 3), "bilinear")), noise((2, 5, 6, 3))
    with jaxgrad.enable():
        assert kernels(both_passes(f), x) == ["resize", "resize"]


def test_two_resizes_in_a_row_are_two_calls():
    def f(x):
        return jax.image.resize(jax.image.resize(x, (2, 11, 7, 3), "linear"), (2, 4, 4, 3), "cubic")

    assert rewritten(f, noise((2, 5, 9, 3))) == ["resize", "resize"]


def test_a_users_own_matrix_is_left_alone():
    assert rewritten(lambda x: x @ jnp.eye(6, 9), noise((4, 6))) == []


def cosines(size, count):
    return jnp.cos(jnp.outer(jnp.arange(size), jnp.arange(count)) / size)


NAMED_LIKE_A_RESIZE = {
    "complex": lambda x: (x + 0j) @ (1j * jnp.eye(48, 64)),
    "dense": lambda x: x @ cosines(48, 64),
    "small and dense": lambda x: x[:, :8] @ cosines(8, 8),
    "infinite": lambda x: x @ jnp.diag(jnp.full(48, jnp.inf)),
    "wrapped": lambda x: x[:, jnp.arange(96) % 48],
    "one row many times": lambda x: x[:, jnp.zeros(48, int)],
}


@pytest.mark.parametrize("name", NAMED_LIKE_A_RESIZE)
def test_a_name_does_not_make_a_resize(name):
    f = jax.named_scope("fourier_resize")(NAMED_LIKE_A_RESIZE[name])
    assert "resize" not in rewritten(f, noise((4, 48)))


def test_a_complex_constant_is_not_taken_for_the_weights():
    def f(z):
        return z * jax.image.resize(jnp.full((2, 2), 1j), (4, 4), "linear")

    np.testing.assert_allclose(jaxgrad.jit(f)(1.0), 1j)


# ---- Means over a reshape


@on_cpu
@pytest.mark.parametrize(
    ("split", "axes", "wanted"),
    [
        ((2, 4, 2, 3, 2, 8), (2, 4), ["avg_pool", "avg_pool_grad"]),
        ((2, 8, 6, 2, 4), 4, ["avg_pool", "avg_pool_grad"]),
        ((2, 8, 6, 2, 4), (1, 2, 4), []),
        ((2, 8, 3, 16), 3, []),
    ],
    ids=["channels last", "the last axis", "a group norm", "long runs"],
)
def test_a_mean_over_a_reshape(split, axes, wanted):
    f = both_passes(lambda x: x.reshape(split).mean(axes))
    x = noise((2, 8, 48) if split[-1] == 16 else (2, 8, 6, 8))
    assert rewritten(f, x, implementation="auto") == wanted


@on_cpu
@pytest.mark.parametrize(
    ("sizes", "target", "wanted"),
    [
        ((16, 20), (4, 5), "avg_pool"),
        ((17, 22), (4, 5), "resize"),
        ((6, 7, 9), (6, 3, 3), "resize"),
    ],
)
def test_equinoxs_adaptive_pooling(sizes, target, wanted):
    layer = getattr(pytest.importorskip("equinox").nn, f"AdaptiveAvgPool{len(sizes)}d")(target)
    f, x = jax.vmap(layer), noise((2, 3, *sizes))
    assert rewritten(both_passes(f), x, implementation="auto")[0] == wanted
    assert ours(jaxgrad.jit(f), x) == [wanted]
    assert not {"reduce_sum", "slice"} & set(primitives(jaxgrad.jit(f), x))
