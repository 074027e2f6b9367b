"""`enable` and `disable`: the rewrite for every program that `jax.jit` lowers."""

import contextlib
import threading
from collections.abc import Iterator

import jax
from jax.extend.core import ClosedJaxpr

from jaxgrad._base import arguments, config, internals
from jaxgrad._cpu import recycle_buffers
from jaxgrad._native import backends
from jaxgrad._rewrite.program import rewrite


def enable(*, keep_memory: bool = True) -> contextlib.AbstractContextManager[object]:
    """Rewrites all that JAX compiles from now on, in every thread, as `jaxgrad.jit` would.

    That reaches Keras, ``nnx.jit``, ``equinox.filter_jit`` and `jax.jit`, whenever they were
    imported. JAX's caches are cleared, so a function that was jitted earlier is traced and
    compiled again at its next call. What ``.lower()`` has already returned stays as it is.

    It patches two things, and `disable` puts both back. One is the function through which JAX
    lowers a program, ``pxla.lower_sharding_computation``. The other, to keep memory, is jaxlib's
    own imports of ``malloc``, ``posix_memalign``, ``aligned_alloc`` and ``free``. Those are left
    alone in a process that computes on a GPU, and no other library's are touched.

    Args:
      keep_memory: whether the large buffers that XLA frees on the CPU are kept for its next step,
        which otherwise faults their pages in again. A thread gives them up as the rest of the
        process grows, so its peak stays as it was. docs/limits.md has the details.

    Returns:
      A context manager that takes this call back. It need not be entered. Where blocks overlap, as
      in two threads, the latest call that has not been taken back holds.

    Examples:
      >>> with jaxgrad.enable():
      ...     lowered = jax.jit(jnp.flip).lower(jnp.ones((512, 512)))
      >>> "jaxgrad_reverse_v1" in lowered.as_text()
      True
    """
    return _Request(True, arguments.flag(keep_memory, "enable", "keep_memory"))


def disable() -> contextlib.AbstractContextManager[object]:
    """Undoes `enable`, for functions that were compiled under it too.

    Returns:
      A context manager that takes this call back. It need not be entered.
    """
    return _Request(False, False)


@contextlib.contextmanager
def keeping_memory(keep: bool) -> Iterator[bool]:
    """What `enable` adds to `jit`, on or off for a while. Gives whether memory is being kept."""
    try:
        yield recycle_buffers(keep and _has_only_cpus())
    finally:
        with _lock:
            _settle_memory()


class _Request:
    """One call of `enable` or `disable`. It holds from then on, and not only once it is entered."""

    def __init__(self, rewrites: bool, keeps_memory: bool) -> None:
        self.rewrites, self.keeps_memory = rewrites, keeps_memory
        self._thread, self._is_block = threading.current_thread(), False
        with _lock:
            _requests.append(self)
            _settle()

    def __enter__(self) -> object:
        self._is_block = True
        return self

    def __exit__(self, *exception: object) -> None:
        """The bare calls inside the block end with it."""
        with _lock:
            if self in _requests:
                at = _requests.index(self)
                later = _requests[at + 1 :]
                _requests[at:] = [r for r in later if r._is_block or r._thread is not self._thread]
                _settle()


_lock = threading.RLock()
_requests: list[_Request] = []  # The last one holds.
_is_hooked = False
_memory_waits = False  # For JAX to start, since only then is it known whether it has a GPU.


def _settle() -> None:
    global _is_hooked
    _settle_memory()
    was_hooked, wanted = _is_hooked, bool(_requests) and _requests[-1].rewrites
    if wanted and not was_hooked:
        _is_hooked = internals.before_lowering.add(_rewrite)
    elif was_hooked and not wanted:
        internals.before_lowering.remove(_rewrite)
        _is_hooked = False
    if _is_hooked != was_hooked:
        jax.clear_caches()


def _settle_memory() -> None:
    global _memory_waits
    wanted = bool(_requests) and _requests[-1].keeps_memory
    _memory_waits = wanted and not internals.backends_have_started()
    recycle_buffers(wanted and not _memory_waits and _has_only_cpus())


def _has_only_cpus() -> bool:
    return jax.default_backend() == "cpu" and not backends.local_devices("cuda")


def _rewrite(program: ClosedJaxpr, platforms: tuple[str, ...] | None) -> ClosedJaxpr:
    if _memory_waits:
        with _lock:
            _settle_memory()
    if not config.rewriting.value:
        return program
    jaxpr = rewrite(program.jaxpr, platforms[0] if platforms else None, final=True)
    return program if jaxpr is program.jaxpr else program.replace(jaxpr=jaxpr)
