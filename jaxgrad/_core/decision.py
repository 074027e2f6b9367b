"""The one decision between an op's kernel and its XLA version."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxgrad._base.arguments import is_static
from jaxgrad._base.choices import Choices
from jaxgrad._base.config import Choice
from jaxgrad._core import measured, sharding
from jaxgrad._core.neighbours import Neighbours
from jaxgrad._core.op import Op, Spec
from jaxgrad._core.preference import Use
from jaxgrad._native import backends, devices
from jaxgrad._native.call import INEXACT, KernelCall

# From this version on, an `optimization_barrier` keeps XLA:CPU from fusing across it.
BARRIERS_HOLD = jax.__version_info__ >= (0, 11)

STREAMED = "XLA runs it tile by tile, in one loop from a convolution to a pooling"
AUTOMATIC = "the program is partitioned automatically"
MIXES = "the op mixes a sharded axis"


class Partitioning(enum.Enum):
    NONE = enum.auto()  # One device, or the inside of a fully manual shard_map.
    EXPLICIT = enum.auto()  # The types say how every array is sharded.
    AUTOMATIC = enum.auto()  # XLA decides, later.


@dataclass(frozen=True)
class Site:
    """Where an op will run."""

    platform: str
    partitioning: Partitioning = Partitioning.NONE
    devices: int = 1  # Those that the op may still be spread over.
    exporting: bool = False
    assigned: tuple[Any, ...] | None = None  # The devices themselves, if they are known.

    @property
    def backend(self) -> backends.Backend | str:
        return backends.backend_for(self.platform, self.assigned)

    def most_shards(self, avals: Sequence[ShapedArray]) -> tuple[int, ...]:
        """For each axis, a multiple of the number of shards that it is cut into."""
        mesh, entries = sharding.mesh_of(avals), sharding.common_partitions(avals)
        if self.partitioning is Partitioning.EXPLICIT:
            return tuple(sharding.shard_count(mesh, entry) for entry in entries)
        return (self.devices,) * len(entries)


@dataclass(frozen=True)
class Route:
    """How one op runs, and why. `call` is the custom call on one device, or None for XLA."""

    reason: str
    call: KernelCall | None = None
    xla: Callable[..., Any] | None = None  # In place of the op's usual XLA version.
    # What settled it, if speed did. Otherwise, `tune` cannot change it.
    basis: Literal["rule", "measurement"] | None = None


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


def decide(
    op: Op,
    spec: Spec,
    avals: Sequence[ShapedArray],
    choice: Choice,
    site: Site,
    neighbours: Neighbours,
) -> Route:
    """Settles, in order: what was asked for, what is possible, what is needed for a right value,
    what was measured, and what the op prefers. Lowering and the rewrite both ask this."""
    if choice in ("xla", "plain"):
        return Route("implementation='xla'")

    call = possible(op, spec, avals, choice, site)
    if isinstance(call, str):
        return without_kernel(op.name, call, choice)
    if choice == "kernel":
        return Route("implementation='kernel'", call)

    if op.multiplies and neighbours.masked:
        return Route("XLA takes False * NaN for 0, and programs rely on it")
    if is_exposed(op, site, neighbours) and not BARRIERS_HOLD:
        return Route("XLA:CPU can miscompile it into the slice update that follows", call)
    if op.streaming and is_streamed(op, spec, site, neighbours):
        return Route(STREAMED, xla=op.streaming)

    prefers = op.on_gpu if site.platform == "cuda" else op.on_cpu
    use = Use(spec, call, neighbours)
    verdict = prefers(use)
    if not verdict.for_speed:
        return Route(verdict.reason, call if verdict.kernel else None)
    group, found = measured.group_of(op.name, use, verdict), None
    if isinstance(choice, Choices):
        device = devices.name_of(site.platform, site.assigned)
        found = measured.verdict(choice, device, group, call.nbytes)
    wins, reason, _ = found or verdict
    measured.note(group, call.nbytes, wins)
    return Route(reason, call if wins else None, basis="measurement" if found else "rule")


def is_exposed(op: Op, site: Site, neighbours: Neighbours) -> bool:
    """Whether XLA:CPU's write-back fault can strike the XLA version."""
    return site.platform == "cpu" and neighbours.written_back and not op.multiplies


def is_streamed(op: Op, spec: Spec, site: Site, neighbours: Neighbours) -> bool:
    """Whether XLA:CPU would never write out the operand, as in a plain network's inference."""
    return site.platform == "cpu" and neighbours.streamed and op.streams(spec)


def possible(
    op: Op, spec: Spec, avals: Sequence[ShapedArray], choice: Choice, site: Site
) -> KernelCall | str:
    """The call on one device, or why there can be none."""
    forced = choice == "kernel"
    if site.exporting and not forced:
        return "exports are portable"
    if site.platform == "cuda" and "cuda" not in op.platforms:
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
