"""Seeded random programs give what `jax.jit` gives, in every dtype and under JAX's flags."""

import contextlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from tests.optimize import programs
from tests.optimize.checks import LAYERS, ours
from tests.support.harness import INEXACT, noise, wide

pytestmark = pytest.mark.usefixtures("quick_compiles")

FLAGS = {
    "none": contextlib.nullcontext,
    "x64": lambda: jax.enable_x64(True),
    "scoped x64": contextlib.nullcontext,
    "ranks": lambda: jax.numpy_rank_promotion("raise"),
    "dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "highest": lambda: jax.default_matmul_precision("highest"),
    "algorithm": lambda: jax.default_matmul_precision("F32_F32_F32"),
    "nans": lambda: jax.debug_nans(True),
    "leaks": jax.checking_leaks,
    "checks": lambda: jax.enable_checks(True),
    "keys": lambda: jax.debug_key_reuse(True),
    "old bits": lambda: jax.threefry_partitionable(False),
    "other bits": lambda: jax.default_prng_impl("rbg"),
    "transfers": lambda: jax.transfer_guard("disallow"),
}


def with_derivatives(f):
    def g(*args):
        results, pullback = jax.vjp(f, *args)
        weights = [noise(y.shape, y.dtype, seed=3) for y in results]
        return results, pullback(weights), jax.jvp(f, args, args)[1]

    return g


def in_x64(f):
    def g(*args):
        with jax.enable_x64(True):
            results = f(*(x.astype("c16" if jnp.iscomplexobj(x) else "f8") for x in args))
            return jax.tree.map(lambda y: y.astype(args[0].dtype), results)

    return g


def enabled(f, *args):
    with jaxgrad.enable():
        return jax.jit(f)(*args)


# Each takes what differentiates, the program and its arguments.
TOOLS = {
    "jit": lambda outer, f, *args: jaxgrad.jit(outer(f))(*args),
    "jit inside": lambda outer, f, *args: jax.jit(outer(jaxgrad.jit(f)))(*args),
    "optimize inside": lambda outer, f, *args: jax.jit(outer(jaxgrad.optimize(f)))(*args),
    "enable": lambda outer, f, *args: enabled(outer(f), *args),
}


def assert_alike(got, want):
    """XLA carries some half-precision sums in half precision, so those programs are one step."""
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    for a, b in zip(*map(jax.tree.leaves, jax.device_get((got, want))), strict=True):
        roundings = 64 if jnp.finfo(b.dtype).bits > 16 else 16
        allowed = roundings * float(jnp.finfo(b.dtype).eps) * np.abs(wide(b)).max(initial=1)
        np.testing.assert_allclose(wide(a), wide(b), rtol=0, atol=allowed, equal_nan=False)


def check(seed):
    """The seeds in turn go through every step, flag and tool. The rest is drawn."""
    r = random.Random(seed)
    first = programs.STEPS[seed % len(programs.STEPS)]
    flag, tool = list(FLAGS)[seed % len(FLAGS)], r.choice(list(TOOLS))
    dtype = r.choice([t for t in INEXACT if flag == "x64" or jnp.finfo(t).bits < 64])
    dtype = jnp.float32 if flag == "algorithm" else dtype
    f = programs.drawn(r, first, r.randint(1, 4) if jnp.finfo(dtype).bits > 16 else 1)
    shape = [r.choice([2, 4, 6]), *(r.choice([1, 3, 4, 6]) for _ in range(r.randrange(3)))]
    outer = (lambda f: in_x64(with_derivatives(f))) if flag == "scoped x64" else with_derivatives

    with FLAGS[flag]():
        args = jax.device_put((noise(shape, dtype), noise((7,), dtype, seed).round()))
        try:
            want = jax.jit(outer(f))(*args)
        except (TypeError, UserWarning):
            # JAX cannot lower all its own ops in 64 bits once x64 is off again.
            assert flag == "scoped x64"
            return check(seed + len(FLAGS))
        # Arrays this small seldom get a kernel by default.
        with jaxgrad.default_implementation(r.choice(["auto", "kernel", "kernel"])):
            got = TOOLS[tool](outer, f, *args)
    assert_alike(got, want)


@pytest.mark.parametrize("seed", range(2 * len(programs.STEPS)))
def test_a_random_program(seed):
    check(seed)


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(100, 1100))
def test_many_more(seed):
    check(seed)


def test_the_steps_reach_every_op_that_has_a_pattern():
    found, args = set(), (noise((4, 6, 6)), noise((7,)))
    with jaxgrad.default_implementation("kernel"):
        for step in programs.STEPS[:-1]:
            for seed in range(40 if step is programs.messages else 4):
                f = programs.program([(step, seed, False, "layer")])
                found |= {*ours(jaxgrad.jit(with_derivatives(f)), *args)}
    names = {name[:-2] for name in jaxgrad.primitives.__all__ if name.endswith("_p")} - {
        "rewritten"
    }
    direct = {name for name in names if "hermitian" in name or "tangent" in name}
    assert names - found == direct | LAYERS | {
        "product",
        "flip_grad",
        "segment_sum_grad",
    }  # Those have files of their own.
