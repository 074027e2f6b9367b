"""Pooled axes, described by their windows' bounds. xla_ffi/plan/windows.h is the twin."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.core import min_dim

from jaxgrad._base.arguments import is_static
from jaxgrad._core.op import Spec

# Tables up to this long are constants. Longer ones are computed by the program, if JAX's integers
# are wide enough for that.
_SMALL_TABLE = 2**16
# No constant is ever longer than this, so that tracing cannot exhaust memory.
_LARGEST_TABLE = 2**25


@dataclass(frozen=True)
class Windows:
    """`count` windows over `size` elements."""

    size: int
    count: int
    window: int = 0  # 0 for PyTorch's adaptive bins, which have no stride or padding.
    stride: int = 1
    pad_low: int = 0
    pad_high: int = 0

    @classmethod
    def adaptive(cls, size: int, count: int) -> "Windows":
        if count != 0 and size % count == 0:
            return cls(size, count, size // count, size // count)
        return cls(size, count)

    @property
    def is_identity(self) -> bool:
        return (self.window, self.stride, self.pad_low, self.count) == (1, 1, 0, self.size)

    @property
    def are_side_by_side(self) -> bool:
        return (self.window, self.pad_low) == (self.stride, 0) and self.count != 1

    @property
    def is_global(self) -> bool:
        return (self.window, self.pad_low, self.count) == (self.size, 0, 1)

    @property
    def end(self) -> int:
        """Where the last window ends, counted from the first element."""
        return (self.count - 1) * self.stride + self.window - self.pad_low

    @property
    def overlap(self) -> int:
        """About how many windows share an element, if that is known and the bounds are int32."""
        extent = self.pad_low + self.size + self.pad_high + self.window + self.stride
        if not is_static(extent) or (extent >= 2**31 and max(self.size, self.count) > _SMALL_TABLE):
            return 0
        return min(self.window // self.stride, self.size, self.count)

    def positions(self, length: int) -> tuple[Any, Any]:
        """The array library for this axis's tables, and 0, 1, ... in it."""
        if not is_static(self.size, self.count):
            return jnp, jnp.arange(length)
        padded = self.pad_low + self.size + self.pad_high + self.window + self.stride
        largest = padded if self.window else (self.size + 1) * (self.count + 1)
        fits = largest <= np.iinfo(jnp.result_type(int)).max
        if length <= (_SMALL_TABLE if fits else _LARGEST_TABLE):
            return np, np.arange(length, dtype=np.int64)
        if not fits:
            raise ValueError(
                f"pooling: without x64, XLA cannot index {self.count} uneven windows over an axis "
                f"of {self.size}; enable x64 or use implementation='kernel'"
            )
        return jnp, jnp.arange(length)

    def most_elements(self) -> int:
        """An upper bound on the elements of a window."""
        return min_dim(self.window or -(-(self.size - 1) // self.count) + 1, self.size)

    def most_holders(self) -> int:
        """An upper bound on the windows that hold an element."""
        if self.window:
            return min_dim(-(-self.window // self.stride), self.count)
        return min_dim(-(-(self.count - 1) // self.size) + 1, self.count)

    def divides_by_window(self, count_padding: bool) -> bool:
        """Whether this axis's factor in every divisor is the window's size."""
        if self.window == 0 or not is_static(self.end, self.size):
            return False
        if count_padding:
            return self.end <= self.size + self.pad_high
        return self.pad_low == 0 and self.end <= self.size

    def elements(self) -> tuple[Any, Any]:
        """For each window, the first element that it holds and the one past its last."""
        xp, o = self.positions(self.count)
        if self.window == 0:
            return o * self.size // self.count, -(-(o + 1) * self.size // self.count)
        start = o * self.stride - self.pad_low
        return xp.clip(start, 0, self.size), xp.clip(start + self.window, 0, self.size)

    def holders(self) -> tuple[Any, Any]:
        """For each element, the first window that holds it and the one past the last."""
        xp, i = self.positions(self.size)
        if self.window == 0:
            return i * self.count // self.size, -(-(i + 1) * self.count // self.size)
        first, last = (
            (i + self.pad_low - self.window) // self.stride + 1,
            (i + self.pad_low) // self.stride,
        )
        return xp.clip(first, 0, self.count), xp.clip(last + 1, 0, self.count)

    def divisors(self, count_padding: bool) -> Any:
        """This axis's factor in each window's divisor. What overhangs the padding never counts."""
        if self.window == 0 or not count_padding:
            begin, end = self.elements()
            return end - begin
        xp, o = self.positions(self.count)
        return xp.minimum(self.pad_low + self.size + self.pad_high - o * self.stride, self.window)


def along_every_axis(pooled: Iterable[tuple[int, Windows]], shape: Sequence[int]) -> list[Windows]:
    """The windows of some axes, and for the others those that change nothing."""
    given = dict(pooled)
    return [given.get(axis, Windows(n, n, window=1)) for axis, n in enumerate(shape)]


@dataclass(frozen=True)
class Pooling(Spec):
    """Means over windows along neighbouring axes, the first of which is `axis`."""

    axis: int
    windows: tuple[Windows, ...]
    count_padding: bool = True
    divisor: int = 0  # What every sum is divided by, or 0 for the number of its terms.
    # The axes whose shards may end within a stride. XLA would gather those to reshape them.
    uneven: frozenset[int] = frozenset()

    @property
    def axes(self) -> list[tuple[int, Windows]]:
        """The axes that are pooled, each with its windows."""
        return [(i, w) for i, w in enumerate(self.windows, self.axis) if not w.is_identity]

    def pooled(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        counts = {axis: windows.count for axis, windows in self.axes}
        return tuple(counts.get(axis, n) for axis, n in enumerate(shape))

    def unpooled(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = {axis: windows.size for axis, windows in self.axes}
        return tuple(sizes.get(axis, n) for axis, n in enumerate(shape))

    def batch_axis(self, preferred: int) -> int:
        return 0 if self.axis < preferred < self.axis + len(self.windows) else preferred

    def with_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, axis=self.axis + (axis <= self.axis))

    def mixes(self, axis: int) -> bool:
        return axis in dict(self.axes)

    def partitioned(self, shards: tuple[int, ...]) -> Self:
        def is_uneven(w: Windows, count: int) -> bool:
            return count > 1 and w.stride > 1 and w.size % (count * w.stride) != 0

        uneven = (i for i, w in self.axes if is_static(w.size) and is_uneven(w, shards[i]))
        return dataclasses.replace(self, uneven=frozenset(uneven))


@dataclass(frozen=True)
class Maxima(Spec):
    """Maxima over windows along neighbouring axes, the first of which is `axis`.

    An index counts the positions of one map, row by row, and is -1 where a maximum is padding.
    """

    axis: int
    windows: tuple[Windows, ...]  # Each spans the dilated window.
    dilations: tuple[int, ...]
    # XLA's choice of index and not PyTorch's, which xla_ffi/plan/plans.h tells apart.
    as_xla: bool = False
    indices: bool = False  # Whether they are a second result.

    @property
    def end(self) -> int:
        return self.axis + len(self.windows)

    def pooled(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], *(w.count for w in self.windows), *shape[self.end :])

    def unpooled(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], *(w.size for w in self.windows), *shape[self.end :])

    def index_dtype(self, dtype: Any) -> np.dtype:
        positions = math.prod(w.size for w in self.windows)
        is_long = is_static(positions) and positions > np.iinfo(np.int32).max
        if is_long and jnp.result_type(int) != np.int64:
            raise ValueError(f"max pooling: indices into a map of {positions} positions need x64")
        return np.dtype(np.int64 if is_long or dtype == np.float64 else np.int32)

    def batch_axis(self, preferred: int) -> int:
        return 0 if self.axis < preferred < self.end else preferred

    def with_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, axis=self.axis + (axis <= self.axis))

    def mixes(self, axis: int) -> bool:
        return self.axis <= axis < self.end
