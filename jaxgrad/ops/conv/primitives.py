"""The primitives of convolution. x, the filter and y make one form that is linear in each, so two
primitives give every derivative: x's gradient is a convolution too."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import remat, rules, sharding
from jaxgrad._core.op import Op
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad._native.call import Buffer, KernelCall, attributes, scratch_for_sums
from jaxgrad.ops.conv import xla
from jaxgrad.ops.conv.spec import Convolution, Taps
from jaxgrad.ops.primitive import bind, define, make_bilinear

# ---- Kernel call


def _attributes(spec: Convolution) -> Any:
    fields = ("stride", "dilation", "spacing", "pad_low")
    per_axis = {name: [getattr(axis, name) for axis in spec.axes] for name in fields}
    return attributes(
        groups=spec.groups, channels_last=spec.channels_last, flipped=spec.flipped, **per_axis
    )


def _conv_call(spec: Convolution, x: Any, w: Any) -> KernelCall:
    y = Buffer.like(x, spec.y_shape(x.shape))
    return KernelCall("conv_v1", (Buffer.like(x), Buffer.like(w)), (y,), _attributes(spec))


def _filter_grad_call(spec: Convolution, x: Any, y: Any) -> KernelCall:
    operands, dw = (Buffer.like(x), Buffer.like(y)), Buffer.like(x, spec.filter_shape(x.shape))
    scratch = scratch_for_sums(max(operands, key=lambda buffer: buffer.size), [dw])
    return KernelCall("conv_filter_grad_v1", operands, (dw,), _attributes(spec), scratch)


# ---- When the kernel wins

_FEW_OUTPUTS = 8
# Lanes hold outputs, so with one output they idle. XLA's hold inputs, which pays from so many on.
_MANY_INPUTS = 16
# With channels first, the kernel moves each map by itself. That outweighs so few positions.
_TINY_MAP = 4
# The kernels go through the whole filter for every few positions. With so few in all, or in each
# map once the filter outgrows a core's cache, that takes longer than the products do.
_FEW_POSITIONS, _MANY_PAIRS, _LARGE_FILTER_BYTES = 64, 1024, 512 << 10
# With one tap they reuse less of what they stage, and need so many times the positions.
_ONE_TAP_HANDICAP = 4
# The XLA version has a product for each tap.
_FEW_TAPS = 25
# XLA gathers patches slowly unless their channels fill vectors. Its convolution is slower still
# on patches with rows this short.
_VECTOR, _SHORT_ROW = 8, 16


def _is_better_as_product(spec: Convolution, for_filter: bool = False) -> bool:
    """The kernel is quicker where XLA would have to move the maps, or has few channels."""
    if spec.taps == 1 and not for_filter and (spec.inputs * spec.outputs == 1 or _is_tiny(spec)):
        return True  # For each group.
    if not spec.is_matrix_product:
        return False
    if spec.outputs == 1 and spec.inputs >= _MANY_INPUTS and spec.taps > 1 and len(spec.axes) < 3:
        return for_filter or spec.has_one_window  # Gathering the patches would cost more.
    if spec.has_one_window or spec.outputs == 1:
        return True
    if spec.inputs == 1:
        return not for_filter
    if spec.channels_last:
        return len(spec.axes) < 3 or spec.taps == 1
    return len(spec.axes) < 3 and (spec.taps == 1 or not spec.cuts_patches)


def _positions(spec: Convolution) -> int:
    """In a map of x or of y, whichever has fewer."""
    return min(math.prod(getattr(a, end) for a in spec.axes) for end in ("size", "count"))


def _is_tiny(spec: Convolution) -> bool:
    return not spec.channels_last and _positions(spec) <= _TINY_MAP


def _has_wide_groups(spec: Convolution) -> bool:
    """As the last stages of a ResNeXt have, on small images."""
    width, handicap = max(spec.inputs, spec.outputs), _ONE_TAP_HANDICAP if spec.taps == 1 else 1
    is_flat = len(spec.axes) < 3 or spec.taps == 1  # In 3-D, XLA is mostly slower still.
    return is_flat and min(spec.groups, width) > 1 and _positions(spec) <= width * handicap


def _has_uneven_patches(use: Use) -> bool:
    """As a vision transformer cuts from a colour image."""
    spec = use.spec
    if not (spec.is_dense and spec.channels_last and len(spec.axes) == 2 and spec.cuts_patches):
        return False
    is_uneven = spec.inputs > 2 and spec.inputs % _VECTOR > 0
    is_long = spec.taps > 1 and spec.axes[-1].taps * spec.inputs > _SHORT_ROW
    return is_uneven and is_long and not spec.has_one_window


def _xla_runs_well(use: Use) -> bool:
    """XLA multiplies the zeros between spaced elements, which costs more than idle lanes do."""
    spec = use.spec
    is_spaced = any(axis.spacing > 1 for axis in spec.axes)
    wins = spec.is_matrix_product or (is_spaced and spec.outputs >= _FEW_OUTPUTS)
    return spec.is_dense and len(spec.axes) < 3 and (not wins or _is_tiny(spec))


def _has_large_filter(use: Use) -> bool:
    spec, positions = use.spec, math.prod(axis.size for axis in use.spec.axes)
    is_large = use.call.operands[1].nbytes >= _LARGE_FILTER_BYTES and not spec.is_matrix_product
    return spec.is_dense and len(spec.axes) < 3 and is_large and positions <= _FEW_POSITIONS


def _sums_few_positions(use: Use) -> bool:
    spec, positions = use.spec, use.call.operands[1].size // use.spec.outputs
    is_large = spec.inputs * spec.outputs >= _MANY_PAIRS
    return spec.is_dense and len(spec.axes) < 3 and is_large and positions < _FEW_POSITIONS


def _ends_in_one_channel(use: Use) -> bool:
    spec = use.spec
    return spec.groups == spec.outputs == 1 and spec.inputs >= _MANY_INPUTS and len(spec.axes) < 3


_PRODUCT = Rule("product", Runs.XLA_VERSION, "it is a matrix product, which XLA runs well")
_SIDE_BY_SIDE = (
    "with windows side by side, and one window or one output channel; or dense with such windows, "
    "unless it cuts patches with channels first or is 3-D (but for one tap with channels last)"
)
_ONE_OUTPUT = Rule(
    "one_output",
    Runs.AS_WRITTEN,
    "XLA is quicker from many channels to one",
    f"From {_MANY_INPUTS} channels or more to one, in 1 or 2 dimensions",
    _ends_in_one_channel,
)
_GROUPS_AS_PRODUCTS = Rule(
    "groups_as_products", Runs.XLA_VERSION, "each group is a matrix product, which XLA runs well"
)
_CONV_ON_CPU = (
    Rule(
        "uneven_patches",
        Runs.AS_WRITTEN,
        "XLA's convolution is quicker than gathering these patches",
        f"Dense 2-D patches with rows of over {_SHORT_ROW} elements, whose channels come last "
        f"and are over 2 but no multiple of {_VECTOR}",
        _has_uneven_patches,
    ),
    _PRODUCT.where(
        f"One tap, from one channel to one in each group or on maps of up to {_TINY_MAP} positions "
        f"with channels first; patches of one input channel; ungrouped {_SIDE_BY_SIDE}. "
        f"Not patches from {_MANY_INPUTS} channels or more to one",
        lambda use: _is_better_as_product(use.spec),
    ),
    _GROUPS_AS_PRODUCTS.where(
        f"One tap in groups of several channels, on maps of up to {_ONE_TAP_HANDICAP} positions "
        "for each of those",
        lambda use: use.spec.taps == 1 and _has_wide_groups(use.spec),
    ),
    Rule(
        "wide_groups",
        Runs.AS_WRITTEN,
        "XLA is quicker with wide groups on small maps",
        "More taps in such groups, in 1 or 2 dimensions, on up to one position for each channel",
        lambda use: _has_wide_groups(use.spec),
    ),
    Rule(
        "dense",
        Runs.AS_WRITTEN,
        "XLA runs dense convolutions in one and two dimensions well",
        "Dense, in 1 or 2 dimensions. Not patches with channels first, nor transposed with "
        f"{_FEW_OUTPUTS} output channels or more, unless on such tiny maps",
        _xla_runs_well,
    ),
    Rule(
        "large_filter",
        Runs.AS_WRITTEN,
        "XLA is quicker with a large filter on small maps",
        f"Such a transposed one, with a filter of {_LARGE_FILTER_BYTES >> 10} KiB or more on maps "
        f"of up to {_FEW_POSITIONS} positions",
        _has_large_filter,
    ),
    _ONE_OUTPUT,
    *rules.NEARLY_ALWAYS,
)
_FILTER_GRAD_ON_CPU = (
    _PRODUCT.where(
        f"Ungrouped {_SIDE_BY_SIDE}", lambda use: _is_better_as_product(use.spec, for_filter=True)
    ),
    _GROUPS_AS_PRODUCTS.where(
        f"Up to {_FEW_TAPS} taps in groups of several channels, on maps of up to one position "
        f"for each of those in 1 or 2 dimensions, or {_ONE_TAP_HANDICAP} with one tap",
        lambda use: use.spec.taps <= _FEW_TAPS and _has_wide_groups(use.spec),
    ),
    Rule(
        "few_positions",
        Runs.AS_WRITTEN,
        "XLA is quicker where each weight sums few positions",
        f"Dense, in 1 or 2 dimensions, with {_MANY_PAIRS:,} pairs of channels or more, and under "
        f"{_FEW_POSITIONS} positions in the whole batch",
        _sums_few_positions,
    ),
    _ONE_OUTPUT,
    *rules.NEARLY_ALWAYS,
)


# ---- Primitives


def _type(x: ShapedArray, shape: tuple[int, ...], batch_rank: int) -> ShapedArray:
    batch = sharding.within(
        shape[:batch_rank], x.shape[:batch_rank], sharding.partitions(x)[:batch_rank]
    )
    placed = x.sharding.update(spec=jax.P(*batch, *[None] * (x.ndim - batch_rank)))
    return x.update(shape=shape, weak_type=False, sharding=placed)


def _conv_type(spec: Convolution, x: ShapedArray, w: ShapedArray) -> ShapedArray:
    return _type(x, spec.y_shape(x.shape), spec.batch_rank)


def _filter_grad_type(spec: Convolution, x: ShapedArray, y: ShapedArray) -> ShapedArray:
    return _type(x, spec.filter_shape(x.shape), spec.batch_rank)


def _example(x: jax.Array) -> jax.Array:
    axes = tuple(Taps(n, 3, 2, 1, 1, 1, 1) for n in x.shape[1:3])
    spec = Convolution(axes, x.shape[-1], 1, 1, channels_last=True)
    return bind(conv_p, spec, resolve(None), x, x[:1, :3, :3] / 8)


_op = partial(Op, computes=True, anchors=lambda spec: True, on_gpu=())
conv_p = define(
    _op(
        "conv",
        _conv_type,
        xla.conv,
        _conv_call,
        on_cpu=_CONV_ON_CPU,
        pipelines=lambda spec: spec.outputs >= _FEW_OUTPUTS,
        xla_on_cpu=xla.conv_on_cpu,
        in_jax=xla.conv_in_jax,
        example=_example,
    )
)
conv_filter_grad_p = define(
    _op(
        "conv_filter_grad",
        _filter_grad_type,
        xla.filter_grad,
        _filter_grad_call,
        on_cpu=_FILTER_GRAD_ON_CPU,
        xla_on_cpu=xla.filter_grad_on_cpu,
        in_jax=xla.filter_grad_in_jax,
        full_operands=2,
    )
)


def _transposed_filter(spec: Convolution, w: jax.Array) -> jax.Array:
    """The filter of `spec.transposed()`, which has each group's inputs and outputs swapped."""
    if spec.inputs * spec.outputs == 1:
        return w
    at = w.ndim - 1 if spec.channels_last else w.ndim - 1 - len(spec.axes)
    g, i, o = spec.groups, spec.inputs, spec.outputs
    split = w.reshape(
        *w.shape[:at], *((i, g, o) if spec.channels_last else (g, o, i)), *w.shape[at + 1 :]
    )
    return jnp.swapaxes(split, at + (not spec.channels_last), at + 2).reshape(w.shape)


def _x_from(spec: Convolution, policy: Policy, y: jax.Array, w: jax.Array) -> jax.Array:
    return bind(conv_p, spec.transposed(), policy, y, _transposed_filter(spec, w))


def _filter_from(spec: Convolution, policy: Policy, y: jax.Array, x: Any, w: Any) -> jax.Array:
    return bind(conv_filter_grad_p, spec.toward(w.shape, x.shape), policy, x, y)


make_bilinear(
    conv_p, {0: lambda spec, policy, y, x, w: _x_from(spec, policy, y, w), 1: _filter_from}
)
make_bilinear(
    conv_filter_grad_p,
    {
        0: lambda spec, policy, w, x, y: _x_from(spec, policy, y, w),
        1: lambda spec, policy, w, x, y: bind(conv_p, spec, policy, x, w),
    },
)
remat.saved_as(conv_p, xla.conv)
remat.saved_as(conv_filter_grad_p, xla.filter_grad)
