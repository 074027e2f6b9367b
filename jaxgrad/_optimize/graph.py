"""An index of one jaxpr, and the ops that patterns offer in place of its equations."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.core import Atom
from jax.dtypes import float0
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from jaxgrad._base.tracing import type_of
from jaxgrad._core import sharding

Shape = tuple[int, ...]

# Ops that leave a uniform array uniform.
_SPREADS = frozenset(
    {"broadcast_in_dim", "convert_element_type", "pvary", "reshape", "reshard", "squeeze"}
)


class View(NamedTuple):
    """The elements of `atom`, in the shape in which an op reads or writes them."""

    atom: Any
    shape: Shape
    # Whether nothing else reads them, so that their producer may be fused into this reader.
    exclusive: bool = False

    @classmethod
    def of(cls, atom: Any) -> "View":
        return cls(atom, atom.aval.shape)

    def reshaped(self, shape: Sequence[int]) -> "View":
        return View(self.atom, tuple(shape), self.exclusive)


@dataclass(frozen=True, slots=True, eq=False)
class Offer:
    """One of our primitives, as another way to compute some of a jaxpr's variables."""

    primitive: Primitive
    spec: Any
    operands: tuple[View, ...]
    results: tuple[View, ...]
    # The ops that this one does side by side, of which one may pay where the whole does not.
    parts: tuple["Offer", ...] = ()

    def is_like(self, other: "Offer | None") -> bool:
        fields = operator.attrgetter("primitive", "spec", "operands", "results")
        return other is not None and fields(self) == fields(other)


class Restatement(NamedTuple):
    """`f(choice, *operands)` in the place of one equation, where that takes more than one op.

    It is taken if one of our ops in it gets a kernel. If it has none, it is a way of writing that
    XLA:CPU runs faster. `f` is hashable, so that like equations are traced once.
    """

    f: Callable[..., Any]
    operands: tuple[Any, ...]


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, n in enumerate(shape) if n != 1]


def without_units(shape: Sequence[int]) -> list[int]:
    return [n for n in shape if n != 1]


def only_changes_unit_axes(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name not in ("broadcast_in_dim", "reduce_sum", "reshape", "squeeze") or reorders(eqn):
        return False
    before, after = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    return _layout(before) == _layout(after) and not sharding.has_pending_reduction(after)


def _layout(aval: Any) -> list[tuple[int, Any]]:
    partitions = sharding.partitions(aval)
    return [(aval.shape[axis], partitions[axis]) for axis in long_axes(aval.shape)]


def reorders(eqn: JaxprEqn) -> bool:
    """Whether a reshape or a broadcast also transposes."""
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is not None
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    return axes != sorted(axes)


class Graph:
    """Answers each question about a variable in constant time.

    The equations never change. An offer only gives a variable a second definition, so one that is
    turned down leaves the program as it was.
    """

    def __init__(self, jaxpr: Jaxpr, backward: bool = False) -> None:
        self.jaxpr, self._backward = jaxpr, backward
        self.eqns: list[JaxprEqn] = jaxpr.eqns
        self.offers: dict[Var, Offer] = {}
        self.positions = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        reads = (*(x for eqn in self.eqns for x in eqn.invars), *jaxpr.outvars)
        self.uses = Counter(x for x in reads if isinstance(x, Var))
        self.readers: dict[Var, list[JaxprEqn]] = defaultdict(list)
        for eqn in self.eqns:
            for x in eqn.invars:
                if isinstance(x, Var):
                    self.readers[x].append(eqn)
        self._views: dict[Var, View] = {}
        self._origins: dict[Var, tuple[Atom, tuple[Any, ...]]] = {}
        for eqn in self.eqns:
            if only_changes_unit_axes(eqn):
                source, (var,) = self.view(eqn.invars[0]), eqn.outvars
                exclusive = source.exclusive and self.uses[var] == 1
                self._views[var] = View(source.atom, type_of(var).shape, exclusive)
            if eqn.primitive.name in _SPREADS:
                origin, dtypes = self.origin(eqn.invars[0])
                dtype = type_of(eqn.outvars[0]).dtype
                self._origins[eqn.outvars[0]] = origin, dtypes + (dtype,) * (dtype not in dtypes)

    def view(self, atom: Atom) -> View:
        """`atom` as a view of the array that it was before unit axes came or went."""
        if isinstance(atom, Literal):
            return View.of(atom)
        return self._views.get(atom) or View(atom, type_of(atom).shape, self.uses[atom] == 1)

    def origin(self, atom: Any) -> tuple[Atom, tuple[Any, ...]]:
        """What `atom` was broadcast, reshaped and cast from, and the dtypes on the way."""
        known = self._origins.get(atom) if isinstance(atom, Var) else None
        return known or (atom, (atom.aval.dtype,))

    def constant(self, atom: Any) -> Any:
        """The real number in every element of `atom`, or None if there is no such constant."""
        origin, dtypes = self.origin(atom)
        if (
            not isinstance(origin, Literal)
            or np.ndim(origin.val)
            or type_of(origin).dtype == float0
        ):
            return None
        value = np.asarray(origin.val).item()
        exact = value.imag == 0 and all(_holds(dtype, value.real) for dtype in dtypes)
        return value.real if exact else None

    def is_backward(self, eqn: JaxprEqn) -> bool:
        """Whether transposition made this equation, or one around it. No value depends on this."""
        return self._backward or self.was_transposed(eqn)

    @staticmethod
    def was_transposed(eqn: JaxprEqn) -> bool:
        return "transpose(" in str(eqn.source_info.name_stack)

    def position(self, atom: Atom) -> int:
        """The index of the equation that defines `atom`, or -1."""
        return self.positions.get(atom, -1) if isinstance(atom, Var) else -1

    def producer(self, atom: Atom, name: str | None = None) -> JaxprEqn | None:
        """The equation that defines `atom`, provided that its primitive has this name."""
        position = self.position(atom)
        if position < 0 or name not in (None, self.eqns[position].primitive.name):
            return None
        return self.eqns[position]

    def private_producer(self, atom: Atom, name: str) -> JaxprEqn | None:
        """As `producer`, provided that `atom` has one use."""
        has_one_use = isinstance(atom, Var) and self.uses[atom] == 1
        return self.producer(atom, name) if has_one_use else None

    def fusible_eqn(self, view: View, name: str) -> JaxprEqn | None:
        """As `producer`, for an intermediate that has no other use."""
        return self.producer(view.atom, name) if view.exclusive else None

    def fusible_offer(self, view: View, *primitives: Primitive) -> Offer | None:
        """The op offered for an intermediate that has no other use."""
        op = self.offers.get(view.atom) if view.exclusive else None
        return op if op and op.primitive in primitives and len(op.results) == 1 else None

    def offer_at(self, eqn: JaxprEqn, *primitives: Primitive) -> Offer | None:
        """The op that an earlier pattern offered for this equation."""
        op = self.offers.get(eqn.outvars[0]) if eqn.outvars else None
        return op if op and op.primitive in primitives else None

    def offer(self, op: Offer) -> None:
        for result in op.results:
            self.offers[result.atom] = op


def _holds(dtype: Any, value: float) -> bool:
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype).item() == value
