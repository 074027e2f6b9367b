"""`lax.conv_general_dilated`. JAX writes both of its gradients as that too."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._core import sharding
from jaxgrad._rewrite.candidate import SHARDED
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Miss, Phase, pattern
from jaxgrad.ops.conv import layouts
from jaxgrad.ops.conv.primitives import conv_p
from jaxgrad.ops.primitive import bind


class _Conv(NamedTuple):
    params: tuple[tuple[str, Any], ...] = (("window_strides", (1,)), ("padding", "VALID"))
    flipped: bool = False  # As in x's gradient.
    reading: Any = None
    axis: int = 0  # For a filter along one axis.


def _conv(spec: _Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    params = dict(spec.params)
    taps = params["dimension_numbers"].rhs_spec[2:] if spec.reading else (2,)
    return lax.conv_general_dilated(x, jnp.flip(w, taps) if spec.flipped else w, **params)


def _read(m: Match) -> _Conv | Miss:
    node: Any = m["conv_general_dilated"]
    reading = layouts.read(node.eqn, m.example.flipped)
    if isinstance(reading, str):
        return Miss(reading, SHARDED.hint if sharding.is_sharded([node.atom.aval]) else None)
    params = tuple((key, value) for key, value in node.params.items() if key != "out_sharding")
    return _Conv(params, m.example.flipped, reading)


def _examples(x: tuple[int, ...]) -> list[Example]:
    return [Example(_Conv(flipped=flipped), [x, (1, 1, 2)]) for flipped in (False, True)]


@pattern(
    _conv,
    lambda spec, policy, x, w: spec.reading(policy, x, w),
    _examples((1, 1, 3)),
    needs={"conv_general_dilated": "conv"},
    shares={"rev"},
)
def conv(m: Match) -> Guess:
    spec = _read(m)
    return spec if isinstance(spec, Miss) else (spec, *(x.shape for x in m.result.given))


def _filter(spec: _Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    rows = jnp.moveaxis(x, spec.axis, -1)
    y = _conv(spec, rows.reshape(-1, 1, rows.shape[-1]), w)
    return jnp.moveaxis(y.reshape(*rows.shape[:-1], -1), -1, spec.axis)


def _along_axis(spec: _Conv, policy: Policy, x: jax.Array, w: jax.Array) -> jax.Array:
    """All that follows the axis counts as channels."""
    channels = math.prod(x.shape[spec.axis + 1 :])
    own = dataclasses.replace(spec.reading.spec, groups=channels, channels_last=True)
    filters = jnp.broadcast_to(w.reshape(1, -1, 1), (1, w.size, channels))
    return bind(conv_p, own, policy, x.reshape(-1, x.shape[spec.axis], channels), filters)


@pattern(
    _filter,
    _along_axis,
    _examples((3, 4)),
    needs={"conv_general_dilated": None},
    phase=Phase.FUSED,
    shares={"rev"},
)
def filter_along_axis(m: Match) -> Guess:
    """One filter along one axis of any array, which is moved last for that. dm_pix filters so."""
    spec, moved = _read(m), m["transpose"]
    if isinstance(spec, Miss) or spec.reading.is_filter_grad:
        return None
    own, numbers = spec.reading.spec, dict(spec.params)["dimension_numbers"]
    is_on_rows = numbers.lhs_spec == numbers.out_spec == (0, 1, 2)
    if not is_on_rows or {own.groups, own.inputs, own.outputs} != {1}:
        return None
    w = m["conv_general_dilated"].given[1]
    return spec._replace(axis=moved.params["permutation"][-1]), moved.given[0].shape, w.shape
