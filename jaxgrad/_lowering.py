"""Lowers a primitive to its kernel or to its XLA version, whichever `route` gives."""

import contextlib
import enum
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad, mlir

from jaxgrad import _backends, _dispatch, _sharding
from jaxgrad._arguments import is_static
from jaxgrad._config import Choice
from jaxgrad._kernels import INEXACT, KernelCall
from jaxgrad._origin import Origin, origin_of
from jaxgrad._rules import Rules, Spec


def _shaped(avals: Sequence[Any]) -> Sequence[ShapedArray]:
    """Narrows the type of a lowering context's values: these primitives take only arrays."""
    return avals


class Partitioning(enum.Enum):
    NONE = enum.auto()  # One device, or the inside of a fully manual shard_map.
    EXPLICIT = enum.auto()  # The types say how every array is sharded.
    AUTOMATIC = enum.auto()  # XLA decides, later.


@dataclass(frozen=True)
class Site:
    """What a lowering rule knows of where its op will run."""

    platform: str
    partitioning: Partitioning = Partitioning.NONE
    devices: int = 1  # Those that the op may still be spread over.
    exporting: bool = False
    origin: Origin = Origin.UNKNOWN  # Of the first operand.

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, platform: str, origin: Origin) -> "Site":
        context, mesh = ctx.module_context.axis_context, _sharding.mesh_of(_shaped(ctx.avals_in))
        devices = 1
        if isinstance(context, mlir.ShardingContext):
            devices = context.num_devices
        elif isinstance(context, mlir.SPMDAxisContext):
            sizes = context.mesh.shape
            devices = math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
        if devices == 1:
            partitioning = Partitioning.NONE
        elif _sharding.shard_count(mesh, mesh.explicit_axes) == devices:
            partitioning = Partitioning.EXPLICIT
        else:
            partitioning = Partitioning.AUTOMATIC
        exporting = ctx.module_context.lowering_parameters.for_export
        return cls(platform, partitioning, devices, exporting, origin)

    def most_shards(self, avals: Sequence[ShapedArray]) -> tuple[int, ...]:
        """For each axis, a multiple of the number of shards that it is cut into."""
        mesh, entries = _sharding.mesh_of(avals), _sharding.common_partitions(avals)
        if self.partitioning is Partitioning.EXPLICIT:
            return tuple(_sharding.shard_count(mesh, entry) for entry in entries)
        return (self.devices,) * len(entries)


@dataclass(frozen=True)
class Route:
    """How one op runs, and why. `call` is the custom call on one device, or None for XLA."""

    reason: str
    call: KernelCall | None = None


# Where and how ops were lowered, in order, by (name, spec, choice, *operand types).
Record = dict[tuple[Any, ...], list[tuple[Site, Route]]]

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


def has_kernel_for(dtype: Any, computes: bool) -> bool:
    if computes:
        return dtype in INEXACT
    if dtype == jax.dtypes.float0 or jnp.issubdtype(dtype, jax.dtypes.extended):
        return False
    return dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) % 8 == 0


def without_kernel(name: str, reason: str, choice: Choice) -> Route:
    """The route of an op that no kernel can run, which is an error if one was asked for."""
    if choice == "kernel":
        raise ValueError(f"{name}: implementation='kernel' was asked for, but {reason}")
    return Route(reason)


