"""Predicts what XLA does with the arrays around an op.

flow.py follows them through the program. Each other file then answers one question about them.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, Var

from jaxgrad._core.neighbours import Neighbours, Place, Summed
from jaxgrad._core.op import OPS
from jaxgrad._dispatch import faults
from jaxgrad._dispatch.survey import masks, pipelines, summed
from jaxgrad._dispatch.survey.flow import Flow
from jaxgrad._dispatch.survey.places import Places
from jaxgrad._dispatch.survey.write_back import WriteBack


class Survey:
    """It takes time linear in the program, with every call inlined.

    `variables` are those of the jaxpr's constants whose values are not known yet. A program
    that `is_part` may be inlined into any other, as an export may.
    """

    def __init__(
        self, jaxpr: Jaxpr, platform: str, variables: Iterable[Var] = (), is_part: bool = False
    ) -> None:
        self._flow = flow = Flow(jaxpr, set(variables))
        self._places = Places(flow, platform)
        self._masks = masks.among(flow)
        self._pipelined = pipelines.among(flow) if platform == "cpu" else set()
        has_faults = platform == "cpu" and not faults.ARE_FIXED
        self._write_back = WriteBack(flow, is_part) if has_faults else None
        self._summed = summed.among(flow, is_part) if has_faults else {}

    def neighbours(self, operands: Sequence[Any], results: Sequence[Var]) -> Neighbours:
        """Those of an op between these atoms of one jaxpr, wherever that is called."""
        places, arrays, scopes = self._places, self._flow.of, self._flow.scopes[results[0]]

        def at(call: int) -> Neighbours:
            given = [arrays[x][call] if isinstance(x, Var) else None for x in operands]
            read, written = list(filter(None, given)), [arrays[var][call] for var in results]
            return Neighbours(
                tuple(places.of_operand(x) if x else Place.CONSTANT for x in given),
                tuple(map(places.of_result, written)),
                bool(self._write_back and self._write_back.is_between(read, written)),
                max(self._summed.get(array, Summed.NEVER) for array in written),
                scopes[call].in_loop,
                scopes[call].on_host,
                not self._masks.isdisjoint(read),
                any(self._pipelined.issuperset(side) for side in (given, written)),
            )

        return functools.reduce(Neighbours.merged, map(at, range(len(scopes))))

    def of_own_ops(self) -> dict[Any, Neighbours]:
        """By equation. JAX copies some while it lowers, so also by (op, spec, *types), or for one
        that the rewrite put in, by its fallback."""
        known: dict[Any, Neighbours] = {}
        for eqn in self._flow.own:
            op, params = OPS.get(eqn.primitive), eqn.params
            read = eqn.invars[: op.arity] if op else eqn.invars
            known[eqn] = found = self.neighbours(read, eqn.outvars)
            key = (op, params["spec"], *(x.aval for x in read)) if op else params["fallback"]
            known[key] = known.get(key, found).merged(found)
        return known

    def anchor(self, operands: Sequence[Any], results: Sequence[Var]) -> None:
        """Notes that a kernel will stand between these atoms."""
        sides = (
            [a for x in side if isinstance(x, Var) for a in self._flow.of[x]]
            for side in (operands, results)
        )
        self._places.anchor(*sides)
