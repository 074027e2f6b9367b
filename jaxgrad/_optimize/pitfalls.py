"""The mistakes that `optimize`'s rule for static values invites, each with its error or warning."""

import gc
import sys
import types
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxgrad._base.tracing import Skeleton, is_array

# A flag has two values and a mode three. A leaf with this many is likely a counter or a rate.
_MANY_VALUES = 4


def _named_leaves(args: Any, kwargs: Any, **options: Any) -> Iterator[tuple[str, Any]]:
    for name, tree in (("args", args), ("kwargs", kwargs)):
        for path, leaf in jax.tree.leaves_with_path(tree, **options):
            yield name + jax.tree_util.keystr(path), leaf


def check_hashable(args: Any, kwargs: Any) -> None:
    for name, leaf in _named_leaves(args, kwargs):
        if not is_array(leaf) and type(leaf).__hash__ is None:
            raise TypeError(
                f"optimize: {name} must be an array or hashable, got {type(leaf)}"
            ) from None


class Recompiles:
    """Warns, once, of a static leaf that keeps taking new values."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._values: dict[tuple[Any, int], set[Any]] | None = defaultdict(set)

    def note(self, arguments: Skeleton) -> None:
        for position, leaf in enumerate(arguments.leaves):
            if leaf is None or self._values is None:
                continue
            values = self._values[arguments.structure, position]
            values.add(leaf)
            if len(values) == _MANY_VALUES:
                self._values = None
                placeholders = arguments.structure.unflatten([0] * len(arguments.leaves))
                name, _ = list(_named_leaves(*placeholders))[position]
                warnings.warn(
                    f"optimize: {self._function} has been compiled for {_MANY_VALUES} values of "
                    f"{name}, which is static since it is no array. Use jaxgrad.jit, which traces "
                    "Python numbers, or pass an array.",
                    RuntimeWarning,
                    stacklevel=1,
                )


def check_no_tracer(function: str, results: Skeleton) -> None:
    """A result that is no pytree is kept as it is, and so must hold nothing that is traced."""
    for leaf in filter(None, results.leaves):
        seen, pending = set(), [leaf.value]
        while pending:
            if isinstance(item := pending.pop(), jax.core.Tracer):
                raise TypeError(
                    f"optimize: {function} returns a {type(leaf.value)} that holds traced arrays. "
                    "Make it a pytree, for example with jax.tree_util.register_dataclass."
                )
            if id(item) in seen or isinstance(item, type | types.ModuleType | types.FrameType):
                continue
            seen.add(id(item))
            if isinstance(item, types.FunctionType):  # Its globals lead everywhere.
                pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
            else:
                pending += gc.get_referents(item)


def nnx_state(args: Any, kwargs: Any) -> dict[str, tuple[Any, list[Any]]]:
    """Each of flax's mutable variables among the arguments, and its arrays, by its name."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return {}
    leaves = _named_leaves(args, kwargs, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {name: (x, jax.tree.leaves(x)) for name, x in leaves if isinstance(x, nnx.Variable)}


def check_no_lost_update(
    function: str, before: Mapping[str, Any], after: Mapping[str, Any], outputs: Sequence[Any]
) -> None:
    """What a forward pass leaves behind is often of no interest, so losing that only warns."""
    returned, lost = set(map(id, outputs)), {}
    for name, (variable, arrays) in after.items():
        given = before[name][1] if name in before else []
        if set(map(id, arrays)) - set(map(id, given)) - returned:
            lost[name] = variable
    if not lost:
        return
    nnx = sys.modules["flax.nnx"]
    by_products = nnx.BatchStat | nnx.RngState | nnx.Intermediate
    needed = [name for name, variable in lost.items() if not isinstance(variable, by_products)]
    message = (
        f"optimize: {function} updates a copy of {[*needed, *lost][0]}, and the update is lost. "
        "Use nnx.jit under jaxgrad.enable(), or return the updated object."
    )
    if needed:
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=1)
