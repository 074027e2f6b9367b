"""Finds a pattern at a node: loosely, by its primitives alone, and then exactly.

The loose match gives the pattern something to read its parameters from. Its reference is traced
with those at the real shapes, and that must equal the program in every parameter and constant.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxgrad._rewrite.canonical import COMMUTATIVE, ELEMENTWISE, Node, Shape, View
from jaxgrad._rewrite.pattern import Example, Miss, Pattern, Template, template


@dataclass
class Match:
    """The program's node for each of a template's."""

    template: Template
    result: Node
    bound: dict[Node, View] = field(default_factory=dict)
    others: Sequence[View] = ()  # The terms that the program adds to a gradient.
    example: Any = None  # For a loose match, the spec of the spelling that fits.

    def __contains__(self, name: str) -> bool:
        return name in self.template.names

    def __getitem__(self, name: str) -> Node:
        return self.all(name)[0]

    def all(self, name: str) -> list[Node]:
        """The nodes with this primitive, in the order in which the reference has them."""
        wanted = sorted((x for x in self.bound if x.name == name), key=lambda x: x.position)
        return [self.bound[x].node.source for x in wanted if x.constant is None]

    def operands(self, node: Node) -> list[View]:
        """Those of one of its nodes, in the order in which the reference has them."""
        [want] = (x for x, y in self.bound.items() if x.name and y.node.source is node)
        return [self.bound[x.node.source] for x in want.operands]

    @property
    def is_gradient(self) -> bool:
        return self.template.wrt is not None

    @property
    def inputs(self) -> list[Any]:
        """A view for each that is read, and otherwise None. Any cotangent comes last."""
        return list(map(self.bound.get, self.template.inputs))

    def shape(self, i: int) -> Shape:
        """That of an input, which its gradient has too."""
        is_read = self.inputs[i] and i != self.template.wrt
        return self.inputs[i].shape if is_read else self.result.shape

    @property
    def inside(self) -> list[Node]:
        """Those that would no longer be built."""
        return [self.bound[x].node.source for x in self.template.inside]

    @property
    def nodes(self) -> set[Node]:
        return {y.node.source for x, y in self.bound.items() if x.name} | {self.result}


class Found(NamedTuple):
    """The forward pass, or one or several gradients, with the parameters that were confirmed."""

    spec: Any
    types: list[tuple[Shape, Any]]  # Of the inputs.
    matches: list[Match]


class _Search:
    def __init__(self, want: Template, result: Node, is_exact: bool) -> None:
        self._want, self._result, self._is_exact = want, result, is_exact
        self.difference, self._furthest = "", -1  # What ended the attempt that went furthest.

    def __iter__(self) -> Iterator[Match]:
        start = self._want.root.source, View.of(self._result)
        return self._extend([start], Match(self._want, self._result))

    def _extend(self, pending: list[tuple[Node, View]], match: Match) -> Iterator[Match]:
        while pending:
            want, view = pending.pop()
            have = view.node.source
            while want.name and have.name == "pvary":
                have = (view := have.operands[0]).node.source
            if difference := self._difference(want, have, match):
                return self._fail(difference, match)
            if want in match.bound:
                continue
            match.bound[want] = view
            if not want.name or want.constant is not None:
                continue
            orders = self._orders(want, have)
            if not orders:
                return self._fail("shape", match)
            for order in orders:
                pairs = zip(want.operands, order, strict=True)
                operands = [(x.node.source, have.operands[i]) for x, i in pairs][::-1]
                others = [x for i, x in enumerate(have.operands) if i not in order] or match.others
                if order is orders[-1]:
                    pending, match.others = pending + operands, others
                else:
                    branch = Match(self._want, self._result, dict(match.bound), others)
                    yield from self._extend(pending + operands, branch)
        yield match

    def _fail(self, difference: str, match: Match) -> None:
        if len(match.bound) > self._furthest:
            self.difference, self._furthest = difference, len(match.bound)

    def _difference(self, want: Node, have: Node, match: Match) -> str | None:
        if want.constant is not None:
            is_equal = repr(float(want.constant)) == repr(float(have.constant or 0))
            fits = have.constant is not None and (is_equal or not self._is_exact)
            return None if fits else "constant"
        if want in match.bound:
            return None if match.bound[want].node.source is have else "operand"
        if not want.name:
            return None if want in self._want.inputs else "constant"
        if want.name != have.name:
            return have.name or "operand"
        if not self._is_exact:
            return None
        ours, theirs = want.form(), have.form()
        keys = (key for key in ours | theirs if key not in self._want.ignores)
        return next((k for k in keys if not _are_equal(ours.get(k), theirs.get(k))), None)

    def _orders(self, want: Node, have: Node) -> list[tuple[int, ...]]:
        """Which of the program's operands may stand for each of the template's."""
        count, given = len(want.operands), range(len(have.operands))
        is_open = want.name == "add_any" and want is self._want.root.source
        if len(given) != count and not is_open:
            return []
        orders = (
            [*itertools.permutations(given, count)] if want.name in COMMUTATIVE else [(*given,)]
        )
        if not self._is_exact:
            return orders
        has_shape = (x.node.constant is None or want.name not in ELEMENTWISE for x in want.operands)
        arrays = list(itertools.compress(range(count), has_shape))
        return [o for o in orders if all(want.reads(i) == have.reads(o[i]) for i in arrays)]


def _are_equal(a: Any, b: Any) -> bool:
    """NaN, as a gather's fill, equals itself."""
    return bool(a == b or (a != a and b != b))


