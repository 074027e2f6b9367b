"""Runs a whole step under `jax.jit` and under `jaxgrad.jit`, and compares the two."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxgrad._base import config, tracing
from jaxgrad._base.choices import VERSIONS, Choices, Entry
from jaxgrad._dispatch import measured
from jaxgrad._explain import accuracy, profile, timing
from jaxgrad._explain.report import Step
from jaxgrad._native import backends, devices
from jaxgrad._optimize.enable import keeping_memory
from jaxgrad._optimize.jit import jit

# Of the bytes of all ops of our kinds. With less left to XLA, more kernels can gain little.
_LEAST_DECLINED = 0.1


def platform_of(arrays: Sequence[Any]) -> str | None:
    """Where these arguments make a program run, if they say."""
    real = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    placed = (device for x in real if x.committed for device in x.devices())
    return next(map(backends.platform_of, placed), None)


def why_not_run(program: ClosedJaxpr, arrays: Sequence[Any]) -> str | None:
    if tracing.is_tracing():
        return "the call is inside a JAX transformation; move it outside"
    if program.effects:
        return "it has side effects, such as a callback, a ref or jax.debug.print; take those out"
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
        return "an argument is a ShapeDtypeStruct; pass arrays"
    return None


def waiting(program: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    """A call that waits for its results, and does not copy NumPy's arrays each time."""
    placed = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays]
    return lambda: jax.block_until_ready(program(*placed))


class Program:
    """A function, lowered with some choices. It is compiled when it is first called."""

    def __init__(
        self, f: Callable[..., Any], arrays: Sequence[Any], choices: Choices | None = None
    ) -> None:
        self._f, self._arrays, self.choices = f, arrays, choices
        policy = (
            config.default_implementation(choices)
            if choices is not None
            else contextlib.nullcontext()
        )
        with policy, measured.noting() as self.seen:
            # A new function each time, since a cached trace would note nothing.
            self.traced = jit(lambda *arrays: f(*arrays)).trace(*arrays)
            self._lowered = self.traced.lower()

    @functools.cached_property
    def compiled(self) -> Any:
        return self._lowered.compile()

    @functools.cached_property
    def call(self) -> Callable[[], Any]:
        return waiting(self.compiled, self._arrays)

    def is_like(self, other: "Program") -> bool:
        return self._lowered.as_text() == other._lowered.as_text()

    def switches(self, device: str) -> list[tuple[Entry, int]]:
        """Each group of like ops the other way round, with its bytes. The costliest is first."""
        groups = sorted(self.seen.items(), key=lambda item: -sum(item[1]))
        return [
            (Entry(device, group, min(n), max(n), not kernel, 1.0), sum(n))
            for (group, kernel), n in groups
        ]

    def switched(self, entries: Sequence[Entry]) -> "Program":
        before = (self.choices or choices_in_force()).entries
        return Program(self._f, self._arrays, Choices((*entries, *before)))

    def gain_over(self, other: "Program", deadline: float) -> float | None:
        """As `timing.duel`. Among dozens of trials one wins by luck, so a winner plays again."""
        if self.is_like(other):
            return 1
        self.call(), other.call()
        first = timing.duel(other.call, self.call, deadline)
        if not first or first == 1:
            return first
        second = timing.duel(other.call, self.call, deadline)
        return second and min(first, second)


def choices_in_force() -> Choices:
    default = config.resolve(None)
    return default if isinstance(default, Choices) and default.versions == VERSIONS else Choices()


def compare(f: Callable[..., Any], arrays: list[Any], platform: str, deadline: float) -> Step:
    """It always compiles and calls `f` both ways. What else it does depends on the time left."""
    clock, device = timing.Budget(deadline), devices.name_of(platform)

    def built(rewritten: bool) -> Program:
        with config.rewriting(rewritten), clock.timing(f"building {rewritten}"):
            program = Program(f, arrays)
            _ = program.compiled
        return program

    plain, ours = map(built, timing.progress([False, True], "compiling"))
    with keeping_memory(False):
        with clock.timing("jax.jit"):
            want = plain.call()
        with clock.timing("jaxgrad.jit"):
            got = ours.call()

    def with_nudged() -> Any:
        return plain.compiled(*accuracy.nudged(arrays, plain.traced.jaxpr.jaxpr))

    difference = accuracy.difference(want, got, with_nudged if clock.allows("jax.jit") else None)
    del want, got
    times = _rounds(plain, ours, platform, clock)
    shares = {}
    if clock.allows(*["jaxgrad.jit"] * (profile.CALLS + 1)):
        shares = profile.shares_by_kind(ours.compiled.as_text(), ours.call)
    return Step(
        device=device,
        seconds={name: statistics.median(own) for name, own in times.items()},
        rounds=len(times["jax.jit"]),
        beyond_noise=tuple(name for name in times if timing.differ(times["jax.jit"], times[name])),
        temporary_bytes={
            name: analysis.temp_size_in_bytes
            for name, program in zip(times, (plain, ours), strict=False)
            if (analysis := program.compiled.memory_analysis())
        },
        difference=difference,
        shares=shares,
        gain_with_kernels=_gain_with_kernels(ours, device, clock),
    )


def _rounds(
    plain: Program, ours: Program, platform: str, clock: timing.Budget
) -> dict[str, Sequence[float]]:
    """Takes turns until each way either differs from `jax.jit` or is level with it."""
    names, is_unchanged = ("jax.jit", "jaxgrad.jit", "jaxgrad.enable()"), ours.is_like(plain)

    def one_round() -> list[float]:
        with keeping_memory(False):
            seconds = [timing.turn(plain.call)]
            seconds.append(seconds[0] if is_unchanged else timing.turn(ours.call))
        with keeping_memory(platform == "cpu") as kept:
            if kept:
                ours.call()  # The first call maps the memory.
                seconds.append(timing.turn(ours.call))
        return seconds

    rounds: list[list[float]] = []
    for _ in timing.progress(range(timing.MOST_ROUNDS), "timing the step"):
        if not clock.allows(*["round"] if rounds else ["jax.jit", *["jaxgrad.jit"] * 3]):
            break
        with clock.timing("round"):
            rounds.append(one_round())
        first, *others = zip(*rounds, strict=True)
        if all(timing.is_settled(first, own) for own in others):
            break
    first_calls = [clock.seconds[name] for name in (names[0], names[not is_unchanged])]
    return dict(zip(names, zip(*rounds or [first_calls], strict=True), strict=False))


def _gain_with_kernels(ours: Program, device: str, clock: timing.Budget) -> float | None:
    """The first trial of `tune`, if there is time, and if the ops in question move enough."""
    switches = ours.switches(device)
    declined = [(entry, nbytes) for entry, nbytes in switches if entry.kernel]
    matters = sum(n for _, n in declined) > _LEAST_DECLINED * sum(n for _, n in switches)
    if not matters or not clock.allows("building True", *["jaxgrad.jit"] * 4 * timing.ROUNDS):
        return None
    gain = ours.switched([entry for entry, _ in declined]).gain_over(ours, clock.deadline)
    return gain if gain and not timing.is_level(gain) else None
