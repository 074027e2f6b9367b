"""The primitives of max pooling. Its derivatives are linear ops that take the maxima's indices.

Where they must be XLA's, they take x too. XLA's tangent is not quite the transpose of its gradient:
the two differ at -inf, and at NaNs and ties beside padding.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import rules, sharding, taylor
from jaxgrad._core.op import Op
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._native.call import Buffer, KernelCall, attributes
from jaxgrad.ops.pool import max_xla
from jaxgrad.ops.pool.windows import Maxima, Windows
from jaxgrad.ops.primitive import bind, define, define_composite, make_transposes

# ---- Kernel call


def _attributes(spec: Maxima) -> Any:
    fields = ("window", "stride", "pad_low")
    per_axis = {name: [getattr(windows, name) for windows in spec.windows] for name in fields}
    return attributes(axis=spec.axis, dilation=spec.dilations, as_xla=spec.as_xla, **per_axis)


def _pool_call(spec: Maxima, x: Any) -> KernelCall:
    results = tuple(Buffer(spec.pooled(x.shape), dtype) for dtype in _dtypes(spec, x))
    return KernelCall("max_pool_v1", (Buffer.like(x),), results, _attributes(spec))


def _pool_grad_call(spec: Maxima, dout: Any, indices: Any) -> KernelCall:
    operands, dx = (
        (Buffer.like(dout), Buffer.like(indices)),
        Buffer.like(dout, spec.unpooled(dout.shape)),
    )
    return KernelCall("max_pool_grad_v1", operands, (dx,), _attributes(spec))


# ---- When the kernel wins

# In float16 and float64, or with a dilation, the kernel's lanes hold channels, or else whole maps.
# If few are filled, XLA wins small windows.
_FEW_LANES, _SMALL_WINDOW = 8, 27
# XLA takes the maximum of a few rows of this many channels at the memory's speed.
_WIDE_ROW, _FEW_ROWS = 64, 4
# Where windows overlap, so that each row is read more than once, this many channels are enough.
_VECTOR = 16


def _has_small_windows(use: Use, most: int) -> bool:
    """Adaptive bins have no one size."""
    return not use.spec.indices and 0 < math.prod(w.window for w in use.spec.windows) <= most


def _channels(use: Use) -> int:
    return math.prod(use.call.operands[0].shape[use.spec.end :])


def _idles_lanes(use: Use) -> bool:
    x = use.call.operands[0]
    if x.dtype in (jnp.float32, jnp.bfloat16) and set(use.spec.dilations) == {1}:
        return False
    maps = math.prod(x.shape[: use.spec.axis])
    lanes = _channels(use) if _channels(use) > 1 else maps
    return lanes < _FEW_LANES and _has_small_windows(use, _SMALL_WINDOW)


def _compares_wide_rows(use: Use) -> bool:
    """It widens half precision first, if the windows overlap."""
    is_float32, channels = use.call.operands[0].dtype == jnp.float32, _channels(use)
    if all(w.window <= w.stride for w in use.spec.windows):
        is_quick = is_float32 or use.spec.as_xla
        return is_quick and channels >= _WIDE_ROW and _has_small_windows(use, _FEW_ROWS)
    least, most = (_VECTOR, _FEW_ROWS + 1) if use.spec.as_xla else (_WIDE_ROW, _FEW_ROWS)
    return is_float32 and channels >= least and _has_small_windows(use, most)


def _halves_signals(use: Use) -> bool:
    [windows, *others] = use.spec.windows
    is_signal = not others and _channels(use) == 1 and use.call.operands[0].dtype == jnp.float32
    is_plain = windows.size >= _WIDE_ROW and windows.pad_low == windows.pad_high == 0
    overlaps = windows.window > windows.stride == 2
    return is_signal and is_plain and overlaps and _has_small_windows(use, _FEW_ROWS)


_POOL_ON_CPU = (
    Rule(
        "idle_lanes",
        Runs.AS_WRITTEN,
        "a few maps leave most of the kernel's lanes idle",
        f"Without indices, as in inference: windows of up to {_SMALL_WINDOW} on under {_FEW_LANES} "
        "channels, or on as few maps of one channel, in float16 or float64 or with a dilation",
        _idles_lanes,
    ),
    Rule(
        "wide_rows",
        Runs.AS_WRITTEN,
        "XLA compares a few wide rows well, and can fuse that",
        f"Without indices: windows of up to {_FEW_ROWS} on {_WIDE_ROW} float32 channels "
        "or more, last. Where it is JAX's own op, also in half precision if they do not overlap, "
        f"and otherwise of up to {_FEW_ROWS + 1} on {_VECTOR} float32 channels",
        _compares_wide_rows,
    ),
    Rule(
        "signals",
        Runs.AS_WRITTEN,
        "XLA compares a few neighbours along one axis well, and can fuse that",
        f"Without indices: float32 windows of 3 or {_FEW_ROWS} at stride 2 with no padding, "
        f"along a last axis alone of {_WIDE_ROW} or more",
        _halves_signals,
    ),
    *rules.NEARLY_ALWAYS,
)


# ---- Primitives


def _dtypes(spec: Maxima, x: Any) -> list[Any]:
    return [x.dtype, spec.index_dtype(x.dtype)] if spec.indices else [x.dtype]


def _pool_types(spec: Maxima, x: ShapedArray) -> list[ShapedArray]:
    maxima = sharding.resized(x, spec.pooled(x.shape))
    return [
        maxima,
        *(maxima.update(dtype=dtype, weak_type=False) for dtype in _dtypes(spec, x)[1:]),
    ]


def _pool_grad_type(spec: Maxima, dout: ShapedArray, *_: ShapedArray) -> ShapedArray:
    return sharding.resized(dout, spec.unpooled(dout.shape))


def _tangent_type(spec: Maxima, dx: ShapedArray, *_: ShapedArray) -> ShapedArray:
    return sharding.resized(dx, spec.pooled(dx.shape))


def _tangent(spec: Maxima, policy: Policy, dx: jax.Array, *rest: jax.Array) -> jax.Array:
    """Only forward mode runs this, so it has no kernel."""

    def f(dx: jax.Array, indices: jax.Array, x: Any = None) -> list[jax.Array]:
        return [max_xla.chosen(spec, dx, indices) if x is None else max_xla.gathered(spec, dx, x)]

    types = list(map(jax.typeof, (dx, *rest)))
    if sharding.is_sharded(types):
        return sharding.left_to_partitioner(f, [_tangent_type(spec, *types)])(dx, *rest)[0]
    return f(dx, *rest)[0]


def _pipelines(spec: Maxima) -> bool:
    plain = not spec.indices and set(spec.dilations) == {1}
    return plain and all(w.are_side_by_side for w in spec.windows)


def _example(x: jax.Array) -> jax.Array:
    windows = tuple(Windows(n, (n + 1) // 2, 3, 2, 1, 1) for n in x.shape[1:3])
    return bind(max_pool_p, Maxima(1, windows, (1, 1)), resolve(None), x)[0]


_op = partial(
    Op,
    computes=True,
    on_cpu=rules.NEARLY_ALWAYS,
    anchors=lambda spec: True,
    only_selects=lambda spec: True,
)
max_pool_p = define(
    _op(
        "max_pool",
        _pool_types,
        max_xla.pool,
        _pool_call,
        on_cpu=_POOL_ON_CPU,
        multiple_results=True,
        # It has no `pipelined_xla` version, since jaxlib 0.10.2 loses NaNs in that fusion.
        pipelines=_pipelines,
        in_jax=max_xla.pool_in_jax,
        example=_example,
    )
)
max_pool_grad_p = define(
    _op(
        "max_pool_grad",
        _pool_grad_type,
        max_xla.pool_grad,
        _pool_grad_call,
        full_operands=3,
        arity=2,
    )
)
max_pool_tangent_p = define_composite(
    "max_pool_tangent", _tangent_type, _tangent, full_operands=3, only_selects=True
)
make_transposes(max_pool_tangent_p, max_pool_grad_p)


def _with_terms(
    x: jax.Array, terms: Any, spec: Maxima, policy: Policy
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results, and what the maxima take of each array in `terms`."""
    spec, count = dataclasses.replace(spec, indices=True), 1 + spec.indices
    results = bind(max_pool_p, spec, policy, x)
    rest = [results[1], x] if spec.as_xla else [results[1]]
    return results[:count], [bind(max_pool_tangent_p, spec, policy, term, *rest) for term in terms]


def _jvp_rule(primals: Any, tangents: Any, *, spec: Maxima, implementation: Policy) -> Any:
    is_zero = isinstance(tangents[0], ad.Zero)
    results, taken = _with_terms(primals[0], [] if is_zero else tangents, spec, implementation)
    return results, [
        *taken,
        *(ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results[len(taken) :]),
    ]


def _taylor_rule(primals: Any, series: Any, *, spec: Maxima, implementation: Policy) -> Any:
    results, taken = _with_terms(primals[0], series[0], spec, implementation)
    return results, [taken, *([0 * indices] * len(taken) for indices in results[1:])]


ad.primitive_jvps[max_pool_p] = _jvp_rule
taylor.OWN_RULES[max_pool_p] = _taylor_rule
