"""Gathers the candidates of one graph: what the patterns match, and then what fuses."""

import contextlib
import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn, Primitive

from jaxgrad._base.config import Policy, is_auto
from jaxgrad._core.op import OPS
from jaxgrad._rewrite import match
from jaxgrad._rewrite.candidate import Applied, Candidate
from jaxgrad._rewrite.canonical import Graph, Node, View
from jaxgrad._rewrite.pattern import PATTERNS, Example, Miss, Pattern, Template, template, types_of

# An identity between our own ops. It gives a larger candidate for a node, from those before it.
Fusion: TypeAlias = Callable[["Candidates", Node], Candidate | None]
FUSIONS: list[Fusion] = []  # These are tried at every node that has a candidate.
_AT_PRIMITIVE: dict[str, list[Fusion]] = defaultdict(list)
# From a node that marks a layer to candidates for its passes, or to why it has none.
Layer: TypeAlias = Callable[["Candidates", Node], list[Candidate] | Miss | None]
LAYERS: list[tuple[str, tuple[str, ...], Layer]] = []


def is_open(own: Policy, default: Policy) -> bool:
    """Whether an op with this policy leaves the decision to a rewrite under that default."""
    return own == "auto" or (own == default and is_auto(own))


def fusion(f: Fusion) -> Fusion:
    FUSIONS.append(f)
    return f


def fusion_at(*names: str) -> Callable[[Fusion], Fusion]:
    """For a fusion that grows over these of JAX's primitives, which need have no candidate."""

    def register(f: Fusion) -> Fusion:
        for name in names:
            _AT_PRIMITIVE[name].append(f)
        return f

    return register


def layer_at(op: str, *names: str) -> Callable[[Layer], Layer]:
    """For a layer that has one of these primitives. Layers are tried in the order of their ops."""

    def register(f: Layer) -> Layer:
        LAYERS.append((op, names, f))
        return f

    return register


