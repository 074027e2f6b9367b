"""Attention and its gradient, with their axes in any order.

The way from the product of queries and keys to softmax is read step by step, since the order of the
scale, the bias and the masks matters. All that follows the exponential is algebra.
"""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.algebra import axes
from jaxgrad._rewrite.algebra.axes import Axis, Layout, Order, UnfitError, arranged
from jaxgrad._rewrite.algebra.polynomial import ONE, Polynomial, Symbol, raised
from jaxgrad._rewrite.algebra.region import (
    NARROW,
    Input,
    Region,
    escapes,
    exactly,
    factor_of,
    last_of,
    source_of,
)
from jaxgrad._rewrite.candidate import Candidate
from jaxgrad._rewrite.canonical import Node, View
from jaxgrad._rewrite.constants import uniform
from jaxgrad._rewrite.find import Candidates, layer_at
from jaxgrad._rewrite.pattern import Miss, pullback
from jaxgrad._rewrite.patterns.attention_masks import Mask, factors, window_of
from jaxgrad._rewrite.patterns.exponentials import Shifted, shifted
from jaxgrad.ops.attention.primitives import ENDLESS, MOST_MASKS, Attention, attention_p
from jaxgrad.ops.primitive import bind

_LONGEST_WAY = 12  # Of equations from the product to softmax.
_STEPS = frozenset(
    {"add", "convert_element_type", "copy", "div", "mul", "select_n", "sub", "tanh", "transpose"}
)
_ONE_QUERY = Axis(-3, 1)

_READ_AGAIN = Miss(
    "its scores or weights are also used for something else",
    "return no attention weights, and under scan, put jax.checkpoint on the layer",
)
_OTHER_SCORES = Miss(
    "its scores are not a scaled product, then a bias, and then masks of one value"
)


# ---- What stands in


class _Operand(NamedTuple):
    role: str
    order: Order
    factor: float = 1.0  # Of a bias. For a mask, it is -1 if that is negated.


@dataclass(frozen=True)
class _Layer:
    """Its first operands are q, k and v. For the gradients, the last is the cotangent."""

    spec: Attention
    order: Order  # Without the last axis.
    keys: Axis
    operands: tuple[_Operand, ...]
    # For each, the operand that it is the gradient of or None, and its order and dtype.
    results: tuple[tuple[int | None, Order, Any], ...]

    def order_for(self, operand: _Operand) -> Order:
        [features] = [axis for axis in operand.order if axis.place < 0] or [self.keys]
        tokens = [self.keys] if operand.role in ("k", "v") else [self.order[self.spec.axis]]
        return (*self.order[: self.spec.axis], *tokens, *self.order[self.spec.axis + 1 :], features)


def _attend(layer: _Layer, policy: Policy, *arrays: jax.Array) -> jax.Array:
    pairs = zip(layer.operands, arrays, strict=False)
    placed = [(own, arranged(x, own.order, layer.order_for(own))) for own, x in pairs]
    q, k, v = (x for _, x in placed[:3])

    def booleans(role: str, most: int) -> list[jax.Array]:
        own = sorted((~x if o.factor < 0 else x for o, x in placed if o.role == role), key=jnp.size)
        return (
            [*own[: most - 1], functools.reduce(operator.and_, own[most - 1 :])]
            if len(own) > most
            else own
        )

    biases = [(o.factor, x) for o, x in placed if o.role == "bias"]
    terms = [x if factor == 1 else x.astype(jnp.float32) * factor for factor, x in biases]
    bias = [sum(x.astype(jnp.float32) for x in terms)] if len(terms) > 1 else terms
    if q.shape[:-1] != (rows := tuple(axis.size for axis in layer.order)):
        q = jnp.broadcast_to(q, (*rows, q.shape[-1]))
    rest = *bias, *booleans("keep", 1), *booleans("mask", MOST_MASKS)
    return bind(attention_p, layer.spec, policy, q, k, v, *rest)[0]


