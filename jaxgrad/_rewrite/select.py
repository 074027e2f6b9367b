"""Takes, of the candidates that overlap, the largest that `decide` has a use for."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxgrad._base.config import Policy, is_auto
from jaxgrad._core.neighbours import Neighbours
from jaxgrad._core.rules import Use
from jaxgrad._core.site import Site
from jaxgrad._dispatch import decision, rewritten
from jaxgrad._dispatch.decision import Route
from jaxgrad._dispatch.survey import Survey
from jaxgrad._rewrite import emit
from jaxgrad._rewrite.candidate import Candidate
from jaxgrad._rewrite.canonical import Node
from jaxgrad._rewrite.find import Candidates


class Verdict(NamedTuple):
    is_taken: bool
    routes: tuple[Route, ...] = ()
    neighbours: Any = None


@dataclass
class Selection:
    survey: Survey
    platform: str
    policy: Policy
    is_final: bool

    def __post_init__(self) -> None:
        self.verdicts: dict[Candidate, Verdict] = {}
        self._decide = functools.cache(self._decided)  # Like layers have like neighbours.

    def anchor(self, found: Candidates) -> None:
        """Decides those that do not mind their neighbours, whose arrays the rest may count on."""
        for candidate in list(self._taken(found, lambda candidate: _anchors(candidate.ours))):
            self.survey.anchor(*_atoms(candidate))

    def taken(self, found: Candidates) -> Iterator[Candidate]:
        return self._taken(found, lambda candidate: True)

    def settled(self, candidate: Candidate) -> rewritten.Settled | None:
        _, routes, neighbours = self.verdicts[candidate]
        is_settled = self.is_final and (is_auto(self.policy) or self.policy == "kernel")
        return rewritten.Settled(routes, neighbours) if is_settled else None

    def _taken(self, found: Candidates, among: Callable[[Candidate], bool]) -> Iterator[Candidate]:
        """From the last equation back, so that what a candidate makes needless is passed over."""
        needed, replaced = set(found.graph.outputs), set[Node]()
        for node in reversed(found.graph.nodes):
            if node in replaced or (node not in needed and node.name):
                continue
            for candidate in found.at.get(node, ()):
                is_open = replaced.isdisjoint(candidate.results) and not candidate.is_direct
                if is_open and among(candidate) and self._verdict(candidate, found).is_taken:
                    replaced.update(candidate.results)
                    needed.update(candidate.operands)
                    yield candidate
                    break
            else:
                needed.update(node.given)

    def _verdict(self, candidate: Candidate, found: Candidates) -> Verdict:
        if candidate not in self.verdicts:
            outer = self.survey.neighbours(*_atoms(candidate))
            fits = emit.place_of(candidate, found.graph) is not None
            self.verdicts[candidate] = (
                self._decide(candidate.ours, outer) if fits else Verdict(False)
            )
        return self.verdicts[candidate]

    def _decided(self, ours: Any, outer: Neighbours) -> Verdict:
        site, calls = Site.expected(self.platform, ours.in_avals), rewritten.calls_in(ours)
        policy = self.policy if is_auto(self.policy) else "auto"

        def possible(call: rewritten.Call) -> Any:
            return decision.possible(call.op, call.eqn.params["spec"], call.types, "auto", site)

        if self.policy == "kernel" and not any(isinstance(possible(call), str) for call in calls):
            policy = "kernel"
        routes = rewritten.routes_of(ours, policy, site, outer)
        is_taken = rewritten.pays(routes, site)
        if not is_auto(self.policy) and policy != "kernel":
            # Where a kernel nearly always wins, so does the XLA version.
            is_taken &= self.policy != "kernel" and (_anchors(ours) or not calls)
        elif not (is_taken or self.is_final) and site.platform == "cpu":
            # It runs as written, unless the program is differentiated first.
            is_taken = any(
                route.basis
                and call.op.gains_backward(
                    Use(call.eqn.params["spec"], possible(call), call.among(outer))
                )
                for call, route in zip(calls, routes, strict=True)
            )
        return Verdict(is_taken, routes, outer)


def _anchors(ours: Any) -> bool:
    calls = rewritten.calls_in(ours)
    return any(call.op.anchors(call.eqn.params["spec"]) for call in calls)


def _atoms(candidate: Candidate) -> list[list[Any]]:
    return [[node.atom for node in side] for side in (candidate.operands, candidate.results)]
