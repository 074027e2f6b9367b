"""`jaxgrad.jit`: `jax.jit` itself, around a function that rewrites what it traces."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxgrad._base import config, tracing
from jaxgrad._base.choices import Choices, as_choices
from jaxgrad._rewrite.program import rewrite


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    choices: Choices | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """`jax.jit`, with jaxgrad's ops wherever they are faster than those in ``fun``.

    Gradients are recognised too, so it may go on either side of `jax.grad`. Outside, it sees more.

    Args:
      fun: a pure function. Leave it out to get a decorator.
      choices: what `jaxgrad.tune` gave, or the file that it was saved to. A default
        implementation of ``"kernel"`` or ``"xla"`` goes before them.
      **options: those of `jax.jit`, such as ``static_argnums`` and ``donate_argnums``.

    Returns:
      What `jax.jit` does, with ``lower``, ``trace``, ``eval_shape`` and ``clear_cache``.

    Examples:
      >>> @jaxgrad.jit(static_argnames="factor")
      ... def upsample(x, factor):
      ...     return jnp.repeat(jnp.repeat(x, factor, 0), factor, 1)
      >>> report = jaxgrad.explain(upsample, jnp.ones((512, 512)), 2)
      >>> [(row.op, row.implementation) for row in report]
      [('repeat', 'kernel')]
    """
    choices = None if choices is None else as_choices(choices, "jit: choices")
    if fun is None:
        return functools.partial(jit, choices=choices, **options)
    if not callable(fun):
        raise TypeError(f"jit: fun must be a function, got {type(fun)}")
    try:
        own = _wrappers.setdefault(fun, {})
        wrapper = own.get(choices) or own.setdefault(choices, _Rewritten(weakref.ref(fun), choices))
    except TypeError:  # It has no hash, or takes no weak reference.
        wrapper = _holding(fun, choices)
    jitted = jax.jit(wrapper, **options)
    jitted.__wrapped__ = wrapper.__wrapped__  # type: ignore[attr-defined]
    return jitted


def call_rewritten(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Traces the call, and evaluates the rewritten program in its place."""
    # `debug_nans` and `disable_jit` run the function op by op, and those ops should be its own.
    is_eager = jax.config.jax_disable_jit or not tracing.is_tracing()  # type: ignore[attr-defined]
    if is_eager or not config.rewriting.value:
        return fun(*args, **kwargs)
    arguments, names = [*args, *kwargs.values()], list(kwargs)
    # `jit` has traced all the leaves of an argument, or else it is static and stays as it is. The
    # others are built anew, since flax lets an object change only in the trace that made it.
    dynamic = {i: x for i, x in enumerate(arguments) if all(map(_is_traced, jax.tree.leaves(x)))}
    found: list[Any] = []

    # Only tracers pass through the jaxpr, which leaves any other result for the caller's `jit` to
    # take or refuse.
    def flat(own: dict[int, Any]) -> list[Any]:
        given = [own.get(i, x) for i, x in enumerate(arguments)]
        result = fun(*given[: len(args)], **dict(zip(names, given[len(args) :], strict=True)))
        leaves, structure = jax.tree.flatten(result)
        found[:] = [_TRACED if _is_traced(leaf) else leaf for leaf in leaves], structure
        return list(filter(_is_traced, leaves))

    try:
        traced = jax.make_jaxpr(flat)(dynamic)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        traced = None
    if traced is None:  # It fails again, and this time JAX can name the argument to blame.
        return fun(*args, **kwargs)

    constants = zip(traced.jaxpr.constvars, traced.consts, strict=True)
    jaxpr = rewrite(traced.jaxpr, variables=[var for var, x in constants if _is_traced(x)])
    results = iter(jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(dynamic)))
    leaves, structure = found
    return structure.unflatten(next(results) if leaf is _TRACED else leaf for leaf in leaves)


_TRACED = object()  # Stands for a tracer, which must not outlive its trace.


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


class _Rewritten:
    """Stands for a function, with its name and signature. `get` gives the function."""

    def __init__(self, get: Callable[[], Any], choices: Choices | None) -> None:
        self._get, self._choices = get, choices
        named = get()
        while isinstance(named, functools.partial):
            named = named.func
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            if hasattr(named, name):
                setattr(self, name, getattr(named, name))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._get()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._choices is None or not config.is_auto(config.resolve(None)):
            return call_rewritten(self._get(), *args, **kwargs)
        with config.default_implementation(self._choices):
            return call_rewritten(self._get(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, (self._get(), self._choices)

    def __repr__(self) -> str:
        return repr(self._get())


def _holding(fun: Callable[..., Any], choices: Choices | None = None) -> _Rewritten:
    return _Rewritten(lambda: fun, choices)


# JAX keeps a function's traces for as long as it lives, whichever `jit` made them. So a function
# has one wrapper for that long, and it is each jitted function that keeps it alive.
_wrappers: weakref.WeakKeyDictionary[Any, dict[Choices | None, _Rewritten]] = (
    weakref.WeakKeyDictionary()
)
