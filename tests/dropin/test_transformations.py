"""Every op under every transformation gives what plain jnp gives, by kernel and by XLA."""

import dataclasses
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jaxgrad
from tests.support.catalogue import (
    CASES,
    MODEL_SIZE,
    assert_close,
    compiled,
    each_case,
    each_linear_case,
    evaluated,
    gradient,
    only,
    scalar,
    sized,
)
from tests.support.harness import custom_calls, noise, wide, with_vjp

pytestmark = pytest.mark.usefixtures("quick_compiles")

each_implementation = pytest.mark.parametrize("implementation", ["kernel", "xla"])


def check(case, transformed, *args, kernels):
    """`transformed(f, *args)` is the same for our op as for plain jnp, and runs these kernels."""
    want = evaluated(lambda *args: transformed(case.plain, *args), *args)
    for implementation in ("kernel", "xla"):
        program = compiled(implementation, lambda *args: transformed(case.ours, *args), *args)
        assert set(custom_calls(program)) == (set(kernels) if implementation == "kernel" else set())
        assert_close(program(*args), want)


def both(case):
    return case.forward, case.backward


def like(tree, seed=3):
    return jax.tree.map(lambda x: noise(x.shape, x.dtype, seed), tree)


def stacked(x, axis, size=2):
    return np.stack([like(x, seed) for seed in range(size)], axis)


# ---- Derivatives


@each_case
def test_first_derivatives_in_both_modes(case):
    def derivatives(f, *args):
        y, linear = jax.linearize(f, *args)
        return {
            "jvp": jax.jvp(f, args, like(args)),
            "linearize": linear(*like(args, 4)),
            "vjp": jax.vjp(f, *args)[1](like(y)),
            "last operand only": jax.grad(scalar(f), len(args) - 1)(*args),
        }

    check(case, derivatives, *case.args, kernels=both(case))


@each_linear_case
def test_linear_transpose_and_its_transpose(case):
    def transposes(f, *args):
        *fixed, last = args
        y = jax.eval_shape(f, *args)
        once = jax.linear_transpose(lambda last: f(*fixed, last), last)
        return once(like(y)), jax.linear_transpose(once, y)((last,))

    check(case, transposes, *case.args, kernels=both(case))


def mixes_real_and_complex(case):
    return {"f", "c"} <= {x.dtype.kind for x in case.args}


@pytest.mark.parametrize(
    "name", [n for n, case in CASES.items() if not mixes_real_and_complex(case)]
)
@each_implementation
def test_strict_promotion_refuses_no_op(name, implementation):
    case = CASES[name]

    def lowered():
        with jaxgrad.default_implementation(implementation):
            return jax.jit(with_vjp(case.ours)).lower(cotangent, *case.args)

    cotangent = like(jax.eval_shape(case.plain, *case.args))
    want = lowered().out_info
    with jax.numpy_dtype_promotion("strict"):
        assert lowered().out_info == want


def on_a_plane(f, args):
    """`f` of two real coordinates. Jacobians take no complex input, and this keeps them small."""
    u, v = like(args, 5), like(args, 6)
    return lambda t: f(*(x + t[0] * a + t[1] * b for x, a, b in zip(args, u, v, strict=True)))


@only(
    "tile", "repeat", "flip", "multiply", "avg_pool3d", "attention", "layer_norm", "cross-entropy"
)
def test_jacobians_and_hessians(case):
    def derivatives(f, t):
        return jax.hessian(on_a_plane(scalar(f), case.args))(t)  # It is jacfwd of jacrev.

    kernels = [case.forward] if case.is_smooth else both(case)
    check(case, derivatives, np.float32([0.25, -0.5]), kernels=kernels)


@only("tile", "ragged repeat", "mul_conj", "adaptive pooling", "hermitian_complete")
def test_third_derivatives(case):
    def third(f, t):
        directions = like(case.args, 5)

        def loss(t):
            return scalar(f)(*(x + t * u for x, u in zip(case.args, directions, strict=True)))

        return jax.grad(lambda t: jax.jvp(jax.grad(loss), (t,), (t,))[1])(t)

    check(case, third, np.float32(0.5), kernels=both(case))