def _forward(layer: _Layer, policy: Policy, *arrays: jax.Array) -> list[jax.Array]:
    out, order = (
        _attend(layer, policy, *arrays),
        (*layer.order, layer.order_for(layer.operands[2])[-1]),
    )
    return [arranged(out, order, wanted).astype(dtype) for _, wanted, dtype in layer.results]


def _backward(layer: _Layer, policy: Policy, *arrays: jax.Array) -> list[jax.Array]:
    """XLA merges the forward call in it with the program's own."""
    wrt, given = sorted({i or 0 for i, _, _ in layer.results}), layer.operands[-1]
    out, back = pullback(functools.partial(_attend, layer, policy), wrt, arrays[:-1])
    dout = arranged(arrays[-1], given.order, layer.order_for(given)).astype(out.dtype)
    found = dict(zip(wrt, back(dout), strict=True))
    return [
        arranged(found[i or 0], layer.operands[i or 0].order, order).astype(dtype)
        for i, order, dtype in layer.results
    ]


# ---- Finding it


def _way_to(node: Node, room: int = _LONGEST_WAY) -> list[Node] | None:
    """The nodes from a product of two arrays to this one, all of its size."""
    if node.name == "dot_general":
        return [node]
    for x in node.operands if node.name in _STEPS and room else ():
        if x.node.size == node.size and (way := _way_to(x.node.source, room - 1)):
            return [*way, node]
    return None


@layer_at("attention", "exp")
def attention(found: Candidates, node: Node) -> list[Candidate] | Miss | None:
    softmax = shifted(node)
    if not softmax or softmax.is_guarded or not (way := _way_to(softmax.x.node.source)):
        return None
    return axes.with_axes_of(
        way[0].shape, lambda layout: _Attention(softmax, way, layout).read(found)
    )


def _one_axis(place: int, sizes: list[int]) -> list[Layout]:
    """Layouts for axes of these sizes, of which just one must be long."""
    if sum(n > 1 for n in sizes) != 1:
        raise UnfitError
    return [{Axis(place, n): 1} if n > 1 else {} for n in sizes]


def _scaled_mask(given: Input) -> tuple[Polynomial, Input] | None:
    """An array as a number times booleans, as dropout's multiplier is."""
    view, layout = given
    node = view.node.source
    if node.dtype == bool:
        return ONE, given
    arrays = [x for x in node.operands if uniform(x.node) is None]
    if node.name not in ("convert_element_type", "div", "mul") or len(arrays) != 1:
        return None
    inner = _scaled_mask(Input(arrays[0], axes.of_operand(layout, node.shape, arrays[0])))
    factor = _factor_at(node, arrays[0].node.source) if node.name != "convert_element_type" else ONE
    return (inner[0] * factor, inner[1]) if inner and factor and node.dtype in NARROW else None


def _factor_at(node: Node, x: Node) -> Polynomial | None:
    """The constant that a product or a quotient multiplies x by."""
    first, second = (view.node.source for view in node.operands)
    number = uniform(second if first is x else first)
    if not number or not (factor := exactly(number)):
        return None
    return factor if node.name == "mul" else raised(factor, Fraction(-1)) if first is x else None


def _number(constant: Polynomial) -> float:
    return float(constant.number or 0)


