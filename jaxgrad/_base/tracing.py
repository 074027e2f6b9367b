"""Traces a function of any pytrees, for `optimize` and `explain`."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.extend.core
import numpy as np
from jax.core import Atom, ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, get_opaque_trace_state
from jax.interpreters import partial_eval as pe

_JAX, _JAXGRAD = (
    os.path.dirname(file) + os.sep for file in (jax.__file__, os.path.dirname(__file__))
)


@dataclass(frozen=True)
class Static:
    """A leaf that is no array. It is compared by its traits as well as by its value."""

    value: Any
    traits: Any


@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays: flags, sizes and the functions in an equinox module remain."""

    structure: Any
    leaves: tuple[Static | None, ...]  # None marks an array.
    traits: Any  # Those of the keys and static fields in the structure.

    def filled(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf.value for leaf in self.leaves]
        return self.structure.unflatten(leaves)


jax.tree_util.register_static(Skeleton)

_DEEPEST = 8  # An object may hold itself.


def _traits(value: Any, depth: int = _DEEPEST) -> Any:
    """What tells equal values apart: 1 from True, 0.0 from -0.0, and objects that hold those."""
    kind = type(value)
    if kind.__eq__ is object.__eq__ or kind in (str, int, bool) or not depth:
        return kind
    if isinstance(value, numbers.Number | range):
        return repr(value), kind
    if isinstance(value, frozenset):
        return frozenset((item, _traits(item, depth - 1)) for item in value)
    if isinstance(value, tuple | list):
        parts = value
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, f.name, None) for f in dataclasses.fields(value) if f.compare]
    else:  # Only numbers, since its other attributes may be caches.
        parts = [
            x for x in getattr(value, "__dict__", {}).values() if isinstance(x, numbers.Number)
        ]
    return kind, *[_traits(part, depth - 1) for part in parts]


def is_array(leaf: Any) -> bool:
    return (
        hasattr(leaf, "shape")
        and hasattr(leaf, "dtype")
        and not isinstance(leaf, np.generic | type)
    )


def is_scalar(leaf: Any) -> bool:
    """Whether this is a NumPy scalar that JAX can trace."""
    return isinstance(leaf, np.generic) and jax.extend.core.valid_jaxtype(leaf)


def split(tree: Any, scalars: bool = False) -> tuple[Skeleton, list[Any]]:
    """`scalars` counts NumPy's as arrays."""
    leaves, structure = jax.tree.flatten(tree)
    others = [
        None if is_array(x) or (scalars and is_scalar(x)) else Static(x, _traits(x)) for x in leaves
    ]
    arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
    nodes: list[Any] = []
    structure.walk(lambda _, data: nodes.append(data), id, leaves)  # type: ignore[attr-defined]
    traits = tuple([_traits(data) for data in nodes if data is not None])
    return Skeleton(structure, tuple(others), traits), arrays


def on_arrays(f: Callable[..., Any], arguments: Skeleton) -> Callable[..., tuple[Skeleton, Any]]:
    """`f` as a function from the arrays in its `(args, kwargs)` to its split result."""

    def flat(*arrays: Any) -> tuple[Skeleton, Any]:
        args, kwargs = arguments.filled(arrays)
        return split(f(*args, **kwargs))

    return flat


def type_of(atom: Atom) -> ShapedArray:
    """The type of a variable or a literal that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def rank_of(atom: Atom) -> int:
    """0 for what has no shape, such as a token."""
    return len(getattr(atom.aval, "shape", ()))


def parts_of_scan(eqn: JaxprEqn, body: Jaxpr) -> tuple[int, int]:
    """How many constants it has, and how many carries. Anything else has one more axis outside."""

    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(rank_of(a) == rank_of(b) for a, b in zip(outer, inner, strict=True))

    carried = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carried, carried


_WIDE = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


def allowing_types(types: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """A context in which to trace on these types. A program may have turned x64 on only briefly."""
    if jax.enable_x64.value or not any(getattr(t, "dtype", None) in _WIDE for t in types):
        return contextlib.nullcontext()
    return jax.enable_x64(True)


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad` or any other transformation."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


def is_own_file(path: str) -> bool:
    """Whether this is a source file of JAX or of jaxgrad."""
    return path.startswith((_JAX, _JAXGRAD))


def calls_library_op(eqn: JaxprEqn) -> bool:
    """Whether this is the `jit` inside a jnp or jaxgrad op, whose body names its first caller."""
    path = eqn.primitive.name == "jit" and eqn.params["jaxpr"].jaxpr.debug_info.func_filename
    return bool(path and path.startswith((_JAX, _JAXGRAD + "ops")))


def is_static_array(aval: Any) -> bool:
    """Whether this is the type of an array whose sizes are known."""
    return isinstance(aval, ShapedArray) and all(type(n) is int for n in aval.shape)
