"""Taking or adding whole rows by their ids: as a gather or a scatter, and as our ops want it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._core.checked_ids import checked_ids
from jaxgrad._rewrite.canonical import Node, Shape
from jaxgrad.ops.edges.spec import Outside, as_ids

_Mode = lax.GatherScatterMode


@dataclass(frozen=True)
class Rows:
    """How a gather or a scatter relates an array (*leading, count, *row) to (*leading, *ids, *row).

    Each of the leading axes has ids of its own, or shares them.
    """

    count: int
    own_ids: tuple[bool, ...]  # For each leading axis.
    id_axes: int
    mode: Any = _Mode.FILL_OR_DROP
    fills_nan: bool = False

    @classmethod
    def of(cls, node: Node) -> "Rows":
        """What a gather or a scatter-add would be, if it is one of these."""
        _, _, indexed, batch, _ = node.params["dimension_numbers"]
        (short, indices, *_), axis = (x.shape for x in node.operands), int(min(indexed, default=0))
        fill = node.params.get("fill_value")
        own_ids, id_axes = tuple(a in batch for a in range(axis)), len(indices) - 1 - len(batch)
        return cls((*short, 1)[axis], own_ids, id_axes, node.params["mode"], fill != fill)

    @property
    def axis(self) -> int:
        return len(self.own_ids)

    @property
    def outside(self) -> Outside:
        if self.mode is _Mode.PROMISE_IN_BOUNDS:
            return Outside.NEAREST
        return Outside.NAN if self.fills_nan and self.mode is _Mode.FILL_OR_DROP else Outside.ZERO

    def _numbers(self, rank: int) -> tuple[Shape, ...]:
        """For an array of this rank, in the order that gathers and scatters share."""
        batch = tuple(a for a, own in enumerate(self.own_ids) if own)
        row = range(self.axis + self.id_axes, rank - 1 + self.id_axes)
        window = (*(a for a in range(self.axis) if a not in batch), *row)
        return window, (self.axis,), (self.axis,), batch, tuple(range(len(batch)))

    def take(self, x: jax.Array, indices: jax.Array) -> jax.Array:
        numbers, whole = self._numbers(x.ndim), (*(not own for own in self.own_ids), False)
        sizes = [n if a > self.axis or whole[a] else 1 for a, n in enumerate(x.shape)]
        fill = np.nan if self.fills_nan else 0
        return lax.gather(
            x, indices, lax.GatherDimensionNumbers(*numbers), sizes, mode=self.mode, fill_value=fill
        )

    def add(self, terms: jax.Array, indices: jax.Array) -> jax.Array:
        shape = (*terms.shape[: self.axis], self.count, *terms.shape[self.axis + self.id_axes :])
        numbers = lax.ScatterDimensionNumbers(*self._numbers(len(shape)))
        return lax.scatter_add(
            jnp.zeros(shape, terms.dtype), indices, terms, numbers, mode=self.mode
        )

    def flat(self, x: jax.Array) -> jax.Array:
        """With one axis for the ids."""
        return x.reshape(*x.shape[: self.axis], -1, *x.shape[self.axis + self.id_axes :])

    def operand(self, policy: Policy, indices: jax.Array, like: jax.Array) -> jax.Array:
        """The ids as our primitives take them, beside an array that has one axis for its rows."""
        leading, row = like.shape[: self.axis], like.shape[self.axis + 1 :]
        given = (n if own else 1 for n, own in zip(leading, self.own_ids, strict=True))
        indices = checked_ids(policy, indices, (*leading, self.count, *row), self.axis)
        ids = as_ids(indices, self.count, self.mode is _Mode.CLIP).reshape(
            *given, -1, *[1] * len(row)
        )
        return jnp.broadcast_to(ids, (*leading, *ids.shape[self.axis :]))


# For examples: ids for four rows of an array of three.
ROWS, IDS = Rows(3, (), 1), ((4, 1), jnp.int32)
