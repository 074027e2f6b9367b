"""Clocks: for one op beside the memory limit, and for two steps beside each other."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxgrad._base.config import Policy
from jaxgrad._core.op import OPS
from jaxgrad._dispatch.decision import has_kernel_for
from jaxgrad._native import backends
from jaxgrad._native.call import Buffer, KernelCall

# The op and the limit take turns, so that a slow spell of the machine falls on both.
_TURNS = 3

# Long enough for the caches and the allocator to settle into one program's pattern.
_TURN_SECONDS = 0.01

# The first call of a turn finds the caches and the allocator as another program left them.
_MIN_CALLS = 2

# Two steps take this many turns. One wins if it is ahead in all but one, which a coin does one
# time in 50, and if its median lead is more than one program differs by between compilations.
ROUNDS, _ALLOWED_LOSSES, _MARGIN = 9, 1, 1.03

# A step that takes this long is past the effect of what ran before it.
_LONG_SECONDS = 0.1

# Work that ends sooner than this shows no progress bar.
_QUIET_SECONDS = 2

T = TypeVar("T")


def seconds_and_limit(
    primitive: Primitive,
    spec: Any,
    implementation: Policy,
    operands: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
    platform: str,
) -> tuple[float, float | None]:
    """The best time of the op, and that of only moving its bytes, if a kernel can do that."""
    programs = [lambda *xs: primitive.bind(*xs, spec=spec, implementation=implementation)]
    backend = backends.backend_for(platform)
    if not isinstance(backend, str) and has_kernel_for(operands[0].dtype, computes=False):
        sides = (tuple(map(Buffer.like, side)) for side in (operands, results))
        moves = KernelCall("limit_v1", *sides)  # type: ignore[arg-type]
        programs.append(lambda *xs: moves.emit("limit", backend, xs))

    device = jax.local_devices(backend=platform)[0]
    with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device):
        ones = (jnp.ones(x.shape, x.dtype) for x in operands)
        arrays = jax.block_until_ready(OPS[primitive].sample(spec, *ones))
        calls = [jax.jit(program).lower(*arrays).compile() for program in programs]
        timed = [lambda call=call: jax.block_until_ready(call(*arrays)) for call in calls]
        turns = [[best_time(call, _TURN_SECONDS) for call in timed] for _ in range(_TURNS)]
    seconds, *limit = map(min, zip(*turns, strict=True))
    return seconds, limit[0] if limit else None


def best_time(call: Callable[[], Any], seconds: float, patience: float = math.inf) -> float:
    """The best time of `call`, repeated for `seconds`. A first call past `patience` is the last."""
    best, calls, start = math.inf, 0, time.perf_counter()
    while True:
        before = time.perf_counter()
        call()
        now = time.perf_counter()
        best, calls = min(best, now - before), calls + 1
        if now - start > (seconds if calls >= _MIN_CALLS else patience):
            return best


def turn(call: Callable[[], Any]) -> float:
    return best_time(call, _TURN_SECONDS, patience=_LONG_SECONDS)


def is_beyond_noise(gains: Sequence[float]) -> bool:
    """Whether these ratios, one from each of `ROUNDS` turns, show a win."""
    losses = sum(gain <= 1 for gain in gains)
    return losses <= _ALLOWED_LOSSES and statistics.median(gains) >= _MARGIN


def duel(holder: Callable[[], Any], challenger: Callable[[], Any], deadline: float) -> float | None:
    """The challenger's gain if it wins, 1 if it does not, and None if time runs out first."""
    gains: list[float] = []
    for i in range(ROUNDS):
        if time.monotonic() > deadline:
            return None
        order = -1 if i % 2 else 1
        before, after = [turn(call) for call in (holder, challenger)[::order]][::order]
        gains.append(before / after)
        if sum(gain <= 1 for gain in gains) > _ALLOWED_LOSSES:
            break
    return statistics.median(gains) if is_beyond_noise(gains) else 1


def progress(items: Sequence[T], title: str) -> Iterable[T]:
    from tqdm import tqdm

    return tqdm(items, f"jaxgrad: {title}", leave=False, file=sys.stderr, delay=_QUIET_SECONDS)
