"""Decides which offers to take.

A custom call is a fusion barrier: its operands and results are written to memory. That is free
where they would be anyway, and a loss where XLA would have fused them away.
"""

import math

import jax.numpy as jnp
from jax.extend.core import Var

from jaxgrad._config import Choice
from jaxgrad._dispatch import XLA_FOLDS_INTO_SUMS
from jaxgrad._optimize.expansions import EXPANSIONS, REDUCTIONS
from jaxgrad._optimize.flips import FLIPS
from jaxgrad._optimize.graph import Graph, Op, without_units
from jaxgrad._optimize.memory import Memory
from jaxgrad._optimize.pools import POOLS
from jaxgrad._tracing import type_of
from jaxgrad.ops.pooling import avg_pool_p
from jaxgrad.ops.product import multiply_grad_p, multiply_p
from jaxgrad.ops.ragged import ragged_repeat_grad_p, ragged_repeat_p

# An array this many times smaller than an op's largest costs little to write to memory.
_MINOR = 4

# Below this many elements, XLA:CPU fuses a sum too, and may compile a whole loop to one kernel.
_LARGE = 2**16

# XLA's own versions of these are so much slower that no fusion makes up for it.
_SLOW_IN_XLA = (*POOLS, ragged_repeat_p, ragged_repeat_grad_p)


def place(graph: Graph, memory: Memory, default: Choice, in_loop: bool) -> dict[Op, Choice]:
    """The offers to take, each with its implementation."""
    offers = [op for var, op in graph.ops.items() if var is op.results[0].atom]
    if default != "auto":
        return {op: choice for op in offers if (choice := _as_told(op, memory, default))}

    singles = [part for op in offers for part in op.parts or [op]]
    taken: dict[Op, Choice] = {}

    def take(op: Op) -> None:
        taken[op] = "alone"
        memory.store(view.atom for view in op.operands + op.results)

    def is_free(op: Op) -> bool:
        small_in_loop = in_loop and _size(op) < _LARGE
        return not (_extra_arrays(op, memory) or small_in_loop or _scales_by_constant(op, graph))

    for op in singles:
        if _pools_globally(op):  # Its gradient is a broadcast, which "auto" lets XLA fuse.
            taken[op] = "auto"
        elif op.primitive in _SLOW_IN_XLA or _is_unsafe_flip(op, memory):
            take(op)
    for op in filter(is_free, singles):
        if not (op.primitive is avg_pool_p and _pools_globally(op)):
            taken[op] = "alone"

    # What these store is no reason for a product before them to stop XLA fusing with its readers.
    for op in singles:
        if _is_large_sum(op, graph, memory) and graph.is_backward(graph.equation_of(op)):
            if _may_fold_into_sum(op, memory):
                taken.setdefault(op, "auto")
            else:
                take(op)

    # "auto" leaves these to XLA too, but a `jax.grad` around `optimize` then gets the kernel.
    for op in singles:
        if _transposes_to_large_sum(op) and not graph.is_backward(graph.equation_of(op)):
            taken.setdefault(op, "auto")

    for op in offers:
        if op.parts and is_free(op):
            taken[op] = "alone"
            for part in op.parts:
                taken.pop(part, None)
    return taken


def _as_told(op: Op, memory: Memory, default: Choice) -> Choice | None:
    if default == "kernel" or op.primitive in POOLS:  # Our XLA pooling beats `reduce_window`.
        return default
    return "alone" if _is_unsafe_flip(op, memory) else None


def _pools_globally(op: Op) -> bool:
    return op.primitive in POOLS and all(windows.is_global for _, windows in op.spec.axes)


def _is_unsafe_flip(op: Op, memory: Memory) -> bool:
    """XLA:CPU can fuse a reversal into an in-place update of the array that it is still reading."""
    return op.primitive in FLIPS and memory.feeds_update(op.results[0].atom)


def _extra_arrays(op: Op, memory: Memory) -> int:
    """How many large arrays would be written to memory only for the kernel."""
    minor = _size(op) // _MINOR
    views = op.operands + op.results
    return sum(math.prod(view.shape) > minor and not memory.is_stored(view.atom) for view in views)


def _scales_by_constant(op: Op, graph: Graph) -> bool:
    """XLA does that in place, where a kernel needs a second buffer."""
    constants = (graph.constant(view.atom) for view in op.operands)
    return op.primitive is multiply_p and any(value is not None for value in constants)


def _is_large_sum(op: Op, graph: Graph, memory: Memory) -> bool:
    """XLA:CPU hands such a sum to a library, which reads its operands from memory too."""
    of_products = op.primitive is multiply_grad_p and any(any(t.summed) for t in op.spec.terms)
    if not (of_products or op.primitive in REDUCTIONS) or not _is_large_and_real(op):
        return False
    dout = op.operands[0]
    if type_of(graph.origin(dout.atom)[0]).size < dout.atom.aval.size:
        return False  # The cotangent of a sum is a broadcast, which XLA never builds.
    # For a sum over copies, XLA writes one array of products rather than both factors.
    over_copies = without_units(dout.shape) != without_units(dout.atom.aval.shape)
    return not over_copies or _extra_arrays(op, memory) <= 1


def _may_fold_into_sum(op: Op, memory: Memory) -> bool:
    """Whether this XLA may compute the sum's terms as it adds them, and so beat a kernel."""
    atoms = [view.atom for view in op.operands]
    fusible = atoms[0].aval.dtype == jnp.float32 and not any(map(memory.is_unfused_result, atoms))
    return XLA_FOLDS_INTO_SUMS and fusible


def _transposes_to_large_sum(op: Op) -> bool:
    if op.primitive is not multiply_p and op.primitive not in EXPANSIONS:
        return False
    spread = (view.atom for view in op.operands if view.shape != op.results[0].shape)
    return any(isinstance(atom, Var) for atom in spread) and _is_large_and_real(op)


def _is_large_and_real(op: Op) -> bool:
    return _size(op) >= _LARGE and jnp.issubdtype(op.operands[0].atom.aval.dtype, jnp.floating)


def _size(op: Op) -> int:
    """The number of elements in the largest array."""
    return max(math.prod(view.shape) for view in op.operands + op.results)
