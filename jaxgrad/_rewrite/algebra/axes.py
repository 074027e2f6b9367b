"""Names the axes of one array, and tracks where they lie in the arrays computed from it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax

from jaxgrad._rewrite.canonical import Node, Shape, View

T = TypeVar("T")


class Axis(NamedTuple):
    place: int  # Its stride in the array that names it. Any other axis has a negative one.
    size: int


# The stride of each named axis in an array. A reshape changes none. Along any stretch that they
# leave open, the array is a broadcast.
Layout: TypeAlias = dict[Axis, int]
Order: TypeAlias = tuple[Axis, ...]  # The outermost first.


class UnfitError(Exception):
    """An equation does something to the named axes that cannot be expressed."""


class _SplitError(Exception):
    """A named axis turns out to be two. The argument is the stride of the outer one."""


def with_axes_of(shape: Shape, f: Callable[[Layout], T]) -> T | None:
    """`f` of the layout of an array of this shape, cut as finely as `f` turns out to need."""
    cuts = {math.prod(shape[a:]) for a in range(len(shape) + 1)}
    while True:
        ends = sorted(cuts)
        try:
            return f({Axis(a, b // a): a for a, b in itertools.pairwise(ends)})
        except _SplitError as split:
            cuts.add(split.args[0])
        except UnfitError:
            return None


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def order_of(layout: Layout) -> Order:
    return tuple(sorted(layout, key=lambda axis: -layout[axis]))


def apart(layout: Layout, shape: Shape) -> list[Layout]:
    """The layout of each of the shape's own axes."""
    parts: list[Layout] = [{} for _ in shape]
    for axis, stride in layout.items():
        a = len(shape) - 1
        while stride >= shape[a]:
            stride, rest = divmod(stride, shape[a])
            if rest:
                raise UnfitError
            a -= 1
        room, rest = divmod(shape[a], stride)
        if not rest and room < axis.size and axis.size % room == 0 and axis.place > 0:
            raise _SplitError(axis.place * room)
        if rest or room % axis.size:
            raise UnfitError
        parts[a][axis] = stride
    return parts


def together(parts: Sequence[Layout], shape: Shape) -> Layout:
    layout, stride, count = Layout(), 1, 0
    for part, size in zip(reversed(parts), reversed(shape), strict=True):
        layout |= {axis: own * stride for axis, own in part.items()}
        stride, count = stride * size, count + len(part)
    if len(layout) < count:
        raise UnfitError
    return layout


def merged(first: Layout, second: Layout) -> Layout:
    """Of two arrays of one shape."""
    if first.items() >= second.items():
        return first
    both, end = first | second, 1
    for axis in reversed(order_of(both)):
        if both[axis] % end or both[axis] != first.get(axis, both[axis]):
            raise UnfitError
        end = both[axis] * axis.size
    return both


def spread(layout: Layout, view: View, shape: Shape) -> Layout:
    """That of an elementwise op's operand, once it is broadcast to the op's shape."""
    return layout if view.shape == shape else together(apart(layout, view.shape), shape)


def of_operand(layout: Layout, shape: Shape, view: View) -> Layout:
    """The other way."""
    if view.shape == shape:
        return layout
    parts = zip(apart(layout, shape), view.shape, strict=True)
    return together([part if n > 1 else {} for part, n in parts], view.shape)


def transposed(layout: Layout, node: Node) -> Layout:
    """That of a transpose, from its operand's."""
    parts = apart(layout, node.operands[0].shape)
    return together([parts[a] for a in node.params["permutation"]], node.shape)


def untransposed(layout: Layout, node: Node) -> Layout:
    parts = dict(zip(node.params["permutation"], apart(layout, node.shape), strict=True))
    return together([parts[a] for a in sorted(parts)], node.operands[0].shape)


def along(layout: Layout, shape: Shape, chosen: Collection[int]) -> frozenset[Axis]:
    """The named axes within these of the shape's own."""
    return frozenset(
        axis for a, part in enumerate(apart(layout, shape)) if a in chosen for axis in part
    )


def named(view: View, order: Order) -> View:
    """With an axis of its own for each."""
    return view.reshaped([axis.size for axis in order])


def arranged(x: jax.Array, have: Order, want: Order) -> jax.Array:
    """Moves x's axes into another order. Those that only one of the orders has are of size 1."""
    kept = [axis for axis in have if axis in want]
    x = x.squeeze([i for i, axis in enumerate(have) if axis not in want])
    x = x.transpose([kept.index(axis) for axis in want if axis in kept])
    return jax.lax.expand_dims(x, [i for i, axis in enumerate(want) if axis not in kept])
