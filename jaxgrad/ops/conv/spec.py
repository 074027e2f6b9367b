"""A convolution, as a relation between x, a filter and y. xla_ffi/plan/plans.h is the twin."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

from jax import lax

from jaxgrad._core.op import Spec
from jaxgrad.ops.epilogue import NO_EPILOGUE, Epilogue


@dataclass(frozen=True)
class Taps:
    """One axis. Tap k of output o reads `x[(o * stride + k * dilation - pad_low) / spacing]`."""

    size: int
    taps: int
    stride: int
    dilation: int
    spacing: int
    pad_low: int
    pad_high: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def spaced(self) -> int:
        return (self.size - 1) * self.spacing + 1

    @property
    def count(self) -> int:
        return (self.pad_low + self.spaced + self.pad_high - self.span) // self.stride + 1

    @property
    def used(self) -> range:
        """The taps from the first to the last that can meet x, and not only its padding."""
        first = -(((self.count - 1) * self.stride - self.pad_low) // self.dilation)
        last = (self.pad_low + self.spaced - 1) // self.dilation
        return range(max(first, 0), min(last + 1, self.taps)) or range(self.taps)

    def cropped(self) -> "Taps":
        """The same axis with only those."""
        before, after = self.used.start, self.taps - self.used.stop
        low, high = self.pad_low - before * self.dilation, self.pad_high - after * self.dilation
        return dataclasses.replace(self, taps=len(self.used), pad_low=low, pad_high=high)

    def transposed(self) -> "Taps":
        """The axis that leads from y back to x, with the filter reversed."""
        low = self.span - 1 - self.pad_low
        high = self.spaced + self.pad_low - (self.count - 1) * self.stride - 1
        return Taps(self.count, self.taps, self.spacing, self.dilation, self.stride, low, high)


@dataclass(frozen=True)
class Convolution(Spec):
    """All three arrays have batch axes, and then `axes` with the channels before or after them.

    The filter's channels are `(inputs, groups * outputs)` made one axis, or the other way round if
    they come first. Along a batch axis it has either one entry, or one for each example.
    """

    axes: tuple[Taps, ...]
    groups: int
    inputs: int  # Of each group.
    outputs: int
    channels_last: bool
    flipped: bool = False  # Whether the filter is stored in reverse along every axis.
    precision: Any = None
    # For each batch axis, whether the filter's gradient keeps it, and does not sum over it.
    kept: tuple[bool, ...] = (False,)
    swapped: bool = False  # Whether its inputs and outputs are stored in each other's place.
    epilogue: Epilogue = NO_EPILOGUE

    @property
    def batch_rank(self) -> int:
        return len(self.kept)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def bare(self) -> Self:
        return dataclasses.replace(self, epilogue=Epilogue())

    @property
    def sums_directly(self) -> bool:
        return lax.Precision.HIGHEST in (self.precision or ())

    @property
    def is_dense(self) -> bool:
        return self.groups == 1 and min(self.inputs, self.outputs) > 1

    @property
    def is_matrix_product(self) -> bool:
        """Whether it mixes all its channels, and its windows lie side by side in x or in y."""
        mixes_all = self.groups == 1 and self.inputs * self.outputs > 1
        return mixes_all and (self.cuts_patches or self.transposed().cuts_patches)

    @property
    def has_one_window(self) -> bool:
        """In x or in y, as a classifier's last layer has."""
        return all(a.count == 1 for a in self.axes) or all(a.size == 1 for a in self.axes)

    @property
    def cuts_patches(self) -> bool:
        return all(
            (a.spacing == 1 or a.size == 1)
            and (a.taps == 1 or (a.dilation == 1 and (a.taps == a.stride or a.count == 1)))
            for a in self.axes
        )

    def _shape(self, batch: tuple[int, ...], extent: str, channels: int) -> tuple[int, ...]:
        extents = [getattr(axis, extent) for axis in self.axes]
        rest = [*extents, channels] if self.channels_last else [channels, *extents]
        return (*batch[: self.batch_rank], *rest)

    def y_shape(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        return self._shape(batch, "count", self.groups * self.outputs)

    def filter_shape(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        sets = tuple(n if kept else 1 for n, kept in zip(batch, self.kept, strict=False))
        return self._shape(sets, "taps", self.groups * self.inputs * self.outputs)

    @property
    def stored_filter_shape(self) -> tuple[int, ...]:
        """Of one filter, with its two kinds of channels apart."""
        taps, pair = [axis.taps for axis in self.axes], (self.inputs, self.groups * self.outputs)
        pair = pair if self.channels_last != self.swapped else pair[::-1]
        return (*taps, *pair) if self.channels_last else (*pair, *taps)

    def bias_shape(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        sets, ones = self.filter_shape(batch)[: self.batch_rank], (1,) * len(self.axes)
        channels = self.groups * self.outputs
        return (*sets, *ones, channels) if self.channels_last else (*sets, channels, *ones)

    def transposed(self) -> Self:
        """From y to x. If it is dense, it reads the same filter."""
        return dataclasses.replace(
            self,
            axes=tuple(axis.transposed() for axis in self.axes),
            inputs=self.outputs,
            outputs=self.inputs,
            flipped=not self.flipped,
            swapped=self.is_dense and not self.swapped,
        )

    def toward(self, filter_shape: tuple[int, ...], batch: tuple[int, ...]) -> Self:
        """The spec for the gradient of a filter of this shape."""
        kept = (filter_shape[axis] == batch[axis] for axis in range(self.batch_rank))
        return dataclasses.replace(self, kept=tuple(kept))

    def batch_axis(self, preferred: int) -> int:
        return 0

    def with_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, kept=(True, *self.kept))

    def mixes(self, axis: int) -> bool:
        return axis >= self.batch_rank
