"""Checks the arguments of the pooling functions, and turns them into windows."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax import lax

from jaxgrad._base import arguments
from jaxgrad._base.arguments import is_static
from jaxgrad.ops.pool.windows import Windows

# A name, or for each axis one amount or a (low, high) pair.
_Pads: TypeAlias = str | tuple[tuple[int, ...], ...]

# Keeps sums of sizes, windows, strides and paddings within an int64.
MAX_EXTENT = 2**60 - 1


# ---- Arguments


def _is_flax(function: str) -> bool:
    return function in ("avg_pool", "max_pool")


@dataclass(frozen=True)
class Sliding:
    """The arguments of a pooling function with windows of one size."""

    function: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    pads: _Pads
    channels_last: bool = True
    ceil_mode: bool = False
    count_padding: bool = True
    divisor: int = 0

    @property
    def is_flax(self) -> bool:
        """flax takes any padding, and gives an empty result where no window fits."""
        return _is_flax(self.function)


def for_each_axis(value: Any, rank: int, function: str, name: str) -> tuple[int, ...]:
    values = arguments.integers(value, function, name, 1)
    if len(values) not in (1, rank):
        raise ValueError(f"{function}: {name} must be one integer or {rank}, got {values}")
    if any(is_static(n) and n > MAX_EXTENT for n in values):
        raise ValueError(f"{function}: {name} must be less than 2**60, got {values}")
    return values if len(values) == rank else values * rank


def read_padding(padding: Any, rank: int, function: str) -> _Pads:
    if isinstance(padding, str):
        return arguments.padding_name(padding, function)
    entries = arguments.entries(padding, function, "padding")
    least = None if _is_flax(function) else 0
    pads = tuple([arguments.integers(entry, function, "padding", least) for entry in entries])
    if len(pads) not in (1, rank) or any(len(pad) not in (1, 2) for pad in pads):
        raise ValueError(
            f"{function}: padding must have an integer or a (low, high) pair for each of "
            f"{rank} axes, got {padding!r}"
        )
    if any(is_static(n) and n > MAX_EXTENT for pad in pads for n in pad):
        raise ValueError(f"{function}: padding must be less than 2**60, got {padding!r}")
    return pads if len(pads) == rank else pads * rank


def torch_strides(stride: Any, sizes: tuple[int, ...], function: str) -> tuple[int, ...]:
    is_given = stride is not None and not (isinstance(stride, tuple | list) and not stride)
    return for_each_axis(stride, len(sizes), function, "stride") if is_given else sizes


def flax_request(function: str, window_shape: Any, strides: Any, padding: Any) -> Sliding:
    if not arguments.is_sequence(window_shape):
        raise TypeError(
            f"{function}: window_shape must have a size for each axis, got {window_shape!r}"
        )
    sizes = arguments.integers(window_shape, function, "window_shape", 1)
    rank = len(sizes)
    unit_steps = strides is None or (isinstance(strides, tuple | list) and not strides)
    return Sliding(
        function,
        for_each_axis(sizes, rank, function, "window_shape"),
        (1,) * rank if unit_steps else for_each_axis(strides, rank, function, "strides"),
        read_padding(padding, rank, function),
    )


@dataclass(frozen=True)
class Binned:
    """The arguments of an adaptive pooling function."""

    function: str
    counts: tuple[int | None, ...]
    channels_last: bool


def binned_request(function: str, rank: int, output_size: Any, channels_last: Any) -> Binned:
    given = arguments.entries(output_size, function, "output_size")
    given *= 1 if arguments.is_sequence(output_size) else rank
    counts = tuple(
        [n if n is None else arguments.integer(n, function, "output_size", 0) for n in given]
    )
    if len(counts) != rank:
        raise ValueError(f"{function}: output_size must be one integer or {rank}, got {counts}")
    return Binned(function, counts, arguments.flag(channels_last, function, "channels_last"))


# ---- From arguments to windows


def _first_axis(x: jax.Array, rank: int, channels_last: bool, function: str) -> int:
    if x.ndim <= rank:
        name = "inputs" if _is_flax(function) else "x"
        raise ValueError(
            f"{function}: {name} must have a channel axis and {rank} to pool, got shape {x.shape}"
        )
    return x.ndim - rank - channels_last


def _padding_of(request: Sliding, axis: int, size: int) -> tuple[int, int]:
    window, stride = request.sizes[axis], request.strides[axis]
    if request.pads == "VALID":
        return 0, 0
    if isinstance(request.pads, str):
        total = jax.core.max_dim((-(-size // stride) - 1) * stride + window - size, 0)
        less, more = total // 2, total - total // 2
        return (less, more) if request.pads == "SAME" else (more, less)
    pad = request.pads[axis]
    if not request.is_flax and len(pad) == 1 and 2 * pad[0] > window:
        raise ValueError(
            f"{request.function}: padding must be at most half of kernel_size {window}, "
            f"got {pad[0]}"
        )
    if not request.is_flax and max(pad) >= window:
        raise ValueError(
            f"{request.function}: padding must be less than kernel_size {window}, got {pad}"
        )
    return pad[0], pad[-1]


def _sliding_windows(request: Sliding, axis: int, size: int) -> Windows:
    window, stride = request.sizes[axis], request.strides[axis]
    low, high = _padding_of(request, axis, size)
    room = low + size + high - window
    overhangs = request.ceil_mode and not isinstance(request.pads, str)
    least = 1 - stride if overhangs else 0
    if not request.is_flax and is_static(room) and (room < least or size == 0):
        raise ValueError(
            f"{request.function}: kernel_size {window} does not fit an axis of {size} "
            f"with padding {(low, high)}"
        )
    count = room // stride + 1
    if overhangs:  # One more window may, but it must start before the input ends.
        count = jax.core.min_dim(-(-room // stride) + 1, -(-(low + size) // stride))
    return Windows(size, jax.core.max_dim(count, 0), window, stride, low, high)


def _cropped(x: jax.Array, first: int, request: Sliding) -> tuple[jax.Array, Sliding]:
    """Applies flax's negative padding, which cuts elements off, and leaves the rest to do."""
    pads = request.pads
    if isinstance(pads, str) or not any(is_static(n) and n < 0 for pad in pads for n in pad):
        return x, request
    for axis, pad in enumerate(pads, first):
        x = lax.slice_in_dim(x, -min(pad[0], 0), x.shape[axis] + min(pad[-1], 0), axis=axis)
    rest = tuple(tuple(max(n, 0) for n in pad) for pad in pads)
    return x, dataclasses.replace(request, pads=rest)


def placed(x: jax.Array, request: Sliding | Binned) -> tuple[jax.Array, int, tuple[Windows, ...]]:
    """The array to pool, its first pooled axis, and the windows along each."""
    rank = len(request.sizes if isinstance(request, Sliding) else request.counts)
    first = _first_axis(x, rank, request.channels_last, request.function)
    if isinstance(request, Sliding):
        x, request = _cropped(x, first, request)
        return (
            x,
            first,
            tuple(_sliding_windows(request, i, x.shape[first + i]) for i in range(rank)),
        )
    sizes = x.shape[first : first + rank]
    if 0 in sizes:
        raise ValueError(
            f"{request.function}: x must not be empty along a pooled axis, got shape {x.shape}"
        )
    counts = zip(sizes, request.counts, strict=True)
    return x, first, tuple(Windows.adaptive(n, n if m is None else m) for n, m in counts)
