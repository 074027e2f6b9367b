"""What an op goes by when it says whether its kernel beats XLA. docs/dispatch.md has the rules.

A custom call is a fusion barrier: its operands and results must be written to memory. So the rules
come from whole training steps, not from an op's own speed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxgrad._core.neighbours import Neighbours, Place
from jaxgrad._native.call import KernelCall

# Below this much traffic, a kernel's set-up and the fusion that it prevents outweigh its speed.
MIN_BYTES = 512 << 10
# XLA:CPU compiles a loop whole, or runs it for next to nothing, if it moves less than this.
_SMALL_LOOP_BYTES = 16 << 10
# An array this many times smaller than an op's largest costs little to write to memory.
_MINOR = 4
# Before 0.12, XLA often folds elementwise ops into a float32 sum, and then beats a kernel.
XLA_FOLDS_INTO_SUMS = jax.__version_info__ < (0, 12)


class Verdict(NamedTuple):
    kernel: bool
    reason: str
    for_speed: bool = True  # If not, no measurement overturns it.


TOO_SMALL = Verdict(False, "it is too small to gain from a kernel")
FUSES = Verdict(False, "XLA can fuse it with its neighbours")
NOTHING_TO_FUSE = Verdict(True, "its arrays are in memory anyway")
COTANGENT_IN_MEMORY = Verdict(True, "its cotangent is in memory already")
NOT_FLOAT32_ROWS = Verdict(True, "XLA sums quickly only over float32 rows")
SLOW_SUM = Verdict(True, "XLA would build its terms, and then sum them slowly")


@dataclass(frozen=True)
class Use:
    """One use of an op. `call` has the buffers of one device."""

    spec: Any
    call: KernelCall
    neighbours: Neighbours

    @property
    def is_free(self) -> bool:
        """Whether the kernel would write no large array that XLA would have fused away."""
        buffers = self.call.operands + self.call.results
        places = self.neighbours.operands + self.neighbours.results
        minor = max(buffer.size for buffer in buffers) // _MINOR
        return all(p.in_memory or b.size <= minor for b, p in zip(buffers, places, strict=True))


def where_free(use: Use) -> Verdict:
    """For an op that XLA runs at little cost inside a fusion."""
    if use.call.nbytes < MIN_BYTES:
        return TOO_SMALL
    return NOTHING_TO_FUSE if use.is_free else FUSES


def nearly_always(use: Use) -> Verdict:
    """For an op that XLA runs so slowly that no fusion makes up for it."""
    if use.neighbours.in_loop and use.call.nbytes < _SMALL_LOOP_BYTES:
        return Verdict(False, "a kernel would stop XLA from compiling a small loop whole")
    if all(place is Place.SLICED for place in use.neighbours.results):
        return Verdict(False, "XLA computes only the slice that is read")
    return Verdict(True, "XLA's own is much slower")


def at_the_limit(use: Use) -> Verdict:
    """There are no GPU timings, so a kernel is taken only where XLA's plan is plainly worse."""
    return Verdict(False, "XLA's plan is already close to the memory limit")
