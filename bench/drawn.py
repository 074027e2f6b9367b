"""Shapes drawn at random for single ops: odd extents, short rows, small maps and stride 1.

No kernel is tuned for a seed, so a new one shows how the kernels do on shapes that nobody listed.
"""

import dataclasses
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from bench import cases
from bench.cases import BF16, C64, F16, F32, Case, Shape


class Draw(random.Random):
    def __init__(self, seed: str, dtype: Any = None) -> None:
        super().__init__(seed)
        self.dtype: Any = dtype or self.choice([F32, F32, F32, BF16, F16])

    def between(self, low: int, high: int) -> int:
        """Uniform in its logarithm, so that short extents are as likely as long ones."""
        return int(math.exp(self.uniform(math.log(low), math.log(high + 1))))

    def batched(self, *shape: int, growth: float = 1) -> Shape:
        """With a first axis that makes the largest array 4 to 48 MB."""
        sample = math.prod(shape) * growth * np.dtype(self.dtype).itemsize
        return (max(1, round(self.between(4, 48) * 1e6 / sample)), *shape)

    def maps(self, rank: int, last: bool, growth: float = 1) -> Shape:
        side = self.between(*{1: (40, 4000), 2: (7, 160), 3: (7, 56)}[rank])
        sizes = [side + self.randrange(3) for _ in range(rank)]
        channels = min(self.between(2, 256), max(2, int(4e6 / math.prod(sizes) / growth)))
        return self.batched(*((*sizes, channels) if last else (channels, *sizes)), growth=growth)


def _tile(draw: Draw) -> Case:
    kept = draw.choice([(1, 1, 0), (1, 0, 1), (0, 1, 1), (1, 0, 0), (0, 0, 0)])
    reps = tuple(n or draw.between(2, 24) for n in kept)
    shape = draw.batched(draw.between(2, 100), draw.between(2, 300), growth=math.prod(reps))
    return cases.tile(shape, reps, draw.dtype)


def _repeat(draw: Draw) -> Case:
    if draw.random() < 0.25:
        return cases.small_counts(draw.batched(draw.between(2, 256), growth=7.5), draw.dtype)
    if draw.random() < 0.4:
        count = draw.between(2, 32)
        shape = draw.batched(draw.between(2, 200), draw.between(2, 300), growth=count)
        return cases.repeat(shape, (count,), (draw.choice([1, 2]),), draw.dtype)
    rank, last, count = draw.choice([2, 2, 3]), draw.random() < 0.5, draw.choice([2, 2, 3, 4])
    axes = tuple(range(2 - last, 2 - last + rank))
    return cases.repeat(draw.maps(rank, last, count**rank), (count,) * rank, axes, draw.dtype)


def _multiply(draw: Draw) -> Case:
    draw.dtype = draw.choice([draw.dtype] * 5 + [C64])
    if draw.random() < 0.5:
        x = draw.maps(2, draw.random() < 0.5)
        kept = draw.choice([(1,), (0, 1), (3,), (0, 3), (0, 1, 2), (0, 2, 3)])
    else:
        x = draw.batched(draw.between(8, 600), draw.between(3, 1500))
        kept = draw.choice([(2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
    return cases.multiply(x, tuple(n if a in kept else 1 for a, n in enumerate(x)), draw.dtype)


def _flip(draw: Draw) -> Case:
    shape = draw.maps(draw.choice([1, 2, 2, 3]), draw.random() < 0.5)
    axes = draw.sample(range(1, len(shape)), draw.choice([1, 1, 2]))
    return cases.flip(shape, tuple(sorted(axes)), draw.dtype)


def _pool(draw: Draw) -> Case:
    rank, last = draw.choice([1, 2, 2, 3, 3, 3]), draw.random() < 0.4
    window, stride = draw.choice([(2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (5, 1), (3, 3), (4, 2)])
    padding = draw.choice([0, (window - 1) // 2]) * (window > stride)
    return cases.pool(draw.maps(rank, last), window, stride, padding, draw.dtype, last)


def _dense(draw: Draw) -> Case:
    """3 × 3, with a batch that makes it 0.3 to 4 GFLOP."""
    side, inputs = draw.between(6, 96), draw.between(24, 512)
    sizes = [side + draw.randrange(3) for _ in range(2)]
    outputs = min(max(round(inputs * draw.choice([0.5, 1, 1, 2])), 24), 512)
    batch = draw.between(3, 40) * 1e8 / (18 * math.prod(sizes) * inputs * outputs)
    shape = (max(1, round(batch)), *sizes, inputs)
    return cases.conv(shape, (3, 3), draw.random() < 0.67, outputs=outputs)


def _depthwise(draw: Draw) -> Case:
    rank, stride = draw.choice([1, 2, 2, 2, 2, 3]), draw.choice([1, 1, 2])
    taps = (draw.choice([3, 3, 5, 7]) if rank < 3 else 3,) * rank
    batch, *rest = draw.maps(rank, True)
    # XLA takes seconds over the gradient of a full batch.
    return cases.conv((-(-batch // 4), *rest), taps, draw.random() < 0.67, stride=stride)


def _max_pool(draw: Draw) -> Case:
    draw.dtype = F32
    window, stride = draw.choice([(2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (5, 1)])
    padding = draw.choice([0, (window - 1) // 2]) * (window > stride)
    shape = draw.maps(draw.choice([1, 2, 2, 2, 3]), True)
    return cases.max_pool(shape, window, stride, padding, draw.random() < 0.5)


def _interpolate(draw: Draw) -> Case:
    draw.dtype = F32
    mode = draw.choice(["bilinear", "bilinear", "trilinear", "nearest-exact"])
    rank, factor = 3 if mode == "trilinear" else 2, draw.choice([0.5, 0.7, 1.5, 2, 2, 3])
    batch, channels, *sizes = draw.maps(rank, False, max(factor, 1) ** rank)
    if mode == "nearest-exact":  # With odd extents, no result lies halfway between two inputs.
        sizes = [n | 1 for n in sizes]
    size = tuple(round(n * factor) for n in sizes)
    return cases.interpolate((batch, channels, *sizes), size, mode, draw.random() < 0.5)


def _edges(draw: Draw) -> Case:
    edges, width = draw.batched(draw.between(8, 256))
    nodes = -(-edges // draw.between(2, 50))
    if draw.random() < 0.5:
        return cases.messages((nodes, width), (edges, 1), draw.dtype)
    return cases.segment_sum((edges, width), nodes, draw.choice(["sorted", "random"]), draw.dtype)


_KINDS: tuple[Callable[[Draw], Case], ...] = (
    _tile,
    _repeat,
    _multiply,
    _flip,
    _pool,
    _pool,
    _dense,
    _dense,
    _depthwise,
    _max_pool,
    _interpolate,
    _edges,
)
_ROUNDS = 12


def drawn_cases(seed: int) -> list[Case]:
    drawn = (kind(Draw(f"{seed} {k} {i}")) for k, kind in enumerate(_KINDS) for i in range(_ROUNDS))
    return [dataclasses.replace(case, extra=True, seed=seed) for case in drawn]
