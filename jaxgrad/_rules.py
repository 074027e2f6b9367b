"""What an op tells the shared machinery about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from jaxgrad._kernels import KernelCall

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


@dataclass(frozen=True)
class Rules:
    """One primitive. Each function takes its `Spec` and then its operands, all of one rank."""

    name: str
    # Abstract values to those of the results.
    types: Callable[..., Any]
    # Arrays to results, in plain XLA ops. It never sees an empty operand or result.
    xla: Callable[..., Any]
    # Anything with a shape and a dtype to the custom call.
    kernel: Callable[..., KernelCall]
    # Whether the kernel adds or multiplies. If not, it takes any dtype of whole bytes.
    computes: bool
    multiple_results: bool = False
    # How many of the first operands must have `vmap`'s axis in full. The rest may broadcast.
    full_operands: int = 1
    # Whether the "auto" rule asks where the first operand comes from, which rules out JAX's cache
    # of lowerings.
    depends_on_origin: bool = False

    def as_list(self, results: Any) -> list[Any]:
        return list(results) if self.multiple_results else [results]


def inserted(entries: tuple[T, ...], axis: int, entry: T) -> tuple[T, ...]:
    return (*entries[:axis], entry, *entries[axis:])


def replaced(entries: tuple[T, ...], axis: int, entry: T) -> tuple[T, ...]:
    return (*entries[:axis], entry, *entries[axis + 1 :])