class _Attention:
    def __init__(self, softmax: Shifted, way: list[Node], layout: Layout) -> None:
        self.softmax, self.way, self.layout, self.region = softmax, way, layout, Region()
        self.scale, self.fill = ONE, None
        self.biases: list[tuple[Polynomial, Input]] = []  # Each with its factor.
        self.masks: list[Mask] = []

    def read(self, found: Candidates) -> list[Candidate] | Miss | None:
        self._read_factors()
        is_plain = self._read_scores()
        along = axes.along(self.layout, self.softmax.x.shape, self.softmax.axes)
        if len(along) != 1 or sum(along <= x.layout.keys() for x in self.pair) != 1:
            return None
        [self.keys] = along
        self.k, self.q = sorted(self.pair, key=lambda x: self.keys not in x.layout)
        if not self._read_result():
            return None
        if not is_plain:
            return _OTHER_SCORES
        gradients = self._read_gradients()
        if not self.out and not gradients:
            return None
        if escapes(self.way[0], {*self.out, *gradients}):
            return _READ_AGAIN
        return self._candidates(found, gradients)

    def _read_factors(self) -> None:
        dot = self.way[0]
        (summed, _), (batch, _) = dot.params["dimension_numbers"]
        first = dot.operands[0].shape
        parts, split = axes.apart(self.layout, dot.shape), len(first) - len(summed)
        shared = [*_one_axis(-1, [first[a] for a in summed]), *parts[: len(batch)]]
        frees = parts[len(batch) : split], parts[split:]
        self.pair = [source_of(factor_of(dot, i, shared, free)) for i, free in enumerate(frees)]

    def _read_scores(self) -> bool:
        """Whether they are what our op computes. It leaves their layout at softmax."""
        is_plain = all(node.dtype in NARROW for node in self.way)
        for before, node in zip(self.way, self.way[1:], strict=False):
            if node.name == "transpose":
                self.layout = axes.transposed(self.layout, node)
            elif node.name == "select_n":
                is_plain &= self._read_mask(before, node)
            elif node.name in ("add", "sub"):
                is_plain &= self._read_bias(before, node)
            elif node.name in ("div", "mul") and (factor := _factor_at(node, before)):
                self.scale *= factor
                self.biases = [(own * factor, bias) for own, bias in self.biases]
                self.fill = self.fill and self.fill * _number(factor)
            else:
                is_plain &= node.name in ("convert_element_type", "copy")
            if self.fill is not None:
                with np.errstate(over="ignore"):
                    self.fill = float(np.asarray(self.fill).astype(node.dtype))
        return is_plain

    def _beside(self, node: Node, view: View) -> Input:
        return Input(view, axes.of_operand(self.layout, node.shape, view))

    def _read_mask(self, scores: Node, node: Node) -> bool:
        test, *cases = node.operands
        is_negated = cases[0].node.source is scores
        fill = uniform(cases[is_negated].node) if test.node.dtype == bool else None
        if fill is None or not fill < math.inf or self.fill not in (None, fill):
            return False
        self.fill = fill
        self.masks.append(Mask(self._beside(node, test), is_negated))
        return True

    def _read_bias(self, scores: Node, node: Node) -> bool:
        first, second = node.operands
        is_first = first.node.source is scores
        bias = second if is_first else first
        if uniform(bias.node) == 0 and is_first:
            return True
        if self.masks or bias.node.source is scores or (node.name == "sub" and not is_first):
            return False
        self.biases.append(
            (ONE if node.name == "add" else -ONE, source_of(self._beside(node, bias)))
        )
        return True

    def _mask(self, given: Input) -> Polynomial:
        region, node = self.region, given.view.node.source
        if (number := uniform(node)) is not None:
            return Polynomial.of(int(number))
        if node in region.values and region.values[node].layout == given.layout:
            return region.values[node].polynomial
        return region.symbol(("mask", len(region.inputs)), given, "mask")

    def _dropout(self, node: Node, others: list[Polynomial], given: Input) -> Polynomial | None:
        is_weights = node.size == self.way[0].size and node.name in ("mul", "select_n")
        if not is_weights or not (scaled := _scaled_mask(given)):
            return None
        return scaled[0] * self._mask(scaled[1])

    def _products_of(self, nodes: list[Node]) -> Iterator[tuple[Node, int]]:
        """The products of any of these with something from outside, and which operand that is."""
        values = self.region.values
        dots = {
            r for node in nodes for r in node.readers if r.name == "dot_general"
        } - values.keys()
        for dot in sorted(dots, key=lambda node: node.position):
            yield from ((dot, i) for i, x in enumerate(dot.operands) if x.node.source not in values)

    def _other_factor(self, dot: Node, i: int, spreads: bool = True, place: int = -2) -> Input:
        """It has one axis that the known factor lacks: by default, the value's features."""
        known, numbers = dot.operands[1 - i], dot.params["dimension_numbers"]
        parts = axes.apart(self.region.values[known.node.source].layout, known.shape)
        paired = [a for side in numbers for a in side[i]]
        free = [n for a, n in enumerate(dot.operands[i].shape) if a not in paired]
        shared = [parts[a] for side in numbers for a in side[1 - i]]
        return source_of(factor_of(dot, i, shared, _one_axis(place, free)), spreads)

    def _values_beside(self, dout: Input) -> Input | None:
        """Where nothing reads the result, the values are only multiplied with its cotangent."""
        region, before = self.region, (dict(self.region.values), dict(self.region.inputs))
        symbol = region.symbol("dout", dout)
        region.grow([dout.view.node])
        products = self._products_of(region.equal_to(symbol, dout.layout))
        found = next((pair for pair in products if pair[0].size == self.way[0].size), None)
        values = found and self._other_factor(*found, place=self.keys.place)
        region.values, region.inputs = before
        return values

    def _read_result(self) -> bool:
        region, exp = self.region, self.softmax.exp
        self.e = e = region.symbol("e", Input(View.of(exp), self.layout))
        total = Polynomial.of(Symbol("total", frozenset(self.layout) - {self.keys}, "positive"))
        self.inverse = raised(total, Fraction(-1)) or ONE
        region.known_sums = ((region.sum(e, [self.keys]), total),)
        region.grow([exp], self._dropout)

        self.weighted = [n for n, x in region.values.items() if e.symbols <= x.polynomial.symbols]
        if not (first := next(self._products_of(self.weighted), None)):
            return False
        self.dot, i = first
        weights = region.values[self.dot.operands[1 - i].node.source].polynomial
        v: Input | None = self._other_factor(self.dot, i)
        if is_unread := v and self.keys not in v.layout:
            v = self._values_beside(self._other_factor(self.dot, i, spreads=False))
        if len(weights.terms) != 1 or not v or self.keys not in v.layout:
            return False
        self.v = v
        self.keeps = [Polynomial.of(s) for s in weights.symbols if s.kind == "mask"]
        self.boost = Polynomial.of(next(iter(weights.terms))[1])
        self.kept = functools.reduce(operator.mul, self.keeps, self.boost)

        self.values = region.symbol("v", self.v)
        region.grow([self.v.view.node])
        out = region.sum(e * self.inverse * self.kept * self.values, [self.keys])
        self.out_axes = {*self.layout, *self.v.layout} - {self.keys}
        self.out = last_of(outs := region.equal_to(out, self.out_axes))
        # The cotangent of a squared result is a multiple of it, and must still count as an input.
        region.forget(region.after(self.out) - {*outs})
        return bool(self.out or is_unread)

    def _cotangent(self) -> Input | None:
        """What else the weights, or failing that the values, are multiplied with."""
        region = self.region
        for dot, i in self._products_of(self.weighted):
            return self._other_factor(dot, i, spreads=False)
        for dot, i in self._products_of(region.equal_to(self.values, self.v.layout)):
            if dot.size == self.way[0].size and dot.operands[i].shape == self.dot.shape:
                return source_of(Input(dot.operands[i], region.values[self.dot].layout), False)
        return None

    def _read_gradients(self) -> dict[Node, int]:
        """For each, the position of its input among q, k, v and the biases."""
        region, keys, self.dout = self.region, [self.keys], self._cotangent()
        inputs = self.q, self.k, self.v, self.dout
        if not self.dout or len({x.view.node.source for x in inputs if x}) < len(inputs):
            return {}
        if self.dout.layout.keys() != self.out_axes:
            return {}
        seen = ONE
        for given, is_negated in self.masks:
            seen *= ONE - self._mask(given) if is_negated else self._mask(given)
        q, k, dout = map(region.symbol, ("q", "k", "dout"), (self.q, self.k, self.dout))
        region.grow([x.view.node for x in (self.q, self.k, self.dout)], self._dropout)

        features = [axis for axis in self.v.layout if axis.place < 0]
        weights = self.e * self.inverse
        dweights = self.kept * region.sum(dout * self.values, features)
        dscores = seen * weights * (dweights - region.sum(weights * dweights, keys))
        wanted = [
            (self.q, self.scale * dscores * k),
            (self.k, self.scale * dscores * q),
            (self.v, weights * self.kept * dout),
            *((bias, factor * dscores) for factor, bias in self.biases),
        ]
        gradients: dict[Node, int] = {}
        for i, (x, terms) in enumerate(wanted):
            total = region.sum(terms, self.layout.keys() - x.layout.keys())
            nodes = last_of(region.equal_to(total, x.layout))
            gradients |= {n: i for n in nodes if i < 3 or escapes(n, gradients)}
        return gradients

    def _candidates(self, found: Candidates, gradients: dict[Node, int]) -> list[Candidate]:
        region, masks = self.region, [part for mask in self.masks for part in factors(mask)]
        # Of the axes that only q has, the queries' is the one that a mask tells, or the longest.
        free = [a for a in self.q.order if a not in self.k.layout and a not in self.v.layout]
        constant = {a for mask in masks if mask.given.view.node.is_fixed for a in mask.given.layout}
        queries = max(free, key=lambda a: (a in constant, a.size), default=_ONE_QUERY)
        window, dense = (ENDLESS, ENDLESS), []
        for mask in masks:
            if own := window_of(mask, queries, self.keys):
                window = min(window[0], own[0]), min(window[1], own[1])
            else:
                dense.append(mask)
        rows = [axis for axis in self.q.order if axis.place > 0]
        order = [a for a in axes.order_of(self.layout) if a not in (*rows, self.keys)] + rows
        if queries is _ONE_QUERY:
            outer = self.k.order[: self.k.order.index(self.keys)]
            order.insert(sum(axis in outer for axis in order), queries)

        keeps = [
            part
            for keep in sorted(self.keeps, key=self._place)
            for part in factors(Mask(region.inputs[keep]))
        ]
        given = [("q", self.q, 1.0), ("k", self.k, 1.0), ("v", self.v, 1.0)]
        given += [("bias", bias, _number(factor)) for factor, bias in self.biases]
        for role, some in (("keep", keeps), ("mask", dense)):
            given += [(role, x, -1.0 if is_negated else 1.0) for x, is_negated in some]
        spec = Attention(
            len(order) + 1,
            order.index(queries),
            functools.reduce(jnp.promote_types, [node.dtype for node in self.out or gradients]),
            _number(self.scale),
            -math.inf if self.fill is None else self.fill,
            window,
            bool(self.biases),
            bool(keeps),
            _number(self.boost),
        )
        inputs = {x.view.node.source for x in region.inputs.values()} - {self.softmax.exp}
        nodes = frozenset({*self.way, *region.values} - inputs)

        def candidate(f: Any, results: dict[Node, Any], given: list[Any]) -> Candidate:
            every = [(twin, node) for node in results for twin in found.graph.twins_of(node)]
            operands = tuple(_Operand(role, x.order, factor) for role, x, factor in given)
            wanted = tuple((results[n], region.order_at(n), n.dtype) for _, n in every)
            layer = _Layer(spec, tuple(order), self.keys, operands, wanted)
            views = tuple(x.named for _, x, _ in given)
            return Candidate(f, layer, views, tuple(twin for twin, _ in every), nodes)

        found.claimed |= nodes
        passes = (
            (_forward, dict.fromkeys(self.out), given),
            (_backward, gradients, [*given, ("dout", self.dout, 1.0)]),
        )
        return [candidate(f, results, operands) for f, results, operands in passes if results]

    def _place(self, symbol: Polynomial) -> int:
        return self.region.inputs[symbol].view.node.position
