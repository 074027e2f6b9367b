"""What jaxgrad costs before any kernel runs: eager calls, tracing and compiling, and import."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxgrad
from bench import native, timing

_OPS: dict[str, Callable[[Any, jax.Array], jax.Array]] = {
    "tile": lambda ops, x: ops.tile(x, (2, 2)),
    "repeat": lambda ops, x: ops.repeat(x, 2, 1),
    "multiply": lambda ops, x: ops.multiply(x, x),
    "flip": lambda ops, x: ops.flip(x, -1),
    "avg_pool3d": lambda ops, x: ops.avg_pool3d(x, (2, 2, 2), (2, 2, 2)),
}
_LIBRARIES = {"auto": jaxgrad, "jnp": native}

_JITS: dict[str, Any] = {"auto": jaxgrad.jit, "jnp": jax.jit}

_IMPORT = (
    "import time, jax; t = time.perf_counter(); import jaxgrad; print(time.perf_counter() - t)"
)


def _compile_round(
    op: Callable[[Any, jax.Array], jax.Array], ops: Any, x: jax.Array
) -> timing.Round:
    return lambda: timing.trace_and_compile(jax.grad(lambda x: (op(ops, x) ** 2).sum()), x)


def measure(rounds: int) -> Iterator[dict[str, Any]]:
    x = jnp.ones((1, 2, 4, 4, 4))
    for name, op in _OPS.items():
        eager = {key: timing.jax_round(op, (ops, x), host=True) for key, ops in _LIBRARIES.items()}
        yield {"case": f"eager {name}", "seconds": timing.best_times(eager, 8 * rounds)}
    for name, op in _OPS.items():
        compiling = {key: _compile_round(op, ops, x) for key, ops in _LIBRARIES.items()}
        yield {
            "case": f"trace and compile the gradient of {name}",
            "seconds": timing.best_times(compiling, rounds),
        }
    for count in (1, 1000):
        arrays = [jnp.ones(4) for _ in range(count)]
        calls = {
            key: timing.jax_round(jit(lambda xs: xs[0] + xs[-1]), [arrays], host=True)
            for key, jit in _JITS.items()
        }
        case = f"call of jit with {count} arrays"
        yield {"case": case, "seconds": timing.best_times(calls, 8 * rounds)}
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # As an installed package is.
    imports = [
        float(subprocess.check_output([sys.executable, "-c", _IMPORT], env=cached))
        for _ in range(4)
    ]
    yield {"case": "import jaxgrad, after jax", "seconds": {"auto": min(imports)}}
