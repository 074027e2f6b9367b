"""Runs an op under one implementation, proves which one ran, and compares results."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad

REAL = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]
INEXACT = [*REAL, jnp.complex64, jnp.complex128]

# For the `run` of an op that has no CUDA kernel.
on_the_cpu = pytest.mark.parametrize("run", ["kernel", "xla"], indirect=True)
kernels_only = pytest.mark.parametrize("run", ["kernel"], indirect=True)


def dtype_name(value):
    return np.dtype(value).name if isinstance(value, type) else None


def custom_calls(compiled):
    """The kernels in a compiled program, such as ["expand", "reduce"], in order."""
    targets = re.findall(r'custom_call_target="(\w*jaxgrad_\w+)_v\d+"', compiled.as_text())
    return [re.sub(r".*jaxgrad_(emulated_|interpreted_)?", "", target) for target in targets]


@dataclass(frozen=True)
class Runner:
    implementation: str
    # Names of ways to run one compiled program, each with a function from it to a context manager.
    variants: dict = field(default_factory=lambda: {"": lambda _: contextlib.nullcontext()})
    compiling: Callable = contextlib.nullcontext  # Gives the context to compile in.

    def __call__(self, f, *args, calls):
        """Yields `f(*args)` for each variant. `calls` are the kernels that it must consist of."""
        with jaxgrad.default_implementation(self.implementation), self.compiling():
            compiled = jax.jit(lambda *args: f(*args)).lower(*args).compile()
        assert sorted(custom_calls(compiled)) == sorted(
            calls if self.implementation == "kernel" else []
        )
        for name, context in self.variants.items():
            with context(name):
                results = jax.device_get(compiled(*args))
            yield results


def with_vjp(f):
    """(cotangent, *args) -> (f(*args), *gradients)."""

    def both(cotangent, *args):
        result, pullback = jax.vjp(f, *args)
        return result, *pullback(cotangent)

    return both


def noise(shape, dtype=jnp.float32, seed=0):
    """Seeded values of about 1. Those of a type that is only moved are arbitrary."""
    rng = np.random.default_rng([seed, *shape])
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return np.asarray(rng.integers(0, 2 if dtype == jnp.bool_ else 127, shape)).astype(dtype)


def wide(x):
    """`x` in the oracle's precision."""
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_same(got, want):
    """The same dtype, shape and bits."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(*(np.frombuffer(x.tobytes(), np.uint8) for x in (got, want)))


def assert_rounded(got, exact, magnitude, dtype):
    """`got` is `exact` rounded once to `dtype`, after a sum in at least float32.

    `magnitude` is the sum of the terms' absolute values, which that sum's error scales with.
    """
    assert (got.dtype, got.shape) == (np.dtype(dtype), np.shape(exact))
    stored = jnp.finfo(dtype)
    carried = min(float(stored.eps), float(np.finfo(np.float32).eps))
    # Four roundings of the whole magnitude are as much as blocked sums and their oracle may lose.
    allowed = (
        float(stored.eps) / 2 * np.abs(exact)
        + 4 * carried * magnitude
        + float(stored.smallest_subnormal)
    )
    error = np.abs(wide(got) - exact)
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"{got[wrong]} at {np.argwhere(wrong)} is not {np.array(exact)[wrong]}"


def assert_like_xla(got, native, magnitude):
    """Agrees with jnp's own result, where that is carried in the dtype that it is stored in."""
    native = np.asarray(native)
    assert (got.dtype, got.shape) == (native.dtype, native.shape)
    if jnp.finfo(got.dtype).bits >= 32:  # In half precision, XLA's sums stall.
        assert (np.abs(got - native) <= 64 * jnp.finfo(got.dtype).eps * magnitude).all()
