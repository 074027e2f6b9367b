"""Decides which offers to take, from where XLA would keep their arrays.

A custom call is a fusion barrier: its operands and results are written to memory. That is free
where they would be anyway, and a loss where XLA would have fused them away.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from jaxgrad._config import Choice
from jaxgrad._optimize.expansions import EXPANSIONS, REDUCTIONS
from jaxgrad._optimize.flips import FLIPS
from jaxgrad._optimize.graph import Graph, Op, View, only_changes_unit_axes, reorders
from jaxgrad._optimize.pools import POOLS
from jaxgrad._primitive import RULES
from jaxgrad.ops.product import multiply_grad_p, multiply_p
from jaxgrad.ops.ragged import ragged_repeat_grad_p, ragged_repeat_p

# An array this many times smaller than an op's largest costs little to write to memory.
_MINOR = 4

# XLA:CPU hands a real sum of this many terms to a library, which reads them from memory.
_LARGE_SUM = 2**16

# XLA's own versions of these are so much slower that no fusion makes up for it.
_SLOW_IN_XLA = (*POOLS, ragged_repeat_p, ragged_repeat_grad_p)

# Primitives that read their operands from memory and write their results to it.
_UNFUSED = frozenset(
    """
    dot_general ragged_dot_general conv_general_dilated fft sort top_k
    cholesky eig eigh lu qr svd triangular_solve custom_linear_solve
    ffi_call pallas_call pure_callback io_callback optimization_barrier scan while cond
    all_gather all_to_all ppermute psum psum_invariant reduce_scatter
    """.split()  # noqa: SIM905
)

# Calls that XLA inlines. Their bodies' inputs and outputs are those of the equation.
INLINED_BY_XLA = frozenset({"jit", "closed_call", "remat2", "shard_map"})


class Boundary(NamedTuple):
    """What is known of a jaxpr's inputs and outputs, where XLA will inline it."""

    stored_inputs: tuple[bool, ...]
    stored_outputs: tuple[bool, ...]
    updating_outputs: tuple[bool, ...]


class Placement:
    """`boundary` is None for a program or a loop's body, whose inputs and outputs are in memory."""

    def __init__(self, graph: Graph, boundary: Boundary | None, default: Choice) -> None:
        self._graph, self._default = graph, default
        jaxpr = graph.jaxpr
        inputs, outputs, updating = jaxpr.invars, jaxpr.outvars, []
        if boundary:
            inputs = _chosen(inputs, boundary.stored_inputs)
            updating = _chosen(outputs, boundary.updating_outputs)
            outputs = _chosen(outputs, boundary.stored_outputs)
        self._buffers = _buffers(graph.eqns)
        self._stored = set(map(self._buffer, _variables((*jaxpr.constvars, *inputs, *outputs))))
        for eqn in graph.eqns:
            self._stored.update(map(self._buffer, _variables(_stored_by(graph, eqn))))
        self._updating = _feeding_updates(graph.eqns, updating)

    def choice(self, op: Op) -> Choice | None:
        """The implementation for `op`, or None to leave its equations to XLA."""
        if op.primitive in FLIPS and op.results[0].atom in self._updating:
            # XLA:CPU can fuse a reversal into an in-place update of the array that it is reading.
            return "kernel" if self._default == "kernel" else "alone"
        if self._default == "kernel":
            return "kernel"
        if self._default == "xla":
            return "xla" if op.primitive in POOLS else None
        if _always_pays(self._graph, op) or self._is_in_memory(op):
            return "alone"
        # "auto" leaves these to XLA too, but a `jax.grad` around `optimize` then gets the kernel.
        is_forward = not self._graph.is_backward(self._graph.equation_of(op))
        return "auto" if is_forward and _transposes_to_sum(op) else None

    def boundary(self, eqn: JaxprEqn) -> Boundary | None:
        """The boundary of the jaxprs inside this equation."""
        if eqn.primitive.name not in INLINED_BY_XLA:
            return None
        return Boundary(
            tuple(map(self._is_stored, eqn.invars)),
            tuple(map(self._is_stored, eqn.outvars)),
            tuple(var in self._updating for var in eqn.outvars),
        )

    def _is_in_memory(self, op: Op) -> bool:
        views = op.operands + op.results
        largest = max(map(_size, views))
        return all(self._is_stored(v.atom) or _size(v) * _MINOR <= largest for v in views)

    def _is_stored(self, atom: Any) -> bool:
        return not isinstance(atom, Var) or self._buffer(atom) in self._stored

    def _buffer(self, var: Var) -> Var:
        return self._buffers.get(var, var)


