"""Rewrites a jaxpr, and those inside its control flow."""

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxgrad._base.config import is_auto, resolve
from jaxgrad._base.tracing import is_static_array, without_dead_code
from jaxgrad._core import plain
from jaxgrad._core.decision import Site
from jaxgrad._core.op import OPS
from jaxgrad._core.primitive import introduce_primitives
from jaxgrad._core.survey import CONTROL_FLOW, Survey
from jaxgrad._native import backends
from jaxgrad._optimize import misses, patterns
from jaxgrad._optimize.emit import emit, restated
from jaxgrad._optimize.graph import Graph, Offer, Restatement, View
from jaxgrad._optimize.inline import Level
from jaxgrad._optimize.placement import Placement

# Anything else that holds a jaxpr, such as a custom derivative or a Pallas kernel, is left whole.
_ENTERED = CONTROL_FLOW | {"closed_call", "jit", "remat2", "shard_map"}


def rewrite(
    jaxpr: Jaxpr, platform: str | None = None, variables: Iterable[Var] = (), final: bool = False
) -> Jaxpr:
    """The same function with our ops where they pay, or the very same jaxpr if none does.

    `variables` are the constants that are traced. A `final` program is not transformed again.
    """
    try:
        # Dead code goes first, since it would count as a use, and last, with what was fused.
        live = without_dead_code(jaxpr)
        rewritten = _Pass(live, platform or expected_platform(), variables, final).result
        return jaxpr if rewritten is live else without_dead_code(rewritten)
    except Exception as error:
        _report("the rewrite", "the program", error)
        return jaxpr


def near_misses(jaxpr: Jaxpr, platform: str) -> list[misses.Miss]:
    """What is left of our kinds of op in a program that has been rewritten, and why."""
    found: list[misses.Miss] = []
    _Pass(without_dead_code(jaxpr), platform, (), True, found)
    return found


