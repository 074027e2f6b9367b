"""`tune`: times a whole step with each group of like ops switched between its kernel and XLA."""

import math
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxgrad._base import config, tracing
from jaxgrad._base.choices import Choices, Entry
from jaxgrad._core import measured
from jaxgrad._explain import steps, timing
from jaxgrad._native import devices
from jaxgrad._optimize.jit import jit
from jaxgrad._optimize.program import expected_platform


def tune(f: Callable[..., Any], /, *args: Any, budget: float = 60, **kwargs: Any) -> Choices:
    """Finds where the default rule is wrong for this function on this machine.

    Ops of one name and dtype that the rule treats alike make a group. One group after another, the
    largest first, is switched from its kernel to XLA or back. The switch is kept only if the whole
    of ``f`` then wins beyond the noise. Each trial compiles ``f`` once.

    Args:
      f: a pure function of pytrees, such as a training step. Arrays are traced, and every other
        leaf is static. Its arguments are not donated.
      *args: its arguments, with real values.
      budget: the seconds to spend. No trial starts that would not end in time, but ``f`` is always
        compiled once.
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
    deadline = deadline_after(budget, "tune")
    if timing.is_tracing():
        raise RuntimeError("tune: call it outside jit, grad and every other JAX transformation")
    skeleton, arrays = tracing.split((args, kwargs))
    device = devices.name_of(steps.platform_of(arrays) or expected_platform())

    def program(choices: Choices) -> Program:
        return Program(tracing.on_arrays(f, skeleton), arrays, choices)

    start, default = time.monotonic(), config.resolve(None)
    fitting = (
        default.entries
        if isinstance(default, Choices) and default == Choices(default.entries)
        else ()
    )
    best = program(Choices(fitting))
    if reason := steps.why_not_run(best.traced.jaxpr, arrays):
        raise ValueError(f"tune: f cannot be timed, since {reason}")
    best.call()
    trial_seconds = time.monotonic() - start

    groups, untried = sorted(best.seen.items(), key=lambda item: -sum(item[1])), 0
    for (group, kernel), sizes in timing.progress(groups, "tuning"):
        if time.monotonic() + trial_seconds > deadline:
            untried += 1
            continue
        entry = Entry(device, group, min(sizes), max(sizes), not kernel, 1.0)
        trial = program(Choices((entry, *best.choices.entries)))
        gain = trial.gain_over(best, deadline)
        untried += gain is None
        if gain and gain > 1:
            trial.choices = Choices((entry._replace(gain=round(gain, 3)), *best.choices.entries))
            best = trial
    return Choices(best.choices.entries, untried=untried)


def deadline_after(budget: Any, function: str) -> float:
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"{function}: budget must be a number of seconds, got {budget!r}")
    if not 0 < float(budget) <= math.inf:
        raise ValueError(f"{function}: budget must be more than 0 seconds, got {budget}")
    return time.monotonic() + float(budget)


class Program:
    """A function, lowered with some choices. It is compiled when it is first called."""

    def __init__(self, f: Callable[..., Any], arrays: Sequence[Any], choices: Choices) -> None:
        self.choices, self._arrays = choices, arrays
        with config.default_implementation(choices), measured.noting() as self.seen:
            # A new function each time, since a cached trace would note nothing.
            self.traced = jit(lambda *arrays: f(*arrays)).trace(*arrays)
            self._lowered = self.traced.lower()
        self._call: Callable[[], Any] | None = None

    def call(self) -> Any:
        self._call = self._call or steps.waiting(self._lowered.compile(), self._arrays)
        return self._call()

    def gain_over(self, other: "Program", deadline: float) -> float | None:
        """As `timing.duel`."""
        if self._lowered.as_text() == other._lowered.as_text():
            return 1
        self.call(), other.call()
        return timing.duel(other.call, self.call, deadline)
