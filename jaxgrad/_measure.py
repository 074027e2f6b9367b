"""Times one op on its own, beside the memory limit for the same arrays."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxgrad import _backends
from jaxgrad._config import Choice
from jaxgrad._kernels import Buffer, KernelCall
from jaxgrad._lowering import has_kernel_for
from jaxgrad.ops.ragged import Segments

# The op and the limit take turns, so that a slow spell of the machine falls on both.
_TURNS = 3

# Long enough for the caches and the allocator to settle into one program's pattern.
_TURN_SECONDS = 0.01

# The first call of a turn finds the caches and the allocator as another program left them.
_MIN_CALLS = 2


def seconds_and_limit(
    primitive: Primitive,
    spec: Any,
    implementation: Choice,
    operands: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
    platform: str,
) -> tuple[float, float | None]:
    """The best time of the op, and that of only moving its bytes, if a kernel can do that."""
    programs = [lambda *xs: primitive.bind(*xs, spec=spec, implementation=implementation)]
    backend = _backends.backend_for(platform)
    if not isinstance(backend, str) and has_kernel_for(operands[0].dtype, computes=False):
        sides = (tuple(map(Buffer.like, side)) for side in (operands, results))
        stream = KernelCall("stream_v1", *sides)  # type: ignore[arg-type]
        programs.append(lambda *xs: stream.emit("stream", backend, xs))

    device = jax.local_devices(backend=platform)[0]
    with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device):
        arrays = _sample(spec, operands)
        calls = [jax.jit(program).lower(*arrays).compile() for program in programs]
        timed = [lambda call=call: jax.block_until_ready(call(*arrays)) for call in calls]
        turns = [[best_time(call, _TURN_SECONDS) for call in timed] for _ in range(_TURNS)]
    seconds, *limit = map(min, zip(*turns, strict=True))
    return seconds, limit[0] if limit else None


def _sample(spec: Any, operands: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    """Ones, since only a repeat's counts affect the time. Those share its rows evenly."""
    arrays = [jnp.ones(x.shape, x.dtype) for x in operands]
    if isinstance(spec, Segments):
        counts = arrays[1]
        index = jax.lax.broadcasted_iota(counts.dtype, counts.shape, spec.axis)
        each, spare = divmod(spec.rows, counts.shape[spec.axis])
        arrays[1] = counts * each + (index < spare)
    return jax.block_until_ready(arrays)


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
