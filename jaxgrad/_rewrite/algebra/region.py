"""Gives some nodes a polynomial, and works out those of the nodes that follow from them.

An equation that it cannot express ends the region there. So does a `stop_gradient`, since equal
values would then have other derivatives. Casts between float32 and the half types count for
nothing, as in XLA, which may keep the wider type too.
"""

import functools
import heapq
import math
import operator
from collections.abc import Callable, Collection, Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxgrad._rewrite.algebra import axes
from jaxgrad._rewrite.algebra.axes import Axis, Layout, Order, UnfitError
from jaxgrad._rewrite.algebra.polynomial import ONE, ZERO, Polynomial, Symbol, raised, summed
from jaxgrad._rewrite.canonical import ELEMENTWISE, Node, View, reorders
from jaxgrad._rewrite.constants import uniform

NARROW = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32)))
_SAME = frozenset({"broadcast_in_dim", "convert_element_type", "copy", "pvary"})
_ROOTS = {"rsqrt": Fraction(-1, 2), "sqrt": Fraction(1, 2), "square": Fraction(2)}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")}
# No layer needs more. These bound the time that anything else takes.
_MOST_TERMS, _MOST_NODES = 24, 400


class Value(NamedTuple):
    polynomial: Polynomial
    layout: Layout


class Input(NamedTuple):
    view: View
    layout: Layout

    @property
    def order(self) -> Order:
        return axes.order_of(self.layout)

    @property
    def named(self) -> View:
        return axes.named(self.view, self.order)


# From an elementwise node, the polynomials of its other operands, and an operand from outside, to
# what that stands for. With None, the node stays outside too.
Admit: TypeAlias = Callable[[Node, list[Polynomial], Input], Polynomial | None]


