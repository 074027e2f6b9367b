"""Describes a custom call, and emits it. xla_ffi/plan/call.h lists the kernels' signatures."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxgrad._native.backends import Backend

# The dtypes that kernels add and multiply in.
INEXACT = frozenset(
    map(np.dtype, (jnp.float16, jnp.bfloat16, np.float32, np.float64, np.complex64, np.complex128))
)


# By name, each an array of integers or one float.
Attributes: TypeAlias = tuple[tuple[str, tuple[int, ...] | float], ...]


class Buffer(NamedTuple):
    """An operand or result as a kernel sees it: the same elements, perhaps in another shape."""

    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def like(cls, array: Any, shape: Sequence[int] | None = None) -> "Buffer":
        return cls(tuple(array.shape if shape is None else shape), array.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class KernelCall:
    """One custom call."""

    name: str
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    attributes: Attributes = ()
    scratch_bytes: int | None = None  # None for a kernel that has no scratch result.
    cuda_bytes: int = 0  # The part of that which only CUDA needs, for offsets or for a sort.
    tables: tuple[np.ndarray, ...] = field(default=(), compare=False)  # Constant operands, last.

    @property
    def nbytes(self) -> int:
        """The bytes that the call must read and write."""
        return sum(buffer.nbytes for buffer in self.operands + self.results)

    def all_results(self, parts: int = 1) -> tuple[Buffer, ...]:
        """The results with the scratch, which has a row for each part of a partitioned call."""
        if self.scratch_bytes is None:
            return self.results
        row = -(-self.scratch_bytes // (64 * parts)) * 64
        return (*self.results, Buffer((parts, row), np.dtype(np.uint8)))

    def strategy(self, backend: Backend) -> str:
        """How the back end would run the call. Past a kernel's limits, raises ValueError."""

        def describe(buffers: Sequence[Buffer]) -> list[tuple[str, int, tuple[int, ...]]]:
            return [(b.dtype.name, b.dtype.itemsize, b.shape) for b in buffers]

        operands = (*self.operands, *map(Buffer.like, self.tables))
        return backend.module.strategy(
            self.name, describe(operands), describe(self.all_results()), dict(self.attributes)
        )

    def emit(
        self, op: str, backend: Backend, operands: Sequence[jax.Array], parts: int = 1
    ) -> list[jax.Array]:
        """Makes `op`'s call. With several `parts`, XLA may split it along every leading axis."""
        views = [x.reshape(view.shape) for x, view in zip(operands, self.operands, strict=True)]
        views = _apart(backend, views)
        views += [jnp.broadcast_to(table, (parts, *table.shape)) for table in self.tables]
        call = replace(self, operands=tuple(map(Buffer.like, views)), tables=())
        if self.scratch_bytes and not backend.has_cuda_kernels:
            call = replace(call, scratch_bytes=self.scratch_bytes - self.cuda_bytes)
        results = _custom_call(op).bind(*views, call=call, prefix=backend.prefix, parts=parts)
        return _apart(backend, results[: len(self.results)])


def _apart(backend: Backend, arrays: list[jax.Array]) -> list[jax.Array]:
    """Gives each a buffer of its own, since no kernel works in place.

    It takes both sides of a call: XLA 0.11.2 fails on some slices of slices that it fuses.
    """
    return jax.lax.optimization_barrier(arrays) if backend.fuses_slices else arrays


def attributes(**values: Any) -> Attributes:
    """A call's attributes, from floats, and from integers, flags and sequences of those."""
    return tuple(
        (name, float(x) if isinstance(x, float | np.floating) else tuple(map(int, np.ravel(x))))
        for name, x in values.items()
    )


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype that sums and products are carried in before they are rounded once."""
    dtype = np.dtype(dtype)
    return (
        np.dtype(np.float32)
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        else dtype
    )


def scratch_for_sums(source: Buffer, results: Sequence[Buffer]) -> int:
    """An upper bound on the room that partial sums can use.

    A kernel splits a long sum among threads only as far as their partial sums fit here.
    """
    terms_per_partial, max_partials = 8, 65536  # Any finer, and partial sums cost more than terms.
    wanted = sum(
        result.size
        * max(accumulator(result.dtype).itemsize, 8)
        * min(source.size // max(result.size, 1) // terms_per_partial, max_partials)
        for result in results
    )
    return min(wanted, source.nbytes // 16 + (512 << 10))


@functools.cache
def _custom_call(op: str) -> Primitive:
    """`jax.ffi.ffi_call` cannot attach a sharding rule, so the call has a primitive of its own.

    There is one for each op, because XLA names an instruction after its primitive, and the profiler
    an event after its instruction.
    """
    primitive = Primitive(f"jaxgrad_{op}_kernel")
    primitive.multiple_results = True
    primitive.def_abstract_eval(_custom_call_types)
    mlir.register_lowering(primitive, _custom_call_lowering)
    return primitive


def _custom_call_types(
    first: ShapedArray, *_: ShapedArray, call: KernelCall, prefix: str, parts: int
) -> list[ShapedArray]:
    whole = first.sharding.update(spec=jax.P())
    return [first.update(*result, False, sharding=whole) for result in call.all_results(parts)]


def _leading_axis_rule(operands: Sequence[Buffer], results: Sequence[Buffer]) -> mlir.ir.Attribute:
    """Shardy's rule for buffers that share their leading axis and no other."""
    sizes = [operands[0].shape[0]]

    def name(factor: int) -> str:
        return "ijklmnopqrstuvwxyz"[factor] if factor < 18 else f"z_{factor - 17}"

    def factors(buffer: Buffer) -> str:
        start = len(sizes)
        sizes.extend(buffer.shape[1:])
        return "[" + ", ".join(map(name, [0, *range(start, len(sizes))])) + "]"

    mapping = "->".join(f"({', '.join(map(factors, side))})" for side in (operands, results))
    extents = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<{mapping} {{{extents}}}, custom>")


def _custom_call_lowering(
    ctx: mlir.LoweringRuleContext, *operands: Any, call: KernelCall, prefix: str, parts: int
) -> Any:
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(int(parts > 1))})}
    if parts > 1:
        extra["sdy.sharding_rule"] = _leading_axis_rule(call.operands, call.all_results(parts))
    lowering = jax.ffi.ffi_lowering(prefix + call.name, extra_attributes=extra)
    typed = {
        k: np.float64(v) if isinstance(v, float) else np.array(v, np.int64)
        for k, v in call.attributes
    }
    return lowering(ctx, *operands, **typed)
