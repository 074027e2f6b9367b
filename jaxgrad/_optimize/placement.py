"""Decides which offers to take: those that `decide` would give a kernel where they stand.

An offer that is taken is still `"auto"`. So it is decided once more when the whole program is
lowered, by which time more may be known of its neighbours.
"""

from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from jaxgrad._base.config import Choice, is_auto
from jaxgrad._base.tracing import type_of
from jaxgrad._core.decision import STREAMED, Route, Site, decide, is_exposed, is_streamed, possible
from jaxgrad._core.neighbours import Neighbours, Place
from jaxgrad._core.op import OPS, Op, Spec
from jaxgrad._core.preference import Use
from jaxgrad._core.survey import Survey
from jaxgrad._optimize.emit import operand_types, restated
from jaxgrad._optimize.graph import Offer, Restatement


@dataclass(frozen=True)
class Placement:
    survey: Survey
    site: Site
    choice: Choice
    may_be_differentiated: bool

    def taken(self, offers: list[Offer]) -> list[Offer]:
        if self.choice == "kernel":
            return list(filter(operand_types, offers))
        singles = [
            part for offer in offers for part in offer.parts or [offer] if operand_types(part)
        ]
        anchors = {offer: None for offer in singles if OPS[offer.primitive].anchors(offer.spec)}
        if not is_auto(self.choice):  # Where a kernel nearly always wins, so does the XLA version.
            return list(anchors)

        taken = dict.fromkeys(filter(self._pays, anchors))
        for offer in taken:
            self.survey.anchor(*_atoms(offer))
        taken |= {offer: None for offer in singles if offer not in anchors and self._pays(offer)}
        for offer in offers:
            if offer.parts and operand_types(offer) and self._pays_whole(offer):
                taken[offer] = None
                for part in offer.parts:
                    taken.pop(part, None)
        return list(taken)

    def takes(self, restatement: Restatement, at: JaxprEqn) -> bool:
        """Where a kernel wins by much, so does the XLA version, so the choice makes no odds."""
        call = restated(restatement, "auto", at)
        if call is None:
            return False
        ours = own_equations(call)
        if not ours:
            return self.site.platform == "cpu"

        def pays(eqn: JaxprEqn) -> bool:
            op, spec = OPS[eqn.primitive], eqn.params["spec"]
            route = self.route_within(restatement, at, eqn)
            beats_jax = self.site.platform == "cpu" and op.beats_jax(spec)
            return _is_ours(op, spec, route) or (beats_jax and route.reason != STREAMED)

        return any(map(pays, ours))

    def route_within(self, restatement: Restatement, at: JaxprEqn, eqn: JaxprEqn) -> Route:
        """That of one of our ops in a restatement."""
        op, spec, types = OPS[eqn.primitive], eqn.params["spec"], [type_of(x) for x in eqn.invars]
        if self.choice == "kernel":
            call = possible(op, spec, types, "auto", self.site)
            return Route(call) if isinstance(call, str) else Route("it was asked for", call)
        outer = self.survey.neighbours(restatement.operands, at.outvars)
        if is_streamed(op, spec, self.site, outer):
            return Route(STREAMED)
        places = (Place.FUSABLE,) * len(types), outer.results * len(eqn.outvars)
        neighbours = Neighbours(*places, written_back=False, in_loop=outer.in_loop)
        return decide(op, spec, types, self._auto, self.site, neighbours)

    def route(self, offer: Offer) -> Route:
        """That of an offer that can stand in."""
        op, types = OPS[offer.primitive], operand_types(offer) or []
        neighbours = self.survey.neighbours(*_atoms(offer))
        return decide(op, offer.spec, types, self._auto, self.site, neighbours)

    @property
    def _auto(self) -> Choice:
        return self.choice if is_auto(self.choice) else "auto"

    def _pays(self, offer: Offer) -> bool:
        if offer.spec.is_identity:
            return True
        op, neighbours = OPS[offer.primitive], self.survey.neighbours(*_atoms(offer))
        if is_streamed(op, offer.spec, self.site, neighbours):
            return False
        if _is_ours(op, offer.spec, self.route(offer)) or is_exposed(op, self.site, neighbours):
            return True
        for_later = self.may_be_differentiated and self.site.platform == "cpu"
        return for_later and op.gains_backward(_use(offer, neighbours))

    def _pays_whole(self, offer: Offer) -> bool:
        route, neighbours = self.route(offer), self.survey.neighbours(*_atoms(offer))
        return route.call is not None and (
            route.basis == "measurement" or _use(offer, neighbours).is_free
        )


def own_equations(call: JaxprEqn) -> list[JaxprEqn]:
    """Our ops in what `restated` gives."""
    return [eqn for eqn in call.params["jaxpr"].eqns if eqn.primitive in OPS]


def _is_ours(op: Op, spec: Spec, route: Route) -> bool:
    """It is our XLA version that was measured to beat a kernel, and JAX's own may be far slower."""
    return route.call is not None or (route.basis == "measurement" and op.anchors(spec))


def _atoms(offer: Offer) -> list[list]:
    return [[view.atom for view in side] for side in (offer.operands, offer.results)]


def _use(offer: Offer, neighbours: Neighbours) -> Use:
    call = OPS[offer.primitive].kernel(offer.spec, *operand_types(offer) or [])
    return Use(offer.spec, call, neighbours)
