"""Sharded runs on four CPU devices, judged by their compiled programs as well as their values."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxgrad
from tests.support import layers, oracle
from tests.support.catalogue import (
    CASES,
    assert_close,
    compiled,
    each_case,
    evaluated,
    gradient,
    real,
)
from tests.support.harness import assert_rounded, custom_calls, noise, wide, with_vjp

pytestmark = pytest.mark.usefixtures("quick_compiles")

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
BATCH = 8

each_implementation = pytest.mark.parametrize("implementation", ["kernel", "xla"])
each_axis_type = pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=["explicit", "automatic"])


def mesh_of(*kinds, shape=None):
    """One mesh axis "d" of 4 devices, or "d" and "m" of 2 each."""
    shape = shape or {1: (4,), 2: (2, 2)}[len(kinds)]
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, ("d", "m")[: len(kinds)], axis_types=kinds, devices=devices)


def put(mesh, x, spec):
    return jax.device_put(x, NamedSharding(mesh, spec))


def by_batch(tree):
    return jax.tree.map(lambda x: P("d") if x.shape[:1] == (BATCH,) else P(), tree)


def put_by_batch(mesh, tree):
    return jax.tree.map(lambda x, spec: put(mesh, x, spec), tree, by_batch(tree))


def with_cotangent(case):
    """(cotangent, *operands), with two examples for each of four devices."""
    args = [noise((BATCH, *x.shape[1:]), x.dtype) if x.shape[0] == 4 else x for x in case.args]
    result = jax.eval_shape(case.plain, *args)
    return jax.tree.map(lambda y: noise(y.shape, y.dtype, 3), result), *args


def collectives(program):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return Counter(re.findall(rf" ({kinds})(?:-start)?\(", program.as_text()))


def assert_same_types(got, want):
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)


def check(ours, plain, args, kernels, implementations=("kernel", "xla")):
    """Ours has jnp's values and types, no collective that jnp has not, and these kernels."""
    native = compiled("xla", plain, *args)
    want = native(*args)
    for implementation in implementations:
        program = compiled(implementation, ours, *args)
        assert set(custom_calls(program)) == set(kernels if implementation == "kernel" else ())
        assert collectives(program) <= collectives(native)
        got = program(*args)
        assert_same_types(got, want)
        assert_close(got, want)


def check_case(case, mesh, wrap=lambda f: f, implementations=("kernel", "xla")):
    args = put_by_batch(mesh, with_cotangent(case))
    ours, plain = with_vjp(wrap(case.ours)), with_vjp(wrap(case.plain))
    check(ours, plain, args, (case.forward, case.backward), implementations)


def on_shards(case, mesh, **options):
    """Wraps a function like the case's in shard_map."""
    result, *args = with_cotangent(case)
    specs = {"in_specs": by_batch(tuple(args)), "out_specs": by_batch(result)}
    return lambda f: jax.shard_map(f, mesh=mesh, **specs, **options)


FACTORS = ["multiply", "real times complex", "mul_conj"]
SOME = ["repeat", "ragged repeat", "real times complex", "avg_pool3d"]
CALLS = ["multiply", "multiply_grad"]

# ---- Ops that do not mix the sharded axis


@each_case
def test_under_explicit_sharding_each_shard_runs_the_kernel(case):
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        check_case(case, mesh)


@each_case
def test_under_shard_map_each_shard_runs_the_kernel(case):
    mesh = mesh_of(AUTO)
    check_case(case, mesh, on_shards(case, mesh))


@each_case
def test_automatic_partitioning_splits_a_kernel(case):
    check_case(case, mesh_of(AUTO))


