"""The record of an op, and the registry of them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from jax.extend.core import Primitive

from jaxgrad._core.rules import AT_THE_LIMIT, Rule, Use
from jaxgrad._native.call import KernelCall

T = TypeVar("T")


class Spec:
    """An op's arguments as one frozen, hashable value, with an entry for each axis."""

    def with_axis(self, axis: int) -> Self:
        """The same op on arrays that have one more axis, which it leaves alone."""
        raise NotImplementedError

    def batch_axis(self, preferred: int) -> int:
        """Where `vmap` should put its axis."""
        return preferred

    def mixes(self, axis: int) -> bool:
        """Whether a shard of the result needs more than the same shard of the operands."""
        raise NotImplementedError

    def partitioned(self, shards: tuple[int, ...]) -> Self:
        """The same op for the XLA version, where each axis may be cut into this many shards."""
        return self


@dataclass(frozen=True, eq=False)
class Op:
    """One primitive. Lowering, the rewrite, `explain` and the self-check know it only by this.

    `types`, `xla`, `kernel` and `in_jax` take its `Spec` and then its operands, all of one rank.
    """

    name: str
    # Abstract values to those of the results.
    types: Callable[..., Any]
    # Arrays to results, in plain XLA ops. It never sees an empty operand or result.
    xla: Callable[..., Any]
    # Anything with a shape and a dtype to the custom call, or past a limit to a ValueError.
    kernel: Callable[..., KernelCall]
    # Whether the kernel adds or multiplies. If not, it takes any dtype of whole bytes.
    computes: bool
    # When "auto" takes the kernel.
    on_cpu: Sequence[Rule]
    on_gpu: Sequence[Rule] = (AT_THE_LIMIT,)  # None at all, if it has no CUDA kernel.
    # Whether its kernel is usually taken whatever the neighbours, which may then count on its
    # arrays being in memory.
    anchors: Callable[[Any], bool] = lambda spec: False
    # Whether its gradient may gain from a kernel where the op itself does not.
    gains_backward: Callable[[Use], bool] = lambda use: False
    # Whether XLA:CPU's faults can strike what JAX writes for it, so that it goes in to avoid them.
    guards: bool = False
    # Whether XLA:CPU runs what JAX writes for it tile by tile with a convolution before it, and an
    # XLA version that it runs so too.
    pipelines: Callable[[Any], bool] = lambda spec: False
    pipelined_xla: Callable[..., Any] | None = None
    # XLA multiplies by a mask with a select. This is a version in which it still sees the mask.
    with_mask: Callable[..., Any] | None = None
    # If its XLA version may end in a broadcast: from the spec and the operand's shape to the shapes
    # before and after that.
    broadcasts: Callable[[Any, tuple[int, ...]], tuple[Sequence[int], Sequence[int]]] | None = None
    # Whether each result is one of its operand's elements, so that it makes no NaN.
    only_selects: Callable[[Any], bool] = lambda spec: False
    # How many of the first operands it reads, if there are more that only its derivatives need.
    arity: int | None = None
    multiple_results: bool = False
    # How many of the first operands must have `vmap`'s axis in full. The rest may broadcast.
    full_operands: int = 1
    # For each result, the spec and the positions of the operands that would give it alone.
    parts: Callable[[Any], list[tuple[Any, tuple[int, ...]]]] | None = None
    # If its kernel may be quicker on a restated problem: from the spec, a function that calls the
    # kernel with any spec and operands, and the operands, to a list of the results.
    around_kernel: Callable[..., list[Any]] | None = None
    # As `xla`, where XLA:CPU runs another way of writing it faster.
    xla_on_cpu: Callable[..., Any] | None = None
    # As `xla`, where JAX's own derivatives of that would be slow or inaccurate.
    in_jax: Callable[..., Any] | None = None
    # Whether that has rules under explicit sharding. If not, XLA is left to shard its inside.
    in_jax_shards: bool = False
    # If it is bound by arithmetic: from the spec and the operands to its multiply-adds.
    multiply_adds: Callable[..., float] = lambda spec, *operands: 0
    # From the spec and arrays of ones to operands that take a typical time.
    sample: Callable[..., Sequence[Any]] = lambda spec, *ones: ones
    # A call that needs this op and its gradient, on an array of shape (3, 11, 50, 35).
    example: Callable[[Any], Any] | None = None

    def as_list(self, results: Any) -> list[Any]:
        return list(results) if self.multiple_results else [results]


OPS: dict[Primitive, Op] = {}


def inserted(entries: tuple[T, ...], axis: int, entry: T) -> tuple[T, ...]:
    return (*entries[:axis], entry, *entries[axis:])


def replaced(entries: tuple[T, ...], axis: int, entry: T) -> tuple[T, ...]:
    return (*entries[:axis], entry, *entries[axis + 1 :])
