"""`tune`: times a whole step with each group of like ops switched between its kernel and XLA."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxgrad._base import tracing
from jaxgrad._base.choices import Choices, Entry
from jaxgrad._explain import steps, timing
from jaxgrad._native import devices
from jaxgrad._rewrite.program import expected_platform

# A group with less of all the groups' bytes than this gets no trial of its own.
_LEAST_SHARE = 0.02


def tune(f: Callable[..., Any], /, *args: Any, budget: float = 60, **kwargs: Any) -> Choices:
    """Finds where the default rule is wrong for this function on this machine.

    Ops of one name and dtype that the rule treats alike make a group. First all that are left to
    XLA are switched to their kernels. Then one group after another, the largest first, is switched
    from its kernel to XLA or back. A switch is kept only if the whole of ``f`` then wins beyond the
    noise. Each trial compiles ``f``.

    Args:
      f: a pure function of pytrees, such as a training step. Arrays are traced, and every other
        leaf is static. Its arguments are not donated.
      *args: its arguments, with real values.
      budget: the seconds to spend. ``f`` is always compiled and run once, and no trial starts
        unless there is time for that again.
      **kwargs: its keyword arguments.

    Returns:
      Choices, for ``jaxgrad.jit(f, choices=...)`` and for ``.save(path)``. They begin from those
      that are in force.

    Examples:
      >>> x = jnp.ones((512, 512))
      >>> choices = jaxgrad.tune(jnp.flip, x, budget=5)
      >>> jaxgrad.jit(jnp.flip, choices=choices)(x).shape
      (512, 512)
    """
    if not callable(f):
        raise TypeError(f"tune: f must be a function, got {type(f)}")
    deadline = timing.deadline_after(budget, "tune")
    if tracing.is_tracing():
        raise RuntimeError("tune: call it outside jit, grad and every other JAX transformation")
    skeleton, arrays = tracing.split((args, kwargs))
    device = devices.name_of(steps.platform_of(arrays) or expected_platform())

    start = time.monotonic()
    best = steps.Program(tracing.on_arrays(f, skeleton), arrays, steps.choices_in_force())
    if reason := steps.why_not_run(best.traced.jaxpr, arrays):
        raise ValueError(f"tune: f cannot be timed, since {reason}")
    best.call()
    trial_seconds, untried = time.monotonic() - start, 0
    kept = list(steps.choices_in_force().entries)

    for entries in timing.progress(_trials(best.switches(device)), "tuning"):
        if time.monotonic() + trial_seconds > deadline:
            untried += 1
            continue
        # A group that an earlier trial switched is tried the way that it was.
        entries = [e._replace(kernel=not e.kernel) if _is_among(e, kept) else e for e in entries]
        trial = best.switched(entries)
        gain = trial.gain_over(best, deadline)
        untried += gain is None
        if gain and gain > 1:
            kept[:0] = (entry._replace(gain=round(gain, 3)) for entry in entries)
            best = trial
    return Choices(tuple(kept), untried=untried)


def _is_among(entry: Entry, entries: Sequence[Entry]) -> bool:
    return any(entry._replace(gain=other.gain) == other for other in entries)


def _trials(switches: Sequence[tuple[Entry, int]]) -> list[list[Entry]]:
    """Kernels that pass arrays to each other may win only together, so that is the first trial."""
    least = _LEAST_SHARE * sum(nbytes for _, nbytes in switches)
    alone = [[entry] for entry, nbytes in switches if nbytes >= least]
    to_kernels = [entry for entry, _ in switches if entry.kernel]
    minor = [entry for entry, nbytes in switches if nbytes < least and not entry.kernel]
    trials = [to_kernels, *(trial for trial in alone if trial != to_kernels), minor]
    return list(filter(None, trials))