@each_axis_type
@pytest.mark.parametrize("is_rewritten", [False, True], ids=["called", "rewritten"])
def test_batch_norm_takes_the_statistics_of_the_whole_batch(kind, is_rewritten):
    def plain(x, scale):
        return layers.normalized(x, (0, 1)) * scale

    def ours(x, scale):
        return jaxgrad.batch_norm(x, scale, channels_last=True)[0]

    args = (
        real(BATCH, 512, 16),
        real(BATCH, 512, 16) + np.arange(BATCH, dtype="f")[:, None, None],
        real(16),
    )
    want = evaluated(with_vjp(plain), *args)
    with jax.set_mesh(mesh := mesh_of(kind)):
        args = put_by_batch(mesh, args)
        program = jaxgrad.jit(with_vjp(plain if is_rewritten else ours)).lower(*args).compile()
        assert set(collectives(program)) == {"all-reduce"}
        assert_close(program(*args), want)


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize("mode", ["explicit", "shard_map", "automatic"])
def test_a_replicated_factors_gradient_gets_one_all_reduce(name, mode):
    case, mesh = CASES[name], mesh_of(EXPLICIT if mode == "explicit" else AUTO)
    f = on_shards(case, mesh)(case.ours) if mode == "shard_map" else case.ours
    program = compiled("kernel", with_vjp(f), *put_by_batch(mesh, with_cotangent(case)))
    assert collectives(program) == {"all-reduce": 1}


@pytest.mark.parametrize("mode", ["explicit", "shard_map", "automatic"])
def test_the_default_takes_kernels_on_shards(mode):
    case, mesh = CASES["avg_pool3d"], mesh_of(AUTO if mode == "automatic" else EXPLICIT)
    f = on_shards(case, mesh)(case.ours) if mode == "shard_map" else case.ours
    program = compiled("auto", with_vjp(f), *put_by_batch(mesh, with_cotangent(case)))
    assert (custom_calls(program), collectives(program)) == (["pool", "pool_grad"], {})


@pytest.mark.parametrize("name", SOME)
def test_eager_calls_with_no_mesh_set_keep_their_sharding(name):
    case = CASES[name]
    args = put_by_batch(mesh_of(EXPLICIT), with_cotangent(case)[1:])
    with jaxgrad.default_implementation("kernel"):
        got = case.ours(*args)
    assert got.sharding.spec[0] == "d"
    assert_close(got, jax.jit(case.plain)(*jax.device_get(args)))


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_second_derivatives(name, mode):
    case = CASES[name]
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        wrap = on_shards(case, mesh) if mode == "shard_map" else lambda f: f
        args = put_by_batch(mesh, with_cotangent(case)[1:])
        ours, plain = (gradient(gradient(wrap(f))) for f in (case.ours, case.plain))
        got, want = (compiled("kernel", f, *args) for f in (ours, plain))
        assert set(custom_calls(got)) == {case.forward, case.backward}
        assert set(collectives(got)) <= set(collectives(want))
        assert_close(got(*args), want(*args))


@pytest.mark.parametrize("name", SOME)
def test_vmap_over_a_sharded_axis(name):
    case = CASES[name]
    first, *rest = case.args
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        batch = put(mesh, noise((BATCH, *first.shape), first.dtype), P("d"))
        axes = (0, *(None for _ in rest))
        ours, plain = (gradient(jax.vmap(f, axes)) for f in (case.ours, case.plain))
        check(ours, plain, (batch, *rest), (case.forward, case.backward))


def test_mul_grad_under_vmap_of_one_sharded_factor():
    case = CASES["mul_grad"]
    x, y, dout = case.args
    xs = noise((BATCH, *x.shape), x.dtype)
    ours, plain = (gradient(jax.vmap(f, (0, None, None))) for f in (case.ours, case.plain))
    want = evaluated(plain, xs, y, dout)
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        args = put(mesh, xs, P("d")), y, dout
        program = compiled("kernel", ours, *args)
        assert set(custom_calls(program)) == set(CALLS)
        assert set(collectives(program)) == {"all-reduce"}
        assert_close(program(*args), want)


