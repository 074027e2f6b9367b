"""Predicts which arrays XLA keeps in memory, and which it may fuse into a slice update."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgrad._optimize.graph import only_changes_unit_axes, reorders
from jaxgrad._primitive import RULES

# Calls that XLA inlines. Their bodies' inputs and outputs are those of the equation.
INLINED_BY_XLA = frozenset({"closed_call", "jit", "remat2", "shard_map"})

# Primitives that read their operands from memory and write their results to it. Any other is
# taken to fuse, which errs toward leaving the program alone.
_UNFUSED = frozenset(
    {"conv_general_dilated", "dot_general", "ragged_dot_general", "fft", "sort", "top_k"}
    | {"cholesky", "custom_linear_solve", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"}
    | {"ffi_call", "io_callback", "pallas_call", "pure_callback"}
    | {"cond", "optimization_barrier", "scan", "while"}
    | {"all_gather", "all_to_all", "ppermute", "psum", "psum_invariant", "reduce_scatter"}
)

_RENAMES = frozenset({"name", "pvary", "reshape", "stop_gradient"})


class Boundary(NamedTuple):
    """What is known of a jaxpr's inputs and outputs, where XLA will inline it."""

    stored_inputs: tuple[bool, ...]
    stored_outputs: tuple[bool, ...]
    updating_outputs: tuple[bool, ...]


class Memory:
    """`boundary` is None for a program or a loop's body, whose inputs and outputs are in memory."""

    def __init__(self, jaxpr: Jaxpr, boundary: Boundary | None) -> None:
        inputs: Iterable[Any] = jaxpr.invars
        outputs: Iterable[Any] = jaxpr.outvars
        updating: Iterable[Any] = ()
        if boundary:
            inputs = compress(inputs, boundary.stored_inputs)
            updating = compress(outputs, boundary.updating_outputs)
            outputs = compress(outputs, boundary.stored_outputs)
        self._buffers = _buffers(jaxpr.eqns)
        self._updating = _feeding_updates(jaxpr.eqns, updating)
        self._stored: set[Var] = set()
        self.store((*jaxpr.constvars, *inputs, *outputs))
        self._written: set[Var] = set()
        for eqn in filter(_is_unfused, jaxpr.eqns):
            self.store((*eqn.invars, *eqn.outvars))
            self._written.update(eqn.outvars)

    def store(self, atoms: Iterable[Any]) -> None:
        self._stored.update(self._buffers.get(var, var) for var in _variables(atoms))

    def is_stored(self, atom: Any) -> bool:
        return not isinstance(atom, Var) or self._buffers.get(atom, atom) in self._stored

    def is_unfused_result(self, atom: Any) -> bool:
        return isinstance(atom, Var) and self._buffers.get(atom, atom) in self._written

    def feeds_update(self, var: Var) -> bool:
        return var in self._updating

    def boundary(self, eqn: JaxprEqn) -> Boundary | None:
        """The boundary of the jaxprs inside this equation."""
        if eqn.primitive.name not in INLINED_BY_XLA:
            return None
        return Boundary(
            tuple(map(self.is_stored, eqn.invars)),
            tuple(map(self.is_stored, eqn.outvars)),
            tuple(map(self.feeds_update, eqn.outvars)),
        )


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _is_unfused(eqn: JaxprEqn) -> bool:
    if eqn.primitive in RULES:
        return eqn.params["implementation"] == "kernel"
    return eqn.primitive.name in _UNFUSED


def _buffers(eqns: Sequence[JaxprEqn]) -> dict[Var, Var]:
    """For each variable that only renames another's memory, that other one."""
    buffers: dict[Var, Var] = {}
    for eqn in eqns:
        renames = eqn.primitive.name in _RENAMES and not reorders(eqn)
        if (renames or only_changes_unit_axes(eqn)) and isinstance(eqn.invars[0], Var):
            buffers[eqn.outvars[0]] = buffers.get(eqn.invars[0], eqn.invars[0])
    return buffers


def _updates_in_place(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in ("addupdate", "dynamic_update_slice", "swap") or name.startswith("scatter"):
        return True
    bodies = () if name in _UNFUSED else jaxprs_in_params(eqn.params)
    return any(_updates_in_place(inner) for body in bodies for inner in body.eqns)


def _feeding_updates(eqns: Sequence[JaxprEqn], outputs: Iterable[Any]) -> set[Var]:
    """The variables that XLA could fuse into a slice update, given the outputs that it could."""
    feeding = set(_variables(outputs))
    for eqn in reversed(eqns):
        passes_on = not feeding.isdisjoint(eqn.outvars) and not _is_unfused(eqn)
        if passes_on or _updates_in_place(eqn):
            feeding.update(_variables(eqn.invars))
    return feeding