def _always_pays(graph: Graph, op: Op) -> bool:
    """Whether the kernel wins even where its arrays must be written to memory for it."""
    if op.primitive in _SLOW_IN_XLA:
        return True
    sums = op.primitive in REDUCTIONS or (
        op.primitive is multiply_grad_p and all(any(term.summed) for term in op.spec.terms)
    )
    # The gradient of a sum in the forward pass is a broadcast, which XLA would fuse away.
    return sums and _is_large_and_real(op) and graph.is_backward(graph.equation_of(op))


def _transposes_to_sum(op: Op) -> bool:
    if op.primitive is not multiply_p and op.primitive not in EXPANSIONS:
        return False
    spread = (x.atom for x in op.operands if _size(x) < _size(op.results[0]))
    return _is_large_and_real(op) and any(isinstance(atom, Var) for atom in spread)


def _is_large_and_real(op: Op) -> bool:
    largest = max(map(_size, op.operands + op.results))
    return largest >= _LARGE_SUM and jnp.issubdtype(op.operands[0].atom.aval.dtype, jnp.floating)


def _size(view: View) -> int:
    return math.prod(view.shape)


def _chosen(atoms: Iterable[Any], flags: Iterable[bool]) -> list[Any]:
    return [atom for atom, flag in zip(atoms, flags, strict=True) if flag]


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _buffers(eqns: list[JaxprEqn]) -> dict[Var, Var]:
    """For each variable that only renames another's memory, that other one."""
    buffers: dict[Var, Var] = {}
    for eqn in eqns:
        name = eqn.primitive.name
        renames = name in ("name", "pvary", "reshape", "stop_gradient") and not reorders(eqn)
        if (renames or only_changes_unit_axes(eqn)) and isinstance(eqn.invars[0], Var):
            buffers[eqn.outvars[0]] = buffers.get(eqn.invars[0], eqn.invars[0])
    return buffers


def _stored_by(graph: Graph, eqn: JaxprEqn) -> list[Any]:
    """The arrays that this equation keeps in memory, whatever becomes of its neighbours."""
    is_kernel = eqn.primitive in RULES and eqn.params["implementation"] == "kernel"
    if is_kernel or eqn.primitive.name in _UNFUSED:
        return [*eqn.invars, *eqn.outvars]
    op = graph.ops.get(eqn.outvars[0]) if eqn.outvars else None
    certain = [part for part in op.parts or [op] if _always_pays(graph, part)] if op else []
    return [view.atom for part in certain for view in part.operands + part.results]


def _updates_in_place(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return (
        name in ("addupdate", "dynamic_update_slice", "swap")
        or name.startswith("scatter")
        or (
            name not in _UNFUSED
            and any(any(map(_updates_in_place, body.eqns)) for body in jaxprs_in_params(eqn.params))
        )
    )


def _feeding_updates(eqns: list[JaxprEqn], outputs: list[Any]) -> set[Var]:
    """The variables that XLA could fuse into a slice update, given the outputs that it could."""
    feeding = set(_variables(outputs))
    for eqn in reversed(eqns):
        passes_on = eqn.primitive.name not in _UNFUSED and not feeding.isdisjoint(eqn.outvars)
        if passes_on or _updates_in_place(eqn):
            feeding.update(_variables(eqn.invars))
    return feeding