@pytest.mark.stress
@each_case
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("middle", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_third_derivatives_in_every_order_of_modes(case, outer, middle, inner):
    def third(f, t):
        return outer(middle(inner(on_a_plane(scalar(f), case.args))))(t)

    kernels = both(case) if jax.jacrev in (outer, middle, inner) else [case.forward]
    kernels = kernels if outer is jax.jacrev or not case.is_smooth else [case.forward]
    check(case, third, np.float32([0.25, -0.5]), kernels=kernels)


@each_case
@pytest.mark.parametrize(
    "implementation", ["kernel", pytest.param("xla", marks=pytest.mark.stress)]
)
def test_derivatives_match_finite_differences_in_x64(x64, case, implementation):
    args = tuple(map(wide, case.args))
    implementation = "auto" if case.is_smooth else implementation
    program = compiled(implementation, case.ours, *args)
    assert custom_calls(program) == [case.forward] * (implementation == "kernel")
    assert_close(program(*args), evaluated(case.plain, *args))
    with jaxgrad.default_implementation(implementation):
        check_grads(jax.jit(case.ours), args, order=2, modes=("fwd", "rev"))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_custom_vjp])
def test_grad_runs_the_custom_vjp_rule(name):
    case = CASES[name]
    called = set()
    # A cached trace would run no rule at all, and no other test has these shapes.
    args = [np.zeros((7, *x.shape[1:]), x.dtype) if len(x) == 4 else x for x in case.args]
    sys.setprofile(lambda frame, *_: called.add((frame.f_globals.get("__name__"), frame.f_code)))
    try:
        jax.make_jaxpr(gradient(case.ours))(*args)
    finally:
        sys.setprofile(None)
    ours = {code.co_name for module, code in called if str(module).startswith("jaxgrad.")}
    assert ours & {"op_bwd", "_product_bwd"}


@each_case
def test_a_pullback_makes_only_the_calls_that_it_needs(case):
    def pullback(dout, *args):
        return jax.vjp(case.ours, *args)[1](dout)

    dout = like(jax.eval_shape(case.plain, *case.args))
    calls = custom_calls(compiled("kernel", pullback, dout, *case.args))
    assert sorted(calls) == sorted([case.backward, *case.also_backward])


@pytest.mark.parametrize("axes", [(0, None), (0, 0)], ids=str)
def test_batched_tangents_of_unbatched_factors_can_be_transposed(axes):
    case = CASES["multiply"]

    def pulled_back(f, x, y, dx, dy):
        def tangent(x, y, dx, dy):
            return jax.vmap(lambda dx, dy: jax.jvp(f, (x, y), (dx, dy))[1], axes)(dx, dy)

        return gradient(gradient(tangent))(x, y, dx, dy)

    tangents = (x if a is None else stacked(x, a) for x, a in zip(case.args, axes, strict=True))
    check(case, pulled_back, *case.args, *tangents, kernels=both(case))


@pytest.mark.parametrize("name", ["tile", "flip", "ragged repeat"])
def test_integers_can_be_transposed(name):
    case = CASES[name]
    x = noise(case.args[0].shape, jnp.int32)
    dout = like(jax.eval_shape(case.plain, x))
    got, want = (jax.jit(jax.linear_transpose(f, x))(dout)[0] for f in (case.ours, case.plain))
    np.testing.assert_array_equal(got, want, strict=True)


# ---- vmap


@each_case
def test_vmap_on_any_axis_is_one_call(case):
    axes = range(max(x.ndim for x in case.args) + 1)
    in_axes = [tuple(min(axis, x.ndim) for x in case.args) for axis in axes]
    batches = [tuple(map(stacked, case.args, where)) for where in in_axes]

    def mapped(f, batches):
        return [jax.vmap(f, where)(*batch) for where, batch in zip(in_axes, batches, strict=True)]

    check(case, mapped, batches, kernels=[case.forward])
    with jaxgrad.default_implementation("kernel"):
        text = jax.jit(jax.vmap(case.ours, in_axes[1])).lower(*batches[1]).as_text()
    assert text.count("custom_call") == 1
    assert "while" not in text


