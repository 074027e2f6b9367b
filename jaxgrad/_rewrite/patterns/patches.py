"""`lax.conv_general_dilated_patches`, which copies windows by convolving with an identity."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._core import sharding
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Phase, pattern


class _Patches(NamedTuple):
    filter_shape: tuple[int, ...]
    window_strides: tuple[int, ...]
    padding: Any
    lhs_dilation: Any = None
    rhs_dilation: Any = None
    dimension_numbers: Any = None


def _patches(spec: _Patches, x: jax.Array) -> jax.Array:
    return lax.conv_general_dilated_patches(x, **spec._asdict())


def _by_reshapes(spec: _Patches, policy: Policy, x: jax.Array) -> jax.Array:
    given, _, wanted = spec.dimension_numbers
    y = x.transpose(*given)
    y = lax.pad(
        y, x.dtype.type(0), [(0, 0, 0)] * 2 + [(low, high, 0) for low, high in spec.padding]
    )
    split = [(n // taps, taps) for n, taps in zip(y.shape[2:], spec.filter_shape, strict=True)]
    y = y[:, :, *(slice(count * taps) for count, taps in split)].reshape(sum(split, y.shape[:2]))
    y = y.transpose(0, *range(2, y.ndim, 2), 1, *range(3, y.ndim, 2))
    y = y.reshape(*y.shape[: x.ndim], -1)
    # The identity's zeros make a NaN of any other element of the window that is not finite.
    is_lost = (~jnp.isfinite(y)).astype(jnp.float32)
    y = jnp.where(is_lost.sum(-1, keepdims=True) > is_lost, jnp.nan, y)
    order = wanted[0], *wanted[2:], wanted[1]
    return y.reshape(*y.shape[:-2], -1).transpose([order.index(a) for a in range(x.ndim)])


_EXAMPLES = [
    Example(_Patches((2, 2), (1, 1), "VALID", dimension_numbers=("NCHW", filters, "NCHW")), [shape])
    for filters in ("OIHW", "HWIO")
    for shape in ((1, 1, 3, 3), (1, 2, 3, 3))
]


@pattern(
    _patches,
    _by_reshapes,
    _EXAMPLES,
    needs={"conv_general_dilated": None},
    phase=Phase.SPECIAL,
    ignores={"precision", "preferred_element_type"},
)
def patches(m: Match) -> Guess:
    """Only windows that lie side by side. The kernel copies any others about as fast as slices."""
    conv = m["conv_general_dilated"]
    (x, w), params = conv.given, conv.params
    taps = tuple(w.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    is_plain = jnp.issubdtype(x.dtype, jnp.floating) and not sharding.is_sharded([x.atom.aval])
    steps = {*params["lhs_dilation"], *params["rhs_dilation"]}
    if not is_plain or taps != tuple(params["window_strides"]) or steps != {1}:
        return None
    return _Patches(taps, *(params[name] for name in _Patches._fields[1:])), x.shape
