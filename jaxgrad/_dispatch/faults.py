"""XLA:CPU's miscompilations of what our XLA versions write. docs/compatibility.md has examples.

It can fuse an op into an in-place update of the array that the op still reads. And where it sums a
broadcast along outermost copies and another axis at once, its threads race.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxgrad._core.neighbours import Neighbours, Summed
from jaxgrad._core.op import Op, Spec

ARE_FIXED = jax.__version_info__ >= (0, 12, 2)
# From this version on, an `optimization_barrier` keeps XLA:CPU from fusing across it.
BARRIERS_HOLD = jax.__version_info__ >= (0, 11)


def can_strike(
    op: Op, spec: Spec, avals: Sequence[ShapedArray], platform: str, neighbours: Neighbours
) -> bool:
    """Whether the op's XLA version could give wrong values among these neighbours."""
    if platform != "cpu" or ARE_FIXED:
        return False
    if neighbours.written_back:
        return True
    if not op.broadcasts or neighbours.summed < Summed.OUTERMOST:
        return False
    extents = zip(*op.broadcasts(spec, avals[0].shape), strict=True)
    has_copies_outermost = next((before == 1 for before, after in extents if after != 1), False)
    return has_copies_outermost or neighbours.summed is Summed.MOVED


def fenced(results: Sequence[jax.Array]) -> list[jax.Array]:
    """The same arrays, written to memory before anything reads them."""
    if BARRIERS_HOLD:
        return list(lax.optimization_barrier(results))
    # The barrier goes too early to stop a fusion, but late enough to hide which branch is taken.
    branches = (lambda: list(results)), (lambda: list(map(jnp.zeros_like, results)))
    return lax.cond(lax.optimization_barrier(np.True_), *branches)
