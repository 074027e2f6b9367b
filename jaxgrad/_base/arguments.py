"""Turns arguments into hashable values, with errors that name the function and the argument."""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

_ARRAY_TYPES: tuple[Any, ...] = (jax.Array, np.ndarray, np.generic, bool, int, float, complex)

# While tracing, so that each call is an equation of its own, and is lowered for its own neighbours.
# That is what True meant before JAX 0.11.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# XLA counts an array's bytes in an int64.
_MAX_BYTES = 2**63 - 1

# No array has this many axes. A longer sequence is refused before it is read.
_MAX_ENTRIES = 1024


def array(value: Any, function: str, name: str) -> ArrayLike:
    """Accepts what jnp does: arrays, scalars and objects with ``__jax_array__``, but not lists."""
    if isinstance(value, _ARRAY_TYPES):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    if jax.export.is_symbolic_dim(value):
        return jnp.asarray(value)
    if hasattr(value, "__array__") and jax.extend.core.valid_jaxtype(value):
        return value  # One of JAX's own stand-ins for a constant.
    raise TypeError(f"{function}: {name} must be an array or a scalar, got {type(value)}")


def optional_array(value: Any, function: str, name: str) -> ArrayLike | None:
    return None if value is None else array(value, function, name)


def staged(*, arrays: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Jits a function whose first arguments are arrays or None, and whose others are static."""

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(f)
        def converting(*args: Any) -> Any:
            # `jax.disable_jit` and `jax.debug_nans` call the function with what the user gave.
            given = (x if x is None else _on_current_mesh(x) for x in args[:arrays])
            return f(*given, *args[arrays:])

        static = range(arrays, len(inspect.signature(f).parameters))
        return jax.jit(converting, static_argnums=tuple(static), inline=_INLINE)

    return decorate


def _on_current_mesh(x: Any) -> jax.Array:
    """An array from the host has no mesh, and jnp's results have the one that is set."""
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(x).sharding.mesh.empty:
        return jax.sharding.reshard(x, jax.P(*[None] * x.ndim))
    return x


def promoted(x: jax.Array, function: str) -> jax.Array:
    """Integers and booleans as floats, for an op that takes their means."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    if not (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == jnp.bool_):
        raise TypeError(f"{function}: the input must be numbers, got {x.dtype}")
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def real_array(x: jax.Array, function: str, name: str) -> jax.Array:
    """As `promoted`, for an op that takes no complex numbers."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    if not (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == jnp.bool_):
        raise TypeError(f"{function}: {name} must be real numbers, got {x.dtype}")
    return promoted(x, function)


def real(value: Any, function: str, name: str) -> float:
    """A static, finite number."""
    if isinstance(value, jax.core.Tracer):
        context = f"{function}: {name} must be static, but it is traced."
        value = jax.extend.core.concrete_or_error(None, value, context)
    is_number = isinstance(value, _ARRAY_TYPES) and not np.ndim(value) and np.isrealobj(value)
    if not is_number:
        raise TypeError(f"{function}: {name} must be a real number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{function}: {name} must be finite, got {value}")
    return float(value)


def integer(value: Any, function: str, name: str, minimum: int | None = None) -> int:
    """A static integer. A symbolic dimension passes as it is."""
    if type(value) is not int:
        if not is_static(value):
            return value
        if isinstance(value, jax.core.Tracer):
            context = f"{function}: {name} must be static, but it is traced."
            value = jax.extend.core.concrete_or_error(None, value, context)
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{function}: {name} must be an integer, got {value!r}") from None
    if minimum is not None and value < minimum:
        raise ValueError(f"{function}: {name} must be at least {minimum}, got {value}")
    return value


def is_sequence(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return True
    return (
        isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )


def entries(value: Any, function: str, name: str) -> list[Any]:
    """The items of a sequence that has one for each axis, or else the value itself."""
    if not is_sequence(value):
        return [value]
    items = list(itertools.islice(value, _MAX_ENTRIES + 1))
    if len(items) > _MAX_ENTRIES:
        raise ValueError(f"{function}: {name} must have at most {_MAX_ENTRIES} entries, got more")
    return items


def integers(value: Any, function: str, name: str, minimum: int | None = None) -> tuple[int, ...]:
    """One static integer or a sequence of them, as a tuple."""
    if type(value) is int:
        return (integer(value, function, name, minimum),)
    return tuple(
        [integer(item, function, name, minimum) for item in entries(value, function, name)]
    )


def flag(value: Any, function: str, name: str) -> bool:
    if type(value) is bool:
        return value
    if isinstance(value, np.bool_ | np.integer | int) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{function}: {name} must be True or False, got {value!r}")


def padding_name(value: str, function: str) -> str:
    if value.upper() not in ("SAME", "SAME_LOWER", "VALID"):
        raise ValueError(
            f"{function}: padding must be 'SAME', 'SAME_LOWER' or 'VALID', got {value!r}"
        )
    return value.upper()


def distinct_axes(axes: Sequence[int], ndim: int, function: str, name: str) -> tuple[int, ...]:
    """The axes counted from the front, in their given order."""
    for axis in axes:
        if not -ndim <= axis < ndim:
            raise ValueError(
                f"{function}: {name} {axis} is out of bounds for an array of dimension {ndim}"
            )
    positive = tuple(axis % ndim for axis in axes)
    if len(set(positive)) < len(positive):
        raise ValueError(f"{function}: {name} must not name an axis twice, got {tuple(axes)}")
    return positive


def is_static(*sizes: Any) -> bool:
    """Whether none of the sizes is a symbolic dimension."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def check_size(shape: Sequence[int], dtype: DTypeLike, function: str, name: str) -> None:
    """Refuses a result that XLA could not address. An empty axis does not excuse the others."""
    sizes = [max(size, 1) for size in shape if is_static(size)]
    if math.prod(sizes) * getattr(dtype, "itemsize", 1) > _MAX_BYTES:
        raise ValueError(
            f"{function}: {name} is too large: a result of shape {tuple(shape)} would take more "
            "than 2**63 bytes"
        )
