"""The one decision: an op's kernel, its XLA version, or the equations that it was found in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxgrad._base.arguments import is_static
from jaxgrad._base.choices import Choices
from jaxgrad._base.config import Policy, is_auto
from jaxgrad._core import sharding
from jaxgrad._core.neighbours import Neighbours
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.rules import FUSES, Runs, Use
from jaxgrad._core.site import Partitioning, Site
from jaxgrad._dispatch import faults, measured
from jaxgrad._native import backends, devices
from jaxgrad._native.call import INEXACT, KernelCall

PIPELINED = "XLA runs it tile by tile, in one loop from a convolution to a pooling"
AUTOMATIC = "automatic partitioning may not split it by the batch alone"
MIXES = "the op mixes a sharded axis"


@dataclass(frozen=True)
class Route:
    """How one op runs at a site, and why."""

    site: Site
    runs: Runs
    reason: str
    call: KernelCall | None = None  # The custom call on one device, if it runs its kernel.
    xla: Callable[..., Any] | None = None  # In place of the op's usual XLA version.
    fenced: bool = False  # Whether that must be kept apart from what follows.
    # What settled it, if speed did. Otherwise, `tune` cannot change it.
    basis: Literal["rule", "measurement"] | None = None


def has_kernel_for(dtype: Any, computes: bool) -> bool:
    if computes:
        return dtype in INEXACT
    if dtype == jax.dtypes.float0 or jnp.issubdtype(dtype, jax.dtypes.extended):
        return False
    return dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) % 8 == 0


def refuse_kernel(name: str, reason: str, policy: Policy) -> None:
    """For an op that no kernel can run, which is an error if one was asked for."""
    if policy == "kernel":
        raise ValueError(f"{name}: implementation='kernel' was asked for, but {reason}")


def decide(
    op: Op,
    spec: Spec,
    avals: Sequence[ShapedArray],
    policy: Policy,
    site: Site,
    neighbours: Neighbours,
    found: bool = False,
) -> Route:
    """Settles, in order: what was asked for, what is possible, what is needed for a right value,
    what was measured, and the op's rules.

    An op that was `found` by the rewrite has the program's own equations to fall back on.
    """
    masked = op.with_mask if neighbours.masked else None
    if not is_auto(policy) and policy != "kernel":
        return Route(site, Runs.XLA_VERSION, "implementation='xla'", xla=masked)

    call = possible(op, spec, avals, policy, site)
    if isinstance(call, str):
        refuse_kernel(op.name, call, policy)
        route = Route(site, Runs.AS_WRITTEN, call, xla=masked)
    elif policy == "kernel":
        return Route(site, Runs.KERNEL, "implementation='kernel'", call)
    elif masked:
        reason = "XLA takes False * NaN for 0, and programs rely on it"
        route = Route(site, Runs.AS_WRITTEN, reason, xla=masked)
    elif _is_pipelined(op, spec, site, neighbours) and (found or op.pipelined_xla):
        route = Route(site, Runs.AS_WRITTEN, PIPELINED, xla=op.pipelined_xla)
    else:
        route = _for_speed(op, Use(spec, call, neighbours), policy, site, found)

    stays = found and route.runs is Runs.AS_WRITTEN and not op.guards
    if not stays and faults.can_strike(op, spec, avals, site.platform, neighbours):
        reason = "XLA:CPU can miscompile it together with what follows"
        if not (faults.BARRIERS_HOLD or masked or isinstance(call, str)):
            return Route(site, Runs.KERNEL, reason, call)
        if route.runs is not Runs.KERNEL:
            route = replace(route, runs=Runs.XLA_VERSION, fenced=True)
    return route


def _for_speed(op: Op, use: Use, policy: Policy, site: Site, found: bool) -> Route:
    rules = op.on_gpu if site.platform == "cuda" else op.on_cpu
    rule = next(rule for rule in rules if rule.applies(use))
    if found and len(use.call.results) > 1 and op.parts and not use.is_free:
        rule = FUSES  # Each part is decided by itself instead.
    route = Route(site, rule.runs, rule.reason)
    if rule.for_speed:
        group, entry = measured.group_of(op.name, use, rule), None
        if isinstance(policy, Choices):
            device = devices.name_of(site.platform, site.assigned)
            entry = measured.entry(policy, device, group, use.call.nbytes)
        route = replace(route, basis="rule")
        if entry:
            # It may be our XLA version that beat the kernel, where JAX's own is far slower.
            other = Runs.XLA_VERSION if op.anchors(use.spec) else Runs.AS_WRITTEN
            reason = f"it was measured to gain {entry.gain:.2f}x"
            route = Route(site, Runs.KERNEL if entry.kernel else other, reason, basis="measurement")
        measured.note(group, use.call.nbytes, route.runs is Runs.KERNEL)
    return replace(route, call=use.call) if route.runs is Runs.KERNEL else route


def _is_pipelined(op: Op, spec: Spec, site: Site, neighbours: Neighbours) -> bool:
    """Whether XLA:CPU would never write out the operand, as in a plain network's inference."""
    return site.platform == "cpu" and neighbours.pipelined and op.pipelines(spec)


def possible(
    op: Op, spec: Spec, avals: Sequence[ShapedArray], policy: Policy, site: Site
) -> KernelCall | str:
    """The call on one device, or why there can be none."""
    forced = policy == "kernel"
    if site.exporting and not forced:
        return "exports are portable"
    if site.offloaded:
        return "a GPU's programs cannot call kernels on the host"
    if site.platform == "cuda" and not op.on_gpu:
        return "on a GPU it is left to XLA and its libraries"
    if isinstance(backend := site.backend, str):
        if not forced:
            backends.warn_if_missing(backend)
        return backend
    if not has_kernel_for(avals[0].dtype, op.computes):
        return f"there is no kernel for {avals[0].dtype}"
    if not all(is_static(*aval.shape) for aval in avals):
        return "kernels need static shapes"

    entries = sharding.kept_partitions(spec, avals)
    if not forced and site.partitioning is Partitioning.AUTOMATIC:
        return AUTOMATIC
    if not forced and site.devices > 1 and entries != sharding.common_partitions(avals):
        return MIXES

    mesh = sharding.mesh_of(avals)
    try:
        call = op.kernel(spec, *(sharding.shard_of(aval, mesh, entries) for aval in avals))
        call.strategy(backend)
    except ValueError as limit:
        return str(limit)
    return call
