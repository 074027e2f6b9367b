"""`enable` and `disable`: the rewrite for every program that `jax.jit` lowers."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import jax
from jax.extend.core import ClosedJaxpr

from jaxgrad._base import arguments, config, internals
from jaxgrad._cpu import recycle_buffers
from jaxgrad._optimize.program import rewrite

_lock = threading.Lock()
_undo: Callable[[], None] | None = None
_keeps_memory = False


def enable(*, keep_memory: bool = True) -> contextlib.AbstractContextManager[object]:
    """Rewrites all that JAX compiles from now on, in every thread, as `jaxgrad.jit` would.

    That reaches Keras, ``nnx.jit``, ``equinox.filter_jit`` and `jax.jit`, whenever they were
    imported. JAX's caches are cleared, so a function that was jitted earlier is traced and
    compiled again at its next call. What ``.lower()`` has already returned stays as it is.

    Args:
      keep_memory: whether the large buffers that XLA frees on the CPU are kept for its next step,
        which otherwise faults their pages in again. docs/limits.md says how much is held.

    Returns:
      A context manager that puts back the state before this call. It need not be entered.

    Examples:
      >>> with jaxgrad.enable():
      ...     lowered = jax.jit(jnp.flip).lower(jnp.ones((512, 512)))
      >>> "jaxgrad_reverse_v1" in lowered.as_text()
      True
    """
    keep_memory = arguments.flag(keep_memory, "enable", "keep_memory")
    restore = contextlib.ExitStack()
    restore.callback(_switch, *_switch(True, keep_memory))
    return restore


def disable() -> contextlib.AbstractContextManager[object]:
    """Undoes `enable`, for functions that were compiled under it too.

    Returns:
      A context manager that puts back the state before this call. It need not be entered.
    """
    restore = contextlib.ExitStack()
    restore.callback(_switch, *_switch(False, False))
    return restore


@contextlib.contextmanager
def keeping_memory(keep: bool) -> Iterator[bool]:
    """What `enable` adds to `jit`, on or off for a while. Gives whether memory is being kept."""
    try:
        yield recycle_buffers(keep)
    finally:
        recycle_buffers(_keeps_memory)


def _switch(on: bool, keep_memory: bool) -> tuple[bool, bool]:
    """Gives the state before."""
    global _undo, _keeps_memory
    with _lock:
        was_on, kept_memory = _undo is not None, _keeps_memory
        _keeps_memory = recycle_buffers(keep_memory)
        if on and not _undo:
            _undo = internals.before_lowering(_rewrite)
        elif _undo and not on:
            _undo()
            _undo = None
        if was_on != (_undo is not None):
            jax.clear_caches()
    return was_on, kept_memory


def _rewrite(program: ClosedJaxpr, platforms: tuple[str, ...] | None) -> ClosedJaxpr:
    if not config.rewriting.value:
        return program
    jaxpr = rewrite(program.jaxpr, platforms[0] if platforms else None, final=True)
    return program if jaxpr is program.jaxpr else program.replace(jaxpr=jaxpr)
