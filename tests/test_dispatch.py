"""The "auto" rule on the CPU, read from the lowered program."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxgrad

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="this is the CPU's rule")

LARGE = (512, 512)


def kernels_in(f, *shapes, dtype=jnp.float32):
    arguments = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    with jaxgrad.default_implementation("auto"):
        text = jax.jit(lambda *args: f(*args)).lower(*arguments).as_text()
    return re.findall(r"custom_call @jaxgrad_(\w+)_v\d", text)


def gradient(op, loss=lambda y: jnp.sum(jnp.abs(y) ** 2)):
    return lambda *args: jax.grad(lambda args: loss(op(*args)).astype(jnp.float32))(args)


def test_elementwise_forward_passes_are_left_to_fuse():
    assert kernels_in(lambda x: jaxgrad.multiply(jaxgrad.tile(x, 2), 3.0), LARGE) == []


def test_a_call_on_concrete_arrays_has_nothing_to_fuse_with(monkeypatch):
    taken = []
    emit = jaxgrad._kernels.KernelCall.emit
    monkeypatch.setattr(
        jaxgrad._kernels.KernelCall,
        "emit",
        lambda call, *args: taken.append(call.name) or emit(call, *args),
    )
    with jaxgrad.default_implementation("auto"):
        jaxgrad.tile(jnp.ones((3, 7)), (2, 5))
        jaxgrad.tile(jnp.ones((301, 307)), (2, 5))
    assert taken == ["expand_v1"]


def test_flip_takes_the_kernel_at_every_size():
    assert kernels_in(jaxgrad.flip, (2,)) == ["reverse"]


def test_pooling_takes_the_kernel_unless_it_is_tiny():
    halve = gradient(lambda x: jaxgrad.avg_pool1d(x, 2))
    assert kernels_in(halve, LARGE) == ["pool", "pool_grad"]
    assert kernels_in(halve, (4, 4)) == []


def test_the_gradient_of_global_pooling_is_a_broadcast_to_fuse():
    assert kernels_in(gradient(lambda x: jaxgrad.adaptive_avg_pool1d(x, 1)), LARGE) == ["pool"]


@pytest.mark.parametrize(
    ("count", "axis", "dtype", "want"),
    [
        (4, 0, jnp.float32, []),
        (32, 0, jnp.float32, ["reduce"]),
        (4, 1, jnp.float32, ["reduce"]),
        (4, 0, jnp.bfloat16, ["reduce"]),
    ],
)
def test_only_a_few_float32_copies_of_rows_are_summed_by_xla(count, axis, dtype, want):
    assert (
        kernels_in(gradient(lambda x: jaxgrad.repeat(x, count, axis)), LARGE, dtype=dtype) == want
    )


@pytest.mark.parametrize(
    ("shapes", "dtype", "want"),
    [
        ((LARGE, (512,)), jnp.float32, ["multiply_grad"]),
        ((LARGE, LARGE), jnp.float32, []),
        (((512, 1), (512,)), jnp.float32, []),
        (((512, 1), (512,)), jnp.float16, ["multiply_grad"]),
        ((LARGE, (512,)), jnp.complex64, []),
    ],
)
def test_multiplys_gradient_takes_the_kernel_for_real_sums(shapes, dtype, want):
    assert kernels_in(gradient(jaxgrad.multiply), *shapes, dtype=dtype) == want


@pytest.mark.parametrize("loss", [jnp.sum, jnp.mean, lambda y: (3 * y).sum(0).max()])
def test_a_cotangent_that_is_a_broadcast_is_never_built(loss):
    assert kernels_in(gradient(lambda x: jaxgrad.tile(x, (8, 8)), loss), LARGE) == []
    assert kernels_in(gradient(jaxgrad.multiply, loss), LARGE, (512,)) == []


def test_a_cotangent_that_is_an_argument_is_in_memory():
    assert kernels_in(jaxgrad.mul_grad, LARGE, LARGE, LARGE) == ["multiply_grad"]


def test_explain_tells_apart_equal_ops_with_different_neighbours():
    def f(x, y, dout):
        return jaxgrad.mul_grad(x, y, jnp.sin(dout)), jaxgrad.mul_grad(x, y, dout)

    with jaxgrad.default_implementation("auto"):
        report = jaxgrad.explain(f, *[jax.ShapeDtypeStruct(LARGE, jnp.float32)] * 3)
    assert [row.implementation for row in report] == ["xla", "kernel"]
