"""The primitives that jaxgrad's functions trace to, for code that interprets jaxprs.

Each op and each gradient has one, such as ``tile_p`` and ``tile_grad_p``. `dir` lists them.
Each has two parameters: ``spec``, a frozen description of the op's arguments, and
``implementation``, a name or measured `Choices`. All operands and results of one equation have
the same rank.

``rewritten_p`` is what `jaxgrad.jit` puts into a program. It stands for the jaxpr in its ``ours``.
"""

from typing import Any

from jax.extend.core import Primitive

from jaxgrad._core.op import OPS
from jaxgrad._dispatch.rewritten import rewritten_p
from jaxgrad._native import backends
from jaxgrad.ops import product  # noqa: F401 (it has no public function to import it)
from jaxgrad.ops.primitive import COMPOSITES

# The custom calls that the primitives can lower to. `jax.export` takes only those it is told of.
KERNEL_TARGETS = backends.targets()


def _by_name() -> dict[str, Primitive]:
    return {f"{p.name.removeprefix('jaxgrad_')}_p": p for p in (*OPS, *COMPOSITES, rewritten_p)}


def __dir__() -> list[str]:
    return ["KERNEL_TARGETS", *sorted(_by_name())]


def __getattr__(name: str) -> Any:
    if found := (_by_name() | {"__all__": __dir__()}).get(name):
        return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
