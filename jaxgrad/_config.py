"""The ``implementation`` argument and its default."""

import os
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias, cast, get_args

import jax
from jax.extend.core import get_opaque_trace_state

Implementation: TypeAlias = Literal["auto", "kernel", "xla"]

# What a primitive carries. "alone" is "auto" for an op known to have no neighbour to fuse with.
Choice: TypeAlias = Literal["auto", "alone", "kernel", "xla"]

_IMPLEMENTATIONS = get_args(Implementation)


def _checked(name: object, argument: str) -> Implementation:
    if not isinstance(name, str) or name not in _IMPLEMENTATIONS:
        raise ValueError(f"{argument} must be 'auto', 'kernel' or 'xla', got {name!r}")
    return cast(Implementation, name)


# A user context is part of jit's cache key, so changing it traces again.
_default = jax.make_user_context(
    _checked(os.environ.get("JAXGRAD_IMPLEMENTATION") or "auto", "JAXGRAD_IMPLEMENTATION")
)

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def default_implementation(name: Implementation) -> AbstractContextManager[None]:
    """Sets the implementation of ops that are called without one, in this thread.

    The environment variable ``JAXGRAD_IMPLEMENTATION`` gives the initial value.

    Args:
      name: ``"kernel"`` for the custom call, ``"xla"`` for plain XLA ops, or ``"auto"`` for the
        kernel wherever it is reliably faster.

    Returns:
      A context manager.

    Examples:
      >>> with jaxgrad.default_implementation("xla"):
      ...     jaxgrad.flip(jnp.arange(3))
      Array([2, 1, 0], dtype=int32)
    """
    return _default(_checked(name, "default_implementation: name"))


def resolve(implementation: Implementation | None) -> Choice:
    """Settles the choice at the call, since a backward rule may run after the context has ended."""
    name = _default.value if implementation is None else _checked(implementation, "implementation")
    return "alone" if name == "auto" and get_opaque_trace_state() == _EAGER else name
