"""Norms and their gradients, however they are written, with the activation that follows.

x is taken as its mean plus a rest, whose own mean is zero and whose mean square is the variance.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import jax

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.algebra import axes
from jaxgrad._rewrite.algebra.axes import Axis, Layout, Order, arranged
from jaxgrad._rewrite.algebra.polynomial import ONE, ZERO, Polynomial, Symbol, raised
from jaxgrad._rewrite.algebra.region import (
    Input,
    Region,
    Value,
    behind_casts,
    escapes,
    last_of,
    source_of,
)
from jaxgrad._rewrite.candidate import Candidate
from jaxgrad._rewrite.canonical import ELEMENTWISE, Node, View
from jaxgrad._rewrite.constants import uniform
from jaxgrad._rewrite.find import Candidates, layer_at
from jaxgrad._rewrite.patterns.activations import rectified
from jaxgrad.ops.epilogue import Epilogue
from jaxgrad.ops.norm.primitives import Normalization, gradients, normalize

_NEARBY = 16  # At most this many small nodes lie between a sum of squares and its root.


# ---- What stands in


class _Result(NamedTuple):
    which: str
    order: Order
    dtype: Any


@dataclass(frozen=True)
class _Layer:
    """Its inputs are x, any weights, any residual, and for gradients, dy and dx's addends."""

    forward: Normalization
    order: Order
    inputs: tuple[tuple[str, Order], ...]
    results: tuple[_Result, ...]
    backward: Normalization | None = None


def _ours(layer: _Layer, policy: Policy, *arrays: jax.Array) -> list[jax.Array]:
    """XLA merges the forward call in the gradients' with the program's own."""
    pairs = zip(layer.inputs, arrays, strict=True)
    placed = [(role, arranged(x, order, layer.order)) for (role, order), x in pairs]
    given = dict(placed)
    inputs = given["x"], given.get("scale"), given.get("bias")
    residual = [given["residual"]] if "residual" in given else []
    y, mean, variance = normalize(layer.forward, policy, *inputs, *residual)
    found = {"y": y, "mask": y > 0, "mean": mean, "variance": variance}
    if layer.backward:
        terms = [x.astype(layer.backward.dtype) for role, x in placed if role == "term"]
        addend = [functools.reduce(operator.add, terms)] if terms else []
        dy = (
            given["dy"]
            if given["dy"].shape == y.shape
            else jax.numpy.broadcast_to(given["dy"], y.shape)
        )
        all_three = gradients(layer.backward, policy, (dy, mean, variance), *inputs, *addend)
        found |= zip(("dx", "dscale", "dbias"), all_three, strict=True)
    return [
        arranged(found[which], layer.order, order).astype(t) for which, order, t in layer.results
    ]


# ---- Finding it


def _squared(view: View) -> View | None:
    node = behind_casts(view).node.source
    if node.name == "convert_element_type":
        node = node.given[0].source
    if node.name not in ("integer_pow", "mul", "pow", "square"):
        return None
    x, other = behind_casts(node.operands[0]), behind_casts(node.operands[-1]).node.source
    power = uniform(other) if node.name == "pow" else node.params.get("y", 2)
    is_square = power == 2 and (node.name == "pow" or x.node.source is other)
    return View(x.node, view.shape) if is_square and x.node.size == node.size else None


def _sums_of_squares(root: Node) -> Iterator[tuple[Node, View]]:
    """Those that the root may be taken of, each with what is squared."""
    nearby = [root]
    for node in nearby:
        if node.name == "reduce_sum":
            if x := _squared(node.operands[0]):
                yield node, x
        elif node.name in ELEMENTWISE or node.name in ("broadcast_in_dim", "transpose"):
            behind = (x.node.source for x in node.operands if not x.node.is_fixed)
            nearby += [x for x in behind if x not in nearby][: _NEARBY - len(nearby)]


@layer_at("norm", "rsqrt", "sqrt", "pow")
def norm(found: Candidates, root: Node) -> list[Candidate] | None:
    for total, squared in _sums_of_squares(root):
        guesses, node = [(squared, False), (squared, True)], squared.node.source
        if node.name == "sub" and node.operands[0].node.size == node.size:
            guesses.insert(0, (behind_casts(node.operands[0]).reshaped(squared.shape), True))
        for x, centres in guesses:
            search = functools.partial(_candidates, found, root, total, x, centres)
            if candidates := axes.with_axes_of(x.shape, search):
                return candidates
    return None


