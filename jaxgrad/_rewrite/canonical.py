"""The normal form of a jaxpr, in which the usual spellings of one computation are equal.

Reshapes and repeated subexpressions are seen through, and unit axes do not count. A broadcast into
an elementwise op is part of that op. A chain of `add_any` is one sum.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgrad._base.tracing import is_static_array
from jaxgrad._core import sharding
from jaxgrad.ops import in_jax

Shape = tuple[int, ...]

COMMUTATIVE = frozenset({"add", "add_any", "and", "eq", "max", "min", "mul", "ne", "or"})
ELEMENTWISE = COMMUTATIVE | {
    *("conj", "convert_element_type", "div", "exp", "ge", "gt", "integer_pow", "le", "log", "lt"),
    *("logistic", "neg", "pow", "pvary", "rsqrt", "select_n", "sqrt", "square", "stop_gradient"),
    "sub",
}
# The parameter that lists axes of the operand.
_AXES = {
    "reduce_max": "axes",
    "reduce_sum": "axes",
    "rev": "dimensions",
    "transpose": "permutation",
}
# These leave a uniform array uniform.
_SPREADS = frozenset({"broadcast_in_dim", "convert_element_type", "pvary", "reshard"})
# Equal operands need not give these equal results.
_IMPURE = frozenset({"axis_index", "platform_index", "rng_uniform"})
# These hold no jaxpr, or one that their name tells.
_WITHOUT_BODY = ELEMENTWISE | _SPREADS | {*_AXES, "reshape", "scatter", "scatter-add"}
# These say nothing about values, or for a scatter's combiner, nothing that its name does not.
_HINTS = frozenset(
    {"indices_are_sorted", "unique_indices", "update_jaxpr"}
    | {"out_sharding", "sharding", "weak_type"}
)
_MOST_TERMS = 6  # A longer sum stays a chain, since its terms are tried in every order.
_MOST_TWINS = 8  # Only so many equations with equal operands are compared, as slices of one array.


@dataclass(slots=True, eq=False, repr=False)  # A repr would spell out the whole graph.
class Node:
    """One value of the jaxpr. It has no name if it is an input, or closed to patterns."""

    atom: Any
    eqn: JaxprEqn | None = None
    position: int = -1  # That of its equation.
    name: str = ""
    given: Sequence["Node"] = ()  # The operands of its equation.
    operands: Sequence["View"] = ()  # The same in normal form.
    source: "Node" = field(init=False)  # The first with the same elements in the same order.
    is_view: bool = False  # Whether it has those of its first operand.
    readers: list["Node"] = field(default_factory=list)  # Only a source has any, or is one.
    constant: Any = None  # The number in every element, if there is one.
    is_fixed: bool = False  # Whether it is computed from nothing but scalar literals.
    is_mask: bool = False  # Whether it was cast from booleans.
    shape: Shape = field(init=False)
    params: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.source, self.params = self, self.eqn.params if self.eqn else {}
        self.shape = getattr(self.atom and self.atom.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return self.atom.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reads(self, i: int) -> Shape:
        """The shape of an operand, without the axes that make no difference."""
        shape = self.operands[i].shape
        if self.name in ELEMENTWISE or self.name == "broadcast_in_dim":
            return tuple([m for m, n in zip(shape, self.shape, strict=True) if n != 1])
        return without_units(shape) if self.name in (*_AXES, "reduce_window_sum") else shape

    def form(self) -> dict[str, Any]:
        """Two nodes of one name and form compute the same from operands that they read alike."""
        form = {key: value for key, value in self.params.items() if key not in _HINTS}
        if self.name == "broadcast_in_dim":
            form = form if reorders(self.name, self.params) else {}
        elif key := _AXES.get(self.name):
            long = long_axes(self.operands[0].shape)
            axes = [long.index(axis) for axis in form[key] if axis in long]
            form[key] = axes if self.name == "transpose" else sorted(axes)
        elif self.name == "reduce_window_sum":
            ends = zip(self.operands[0].shape, self.shape, form["window_dimensions"], strict=True)
            kept = [i for i, sizes in enumerate(ends) if max(sizes) > 1 or any(form["padding"][i])]
            form["operand"] = self.operands[0].shape
            form = {key: [values[i] for i in kept] for key, values in form.items()}
        elif self.name == "custom_jvp_call":  # As `jax.nn.softmax` is, on newer JAX.
            rule = form["jvp_jaxpr_fun"].debug_info.func_src_info
            form |= {"call_jaxpr": str(form["call_jaxpr"]), "jvp_jaxpr_fun": rule}
        elif self.name == "slice":
            form["strides"] = form["strides"] or (1,) * len(self.shape)
        elif self.name == "gather" and form["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
            del form["fill_value"]
        index = self.eqn.outvars.index(self.atom) if self.eqn else 0
        return form | {"shape": without_units(self.shape), "dtype": self.dtype, "result": index}


class View(NamedTuple):
    """The elements of a node, in the shape in which an op reads or writes them."""

    node: Node
    shape: Shape

    @classmethod
    def of(cls, node: Node) -> "View":
        return cls(node, node.shape)

    def reshaped(self, shape: Sequence[int]) -> "View":
        return View(self.node, tuple(shape))

    def nearest(self) -> Node:
        """The earliest of the reshapes behind it that differs only by unit axes, if one does."""
        found, node, wanted = self.node, self.node, without_units(self.shape)
        while node.is_view:
            node = node.operands[0].node
            found = node if without_units(node.shape) == wanted else found
        return found


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, n in enumerate(shape) if n != 1]


def without_units(shape: Sequence[int]) -> Shape:
    return tuple([n for n in shape if n != 1] if 1 in shape else shape)


class Graph:
    """The nodes of a flat jaxpr, in the order of its equations. It takes linear time."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr, self.nodes = jaxpr, list[Node]()
        self.of = {var: Node(var) for var in (*jaxpr.constvars, *jaxpr.invars)}
        reads = (*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars)
        self._uses = Counter(x for x in reads if isinstance(x, Var))
        self._earlier: dict[Any, list[Node]] = {}
        self._twins: dict[Node, list[Node]] = {}
        for position, eqn in enumerate(jaxpr.eqns):
            operands = list(map(self._node, eqn.invars))
            for var in eqn.outvars:
                self.of[var] = node = Node(var, eqn, position, given=operands)
                self.nodes.append(node)
                node.operands = [View(x, x.shape) for x in operands]
                if _is_open(eqn):
                    self._normalise(node, eqn)
        effects = (x for eqn in jaxpr.eqns if not eqn.outvars for x in eqn.invars)
        self.outputs = list(map(self._node, (*jaxpr.outvars, *effects)))
        outside = Node(None)
        for node in self.outputs:
            node.source.readers.append(outside)
        for node in reversed(self.nodes):
            for x in node.operands if node.readers or not node.name else ():
                x.node.source.readers.append(node)
        self.names = {node.name for node in self.nodes}

    def before(self, node: Node, count: int) -> list[Node]:
        """The results of so many equations before it, the nearest first."""
        eqns = self.jaxpr.eqns[max(node.position - count, 0) : node.position]
        return [self.of[var] for eqn in reversed(eqns) for var in eqn.outvars]

    def twins_of(self, source: Node) -> list[Node]:
        """The node, and the later ones that compute it again."""
        return [source, *self._twins.get(source, ())]

    def _node(self, atom: Any) -> Node:
        if not isinstance(atom, Literal):
            return self.of[atom]
        node = Node(atom, is_fixed=not np.ndim(atom.val))
        if node.is_fixed and jnp.issubdtype(node.dtype, jnp.number):
            node.constant = _cast(np.asarray(atom.val), node.dtype)
        return node

    def _normalise(self, node: Node, eqn: JaxprEqn) -> None:
        node.name = name = eqn.primitive.name
        given = node.given
        is_pure = name not in _IMPURE and (
            name in _WITHOUT_BODY or not any(jaxprs_in_params(eqn.params))
        )
        node.is_fixed = is_pure and all(x.is_fixed for x in given)
        node.is_view = _keeps_elements(node)
        if node.is_view or name in _SPREADS:
            node.is_mask = given[0].is_mask or given[0].dtype == bool
            node.constant = _cast(given[0].constant, node.dtype)
        if node.is_view:
            node.source = given[0].source
            return
        if name == "broadcast_in_dim":
            sizes = dict(zip(eqn.params["broadcast_dimensions"], given[0].shape, strict=True))
            node.operands = [View(given[0], tuple(sizes.get(a, 1) for a in range(len(node.shape))))]
        elif name in ELEMENTWISE:
            terms = (self._terms(x) if name == "add_any" else [x] for x in node.operands)
            node.operands = [_unbroadcast(x, node.shape) for some in terms for x in some]
        if is_pure and len(eqn.outvars) == 1:
            read = (
                (x.source if x.constant is None else repr(x.constant), x.atom.aval) for x in given
            )
            earlier = self._earlier.setdefault((name, node.atom.aval, *read), [])
            node.source = next((twin for twin in earlier if twin.params == node.params), node)
            earlier += [node] * (node.source is node and len(earlier) < _MOST_TWINS)
            if node.source is not node:
                self._twins.setdefault(node.source, []).append(node)

    def _terms(self, x: View) -> Sequence[View]:
        is_inner = x.node.name == "add_any" and self._uses[x.node.atom] == 1
        return x.node.operands if is_inner and len(x.node.operands) < _MOST_TERMS - 1 else [x]


