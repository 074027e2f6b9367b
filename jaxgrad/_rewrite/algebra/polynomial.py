"""Exact polynomials in arrays with named axes, and in their sums along those axes.

Like layers give equal polynomials, so every operation is cached.
"""

import functools
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from jaxgrad._rewrite.algebra.axes import Axis, size_of

_cached = functools.lru_cache(maxsize=4096)


class Symbol(NamedTuple):
    name: Any  # For a sum, the axes that it runs along and its monomial.
    axes: frozenset[Axis]
    kind: str = "array"  # Or "sum", "mask" for zeros and ones, or "positive".


Monomial: TypeAlias = frozenset[tuple[Symbol, int]]  # With the power of each.


class Polynomial:
    __slots__ = ("symbols", "terms")

    def __init__(self, terms: Iterable[tuple[Monomial, Fraction]] = ()) -> None:
        totals: dict[Monomial, Fraction] = {}
        for monomial, factor in terms:
            totals[monomial] = totals[monomial] + factor if monomial in totals else factor
        self.terms = frozenset(term for term in totals.items() if term[1])
        self.symbols = frozenset(symbol for monomial, _ in self.terms for symbol, _ in monomial)

    @staticmethod
    @_cached
    def of(value: "Symbol | Fraction | int") -> "Polynomial":
        if isinstance(value, Symbol):
            return Polynomial([(frozenset({(value, 1)}), Fraction(1))])
        return Polynomial([(frozenset(), Fraction(value))])

    @property
    def number(self) -> Fraction | None:
        """Its value, if it is a constant."""
        return None if self.symbols else sum((factor for _, factor in self.terms), Fraction(0))

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Polynomial) and self.terms == other.terms)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return _sum(self, other)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __neg__(self) -> "Polynomial":
        return self * _MINUS_ONE

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return _product(self, other)


ZERO, ONE, _MINUS_ONE = map(Polynomial.of, (0, 1, -1))


@_cached
def _sum(first: Polynomial, second: Polynomial) -> Polynomial:
    return Polynomial((*first.terms, *second.terms))


@_cached
def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    return Polynomial((_times(a, b), x * y) for a, x in first.terms for b, y in second.terms)


def _times(first: Monomial, second: Monomial) -> Monomial:
    powers = dict(first)
    for symbol, power in second:
        powers[symbol] = 1 if symbol.kind == "mask" else powers.get(symbol, 0) + power
    return frozenset(item for item in powers.items() if item[1])


@_cached
def raised(base: Polynomial, exponent: Fraction) -> Polynomial | None:
    """None unless it is a polynomial too, wherever the base is one."""
    if exponent in (1, 2):
        return base * base if exponent == 2 else base
    if len(base.terms) != 1:
        return None
    [(monomial, factor)] = base.terms
    powers = {symbol: power * exponent for symbol, power in monomial}
    if any(symbol.kind != "positive" or power.denominator > 1 for symbol, power in powers.items()):
        return None
    if exponent.denominator > 1 and factor != 1:
        return None
    result = frozenset((symbol, int(power)) for symbol, power in powers.items() if power)
    return Polynomial([(result, factor**exponent.numerator)])


@_cached
def summed(terms: Polynomial, axes: frozenset[Axis], known: Any = ()) -> Polynomial:
    """`known` has pairs of a sum and what it is known to equal."""
    total = ZERO
    for monomial, factor in terms.terms:
        inside = frozenset(item for item in monomial if item[0].axes & axes)
        bound = axes & _axes_of(inside)
        outside = Polynomial([(monomial - inside, factor * size_of(axes - bound))])
        own = Polynomial.of(_sum_of(inside, bound)) if inside else ONE
        total += outside * dict(known).get(own, own)
    return total


def _axes_of(monomial: Monomial) -> frozenset[Axis]:
    return frozenset().union(*(symbol.axes for symbol, _ in monomial))


def _sum_of(monomial: Monomial, bound: frozenset[Axis]) -> Symbol:
    """A sum of a sum is one sum, so that it makes no difference which axis went first."""
    inner = [item for item in monomial if item[0].kind == "sum"]
    if len(inner) == 1 and inner[0][1] == 1:
        (more, body), rest = inner[0][0].name, monomial - {inner[0]}
        if not more & _axes_of(rest):
            monomial, bound = _times(body, rest), bound | more
    return Symbol((bound, monomial), _axes_of(monomial) - bound, "sum")