def _candidates(
    found: Candidates, root: Node, total: Node, x: View, centres: bool, layout: Layout
) -> list[Candidate] | None:
    over = axes.along(layout, x.shape, total.params["axes"])
    layer = _Norm(source_of(Input(x, layout), spreads=False), over, centres)
    if not layer.find_statistics(root):
        return None
    layer.find_result()
    layer.find_activation(found)
    return layer.candidates(found)


class _Norm:
    def __init__(self, x: Input, over: frozenset[Axis], centres: bool) -> None:
        self.x, self.over, self.centres = x, over, centres
        self.kept = kept = frozenset(x.layout) - over
        self.rest = Polynomial.of(Symbol("rest", frozenset(x.layout)))
        self.mean = Polynomial.of(Symbol("mean", kept)) if centres else ZERO
        self.variance = Polynomial.of(Symbol("variance", kept))
        self.rstd = Polynomial.of(Symbol("rstd", kept, "positive"))
        self.region = region = Region()
        squares = self.variance * Polynomial.of(axes.size_of(over))
        known = (self.rest * self.rest, squares), (self.rest, ZERO)
        region.known_sums = tuple((region.sum(a, over), b) for a, b in known[: 1 + centres])
        region.positive = self.variance
        region.values[x.view.node.source] = Value(self.mean + self.rest, x.layout)
        self.inputs, self.epilogue = [("x", x)], Epilogue()
        self.masks: list[Node] = []

    def find_statistics(self, root: Node) -> bool:
        region = self.region
        region.grow([self.x.view.node])
        under = region.values.get(root.operands[0].node.source)
        epsilon = under and (under.polynomial - self.variance).number
        if not under or epsilon is None or epsilon < 0:
            return False
        self.epsilon = float(epsilon)
        region.bases[under.polynomial] = raised(self.rstd, Fraction(-2)) or ZERO
        region.grow(list(region.values), self._weight)
        return True

    def _weight(self, node: Node, others: list[Polynomial], w: Input) -> Polynomial | None:
        """What may be the scale or the bias, since it is small and meets a normalized value."""
        is_small = len(w.layout) < len(self.x.layout) or not self.kept
        is_late = any(self.rstd.symbols <= other.symbols for other in others)
        is_late |= node.name == "mul" and others == [self.rest]
        fits = is_small and is_late and node.name in ("add", "mul", "sub")
        # XLA takes False * NaN for 0, and programs rely on it.
        fits &= not w.view.node.is_mask
        return self.region.symbol(len(self.region.inputs), w) if fits else None

    def find_result(self) -> None:
        """The normalized array, with as many of the weights as there are. A program that wants
        only gradients may have none."""
        region, unit, layout = self.region, self.rest * self.rstd, self.x.layout
        weights = list(region.inputs)
        for bias in (*weights, ZERO):
            for scale in (*weights, ONE):
                equal = region.equal_to(unit * scale + bias, layout) if scale != bias else []
                if own := [n for n in equal if region.values[n].layout == layout] or equal:
                    self.scale, self.bias, self.y = scale, bias, last_of(own)
                    return self._keep_weights()
        region.place(layout, self._weight)
        held = {value.polynomial for value in region.values.values()}
        scales = (w for by in (self.rstd, self.rest) for w in region.inputs if w * by in held)
        self.scale = next(scales, ONE)
        self.bias, self.y = ZERO, []
        return self._keep_weights()

    def _keep_weights(self) -> None:
        """Drops what was taken for a weight and is none, with all that followed from it."""
        region = self.region
        mistaken = region.inputs.keys() - {self.scale, self.bias}
        region.forget(region.after([region.inputs.pop(w).view.node.source for w in mistaken]))
        weights = ("scale", self.scale), ("bias", self.bias)
        self.inputs += [(role, region.inputs[w]) for role, w in weights if w in region.inputs]

    def find_activation(self, found: Candidates) -> None:
        """Moves `self.y` on to its result."""
        if [self.region.values[z].layout for z in self.y] != [self.x.layout]:
            return
        [z] = self.y
        reader, residual = z.readers[0], []
        if len(z.readers) == 1 and reader.name == "add" and reader not in found.claimed:
            [other] = (x for x in reader.operands if x.node.source is not z)
            if other.node.size == z.size == reader.size and other.node.constant is None:
                residual, z = [("residual", Input(other, self.x.layout))], reader
        if relu := rectified(z):
            self.epilogue = Epilogue(residual=bool(residual), activation=relu.activation)
            self.y, self.masks = [relu.result], relu.masks
            self.inputs += residual
            found.claimed.add(z)
        elif not residual and (silu := _Silu.after(z, self.x.layout)):
            self.epilogue, self.y, self.silu = Epilogue(activation="silu"), [silu.result], silu

    def _cotangents(self) -> Iterator[Input]:
        """What is multiplied with the norm's own factors, and could be dy. That of a squared
        result follows from the result."""
        values, size = self.region.values, self.x.view.node.size
        factors = {*self.rstd.symbols, *self.scale.symbols}
        start = min((y.position for y in self.y), default=0)
        own = values.keys() - (self.region.after(self.y) - {*self.y})
        products = {
            reader
            for node, value in values.items()
            if factors & value.polynomial.symbols
            for reader in node.readers
            if reader.name in ("div", "mul") and reader.size == size and reader.position > start
        }
        for node in sorted(products - own, key=lambda node: (node in values, node.position)):
            alike = (x.layout for n, x in values.items() if n.shape == node.shape)
            whole = {axes.order_of(x): x for x in alike if len(x) == len(self.x.layout)}
            for dy in node.operands:
                for layout in whole.values() or [self.x.layout]:
                    if dy.node.source not in own and not dy.node.is_fixed:
                        given = Input(dy, axes.of_operand(layout, node.shape, dy))
                        yield source_of(given, spreads=False)

    def _find_gradients(self, given: Input) -> tuple[dict[Node, str], list[Input]]:
        """Which gradient each node is, and the other terms that dx has."""
        region, layout, rest, rstd = self.region, self.x.layout, self.rest, self.rstd
        if given.view.node.source in region.values:
            region.forget(region.after([given.view.node.source]))
        dy = region.symbol("dy", given)

        def other_term(node: Node, others: list[Polynomial], term: Input) -> Polynomial | None:
            fits = node.name == "add_any" and term.layout == layout
            return region.symbol(("term", len(region.values)), term) if fits else None

        region.grow([given.view.node], other_term)
        g, share = dy * self.scale, Polynomial.of(Fraction(1, axes.size_of(self.over)))
        means = rest * rstd * rstd * region.sum(g * rest, self.over)
        dx = rstd * (g - share * (means + region.sum(g, self.over) if self.centres else means))
        nodes, terms = dict[Node, str](), list[Input]()
        for value in list(region.values.values()):
            if value.layout == layout and dx.terms <= value.polynomial.terms:
                extra = [Polynomial([term]) for term in (value.polynomial - dx).terms]
                if all(t in region.inputs and region.inputs[t].layout == layout for t in extra):
                    nodes = dict.fromkeys(last_of(region.equal_to(value.polynomial, layout)), "dx")
                    terms = sorted(map(region.inputs.__getitem__, extra), key=_position)
                    break
        for name, w, product in (("dscale", self.scale, rest * rstd), ("dbias", self.bias, ONE)):
            if w in region.inputs:
                varying = region.inputs[w].layout.keys()
                total = region.sum(dy * product, layout.keys() - varying)
                equal = [
                    n for n in region.equal_to(total, varying) if n is not given.view.node.source
                ]
                nodes |= dict.fromkeys(last_of(equal), name)
        return nodes, terms

    def _before_activation(self, dy: Input) -> View | None:
        """The cotangent of the activation's result, if dy is nothing but what follows from that."""
        node = dy.view.node.source
        if self.epilogue.residual or dy.layout != self.x.layout:
            return None
        if self.epilogue.activation == "silu":
            return self.silu.cotangent if node is self.silu.gradient else None
        if self.epilogue.activation != "relu" or node.name != "select_n":
            return None
        mask, closed, given = node.operands
        fits = mask.node.source in self.masks and closed.node.constant == 0
        return given if fits and given.node.size == node.size else None

    def candidates(self, found: Candidates) -> list[Candidate]:
        region, order = self.region, self.x.order
        over = tuple(i for i, axis in enumerate(order) if axis in self.over)
        dtype = _widest(self.y or [self.x.view.node])
        spec = Normalization(over, self.epsilon, self.centres, dtype, self.epilogue)

        def candidate(results: dict[Node, str], inputs: Any, **more: Any) -> Candidate:
            orders = {n: region.order_at(n) if n in region.values else order for n in results}
            every = [(twin, node) for node in results for twin in found.graph.twins_of(node)]
            wanted = tuple(_Result(results[n], orders[n], n.dtype) for _, n in every)
            layer = _Layer(spec, order, tuple((r, x.order) for r, x in inputs), wanted, **more)
            views, nodes = tuple(x.named for _, x in inputs), tuple(twin for twin, _ in every)
            return Candidate(_ours, layer, views, nodes, frozenset({*nodes, *computed()}))

        def computed() -> set[Node]:
            return region.values.keys() - {
                x.view.node.source for x in (self.x, *region.inputs.values())
            }

        forward, backward, before = dict.fromkeys(self.y, "y"), [], dict(region.values)
        ends = set(self.y)
        for dy in list(self._cotangents()):
            region.values = dict(before)
            nodes, terms = self._find_gradients(dy)
            if "dx" in nodes.values() or "dscale" in nodes.values():
                outer = None if escapes(dy.view.node.source, nodes) else self._before_activation(dy)
                after = Epilogue(False, bool(terms), self.epilogue.activation if outer else None)
                dx = [node for node, which in nodes.items() if which == "dx"] or [self.x.view.node]
                given = ("dy", Input(behind_casts(outer), dy.layout) if outer else dy)
                inputs = [*self.inputs, given, *(("term", term) for term in terms)]
                own = replace(spec, dtype=_widest(dx), epilogue=after)
                backward = [candidate(nodes, inputs, backward=own)]
                ends |= {*nodes} if outer or not self.masks else set()
                break
        region.values = before
        if not self.y:
            return backward

        gradients = {node for c in backward for node in c.results}
        forward |= {mask: "mask" for mask in self.masks if escapes(mask, ends)}
        for name, value in (("variance", self.variance), ("mean", self.mean))[: 1 + self.centres]:
            for node in last_of(region.equal_to(value, self.kept)):
                forward |= {node: name} if escapes(node, {*forward, *gradients}) else {}
        return [candidate(forward, self.inputs), *backward]


