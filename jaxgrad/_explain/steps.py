"""Runs a whole step under `jax.jit` and under `jaxgrad.jit`, and compares the two."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxgrad._base import config, tracing
from jaxgrad._base.tracing import Skeleton
from jaxgrad._explain import profile, timing
from jaxgrad._explain.report import Difference, Step
from jaxgrad._native import backends, devices
from jaxgrad._optimize.enable import keeping_memory
from jaxgrad._optimize.jit import jit


def platform_of(arrays: Sequence[Any]) -> str | None:
    """Where these arguments make a program run, if they say."""
    real = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    placed = (device for x in real if x.committed for device in x.devices())
    return next(map(backends.platform_of, placed), None)


def why_not_run(program: ClosedJaxpr, arrays: Sequence[Any]) -> str | None:
    if tracing.is_tracing():
        return "the call is inside a JAX transformation; move it outside"
    if program.effects:
        return "it has side effects, such as a callback, a ref or jax.debug.print; take those out"
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
        return "an argument is a ShapeDtypeStruct; pass arrays"
    return None


def waiting(program: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    """A call that waits for its results, and does not copy NumPy's arrays each time."""
    placed = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays]
    return lambda: jax.block_until_ready(program(*placed))


def compare(f: Callable[..., Any], skeleton: Skeleton, arrays: list[Any], platform: str) -> Step:
    def compiled(rewritten: bool) -> Any:
        with config.rewriting(rewritten):
            return jit(tracing.on_arrays(f, skeleton)).lower(*arrays).compile()

    plain, ours = map(compiled, timing.progress([False, True], "compiling"))
    calls = waiting(plain, arrays), waiting(ours, arrays)
    difference = _largest_difference(*(call() for call in calls))

    def one_round() -> list[float]:
        with keeping_memory(False):
            seconds = list(map(timing.turn, calls))
        with keeping_memory(platform == "cpu") as kept:
            if kept:
                calls[1]()  # The first call maps the memory.
                seconds.append(timing.turn(calls[1]))
        return seconds

    rounds = [one_round() for _ in timing.progress(range(timing.ROUNDS), "timing the step")]
    names = ("jax.jit", "jaxgrad.jit", "jaxgrad.enable()")
    times = dict(zip(names, zip(*rounds, strict=True), strict=False))

    def beats(winner: str, loser: str) -> bool:
        gains = [b / a for a, b in zip(times[winner], times[loser], strict=True)]
        return timing.is_beyond_noise(gains)

    return Step(
        device=devices.name_of(platform),
        seconds={name: statistics.median(own) for name, own in times.items()},
        beyond_noise=tuple(n for n in times if beats(n, names[0]) or beats(names[0], n)),
        temporary_bytes={
            name: analysis.temp_size_in_bytes
            for name, program in zip(names, (plain, ours), strict=False)
            if (analysis := program.memory_analysis())
        },
        difference=difference,
        shares=profile.shares_by_kind(ours.as_text(), calls[1]),
    )


def _largest_difference(*results: tuple[Skeleton, list[Any]]) -> Difference:
    want, got = (skeleton.filled(arrays) for skeleton, arrays in results)
    largest, apart, whole = (0.0, 0.0, ""), 0.0, 0.0
    for (path, a), b in zip(jax.tree.leaves_with_path(want), jax.tree.leaves(got), strict=True):
        if not isinstance(a, jax.Array) or not a.size or a.dtype == jax.dtypes.float0:
            continue
        for pair in zip(a.addressable_shards, b.addressable_shards, strict=True):
            x, y = (_as_numbers(shard.data) for shard in pair)
            with np.errstate(invalid="ignore"):
                gaps = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
            gap = math.inf if np.isnan(gaps).any() else float(gaps.max())
            sizes = np.abs(x[np.isfinite(x)])
            if gap > largest[0]:
                largest = gap, float(sizes.max(initial=0)), "result" + jax.tree_util.keystr(path)
            if jnp.issubdtype(a.dtype, jnp.inexact):
                apart = math.hypot(apart, np.hypot.reduce(gaps[np.isfinite(gaps)], initial=0))
                whole = math.hypot(whole, np.hypot.reduce(sizes, initial=0))
    return Difference(*largest, apart / whole if whole else 0.0)


def _as_numbers(x: jax.Array) -> np.ndarray:
    x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return np.asarray(x).astype(np.complex128 if jnp.iscomplexobj(x) else np.float64)