@each_axis_type
def test_each_shard_may_have_its_own_counts(kind):
    def mapped(repeat):
        f = jax.vmap(lambda x, counts: repeat(x, counts, 0, total_repeat_length=5), (None, 0))
        return lambda x, counts: (f(x, counts), gradient(lambda x: f(x, counts))(x))

    x, counts = real(3, 2), noise((BATCH, 3), jnp.int32) % 3
    want = evaluated(mapped(jnp.repeat), x, counts)
    with jax.set_mesh(mesh := mesh_of(kind)):
        args = put_by_batch(mesh, (x, counts))
        program = compiled("kernel", mapped(jaxgrad.repeat), *args)
        assert set(custom_calls(program)) == {"ragged_expand", "segment_sum"}
        assert collectives(program) == {"all-reduce": 1}
        assert_close(program(*args), want)


# ---- Other meshes


def test_factors_sharded_along_different_axes():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT, EXPLICIT)):
        specs = {(4, 6): P("d", "m"), (4, 1): P("d"), (6,): P("m")}
        args = [put(mesh, real(*shape), spec) for shape, spec in specs.items()]
        check(with_vjp(jaxgrad.multiply), with_vjp(jnp.multiply), args, CALLS)


def test_an_axis_sharded_over_two_mesh_axes():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT, EXPLICIT)):
        x = put(mesh, real(8, 3), P(("d", "m")))
        check(with_vjp(jaxgrad.multiply), with_vjp(jnp.multiply), (x, x, real(3)), CALLS)


def test_a_sharded_factor_and_a_replicated_one_of_its_shape():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        x, y = put(mesh, real(8, 3), P("d")), put(mesh, real(8, 3) + 1, P())
        check(with_vjp(jaxgrad.multiply), with_vjp(jnp.multiply), (x, x, y), CALLS)


def test_a_mask_that_is_not_sharded():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        args = put(mesh, real(8, 3), P("d")), np.array([True, False, True])
        check(jaxgrad.multiply, jnp.multiply, args, ["multiply"])


def test_a_batch_of_one_on_a_mesh_axis_of_one():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT, EXPLICIT, shape=(1, 2))):
        x, y = put(mesh, real(1, 4), P("d", "m")), put(mesh, real(4), P("m"))
        check(with_vjp(jaxgrad.multiply), with_vjp(jnp.multiply), (x, x, y), CALLS)


@pytest.mark.parametrize("name", SOME)
def test_a_mesh_with_an_explicit_and_an_automatic_axis(name):
    with jax.set_mesh(mesh := mesh_of(EXPLICIT, AUTO)):
        check_case(CASES[name], mesh, implementations=("kernel", "auto"))


@pytest.mark.parametrize("name", SOME)
@each_axis_type
def test_shard_map_over_one_of_two_axes(name, kind):
    with jax.set_mesh(mesh := mesh_of(kind, kind)):
        check_case(CASES[name], mesh, on_shards(CASES[name], mesh, axis_names={"d"}), ["kernel"])


def test_explicit_sharding_inside_shard_map():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT, EXPLICIT)):
        x, w = put(mesh, real(4, 6, 3), P("d", "m")), real(3)
        specs = {"in_specs": (P("d"), P()), "out_specs": P("d"), "axis_names": {"d"}}
        ours, plain = (with_vjp(jax.shard_map(m.multiply, **specs)) for m in (jaxgrad, jnp))
        check(ours, plain, (x, x, w), CALLS)


@pytest.mark.parametrize("name", SOME)
def test_shard_map_without_its_checks(name):
    mesh = mesh_of(AUTO)
    check_case(CASES[name], mesh, on_shards(CASES[name], mesh, check_vma=False), ["kernel"])


def test_pmap():
    case = CASES["real times complex"]
    ours, plain = (
        jax.pmap(gradient(f), in_axes=(0, None), backend="cpu") for f in (case.ours, case.plain)
    )
    with jaxgrad.default_implementation("kernel"):
        assert "jaxgrad_multiply_grad" in ours.lower(*case.args).as_text()
        assert_close(ours(*case.args), plain(*case.args))


