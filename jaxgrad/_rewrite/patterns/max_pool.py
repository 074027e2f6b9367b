"""Max pooling through `reduce_window`, and its gradient.

The gradient pools x again for its indices. The forward pass then asks for them too, so that XLA
finds two equal calls and keeps one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.canonical import Node
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Guess, Miss, both_passes, pattern
from jaxgrad._rewrite.patterns.pool import DILATED, PADDING
from jaxgrad.ops.pool.max_primitives import max_pool_p
from jaxgrad.ops.pool.windows import Maxima, Windows, along_every_axis
from jaxgrad.ops.primitive import bind


def _maxima(spec: Maxima, x: jax.Array) -> jax.Array:
    windows, steps = along_every_axis(enumerate(spec.windows, spec.axis), x.shape), [1] * x.ndim
    steps[spec.axis : spec.end] = spec.dilations
    sizes = [(w.window - 1) // step + 1 for w, step in zip(windows, steps, strict=True)]
    strides, padding = [w.stride for w in windows], [(w.pad_low, w.pad_high) for w in windows]
    return lax.reduce_window(
        x, np.array(-np.inf, x.dtype), lax.max, sizes, strides, padding, None, steps
    )


def _ours(spec: Maxima, policy: Policy, x: jax.Array) -> jax.Array:
    return bind(max_pool_p, spec, policy, x)[0]


def _windows(node: Node) -> list[Windows]:
    params, shape, windows = node.params, node.given[-1].shape, []
    steps = params.get("window_dilation", (1,) * len(shape))
    for axis, (low, high) in enumerate(params["padding"]):
        span, stride = (
            (params["window_dimensions"][axis] - 1) * steps[axis] + 1,
            params["window_strides"][axis],
        )
        count = (low + shape[axis] + high - span) // stride + 1
        windows.append(Windows(*map(int, (shape[axis], count, span, stride, low, high))))
    return windows


@pattern(
    _maxima,
    _ours,
    both_passes(Maxima(0, (Windows(4, 2, 2, 2),), (1,)), (4,)),
    needs={
        "reduce_window_max": "max_pool",
        "reduce_window_min": "max_pool",
        "select_and_scatter_add": "max_pool_grad",
    },
    misses=DILATED
    | dict.fromkeys(
        ("reduce_window_min", "select_prim"),
        Miss("there are kernels for maxima alone", "negate the maximum of the negated array"),
    ),
)
def max_pool(m: Match) -> Guess:
    node, windows = m.result.source, _windows(m.result.source)
    if not jnp.issubdtype(node.dtype, jnp.floating):
        return Miss(f"there is no kernel for {node.dtype}")
    pooled = [axis for axis, w in enumerate(windows) if not w.is_identity]
    if not pooled or any(min(w.pad_low, w.pad_high) < 0 for w in windows):
        return PADDING if pooled else None
    axes = slice(pooled[0], pooled[-1] + 1)
    steps = tuple(map(int, node.params.get("window_dilation", (1,) * len(windows))))[axes]
    gradients = (r for r in node.given[-1].source.readers if r.name == "select_and_scatter_add")
    has_gradient = any(_windows(reader) == windows for reader in gradients)
    # JAX has no gradient for dilated windows, so there it has no rule for ties to keep.
    return (
        Maxima(
            pooled[0], tuple(windows[axes]), steps, indices=has_gradient, as_xla=max(steps) == 1
        ),
    )
