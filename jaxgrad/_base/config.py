"""The ``implementation`` argument and its default."""

import os
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias, cast, get_args

import jax

from jaxgrad._base.choices import Choices, as_choices

Implementation: TypeAlias = Literal["auto", "kernel", "xla"]

# "jax" is "xla" as users ask for it: the op is traced to JAX's own primitives. Ours carry the
# others. `Choices` are "auto" with measured exceptions.
Policy: TypeAlias = Literal["auto", "kernel", "xla", "jax"] | Choices

_IMPLEMENTATIONS = get_args(Implementation)


def _checked(name: object, argument: str) -> Implementation:
    if not isinstance(name, str) or name.strip().lower() not in _IMPLEMENTATIONS:
        raise ValueError(f"{argument} must be 'auto', 'kernel' or 'xla', got {name!r}")
    return cast(Implementation, name.strip().lower())


def is_auto(policy: Policy) -> bool:
    return policy == "auto" or isinstance(policy, Choices)


def _from_environment() -> Implementation | Choices:
    name = _checked(os.environ.get("JAXGRAD_IMPLEMENTATION") or "auto", "JAXGRAD_IMPLEMENTATION")
    path = os.environ.get("JAXGRAD_CHOICES", "").strip()
    if not path or name != "auto":
        return name
    try:
        return as_choices(path, "JAXGRAD_CHOICES")
    except (OSError, ValueError) as error:
        raise ValueError(f"JAXGRAD_CHOICES must name a file of choices: {error}") from None


# A user context is part of jit's cache key, so changing it traces again.
_default = jax.make_user_context(_from_environment())

# While this is False, `jit`, `optimize` and `enable` leave programs as they are.
rewriting = jax.make_user_context(True)

# While this is True, "xla" ops stay primitives of ours, which `explain` can list.
listing_ops = jax.make_user_context(False)


def default_implementation(name: Implementation | Choices) -> AbstractContextManager[None]:
    """Sets the implementation of ops that are called without one, in this thread.

    The environment variable ``JAXGRAD_IMPLEMENTATION`` gives the initial value.

    Args:
      name: ``"kernel"`` for the custom call, ``"xla"`` for plain XLA ops, or ``"auto"`` for the
        kernel wherever it is reliably faster. What `jaxgrad.tune` returns stands for ``"auto"``
        with those choices.

    Returns:
      A context manager.

    Examples:
      >>> with jaxgrad.default_implementation("xla"):
      ...     jaxgrad.flip(jnp.arange(3))
      Array([2, 1, 0], dtype=int32)
    """
    is_measured = isinstance(name, Choices)
    return _default(name if is_measured else _checked(name, "default_implementation: name"))


def resolve(implementation: Implementation | None) -> Policy:
    """Settles the policy at the call, since a backward rule may run after the context has ended."""
    name = _default.value if implementation is None else _checked(implementation, "implementation")
    return "jax" if name == "xla" and not listing_ops.value else name
