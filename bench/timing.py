"""Best times from interleaved rounds, and the check that contenders agree."""

import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxgrad
from bench import device_time
from jaxgrad._base.config import Implementation
from jaxgrad._explain.timing import best_time
from jaxgrad._optimize.enable import keeping_memory

# One round of one contender, giving its best seconds per call.
Round = Callable[[], float]

# Rounds are short and many, since a shared machine's slow spells last longer than a few calls.
_ROUND_SECONDS = 0.004
# A contender that has had this long is so slow that noise no longer matters.
_ENOUGH_SECONDS = 1.0


def one_round(call: Callable[[], Any]) -> float:
    """The best time of `call`, which must wait for its result."""
    return best_time(call, _ROUND_SECONDS, patience=_ENOUGH_SECONDS)


def jax_round(compiled: Callable[..., Any], args: Sequence[Any], *, host: bool = False) -> Round:
    """On a GPU, this is the device's time unless the `host`'s is asked for."""
    clock = one_round if host or jax.default_backend() != "gpu" else device_time.of_jax
    return lambda: clock(lambda: jax.block_until_ready(compiled(*args)))


def kept_round(compiled: Callable[..., Any], args: Sequence[Any]) -> Round:
    """With XLA's memory kept between calls, as under `enable()`."""

    def run() -> float:
        with keeping_memory(True):
            jax.block_until_ready(compiled(*args))  # Its first call maps the memory.
            return jax_round(compiled, args)()

    return run


def trace_and_compile(f: Callable[..., Any], *args: Any) -> float:
    """The seconds that it takes, with nothing cached."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(f).lower(*args).compile()
    return time.perf_counter() - start


def best_times(
    contenders: Mapping[str, Round], rounds: int, enough: float = 2 * _ENOUGH_SECONDS
) -> dict[str, float]:
    """Contenders take turns, so that a slow spell of the machine falls on them all.

    The order changes, since whoever follows PyTorch's process finds the cores idle and cold.
    """
    order = random.Random(0)
    best = dict.fromkeys(contenders, float("inf"))
    spent = dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, run in order.sample(list(contenders.items()), len(contenders)):
            if spent[name] < enough:
                start = time.perf_counter()
                best[name] = min(best[name], run())
                spent[name] += time.perf_counter() - start
    return best


def instructions(program: Any) -> str:
    """A compiled program's text, without the names and source positions that change nothing."""
    lines = (line for line in program.as_text().splitlines() if " = " in line)
    text = re.sub(r", metadata=\{.*?\}", "", "\n".join(lines))
    numbers: dict[str, int] = {}
    return re.sub(r"%[\w.-]+", lambda name: str(numbers.setdefault(name[0], len(numbers))), text)


def best_of_programs(
    programs: Mapping[str, Any],
    args: Sequence[Any],
    others: Mapping[str, Round],
    rounds: int,
    enough: float = 2 * _ENOUGH_SECONDS,
) -> dict[str, float]:
    """As `best_times`. Programs that compile to the same instructions share one time, since any
    difference between them would be noise."""
    first_with: dict[str, str] = {}
    twins = {name: first_with.setdefault(instructions(p), name) for name, p in programs.items()}
    timed = {name: jax_round(programs[name], args) for name in first_with.values()}
    seconds = best_times(timed | dict(others), rounds, enough)
    return {name: seconds[twin] for name, twin in twins.items()} | seconds


def compiled(
    f: Callable[..., Any], args: Sequence[Any], implementation: Implementation = "auto"
) -> Any:
    with jaxgrad.default_implementation(implementation):
        return jax.jit(lambda *args: f(*args)).lower(*args).compile()


@jax.jit
def _distance(got: jax.Array, want: jax.Array) -> jax.Array:
    wide = jnp.promote_types(want.dtype, jnp.float32)
    gap = jnp.abs(got.astype(wide) - want.astype(wide)).max()
    return jnp.where(gap == 0, 0, gap / jnp.abs(want.astype(wide)).max())


def check(what: str, got: Any, want: Any, tolerance: float) -> None:
    """Stops the run unless two trees of arrays agree, relative to each array's largest value."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if a.shape != b.shape or not (distance := float(_distance(a, b))) <= tolerance:
            detail = f"{a.shape}, not {b.shape}" if a.shape != b.shape else f"off by {distance:.3g}"
            raise SystemExit(f"{what} gave a wrong result: {detail}")


def tolerance_for(dtype: Any) -> float:
    """Two correct results differ by their last rounding, or by the order of a long sum."""
    return max(2 * float(jnp.finfo(dtype).eps), 2e-4) if jnp.issubdtype(dtype, jnp.inexact) else 0.0
