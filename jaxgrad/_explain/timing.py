"""Clocks: for one op beside its limit, and for two steps beside each other."""

import contextlib
import functools
import math
import numbers
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxgrad._base.config import Policy
from jaxgrad._core.op import OPS
from jaxgrad._dispatch.decision import has_kernel_for
from jaxgrad._native import backends, devices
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

# Turns go on past that until one step wins or the two are level, which is within this ratio.
MOST_ROUNDS, _LEVEL = 99, 1.05
# A lead so large in every turn needs only so many.
_CLEAR_LEAD, _FEWEST_ROUNDS = 1.5, 3

# The multiply-add loop takes about ten milliseconds for these.
_PEAK_ROUNDS = 1_000_000

# The kernel that only moves bytes takes so many operands, and as many results.
_LIMIT_BUFFERS = 4

# A step that takes this long is past the effect of what ran before it.
_LONG_SECONDS = 0.1

# Work that ends sooner than this shows no progress bar.
_QUIET_SECONDS = 2

T = TypeVar("T")


def deadline_after(budget: Any, function: str) -> float:
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"{function}: budget must be a number of seconds, got {budget!r}")
    if not 0 < float(budget) <= math.inf:
        raise ValueError(f"{function}: budget must be more than 0 seconds, got {budget}")
    return time.monotonic() + float(budget)


class Budget:
    """Remembers how long each kind of work took, to tell whether more of it fits."""

    def __init__(self, deadline: float) -> None:
        self.deadline, self.seconds = deadline, dict[str, float]()

    @contextlib.contextmanager
    def timing(self, work: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[work] = time.monotonic() - start

    def allows(self, *work: str) -> bool:
        return time.monotonic() + sum(self.seconds.get(kind, 0) for kind in work) < self.deadline


def peak_rate() -> float:
    """Multiply-adds of float32 in a second, when every core of the CPU does nothing else."""
    from jaxgrad._cpu import multiply_adds

    def rate(_: int) -> float:
        start = time.perf_counter()
        return multiply_adds(_PEAK_ROUNDS) / (time.perf_counter() - start)

    with ThreadPoolExecutor(cores := devices.cores()) as pool:
        return sum(pool.map(rate, range(cores)))


@functools.cache
def _best_peak_rate() -> float:
    return max(peak_rate() for _ in range(_TURNS))


def _largest(arrays: Sequence[Any]) -> list[Any]:
    """As many as the limit's kernel takes. Without the others, it is still a limit."""
    return sorted(arrays, key=lambda x: -x.size * x.dtype.itemsize)[:_LIMIT_BUFFERS]


def time_alone(
    primitive: Primitive,
    spec: Any,
    implementation: Policy,
    operands: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
    platform: str,
) -> dict[str, Any]:
    """The measured fields of a row: the op's best time, and the limit, if a kernel can show it."""
    programs = [lambda *xs: primitive.bind(*xs, spec=spec, implementation=implementation)]
    backend = backends.backend_for(platform)
    if not isinstance(backend, str) and has_kernel_for(operands[0].dtype, computes=False):
        reads, writes = (tuple(map(Buffer.like, _largest(side))) for side in (operands, results))
        moves = KernelCall("limit_v1", reads, writes)
        programs.append(lambda *xs: moves.emit("limit", backend, _largest(xs)))

    device = jax.local_devices(backend=platform)[0]
    with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device):
        ones = (jnp.ones(x.shape, x.dtype) for x in operands)
        arrays = jax.block_until_ready(OPS[primitive].sample(spec, *ones))
        calls = [jax.jit(program).lower(*arrays).compile() for program in programs]
        timed = [lambda call=call: jax.block_until_ready(call(*arrays)) for call in calls]
        turns = [list(map(turn, timed)) for _ in range(_TURNS)]
    seconds, *moving = map(min, zip(*turns, strict=True))
    limits = [(own, "mem") for own in moving]
    if multiply_adds := OPS[primitive].multiply_adds(spec, *operands):
        # There is no such loop for a GPU, and the memory's limit alone would mislead.
        limits = [*limits, (multiply_adds / _best_peak_rate(), "fma")] if platform == "cpu" else []
    limit, bound = max(limits, default=(None, None))
    return {"seconds": seconds, "limit_seconds": limit, "bound": bound}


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
    """Whether these ratios, one from each turn, show a win: a coin does as well one time in 50."""
    losses = sum(gain <= 1 for gain in gains)
    chance = sum(math.comb(len(gains), k) for k in range(losses + 1)) / 2 ** len(gains)
    return chance <= 0.02 and statistics.median(gains) >= _MARGIN


def is_level(gain: float) -> bool:
    return 1 / _LEVEL < gain < _LEVEL


def differ(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the one with the lower median time, of turns taken in pairs, is really faster."""
    fast, slow = sorted((first, second), key=statistics.median)
    gains = [a / b for a, b in zip(slow, fast, strict=True)]
    is_clear = len(gains) >= _FEWEST_ROUNDS and min(gains) >= _CLEAR_LEAD
    leads = statistics.median(slow) >= _MARGIN * statistics.median(fast)
    return is_clear or (leads and is_beyond_noise(gains))


def is_settled(first: Sequence[float], second: Sequence[float]) -> bool:
    gain = statistics.median(first) / statistics.median(second)
    return first == second or differ(first, second) or (len(first) >= ROUNDS and is_level(gain))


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

    only_on_terminals = {"file": sys.stderr, "disable": None}
    return tqdm(items, f"jaxgrad: {title}", leave=False, delay=_QUIET_SECONDS, **only_on_terminals)
