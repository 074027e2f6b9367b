"""The primitives of a resize. Its gradient is the same kernel, with the transposed tables."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxgrad._base.config import resolve
from jaxgrad._core import remat, rules
from jaxgrad._core.op import Op
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._core.sharding import resized
from jaxgrad._native.call import Buffer, KernelCall, accumulator, attributes
from jaxgrad.ops.primitive import bind, define_linear
from jaxgrad.ops.resize import xla
from jaxgrad.ops.resize.bands import Listed, Resizing, table
from jaxgrad.ops.resize.filters import Filtered

# ---- Kernel call


def _call(transposed: bool, spec: Resizing, x: Any) -> KernelCall:
    if not all(band.has_tables for band in spec.bands):
        raise ValueError("the kernel's tables would have over 2**22 entries")
    tables, real = [table(band, transposed) for band in spec.bands], jnp.finfo(accumulator(x.dtype))
    before, after = zip(*(own.margins() for own in tables), strict=True)
    constants = [
        (np.stack([own.begin, own.length], 1).astype(np.int32), own.weights.astype(real.dtype))
        for own in tables
    ]
    return KernelCall(
        "resize_v1",
        (Buffer.like(x),),
        (Buffer.like(x, spec.shape(x.shape, transposed)),),
        attributes(axes=spec.axes, before=before, after=after),
        tables=sum(constants, ()),
    )


# ---- When the kernel wins


def _has_wide_rows(use: Use) -> bool:
    return math.prod(use.call.operands[0].shape[use.spec.axes[-1] + 1 :]) >= rules.WIDE_GATHER


def _has_short_rows(use: Use) -> bool:
    """A `Listed` band is one that was found as a matrix."""
    spec, band = use.spec, use.spec.bands[0]
    is_last = spec.axes == (len(use.call.operands[0].shape) - 1,)
    return is_last and isinstance(band, Listed) and not band.only_picks and band.size <= _SHORT_ROW


_SHORT_ROW = 12
_SHORT_ROWS = Rule(
    "short_rows",
    Runs.AS_WRITTEN,
    "XLA multiplies short rows by a matrix well",
    f"`jax.image.resize` of the last axis alone, from up to {_SHORT_ROW} elements",
    _has_short_rows,
)
_NEAREST = "To the nearest element", lambda use: use.spec.only_picks
_WIDE_ROWS = Rule(
    "wide_rows",
    Runs.AS_WRITTEN,
    "XLA copies wide rows well, and can fuse that",
    f"{rules.WIDE_GATHER} channels or more, last",
    _has_wide_rows,
)
_SHRINKS = Rule(
    "shrinks",
    Runs.AS_WRITTEN,
    "XLA reads only the elements that it picks, and can fuse that",
    "Fewer results than elements",
    lambda use: math.prod(use.call.results[0].shape) < math.prod(use.call.operands[0].shape),
)
_GATHERS_TERMS = Rule("gathers_terms", Runs.KERNEL, "XLA gathers every term of every result")


# ---- Primitives


def _type(transposed: bool, spec: Resizing, x: ShapedArray) -> ShapedArray:
    return resized(x, spec.shape(x.shape, transposed))


def _example(x: jax.Array) -> jax.Array:
    sizes = zip(x.shape[1:], (7, 64, 20), strict=True)
    bands = (Filtered(n, m, None, "linear", False, False, np.float32) for n, m in sizes)
    return bind(resize_p, Resizing((1, 2, 3), tuple(bands)), resolve(None), x)


def _stock(spec: Resizing, x: jax.Array) -> jax.Array:
    """`jax.image.resize` multiplies by a matrix, unless it takes the nearest elements."""
    if spec.only_picks or not isinstance(spec.bands[0], Listed):
        return x
    matrix = jnp.zeros((x.shape[spec.axes[0]], spec.bands[0].count), x.dtype)
    return jax.lax.dot_general(x, matrix, ((spec.axes[:1], (0,)), ((), ())))


def _op(name: str, transposed: bool, **rest: Any) -> Op:
    types, version, call = (
        partial(_type, transposed),
        partial(xla.resize, transposed),
        partial(_call, transposed),
    )
    return Op(name, types, version, call, computes=True, **rest)


resize_p, resize_grad_p = define_linear(
    _op(
        "resize",
        False,
        on_cpu=(
            _SHORT_ROWS,
            *rules.among((_WIDE_ROWS, _SHRINKS, *rules.WHERE_FREE), *_NEAREST),
            *rules.NEARLY_ALWAYS,
        ),
        on_gpu=(rules.AT_THE_LIMIT.where(*_NEAREST), _GATHERS_TERMS),
        anchors=lambda spec: not spec.only_picks,
        only_selects=lambda spec: spec.only_picks,
        example=_example,
    ),
    _op(
        "resize_grad",
        True,
        on_cpu=(_SHORT_ROWS, *rules.NEARLY_ALWAYS),
        on_gpu=(_GATHERS_TERMS,),
        anchors=lambda spec: True,
    ),
)
remat.saved_as(resize_p, _stock)
