"""Sharding in types: lines operands up before an op, and runs an op shard by shard."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgrad._core.op import Spec
from jaxgrad._native.call import accumulator

Function = Callable[..., list[jax.Array]]


def partitions(aval: ShapedArray) -> tuple[Any, ...]:
    """For each axis, the explicit mesh axes that it is sharded over, or None."""
    return tuple(aval.sharding.spec.partitions)


def is_sharded(avals: Iterable[ShapedArray]) -> bool:
    return any(any(partitions(aval)) for aval in avals)


def has_pending_reduction(aval: ShapedArray) -> bool:
    """Whether the type is `reduced` or `unreduced`, whose rules are left to jnp."""
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    return bool(spec.reduced or spec.unreduced or manual.reduced or manual.unreduced)


def mesh_of(avals: Iterable[ShapedArray]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, None) or jax.sharding.get_abstract_mesh()


def _names(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def shard_count(mesh: AbstractMesh, entry: Any) -> int:
    return math.prod(mesh.shape[name] for name in _names(entry))


def common_partitions(avals: Sequence[ShapedArray]) -> tuple[Any, ...]:
    """How the broadcast of arrays of one rank is sharded."""
    return tuple(
        next(filter(None, axis), None) for axis in zip(*map(partitions, avals), strict=True)
    )


def following(shape: Sequence[int], entries: Sequence[Any]) -> PartitionSpec:
    """The sharding of an array of this shape that broadcasts to one sharded by `entries`."""
    return PartitionSpec(*(None if n == 1 else e for n, e in zip(shape, entries, strict=True)))


def _reshard(x: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    if partitions(jax.typeof(x)) == tuple(spec):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def within(shape: Sequence[int], whole: Sequence[int], entries: Sequence[Any]) -> PartitionSpec:
    """As `following`, for types: a mesh axis of one device may shard an axis of one element."""
    return PartitionSpec(
        *(e if m == n else None for m, n, e in zip(shape, whole, entries, strict=True))
    )


def resharded(x: jax.Array, like: ShapedArray) -> jax.Array:
    return _reshard(x, mesh_of([like, jax.typeof(x)]), PartitionSpec(*partitions(like)))


def aligned(spec: Spec, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Gives operands the same varying axes, and one sharding along the axes that are not mixed.

    These casts transpose to the all-reduce that a replicated operand's gradient needs.
    """
    avals = [jax.typeof(x) for x in operands]
    if len(avals) == 1 or (mesh := mesh_of(avals)).empty:
        return operands
    entries = common_partitions(avals)
    whole = [
        next((n for n in ns if n != 1), 1) for ns in zip(*(a.shape for a in avals), strict=True)
    ]
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))

    def cast(x: jax.Array, aval: ShapedArray) -> jax.Array:
        missing = tuple(a for a in mesh.axis_names if a in varying - aval.manual_axis_type.varying)
        x = lax.pcast(x, missing, to="varying") if missing else x
        shared, own = within(aval.shape, whole, entries), partitions(aval)
        wanted = (own[i] if spec.mixes(i) else shared[i] for i in range(aval.ndim))
        return _reshard(x, mesh, PartitionSpec(*wanted))

    return list(map(cast, operands, avals))


def as_cotangent(x: jax.Array, like: ShapedArray) -> jax.Array:
    """Undoes `aligned` for a gradient of an array of this type, as its transpose would."""
    extra = jax.typeof(x).manual_axis_type.varying - like.manual_axis_type.varying
    names = tuple(name for name in jax.typeof(x).sharding.mesh.axis_names if name in extra)
    return resharded(_summed_over(x, names), like)


def _summed_over(x: jax.Array, names: tuple[Any, ...]) -> jax.Array:
    return lax.psum(x.astype(accumulator(x.dtype)), names).astype(x.dtype) if names else x


def broadcast(x: jax.Array, shape: Sequence[int], entries: Sequence[Any]) -> jax.Array:
    """`x` in a shape of its rank, with each device making only its own shard."""
    if x.shape == tuple(shape):
        return x
    mesh = mesh_of([jax.typeof(x)])
    sharding = NamedSharding(mesh, PartitionSpec(*entries)) if any(entries) else None
    return jnp.broadcast_to(x, shape, out_sharding=sharding)


def gathered(x: jax.Array, axes: Iterable[int]) -> jax.Array:
    """`x`, replicated along these axes."""
    aval, axes = jax.typeof(x), set(axes)
    entries = (None if i in axes else entry for i, entry in enumerate(partitions(aval)))
    return _reshard(x, aval.sharding.mesh, PartitionSpec(*entries))