def find(
    pattern: Pattern, example: Example, loose: Template, result: Node, gradients: set[Node]
) -> Found | Miss | None:
    """Where nothing fits, why not. Only its own `gradients` may read what it would not build."""
    search, miss = _Search(loose, result, False), None
    for match in search:
        match.example, own = example.spec, match.nodes
        gone = (x for x in match.inside if x.name not in pattern.shares and x is not result.source)
        if not all(reader in own or reader in gradients for x in gone for reader in x.readers):
            miss = Miss("something else reads a value that it would not build")
            continue
        found: Any = pattern.read(match)
        if found and not isinstance(found, Miss):
            found = _confirm(pattern, match, *found)
        if isinstance(found, Found):
            return found
        miss = found or miss
    return miss or pattern.misses.get(search.difference)


def _confirm(pattern: Pattern, loose: Match, spec: Any, *shapes: Shape) -> Found | Miss | None:
    wrt, result = loose.template.wrt, loose.result
    given = loose.inputs[: -1 if loose.is_gradient else None]
    shapes = shapes or tuple(map(loose.shape, range(len(given))))
    dtypes = ((x.node if x else result).dtype for x in given)
    types = [(tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    if not (exact := template(pattern, spec, types, wrt)):
        return pattern.misses.get("reference")
    search = _Search(exact, result, True)
    if not (match := next(filter(_has_its_types, search), None)):
        differs = Miss(f"it differs from what our op computes in its {search.difference}")
        return pattern.misses.get(search.difference, differs)
    matches = [match]
    for other in pattern.together if wrt is not None else ():
        if other != wrt and (sibling := template(pattern, spec, types, other)):
            matches += itertools.islice(_siblings(sibling, matches), 1)
    return Found(spec, types, matches)


def _has_its_types(match: Match) -> bool:
    pairs = zip(match.template.inputs, match.inputs, strict=True)
    return all((x.dtype, x.size) == (y.node.dtype, y.node.size) for x, y in pairs if y)


def _siblings(want: Template, matches: list[Match]) -> Iterator[Match]:
    """Another gradient of the same call, at the end of its template's path from the cotangent."""
    node, reached = want.inputs[-1], {matches[0].inputs[-1].node.source}
    while node is not want.root.source:
        node = node.readers[0]
        reached = {r for x in reached for r in x.readers if r.name == node.name}
    for root in sorted(reached - {m.result.source for m in matches}, key=lambda x: x.position):
        for match in filter(_has_its_types, _Search(want, root, True)):
            pairs = (pair for m in matches for pair in zip(m.inputs, match.inputs, strict=True))
            if all(x.node.source is y.node.source for x, y in pairs if x and y):
                yield match
