"""Works out an array that a program computes from nothing but literals."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxgrad._base.tracing import type_of
from jaxgrad._rewrite.canonical import Node

# A constant is the same on every device, so it is worked out on one, with no mesh.
_PLACES = frozenset({"pvary", "reshard", "sharding_constraint"})
_PLACED = ("out_sharding", "sharding")


class Recipe:
    """The equations behind a node that `is_fixed`. Two are equal if they have the same steps."""

    def __init__(self, node: Node) -> None:
        eqns, pending = dict[int, Any](), [node]
        while pending:
            if (step := pending.pop()).eqn and step.position not in eqns:
                eqns[step.position] = step.eqn
                pending += step.given
        self._eqns, self._var = [eqns[position] for position in sorted(eqns)], node.atom
        self.names = {eqn.primitive.name for eqn in self._eqns}
        numbers = {x: i for i, x in enumerate(x for eqn in self._eqns for x in eqn.outvars)}

        def name(x: Any) -> Any:
            return (
                (repr(np.asarray(x.val).item()), x.aval) if isinstance(x, Literal) else numbers[x]
            )

        steps = ((e.primitive, *e.params.items(), *map(name, e.invars)) for e in self._eqns)
        self._steps = (*steps, name(node.atom))

    def __hash__(self) -> int:
        return hash(self._steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._steps == other._steps

    def evaluate(self) -> np.ndarray:
        """By XLA, which rounds as it would have in the program. NumPy's division differs."""
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with jax.core.eval_context(), jax.set_mesh(None), no_mesh:
            return jax.device_get(jax.jit(lambda: self._replay()).lower().compile()())

    def _replay(self) -> jax.Array:
        known: dict[Var, Any] = {}
        for eqn in self._eqns:
            results = [
                known[x] if isinstance(x, Var) else np.asarray(x.val, type_of(x).dtype)
                for x in eqn.invars
            ]
            if eqn.primitive.name not in _PLACES:
                params = {k: None if k in _PLACED else v for k, v in eqn.params.items()}
                found = eqn.primitive.bind(*results, **params)
                results = found if eqn.primitive.multiple_results else [found]
            known.update(zip(eqn.outvars, results, strict=True))
        return known[self._var]
