"""Patterns for `jax.image.resize`, and for its gradient.

Along each axis it multiplies by a dense matrix, or for the nearest element it gathers. The matrix
or the indices are worked out here as JAX wrote them, so every method keeps its values.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._rewrite.canonical import Node
from jaxgrad._rewrite.constants import Recipe
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Phase, pattern
from jaxgrad._rewrite.patterns.chains import Along, along
from jaxgrad._rewrite.rows import IDS, Rows
from jaxgrad.ops.resize.bands import Band, Listed, Table

# A larger matrix is not worked out while tracing.
_LARGEST_MATRIX = 2**26
# JAX's widest filter, Lanczos 5, has no more taps for each element of the longer side.
_MOST_TAPS = 11
# A matrix with no zeros is better left a product, unless it has at most so many rows or columns.
_FEW = 4


def _recipe(node: Node, *signs: str) -> Recipe | None:
    """Working a constant out takes a compilation, so it must show these signs of a resize's."""
    recipe = Recipe(node) if node.is_fixed and node.size <= _LARGEST_MATRIX else None
    return recipe if recipe and recipe.names.issuperset(signs) else None


@functools.lru_cache(maxsize=256)
def _of_matrix(recipe: Recipe) -> Band | None:
    """It must be real and finite, and narrow along both its rows and its columns."""
    values = recipe.evaluate().T
    matrix = values.real.astype(np.float64)
    if values.imag.any() or not np.isfinite(matrix).all():
        return None
    if matrix.all() and min(matrix.shape) > _FEW:
        return None
    for used in (matrix != 0, matrix.T != 0):
        spans = used.shape[1] - used[:, ::-1].argmax(1) - used.argmax(1)
        widest = spans.max(where=used.any(1), initial=0)
        if not 0 < widest * len(used) <= _MOST_TAPS * max(used.shape):
            return None
    rows, columns = matrix.nonzero()
    return Listed.of(Table.of(matrix.shape, rows, columns, matrix[rows, columns]))


@functools.lru_cache(maxsize=256)
def _of_indices(recipe: Recipe, size: int) -> Band | None:
    """They must rise, so that the results of each element lie side by side."""
    indices = recipe.evaluate().ravel().astype(np.int64)
    count = len(indices)
    if indices[0] < 0 or indices[-1] >= size or (np.diff(indices) < 0).any():
        return None
    if np.bincount(indices).max() * size > _MOST_TAPS * max(count, size):
        return None
    return Listed.of(Table.of((count, size), np.arange(count), indices, np.ones(count)))


def _product(spec: Along, x: jax.Array, matrix: jax.Array) -> jax.Array:
    [(axis, _)], step = spec.bands, -1 if spec.matrix_first else 1
    summed: Any = ((axis,), (int(spec.transposed),))[::step]
    lhs, rhs = (x, matrix)[::step]
    return lax.dot_general(lhs, rhs, (summed, ((), ())))


_EXAMPLE = Along(((0, Band(3, 4)),), (0, 1))


@pattern(
    _product,
    along,
    [Example(_EXAMPLE._replace(matrix_first=first), [(3, 2), (3, 4)]) for first in (False, True)],
    needs={"iota": None},
    phase=Phase.SPECIAL,
    constants={1},
    ignores={"precision", "preferred_element_type"},
)
def by_matrix(m: Match) -> Guess:
    """Its weights are divided by their sums."""
    first, (x, matrix) = m.example.matrix_first, (view.node for view in m.inputs)
    axes, summed = m.result.params["dimension_numbers"][0][:: -1 if first else 1]
    is_plain = len(axes) == 1 and len(matrix.shape) == 2 and x.dtype == matrix.dtype
    recipe = _recipe(matrix, "iota", "reduce_sum", "div") if is_plain else None
    if not recipe or not jnp.issubdtype(x.dtype, jnp.inexact) or not (band := _of_matrix(recipe)):
        return None
    others = tuple(a for a in range(len(x.shape)) if a not in axes)
    order = (*axes, *others) if first else (*others, *axes)
    return (Along(((axes[0], band),), order, summed[0] == 1, first),)


def _picks(spec: Along, x: jax.Array, indices: jax.Array) -> jax.Array:
    [(axis, band)] = spec.bands
    rows = Rows(band.size, (False,) * axis, 1)
    return (rows.add if spec.transposed else rows.take)(x, indices)


@pattern(
    _picks,
    along,
    [Example(_EXAMPLE, [(3, 2), IDS]), Example(_EXAMPLE._replace(transposed=True), [(4, 2), IDS])],
    needs={"floor": None},
    phase=Phase.SPECIAL,
    constants={1},
    ignores={"fill_value", "mode"},
)
def nearest(m: Match) -> Guess:
    """Its indices are rounded down. They are all in range, so the mode makes no difference."""
    rows, recipe = Rows.of(m.result.source), _recipe(m.inputs[1].node, "floor")
    if not recipe or not jnp.issubdtype(m.result.dtype, jnp.inexact):
        return None
    band, order = _of_indices(recipe, rows.count), tuple(range(len(m.result.shape)))
    return (Along(((rows.axis, band),), order, m.example.transposed),) if band else None