class Region:
    def __init__(self) -> None:
        self.values: dict[Node, Value] = {}
        self.inputs: dict[Polynomial, Input] = {}
        self.known_sums: tuple[tuple[Polynomial, Polynomial], ...] = ()
        self.bases: dict[Polynomial, Polynomial] = {}  # Another form of one, to raise to a power.
        self.functions: dict[tuple[str, Polynomial], Polynomial] = {}
        self.positive: Polynomial | None = None  # One that may be compared with zero.
        self._unplaced: set[Node] = set()  # Those whose readers must tell where their axes are.

    def symbol(self, name: object, given: Input, kind: str = "array") -> Polynomial:
        """Makes an array an input."""
        polynomial = Polynomial.of(Symbol(name, frozenset(given.layout), kind))
        self.inputs[polynomial] = given
        self.values[given.view.node.source] = Value(polynomial, given.layout)
        return polynomial

    def sum(self, terms: Polynomial, along: Iterable[Axis]) -> Polynomial:
        return summed(terms, frozenset(along), self.known_sums)

    def grow(self, seeds: Iterable[Node], admit: Admit = lambda *_: None) -> None:
        """Takes in the readers of these nodes, and then theirs, in the program's order."""
        seen, pending = set[Node](), list[tuple[int, int, Node]]()

        def visit(node: Node) -> None:
            for reader in node.source.readers:
                if reader.name and reader not in seen and reader not in self.values:
                    seen.add(reader)
                    heapq.heappush(pending, (reader.position, len(seen), reader))

        for seed in seeds:
            visit(seed)
        while pending and len(seen) < _MOST_NODES:
            if self._take(node := heapq.heappop(pending)[2], admit, {}) or node in self._unplaced:
                visit(node)

    def place(self, layout: Layout, admit: Admit) -> None:
        """Gives this layout to the nodes of its size whose own no reader has told."""
        for node in sorted(self._unplaced - self.values.keys(), key=lambda node: node.position):
            if node.size == axes.size_of(layout):
                self._take(node, admit, layout)

    def after(self, starts: Iterable[Node]) -> set[Node]:
        """The nodes in it that follow from any of these, and these themselves."""
        found = set(starts)
        for node in sorted(self.values, key=lambda node: node.position):
            if any(x.node.source in found for x in node.operands):
                found.add(node)
        return found

    def forget(self, nodes: Collection[Node]) -> None:
        self.values = {node: x for node, x in self.values.items() if node not in nodes}

    def equal_to(self, polynomial: Polynomial, varying: Iterable[Axis]) -> list[Node]:
        """The nodes that hold it along just these axes."""
        wanted = set(varying)
        size = axes.size_of(wanted)
        return [
            node
            for node, value in self.values.items()
            if value.polynomial == polynomial
            and node.size == size
            and value.layout.keys() == wanted
        ]

    def order_at(self, node: Node) -> Order:
        return axes.order_of(self.values[node].layout)

    def _take(self, node: Node, admit: Admit, layout: Layout) -> bool:
        try:
            value = self._evaluate(node, admit, layout)
        except UnfitError:
            return False
        if value is None or len(value.polynomial.terms) > _MOST_TERMS:
            return False
        self.values[node] = value
        return True

    def _evaluate(self, node: Node, admit: Admit, layout: Layout) -> Value | None:
        if node.dtype not in NARROW and node.name not in _COMPARISONS and node.dtype != bool:
            return None
        given = [self.values.get(x.node.source) for x in node.operands]
        if node.name in ELEMENTWISE or node.name in _SAME:
            is_cast_to_mask = node.name in _SAME and node.dtype == bool != node.given[0].dtype
            if is_cast_to_mask or reorders(node.name, node.params):
                return None
            return self._elementwise(node, given, admit, layout)
        if not (values := [x for x in given if x]) or len(values) < len(given):
            return None
        if node.name == "transpose":
            return Value(values[0].polynomial, axes.transposed(values[0].layout, node))
        if node.name == "reduce_sum":
            return self._summed(node, values[0])
        return self._product(node, *values) if node.name == "dot_general" else None

    def _summed(self, node: Node, x: Value) -> Value:
        shape, gone = node.operands[0].shape, node.params["axes"]
        parts, along = axes.apart(x.layout, shape), axes.along(x.layout, shape, gone)
        copies = Polynomial.of(math.prod(shape[a] for a in gone) // axes.size_of(along))
        kept = [part for a, part in enumerate(parts) if a not in gone]
        return Value(self.sum(x.polynomial, along) * copies, axes.together(kept, node.shape))

    def _product(self, node: Node, *factors: Value) -> Value | None:
        (gone, _), _ = numbers = node.params["dimension_numbers"]
        paired, free = list[list[Layout]](), list[Layout]()
        for i, (view, x) in enumerate(zip(node.operands, factors, strict=True)):
            parts, own = axes.apart(x.layout, view.shape), [a for side in numbers for a in side[i]]
            paired.append([parts[a] for a in own])
            free += [part for a, part in enumerate(parts) if a not in own]
        shared = list(map(axes.merged, *paired))
        along = {axis for part in shared[: len(gone)] for axis in part}
        layout = axes.together([*shared[len(gone) :], *free], node.shape)
        if axes.size_of(along) != math.prod(node.operands[0].shape[a] for a in gone) or along & {
            *layout
        }:
            return None
        return Value(self.sum(factors[0].polynomial * factors[1].polynomial, along), layout)

    def _elementwise(
        self, node: Node, given: list[Value | None], admit: Admit, layout: Layout
    ) -> Value | None:
        for view, x in zip(node.operands, given, strict=True):
            layout = axes.merged(layout, axes.spread(x.layout, view, node.shape)) if x else layout
        known = [x.polynomial for x in given if x]
        if node.name in ("mul", "div") and ZERO in known and (node.name == "mul" or given[0]):
            return Value(ZERO, layout) if node.name == "mul" or not given[1] else None

        terms: list[Polynomial | None] = []
        for view, x in zip(node.operands, given, strict=True):
            source = view.node.source
            if x or (number := uniform(source)) is not None:
                terms.append(x.polynomial if x else exactly(number))
                continue
            own = axes.of_operand(layout, node.shape, view)
            if axes.size_of(own) != source.size:
                self._unplaced.add(node)
                return None
            if source in self._unplaced and self._take(source, admit, own):
                terms.append(self.values[source].polynomial)
            elif admitted := admit(node, known, Input(view, own)):
                terms.append(admitted)
            else:
                return None
        found = self._combined(node, terms)
        return Value(found, layout) if found else None

    def _combined(self, node: Node, given: list[Polynomial | None]) -> Polynomial | None:
        """An operand is None if it is a constant that is not finite."""
        name, first = node.name, given[0]
        if name == "select_n" and first in (ZERO, ONE) and len(given) == 3:
            return given[1 + (first == ONE)]
        if not first or len(terms := [x for x in given if x]) < len(given):
            return None
        last = terms[-1]
        if name in _SAME:
            return first
        if name in ("add", "add_any"):
            return functools.reduce(operator.add, terms)
        if name in ("mul", "neg", "sub"):
            return getattr(operator, name)(*terms)
        if name == "select_n" and node.given[0].dtype == bool:
            return (ONE - first) * terms[1] + first * last
        if name == "div":
            inverse = self._raised(last, Fraction(-1))
            return inverse and first * inverse
        if name in ("integer_pow", "pow", *_ROOTS):
            exponent = last.number if name == "pow" else _ROOTS.get(name, node.params.get("y"))
            return None if exponent is None else self._raised(first, Fraction(exponent))
        if {first, last} <= {self.positive, ZERO} and name in ("max", *_COMPARISONS):
            if name == "max":
                return last if first == ZERO else first
            return ONE if _COMPARISONS[name](first != ZERO, last != ZERO) else ZERO
        return self.functions.get((name, first))

    def _raised(self, base: Polynomial, exponent: Fraction) -> Polynomial | None:
        return raised(self.bases.get(base, base), exponent)


@functools.lru_cache(maxsize=1024)
def exactly(number: float) -> Polynomial | None:
    """A float32 that is the rounded reciprocal of an integer is taken for that, as in a mean."""
    if not math.isfinite(number):
        return None
    count = round(1 / number) if 2**-23 < abs(number) < 1 else 0
    is_reciprocal = count and np.float32(1 / count) == np.float32(number)
    return Polynomial.of(Fraction(1, count) if is_reciprocal else Fraction(number))


def last_of(nodes: Collection[Node]) -> list[Node]:
    """Of nodes with equal values, those that something else reads."""
    return [node for node in nodes if any(reader not in nodes for reader in node.readers)]


def escapes(start: Node, ends: Collection[Node]) -> bool:
    """Whether the program needs a node for anything but those at the ends."""
    seen, pending = {start}, [start]
    while pending and len(seen) < _MOST_NODES:
        if not (node := pending.pop()).name:
            return True
        fresh = {reader for reader in node.readers if reader not in ends} - seen
        seen |= fresh
        pending += fresh
    return bool(pending)


def behind_casts(view: View) -> View:
    """The same elements, from before they were widened or copied."""
    node = view.node.source
    while node.name in ("convert_element_type", "copy") and node.dtype in NARROW:
        inner = node.given[0]
        if inner.dtype not in NARROW or inner.dtype not in (node.dtype, *_HALVES[node.dtype]):
            break
        view, node = View(inner, view.shape), inner.source
    return view


def factor_of(dot: Node, i: int, shared: list[Layout], free: list[Layout]) -> Input:
    """One operand of a product, from the layouts of its summed and batch axes, and of the rest."""
    view = dot.operands[i]
    paired = [a for numbers in dot.params["dimension_numbers"] for a in numbers[i]]
    others = [a for a in range(len(view.shape)) if a not in paired]
    parts = dict(zip((*paired, *others), (*shared, *free), strict=True))
    layout = axes.together([parts[a] for a in sorted(parts)], view.shape)
    if axes.size_of(layout) != view.node.size:
        raise UnfitError
    return Input(view, layout)


def source_of(given: Input, spreads: bool = True) -> Input:
    """From before any casts and transposes, and if it `spreads`, any broadcasts."""
    view, layout = behind_casts(given.view), given.layout
    node = view.node.source
    if node.name == "transpose":
        return source_of(Input(node.operands[0], axes.untransposed(layout, node)), spreads)
    if spreads and node.name == "broadcast_in_dim" and not reorders(node.name, node.params):
        own = axes.of_operand(layout, node.shape, node.operands[0])
        if all(axis in own for axis in layout if axis.place < 0):
            return source_of(Input(node.operands[0], own))
    return Input(view, layout)


_HALVES = {
    dtype: [other for other in NARROW if other.itemsize < dtype.itemsize] for dtype in NARROW
}
