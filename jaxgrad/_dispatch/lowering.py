"""Lowers our primitives, and what the rewrite puts in, by the routes that `decide` gives."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad, mlir

from jaxgrad._base import internals
from jaxgrad._base.config import Policy
from jaxgrad._base.tracing import allowing_types
from jaxgrad._core import sharding
from jaxgrad._core.neighbours import Neighbours
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.rules import Runs
from jaxgrad._core.site import Partitioning, Site
from jaxgrad._dispatch import decision, faults, propagation, rewritten
from jaxgrad._dispatch.decision import Route
from jaxgrad._dispatch.survey import Survey
from jaxgrad._native.backends import Backend

# How ops were lowered, in order, by (name, spec, policy, *operand types).
Record = dict[tuple[Any, ...], list[Route]]

_record: ContextVar[Record | None] = ContextVar("record", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    """Notes the routes that lowering takes in this thread, for `explain`."""
    record: Record = {}
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


def _shaped(avals: Sequence[Any]) -> Sequence[ShapedArray]:
    """Narrows the type of a lowering context's values: these primitives take only arrays."""
    return avals


def _site(ctx: mlir.LoweringRuleContext, platform: str) -> Site:
    context, mesh = ctx.module_context.axis_context, sharding.mesh_of(_shaped(ctx.avals_in))
    devices, assigned = 1, None
    if isinstance(context, mlir.ShardingContext):
        devices, assigned = context.num_devices, context.device_assignment
    elif isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        devices = math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
        if isinstance(context.mesh, jax.sharding.Mesh):
            assigned = tuple(context.mesh.devices.flat)
    if devices == 1:
        partitioning = Partitioning.NONE
    elif sharding.shard_count(mesh, mesh.explicit_axes) == devices:
        partitioning = Partitioning.EXPLICIT
    else:
        partitioning = Partitioning.AUTOMATIC
    exporting = ctx.module_context.lowering_parameters.for_export
    gpus = tuple(d for d in assigned or () if hasattr(d, "compute_capability"))
    offloaded = platform not in ctx.module_context.platforms
    return Site(platform, partitioning, devices, exporting, gpus or None, offloaded)


class _Program:
    """What is known of the whole program that is being lowered. Each part is worked out once."""

    def __init__(self, lowering: internals.Lowering, exporting: bool) -> None:
        self._jaxpr, self._shardings = lowering.program.jaxpr, lowering.shardings
        self._exporting = exporting
        self._neighbours: dict[str, dict[Any, Neighbours]] = {}

    def neighbours(self, platform: str) -> dict[Any, Neighbours]:
        if platform not in self._neighbours:
            survey = Survey(self._jaxpr, platform, is_part=self._exporting)
            self._neighbours[platform] = survey.of_own_ops()
        return self._neighbours[platform]

    @functools.cached_property
    def split_by_batch(self) -> set[JaxprEqn]:
        if self._exporting or None in self._shardings:
            return set()
        return propagation.split_by_batch(self._jaxpr, *self._shardings)


_programs: weakref.WeakKeyDictionary[Any, _Program] = weakref.WeakKeyDictionary()  # By module.


def _being_lowered(ctx: mlir.LoweringRuleContext, site: Site) -> tuple[_Program, JaxprEqn] | None:
    if not (found := internals.being_lowered()):
        return None
    module = ctx.module_context.module
    return _programs.setdefault(module, _Program(found, site.exporting)), found.eqn


def _placed(
    ctx: mlir.LoweringRuleContext, platform: str, key: Any, neighbours: Neighbours | None = None
) -> tuple[Site, Neighbours]:
    """The site, and the neighbours unless they are given. The survey has those by this `key`."""
    site = _site(ctx, platform)
    is_open = site.partitioning is Partitioning.AUTOMATIC
    is_open &= not sharding.is_sharded(_shaped(ctx.avals_in))
    if (is_open or not neighbours) and (found := _being_lowered(ctx, site)):
        program, eqn = found
        if not neighbours:
            known = program.neighbours(platform)
            neighbours = known.get(eqn) or known.get(key)
        if is_open and eqn in program.split_by_batch:
            site = dataclasses.replace(site, partitioning=Partitioning.BY_BATCH)
    neighbours = neighbours or Neighbours.unknown(len(ctx.avals_in), len(ctx.avals_out))
    if neighbours.on_host and platform != "cpu":
        site = dataclasses.replace(site, offloaded=True)
    return site, neighbours


def _note(op: Op, spec: Spec, policy: Policy, avals: Sequence[Any], route: Route) -> None:
    if (record := _record.get()) is not None:
        record.setdefault((op.name, spec, policy, *avals), []).append(route)


