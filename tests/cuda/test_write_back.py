"""A GPU's XLA would run a custom call from one slice of a buffer straight into another."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgrad
from jaxgrad._native import backends
from jaxgrad._rewrite import program
from tests.cuda import h100
from tests.cuda.gpu_check import RUNS
from tests.optimize.checks import assert_equivalent, sum_pool
from tests.support.catalogue import CASES
from tests.support.harness import custom_calls, noise, with_vjp

SHAPE = 8, 4, 64, 64

# Each keeps the shape of four maps. "auto" takes the first three on a GPU.
OPS = {
    "pool": lambda x: jaxgrad.avg_pool2d(x, 9, 1, 4),
    "rewritten pool": jaxgrad.jit(lambda x: sum_pool(x, (1, 1, 9, 9), (1,) * 4, "SAME")),
    "resize": lambda x: jaxgrad.interpolate(x.reshape(4, 4, 32, 128), 64, mode="bilinear"),
    "flip": lambda x: jaxgrad.flip(x, (0, 3)),
    "max pool": lambda x: jaxgrad.max_pool2d(x, 3, 1, 1),
    "multiply": lambda x: jaxgrad.multiply(x, x[:1]),
    "tile": lambda x: jaxgrad.tile(x[:2], (2, 1, 1, 1)),
}


def in_a_loop(op, x):
    def step(i, x):
        return lax.dynamic_update_slice_in_dim(x, op(lax.dynamic_slice_in_dim(x, i, 4)), i + 1, 0)

    return lax.fori_loop(0, 3, step, x)


UPDATES = {
    "shifted": lambda op, x: x.at[2:6].set(op(x[1:5])),
    "in place": lambda op, x: x.at[2:6].set(op(x[2:6])),
    "in a loop": in_a_loop,
}


def writing_back(op, update):
    return jax.jit(lambda x: UPDATES[update](OPS[op], x * 2))


def is_run_in_place(compiled):
    """Whether a fusion holds both a kernel and an update of a slice."""
    bodies = re.findall(r"^%dynamic.slice.fusion.*?^}", compiled.as_text(), re.M | re.S)
    return any('_target="jaxgrad_' in body and "dynamic-update-slice(" in body for body in bodies)


def for_an_h100(f):
    pytest.importorskip("jaxgrad._cuda", reason="jaxgrad was built without nvcc")
    return h100.lower(f, jax.ShapeDtypeStruct(SHAPE, jnp.float32)).compile()


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("op", OPS)
def test_on_the_device(op, update):
    with jaxgrad.default_implementation("kernel"):
        ours = writing_back(op, update).lower(noise(SHAPE)).compile()
    assert custom_calls(ours)
    for seed in range(RUNS):
        x = noise(SHAPE, seed=seed)
        with jax.disable_jit(), jaxgrad.default_implementation("xla"):
            want = writing_back(op, update)(jnp.asarray(x))
        assert_equivalent(ours(x), want)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize(
    ("op", "implementation"),
    [*((op, "kernel") for op in OPS), *((op, "auto") for op in [*OPS][:3])],
)
def test_compiled_for_an_h100(op, implementation, update, monkeypatch):
    monkeypatch.setattr(program, "expected_platform", lambda: "cuda")
    with jaxgrad.default_implementation(implementation):
        compiled = for_an_h100(writing_back(op, update))
    assert custom_calls(compiled) and not is_run_in_place(compiled)


def exported(f, *args):
    targets = map(jax.export.DisabledSafetyCheck.custom_call, jaxgrad.primitives.KERNEL_TARGETS)
    with jaxgrad.default_implementation("kernel"):
        return jax.export.export(jax.jit(f), platforms=["cuda"], disabled_checks=[*targets])(*args)


def test_an_export_compiled_for_an_h100():
    pytest.importorskip("jaxgrad._cuda", reason="jaxgrad was built without nvcc")
    flip = exported(OPS["flip"], noise((4, *SHAPE[1:]))).call
    compiled = for_an_h100(lambda x: UPDATES["shifted"](flip, x * 2))
    assert custom_calls(compiled) and not is_run_in_place(compiled)


def test_the_fusion_shows_for_an_h100_without_the_barrier():
    """This is what lets the tests above fail."""
    bare = backends.Backend(pytest.importorskip("jaxgrad._cuda"))
    with backends.substituted("cuda", bare):
        assert is_run_in_place(for_an_h100(writing_back("pool", "shifted")))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_cuda])
def test_every_call_has_its_barriers(name):
    pytest.importorskip("jaxgrad._cuda", reason="jaxgrad was built without nvcc")
    case = CASES[name]
    dout = jax.eval_shape(case.ours, *case.args)
    text = exported(with_vjp(case.ours), dout, *case.args).mlir_module()
    assert (
        2 * text.count("custom_call @jaxgrad_") == text.count("stablehlo.optimization_barrier") > 0
    )
