"""The rules by which "auto" picks an op's implementation. docs/dispatch.md is written from them.

A custom call is a fusion barrier: its operands and results must be written to memory. So the rules
come from whole training steps, not from an op's own speed.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxgrad._core.neighbours import Neighbours, Place
from jaxgrad._native.call import KernelCall

# Below this much traffic, a kernel's set-up and the fusion that it prevents outweigh its speed.
MIN_BYTES = 512 << 10
# XLA:CPU compiles a loop whole, or runs it for next to nothing, if it moves less than this.
_SMALL_LOOP_BYTES = 16 << 10
# An array this many times smaller than an op's largest costs little to write to memory.
_MINOR = 4
# XLA gathers rows of this many elements at the memory's speed.
WIDE_GATHER = 16
# Before 0.12, XLA often folds elementwise ops into a float32 sum, and then beats a kernel.
XLA_FOLDS_INTO_SUMS = jax.__version_info__ < (0, 12)


class Runs(enum.Enum):
    KERNEL = "kernel"
    XLA_VERSION = "XLA version"  # Ours, which here beats what JAX writes.
    AS_WRITTEN = "as written"  # The program's own equations. A direct call has the XLA version.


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


@dataclass(frozen=True)
class Rule:
    """An op has a list of these for each platform, and the first that applies decides."""

    id: str  # Files of choices hold it, so it never changes. Each is once in a list.
    runs: Runs
    reason: str  # For `explain`.
    condition: str = "Otherwise"  # What `applies` tests, for the manual.
    applies: Callable[[Use], Any] = lambda use: True
    for_speed: bool = True  # If not, no measurement overturns it.

    def where(self, condition: str, applies: Callable[[Use], Any]) -> "Rule":
        """The same rule, with another condition."""
        return replace(self, condition=condition, applies=applies)


def among(rules: Iterable[Rule], kind: str, is_one: Callable[[Use], Any]) -> list[Rule]:
    """The rules, for one kind of use alone."""

    def narrowed(rule: Rule) -> Rule:
        condition = f"{kind}: {rule.condition[0].lower()}{rule.condition[1:]}"
        return rule.where(condition, lambda use: is_one(use) and rule.applies(use))

    return list(map(narrowed, rules))


SMALL = Rule(
    "small",
    Runs.AS_WRITTEN,
    "it is too small to gain from a kernel",
    f"Under {MIN_BYTES >> 10} KiB",
    lambda use: use.call.nbytes < MIN_BYTES,
)
IN_MEMORY = Rule(
    "in_memory",
    Runs.KERNEL,
    "its arrays are in memory anyway",
    "Its large arrays are in memory",
    lambda use: use.is_free,
)
SMALL_LOOP = Rule(
    "small_loop",
    Runs.AS_WRITTEN,
    "a kernel would stop XLA from compiling a small loop whole",
    f"Under {_SMALL_LOOP_BYTES >> 10} KiB, inside a loop",
    lambda use: use.neighbours.in_loop and use.call.nbytes < _SMALL_LOOP_BYTES,
)
SLICED = Rule(
    "sliced",
    Runs.AS_WRITTEN,
    "XLA computes only the slice that is read",
    "Only a small slice of the result is read",
    lambda use: all(place is Place.SLICED for place in use.neighbours.results),
)
FUSES = Rule("fuses", Runs.AS_WRITTEN, "XLA can fuse it with its neighbours")
COTANGENT_IN_MEMORY = Rule("cotangent_in_memory", Runs.KERNEL, "its cotangent is in memory already")
NOT_FLOAT32_ROWS = Rule("not_float32_rows", Runs.KERNEL, "XLA sums quickly only over float32 rows")
SLOW_SUM = Rule("slow_sum", Runs.KERNEL, "XLA would build its terms, and then sum them slowly")
# There are no GPU timings, so there a kernel is taken only where XLA's plan is plainly worse.
AT_THE_LIMIT = Rule(
    "at_the_limit", Runs.AS_WRITTEN, "XLA's plan is already close to the memory limit"
)

# For an op that XLA runs at little cost inside a fusion.
WHERE_FREE = SMALL, IN_MEMORY, FUSES
# For an op that XLA runs so slowly that no fusion makes up for it.
NEARLY_ALWAYS = SMALL_LOOP, SLICED, Rule("slow", Runs.KERNEL, "XLA's own is much slower")