def _through_kernel(op: Op, spec: Spec, site: Site, parts: int = 1) -> sharding.Function:
    backend = site.backend
    assert isinstance(backend, Backend)

    def run(spec: Spec, *operands: jax.Array) -> list[jax.Array]:
        types = op.as_list(op.types(spec, *map(jax.typeof, operands)))
        results = op.kernel(spec, *operands).emit(op.name, backend, operands, parts)
        return [y.reshape(aval.shape) for y, aval in zip(results, types, strict=True)]

    if op.around_kernel:
        return functools.partial(op.around_kernel, spec, run)
    return functools.partial(run, spec)


def _function(op: Op, spec: Spec, route: Route, ctx: mlir.LoweringRuleContext) -> sharding.Function:
    """The JAX function that an equation is lowered as."""
    avals, results, site = _shaped(ctx.avals_in), _shaped(ctx.avals_out), route.site
    if route.call is None:
        spec = spec.partitioned(site.most_shards([*avals, *results]))
        version = route.xla or (op.xla_on_cpu if site.platform == "cpu" else None) or op.xla

        def f(*operands: jax.Array) -> list[jax.Array]:
            with jax.named_scope(f"jaxgrad_{op.name}"):
                outputs = op.as_list(version(spec, *operands))
                return faults.fenced(outputs) if route.fenced else outputs

    elif site.partitioning is Partitioning.EXPLICIT:
        return sharding.on_each_shard(_through_kernel(op, spec, site), spec, results)
    else:
        leading = max(aval.shape[0] for aval in avals) if avals[0].ndim and not spec.mixes(0) else 1
        parts = math.gcd(leading, site.devices)
        if parts == 1:
            f = _through_kernel(op, spec, site)
        else:
            f = sharding.in_parts(
                _through_kernel(op, spec.with_axis(0), site, parts), parts, results
            )
    return sharding.left_to_partitioner(f, results) if sharding.is_sharded(avals) else f


def _lower_for_each_platform(
    function: Callable[[str], sharding.Function], ctx: mlir.LoweringRuleContext, operands: Any
) -> Any:
    with allowing_types([*ctx.avals_in, *ctx.avals_out]):
        versions = {platform: function(platform) for platform in internals.platforms_of(ctx)}
        f, *others = versions.values()
        if others:  # A rule for each platform would do, but JAX 0.11.2 fails on uncached ones.
            f = functools.partial(lax.platform_dependent, **versions)
        return mlir.lower_fun(f, multiple_results=True)(ctx, *operands)


def lower(
    op: Op,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    spec: Spec,
    implementation: Policy | Route,
) -> Any:
    ctx, operands = ctx.replace(avals_in=ctx.avals_in[: op.arity]), operands[: op.arity]
    if isinstance(implementation, Route):
        return mlir.lower_fun(_function(op, spec, implementation, ctx))(ctx, *operands)
    avals, results = _shaped(ctx.avals_in), _shaped(ctx.avals_out)

    def function(platform: str) -> sharding.Function:
        site, neighbours = _placed(ctx, platform, (op, spec, *avals))
        if any(aval.size == 0 for aval in (*avals, *results)):
            _note(
                op, spec, implementation, avals, Route(site, Runs.XLA_VERSION, "an array is empty")
            )
            return lambda *_: [ad.zeros_like_aval(aval) for aval in results]
        route = decision.decide(op, spec, avals, implementation, site, neighbours)
        _note(op, spec, implementation, avals, route)
        return _function(op, spec, route, ctx)

    return _lower_for_each_platform(function, ctx, operands)


def _lower_rewritten(
    ctx: mlir.LoweringRuleContext, *operands: Any, ours: ClosedJaxpr, fallback: rewritten.Fallback
) -> Any:
    def function(platform: str) -> sharding.Function:
        routes, known = fallback.settled or (None, None)
        site, neighbours = _placed(ctx, platform, fallback, known)
        if routes is None or any(route.site != site for route in routes):
            routes = rewritten.routes_of(ours, fallback.policy, site, neighbours)
        for call, route in zip(rewritten.calls_in(ours), routes, strict=True):
            _note(call.op, call.eqn.params["spec"], fallback.policy, call.types, route)
        is_ours = rewritten.pays(routes, site) or fallback.has_direct_calls
        return rewritten.routed(ours, routes) if is_ours else fallback

    return _lower_for_each_platform(function, ctx, operands)


mlir.register_lowering(rewritten.rewritten_p, _lower_rewritten, cacheable=False)
