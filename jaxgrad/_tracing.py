"""Traces a function of any pytrees, for `optimize` and `explain`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax.core import Atom, ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import partial_eval as pe

_JAX, _JAXGRAD = (os.path.dirname(file) + os.sep for file in (jax.__file__, __file__))


@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays: flags, sizes and the functions in an equinox module remain."""

    structure: Any
    # Each leaf beside its type, since 1, 1.0 and True are equal. None marks an array.
    leaves: tuple[tuple[type, Any] | None, ...]

    def filled(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf[1] for leaf in self.leaves]
        return self.structure.unflatten(leaves)


jax.tree_util.register_static(Skeleton)


def is_array(leaf: Any) -> bool:
    return (
        hasattr(leaf, "shape")
        and hasattr(leaf, "dtype")
        and not isinstance(leaf, np.generic | type)
    )


def split(tree: Any) -> tuple[Skeleton, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    others = tuple([None if is_array(leaf) else (type(leaf), leaf) for leaf in leaves])
    arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
    return Skeleton(structure, others), arrays


def on_arrays(f: Callable[..., Any], arguments: Skeleton) -> Callable[..., tuple[Skeleton, Any]]:
    """`f` as a function from the arrays in its `(args, kwargs)` to its split result."""

    def flat(*arrays: Any) -> tuple[Skeleton, Any]:
        args, kwargs = arguments.filled(arrays)
        return split(f(*args, **kwargs))

    return flat


def type_of(atom: Atom) -> ShapedArray:
    """The type of a variable or a literal that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def is_own_file(path: str) -> bool:
    """Whether this is a source file of JAX or of jaxgrad."""
    return path.startswith((_JAX, _JAXGRAD))


def calls_library_op(eqn: JaxprEqn) -> bool:
    """Whether this is the `jit` inside a jnp or jaxgrad op, whose body names its first caller."""
    path = eqn.primitive.name == "jit" and eqn.params["jaxpr"].jaxpr.debug_info.func_filename
    return bool(path and path.startswith((_JAX, _JAXGRAD + "ops")))