@each_implementation
@each_axis_type
def test_a_half_precision_sum_across_shards_is_carried_in_float32(kind, implementation):
    x, dout = noise((64, 32), jnp.bfloat16), noise((64, 32), jnp.bfloat16, 1)
    mesh = mesh_of(kind)
    args = put(mesh, x, P("d")), np.ones(32, jnp.bfloat16), put(mesh, dout, P("d"))
    program = compiled(implementation, lambda *args: jaxgrad.mul_grad(*args)[1], *args)
    assert custom_calls(program) == ["multiply_grad"] * (implementation == "kernel")
    assert collectives(program) == {"all-reduce": 1}
    partials = (wide(x) * wide(dout)).reshape(4, 16, 32).sum(1)
    if implementation == "kernel":  # A kernel's result has its operands' dtype.
        partials = wide(partials.astype(jnp.bfloat16))
    assert_rounded(np.asarray(program(*args)), partials.sum(0), abs(partials).sum(0), jnp.bfloat16)


# ---- Ops that mix the sharded axis


def window_means(x, window, stride, padding):
    """As flax pools the middle axis."""
    pads = ((0, 0), (padding, padding), (0, 0))
    return lax.reduce_window(x, 0.0, lax.add, (1, window, 1), (1, stride, 1), pads) / window


def by_hand(half):
    return jnp.concatenate([half, jnp.flip(half[:, 1:-1], 1)], axis=1)


RAGGED = np.arange(16) % 4
MIXING = {
    "flip": (lambda x: jaxgrad.flip(x, 1), lambda x: jnp.flip(x, 1)),
    "tile": (lambda x: jaxgrad.tile(x, (2, 1)), lambda x: jnp.tile(x, (2, 1))),
    "repeat": (lambda x: jaxgrad.repeat(x, 3, 1), lambda x: jnp.repeat(x, 3, 1)),
    "ragged repeat": (lambda x: jaxgrad.repeat(x, RAGGED, 1), lambda x: jnp.repeat(x, RAGGED, 1)),
    "halving": (lambda x: jaxgrad.avg_pool(x, (2,), (2,)), lambda x: window_means(x, 2, 2, 0)),
    "overlapping windows": (
        lambda x: jaxgrad.avg_pool(x, (3,), (2,), [(1, 1)]),
        lambda x: window_means(x, 3, 2, 1),
    ),
    "smoothing": (
        lambda x: jaxgrad.avg_pool(x, (3,), padding="SAME"),
        lambda x: window_means(x, 3, 1, 1),
    ),
    "a global mean": (
        lambda x: jaxgrad.adaptive_avg_pool1d(x, 1, channels_last=True),
        lambda x: x.mean(1, keepdims=True),
    ),
    "hermitian_complete": (lambda x: jaxgrad.hermitian_complete(x, 30, 1), by_hand),
}


def program_across_shards(implementation, f, x, kind, want):
    """`f` and its gradient with the middle axis sharded, checked against `want`."""
    with jax.set_mesh(mesh := mesh_of(kind)):
        sharded = put(mesh, x, P(None, "d"))
        result = compiled(implementation, lambda x: (f(x), gradient(f)(x)), sharded)
        assert_close(result(sharded), want)
        return result


def check_collectives(ours, plain, x, kind, want):
    if kind == EXPLICIT:  # jnp refuses most of these, unless it is told how to shard the result.
        spec = P(None, None if want[0].shape[1] % 4 else "d")
        plain = jax.sharding.auto_axes(plain, out_sharding=spec)
    got, native = (program_across_shards("auto", f, x, kind, want) for f in (ours, plain))
    assert set(collectives(got)) <= set(collectives(native))


