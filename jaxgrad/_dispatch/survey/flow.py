"""Follows each array through a program, with every call inlined as XLA will inline it."""

import enum
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgrad._base.tracing import is_static_array, rank_of
from jaxgrad._core.op import OPS, Op
from jaxgrad._dispatch.rewritten import rewritten_p

LOOPS = frozenset({"scan", "while"})
CONTROL_FLOW = LOOPS | {"cond"}
SLICES = frozenset({"slice", "dynamic_slice"})

# Primitives that read their operands from memory and write their results to it. Any other is
# taken to fuse, which errs toward leaving the program alone.
UNFUSED = frozenset(
    {"conv_general_dilated", "dot_general", "ragged_dot_general", "fft", "sort", "top_k"}
    | {"cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"}
    | {"ffi_call", "io_callback", "pallas_call", "pure_callback"}
    | {"all_gather", "all_to_all", "ppermute", "psum", "psum_invariant", "reduce_scatter"}
)
_RENAMES = frozenset({"checked_ids", "name", "pvary", "reshape", "squeeze", "stop_gradient"})
# Primitives whose last operands are, in order, the inputs of their bodies. For any other primitive
# with a body, we assume that any operand may reach any input.
_PAIRED = CONTROL_FLOW | {"shard_map"}
_NO_CALLS = _PAIRED | {"reduce", "reduce_window"}


class Kind(enum.Enum):
    ARGUMENT = enum.auto()
    CONSTANT = enum.auto()
    FUSED = enum.auto()  # The result of an op that XLA may fuse with its neighbours.
    UNFUSED = enum.auto()
    INPUT = enum.auto()  # That of a body, such as a loop's.
    RESULT = enum.auto()  # That of the equation with the body.


class Scope(NamedTuple):
    in_loop: bool = False
    on_shards: bool = False  # Where sizes are not those of the arrays outside.
    on_host: bool = False
    is_rewritten: bool = False


@dataclass(slots=True, eq=False)
class Step:
    """One equation, in one call of its jaxpr."""

    eqn: JaxprEqn
    name: str
    op: Op | None
    operands: Sequence["Array"]
    scope: Scope
    kind: Kind = Kind.FUSED  # That of its results.
    results: Sequence["Array"] = ()

    @property
    def is_paired(self) -> bool:
        return self.name in _PAIRED


@dataclass(slots=True, eq=False)
class Array:
    aval: Any
    size: int | None  # None if it is not known.
    kind: Kind
    step: Any = None
    sources: Sequence["Array"] = ()  # What XLA may compute it from, within one fusion.
    readers: list[Step | None] = field(default_factory=list)  # None for the end of a jaxpr.
    is_handed_on: bool = False  # Whether it is in memory for a caller, a loop or a branch.


class Body(NamedTuple):
    step: Step
    inputs: list[Array]
    arrays: list[Array]  # All that it holds.
    outputs: list[Array]


