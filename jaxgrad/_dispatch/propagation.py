"""Predicts which axes XLA will shard under automatic partitioning, from the program's arguments.

It answers one question: is an op's leading axis the only one that is sharded, as in data
parallelism? Wherever it is unsure the answer is no, so a kernel never has an operand gathered.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgrad._base.tracing import is_static_array, parts_of_scan
from jaxgrad._core.op import OPS
from jaxgrad._dispatch.rewritten import rewritten_p

# An array's sharded axes, or None if they are not known.
Axes: TypeAlias = frozenset[int] | None

_REPLICATED, _LEADING = frozenset[int](), frozenset({0})

_CALLS = frozenset({"closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"})
_REDUCTIONS = frozenset(
    {"argmax", "argmin", *(f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum"))}
)


def split_by_batch(jaxpr: Jaxpr, inputs: Sequence[Any], outputs: Sequence[Any]) -> set[JaxprEqn]:
    """The equations of ours that are sharded so. The sequences hold shardings, or None."""
    walk = _Walk()
    given = walk.declared(inputs[len(inputs) - len(jaxpr.invars) :], jaxpr.invars)
    walk.declared(outputs, jaxpr.outvars)
    walk.through(jaxpr, given)
    # XLA also propagates backward, so any other axis that is sharded somewhere may reach any op.
    return {eqn for eqn, is_split in walk.found.items() if is_split and not walk.shards_others}


class _Walk:
    def __init__(self) -> None:
        self.found: dict[JaxprEqn, bool] = {}
        self.shards_others = False

    def declared(self, shardings: Sequence[Any], atoms: Sequence[Any]) -> list[Axes]:
        found: list[Axes] = []
        for sharding, x in zip(shardings, atoms, strict=True):
            axes = _REPLICATED
            if isinstance(sharding, jax.sharding.Sharding) and is_static_array(x.aval):
                # Every axis divides evenly once it is this much longer.
                whole = [n * sharding.num_devices for n in x.aval.shape]
                shard = sharding.shard_shape(tuple(whole))
                axes = frozenset(axis for axis, n in enumerate(whole) if shard[axis] != n)
            self.shards_others |= not axes <= _LEADING
            found.append(axes)
        return found

    def through(self, jaxpr: Jaxpr, inputs: Sequence[Axes]) -> list[Axes]:
        known: dict[Var, Axes] = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Axes]:
            return [known.get(x, _REPLICATED) if isinstance(x, Var) else _REPLICATED for x in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._step(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _step(self, eqn: JaxprEqn, operands: list[Axes]) -> list[Axes]:
        name, params = eqn.primitive.name, eqn.params
        if op := OPS.get(eqn.primitive):
            is_split = _union(operands) == _LEADING and not params["spec"].mixes(0)
            self.found[eqn] = self.found.get(eqn, True) and is_split
            operands = operands[: op.arity]
        if eqn.primitive is rewritten_p:
            inside = _Walk()
            results = inside.through(params["ours"].jaxpr, operands)
            is_split = _union(operands) in (_REPLICATED, _LEADING) and all(inside.found.values())
            self.found[eqn] = self.found.get(eqn, True) and is_split
            # Where ours would gather, the program's own equations run.
            is_known = is_split and None not in results
            return results if is_known else _Walk().through(params["fallback"].original, operands)
        if name == "sharding_constraint":
            return self.declared([params["sharding"]], eqn.outvars)
        if name == "jit":
            self.declared(params["in_shardings"], eqn.invars)
            self.declared(params["out_shardings"], eqn.outvars)

        bodies = list(jaxprs_in_params(params))
        if name in _CALLS:
            return self.through(bodies[0], operands)
        if name == "cond":
            branches = [self.through(body, operands[1:]) for body in bodies]
            return list(map(_union, zip(*branches, strict=True)))
        if name == "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = self._loop(
                params["body_jaxpr"].jaxpr, operands[first:second], operands[second:]
            )
            self.through(params["cond_jaxpr"].jaxpr, [*operands[:first], *carry])
            return carry
        if name == "scan":
            return self._scan(eqn, bodies[0], operands)
        if all(axes == _REPLICATED for axes in operands) and name != "shard_map":
            return [_REPLICATED] * len(eqn.outvars)
        if None in operands or name == "shard_map":
            return [None] * len(eqn.outvars)
        return [_moved(eqn, operands, var.aval) for var in eqn.outvars]

    def _scan(self, eqn: JaxprEqn, body: Jaxpr, operands: list[Axes]) -> list[Axes]:
        start, carried = parts_of_scan(eqn, body)
        whole = start + carried
        slices = [_shifted(axes, -1) for axes in operands[whole:]]
        results = self._loop(body, operands[:start], operands[start:whole], slices)
        return [*results[:carried], *(_shifted(axes, 1) for axes in results[carried:])]

    def _loop(
        self, body: Jaxpr, constants: list[Axes], carry: list[Axes], slices: Sequence[Axes] = ()
    ) -> list[Axes]:
        """Goes round until the carry settles. Only the last round's ops count."""
        before = dict(self.found)
        while True:
            results = self.through(body, [*constants, *carry, *slices])
            joined = [_union(pair) for pair in zip(carry, results, strict=False)]
            if joined == carry:
                return [*carry, *results[len(carry) :]]
            carry, self.found = joined, dict(before)