def flattened(x: jax.Array) -> jax.Array:
    """`x.ravel()`, however `x` is sharded."""
    aval = jax.typeof(x)
    names = sum(map(_names, partitions(aval)), ())
    sharding = NamedSharding(aval.sharding.mesh, PartitionSpec(names)) if names else None
    return lax.reshape(x, (x.size,), out_sharding=sharding)


def resized(aval: ShapedArray, shape: Sequence[int]) -> ShapedArray:
    """The type with another shape, and replicated along any axis that no longer divides evenly."""
    if not is_sharded([aval]):
        return aval.update(shape=shape)
    mesh = aval.sharding.mesh
    entries = (
        None if n % shard_count(mesh, entry) != 0 else entry
        for n, entry in zip(shape, partitions(aval), strict=True)
    )
    return aval.update(shape=shape, sharding=NamedSharding(mesh, PartitionSpec(*entries)))


def reduced(aval: ShapedArray, axes: Sequence[int]) -> ShapedArray:
    """The type of a sum that keeps these axes."""
    shape = tuple(1 if a in axes else n for a, n in enumerate(aval.shape))
    entries = (None if a in axes else entry for a, entry in enumerate(partitions(aval)))
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=PartitionSpec(*entries)))


def kept_partitions(spec: Spec, avals: Sequence[ShapedArray]) -> tuple[Any, ...]:
    """The sharding under which the op can run on each shard: none on the axes it mixes."""
    return tuple(None if spec.mixes(i) else e for i, e in enumerate(common_partitions(avals)))


def shard_of(aval: ShapedArray, mesh: AbstractMesh, entries: Sequence[Any]) -> jax.ShapeDtypeStruct:
    counts = (shard_count(mesh, entry) for entry in following(aval.shape, entries))
    shape = [n if count == 1 else n // count for n, count in zip(aval.shape, counts, strict=True)]
    return jax.ShapeDtypeStruct(shape, aval.dtype)


def _using(mesh: AbstractMesh) -> contextlib.AbstractContextManager[Any]:
    """Sharded arrays can reach a function that was traced with no mesh set."""
    if jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def on_each_shard(f: Function, spec: Spec, results: Sequence[ShapedArray]) -> Function:
    """Runs `f` on every device's own shard. A bare custom call would gather its operands."""

    def run(*operands: jax.Array) -> list[jax.Array]:
        avals = [jax.typeof(x) for x in operands]
        mesh, entries = mesh_of(avals), kept_partitions(spec, avals)
        in_specs = tuple(following(aval.shape, entries) for aval in avals)
        out_specs = [following(aval.shape, entries) for aval in results]

        def finish(partial: jax.Array, out_spec: PartitionSpec) -> jax.Array:
            summed = [
                e
                for e, kept in zip(entries, out_spec, strict=True)
                if not kept and shard_count(mesh, e) > 1
            ]
            return _summed_over(partial, sum(map(_names, summed), ()))

        with _using(mesh):
            outputs = jax.shard_map(
                lambda *shards: list(map(finish, f(*shards), out_specs)),
                mesh=mesh,
                in_specs=in_specs,
                out_specs=out_specs,
                axis_names=frozenset(mesh.explicit_axes),
                check_vma=False,
            )(*(_reshard(x, mesh, s) for x, s in zip(operands, in_specs, strict=True)))
            return [
                _reshard(y, mesh, a.sharding.spec) for y, a in zip(outputs, results, strict=True)
            ]

    return run


def left_to_partitioner(f: Function, results: Sequence[ShapedArray]) -> Function:
    """Lets XLA shard the inside of `f`, whose reshapes have no rule under explicit sharding."""

    def run(*operands: jax.Array) -> list[jax.Array]:
        mesh = mesh_of(map(jax.typeof, operands))
        shardings = [aval.sharding.spec for aval in results]
        with _using(mesh):
            return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=shardings)(
                *operands
            )

    return run


def in_parts(f: Function, parts: int, results: Sequence[ShapedArray]) -> Function:
    """Splits the leading axis into `parts`, for an `f` that takes them as one more axis.

    XLA partitions a custom call only along an axis that all its buffers have. So an operand
    without the leading axis is repeated for each part, and such a result is summed over them.
    """

    def split(x: jax.Array) -> jax.Array:
        if x.shape[0] == 1:
            return jnp.broadcast_to(x, (parts, *x.shape))
        return x.reshape(parts, x.shape[0] // parts, *x.shape[1:])

    def join(y: jax.Array, aval: ShapedArray) -> jax.Array:
        return y.sum(0) if aval.shape[0] == 1 else y.reshape(aval.shape)

    return lambda *operands: list(map(join, f(*map(split, operands)), results))
