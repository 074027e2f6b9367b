"""Restates an equation of `lax.conv_general_dilated` with the primitives, in their layouts."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgrad._base.config import Policy
from jaxgrad._base.tracing import is_static_array, type_of
from jaxgrad._core import sharding
from jaxgrad._native.call import INEXACT
from jaxgrad.ops.conv import input_phases
from jaxgrad.ops.conv.spec import Convolution, Taps

Order = tuple[int, ...]


@dataclass(frozen=True)
class Reading:
    """What the equation is. Each order lists an array's axes as the primitive has them."""

    spec: Convolution
    is_filter_grad: bool
    lhs: Order
    rhs: Order
    result: Order

    def __call__(self, policy: Policy, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """A map that is smaller than the filter leaves some taps out, as it does in XLA."""
        whole, x, other = self.spec, lax.transpose(lhs, self.lhs), lax.transpose(rhs, self.rhs)
        spec = dataclasses.replace(whole, axes=tuple(axis.cropped() for axis in whole.axes))
        ends = [(axis.used.start, axis.taps - axis.used.stop) for axis in whole.axes]
        ends = [pair[::-1] for pair in ends] if spec.flipped else ends
        ends = [*ends, (0, 0), (0, 0)] if spec.channels_last else [(0, 0), (0, 0), *ends]

        def padded(w: jax.Array, sign: int) -> jax.Array:
            amounts = [(sign * low, sign * high, 0) for low, high in ends]
            return w if spec == whole else lax.pad(w, w.dtype.type(0), amounts)

        if self.is_filter_grad:
            dw = input_phases.filter_grad(spec, policy, x, other)
            result = padded(dw.reshape(spec.stored_filter_shape), 1)
        else:
            w = padded(other, -1).reshape(spec.filter_shape(x.shape))
            result = input_phases.conv(spec, policy, x, w)
        return lax.transpose(result, [self.result.index(axis) for axis in range(result.ndim)])


def _map_order(numbers: Sequence[int], channels_last: bool) -> Order:
    batch, channels, *axes = numbers
    return (batch, *axes, channels) if channels_last else tuple(numbers)


def _filter_order(numbers: Sequence[int], channels_last: bool) -> Order:
    outputs, inputs, *axes = numbers
    return (*axes, inputs, outputs) if channels_last else tuple(numbers)


def _swapped(numbers: Sequence[int]) -> Order:
    return (numbers[1], numbers[0], *numbers[2:])


def _moves(shape: Sequence[int], order: Order) -> bool:
    long = [axis for axis in order if shape[axis] != 1]
    return long != sorted(long)


def read(eqn: JaxprEqn, flipped: bool = False) -> Reading | str:
    """The reading that moves the least, or why there is none. `flipped` reverses the filter.

    JAX writes a filter's gradient as a convolution of x with y, with batch and channels swapped.
    """
    lhs, rhs, result = types = [type_of(x) for x in (*eqn.invars, *eqn.outvars)]
    params = eqn.params
    if not all(is_static_array(aval) and aval.size for aval in types):
        return "kernels need static shapes that are not empty"
    if not 3 <= lhs.ndim <= 5:
        return "there are kernels for one, two and three dimensions"
    if lhs.dtype not in INEXACT or jnp.issubdtype(lhs.dtype, jnp.complexfloating):
        return f"there is no kernel for {lhs.dtype}"
    if {rhs.dtype, result.dtype} != {lhs.dtype}:
        return "kernels give the dtype of their operands"

    # A convolution ignores a named algorithm, which a product would obey. None would take the
    # default of whenever the op is lowered.
    precision = params["precision"]
    precision = precision if isinstance(precision, tuple) else (lax.Precision.DEFAULT,) * 2

    def reading(is_filter_grad: bool, channels_last: bool, swapped: bool) -> Reading:
        x, w, y = params["dimension_numbers"]
        strides, dilations = params["window_strides"], params["rhs_dilation"]
        groups, filters = params["feature_group_count"], rhs
        if is_filter_grad:
            x, w, y = _swapped(x), _swapped(y), _swapped(w)
            strides, dilations = dilations, strides
            groups, filters = params["batch_group_count"], result
        axes = []
        for i, (low, high) in enumerate(params["padding"]):
            sizes = lhs.shape[x[i + 2]], filters.shape[w[i + 2]]
            numbers = *sizes, strides[i], dilations[i], params["lhs_dilation"][i], low
            axis = Taps(*map(int, (*numbers, high)))
            if is_filter_grad:  # Padding that no tap reads may be too much for the count of y.
                extra = (axis.count - rhs.shape[y[i + 2]]) * axis.stride
                axis = Taps(*map(int, (*numbers, high - extra)))
            axes.append(axis)
        channels = filters.shape[w[1]], filters.shape[w[0]] // groups
        spec = Convolution(tuple(axes), int(groups), *channels, channels_last, flipped, precision)
        if swapped and spec.is_dense:
            spec, w = dataclasses.replace(spec, swapped=True), _swapped(w)
        orders = _filter_order(w, channels_last), _map_order(y, channels_last)
        return Reading(
            spec,
            is_filter_grad,
            _map_order(x, channels_last),
            *orders[:: -1 if is_filter_grad else 1],
        )

    def cost(r: Reading) -> tuple[Any, ...]:
        orders = zip(types, (r.lhs, r.rhs, r.result), strict=True)
        moved = [aval.size * _moves(aval.shape, order) for aval, order in orders]
        is_filter_larger = r.spec.taps > math.prod(axis.count for axis in r.spec.axes)
        return moved[0], any(moved), is_filter_larger, r.is_filter_grad, sum(moved), r.spec.swapped

    kinds = [False] * (params["batch_group_count"] == 1)
    kinds += [True] * (params["feature_group_count"] == 1 and not flipped)
    readings = itertools.starmap(reading, itertools.product(kinds, *[(False, True)] * 2))
    for best in sorted(readings, key=cost):
        batch = [
            best.lhs[0],
            *([best.rhs[0], None] if best.is_filter_grad else [None, best.result[0]]),
        ]
        if all(
            not sharding.has_pending_reduction(aval)
            and not any(
                entry for axis, entry in enumerate(sharding.partitions(aval)) if axis != kept
            )
            for aval, kept in zip(types, batch, strict=True)
        ):
            return best
    return "kernels take arrays that are sharded only along the batch"
