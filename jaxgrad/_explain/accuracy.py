"""Judges the difference between a step's results under `jax.jit` and under `jaxgrad.jit`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxgrad._base.tracing import Skeleton
from jaxgrad._explain.report import Difference

Results: TypeAlias = tuple[Skeleton, list[Any]]

# Adding terms in another order moves a sum by up to about so many roundings.
_ROUNDINGS = 32
# Some results magnify roundings, such as a gradient that would be zero without them. They may
# differ by so many times what one rounding of each argument does to them.
_SENSITIVITIES = 8


def nudged(arrays: Sequence[Any], program: Jaxpr) -> list[Any]:
    """The arguments, each moved at random by a rounding of the program's coarsest floats."""
    rounding, rng = max(map(_rounding, _dtypes(program)), default=0), np.random.default_rng(0)

    def nudge(x: Any) -> Any:
        if not _rounding(x.dtype) or not getattr(x, "is_fully_addressable", True):
            return x
        given = np.asarray(x)
        # A whole number may be a label or a mask. Two roundings are the least that always shows.
        steps = rng.choice(np.array([-2, 2], np.float32), given.shape) * (given != given.round())
        with np.errstate(invalid="ignore", over="ignore"):
            moved = np.where(steps, given + given * rounding * steps, given).astype(given.dtype)
        return jax.device_put(moved, x.sharding if getattr(x, "committed", False) else None)

    return [nudge(x) if hasattr(x, "dtype") and x.ndim else x for x in arrays]


def difference(
    want: Results, got: Results, with_nudged: Callable[[], Results] | None
) -> Difference:
    """`with_nudged` gives the results of `jax.jit` on nudged arguments. It is called if need be."""
    paths, exact = zip(*_leaves(want), strict=True) if _leaves(want) else ((), ())

    def gaps(results: Results) -> list[float]:
        return [_gap(a, b) for a, (_, b) in zip(exact, _leaves(results), strict=True)]

    found, scales = gaps(got), list(map(_scale, exact))
    if not any(found):
        return Difference(0, 0, "", None, None, None, True)
    units = [scale * _rounding(x.dtype) for scale, x in zip(scales, exact, strict=True)]
    allowed, moved = [_ROUNDINGS * unit for unit in units], None
    if with_nudged and any(gap > most for gap, most in zip(found, allowed, strict=True)):
        moved = [gap if gap < math.inf else 0 for gap in gaps(with_nudged())]
        allowed = [max(most, _SENSITIVITIES * m) for most, m in zip(allowed, moved, strict=True)]

    excess = [
        gap / most if most else gap and math.inf for gap, most in zip(found, allowed, strict=True)
    ]
    i = int(np.argmax(excess))
    is_judged = moved is not None or excess[i] <= 1 or found[i] == math.inf
    return Difference(
        absolute=found[i],
        scale=scales[i],
        where="result" + jax.tree_util.keystr(paths[i]),
        dtype=exact[i].dtype,
        roundings=found[i] / units[i] if units[i] and found[i] < math.inf else None,
        sensitivity=moved[i] if moved else None,
        harmless=excess[i] <= 1 if is_judged else None,
    )


def _rounding(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.inexact) else 0


def _dtypes(jaxpr: Jaxpr) -> set[Any]:
    own = {getattr(x.aval, "dtype", bool) for eqn in jaxpr.eqns for x in eqn.outvars}
    return own.union(*(_dtypes(j) for eqn in jaxpr.eqns for j in jaxprs_in_params(eqn.params)))


def _leaves(results: Results) -> list[tuple[Any, jax.Array]]:
    leaves = jax.tree.leaves_with_path(results[0].filled(results[1]))
    return [
        (path, x)
        for path, x in leaves
        if isinstance(x, jax.Array) and x.size and x.dtype != jax.dtypes.float0
    ]


def _shards(x: jax.Array) -> Iterator[np.ndarray]:
    x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    wide = np.complex128 if jnp.iscomplexobj(x) else np.float64
    return (np.asarray(shard.data).astype(wide) for shard in x.addressable_shards)


def _scale(x: jax.Array) -> float:
    return max(float(np.abs(own[np.isfinite(own)]).max(initial=0)) for own in _shards(x))


def _gap(a: jax.Array, b: jax.Array) -> float:
    with np.errstate(invalid="ignore"):
        gaps = [
            np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y)).max()
            for x, y in zip(_shards(a), _shards(b), strict=True)
        ]
    return math.inf if np.isnan(gaps).any() else float(max(gaps))
