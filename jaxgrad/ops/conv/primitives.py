"""The primitives of convolution. x, the filter and y make one form that is linear in each, so two
primitives give every derivative: x's gradient is a convolution too."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxgrad._base import internals
from jaxgrad._base.config import Policy, resolve
from jaxgrad._core import remat, sharding
from jaxgrad._core.op import Op
from jaxgrad._native.call import Buffer, KernelCall, attributes, scratch_for_sums
from jaxgrad.ops.conv import dispatch, output_phases, xla
from jaxgrad.ops.conv.spec import Convolution, Taps
from jaxgrad.ops.primitive import bind, define, make_bilinear

# ---- Kernel call


def _attributes(spec: Convolution, **more: bool) -> Any:
    fields = ("stride", "dilation", "spacing", "pad_low")
    per_axis = {name: [getattr(axis, name) for axis in spec.axes] for name in fields}
    stored = {name: getattr(spec, name) for name in ("channels_last", "flipped", "swapped")}
    return attributes(groups=spec.groups, direct=spec.sums_directly, **stored, **per_axis, **more)


def _conv_call(spec: Convolution, x: Any, *rest: Any) -> KernelCall:
    operands, y = tuple(map(Buffer.like, (x, *rest))), Buffer.like(x, spec.y_shape(x.shape))
    after = spec.epilogue
    flags = {"bias": after.bias, "residual": after.residual, "rectifies": bool(after.activation)}
    return KernelCall("conv_v2", operands, (y,), _attributes(spec, **flags))


def _filter_grad_call(spec: Convolution, x: Any, y: Any, bias: bool = False) -> KernelCall:
    operands, shapes = (Buffer.like(x), Buffer.like(y)), (spec.filter_shape, spec.bias_shape)
    results = tuple(Buffer.like(x, shape(x.shape)) for shape in shapes[: 1 + bias])
    scratch = scratch_for_sums(max(operands, key=lambda buffer: buffer.size), results)
    return KernelCall("conv_filter_grad_v2", operands, results, _attributes(spec), scratch)


# ---- Primitives


def _type(x: ShapedArray, shape: tuple[int, ...], batch_rank: int) -> ShapedArray:
    batch = sharding.within(
        shape[:batch_rank], x.shape[:batch_rank], sharding.partitions(x)[:batch_rank]
    )
    placed = x.sharding.update(spec=jax.P(*batch, *[None] * (x.ndim - batch_rank)))
    return x.update(shape=shape, weak_type=False, sharding=placed)


def _conv_type(spec: Convolution, x: ShapedArray, *_: ShapedArray) -> ShapedArray:
    return _type(x, spec.y_shape(x.shape), spec.batch_rank)


def _filter_grad_type(spec: Convolution, x: ShapedArray, y: ShapedArray) -> ShapedArray:
    return _type(x, spec.filter_shape(x.shape), spec.batch_rank)


def _both_types(spec: Convolution, x: ShapedArray, y: ShapedArray) -> list[ShapedArray]:
    return [_filter_grad_type(spec, x, y), _type(x, spec.bias_shape(x.shape), spec.batch_rank)]


class _Conv(Primitive):
    """Only a finished program keeps an epilogue. Any transformation sees it written out."""

    def bind(self, x: Any, w: Any, *addends: Any, **params: Any) -> Any:
        spec = params["spec"]
        if not spec.epilogue or internals.is_staging():
            return super().bind(x, w, *addends, **params)
        return spec.epilogue(super().bind(x, w, **params | {"spec": spec.bare}), *addends)


class _FilterAndBiasGrad(Primitive):
    """Likewise, any transformation sees the two apart."""

    def bind(self, x: Any, y: Any, **params: Any) -> Any:
        if internals.is_staging():
            return super().bind(x, y, **params)
        return [conv_filter_grad_p.bind(x, y, **params), xla.bias_grad(params["spec"], y)]


def _example(x: jax.Array) -> jax.Array:
    axes = tuple(Taps(n, 3, 2, 1, 1, 1, 1) for n in x.shape[1:3])
    spec = Convolution(axes, x.shape[-1], 1, 1, channels_last=True)
    return bind(conv_p, spec, resolve(None), x, x[:1, :3, :3] / 8)


def _multiply_adds(spec: Convolution, x: Any, *_: Any) -> float:
    """As direct sums, without the zeros between spaced elements."""
    terms = spec.inputs * math.prod(axis.taps / axis.spacing for axis in spec.axes)
    return math.prod(spec.y_shape(x.shape)) * terms


_op = partial(Op, computes=True, anchors=lambda spec: True, on_gpu=(), multiply_adds=_multiply_adds)
conv_p = define(
    _op(
        "conv",
        _conv_type,
        xla.conv,
        _conv_call,
        on_cpu=dispatch.FOR_MAPS,
        pipelines=dispatch.is_pipelined,
        xla_on_cpu=xla.conv_on_cpu,
        in_jax=xla.conv_in_jax,
        around_kernel=output_phases.around,
        example=_example,
    ),
    _Conv,
)
conv_filter_grad_p = define(
    _op(
        "conv_filter_grad",
        _filter_grad_type,
        xla.filter_grad,
        _filter_grad_call,
        on_cpu=dispatch.FOR_FILTER,
        xla_on_cpu=xla.filter_grad_on_cpu,
        in_jax=xla.filter_grad_in_jax,
        full_operands=2,
    )
)
conv_filter_and_bias_grad_p = define(
    _op(
        "conv_filter_and_bias_grad",
        _both_types,
        partial(xla.with_bias_grad, xla.filter_grad),
        partial(_filter_grad_call, bias=True),
        on_cpu=dispatch.FOR_FILTER_AND_BIAS,
        xla_on_cpu=partial(xla.with_bias_grad, xla.filter_grad_on_cpu),
        in_jax=partial(xla.with_bias_grad, xla.filter_grad_in_jax),
        multiple_results=True,
    ),
    _FilterAndBiasGrad,
)


def _transposed_filter(spec: Convolution, w: jax.Array) -> jax.Array:
    """The filter of `spec.transposed()`, which has each group's inputs and outputs swapped."""
    if spec.is_dense or spec.inputs * spec.outputs == 1:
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
