"""`tune`: times a whole step with each group of like ops switched between its kernel and XLA."""

import math
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxgrad._base import config, tracing
from jaxgrad._base.choices import VERSIONS, Choices, Entry
from jaxgrad._dispatch import measured
from jaxgrad._explain import steps, timing
from jaxgrad._native import devices
from jaxgrad._optimize.jit import jit
from jaxgrad._rewrite.program import expected_platform


def tune(f: Callable[..., Any], /, *args: Any, budget: float = 60, **kwargs: Any) -> Choices:
    """Finds where the default rule is wrong for this function on this machine.

    Ops of one name and dtype that the rule treats alike make a group. One group after another, the
    largest first, is switched from its kernel to XLA or back, and last all to their kernels. A
    switch is kept only if the whole of ``f`` then wins beyond the noise. Each trial compiles ``f``.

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
    deadline = deadline_after(budget, "tune")
    if tracing.is_tracing():
        raise RuntimeError("tune: call it outside jit, grad and every other JAX transformation")
    skeleton, arrays = tracing.split((args, kwargs))
    device = devices.name_of(steps.platform_of(arrays) or expected_platform())

    def program(choices: Choices) -> Program:
        return Program(tracing.on_arrays(f, skeleton), arrays, choices)

    start, default = time.monotonic(), config.resolve(None)
    if not isinstance(default, Choices) or default.versions != VERSIONS:
        default = Choices()
    best = program(default)
    if reason := steps.why_not_run(best.traced.jaxpr, arrays):
        raise ValueError(f"tune: f cannot be timed, since {reason}")
    best.call()
    trial_seconds = time.monotonic() - start

    groups = sorted(best.seen.items(), key=lambda item: -sum(item[1]))
    switches = [
        Entry(device, group, min(n), max(n), not kernel, 1.0) for (group, kernel), n in groups
    ]
    trials, untried = [[switch] for switch in switches], 0
    # Kernels that pass arrays to each other may win only together.
    if len(together := [switch for switch in switches if switch.kernel]) > 1:
        trials.append(together)
    for entries in timing.progress(trials, "tuning"):
        if time.monotonic() + trial_seconds > deadline:
            untried += 1
            continue
        trial = program(Choices((*entries, *best.choices.entries)))
        gain = trial.gain_over(best, deadline)
        untried += gain is None
        if gain and gain > 1:
            won = (entry._replace(gain=round(gain, 3)) for entry in entries)
            trial.choices = Choices((*won, *best.choices.entries))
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
        """As `timing.duel`. Among dozens of trials one wins by luck, so a winner plays again."""
        if self._lowered.as_text() == other._lowered.as_text():
            return 1
        self.call(), other.call()
        first = timing.duel(other.call, self.call, deadline)
        if not first or first == 1:
            return first
        second = timing.duel(other.call, self.call, deadline)
        return second and min(first, second)