class Flow:
    """The `arrays`, `steps` and `bodies`, each after those that it depends on."""

    def __init__(self, jaxpr: Jaxpr, variables: Collection[Var]) -> None:
        self.arrays, self.steps, self.bodies = list[Array](), list[Step](), list[Body]()
        # For each variable, one for each call of its jaxpr.
        self.of: dict[Var, list[Array]] = defaultdict(list)
        self.scopes: dict[Var, list[Scope]] = defaultdict(list)
        self.own: dict[JaxprEqn, None] = {}  # Direct calls, and what the rewrite put in.
        self._variables = variables
        self.inputs = [self._new(var, Kind.ARGUMENT) for var in jaxpr.invars]
        self.outputs = self._walk(jaxpr, self.inputs, Scope())
        for array in self.outputs:
            array.readers.append(None)
            array.is_handed_on = True

    def _new(self, atom: Any, kind: Kind, step: Any = None, sources: Sequence[Array] = ()) -> Array:
        size = math.prod(atom.aval.shape) if is_static_array(atom.aval) else None
        self.arrays.append(Array(atom.aval, size, kind, step, sources))
        return self.arrays[-1]

    def _walk(self, jaxpr: Jaxpr, inputs: Sequence[Array], scope: Scope) -> list[Array]:
        here = dict(zip(jaxpr.invars, inputs, strict=True))
        for var in jaxpr.constvars:
            here[var] = self._new(var, Kind.ARGUMENT if var in self._variables else Kind.CONSTANT)

        def read(atoms: Sequence[Any]) -> list[Array]:
            return [here[x] if isinstance(x, Var) else self._new(x, Kind.CONSTANT) for x in atoms]

        for eqn in jaxpr.eqns:
            here.update(zip(eqn.outvars, self._step(eqn, read(eqn.invars), scope), strict=True))
        for var, array in here.items():
            self.of[var].append(array)
            self.scopes[var].append(scope)
        return read(jaxpr.outvars)

    def _step(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> Sequence[Array]:
        name, op = eqn.primitive.name, OPS.get(eqn.primitive)
        if _only_renames(eqn, operands):
            return operands
        if (op or eqn.primitive is rewritten_p) and not scope.is_rewritten:
            self.own[eqn] = None
        if eqn.primitive is rewritten_p:
            scope = scope._replace(is_rewritten=True)
        if eqn.params.get("compute_type") == "device_host":
            scope = scope._replace(on_host=True)

        is_unfused = name in UNFUSED or bool(op and eqn.params["implementation"] == "kernel")
        bodies = [] if is_unfused or name.startswith("scatter") else [*jaxprs_in_params(eqn.params)]
        if len(bodies) == 1 and name not in _NO_CALLS:
            [body] = bodies
            if (len(body.invars), len(body.outvars)) == (len(operands), len(eqn.outvars)):
                return self._walk(body, operands, scope)

        step = Step(eqn, name, op, operands[: op.arity] if op else operands, scope)
        for array in step.operands:
            array.readers.append(step)
        if bodies:
            step.kind, sources = Kind.RESULT, self._enter(step, bodies)
        else:
            step.kind = Kind.UNFUSED if is_unfused else Kind.FUSED
            # XLA turns a matrix product that sums nothing into an elementwise one.
            fuses = not is_unfused or (name == "dot_general" and _contracted(eqn) == 1)
            sources = [list(step.operands) * fuses] * len(eqn.outvars)
        step.results = [
            self._new(y, step.kind, step, own) for y, own in zip(eqn.outvars, sources, strict=True)
        ]
        self.steps.append(step)
        return step.results

    def _enter(self, step: Step, bodies: list[Jaxpr]) -> list[list[Array]]:
        """Gives the sources of each result.

        XLA inlines a loop of one step and a branch that it can foresee, so data flows through.
        """
        eqn, name, operands = step.eqn, step.name, step.operands
        scope = step.scope._replace(
            in_loop=step.scope.in_loop or name in LOOPS,
            on_shards=step.scope.on_shards or name == "shard_map",
        )
        flows: list[list[Array]] = [[] for _ in eqn.outvars]
        for array in operands:
            array.is_handed_on |= name in CONTROL_FLOW
        for body in bodies:
            start, first = len(self.arrays), len(operands) - len(body.invars)
            inputs = [
                self._new(var, Kind.INPUT, step, [operands[i]] if step.is_paired else operands)
                for i, var in enumerate(body.invars, first)
            ]
            outputs = self._walk(body, inputs, scope)
            self.bodies.append(Body(step, inputs, self.arrays[start:], outputs))
            for i, array in enumerate(outputs):
                array.readers.append(None)
                # XLA writes what a scan stacks straight into its place, so that may still fuse.
                is_stacked = name == "scan" and rank_of(body.outvars[i]) != rank_of(eqn.outvars[i])
                array.is_handed_on |= not is_stacked
            for i, flow in enumerate(flows):
                flow += [outputs[i]] if len(outputs) == len(flows) else outputs
        return flows


def _only_renames(eqn: JaxprEqn, operands: Sequence[Array]) -> bool:
    name = eqn.primitive.name
    if name in ("broadcast_in_dim", "reduce_sum"):
        result: Any = eqn.outvars[0].aval
        return is_static_array(result) and result.size == operands[0].size
    return name in _RENAMES and not (name == "reshape" and eqn.params["dimensions"] is not None)


def _contracted(dot: Any) -> int:
    (axes, _), _ = dot.params["dimension_numbers"]
    return math.prod(dot.invars[0].aval.shape[axis] for axis in axes)
