"""`jnp.tile`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgrad._base import arguments
from jaxgrad._base.config import Implementation, Policy, resolve
from jaxgrad._core import sharding
from jaxgrad._dispatch.decision import refuse_kernel
from jaxgrad.ops.expansion import Expansion, define_expansion
from jaxgrad.ops.primitive import bind

__all__ = ["tile"]


def tile(
    A: ArrayLike, reps: int | Sequence[int], *, implementation: Implementation | None = None
) -> jax.Array:
    """Lays copies of an array side by side, as `jax.numpy.tile` does.

    The gradient is one sum over all the copies, carried in at least float32.

    Args:
      A: the array.
      reps: the static number of copies along each of the last axes. If it has more entries than
        ``A`` has axes, ``A`` gains leading axes.
      implementation: ``"auto"``, ``"kernel"``, ``"xla"``, or None for the default.

    Returns:
      An array whose shape is that of ``A`` times ``reps``.

    Examples:
      >>> jaxgrad.tile(jnp.array([1, 2]), (2, 2))
      Array([[1, 2, 1, 2],
             [1, 2, 1, 2]], dtype=int32)
    """
    given = arguments.entries(reps, "tile", "reps")
    counts = arguments.integers([_whole(count) for count in given], "tile", "reps", 0)
    return _tile(arguments.array(A, "tile", "A"), counts, resolve(implementation))


def _whole(count: Any) -> Any:
    """jnp.tile takes 2.0 for 2."""
    return int(count) if isinstance(count, float | np.floating) and count.is_integer() else count


@arguments.staged(arrays=1)
def _tile(x: jax.Array, reps: tuple[int, ...], policy: Policy) -> jax.Array:
    x = lax.expand_dims(x, range(len(reps) - x.ndim))
    spec = Tiling((1,) * (x.ndim - len(reps)) + reps)
    arguments.check_size(spec.expanded(x.shape), x.dtype, "tile", "reps")
    if not arguments.is_static(*reps):
        refuse_kernel("tile", "kernels need static shapes", policy)
        return jnp.tile(x, reps)
    sharded = sharding.partitions(jax.typeof(x))
    if 0 in reps or any(entry and spec.mixes(axis) for axis, entry in enumerate(sharded)):
        return jnp.tile(x, reps)  # An empty array, or jnp's own error.
    return bind(tile_p, spec, policy, x) if any(count > 1 for count in reps) else x


class Tiling(Expansion):
    """Copies of the whole axis."""

    def split(self, size: int, count: int) -> tuple[int, int]:
        return count, size

    def mixes(self, axis: int) -> bool:
        return self.counts[axis] != 1


tile_p, tile_grad_p = define_expansion("tile", lambda x: tile(x, (2, 1, 1, 1)))
