"""`python -m jaxgrad tune`: measures, for each device, from what size on each kernel wins."""

import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import config
from jaxgrad._base.choices import Choices, Entry, Group
from jaxgrad._explain import timing
from jaxgrad._explain.steps import Program
from jaxgrad._native import backends, devices
from jaxgrad.ops.conv import conv_general_dilated
from jaxgrad.ops.edges import segment_sum
from jaxgrad.ops.flip import flip
from jaxgrad.ops.hermitian import hermitian_complete
from jaxgrad.ops.multiply import multiply
from jaxgrad.ops.pool.average import avg_pool2d
from jaxgrad.ops.pool.maximum import max_pool2d
from jaxgrad.ops.repeat import repeat
from jaxgrad.ops.resize import interpolate
from jaxgrad.ops.tile import tile

# One sample of a batch, which is 32 KiB in float32, and the batches. A GPU's caches hold more.
_SAMPLE = (16, 16, 32)
_BATCHES = {"cpu": (1, 4, 16, 64, 256), "cuda": (4, 32, 256, 1024, 4096)}


def _by_counts(x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])
    counts = jax.lax.optimization_barrier(jnp.arange(len(rows)) % 4)
    return repeat(rows, counts, 0, total_repeat_length=len(rows) * 3 // 2)


def _summed(x: jax.Array, width: int) -> jax.Array:
    rows = x.reshape(-1, width)
    return segment_sum(rows, jnp.arange(len(rows)) * 7919 % (len(rows) // 8), len(rows) // 8)


def _depthwise(x: jax.Array) -> jax.Array:
    numbers = ("NHWC", "HWIO", "NHWC")
    filters = x[0, :3, :3, None]
    return conv_general_dilated(x, filters, (1, 1), "SAME", None, None, numbers, x.shape[-1])


# Each family's usual kinds. They make one step, so a choice must win over all of them together.
_FAMILIES: dict[str, Sequence[Callable[[jax.Array], jax.Array]]] = {
    "avg_pool": (
        lambda x: avg_pool2d(x, 2, channels_last=True),
        lambda x: avg_pool2d(x, 2),
        lambda x: avg_pool2d(x, 3, 2, 1, channels_last=True),
        lambda x: avg_pool2d(x, 3, 2, 1),
    ),
    "max_pool": (
        lambda x: max_pool2d(x, 2, channels_last=True),
        lambda x: max_pool2d(x, 3, 2, 1, channels_last=True),
        lambda x: max_pool2d(x, 3, 2, 1),
    ),
    "multiply": (lambda x: multiply(x, x[0, 0, 0]), lambda x: multiply(x, x[..., :1])),
    "tile": (lambda x: tile(x, (4, 1, 1, 1)), lambda x: tile(x, 2)),
    "repeat": (lambda x: repeat(x, (2, 2), (1, 2)), lambda x: repeat(x, 2, -1)),
    "flip": (lambda x: flip(x, 1), lambda x: flip(x, -1)),
    "interpolate": (
        lambda x: interpolate(x, None, 2, "bilinear", channels_last=True),
        lambda x: interpolate(x, None, 2, "bilinear"),
    ),
    "ragged_repeat": (_by_counts,),
    "segment_sum": (lambda x: _summed(x, 32), lambda x: _summed(x, 128)),
    "hermitian": (lambda x: hermitian_complete(x, 62, (2, 3)),),
    "conv": (_depthwise,),
}
FAMILIES = tuple(_FAMILIES)


def _fused(ops: Sequence[Callable[..., Any]], x: jax.Array, *others: jax.Array) -> Any:
    """Between elementwise ops, which XLA can fuse with its own version and not with a kernel."""

    def loss(op: Callable[..., Any], x: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.square(op(jax.nn.relu(x)) - target).astype(jnp.float32).mean()

    return [jax.value_and_grad(loss, 1)(op, x, y) for op, y in zip(ops, others, strict=True)]


def _alone(ops: Sequence[Callable[..., Any]], x: jax.Array, *others: jax.Array) -> Any:
    """Between arrays that are in memory anyway."""
    pairs = (jax.vjp(op, x) for op in ops)
    return [(y, pullback(dout)) for (y, pullback), dout in zip(pairs, others, strict=True)]


def _arguments(ops: Sequence[Callable[..., Any]], batch: int, dtype: Any) -> list[jax.Array]:
    """The operand, and an array like each result. With a cotangent that it could work out from the
    operand, XLA would skip work that it must do in a real step."""
    x = jax.ShapeDtypeStruct((batch, *_SAMPLE), dtype)
    shapes = x.shape, *(jax.eval_shape(op, x).shape for op in ops)
    rng = np.random.default_rng(0)
    return [jax.device_put(rng.random(shape, np.float32).astype(dtype)) for shape in shapes]


def tune_defaults(
    local_devices: Sequence[Any], budget: float, families: Sequence[str] = FAMILIES
) -> Choices:
    """One device of each kind is measured, in float32 first, for an equal share of the budget."""
    end = timing.deadline_after(budget, "tune")
    kinds = {devices.name_of(backends.platform_of(d), (d,)): d for d in reversed(local_devices)}
    entries: list[Entry] = []
    untried = 0
    for i, (name, device) in enumerate(reversed(kinds.items())):
        deadline = time.monotonic() + (end - time.monotonic()) / (len(kinds) - i)
        cases = list(itertools.product((jnp.float32, jnp.bfloat16), families, (_fused, _alone)))
        tried: set[Group] = set()
        for dtype, family, setting in timing.progress(cases, f"tuning on {device}"):
            ops, batches = _FAMILIES[family], _BATCHES[backends.platform_of(device)]
            # Without the rewrite, the ops around ours stay the same in every trial.
            with jax.default_device(device), config.rewriting(False):
                inputs = (_arguments(ops, n, dtype) for n in batches if time.monotonic() < deadline)
                entries += _thresholds(
                    functools.partial(setting, ops), inputs, name, tried, deadline
                )
            untried += time.monotonic() > deadline
    return Choices(tuple(entries), untried=untried)


def _thresholds(
    step: Callable[..., Any],
    inputs: Iterable[list[jax.Array]],
    device: str,
    tried: set[Group],
    deadline: float,
) -> Iterator[Entry]:
    """A kernel that the rule leaves out is tried from the largest size down, and one that it takes
    from the smallest up. The threshold is where the switch stops winning."""
    ladders = defaultdict(list)
    for arrays in inputs:
        default = Program(step, arrays, Choices())
        for key, sizes in default.seen.items():
            ladders[key].append((arrays, default, sizes))
    for (group, kernel), ladder in ladders.items():
        if group in tried:
            continue
        tried.add(group)
        kept = None
        for arrays, default, sizes in ladder if kernel else ladder[::-1]:
            if time.monotonic() > deadline:
                break
            least, most = (0, max(sizes)) if kernel else (min(sizes), math.inf)
            entry = Entry(device, group, least, most, not kernel, 1.0)
            gain = Program(step, arrays, Choices((entry,))).gain_over(default, deadline)
            if not gain or gain == 1:
                break
            kept = entry._replace(gain=round(min(gain, kept.gain if kept else gain), 3))
        if kept:
            yield kept