@only("tile", "ragged repeat", "flip", "mul_grad", "avg_pool3d", "hermitian_complete", "layer_norm")
def test_nested_vmap_inside_and_outside_grad(case):
    def nested(f, *args):
        return jax.vmap(gradient(jax.vmap(f, -1, -1)), 1)(*args)

    args = (stacked(stacked(x, -1), 1, size=3) for x in case.args)
    check(case, nested, *args, kernels=both(case))


@pytest.mark.parametrize("name", ["real times complex", "conjugate mul_grad", "attention"])
def test_vmap_of_one_operand(name):
    case = CASES[name]

    def one_at_a_time(f, *args):
        results = []
        for i, x in enumerate(args):
            axes = tuple(1 if j == i else None for j in range(len(args)))
            batch = (*args[:i], jnp.stack([x, 2 * x], 1), *args[i + 1 :])
            results += gradient(jax.vmap(f, axes))(*batch), jax.vmap(gradient(f), axes)(*batch)
        return results

    check(case, one_at_a_time, *case.args, kernels=both(case))


@pytest.mark.parametrize("axes", [(None, 0), (2, None), (1, 1)], ids=str)
def test_vmap_of_counts(axes):
    x, counts = noise((2, 3)), np.int32([[2, 0, 3], [1, 1, 1], [0, 9, 0]])
    x = x if axes[0] is None else stacked(x, axes[0], size=3)
    counts = counts[0] if axes[1] is None else counts

    def mapped(repeat, x, counts):
        f = jax.vmap(lambda x, counts: repeat(x, counts, 1, total_repeat_length=5), axes)
        return f(x, counts), jax.grad(scalar(f))(x, counts)

    case = CASES["ragged repeat"]
    functions = dataclasses.replace(case, ours=jaxgrad.repeat, plain=jnp.repeat)
    check(functions, mapped, x, counts, kernels=both(case))


@only("ragged repeat", "multiply")
def test_vmap_over_nothing(case):
    def empty(f, *args):
        return jax.vmap(f)(*args), jax.vmap(gradient(f))(*args)

    args = [np.zeros((0, *x.shape), x.dtype) for x in case.args]
    with jaxgrad.default_implementation("kernel"):
        got = jax.jit(lambda *args: empty(case.ours, *args))(*args)
    assert_close(got, jax.jit(lambda *args: empty(case.plain, *args))(*args))


# ---- Control flow and the rest


@only("ragged repeat", "flip", "multiply", "avg_pool3d", "attention")
def test_scan_cond_and_checkpoint_under_grad(case):
    def looped(f, *args):
        def step(total, taken):
            term = lax.cond(taken, jax.checkpoint(scalar(f)), lambda *_: total, *args)
            return total / 2 + term, None

        return lax.scan(step, jnp.float32(1), np.array([True, False, True]))[0]

    def derivative(f, *args):
        return jax.value_and_grad(lambda args: looped(f, *args))(args)

    check(case, derivative, *case.args, kernels=both(case))


@only("tile", "mul_conj", "adaptive pooling", "hermitian_complete")
def test_while_loop_under_jvp(case):
    def looped(f, *args):
        def step(state):
            i, _ = state
            return i + 1, f(*(x * i.astype(x.dtype) for x in args))

        start = jnp.int32(1), like(jax.eval_shape(f, *args))
        return lax.while_loop(lambda state: state[0] < 3, step, start)[1]

    def derivative(f, *args):
        return jax.jvp(lambda *args: looped(f, *args), args, like(args))

    check(case, derivative, *case.args, kernels=[case.forward])


@each_implementation
@pytest.mark.parametrize("name", ["flip", "mul_conj"])  # A result can take over an operand's room.
def test_donation(name, implementation):
    case = CASES[name]
    donated, *rest = map(jnp.array, case.args)
    with jaxgrad.default_implementation(implementation):
        got = jax.jit(case.ours, donate_argnums=0)(donated, *rest)
    assert donated.is_deleted()
    assert_close(got, case.plain(*case.args))


@each_case
def test_disable_jit(case):
    def results(f):
        y, pullback = jax.vjp(f, *case.args)
        return f(*case.args), pullback(like(y))

    with jax.disable_jit(), jaxgrad.default_implementation("kernel"):
        got = results(case.ours)
    assert_close(got, evaluated(lambda: results(case.plain)))