class Candidates:
    """Those for each node, the best first. One with several results is filed under its last.

    Direct calls may fuse, unless they have a policy of their own.
    """

    def __init__(self, graph: Graph, policy: Policy) -> None:
        self.graph, self._policy = graph, policy
        self.at: dict[Node, list[Candidate]] = defaultdict(list)
        self.misses: dict[Node, tuple[str, Miss]] = {}  # With the name of our op.
        self.claimed: set[Node] = set()  # What one layer has taken, and others must leave.
        self._by_source: dict[Node, Candidate] = {}
        for pattern in sorted(PATTERNS, key=lambda pattern: (pattern.phase, pattern.name)):
            if not graph.names.isdisjoint(pattern.needs):
                with sparing(f"the pattern {pattern.name}", "what it would find"):
                    self._match(pattern)
        for node in graph.nodes:
            if node.name and node.eqn and node.eqn.primitive in OPS:
                self._add_direct(node, node.eqn)
            fusions = (FUSIONS if self.at.get(node) else []) + _AT_PRIMITIVE.get(node.name, [])
            if fusions:
                self._fuse(node, dict.fromkeys(fusions))
        for op, names, layer in sorted(LAYERS, key=lambda entry: entry[0]):
            for node in () if graph.names.isdisjoint(names) else graph.nodes:
                if node.name in names and node.readers:
                    with sparing(f"the pattern {layer.__name__}", f"a {node.name}"):
                        self._add_layer(op, node, layer(self, node))

    def op_at(self, node: Node, *primitives: Primitive) -> Applied | None:
        """The best of a node's candidates with one result, if it is one of these ops."""
        best = self.best(node)
        return best.op if best and best.primitive in primitives else None

    def best(self, node: Node) -> Candidate | None:
        for candidate in self.at.get(node, ()):
            if len(candidate.results) == 1:
                return candidate
        return None

    def behind(self, view: View, reader: Iterable[Node]) -> Candidate | None:
        """The candidate that gives these elements, if only the nodes of `reader` read them."""
        source = view.node.source
        return self._by_source.get(source) if set(source.readers).issubset(reader) else None

    def pair(self, node: Node, *primitives: Primitive) -> tuple[Applied, Applied, Any] | None:
        """One of these ops, whose result only another at this node reads. Last, their nodes."""
        outer, nodes = self.op_at(node, *primitives), self.nodes_at(node)
        inner = outer and self.behind(outer.operands[0], nodes)
        if not outer or not inner or not inner.op or inner.op.primitive not in primitives:
            return None
        fits = inner.op.results[0].shape == outer.operands[0].shape
        return (inner.op, outer, nodes | inner.nodes) if fits else None

    def nodes_at(self, node: Node) -> frozenset[Node]:
        return best.nodes if (best := self.best(node)) else frozenset()

    def sources_at(self, node: Node) -> set[Node]:
        return {x.node.source for x in best.inputs} if (best := self.best(node)) else set()

    def _match(self, pattern: Pattern) -> None:
        by_root = defaultdict(list)
        for example, loose in _spellings(pattern, jax.enable_x64.value):
            if loose.names <= self.graph.names:
                by_root[loose.last].append((example, loose))
        # Backward, so that a forward pass may share its intermediates with its own gradients.
        gradients, claimed = set[Node](), set[Node]()
        for node in reversed(self.graph.nodes):
            spellings = by_root.get(node.name, ())
            is_root = spellings and (node.name == "reshape" or not node.is_view)
            found: Candidate | Miss | None = pattern.misses.get(node.name)
            if (
                is_root
                and node not in claimed
                and (self._policy != "auto" or pattern.may_pay(node))
            ):
                with sparing(f"the pattern {pattern.name}", f"a {node.name}"):
                    found = self._first(pattern, spellings, node, gradients)
            if isinstance(found, Candidate):
                claimed.update(found.results)
            elif found and (name := pattern.needs.get(node.name)):
                self.misses[node] = name, found

    def _first(
        self, pattern: Pattern, spellings: Iterable[Any], node: Node, gradients: set[Node]
    ) -> Candidate | Miss | None:
        """That of the first spelling that fits, or else why the plainest does not."""
        miss = None
        for example, loose in spellings:
            found: Any = match.find(pattern, example, loose, node, gradients)
            if isinstance(found, match.Found):
                found = self._add(Candidate.from_match(pattern, found))
            if isinstance(found, Candidate):
                gradients.update(found.nodes if loose.wrt is not None else ())
                return found
            miss = found or miss
        return miss

    def _add(self, candidate: Candidate) -> Candidate | Miss:
        if isinstance(miss := candidate.ours, Miss):
            return miss
        self.at[candidate.root].append(candidate)
        return candidate

    def _add_layer(self, op: str, node: Node, found: list[Candidate] | Miss | None) -> None:
        if isinstance(found, Miss):
            self.misses[node] = op, found
            return
        for candidate in found or ():
            if isinstance(miss := candidate.ours, Miss):
                self.misses[node] = op, miss
            elif candidate.is_closed:
                self.at[candidate.root].insert(0, candidate)

    def _add_direct(self, node: Node, eqn: JaxprEqn) -> None:
        if len(eqn.outvars) == 1 and is_open(eqn.params["implementation"], self._policy):
            op = Applied(eqn.primitive, eqn.params["spec"], (*node.operands,), (View.of(node),))
            self._add(dataclasses.replace(Candidate.of(op, [node, node.source]), is_direct=True))

    def _fuse(self, node: Node, fusions: Iterable[Fusion]) -> None:
        """One with a single result takes the place of the candidate that it grew from."""
        for fuse in fusions:
            with sparing(f"the fusion {fuse.__name__}", f"a {node.name}"):
                fused = fuse(self, node)
                if fused and not isinstance(fused.ours, Miss):
                    self.at[node][: len(fused.results) == 1] = [fused]
        if best := self.best(node):
            self._by_source[node.source] = best


@functools.cache
def _spellings(pattern: Pattern, x64: bool) -> list[tuple[Example, Template]]:
    """The largest first."""
    pairs: list[Any] = [
        (e, template(pattern, e.spec, types_of(e), e.wrt)) for e in pattern.examples
    ]
    return sorted(pairs, key=lambda pair: -pair[1].size)


_reported: set[str] = set()


@contextlib.contextmanager
def sparing(culprit: str, spared: str) -> Iterator[None]:
    """A fault of ours must not stop a program that would run without us."""
    try:
        yield
    except Exception as error:
        if culprit not in _reported:
            message = f"{culprit} failed with {error!r}, so {spared} is left as it is"
            warnings.warn(f"jaxgrad: {message}. Please report this.", RuntimeWarning, stacklevel=1)
            _reported.add(culprit)
