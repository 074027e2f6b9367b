"""Rewrites a jaxpr, and those inside its control flow."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxgrad._base.config import is_auto, resolve
from jaxgrad._base.tracing import allowing_types, without_dead_code
from jaxgrad._dispatch.rewritten import rewritten_p
from jaxgrad._dispatch.survey import Survey
from jaxgrad._dispatch.survey.flow import CONTROL_FLOW
from jaxgrad._native import backends
from jaxgrad._rewrite import patterns  # noqa: F401 (they register themselves)
from jaxgrad._rewrite.canonical import Graph
from jaxgrad._rewrite.emit import emit
from jaxgrad._rewrite.find import Candidates, is_open, sparing
from jaxgrad._rewrite.hoist import hoisted
from jaxgrad._rewrite.inline import Level
from jaxgrad._rewrite.select import Selection

# Anything else that holds a jaxpr, such as a custom derivative or a Pallas kernel, is left whole.
_ENTERED = CONTROL_FLOW | {"closed_call", "jit", "remat2", "shard_map"}


def rewrite(
    jaxpr: Jaxpr, platform: str | None = None, variables: Iterable[Var] = (), final: bool = False
) -> Jaxpr:
    """The same function with our ops where they pay, or the very same jaxpr if none does.

    `variables` are the constants that are traced. A `final` program is lowered as it is, with no
    transformation or other program around it.
    """
    if jax.config.jax_debug_key_reuse and not final:  # type: ignore[attr-defined]
        return jaxpr  # The check is still to come, and knows only JAX's own ops.
    with sparing("the rewrite", "the program"):
        return Rewrite(jaxpr, platform or expected_platform(), variables, final).result
    return jaxpr


def expected_platform() -> str:
    """Tracing does not say where a program will run. A wrong guess only costs speed."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return backends.platform_of(device)


class Rewrite:
    """Its `result`, and for `explain`, what was `found` and the `selection` that was made."""

    def __init__(self, jaxpr: Jaxpr, platform: str, variables: Iterable[Var], final: bool) -> None:
        self._policy = policy = resolve(None)
        self._hoists = platform == "cpu" and (is_auto(policy) or policy == "kernel")
        self._levels: dict[Jaxpr, Level] = {}
        self._results: dict[Jaxpr, Jaxpr] = {}
        # Dead code goes first, since it would count as a use, and last, with what was fused.
        live = without_dead_code(jaxpr)
        survey = Survey(self._level(live).flat, platform, variables)
        self.selection = Selection(survey, platform, policy, final)
        eqns = [eqn for level in self._levels.values() for eqn in level.flat.eqns]
        with allowing_types(x.aval for eqn in eqns for x in (*eqn.invars, *eqn.outvars)):
            self.found = {
                body: Candidates(Graph(level.flat), policy) for body, level in self._levels.items()
            }
            for found in self.found.values():
                self.selection.anchor(found)
            rewritten = self._rewritten(live)
        self.result = jaxpr if rewritten is live else rewritten
        if self.result is not jaxpr and not final:  # JAX does this itself when it lowers.
            self.result = without_dead_code(rewritten)

    def _level(self, jaxpr: Jaxpr) -> Level:
        if jaxpr not in self._levels:
            flatten = functools.partial(_with_bodies, lambda body: self._level(body).flat)
            self._levels[jaxpr] = Level(jaxpr, flatten, self._reopened)
        return self._levels[jaxpr]

    def _reopened(self, eqn: JaxprEqn) -> Jaxpr | None:
        """What an inner `jaxgrad.jit` rewrote is decided anew, since more is known here. A loop
        gives up the products that need not be in it."""
        if self._hoists and (loop := hoisted(eqn)):
            return loop
        fallback = eqn.params["fallback"] if eqn.primitive is rewritten_p else None
        return fallback.original if fallback and is_open(fallback.policy, self._policy) else None

    def _rewritten(self, jaxpr: Jaxpr) -> Jaxpr:
        if jaxpr in self._results:
            return self._results[jaxpr]
        level, found, selection = self._levels[jaxpr], self.found[jaxpr], self.selection
        replacements: dict[JaxprEqn, list[JaxprEqn]] = {}
        for candidate in selection.taken(found):
            replacements |= emit(candidate, found.graph, self._policy, selection.settled(candidate))
        for flat, eqn in level.entered.items():
            if (changed := _with_bodies(self._rewritten, eqn)) is not eqn:
                replacements[flat] = [changed]
        return self._results.setdefault(jaxpr, level.rebuilt(replacements))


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