def _is_open(eqn: JaxprEqn) -> bool:
    """Not what a call of jaxgrad with `implementation="xla"` has traced, which stays as it is."""
    is_asked_for = any(scope.name == in_jax.SCOPE for scope in eqn.source_info.name_stack.stack)
    types = (x.aval for x in (*eqn.invars, *eqn.outvars))
    return not (is_asked_for or eqn.effects) and all(map(_is_plain_array, types))


@functools.lru_cache(maxsize=1024)
def _is_plain_array(aval: Any) -> bool:
    return is_static_array(aval) and aval.size > 0 and not sharding.has_pending_reduction(aval)


def reorders(name: str, params: dict[str, Any]) -> bool:
    """Whether a reshape or a broadcast also transposes."""
    if name == "reshape":
        return params["dimensions"] is not None
    axes = list(params.get("broadcast_dimensions", ()))
    return axes != sorted(axes)


def _keeps_elements(node: Node) -> bool:
    if node.name in ("broadcast_in_dim", "reduce_sum", "reshape", "squeeze"):
        is_as_large = node.size == node.operands[0].node.size
        return is_as_large and not reorders(node.name, node.params)
    if node.name == "transpose":
        order = node.form()["permutation"]
        return order == sorted(order)
    if node.name == "div":
        x, y = node.operands
        return y.node.constant == 1 and x.shape == node.shape and node.dtype.kind != "c"
    return False


def _unbroadcast(x: View, shape: Shape) -> View:
    """An operand of an elementwise op of this shape, at its rank and from before any broadcast."""
    node = x.node.source
    is_spread = node.name == "broadcast_in_dim" and not reorders(node.name, node.params)
    if not is_spread or without_units(node.shape) != without_units(x.shape):
        return x.reshaped(x.shape or (1,) * len(shape))
    sizes = iter(node.reads(0))
    small = tuple(1 if n == 1 else next(sizes) for n in x.shape)
    return _unbroadcast(View(node.operands[0].node, small), shape)


def _cast(value: Any, dtype: Any) -> Any:
    """None unless NumPy is sure to cast it as XLA does."""
    if value is None or not jnp.issubdtype(dtype, jnp.number) or np.imag(value):
        return None
    with np.errstate(all="ignore"):
        cast = np.asarray(np.real(value)).astype(dtype).item().real
    return cast if jnp.issubdtype(dtype, jnp.inexact) or cast == value else None
