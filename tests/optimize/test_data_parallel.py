"""A step that is sharded by its batch runs the kernels of one device, and gathers nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxgrad
from tests.dropin.test_sharding import AUTO, EXPLICIT, collectives, mesh_of, put
from tests.optimize.checks import assert_equivalent, sum_pool
from tests.support.harness import custom_calls, noise

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU's kernels"),
]

# The batch is as long as the maps' sides, so that no extent gives an axis away.
X, LABELS = noise((16, 16, 16, 3)), np.arange(16) % 8
WEIGHTS = [noise(shape) / 4 for shape in ((3, 3, 3, 8), (3, 3, 1, 8))]


def conv(x, w):
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups)


def loss(weights, x, labels):
    h = conv(jax.nn.relu(conv(x, weights[0])), weights[1])
    h = lax.reduce_window(h, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    h = jax.image.resize(h, (len(h), 12, 12, 8), "linear")
    logits = sum_pool(h, (1, 3, 3, 1), (1, 2, 2, 1)).mean((1, 2))
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).sum()


def on_shards(mesh):
    gradient = jax.grad(lambda *args: lax.psum(loss(*args), "d"))
    return jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("d"), P("d")), out_specs=P())


def with_no_other_collective(f, *args):
    theirs, ours = (jit(f).lower(*args).compile() for jit in (jax.jit, jaxgrad.jit))
    assert set(collectives(ours)) <= set(collectives(theirs))
    return ours


@pytest.mark.parametrize("how", ["automatic", "a mesh of two axes", "explicit", "shard_map"])
def test_it_runs_the_kernels_of_one_device(how):
    mesh = mesh_of(*{"explicit": [EXPLICIT], "a mesh of two axes": [AUTO] * 2}.get(how, [AUTO]))
    args = put(mesh, WEIGHTS, P()), *put(mesh, (X, LABELS), P("d"))
    alone = jaxgrad.jit(jax.grad(loss)).lower(WEIGHTS, X, LABELS).compile()
    with jax.set_mesh(mesh):
        ours = with_no_other_collective(
            on_shards(mesh) if how == "shard_map" else jax.grad(loss), *args
        )
    # On a mesh of two axes, jax 0.10.2 doubles its own gradient of a depthwise filter.
    assert_equivalent(*jax.device_get([ours(*args), jax.jit(jax.grad(loss))(WEIGHTS, X, LABELS)]))
    assert sorted(custom_calls(ours)) == sorted(custom_calls(alone))
    assert {"conv", "conv_filter_grad", "max_pool", "resize", "pool"} <= {*custom_calls(ours)}


def blur(x):
    return sum_pool(x, (1, 3, 3, 1), (1,) * 4, "SAME")


def swapped(x):
    return x.swapaxes(0, 1)


def constrained(x):
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh_of(AUTO), P(None, "d")))


# name: (the program, how its argument is sharded, whether the batch alone is where it pools)
PROGRAMS = {
    "merged": (lambda x: blur(x.reshape(64, 4, 16, 3)), P("d"), True),
    "there and back": (lambda x: blur(swapped(jnp.sin(swapped(x)))), P("d"), True),
    "a product": (lambda x: blur(x @ WEIGHTS[0][0, 0]), P("d"), True),
    "a loop": (lambda x: lax.fori_loop(0, 2, lambda _, x: blur(x) / 9, x), P("d"), True),
    "a branch": (lambda x: lax.cond(x.sum() > 0, blur, jnp.sin, x), P("d"), True),
    "by rows": (blur, P(None, "d"), False),
    "transposed": (lambda x: blur(swapped(x)), P("d"), False),
    "split": (lambda x: blur(x.reshape(2, 8, 256, 3)), P("d"), False),
    "a product that moves it": (
        lambda x: blur(jnp.einsum("ij,bjkl->ibkl", X[0, ..., 0], x)),
        P("d"),
        False,
    ),
    "constrained": (lambda x: blur(constrained(x)), P("d"), False),
    "constrained afterwards": (lambda x: constrained(blur(x)), P("d"), False),
    "a loop that moves it": (
        lambda x: lax.fori_loop(0, 2, lambda _, x: swapped(blur(x)) / 9, x),
        P("d"),
        False,
    ),
    "scanned over": (lambda x: lax.map(blur, x[:, None]), P("d"), False),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_automatic_partitioning_takes_a_kernel_only_where_the_batch_alone_is_sharded(name):
    f, spec, is_by_batch = PROGRAMS[name]
    ours = with_no_other_collective(f, x := put(mesh_of(AUTO), X, spec))
    assert_equivalent(ours(x), jax.jit(f)(x))
    assert custom_calls(ours) == ["pool"] * is_by_batch


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_batch_of_graphs_runs_the_kernels_of_one_device(kind):
    def layer(x, w, senders, receivers):
        h = jax.ops.segment_sum(x[senders] * w, receivers, len(x))
        return jax.ops.segment_sum(jnp.sin(h), receivers[: len(x)] % 4, 4)

    f = jax.grad(lambda *args: jnp.sin(jax.vmap(layer)(*args)).sum(), (0, 1))
    ids = np.random.default_rng(0).integers(0, 600, (2, 4, 900), np.int32)
    given, mesh = (noise((4, 600, 256)), noise((4, 900, 1)), *ids), mesh_of(kind)
    alone = jaxgrad.jit(f).lower(*given).compile()
    args = put(mesh, given, P("d"))
    with jax.set_mesh(mesh):
        ours = with_no_other_collective(f, *args)
    assert_equivalent(*jax.device_get([ours(*args), alone(*given)]))
    assert (
        sorted(custom_calls(ours))
        == sorted(custom_calls(alone))
        == ["edge_dots", *["edge_sum"] * 3]
    )
