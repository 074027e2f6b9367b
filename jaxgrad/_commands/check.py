"""`python -m jaxgrad`: reports the build, and checks each kernel against XLA on each device."""

import platform
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxgrad
from jaxgrad import _cpu
from jaxgrad._base.config import Implementation
from jaxgrad._core.op import OPS
from jaxgrad._native import backends


def _agrees(op: Callable[[jax.Array], jax.Array], x: jax.Array) -> bool:
    def both_passes(x: jax.Array, implementation: Implementation) -> Any:
        with jaxgrad.default_implementation(implementation):
            y, pullback = jax.vjp(op, x)
            return y, *pullback(y)

    run = jax.jit(both_passes, static_argnums=1)
    pairs = zip(run(x, "kernel"), run(x, "xla"), strict=True)
    return all(np.allclose(got, want, rtol=1e-4, atol=1e-4) for got, want in pairs)


def local_devices() -> list[Any]:
    found = (*jax.local_devices(), *backends.local_devices("cuda"), *backends.local_devices("cpu"))
    return list(dict.fromkeys(found))


def check() -> int:
    print(
        f"jaxgrad {jaxgrad.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"Python {platform.python_version()}"
    )
    print(f"instruction set: {_cpu.instruction_set()} (of {', '.join(_cpu.instruction_sets())})")
    for name in ("cpu", "cuda"):
        backend = backends.backend_for(name, devices=())
        print(f"{name} kernels: {backend if isinstance(backend, str) else 'loaded'}")

    values = np.random.default_rng(0).standard_normal((3, 11, 50, 35), np.float32)
    failures = 0
    for device in local_devices():
        if isinstance(backend := backends.backend_for(backends.platform_of(device), [device]), str):
            print(f"{device}: XLA's own ops are used: {backend}")
            continue
        for op in OPS.values():
            if op.example and (op.on_gpu or backends.platform_of(device) == "cpu"):
                agrees = _agrees(op.example, jax.device_put(values, device))
                verdict = "ok" if agrees else "DIFFERS FROM XLA"
                print(f"{device}: {op.name} and its gradient: {verdict}")
                failures += not agrees
    return int(failures > 0)