@pytest.mark.parametrize("x", [2.0, np.arange(3.0)], ids=["a Python scalar", "NumPy's float64"])
def test_disable_jit_converts_operands_as_jit_does(x):
    def results(lib):
        return lib.tile(x, 2), lib.repeat(x, 2), lib.flip(x), lib.multiply(x, x)

    with jax.disable_jit():
        got = results(jaxgrad)
    assert list(map(jax.typeof, got)) == list(map(jax.typeof, results(jnp)))
    assert_close(got, results(jnp))


@each_case
def test_eval_shape(case):
    ours, plain = (jax.eval_shape(f, *case.args) for f in (case.ours, case.plain))
    assert ours == plain


# ---- The default implementation


def test_the_default_is_part_of_jits_cache_key():
    f, x = jax.jit(CASES["tile"].ours), CASES["tile"].args[0]
    for name in ("kernel", "xla", "kernel"):
        with jaxgrad.default_implementation(name):
            assert custom_calls(f.lower(x).compile()) == ["expand"] * (name == "kernel")


@each_case
@each_implementation
def test_a_backward_pass_keeps_the_default_of_its_forward_pass(case, implementation):
    with jaxgrad.default_implementation(implementation):
        y, pullback = jax.vjp(case.ours, *case.args)
    with jaxgrad.default_implementation("xla" if implementation == "kernel" else "kernel"):
        text = jax.jit(pullback).lower(y).as_text()
    assert ("jaxgrad_" + case.backward in text) == (implementation == "kernel")


def test_the_argument_outranks_the_default():
    for default, given, calls in (("xla", "kernel", ["reverse"]), ("kernel", "xla", [])):
        program = compiled(
            default, lambda x, i=given: jaxgrad.flip(x, implementation=i), noise([3])
        )
        assert custom_calls(program) == calls


def test_the_default_stays_in_its_thread():
    def tile_int4():  # There is no kernel for it, so this fails if "kernel" is the default.
        return jaxgrad.tile(jnp.ones(2, jnp.int4), 2)

    results = []
    with jaxgrad.default_implementation("kernel"):
        with pytest.raises(ValueError, match="no kernel for int4"):
            tile_int4()
        thread = threading.Thread(target=lambda: results.append(tile_int4()))
        thread.start()
        thread.join()
    assert results[0].tolist() == [1, 1, 1, 1]


# ---- Memory

LARGE = sized(MODEL_SIZE)
MAXIMA = LARGE.pop("max pool")


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64], ids=["real", "complex"])
def test_a_backward_pass_needs_little_room_besides_its_results(name, dtype):
    f, shapes = LARGE[name].op, LARGE[name].shapes
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    dout = jax.eval_shape(f, *args)
    program = compiled("kernel", lambda dout, *args: jax.vjp(f, *args)[1](dout), dout, *args)
    assert len(custom_calls(program)) == 1
    largest = max(x.size * x.dtype.itemsize for x in (dout, *args))
    assert program.memory_analysis().temp_size_in_bytes < largest / 10 + 2**20


def test_max_poolings_backward_pass_needs_room_only_for_the_maxima_and_their_indices():
    x = jax.ShapeDtypeStruct(*MAXIMA.shapes, jnp.float32)
    dout = jax.eval_shape(MAXIMA.op, x)
    program = compiled("kernel", lambda dout, x: jax.vjp(MAXIMA.op, x)[1](dout), dout, x)
    assert sorted(custom_calls(program)) == MAXIMA.kernels
    assert program.memory_analysis().temp_size_in_bytes < 8 * dout.size + 2**20


@pytest.mark.parametrize("implementation", ["auto", "kernel", "xla"])
def test_a_gradient_that_ignores_the_batched_factor_is_unbatched(implementation):
    def gradients(x):
        return jax.vjp(jaxgrad.multiply, x, jnp.arange(3.0))[1](jnp.ones(3))

    with jaxgrad.default_implementation(implementation):
        dx, _ = jax.vmap(gradients, out_axes=(None, 0))(jnp.ones((2, 3)))
    assert dx.tolist() == [0, 1, 2]
