"""`jnp.repeat` with a count for each element, and its gradient."""

import jax
import jax.numpy as jnp

from jaxgrad._base.config import Policy
from jaxgrad._core.op import replaced
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Guess, Phase, both_passes, pattern
from jaxgrad._rewrite.rows import Rows
from jaxgrad.ops.primitive import bind
from jaxgrad.ops.ragged import Segments, ragged_repeat_p


def _repeat(spec: Segments, x: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.repeat(x, counts, spec.axis, total_repeat_length=spec.rows)


def _ours(spec: Segments, policy: Policy, x: jax.Array, counts: jax.Array) -> jax.Array:
    return bind(
        ragged_repeat_p, spec, policy, x, counts.reshape(replaced((1,) * x.ndim, spec.axis, -1))
    )


_EXAMPLES = [e for t in (jnp.int32, int) for e in both_passes(Segments(0, 5), (3, 2), ((3,), t))]


@pattern(_repeat, _ours, _EXAMPLES, needs={"cumsum": None}, phase=Phase.SPECIAL)
def repeat_by_counts(m: Match) -> Guess:
    last = m.result.source
    rows, total = Rows.of(last), last.given[1].size
    is_wide = m.inputs[1].node.dtype in (jnp.int32, jnp.int64)
    return (Segments(rows.axis, total), m.shape(0), (rows.count,)) if is_wide else None
