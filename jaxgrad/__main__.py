"""`python -m jaxgrad`: reports the build, and checks each kernel against XLA on each device."""

import platform
import sys
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxgrad
from jaxgrad import _backends, _cpu
from jaxgrad._config import Implementation

_COUNTS = np.arange(50) % 4

# Each op's two kernels, and a call that needs them both.
_OPS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "expand, reduce": lambda x: jaxgrad.repeat(jaxgrad.tile(x, (2, 1, 1, 1)), 3, -1),
    "ragged expand, segment sum": lambda x: jaxgrad.repeat(x, _COUNTS, 2),
    "multiply, multiply-grad": lambda x: jaxgrad.multiply(x, x[0, :, :1]),
    "reverse": lambda x: jaxgrad.flip(x, (1, 3)),
    "mirror, fold": lambda x: jaxgrad.hermitian_complete(x, 69, (2, 3)),
    "pool, pool-grad": lambda x: jaxgrad.avg_pool3d(x, 3, 2, 1),
}


def _agrees(op: Callable[[jax.Array], jax.Array], x: jax.Array) -> bool:
    def both_passes(x: jax.Array, implementation: Implementation) -> Any:
        with jaxgrad.default_implementation(implementation):
            y, pullback = jax.vjp(op, x)
            return y, *pullback(y)

    run = jax.jit(both_passes, static_argnums=1)
    pairs = zip(run(x, "kernel"), run(x, "xla"), strict=True)
    return all(np.allclose(got, want, rtol=1e-4, atol=1e-4) for got, want in pairs)


def _platform_of(device: Any) -> str:
    """The name that lowering knows it by. A GPU's own is "gpu", whoever made it."""
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def main() -> int:
    print(
        f"jaxgrad {jaxgrad.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"Python {platform.python_version()}"
    )
    print(f"instruction set: {_cpu.instruction_set()} (of {', '.join(_cpu.instruction_sets())})")
    for name in ("cpu", "cuda"):
        backend = _backends.backend_for(name)
        print(f"{name} kernels: {backend if isinstance(backend, str) else 'loaded'}")

    values = np.random.default_rng(0).standard_normal((3, 11, 50, 35), np.float32)
    failures = 0
    for device in dict.fromkeys([*jax.local_devices(), *_cpu_devices()]):
        if isinstance(_backends.backend_for(_platform_of(device)), str):
            print(f"{device}: no kernels, so XLA's own ops are used")
            continue
        for kernels, op in _OPS.items():
            agrees = _agrees(op, jax.device_put(values, device))
            print(f"{device}: {kernels}: {'ok' if agrees else 'DIFFERS FROM XLA'}")
            failures += not agrees
    return int(failures > 0)


def _cpu_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return []


if __name__ == "__main__":
    sys.exit(main())
