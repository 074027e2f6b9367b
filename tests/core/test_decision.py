"""The "auto" rule on the CPU, read from the lowered program."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from jaxgrad._core.op import OPS
from jaxgrad._native.call import KernelCall

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="this is the CPU's rule")

LARGE = (512, 512)
FROM_0_12 = jax.__version_info__ >= (0, 12)


def kernels_in(f, *shapes, dtype=jnp.float32):
    arguments = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    with jaxgrad.default_implementation("auto"):
        text = jax.jit(lambda *args: f(*args)).lower(*arguments).as_text()
    return re.findall(r"custom_call @jaxgrad_(\w+)_v\d", text)


def sines(y):
    return jnp.sum(jnp.sin(y))


def gradient(op, loss=sines):
    return lambda *args: jax.grad(lambda args: loss(op(*args)).astype(jnp.float32))(args)


def test_elementwise_forward_passes_are_left_to_fuse():
    assert kernels_in(lambda x: jaxgrad.multiply(jaxgrad.tile(x, 2), 3.0), LARGE) == []


def test_a_call_on_concrete_arrays_has_nothing_to_fuse_with(monkeypatch):
    taken = []
    emit = KernelCall.emit
    monkeypatch.setattr(
        KernelCall,
        "emit",
        lambda call, *args: taken.append(call.name) or emit(call, *args),
    )
    with jaxgrad.default_implementation("auto"):
        jaxgrad.tile(jnp.ones((3, 7)), (2, 5))
        jaxgrad.tile(jnp.ones((301, 307)), (2, 5))
    assert taken == ["expand_v1"]


SMALL_OPS = [
    jaxgrad.flip,
    lambda x: jaxgrad.avg_pool1d(x, 3, 1, 1),
    lambda x: jaxgrad.repeat(x, np.array([2, 0, 1, 1]), 0),
    lambda x: jaxgrad.hermitian_complete(x[:, :4], 6, 1),
]


@pytest.mark.parametrize("op", SMALL_OPS)
def test_a_small_loop_holds_no_custom_call(op):
    def loop(x):
        return jax.lax.fori_loop(0, 5000, lambda _, x: op(x) * 0.5 + 1, x)

    assert kernels_in(loop, (4, 6)) == []


def test_a_flip_of_which_a_slice_is_read_is_never_built():
    f = jax.jit(lambda x: jaxgrad.flip(x, 0)[:4] + 1)
    compiled = f.lower(jax.ShapeDtypeStruct((2048, 2048), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize(("dtype", "want"), [(jnp.float32, []), (jnp.bfloat16, ["pool"])])
def test_global_pooling_is_a_plain_sum_and_its_gradient_a_broadcast(dtype, want):
    mean = gradient(lambda x: jaxgrad.adaptive_avg_pool1d(jnp.sin(x), 1))
    assert kernels_in(mean, (1024, 512), dtype=dtype) == want


def squares_of_a_product(y):
    return jnp.sum(((y + 1) @ jnp.ones((y.shape[-1], 8), y.dtype)) ** 2)


@pytest.mark.parametrize(
    ("count", "axis", "dtype", "loss", "want"),
    [
        (32, 0, jnp.float32, sines, []),
        (4, 0, jnp.float32, squares_of_a_product, []),
        (32, 0, jnp.float32, squares_of_a_product, ["reduce"]),
        (4, 1, jnp.float32, sines, ["reduce"]),
        (32, 1, jnp.float32, sines, ["reduce"] * FROM_0_12),
        (4, 0, jnp.bfloat16, sines, ["reduce"]),
    ],
)
def test_xla_keeps_the_float32_sums_of_rows_that_it_can_fuse(count, axis, dtype, loss, want):
    f = gradient(lambda x: jaxgrad.repeat(x, count, axis), loss)
    assert kernels_in(f, LARGE, dtype=dtype) == want


def test_newer_xla_is_slow_at_sums_of_narrow_rows():
    f = gradient(lambda x: jaxgrad.repeat(x, 32, 0))
    assert kernels_in(f, (4096, 3)) == ["reduce"] * FROM_0_12


@pytest.mark.parametrize(
    ("channels", "dtype", "want"),
    [
        (3, jnp.float16, []),
        (21, jnp.float16, ["multiply_grad"]),
        (3, jnp.bfloat16, ["multiply_grad"]),
    ],
)
def test_xla_keeps_a_float16_sum_over_a_few_channels(channels, dtype, want):
    shapes = (100000, channels), (100000, 1), (100000, channels)
    assert kernels_in(jaxgrad.mul_grad, *shapes, dtype=dtype) == want


@pytest.mark.parametrize(
    ("other", "dtype", "loss", "want"),
    [
        ((512,), jnp.float32, sines, ["multiply_grad"] * FROM_0_12),
        ((512,), jnp.float32, squares_of_a_product, ["multiply_grad"]),
        ((512,), jnp.float16, sines, ["multiply_grad"]),
        (LARGE, jnp.float16, sines, []),
    ],
)
def test_multiplys_gradient_takes_the_kernel_for_sums_that_xla_cannot_fuse(
    other, dtype, loss, want
):
    assert kernels_in(gradient(jaxgrad.multiply, loss), LARGE, other, dtype=dtype) == want


@pytest.mark.parametrize("loss", [jnp.sum, jnp.mean, lambda y: (3 * y).sum(0).max()])
def test_a_cotangent_that_is_a_broadcast_is_never_built(loss):
    assert kernels_in(gradient(lambda x: jaxgrad.repeat(x, 8, 1), loss), LARGE) == []
    assert kernels_in(gradient(jaxgrad.multiply, loss), LARGE, (512,)) == []


def test_a_cotangent_that_is_an_argument_is_in_memory():
    assert kernels_in(jaxgrad.mul_grad, LARGE, LARGE, LARGE) == ["multiply_grad"]


def test_explain_tells_apart_equal_ops_with_different_neighbours():
    def f(x, y, dout):
        return jaxgrad.mul_grad(x, y, jnp.sin(dout)), jaxgrad.mul_grad(x, y, dout)

    with jaxgrad.default_implementation("auto"):
        report = jaxgrad.explain(f, *[jax.ShapeDtypeStruct(LARGE, jnp.float32)] * 3)
    assert [row.implementation for row in report] == ["xla", "kernel"]


@pytest.mark.parametrize("op", OPS.values(), ids=lambda op: op.name)
def test_an_ops_rules_have_distinct_ids_and_end_with_one_that_always_applies(op):
    for rules in filter(None, (op.on_cpu, op.on_gpu)):
        assert len({rule.id for rule in rules}) == len(rules)
        assert rules[-1].applies(None)
