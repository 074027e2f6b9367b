"""`optimize`: the rewrite for a function whose arguments are static unless they are arrays."""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax

from jaxgrad._base import tracing
from jaxgrad._base.tracing import Skeleton
from jaxgrad._optimize import pitfalls
from jaxgrad._optimize.jit import call_rewritten

P = ParamSpec("P")
T = TypeVar("T")


def optimize(f: Callable[P, T]) -> Callable[P, T]:
    """As `jaxgrad.jit`, with the rule of ``equinox.filter_jit`` for what is static.

    Args:
      f: a pure function of pytrees. Arrays are traced, and so are NumPy scalars unless ``f`` needs
        their values. Every other leaf, such as a Python number, is static and must be hashable.

    Returns:
      A compiled function with the arguments, results and effects of ``f``, and a ``lower`` method.

    Examples:
      >>> @jaxgrad.optimize
      ... def upsample(x, factor):
      ...     return jnp.repeat(jnp.repeat(x, factor, 0), factor, 1)
      >>> upsample(jnp.array([[1, 2], [3, 4]]), factor=2)
      Array([[1, 1, 2, 2],
             [1, 1, 2, 2],
             [3, 3, 4, 4],
             [3, 3, 4, 4]], dtype=int32)
      >>> [row.op for row in jaxgrad.explain(upsample, jnp.ones((512, 512)), factor=2)]
      ['repeat']
    """
    if not callable(f):
        raise TypeError(f"optimize: f must be a function, got {type(f)}")
    return _Optimized(f)


class _Optimized:
    # Not a function with attributes: `functools.wraps` copies those, and would hand our `lower` on
    # to `jax.jit(jax.grad(f))`.
    __slots__ = ("__dict__", "__weakref__", "_compiled", "_f", "_needing_values")

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        name = getattr(f, "__name__", type(f).__name__)
        recompiles = pitfalls.Recompiles(name)

        def checked(arguments: Skeleton, *arrays: Any) -> tuple[Skeleton, list[Any]]:
            args, kwargs = arguments.filled(arrays)
            before = pitfalls.nnx_state(args, kwargs)
            results, outputs = tracing.split(f(*args, **kwargs))
            pitfalls.check_no_tracer(name, results)
            pitfalls.check_no_lost_update(name, before, pitfalls.nnx_state(args, kwargs), outputs)
            recompiles.note(arguments)
            return results, outputs

        def run(arguments: Skeleton, *arrays: Any) -> tuple[Skeleton, list[Any]]:
            return call_rewritten(checked, arguments, *arrays)

        self.__name__ = run.__name__ = name  # Names the program in profiles.
        self._f, self._compiled = f, jax.jit(run, static_argnums=0)
        self._needing_values: set[Skeleton] = set()  # Calls whose NumPy scalars cannot be traced.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        (results, outputs), _ = self._apply(self._compiled, args, kwargs)
        return results.filled(outputs)

    def lower(self, /, *args: Any, **kwargs: Any) -> "_Stage":
        """As the method of `jax.jit`'s functions."""
        lowered, scalars = self._apply(self._compiled.lower, args, kwargs)
        return _Stage(lowered, tracing.split((args, kwargs), scalars)[0], scalars)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name, as a function is, where that leads here."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return optimize, (self._f,)

    def _apply(self, method: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, bool]:
        """Also says whether NumPy scalars were traced."""
        arguments, arrays = tracing.split((args, kwargs), scalars=True)
        try:
            if not self._needing_values or arguments not in self._needing_values:
                return method(arguments, *arrays), True
        except (TypeError, ValueError, IndexError):
            pitfalls.check_hashable(args, kwargs)
            if not any(map(tracing.is_scalar, arrays)):
                raise
            self._needing_values.add(arguments)
        arguments, arrays = tracing.split((args, kwargs))
        return method(arguments, *arrays), False


@dataclass(frozen=True)
class _Stage:
    """JAX's lowered or compiled program, called with the arguments of the function."""

    _stage: Any
    _arguments: Skeleton
    _scalars: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_Stage":
        return _Stage(self._stage.compile(*args, **kwargs), self._arguments, self._scalars)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, arrays = tracing.split((args, kwargs), self._scalars)
        if arguments != self._arguments:
            raise TypeError("optimize: the static arguments differ from those that were lowered")
        results, outputs = self._stage(*arrays)
        return results.filled(outputs)
