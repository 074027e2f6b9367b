"""The primitives of average pooling."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxgrad._base.config import resolve
from jaxgrad._core import rules
from jaxgrad._core.op import Op
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._core.sharding import resized
from jaxgrad._native.call import Buffer, KernelCall, attributes, scratch_for_sums
from jaxgrad.ops.pool import xla
from jaxgrad.ops.pool.windows import Pooling, Windows
from jaxgrad.ops.primitive import bind, define_linear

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


def _if_global(*own: Rule) -> tuple[Rule, ...]:
    kind = "One window on every axis"
    return *rules.among(
        own, kind, lambda use: not _has_several_windows(use.spec)
    ), *rules.NEARLY_ALWAYS


def _several(use: Use) -> list[Windows]:
    return [w for _, w in use.spec.axes if w.count != 1]


def _visits_much(use: Use) -> bool:
    sizes = [w.window for w in _several(use)]
    return 0 in sizes or use.is_free or math.prod(sizes) >= _LARGE_WINDOW


_POOL_ON_CPU = _if_global(
    rules.SMALL,
    rules.FUSES.where("Float32", lambda use: use.call.operands[0].dtype == jnp.float32),
    rules.NOT_FLOAT32_ROWS,
)
_ON_GPU = (
    Rule(
        "wide_windows",
        Runs.AS_WRITTEN,
        "the XLA version's cost does not grow with the windows' width",
        f"Windows overlap by {xla.WIDE_OVERLAP} or more",
        lambda use: any(w.overlap >= xla.WIDE_OVERLAP for w in _several(use)),
    ),
    rules.AT_THE_LIMIT.where(
        "Windows do not overlap, and are not adaptive",
        lambda use: all(0 < w.window <= w.stride for w in _several(use)),
    ),
    Rule(
        "visits_windows",
        Runs.KERNEL,
        "XLA visits every element of every window",
        f"Adaptive bins, windows of {_LARGE_WINDOW} elements or more, or its large arrays are "
        "in memory",
        _visits_much,
    ),
    rules.FUSES,
)


# ---- Primitives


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
        on_cpu=_POOL_ON_CPU,
        on_gpu=_ON_GPU,
        guards=True,
        anchors=_has_several_windows,
        gains_backward=lambda use: True,
        pipelines=lambda spec: all(w.are_side_by_side for w in spec.windows),
        pipelined_xla=xla.pool_by_windows,
        example=_example,
    ),
    Op(
        "avg_pool_grad",
        _pool_grad_type,
        xla.pool_grad,
        _pool_grad_call,
        computes=True,
        broadcasts=lambda spec, dout: (dout, spec.unpooled(dout)),
        on_cpu=_if_global(*rules.WHERE_FREE),
        on_gpu=_ON_GPU,
        guards=True,
        anchors=_has_several_windows,
    ),
)
