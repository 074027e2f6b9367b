"""Works out an array that a program computes from nothing but literals."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxgrad._base.tracing import type_of
from jaxgrad._rewrite.canonical import Node

# A constant is the same on every device, so it is worked out on one, with no mesh.
_PLACES = frozenset({"pvary", "reshard", "sharding_constraint"})
_PLACED = ("out_sharding", "sharding")


_FOLDED: dict[str, Any] = {
    **dict.fromkeys(
        ("broadcast_in_dim", "convert_element_type", "stop_gradient", *_PLACES), lambda x: x
    ),
    **{
        name: getattr(operator, name)
        for name in ("add", "eq", "ge", "gt", "le", "lt", "mul", "neg")
    },
    "div": operator.truediv,
    "pow": operator.pow,
    "rsqrt": lambda x: x**-0.5,
    "sqrt": np.sqrt,
    "sub": operator.sub,
}


def uniform(node: Node, depth: int = 8) -> Any:
    """The float in each of its elements, if a few scalar ops give that. Booleans are 0 and 1."""
    node = node.source
    if node.constant is not None or not node.is_fixed or not depth:
        return node.constant
    if isinstance(node.atom, Literal):
        return float(node.atom.val) if node.dtype == bool else None
    f = _FOLDED.get(node.name)
    f = (lambda x: x ** node.params["y"]) if node.name == "integer_pow" else f
    if not f or not (node.dtype == bool or jnp.issubdtype(node.dtype, jnp.floating)):
        return None
    if None in (given := [uniform(x, depth - 1) for x in node.given]):
        return None
    with np.errstate(all="ignore"):
        return float(np.asarray(f(*map(np.float64, given))).astype(node.dtype))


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