def route(
    rules: Rules, spec: Spec, avals: Sequence[ShapedArray], choice: Choice, site: Site
) -> Route:
    """Decides between the kernel and XLA. `explain` reports what this returns."""
    if choice == "xla":
        return Route("implementation='xla'")
    if choice != "kernel" and site.exporting:
        return Route("exports are portable")
    backend = _backends.backend_for(site.platform)
    if isinstance(backend, str):
        if choice != "kernel":
            _backends.warn_if_missing(site.platform)
        return without_kernel(rules.name, backend, choice)
    if not has_kernel_for(avals[0].dtype, rules.computes):
        return without_kernel(rules.name, f"there is no kernel for {avals[0].dtype}", choice)
    if not all(is_static(*aval.shape) for aval in avals):
        return without_kernel(rules.name, "kernels need static shapes", choice)

    entries = _sharding.kept_partitions(spec, avals)
    if choice != "kernel" and site.partitioning is Partitioning.AUTOMATIC:
        return Route("the program is partitioned automatically")
    if choice != "kernel" and site.devices > 1 and entries != _sharding.common_partitions(avals):
        return Route("the op mixes a sharded axis")

    mesh = _sharding.mesh_of(avals)
    call = rules.kernel(spec, *(_sharding.shard_of(aval, mesh, entries) for aval in avals))
    try:
        call.strategy(backend)
    except ValueError as limit:
        return without_kernel(rules.name, str(limit), choice)
    if choice == "kernel":
        return Route("implementation='kernel'", call)
    wins, reason = _dispatch.kernel_wins(call, site.platform, choice == "alone", site.origin)
    return Route(reason, call if wins else None)


def _through_kernel(rules: Rules, spec: Spec, platform: str, parts: int = 1) -> _sharding.Function:
    backend = _backends.backend_for(platform)
    assert isinstance(backend, _backends.Backend)

    def run(*operands: jax.Array) -> list[jax.Array]:
        types = rules.as_list(rules.types(spec, *map(jax.typeof, operands)))
        results = rules.kernel(spec, *operands).emit(rules.name, backend, operands, parts)
        return [y.reshape(aval.shape) for y, aval in zip(results, types, strict=True)]

    return run


def _function(
    rules: Rules, spec: Spec, choice: Choice, site: Site, ctx: mlir.LoweringRuleContext
) -> _sharding.Function:
    """The JAX function that an equation is lowered as."""
    avals, results = _shaped(ctx.avals_in), _shaped(ctx.avals_out)
    empty = any(aval.size == 0 for aval in (*avals, *results))
    taken = Route("an array is empty") if empty else route(rules, spec, avals, choice, site)
    if (record := _record.get()) is not None:
        record.setdefault((rules.name, spec, choice, *avals), []).append((site, taken))
    if empty:
        return lambda *_: [ad.zeros_like_aval(aval) for aval in results]

    if taken.call is None:
        spec = spec.partitioned(site.most_shards([*avals, *results]))

        def f(*operands: jax.Array) -> list[jax.Array]:
            with jax.named_scope(f"jaxgrad_{rules.name}"):
                return rules.as_list(rules.xla(spec, *operands))

    elif site.partitioning is Partitioning.EXPLICIT:
        return _sharding.on_each_shard(_through_kernel(rules, spec, site.platform), spec, results)
    else:
        leading = max(aval.shape[0] for aval in avals) if avals[0].ndim and not spec.mixes(0) else 1
        parts = math.gcd(leading, site.devices)
        if parts == 1:
            f = _through_kernel(rules, spec, site.platform)
        else:
            on_parts = _through_kernel(rules, spec.with_axis(0), site.platform, parts)
            f = _sharding.in_parts(on_parts, parts, results)
    return _sharding.left_to_partitioner(f, results) if _sharding.is_sharded(avals) else f


def lower(
    rules: Rules,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    spec: Spec,
    implementation: Choice,
) -> Any:
    looks = rules.depends_on_origin and implementation == "auto"
    origin = origin_of(operands[0]) if looks else Origin.UNKNOWN
    versions = {
        platform: _function(rules, spec, implementation, Site.of(ctx, platform, origin), ctx)
        for platform in ctx.platforms or ctx.module_context.platforms
    }
    f, *others = versions.values()
    if others:  # A rule for each platform would do, but JAX 0.11.2 fails on uncached ones.
        f = partial(lax.platform_dependent, **versions)
    return mlir.lower_fun(f, multiple_results=True)(ctx, *operands)