def expected_platform() -> str:
    """Tracing does not say where a program will run. A wrong guess only costs speed."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return backends.platform_of(device)


class _Pass:
    def __init__(
        self,
        jaxpr: Jaxpr,
        platform: str,
        variables: Iterable[Var],
        final: bool,
        missed: list[misses.Miss] | None = None,
    ) -> None:
        self._missed = missed
        self._levels: dict[Jaxpr, Level] = {}
        self._results: dict[tuple[Jaxpr, bool], Jaxpr] = {}
        self._finders = [_own_call, *patterns.in_order()]
        survey = Survey(self._level(jaxpr).flat, platform, variables)
        eqns = (eqn for level in self._levels.values() for eqn in level.flat.eqns)
        forward_only = not final and not any(map(Graph.was_transposed, eqns))
        self._placement = Placement(survey, Site(platform), resolve(None), forward_only)
        self.result = self._rewritten(jaxpr, backward=False)

    def _level(self, jaxpr: Jaxpr) -> Level:
        if jaxpr not in self._levels:
            flatten = functools.partial(_with_bodies, lambda body: self._level(body).flat)
            self._levels[jaxpr] = Level(jaxpr, flatten)
        return self._levels[jaxpr]

    def _rewritten(self, jaxpr: Jaxpr, backward: bool) -> Jaxpr:
        if (jaxpr, backward) in self._results:
            return self._results[jaxpr, backward]
        level = self._levels[jaxpr]
        graph = Graph(level.flat, backward)
        replacements: dict[JaxprEqn, list[JaxprEqn]] = {}
        declined: dict[JaxprEqn, Restatement] = {}
        for offer in self._placement.taken(self._offers(graph, replacements, declined)):
            first, *others = (graph.eqns[graph.positions[view.atom]] for view in offer.results)
            if not is_auto(self._placement.choice) or not offer.is_like(_own_call(graph, first)):
                introduce_primitives()
                replacements |= {eqn: [] for eqn in others}
                replacements[first] = emit(offer, self._placement.choice, first)
        if self._missed is not None:
            left = [eqn for eqn in graph.eqns if eqn not in replacements and _is_candidate(eqn)]
            self._missed += misses.among(left, graph, declined, self._placement)
        for flat, eqn in level.originals.items():
            visit = functools.partial(self._rewritten, backward=graph.is_backward(eqn))
            if (changed := _with_bodies(visit, eqn)) is not eqn:
                replacements[flat] = [changed]
        return self._results.setdefault((jaxpr, backward), level.rebuilt(replacements))

    def _offers(
        self,
        graph: Graph,
        replacements: dict[JaxprEqn, list[JaxprEqn]],
        declined: dict[JaxprEqn, Restatement],
    ) -> list[Offer]:
        """Restatements build on nothing, so those that pay go straight into `replacements`.

        Later patterns pass over those equations, and earlier offers for them lapse.
        """
        candidates = list(filter(_is_candidate, graph.eqns))
        for find in self._finders:
            for eqn in itertools.filterfalse(replacements.__contains__, candidates):
                try:
                    offer = find(graph, eqn)
                    if isinstance(offer, Restatement) and self._placement.takes(offer, eqn):
                        call = restated(offer, self._placement.choice, eqn)
                        replacements |= {eqn: [call]} if call else {}
                    elif isinstance(offer, Restatement):
                        declined.setdefault(eqn, offer)
                except Exception as error:
                    _report(f"the pattern {find.__name__}", f"a {eqn.primitive.name}", error)
                    continue
                if isinstance(offer, Offer):
                    graph.offer(offer)
        return [
            offer
            for var, offer in graph.offers.items()
            if var is offer.results[0].atom
            and not any(graph.producer(view.atom) in replacements for view in offer.results)
        ]


def _own_call(graph: Graph, eqn: JaxprEqn) -> Offer | None:
    """A call of jaxgrad that leaves the implementation open, which patterns may build on."""
    if eqn.primitive not in OPS or eqn.params["implementation"] not in _open_choices():
        return None
    operands, results = tuple(map(graph.view, eqn.invars)), tuple(map(View.of, eqn.outvars))
    return Offer(eqn.primitive, eqn.params["spec"], operands, results)


def _open_choices() -> tuple[Any, ...]:
    default = resolve(None)
    return ("auto", default) if is_auto(default) else ("auto",)


def _is_candidate(eqn: JaxprEqn) -> bool:
    """Patterns see only equations on arrays whose sizes are known and not zero."""
    types: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    sized = bool(eqn.outvars) and all(is_static_array(aval) and aval.size for aval in types)
    return sized and plain.SCOPE not in str(eqn.source_info.name_stack)


def _with_bodies(f: Callable[[Jaxpr], Jaxpr], eqn: JaxprEqn) -> JaxprEqn:
    """The equation with `f` applied to the jaxprs inside it, or itself if that changes none."""

    def visit(param: Any) -> Any:
        if isinstance(param, Jaxpr):
            return f(param)
        if isinstance(param, ClosedJaxpr):
            return param if (body := f(param.jaxpr)) is param.jaxpr else param.replace(jaxpr=body)
        if type(param) is tuple:
            items = tuple(map(visit, param))
            return items if any(map(operator.is_not, items, param)) else param
        return param

    if eqn.primitive.name not in _ENTERED:
        return eqn
    values = tuple(eqn.params.values())
    visited = visit(values)
    return (
        eqn
        if visited is values
        else eqn.replace(params=dict(zip(eqn.params, visited, strict=True)))
    )


_reported: set[str] = set()


def _report(culprit: str, spared: str, error: Exception) -> None:
    """A fault of ours must not stop a program that would run without us."""
    if culprit not in _reported:
        warnings.warn(
            f"jaxgrad: {culprit} failed with {error!r}, so {spared} is left as it is. "
            "Please report this.",
            RuntimeWarning,
            stacklevel=1,
        )
        _reported.add(culprit)
