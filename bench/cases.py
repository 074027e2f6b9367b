"""The single ops, each written for jaxgrad, for plain JAX and for PyTorch."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgrad
from bench import native
from bench.inputs import noise

Shape = tuple[int, ...]
F16, BF16, F32, F64, C64, U8 = (
    jnp.float16,
    jnp.bfloat16,
    np.float32,
    np.float64,
    np.complex64,
    np.uint8,
)


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    shapes: tuple[Shape, ...]  # Of the operands that have gradients.
    dtype: Any
    ours: Callable[..., Any]
    native: Callable[..., Any]
    torch: Callable[..., Any]  # Takes the torch module first.
    integers: tuple[np.ndarray, ...] = ()  # More operands: counts or ids.
    extra: bool = False  # A shape that is here to keep the tuning honest.
    seed: int | None = None  # That of `drawn_cases`, if it came from there.
    # The layout of the first operand, if PyTorch may store it in the other where that is faster.
    channels_last: bool | None = None

    @property
    def name(self) -> str:
        return f"{self.label} {np.dtype(self.dtype).name}"

    @property
    def family(self) -> str:
        return FAMILIES[self.op]

    @property
    def has_cuda_kernels(self) -> bool:
        return self.op not in ("depthwise", "dense")

    def operands(self) -> list[np.ndarray]:
        arrays = [noise(shape, self.dtype, seed) for seed, shape in enumerate(self.shapes)]
        return [*arrays, *self.integers]


FAMILIES = {
    "tile": "tile, repeat",
    "repeat": "tile, repeat",
    "multiply": "multiply",
    "flip": "flip, Hermitian",
    "hermitian": "flip, Hermitian",
    "pool": "pool",
    "max_pool": "max pool",
    "depthwise": "depthwise",
    "dense": "dense convolution",
    "segment_sum": "segment sum",
    "messages": "message passing",
    "interpolate": "interpolate",
}


_LAYOUTS = ("first", "last")  # Where the channels are.


def _text(value: Any) -> str:
    return str(value).replace(" ", "")


def tile(shape: Shape, reps: Shape, dtype: Any = F32, transposed: bool = False) -> Case:
    def view(x: Any) -> Any:
        return x.T if transposed else x

    return Case(
        "tile",
        f"{_text(shape)}{'.T' * transposed} x {_text(reps)}",
        (shape,),
        dtype,
        lambda x: jaxgrad.tile(view(x), reps),
        lambda x: jnp.tile(view(x), reps),
        lambda torch, x: torch.tile(view(x), reps),
    )


def repeat(shape: Shape, counts: Shape, axes: Shape, dtype: Any = F32) -> Case:
    def in_torch(torch: Any, x: Any) -> Any:
        for count, axis in zip(counts, axes, strict=True):
            x = x.repeat_interleave(count, axis)
        return x

    return Case(
        "repeat",
        f"{_text(shape)} x {_text(counts)} on {_text(axes)}",
        (shape,),
        dtype,
        lambda x: jaxgrad.repeat(x, counts, axes),
        lambda x: native.repeat(x, counts, axes),
        in_torch,
    )


def ragged(shape: Shape, counts: np.ndarray, label: str, dtype: Any = F32) -> Case:
    total = int(counts.sum())
    return Case(
        "repeat",
        f"{_text(shape)} by {label}",
        (shape,),
        dtype,
        lambda x, counts: jaxgrad.repeat(x, counts, 0, total_repeat_length=total),
        lambda x, counts: jnp.repeat(x, counts, 0, total_repeat_length=total),
        lambda torch, x, counts: x.repeat_interleave(counts, 0, output_size=total),
        (counts.astype(np.int32),),
    )


def small_counts(shape: Shape, dtype: Any = F32) -> Case:
    return ragged(shape, np.random.default_rng(0).integers(0, 16, shape[0]), "counts 0-15", dtype)


def multiply(x: Shape, y: Shape, dtype: Any = F32) -> Case:
    label = f"{_text(x)} * {_text(y)}"
    return Case(
        "multiply", label, (x, y), dtype, jaxgrad.multiply, jnp.multiply, lambda _, x, y: x * y
    )


def flip(shape: Shape, axes: Shape, dtype: Any = F32) -> Case:
    return Case(
        "flip",
        f"{_text(shape)} on {_text(axes)}",
        (shape,),
        dtype,
        lambda x: jaxgrad.flip(x, axes),
        lambda x: jnp.flip(x, axes),
        lambda torch, x: torch.flip(x, axes),
    )


def hermitian(shape: Shape, n: int, dtype: Any) -> Case:
    def in_torch(torch: Any, half: Any) -> Any:
        m = half.shape[-1]
        full = torch.nn.functional.pad(half, (0, n - m))
        full[..., 0, m:] = half[..., 0, 1 : 1 + n - m].flip(-1).conj()
        full[..., 1:, m:] = half[..., 1:, 1 : 1 + n - m].flip(-2, -1).conj()
        return full

    return Case(
        "hermitian",
        f"{_text(shape)} to {n}",
        (shape,),
        dtype,
        lambda half: jaxgrad.hermitian_complete(half, n, (-2, -1)),
        lambda half: native.hermitian_complete(half, n),
        in_torch,
    )


def pool(
    shape: Shape, window: Any, stride: Any, padding: int = 0, dtype: Any = F32, last: bool = False
) -> Case:
    rank = len(shape) - 2
    windows, strides = (tuple(map(int, np.broadcast_to(value, rank))) for value in (window, stride))
    name = f"avg_pool{rank}d"

    def in_torch(torch: Any, x: Any) -> Any:
        y = getattr(torch.nn.functional, name)(
            x.movedim(-1, 1) if last else x, windows, strides, padding
        )
        return y.movedim(1, -1) if last else y

    return Case(
        "pool",
        f"{_text(shape)}{' last' * last} {_text(window)}/{_text(stride)}"
        + f" pad {padding}" * bool(padding),
        (shape,),
        dtype,
        lambda x: getattr(jaxgrad, name)(x, windows, strides, padding, channels_last=last),
        lambda x: native.avg_pool(x, windows, strides, padding, channels_last=last),
        in_torch,
    )


def adaptive(shape: Shape, size: Shape, dtype: Any = F32) -> Case:
    name = f"adaptive_avg_pool{len(size)}d"
    return Case(
        "pool",
        f"{_text(shape)} to {_text(size)}",
        (shape,),
        dtype,
        lambda x: getattr(jaxgrad, name)(x, size),
        lambda x: native.adaptive_avg_pool(x, size),
        lambda torch, x: getattr(torch.nn.functional, name)(x, size),
    )


def conv(
    shape: Shape,
    taps: Shape,
    last: bool,
    dtype: Any = F32,
    *,
    outputs: int = 0,
    multiplier: int = 1,
    stride: int = 1,
    dilation: int = 1,
    transposed: bool = False,
) -> Case:
    """Depthwise, unless it has `outputs`. `shape` has its channels last, whatever the layout."""
    (batch, *sizes, channels), rank = shape, len(taps)
    groups, inputs, outputs = (
        (1, channels, outputs) if outputs else (channels, 1, channels * multiplier)
    )
    pads = [k - 1 if transposed else k // 2 * dilation for k in taps]
    axes = "DHW"[-rank:]
    options: dict[str, Any] = {
        "window_strides": [1 if transposed else stride] * rank,
        "padding": [(pad, pad) for pad in pads],
        "lhs_dilation": [stride if transposed else 1] * rank,
        "rhs_dilation": [dilation] * rank,
        "dimension_numbers": (f"N{axes}C", f"{axes}IO", f"N{axes}C") if last else None,
        "feature_group_count": groups,
    }

    def in_torch(torch: Any, x: Any, w: Any) -> Any:
        x, w = (x.movedim(-1, 1), w.movedim((-1, -2), (0, 1))) if last else (x, w)
        if transposed:
            w = w.transpose(0, 1).flip(*range(2, 2 + rank))
            y = getattr(torch, f"conv_transpose{rank}d")(x, w, None, stride)
        else:
            y = getattr(torch, f"conv{rank}d")(x, w, None, stride, pads, dilation, groups)
        return y.movedim(1, -1) if last else y

    notes = [
        f"/{stride}" * (stride > 1),
        " transposed" * transposed,
        f" dilated {dilation}" * (dilation > 1),
    ]
    return Case(
        "depthwise" if groups == channels and outputs == channels * multiplier else "dense",
        f"{_text(shape)} by {_text(taps)}{''.join(notes)} to {outputs} {_LAYOUTS[last]}",
        (shape, (*taps, inputs, outputs))
        if last
        else ((batch, channels, *sizes), (outputs, inputs, *taps)),
        dtype,
        partial(jaxgrad.conv_general_dilated, **options),
        partial(lax.conv_general_dilated, **options),
        in_torch,
        channels_last=last,
    )


def max_pool(shape: Shape, window: int, stride: int, padding: int, last: bool) -> Case:
    """`shape` has its channels last, whatever the layout."""
    (batch, *sizes, channels), name = shape, f"max_pool{len(shape) - 2}d"

    def around(pooled: Any, other: Any) -> list[Any]:
        return [other] * (2 - last) + [pooled] * len(sizes) + [other] * last

    def in_torch(torch: Any, x: Any) -> Any:
        y = getattr(torch, name)(x.movedim(-1, 1) if last else x, window, stride, padding)
        return y.movedim(1, -1) if last else y

    windows = around(window, 1), around(stride, 1), around((padding, padding), (0, 0))
    return Case(
        "max_pool",
        f"{_text(shape)} {window}/{stride} {_LAYOUTS[last]}",
        (shape if last else (batch, channels, *sizes),),
        F32,
        lambda x: getattr(jaxgrad, name)(x, window, stride, padding, channels_last=last),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, *windows),
        in_torch,
        channels_last=last,
    )


def _ids(kind: str, count: int, segments: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, segments, count, np.int32)
    if kind == "skewed":  # One segment holds most.
        ids[rng.random(count) < 0.9] = segments // 3
    return np.sort(ids) if kind == "sorted" else ids


def segment_sum(shape: Shape, segments: int, kind: str, dtype: Any = F32) -> Case:
    options: dict[str, Any] = {"num_segments": segments, "indices_are_sorted": kind == "sorted"}
    return Case(
        "segment_sum",
        f"{_text(shape)} into {segments} {kind}",
        (shape,),
        dtype,
        partial(jaxgrad.segment_sum, **options),
        partial(jax.ops.segment_sum, **options),
        lambda _, x, ids: x.new_zeros(segments, *shape[1:]).index_add_(0, ids.long(), x),
        (_ids(kind, shape[0], segments),),
    )


def messages(shape: Shape, weights: Shape, dtype: Any = F32) -> Case:
    """There is no function for this, so ours is the rewrite of the plain code."""

    def plain(x: Any, w: Any, senders: Any, receivers: Any) -> Any:
        return jax.ops.segment_sum(x[senders] * w, receivers, len(x))

    return Case(
        "messages",
        f"{_text(shape)} by {_text(weights)}",
        (shape, weights),
        dtype,
        jaxgrad.jit(plain),
        plain,
        lambda _, x, w, s, r: x.new_zeros(shape).index_add_(0, r.long(), x.index_select(0, s) * w),
        tuple(_ids("random", weights[0], shape[0], seed) for seed in (1, 2)),
    )


def interpolate(
    shape: Shape, size: Shape, mode: str, last: bool, dtype: Any = F32, **options: Any
) -> Case:
    """`shape` has its channels first, whatever the layout."""
    batch, channels, *sizes = shape

    def in_torch(torch: Any, x: Any) -> Any:
        y = torch.nn.functional.interpolate(
            x.movedim(-1, 1) if last else x, size, None, mode, **options
        )
        return y.movedim(1, -1) if last else y

    return Case(
        "interpolate",
        " ".join([_text(shape), "to", _text(size), mode, *options, _LAYOUTS[last]]),
        ((batch, *sizes, channels) if last else shape,),
        dtype,
        partial(jaxgrad.interpolate, size=size, mode=mode, channels_last=last, **options),
        partial(native.resize, size=size, mode=mode, channels_last=last, **options),
        in_torch,
        channels_last=last,
    )


def _edge_cases() -> Iterator[Case]:
    for width in (1, 16, 128):
        for kind in ("sorted", "random", "skewed"):
            yield segment_sum((200_000, width), 20_000, kind)
    yield segment_sum((200_000, 128), 20_000, "random", BF16)
    yield segment_sum((16_384, 256), 32_000, "random")  # An embedding's gradient.
    yield messages((20_000, 128), (200_000, 1))
    yield messages((20_000, 128), (200_000, 1), BF16)
    yield messages((20_000, 16), (200_000, 1))
    yield messages((20_000, 8, 16), (200_000, 8, 1))  # Attention with eight heads.
    yield messages((20_000, 64), (200_000, 64))


def _resize_cases(last: bool) -> Iterator[Case]:
    yield interpolate((8, 64, 64, 64), (128, 128), "bilinear", last)
    yield interpolate((8, 64, 64, 64), (128, 128), "bilinear", last, BF16)
    yield interpolate((4, 21, 65, 65), (513, 513), "bilinear", last, align_corners=True)
    yield interpolate((8, 64, 128, 128), (64, 64), "bilinear", last)
    yield interpolate((8, 3, 512, 512), (224, 224), "bicubic", last, antialias=True)
    yield interpolate((2, 16, 32, 32, 32), (64, 64, 64), "trilinear", last)
    yield interpolate((2, 16, 64, 64, 64), (40, 40, 40), "trilinear", last)
    yield interpolate((8, 64, 64, 64), (128, 128), "nearest", last)
    yield interpolate((8, 64, 64, 64), (96, 96), "nearest-exact", last)


def _window_cases(last: bool) -> Iterator[Case]:
    for dtype in (F32, BF16):
        yield conv((16, 112, 112, 32), (3, 3), last, dtype)
        yield conv((16, 112, 112, 32), (3, 3), last, dtype, stride=2)
        yield conv((16, 28, 28, 240), (5, 5), last, dtype)
        yield conv((8, 56, 56, 96), (7, 7), last, dtype)
    yield conv((8, 7, 7, 768), (7, 7), last)
    yield conv((16, 512, 256), (15,), last)
    yield conv((2, 32, 32, 32, 48), (3, 3, 3), last)
    yield conv((8, 56, 56, 64), (3, 3), last, multiplier=2)
    yield conv((8, 56, 56, 64), (3, 3), last, dilation=2)
    yield conv((24, 256, 256, 1), (11, 11) if last else (11, 1), last)
    for dtype in (F32, BF16):
        yield conv((8, 56, 56, 64), (3, 3), last, dtype, outputs=64)
        yield conv((8, 28, 28, 128), (3, 3), last, dtype, outputs=256, stride=2)
    yield conv((1, 14, 14, 256), (3, 3), last, outputs=256)
    yield conv((8, 128, 128, 3), (7, 7), last, outputs=64, stride=2)
    yield conv((8, 28, 28, 48), (5, 5), last, outputs=64)
    yield conv((4, 32, 32, 32), (7, 7), last, outputs=32)
    yield conv((8, 1000, 128), (3,), last, outputs=128)
    yield conv((4, 500, 128), (256,), last, outputs=1, stride=64, transposed=True)
    yield conv((2, 32, 64, 64, 1), (3, 3, 3), last, outputs=16)
    yield conv((2, 16, 32, 32, 16), (3, 3, 3), last, outputs=32)
    yield conv((2, 32, 64, 64, 16), (3, 3, 3), last, outputs=32, stride=2)
    yield conv((2, 16, 32, 32, 32), (2, 2, 2), last, outputs=16, stride=2, transposed=True)
    yield max_pool((16, 112, 112, 64), 3, 2, 1, last)
    yield max_pool((32, 56, 56, 64), 2, 2, 0, last)
    yield max_pool((2, 32, 64, 64, 32), 2, 2, 0, last)
    yield max_pool((2, 32, 48, 48, 12), 3, 2, 0, last)
    yield max_pool((8, 20, 20, 256), 5, 1, 2, last)
    yield max_pool((8, 20, 20, 256), 13, 1, 6, last)
    yield max_pool((32, 28, 28, 256), 28, 28, 0, last)


def _main_cases() -> Iterator[Case]:
    """Shapes from models and from reports of slow ops."""
    dtype: Any
    for dtype in (F32, BF16):
        yield tile((3, 4), (20, 10, 15, 25), dtype)
        yield tile((3, 4), (16, 32), dtype)
        yield tile((1, 1920), (1280, 1), dtype)
        for k in (1, 2, 4):
            for transposed in (False, True):
                yield tile((320 // k, 480 // k), (16 * k, 16 * k), dtype, transposed)

    yield repeat((2, 2048, 8, 128), (4,), (2,), BF16)
    yield repeat((64, 128, 128), (2,), (2,))
    yield repeat((1, 64, 16, 32, 32), (2, 2, 2), (2, 3, 4))
    yield small_counts((20000, 32))
    yield ragged((257, 128), np.where(np.arange(257) == 100, 8193 - 256, 1), "one large count")

    for dtype in (F32, F16, BF16):
        for y in ((768,), (16, 256, 1), (16, 1, 768)):
            yield multiply((16, 256, 768), y, dtype)
        yield multiply((16, 64, 56, 56), (16, 64, 1, 1), dtype)
        yield multiply((50, 128, 1000), (50, 128, 1000), dtype)
        yield multiply((50, 128, 1000), (), dtype)
        yield multiply((2048, 1), (1, 2048), dtype)
        yield multiply((1000000, 3), (1000000, 1), dtype)
    yield multiply((8, 1024, 8, 64), (1024, 1, 64), C64)
    yield multiply((16, 320, 320), (320, 320), C64)

    yield flip((128, 128, 64, 3), (-1,))
    yield flip((32, 128, 64, 13, 3), (-2, -1))
    yield flip((2048, 2048), (0,))
    yield flip((2048, 2048), (1,))
    yield flip((32, 224, 224, 3), (2,), U8)
    yield flip((32, 768, 197), (-1,), BF16)
    for dtype in (F32, C64):
        yield hermitian((128, 64, 3, 32, 17), 32, dtype)
        yield hermitian((32, 256, 129), 256, dtype)

    for dtype in (F32, F16):
        for n in (8, 32, 128):
            yield pool((32, 3, n, n, n), 3, 2, dtype=dtype)
    yield pool((2, 32, 64, 64, 64), 2, 2)
    yield pool((8, 128, 8, 28, 28), 2, 2)
    for channels in (64, 3):
        for window in (2, 3):
            yield pool((2, 32, 32, 32, channels), window, 2, last=True)
    yield pool((2, 128, 16, 64, 64), (1, 2, 2), (1, 2, 2))
    yield pool((8, 10, 7, 7, 1024), (2, 7, 7), 1, last=True)
    yield pool((1, 1, 160, 192, 224), 9, 1, 4)
    yield adaptive((4, 54, 16, 56, 56), (1, 1, 1))
    yield from _window_cases(last=True)
    yield from _window_cases(last=False)
    yield from _edge_cases()
    yield from _resize_cases(last=True)
    yield from _resize_cases(last=False)


def _extra_cases() -> Iterator[Case]:
    """Odd extents, few channels, small maps, other dtypes, and the rest of the pooling family."""
    yield tile((37, 53, 3), (21, 19, 1))
    yield tile((1001, 5), (1, 333), F16)
    yield tile((3, 333, 335), (5, 1, 1), F64)
    yield repeat((7, 223, 223, 3), (2, 3), (1, 2), BF16)
    yield repeat((300, 501), (17,), (1,))
    yield repeat((9, 77, 7, 7), (8, 8), (2, 3), C64)
    yield small_counts((300001,))
    yield small_counts((100003, 5), BF16)
    yield multiply((31, 197, 383), (383,), F64)
    yield multiply((33, 111, 113, 5), (33, 1, 1, 5), BF16)
    yield multiply((255, 513, 7, 7), (513, 1, 1))
    yield multiply((120001, 21), (120001, 1), F16)
    yield multiply((301, 1, 37), (1, 299, 37))
    yield multiply((45, 129, 131), (45, 1, 131), C64)
    yield flip((17, 223, 225, 5), (1, 2))
    yield flip((9, 333, 335, 3), (3,), F16)
    yield flip((40001, 7, 7), (1,), F64)
    yield flip((1021, 1023), (0, 1), C64)
    yield hermitian((301, 63, 32), 63, C64)
    yield pool((64, 64, 2048), 2, 2)
    yield pool((1, 1, 8000001), 5, 3, 2)
    yield pool((32, 4001, 40), 4, 4, last=True)
    yield pool((32, 64, 56, 56), 2, 2)
    yield pool((16, 48, 71, 71), 3, 1, 1, BF16)
    yield pool((128, 256, 14, 14), 3, 2, 1)
    yield pool((16, 223, 223, 5), 3, 2, 1, last=True)
    yield pool((64, 96, 7, 9, 11), 3, 2, 1)
    yield pool((3, 5, 45, 47, 49), 3, 2, dtype=F64)
    yield adaptive((32, 128, 37, 41), (7, 7))
    yield adaptive((128, 1024, 7, 7), (1, 1), BF16)
    yield segment_sum((300_001, 3), 70_001, "random")
    yield segment_sum((100_003, 37), 65, "random", F16)
    yield segment_sum((150_001, 7), 9_001, "sorted")
    yield messages((7_001, 75), (90_001, 1))
    yield interpolate((3, 5, 217, 301), (333, 411), "bilinear", True)
    yield interpolate((16, 256, 13, 17), (25, 33), "bilinear", False, F16)
    yield interpolate((4, 512, 3, 3), (60, 60), "bilinear", False)
    yield interpolate((1, 3, 1080, 1920), (135, 240), "bilinear", True, antialias=True)
    yield interpolate((16, 80, 3001), (4801,), "linear", False)


def all_cases() -> list[Case]:
    return [*_main_cases(), *(dataclasses.replace(case, extra=True) for case in _extra_cases())]
