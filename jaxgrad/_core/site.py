"""Where an op will run: on which platform, and over how many devices."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.core import ShapedArray

from jaxgrad._core import sharding
from jaxgrad._native import backends


class Partitioning(enum.Enum):
    NONE = enum.auto()  # One device, or the inside of a fully manual shard_map.
    EXPLICIT = enum.auto()  # The types say how every array is sharded.
    BY_BATCH = enum.auto()  # XLA will split the op along its leading axis, and no other.
    AUTOMATIC = enum.auto()  # XLA decides, later.


@dataclass(frozen=True)
class Site:
    platform: str
    partitioning: Partitioning = Partitioning.NONE
    devices: int = 1  # Those that the op may still be spread over.
    exporting: bool = False
    assigned: tuple[Any, ...] | None = None  # The devices themselves, if they are known.
    offloaded: bool = False  # Whether an accelerator's program runs the op on its host.

    @classmethod
    def expected(cls, platform: str, avals: Sequence[ShapedArray]) -> "Site":
        """As far as the types tell, before the program is lowered."""
        mesh = sharding.mesh_of(avals)
        devices = sharding.shard_count(mesh, mesh.explicit_axes)
        return cls(platform, Partitioning.EXPLICIT if devices > 1 else Partitioning.NONE, devices)

    @property
    def backend(self) -> backends.Backend | str:
        return backends.backend_for(self.platform, self.assigned)

    def most_shards(self, avals: Sequence[ShapedArray]) -> tuple[int, ...]:
        """For each axis, a multiple of the number of shards that it is cut into."""
        mesh, entries = sharding.mesh_of(avals), sharding.common_partitions(avals)
        if self.partitioning is Partitioning.EXPLICIT:
            return tuple(sharding.shard_count(mesh, entry) for entry in entries)
        return (self.devices,) * len(entries)
