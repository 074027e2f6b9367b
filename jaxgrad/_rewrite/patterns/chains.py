"""Resizes and means along one axis after another, through any transposes, as one op."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.candidate import Candidate
from jaxgrad._rewrite.canonical import Node, Shape, View
from jaxgrad._rewrite.find import Candidates, fusion, fusion_at
from jaxgrad._rewrite.patterns.pool import MAX_AXES
from jaxgrad.ops.pool.primitives import avg_pool_p
from jaxgrad.ops.pool.windows import Pooling, Windows
from jaxgrad.ops.primitive import bind
from jaxgrad.ops.resize.bands import Band, Resizing
from jaxgrad.ops.resize.primitives import resize_grad_p, resize_p

# Each link finds the chain so far as one step, behind at most so many moves of its axes.
_MOST_STEPS = 8


@dataclass(frozen=True)
class Bins(Band):
    """equinox's: they lie side by side, and the longer ones come first."""

    only_picks = False

    @property
    def taps(self) -> int:
        return -(-self.size // self.count)

    def terms(self, xp: Any) -> tuple[Any, Any]:
        (short, longer), j = divmod(self.size, self.count), xp.arange(self.count)[:, None]
        lengths, k = short + (j < longer), xp.arange(self.taps)
        indices = j * short + xp.minimum(j, longer) + k
        return xp.minimum(indices, self.size - 1), (k < lengths) / lengths


class Along(NamedTuple):
    """A band, or its transpose, along each of some axes. The axes are then put in `order`."""

    bands: tuple[tuple[int, Band], ...]
    order: Shape
    transposed: bool = False
    matrix_first: bool = False  # How the program wrote it.


def along(spec: Along, policy: Policy, x: jax.Array) -> jax.Array:
    bands = dict(spec.bands)
    # Any transposition is of the smaller array.
    grows = math.prod(band.count / band.size for band in bands.values()) > 1
    if moves_first := grows != spec.transposed:
        x, bands = x.transpose(spec.order), {spec.order.index(a): b for a, b in bands.items()}
    while bands:
        own = {a: bands.pop(a) for a in sorted(a for a in bands if a < min(bands) + MAX_AXES)}
        if all(isinstance(b, Bins) and not b.size % b.count for b in own.values()):
            sizes = list(enumerate(x.shape))[min(own) : max(own) + 1]
            windows = (Windows.adaptive(n, own[a].count if a in own else n) for a, n in sizes)
            x = bind(avg_pool_p, Pooling(min(own), tuple(windows)), policy, x)
        else:
            primitive = resize_grad_p if spec.transposed else resize_p
            x = bind(primitive, Resizing(tuple(own), tuple(own.values())), policy, x)
    return x if moves_first else x.transpose(spec.order)


def _step(found: Candidates, node: Node) -> Candidate | None:
    """A node as `along`: a resize, a mean over runs, or with no bands, a move of its axes."""
    best, same = found.best(node), tuple(range(len(node.shape)))
    if best and isinstance(best.spec, Along):
        return best
    if best and isinstance(spec := best.spec, Pooling) and node.name == "div":
        bands = tuple((axis, Bins(w.size, w.count)) for axis, w in spec.axes)
        is_plain = spec.pooled(best.inputs[0].shape) == node.shape
        return replace(best, spec=Along(bands, same)) if is_plain else None
    if node.name == "transpose" or (node.is_view and node.given[0].shape == node.shape):
        order = tuple(node.params.get("permutation", same))
        own = frozenset({node, node.source} - {node.given[0].source})
        return Candidate(along, Along((), order), (View.of(node.given[0]),), (node,), own)
    return None


@fusion
@fusion_at("transpose")
def chain(found: Candidates, node: Node) -> Candidate | None:
    """The longest in which no axis is acted on twice, and no intermediate has another reader."""
    if not (outer := _step(found, node)):
        return None
    longest = None
    for _ in range(_MOST_STEPS):
        [(x, shape)] = outer.inputs
        while x.is_view and x.shape != shape:
            x = x.given[0]
        inner = _step(found, x) if x.shape == shape else None
        if not inner or not (x.is_view or x is node.source or outer.nodes.issuperset(x.readers)):
            break
        first, second = inner.spec, outer.spec
        bands = dict(first.bands) | {first.order[axis]: band for axis, band in second.bands}
        turns = first.bands and second.bands and first.transposed != second.transposed
        if turns or len(bands) < len(first.bands) + len(second.bands):
            break
        order = tuple(first.order[axis] for axis in second.order)
        spec = Along(tuple(sorted(bands.items())), order, first.transposed or second.transposed)
        outer = Candidate(along, spec, inner.inputs, (node,), inner.nodes | outer.nodes)
        longest = outer if bands else None
    return longest
