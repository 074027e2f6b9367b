"""Shows that the kernels' time and memory grow linearly, at ten times the usual size."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from bench import cases, timing

_CASES: list[Callable[[int], cases.Case]] = [
    lambda k: cases.tile((320, 480), (16 * k, 4)),
    lambda k: cases.repeat((k, 256, 16, 32, 32), (2, 2), (3, 4)),
    lambda k: cases.small_counts((40000 * k, 32)),
    lambda k: cases.multiply((48 * k, 256, 768), (768,)),
    lambda k: cases.flip((32 * k, 128, 64, 13, 3), (-2, -1)),
    lambda k: cases.hermitian((128 * k, 256, 129), 256, cases.C64),
    lambda k: cases.pool((1, 1, 640 * k, 128, 128), 3, 2),
]


def _both_passes(case: cases.Case, rounds: int) -> tuple[float, int]:
    """Seconds and bytes of memory. Every size is past the caches and takes fresh pages."""
    count = len(case.shapes)

    def both(*operands: jax.Array) -> Any:
        y, pullback = jax.vjp(
            lambda *inputs: case.ours(*inputs, *operands[count:]), *operands[:count]
        )
        return y, pullback(y)

    args = list(map(jnp.asarray, case.operands()))
    program = timing.compiled(both, args, "kernel")
    timing.check(case.name, program(*args), timing.compiled(both, args, "xla")(*args), 1e-3)
    memory = program.memory_analysis()
    seconds = timing.best_times({"kernel": timing.jax_round(program, args)}, rounds)["kernel"]
    return (
        seconds,
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes,
    )


def measure(rounds: int) -> Iterator[dict[str, Any]]:
    for make in _CASES:
        (usual, usual_bytes), (large, large_bytes) = (
            _both_passes(make(k), rounds) for k in (1, 10)
        )
        case = make(1)
        yield {
            "case": f"{case.op} {case.name}",
            "seconds": {"kernel": usual, "tenfold": large},
            "memory_growth": large_bytes / usual_bytes,
        }
