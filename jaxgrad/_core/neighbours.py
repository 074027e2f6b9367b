"""What is known of the ops around one of ours."""

import enum
from dataclasses import dataclass
from typing import Self


class Place(enum.Enum):
    """Where an operand or a result would be, were the op left to XLA."""

    FUSABLE = enum.auto()  # XLA may never write it out. Also what is assumed of the unknown.
    BROADCAST = enum.auto()  # An operand that XLA would never write out, as a sum's cotangent.
    SLICED = enum.auto()  # A result of which only a small part is read.
    CONSTANT = enum.auto()  # An operand that XLA can work out while it compiles.
    MEMORY = enum.auto()  # An argument or a result of the program, or what an unfused op reads.
    UNFUSED = enum.auto()  # The result of a convolution, an FFT, a loop or a custom call.
    MATRIX_PRODUCT = enum.auto()  # In memory, unless XLA folds a plain sum into the product.

    @property
    def in_memory(self) -> bool:
        return self not in (Place.FUSABLE, Place.BROADCAST, Place.SLICED)


class Summed(enum.IntEnum):
    """How a broadcast reaches a sum, with no array on the way that XLA would have to build."""

    NEVER = 0
    INSIDE = 1  # Its outermost axis is kept.
    OUTERMOST = 2
    MOVED = 3  # On the way, any axis may become the outermost.


@dataclass(frozen=True)
class Neighbours:
    operands: tuple[Place, ...]
    results: tuple[Place, ...]
    # A result may go into an in-place update of an array that the op reads. XLA:CPU can fuse the
    # two, and then reads what it has overwritten.
    written_back: bool = True
    summed: Summed = Summed.NEVER  # Of a result.
    in_loop: bool = False
    on_host: bool = False  # It is inside `compute_on("device_host")`.
    masked: bool = False  # An operand was cast from booleans.
    # It is the dense convolution or the pooling at an end of a chain of elementwise ops, which
    # nothing else reads.
    pipelined: bool = False

    @classmethod
    def unknown(cls, operands: int, results: int) -> Self:
        return cls((Place.FUSABLE,) * operands, (Place.FUSABLE,) * results)

    def merged(self, other: "Neighbours") -> "Neighbours":
        """What holds for an equation that runs among these neighbours and among the `other`."""

        def common(a: Place, b: Place) -> Place:
            return a if a is b else Place.MEMORY if a.in_memory and b.in_memory else Place.FUSABLE

        return Neighbours(
            tuple(map(common, self.operands, other.operands)),
            tuple(map(common, self.results, other.results)),
            self.written_back or other.written_back,
            max(self.summed, other.summed),
            self.in_loop or other.in_loop,
            self.on_host or other.on_host,
            self.masked or other.masked,
            self.pipelined and other.pipelined,
        )
