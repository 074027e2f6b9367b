"""Takes out of a scan the matrix products that its carry does not wait for.

A product of an input and a weight is done for all steps before the loop. One that only goes to the
stacked results is done after it, and so is a weight's gradient, which the loop only adds up. Each
is then one large product in place of many small ones. The weights of the products that stay are
laid out once, before the loop, in the way that is quickest to multiply by.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgrad._base.tracing import is_static_array, parts_of_scan, type_of, without_dead_code
from jaxgrad._core.op import replaced
from jaxgrad._rewrite.candidate import traced_in
from jaxgrad._rewrite.inline import Level

# These only move elements, so they may as well come after a sum over the steps.
_MOVES = frozenset(
    {"broadcast_in_dim", "concatenate", "reshape", "slice", "split", "squeeze", "transpose"}
)
_CHEAP = _MOVES | {"add", "convert_element_type", "mul"}
_SUMS = frozenset({"add", "add_any"})
_LEAST_STEPS = 4
# XLA compiles a loop of smaller products whole, and one with more rows runs well as it is.
_LEAST_WEIGHTS, _MOST_ROWS = 1024, 256
# With up to this many rows, a product is equally quick for either layout of its weights.
_FEW_ROWS = 4


def hoisted(scan: JaxprEqn) -> Jaxpr | None:
    """What stands for the equation, if anything is worth moving."""
    if scan.primitive.name != "scan" or scan.effects or scan.params["length"] < _LEAST_STEPS:
        return None
    types = list(map(type_of, (*scan.invars, *scan.outvars)))
    if not all(is_static_array(t) and t.sharding.mesh.empty for t in types):
        return None
    loop = _Loop(scan)
    if scan.params["jaxpr"].consts or not loop.plan():
        return None
    traced = traced_in(scan.ctx, loop.run, list(map(type_of, scan.invars)))
    is_alike = not traced.consts and list(traced.out_avals) == types[len(scan.invars) :]
    return without_dead_code(traced.jaxpr) if is_alike else None


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def _bytes(atoms: Iterable[Any]) -> int:
    return sum(type_of(x).size * type_of(x).dtype.itemsize for x in set(_variables(atoms)))


def _pays(dot: JaxprEqn, weights: Any) -> bool:
    (summed, _), _ = dot.params["dimension_numbers"]
    work = type_of(dot.outvars[0]).size * math.prod(type_of(dot.invars[0]).shape[a] for a in summed)
    return (size := type_of(weights).size) >= _LEAST_WEIGHTS and work <= _MOST_ROWS * size


def _has_weights(dot: JaxprEqn, among: set[Var]) -> bool:
    weights = [x for x in _variables(dot.invars) if x in among]
    return len(weights) == 1 and len(_variables(dot.invars)) == 2 and _pays(dot, weights[0])


class _Loop:
    def __init__(self, scan: JaxprEqn) -> None:
        self.scan, self.body = scan, Level(scan.params["jaxpr"].jaxpr).flat
        first, count = parts_of_scan(scan, self.body)
        inputs, outputs = self.body.invars, self.body.outvars
        self.constants, self.xs = inputs[:first], inputs[first + count :]
        self.carries = dict(zip(inputs[first : first + count], outputs, strict=False))
        self.ys = outputs[count:]
        self.makers = {x: eqn for eqn in self.body.eqns for x in eqn.outvars}
        self.readers: dict[Var, list[JaxprEqn | None]] = defaultdict(list)  # None is an output.
        for reader, atoms in (*((eqn, eqn.invars) for eqn in self.body.eqns), (None, outputs)):
            for x in _variables(atoms):
                self.readers[x].append(reader)
        # What is the same in every step, and what is known for every step beforehand.
        self.fixed, self.known = set(self.constants), {*self.constants, *self.xs}
        for eqn in self.body.eqns:
            for some in (self.fixed, self.known) if eqn.primitive.name in _CHEAP else ():
                some.update(eqn.outvars if some.issuperset(_variables(eqn.invars)) else ())

    # ---- What to move

    def plan(self) -> bool:
        """It stacks no more than the loop does already, so `jax.checkpoint` keeps its effect."""
        room = _bytes((*self.xs, *self.ys))
        dots = [eqn for eqn in self.body.eqns if eqn.primitive.name == "dot_general"]
        early = [
            e
            for e in dots
            if _has_weights(e, self.fixed) and self.known.issuperset(_variables(e.invars))
        ]
        self.early = [eqn.outvars[0] for eqn in early]
        if (needed := self._cost(x for e in early for x in (*e.invars, *e.outvars))) > room:
            self.early, needed = [], 0

        self.totals = {carry: term for carry in self.carries if (term := self._term_of(carry))}
        self.summed = {dot for term in self.totals.values() for dot in self._dots_behind(term)}
        behind = {y: self._dots_behind(y) for y in _variables(self.ys) if self.readers[y] == [None]}
        # From 0.12.2 on, JAX gives a gradient's loop a copy of transposed weights for each step.
        weighted = {e for e in dots if _has_weights(e, self.fixed) or _has_weights(e, self.known)}
        weighted -= {*early}
        self.late = {y: own for y, own in behind.items() if own and weighted.issuperset(own)}
        after = [e for e in dots if e in self.summed or any(e in own for own in self.late.values())]
        operands = dict.fromkeys(x for eqn in after for x in _variables(eqn.invars))
        if needed + self._cost(operands) > room or not self._are_apart():
            self.totals, self.late, self.summed, operands = {}, {}, set(), {}
        self.stacked = [x for x in operands if x not in self.known]
        room -= needed + self._cost(operands)

        staying = set(self._between(self._kept() + self.stacked, self.early))
        self.turned = [e for e in dots if e in staying and self._is_better_turned(e)]
        weights = (x for eqn in self.turned for x in eqn.invars if x in self.fixed)
        if _bytes(weights) > room * self.scan.params["length"]:
            self.turned = []
        return bool(self.early or operands or self.turned)

    def _is_better_turned(self, dot: JaxprEqn) -> bool:
        """Whether its weights are a matrix that is stored as (out, in)."""
        if not _has_weights(dot, self.fixed):
            return False
        side, (summed, batch) = dot.invars[1] in self.fixed, dot.params["dimension_numbers"]
        shape = type_of(dot.invars[side]).shape
        is_plain = len(shape) == 2 and tuple(summed[side]) == (1,) and not batch[side]
        return is_plain and type_of(dot.outvars[0]).size > _FEW_ROWS * shape[0]

    def _cost(self, atoms: Iterable[Any]) -> int:
        return _bytes({*_variables(atoms)} - self.fixed - {*self.xs, *_variables(self.ys)})

    def _term_of(self, carry: Var) -> Var | None:
        """What each step adds to a carry that the loop does nothing else with."""
        total, readers = self.carries[carry], self.readers[carry]
        eqn = readers[0] if len(readers) == 1 else None
        if not eqn or eqn.primitive.name not in _SUMS or eqn.outvars[0] is not total:
            return None
        [term] = (x for x in eqn.invars if x is not carry)
        if not isinstance(term, Var) or self.readers[eqn.outvars[0]] != [None]:
            return None
        dots = self._dots_behind(term)
        vary = all(
            len({*_variables(d.invars)} - self.fixed) == 2 and _pays(d, d.outvars[0]) for d in dots
        )
        return term if dots and vary else None

    def _dots_behind(self, x: Any) -> list[JaxprEqn]:
        """The products that it is a sum or a rearrangement of, if it is nothing else."""
        eqn = self.makers.get(x) if isinstance(x, Var) else None
        if eqn and eqn.primitive.name == "dot_general":
            return [eqn]
        if not eqn or eqn.primitive.name not in _MOVES | _SUMS:
            return []
        parts = [self._dots_behind(y) for y in eqn.invars]
        return [dot for part in parts for dot in part] if all(parts) else []

    def _are_apart(self) -> bool:
        """Whether the loop itself would need none of the products that come after it."""
        moved = self.summed.union(*self.late.values())
        kept = self._kept() + [x for eqn in moved for x in eqn.invars]
        return moved.isdisjoint(self._between(kept, ()))

    def _kept(self) -> list[Any]:
        """The results that the loop still gives."""
        carried = [out for carry, out in self.carries.items() if carry not in self.totals]
        return carried + [y for y in _variables(self.ys) if y not in self.late]

    def _between(self, results: Iterable[Any], given: Iterable[Var]) -> list[JaxprEqn]:
        needed, stops, eqns = set(_variables(results)), set(given), []
        for eqn in reversed(self.body.eqns):
            if needed.intersection(eqn.outvars) - stops:
                needed.update(_variables(eqn.invars))
                eqns.append(eqn)
        return eqns[::-1]

    # ---- The new loop

    def _evaluate(
        self, results: Sequence[Any], given: dict[Var, Any], instead: Any = None
    ) -> list[Any]:
        """`instead` maps some equations to others."""
        eqns = [(instead or {}).get(eqn, eqn) for eqn in self._between(results, given)]
        info = self.body.debug_info._replace(arg_names=None, result_paths=None)
        part = self.body.replace(invars=[*given], outvars=[*results], eqns=eqns, debug_info=info)
        return jax.core.eval_jaxpr(part, (), *given.values())

    def _with_turned_weights(self, constants: dict[Var, Any]) -> tuple[Any, dict[Var, Any]]:
        """The products that take the place of `turned`, and the values of their new operands."""
        instead, values = {}, {}
        for dot in self.turned:
            side, (summed, batch) = dot.invars[1] in self.fixed, dot.params["dimension_numbers"]
            weights = self._evaluate([dot.invars[side]], constants)[0].T
            values[own := Var(jax.typeof(weights))] = weights
            numbers = replaced(tuple(summed), side, (0,)), batch
            instead[dot] = dot.replace(
                invars=list(replaced(tuple(dot.invars), side, own)),
                params=dot.params | {"dimension_numbers": numbers},
            )
        return instead, values

    def run(self, *operands: jax.Array) -> list[Any]:
        given = dict(zip(self.body.invars, operands, strict=True))
        constants = {x: given[x] for x in self.constants}
        params = {name: self.scan.params[name] for name in ("length", "reverse", "unroll")}

        def for_every_step(results: Sequence[Any], stacks: dict[Var, Any]) -> list[Any]:
            def one(*slices: Any) -> list[Any]:
                return self._evaluate(results, constants | dict(zip(stacks, slices, strict=True)))

            return jax.vmap(one, axis_size=params["length"])(*stacks.values()) if results else []

        stacks = {x: given[x] for x in self.xs}
        stacks |= zip(self.early, for_every_step(self.early, stacks), strict=True)
        carried = [carry for carry in self.carries if carry not in self.totals]
        own = [y for y in self.ys if not isinstance(y, Var) or y not in self.late]
        own += [x for x in self.stacked if not any(x is y for y in own)]

        instead, turned = self._with_turned_weights(constants)

        def step(state: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            values = dict(zip((*carried, *stacks), (*state, *slices), strict=True))
            results = [*map(self.carries.get, carried), *own]
            found = self._evaluate(results, constants | turned | values, instead)
            return found[: len(carried)], found[len(carried) :]

        state, outputs = lax.scan(step, [given[x] for x in carried], [*stacks.values()], **params)
        finals = dict(zip(carried, state, strict=True))
        ys = {id(y): stack for y, stack in zip(own, outputs, strict=True)}
        stacks |= {x: ys[id(x)] for x in self.stacked}
        ys |= zip(map(id, self.late), for_every_step([*self.late], stacks), strict=True)

        sums = {}
        for dot in (eqn for eqn in self.body.eqns if eqn in self.summed):
            a, b = for_every_step(dot.invars, stacks)
            summed, batch = (
                [tuple(axis + 1 for axis in side) for side in pair]
                for pair in dot.params["dimension_numbers"]
            )
            numbers = tuple((0, *side) for side in summed), tuple(batch)
            sums[dot.outvars[0]] = dot.primitive.bind(
                a, b, **dot.params | {"dimension_numbers": numbers}
            )
        totals = zip(self.totals, self._evaluate([*self.totals.values()], sums), strict=True)
        finals |= {carry: given[carry] + total for carry, total in totals}
        return [*(finals[carry] for carry in self.carries), *(ys[id(y)] for y in self.ys)]