def _union(several: Iterable[Axes]) -> Axes:
    known: list[Any] = list(several)
    return None if None in known else _REPLICATED.union(*known)


def _shifted(axes: Axes, step: int) -> Axes:
    if axes is None or min(axes, default=1) + step < 0:
        return None
    return frozenset(axis + step for axis in axes)


def _moved(eqn: Any, operands: list[Any], result: Any) -> Axes:
    """The result's axes, for operands of which some are sharded."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [getattr(x.aval, "shape", ()) for x in eqn.invars]
    # For each operand, where each of its axes goes. "sum" stands for one that is summed over.
    maps: list[dict[int, Any]]
    if name == "transpose":
        maps = [{axis: i for i, axis in enumerate(params["permutation"])}]
    elif name == "broadcast_in_dim":
        maps = [dict(enumerate(params["broadcast_dimensions"]))]
    elif name in _REDUCTIONS or name == "squeeze":
        dropped = params["dimensions" if name == "squeeze" else "axes"]
        return frozenset(a - sum(d < a for d in dropped) for a in operands[0] - set(dropped))
    elif name == "reshape":
        maps = [{} if params["dimensions"] else _reshaped(shapes[0], result.shape)]
    elif name == "dot_general":
        maps = _product(params["dimension_numbers"], shapes)
    elif name == "conv_general_dilated":
        x, w, y = params["dimension_numbers"]
        maps = [{x[0]: y[0], x[1]: "sum"}, {w[1]: "sum"}]
    elif name == "gather":
        window, _, _, own, shared = params["dimension_numbers"]
        places = [axis for axis in range(result.ndim) if axis not in window]
        maps = [{a: places[b] for a, b in zip(own, shared, strict=True)}, dict(enumerate(places))]
    elif name.startswith("scatter"):
        window, _, _, own, shared = params["dimension_numbers"]
        batch = {0: 0} if tuple(own[:1]) == tuple(shared[:1]) == (0,) and 0 not in window else {}
        maps = [batch] * 3
    else:  # Any other op leaves its axes where they are. One of ours may sum over some.
        gone = "sum" if eqn.primitive in OPS else None
        full = getattr(result, "shape", ())
        maps = [
            {a: a if n == full[a] else gone for a, n in enumerate(shape)}
            if len(shape) == len(full)
            else {}
            for shape in shapes
        ]
    moved = [{own.get(a) for a in axes} for own, axes in zip(maps, operands, strict=False)]
    # Where only one factor is sharded along a sum, XLA may shard the other to match.
    is_lopsided = eqn.primitive not in OPS and sum("sum" in own for own in moved) == 1
    found: set[Any] = set().union(*moved)
    return None if None in found or is_lopsided else frozenset(found - {"sum"})


def _reshaped(before: Sequence[int], after: Sequence[int]) -> dict[int, int]:
    """An axis keeps its shards if it stays whole, or becomes the outer part of a longer one."""
    starts = {math.prod(after[:axis]): axis for axis, n in enumerate(after) if n != 1}
    places = {axis: starts.get(math.prod(before[:axis])) for axis in range(len(before))}
    return {a: b for a, b in places.items() if b is not None and after[b] % max(before[a], 1) == 0}


def _product(numbers: Any, shapes: Sequence[Any]) -> list[dict[int, Any]]:
    summed, batch = numbers
    maps, start = [], len(batch[0])
    for own, shared, shape in zip(summed, batch, shapes, strict=True):
        free = [axis for axis in range(len(shape)) if axis not in (*own, *shared)]
        places = {axis: i for i, axis in (*enumerate(shared), *enumerate(free, start))}
        maps.append({**places, **dict.fromkeys(own, "sum")})
        start += len(free)
    return maps
