"""The primitives of average pooling."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxgrad._base.config import resolve
from jaxgrad._core import preference
from jaxgrad._core.op import Op
from jaxgrad._core.preference import Use, Verdict
from jaxgrad._core.primitive import bind, define_linear
from jaxgrad._core.sharding import resized
from jaxgrad._native.call import Buffer, KernelCall, attributes, scratch_for_sums
from jaxgrad.ops.pool import xla
from jaxgrad.ops.pool.windows import Pooling, Windows

# ---- Kernel call


def _attributes(spec: Pooling) -> Any:
    fields = ("window", "stride", "pad_low", "pad_high")
    per_axis = {name: [getattr(windows, name) for windows in spec.windows] for name in fields}
    return attributes(
        axis=spec.axis, count_padding=spec.count_padding, divisor=spec.divisor, **per_axis
    )


def _pool_call(spec: Pooling, x: Any) -> KernelCall:
    source, means = Buffer.like(x), Buffer.like(x, spec.pooled(x.shape))
    return KernelCall(
        "pool_v1", (source,), (means,), _attributes(spec), scratch_for_sums(source, [means])
    )


def _pool_grad_call(spec: Pooling, dout: Any) -> KernelCall:
    dx = Buffer.like(dout, spec.unpooled(dout.shape))
    return KernelCall("pool_grad_v1", (Buffer.like(dout),), (dx,), _attributes(spec))


# ---- When the kernel wins

# On a GPU, overlapping windows of this many elements are worth the fusion that a kernel prevents:
# XLA's cost model for an H100 puts JAX's gradient of them over ten times above the memory floor.
_LARGE_WINDOW = 64


def _has_several_windows(spec: Pooling) -> bool:
    """With one window on every axis, pooling is a plain sum, which XLA does well and can fuse."""
    return any(windows.count != 1 for _, windows in spec.axes)


def _pool_on_cpu(use: Use) -> Verdict:
    if _has_several_windows(use.spec):
        return preference.nearly_always(use)
    if use.call.nbytes < preference.MIN_BYTES:
        return preference.TOO_SMALL
    in_float32 = use.call.operands[0].dtype == jnp.float32
    return preference.FUSES if in_float32 else preference.NOT_FLOAT32_ROWS


def _pool_grad_on_cpu(use: Use) -> Verdict:
    return (preference.nearly_always if _has_several_windows(use.spec) else preference.where_free)(
        use
    )


def _on_gpu(use: Use) -> Verdict:
    windows = [w for _, w in use.spec.axes if w.count != 1]
    if any(w.overlap >= xla.WIDE_OVERLAP for w in windows):
        return Verdict(False, "the XLA version's cost does not grow with the windows' width")
    adaptive = any(w.window == 0 for w in windows)
    if not adaptive and all(w.window <= w.stride for w in windows):
        return preference.at_the_limit(use)
    if adaptive or use.is_free or math.prod(w.window for w in windows) >= _LARGE_WINDOW:
        return Verdict(True, "XLA visits every element of every window")
    return preference.FUSES


# ---- Rules


def _pool_type(spec: Pooling, x: ShapedArray) -> ShapedArray:
    return resized(x, spec.pooled(x.shape))


def _pool_grad_type(spec: Pooling, dout: ShapedArray) -> ShapedArray:
    return resized(dout, spec.unpooled(dout.shape))


def _example(x: jax.Array) -> jax.Array:
    windows = tuple(Windows(n, (n + 1) // 2, 3, 2, 1, 1) for n in x.shape[1:])
    return bind(avg_pool_p, Pooling(1, windows), resolve(None), x)


avg_pool_p, avg_pool_grad_p = define_linear(
    Op(
        "avg_pool",
        _pool_type,
        xla.pool,
        _pool_call,
        computes=True,
        on_cpu=_pool_on_cpu,
        on_gpu=_on_gpu,
        anchors=_has_several_windows,
        gains_backward=lambda use: True,
        streams=lambda spec: all(w.are_side_by_side for w in spec.windows),
        streaming=xla.pool_by_windows,
        example=_example,
    ),
    Op(
        "avg_pool_grad",
        _pool_grad_type,
        xla.pool_grad,
        _pool_grad_call,
        computes=True,
        on_cpu=_pool_grad_on_cpu,
        on_gpu=_on_gpu,
        anchors=_has_several_windows,
    ),
)