@pytest.mark.parametrize("name", MIXING)
@each_axis_type
def test_an_op_that_mixes_a_sharded_axis_needs_no_collective_that_jnp_does_not(name, kind):
    ours, plain = MIXING[name]
    x = real(2, 16, 3)
    want = evaluated(lambda x: (plain(x), gradient(plain)(x)), x)

    if (name, kind) == ("tile", EXPLICIT):
        for f in (ours, plain):
            with pytest.raises(Exception, match="cannot be sharded on dimension 1"):
                program_across_shards("auto", f, x, kind, want)
        return
    check_collectives(ours, plain, x, kind, want)
    assert custom_calls(program_across_shards("kernel", ours, x, kind, want))


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),
    [(8, 3, 3, 0), (8, 4, 4, 0), (12, 5, 5, 0), (12, 3, 2, 1), (20, 2, 3, 0), (36, 5, 4, 2)],
)
@each_axis_type
def test_shards_that_end_within_a_stride_are_not_gathered(size, window, stride, padding, kind):
    def ours(x):
        return jaxgrad.avg_pool(x, (window,), (stride,), [(padding, padding)])

    def plain(x):
        return window_means(x, window, stride, padding)

    x = real(2, size, 3)
    want = evaluated(lambda x: (plain(x), gradient(plain)(x)), x)
    check_collectives(ours, plain, x, kind, want)


def test_adaptive_bins_across_shards():
    x = real(2, 3, 12)
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        got = jaxgrad.adaptive_avg_pool1d(put(mesh, x, P(None, None, "d")), 8)
    assert_close(got, (x @ oracle.adaptive_matrix(12, 8).T).astype(np.float32))


# ---- Types


@pytest.mark.parametrize(
    ("args", "options", "want"),
    [
        ((2, 0), {}, P("d", None)),
        ((2,), {}, P("d")),
        ((2, 0), {"out_sharding": P("d", None)}, P("d", None)),
        ((2, 1), {"out_sharding": P(None, "d")}, P(None, "d")),
        ((np.array([3, 1, 0, 4]), 0), {"out_sharding": P("d", None)}, P("d", None)),
        ((0, 1), {}, P("d", None)),
        ((0, 0), {"out_sharding": P(None, None)}, P(None, None)),
    ],
    ids=str,
)
@each_implementation
def test_the_sharding_of_a_repeat(args, options, want, implementation):
    x = real(4, 6)
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        y = jaxgrad.repeat(put(mesh, x, P("d")), *args, **options, implementation=implementation)
    assert jax.typeof(y).sharding.spec == want
    assert y.shape == np.repeat(x, *args).shape
    if y.size:  # JAX cannot fetch an empty sharded array.
        assert_close(y, np.repeat(x, *args))


def test_flattening_an_array_that_is_sharded_on_a_later_axis_takes_out_sharding():
    x = real(3, 4)
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        y = jaxgrad.repeat(put(mesh, x, P(None, "d")), 2, out_sharding=P("d"))
    assert jax.typeof(y).sharding.spec == P("d")
    assert_close(y, np.repeat(x, 2))


@each_implementation
def test_counts_for_an_unsharded_array_under_an_explicit_mesh(implementation):
    with jax.set_mesh(mesh_of(EXPLICIT)):
        y = jaxgrad.repeat(jnp.arange(3.0), jnp.array([0, 2, 1]), implementation=implementation)
    assert y.tolist() == [1, 1, 2]


def test_factors_whose_shardings_conflict_are_refused_as_in_jnp():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT, EXPLICIT)):
        x, y = put(mesh, real(4), P("d")), put(mesh, real(4), P("m"))
        for multiply in (jaxgrad.multiply, jnp.multiply):
            with pytest.raises(Exception, match="incompatible shardings"):
                multiply(x, y)


def test_a_reduced_weight_has_an_unreduced_gradient_as_in_jnp():
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        scale = w = put(mesh, real(2, 3), P(reduced={"d"}))
        batch = put(mesh, real(8, 2), P("d"))

        def weights_gradient(lib):
            f = jax.jit(jax.grad(lambda w: (batch @ lib.multiply(scale, w)).sum()))
            return jax.typeof(dw := f(w)), jax.sharding.reshard(dw, P())

        (got_type, got), (want_type, want) = map(weights_gradient, (jaxgrad, jnp))
    assert got_type == want_type
    assert_close(got, want)


def test_a_repeat_by_counts_of_one_has_jnps_sharding():
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))):
        ours, plain = (lib.repeat(np.eye(3), np.ones(3, int), 0) for lib in (jaxgrad, jnp))
    assert ours.sharding == plain.sharding
