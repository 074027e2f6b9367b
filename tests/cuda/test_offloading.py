"""An op that a GPU's program runs on its host, where the CUDA plugin knows none of our targets."""

import jax
import pytest
from jax.experimental.compute_on import compute_on

import jaxgrad
from tests.cuda import h100
from tests.support.harness import custom_calls

pytest.importorskip("jaxgrad._cuda", reason="jaxgrad was built without nvcc")

X = jax.ShapeDtypeStruct((4, 16, 64, 64), "float32")


def on_host(f):
    h100.device()
    return compute_on(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def pool(x):
    return jaxgrad.avg_pool2d(x, 9, 1, 4)


@pytest.mark.parametrize("inner", [pool, jax.jit(pool), jax.grad(lambda x: pool(x).var())])
def test_it_is_left_to_xla_and_the_rest_keeps_its_kernel(inner):
    compiled = h100.lower(lambda x: jaxgrad.avg_pool2d(on_host(inner)(x), 8, 1), X).compile()
    assert custom_calls(compiled) == ["pool"]


def test_a_function_that_runs_in_both_places_has_no_kernel_on_the_host():
    shared = jax.jit(pool)
    assert len(custom_calls(h100.lower(lambda x: on_host(shared)(shared(x)), X).compile())) <= 1


def test_a_kernel_that_is_asked_for_is_an_error():
    with jaxgrad.default_implementation("kernel"), pytest.raises(ValueError, match="on the host"):
        h100.lower(on_host(pool), X)
