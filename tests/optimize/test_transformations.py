"""`optimize` as a function transformation: its arguments, and what it composes with."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jaxgrad
from jaxgrad._rewrite.program import rewrite
from tests.optimize.checks import assert_equivalent, kernels, ours, primitives, rewritten, sum_pool
from tests.support.harness import noise

X, ROW = noise((8, 6)), noise((6,))


def smooth(x):
    return sum_pool(x, (1, 3), (1, 1), "SAME") / 3


def block(x, gain):
    return jnp.flip(smooth(jnp.repeat(jnp.sin(x * gain), 2, 1)), 1)


BLOCK = ["multiply", "repeat", "avg_pool", "flip"]


def test_pytrees_keywords_and_static_leaves_pass_through():
    @jaxgrad.optimize
    def f(batch, *, reps, mode, activation=None):
        """Some documentation."""
        tiled = jnp.tile(batch["x"], reps) if mode == "tile" else batch["x"]
        return {"y": tiled, "mode": mode, "activation": activation}

    result = f({"x": X}, reps=(1, 2), mode="tile", activation=jnp.sin)
    np.testing.assert_array_equal(result.pop("y"), np.tile(X, 2))
    assert result == {"mode": "tile", "activation": jnp.sin}
    assert ours(lambda x: f({"x": x}, reps=2**12, mode="tile")["y"], X) == ["tile"]
    assert (f.__name__, f.__doc__) == ("f", "Some documentation.")


def test_it_decorates_a_method():
    class Model:
        @jaxgrad.optimize
        def apply(self, x):
            return smooth(x)

    assert ours(Model().apply, X) == ["avg_pool"]


def test_it_traces_once_for_each_signature():
    seen = []
    f = jaxgrad.optimize(lambda x, c: seen.append(c) or x * c)
    x = jnp.arange(3)
    assert [f(x, c).dtype for c in (1, 1, 1.0, 1)] == [jnp.int32, jnp.int32, jnp.float32, jnp.int32]
    assert list(map(type, seen)) == [int, float]


def test_bad_arguments_are_named():
    @dataclasses.dataclass
    class Settings:
        scale: int

    with pytest.raises(TypeError, match="optimize: f must be a function"):
        jaxgrad.optimize(X)
    with pytest.raises(TypeError, match=r"optimize: kwargs\['settings'\] must be an array or hash"):
        jaxgrad.optimize(lambda x, settings: x)(X, settings=Settings(2))


def test_weak_types_are_kept():
    weak = lax.full((4, 6), 2.0)
    assert weak.weak_type

    def f(x):
        return jnp.tile(x, 2), jnp.repeat(x, 2, 0), jnp.flip(x), x * 3, (x * x).sum(0), smooth(x)

    assert {"tile", "repeat", "flip", "multiply"} <= set(rewritten(f, weak))


CONTROL_FLOW = {
    "jit": jax.jit(smooth),
    "jit with constants": jax.jit(lambda x: smooth(x) + ROW),
    "scan": lambda x: lax.scan(lambda c, _: (smooth(c), c), x, length=3),
    "cond": lambda x: (
        lax.cond(x[0, 0] > 0, smooth, jnp.sin, x) + lax.cond(x[0, 0] > 0, jnp.sin, smooth, x)
    ),
    "while_loop": lambda x: lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, smooth(s[1])), (0, x)
    ),
    "checkpoint": jax.checkpoint(smooth),
    "nested": jax.checkpoint(lambda x: lax.fori_loop(0, 2, lambda _, c: jax.jit(smooth)(c), x)),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_it_rewrites_inside_control_flow(name):
    f, x = CONTROL_FLOW[name], noise((512, 6))
    assert set(rewritten(f, x, implementation="auto")) == {"avg_pool"}
    if name == "while_loop":  # It has no reverse mode.
        return

    def loss(x):
        return jnp.sin(jax.tree.leaves(f(x))[0]).sum()

    assert "avg_pool_grad" in rewritten(jax.grad(loss), x, implementation="auto")
    outside = jax.jit(jax.grad(jaxgrad.optimize(loss)))
    assert "reduce_window_sum" not in primitives(outside, x)
    assert_equivalent(outside(x), jax.jit(jax.grad(loss))(x))


TRANSFORMATIONS = {
    "vmap": lambda f: lambda x, g: jax.vmap(f, (0, None))(jnp.stack([x, x + 1]), g),
    "vmap over the last axis": lambda f: (
        lambda x, g: jax.vmap(f, (None, 1))(x, jnp.stack([g, -g], 1))
    ),
    "jvp": lambda f: lambda x, g: jax.jvp(f, (x, g), (x + 1, g + 1)),
    "hessian": lambda f: jax.hessian(lambda x, g: (f(x, g) ** 2).sum(), 1),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_composes_on_either_side(name):
    transformed = TRANSFORMATIONS[name]
    assert set(BLOCK) <= set(rewritten(transformed(block), X, ROW))
    want = jax.jit(transformed(block))(X, ROW)
    with jaxgrad.default_implementation("kernel"):
        outside = jax.jit(transformed(jaxgrad.optimize(block)))
        assert_equivalent(outside(X, ROW), want)
        assert set(BLOCK) <= set(ours(outside, X, ROW))


def test_a_traced_value_in_a_closure_gets_its_gradient():
    def loss(gain, wrap):
        return wrap(lambda x: block(x, gain))(X).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    assert_equivalent(gradient(ROW, jaxgrad.optimize), gradient(ROW, jax.jit))


def test_optimizing_twice_changes_nothing():
    once = jaxgrad.optimize(block)
    assert primitives(jaxgrad.optimize(once), X, ROW) == primitives(once, X, ROW)


def test_custom_derivatives_stay_as_they_are():
    by_vjp, by_jvp = jax.custom_vjp(smooth), jax.custom_jvp(smooth)
    by_vjp.defvjp(lambda x: (smooth(x), None), lambda _, dout: (dout + 2,))
    by_jvp.defjvps(lambda dx, y, x: dx + dx)
    f = jaxgrad.optimize(lambda x: (by_vjp(x) + by_jvp(x)).sum())
    assert ours(f, X) == []
    np.testing.assert_array_equal(jax.grad(f)(X), np.full(X.shape, 5))


def test_effects_happen_in_order():
    seen = []

    @jax.jit
    def noted(x):
        jax.debug.callback(lambda y: seen.append(y.shape), x, ordered=True)
        return jnp.tile(x, 2)

    f = jaxgrad.optimize(lambda x: (noted(noted(x)), smooth(x))[1])
    f(X)
    jax.effects_barrier()
    assert seen == [(8, 6), (8, 12)]


def test_a_ref_is_updated():
    def update(ref):
        ref[...] = smooth(ref[...])

    ref, f = jax.new_ref(jnp.asarray(X)), jaxgrad.optimize(jax.jit(update))
    assert ours(f, ref) == ["avg_pool"]
    f(ref)
    assert_equivalent(ref[...], smooth(X))


def test_symbolic_shapes_are_left_alone():
    def f(x, gain):
        return block(x, gain) + jaxgrad.tile(x, 2)

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), X.dtype)
    exported = jax.export.export(jax.jit(jaxgrad.optimize(f)))(x, ROW)
    assert_equivalent(exported.call(X, ROW), jax.jit(f)(X, ROW))


def with_gradients(f):
    return jax.value_and_grad(lambda x, gain: (f(x, gain) ** 2).sum(), (0, 1))


def mesh_of(kind):
    return jax.make_mesh((4,), ("batch",), axis_types=(kind,), devices=jax.devices("cpu"))


def mapped(f):
    return jax.shard_map(f, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))


SHARDED = {
    "explicit, outside": lambda opt: opt(with_gradients(block)),
    "explicit, inside": lambda opt: with_gradients(opt(block)),
    "shard_map, outside": lambda opt: opt(with_gradients(mapped(block))),
    "shard_map, between": lambda opt: with_gradients(opt(mapped(block))),
    "shard_map, inside": lambda opt: with_gradients(mapped(opt(block))),
}


@pytest.mark.parametrize("name", SHARDED)
def test_sharded_programs_run_kernels_on_each_shard(name):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        args = jax.device_put(X, jax.P("batch")), jax.device_put(ROW, jax.P())
        want = jax.jit(SHARDED[name](jax.jit))(*args)
        with jaxgrad.default_implementation("kernel"):
            compiled = jax.jit(SHARDED[name](jaxgrad.optimize)).lower(*args).compile()
        assert_equivalent(compiled(*args), want)
    text = compiled.as_text()
    assert "all-gather" not in text
    for kernel in ("multiply_grad", "expand", "reduce", "pool", "pool_grad", "reverse"):
        assert f"jaxgrad_{kernel}_v1" in text


@pytest.mark.parametrize("outside", [True, False])
def test_each_shard_is_repeated_by_its_own_counts(outside):
    def f(x, counts):
        return jnp.repeat(x, counts, 0, total_repeat_length=5)

    sharded = jax.shard_map(in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        args = jax.device_put((X, np.arange(8, dtype=np.int32) % 4), jax.P("batch"))
        g = jaxgrad.optimize(sharded(f)) if outside else jax.jit(sharded(jaxgrad.optimize(f)))
        assert ours(g, *args) == ["ragged_repeat"]
        assert_equivalent(g(*args), jax.jit(sharded(f))(*args))


def test_an_automatically_partitioned_program_gathers_nothing():
    x = jax.device_put(X, NamedSharding(mesh_of(AxisType.Auto), jax.P("batch")))
    f = jaxgrad.optimize(with_gradients(block))
    assert kernels(f, x, ROW) == ["pool", "pool_grad"]
    assert "all-gather" not in jax.jit(f).lower(x, ROW).compile().as_text()
    assert_equivalent(f(x, ROW), jax.jit(with_gradients(block))(x, ROW))


def test_an_inner_jit_keeps_its_shardings():
    sharding = NamedSharding(mesh_of(AxisType.Auto), jax.P("batch"))
    f = jaxgrad.optimize(jax.jit(smooth, out_shardings=sharding))
    assert ours(f, X) == ["avg_pool"]
    assert f(X).sharding.is_equivalent_to(sharding, 2)


CHAINS = {
    "blocks": lambda x: block(x, ROW)[:, :6],
    "unit axes": lambda x: x[None].squeeze(0),
    "flips": jnp.flipud,
    "products with one array": lambda x: x * ROW + x * x,
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_work_is_linear_in_the_program(name):
    def calls(length):
        def f(x):
            for _ in range(length):
                x = CHAINS[name](x)
            return x

        jaxpr, events, previous = jax.make_jaxpr(f)(X).jaxpr, [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            with jaxgrad.default_implementation("kernel"):
                rewrite(jaxpr)
        finally:
            sys.setprofile(previous)
        return len(events)

    calls(2)  # Fills the caches.
    assert calls(80) < 4.4 * calls(20)


def test_a_mask_that_the_caller_cast_still_hides_nans():
    values = noise((512, 512))
    mask = values > 0

    def masked(wrap):
        product = wrap(lambda x, w: x * w)
        return jax.jit(lambda x, m: product(x, m.astype(x.dtype)))(
            np.where(mask, values, np.nan), mask
        )

    np.testing.assert_array_equal(masked(jaxgrad.optimize), masked(jax.jit))


def test_products_that_share_a_factor_stay_independent():
    x = jnp.asarray(noise((512, 512)))
    two = jaxgrad.optimize(lambda a, b, c: (a * b, a * c))
    _, unbatched = jax.vmap(two, (None, 0, None), (0, None))(x, jnp.stack([x, x]), x + 1)
    np.testing.assert_array_equal(unbatched, x * (x + 1))
    _, linear = jax.linearize(lambda b: two(x, b, x + 1)[0], x)
    np.testing.assert_array_equal(linear(x), x * x)


def test_nested_jits_in_which_nothing_is_rewritten_reach_xla_as_they_came():
    inner = jax.jit(lambda x: jnp.sin(x) @ x.T)

    def f(x):
        return jax.jit(inner)(x), jnp.flip(x)

    x = noise((512, 512))
    eqns = jaxgrad.jit(f).trace(x).jaxpr.eqns
    assert [eqn.primitive.name for eqn in eqns] == ["jit", "rewritten"]
    assert str(eqns[0].params["jaxpr"]) == str(jax.make_jaxpr(f)(x).eqns[0].params["jaxpr"])