def _position(x: Input) -> int:
    return x.view.node.position


def _widest(nodes: list[Node]) -> Any:
    return functools.reduce(jax.numpy.promote_types, [node.dtype for node in nodes])


class _Silu(NamedTuple):
    result: Node
    cotangent: View | None = None  # Of the result.
    gradient: Node | None = None  # Of the operand.

    @classmethod
    def after(cls, operand: Node, layout: Layout) -> "_Silu | None":
        """That of a node which nothing else reads but its gradient."""
        region = Region()
        z = region.symbol("z", Input(View.of(operand), layout))
        s = region.functions["logistic", z] = Polynomial.of(Symbol("s", frozenset(layout)))
        if not any(reader.name == "logistic" for reader in operand.readers):
            return None

        def cotangent(node: Node, others: list[Polynomial], g: Input) -> Polynomial | None:
            fits = node.name == "mul" and others in ([z], [s]) and len(region.inputs) == 1
            return region.symbol("g", g) if fits and g.layout == layout else None

        region.grow([operand], cotangent)
        results, slope = region.equal_to(z * s, layout)[:1], s + z * s * (ONE - s)
        [*_, (g, given)] = region.inputs.items()
        gradients = region.equal_to(g * slope, layout)[:1]
        if not results or escapes(operand, [*results, *gradients]):
            return None
        return cls(results[0], given.view, *gradients) if gradients else cls(results[0])
