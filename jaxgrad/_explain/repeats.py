"""Finds the equations that repeat an earlier one, since XLA runs those only once.

The rewrite's gradients repeat their forward calls, and a report must not count them twice.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgrad._base.tracing import type_of


class Values:
    """Names each variable by how it was computed, so that equal values share a name."""

    def __init__(self) -> None:
        self._names: dict[Any, Hashable] = {}
        self._computed: dict[Hashable, object] = {}

    def _name(self, x: Any) -> Hashable:
        return repr(x.val) if isinstance(x, Literal) else self._names.setdefault(x, object())

    def add(self, eqn: JaxprEqn) -> bool:
        """Names its results, and says whether no earlier equation computed them."""
        if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
            self._names[eqn.outvars[0]] = self._name(eqn.invars[0])
            return True
        operands = ((self._name(x), getattr(type_of(x), "shape", None)) for x in eqn.invars)
        key = object() if eqn.effects else (eqn.primitive, *eqn.params.items(), *operands)
        is_new = key not in self._computed
        name = self._computed.setdefault(key, object())
        self._names.update((y, (name, i)) for i, y in enumerate(eqn.outvars))
        return is_new

    @contextmanager
    def inlined(self, call: JaxprEqn, body: Jaxpr) -> Iterator[None]:
        self._names.update(zip(body.invars, map(self._name, call.invars), strict=True))
        yield
        self._names.update(zip(call.outvars, map(self._name, body.outvars), strict=True))
