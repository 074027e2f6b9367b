"""The sentences that judge: whether jaxgrad helps a function or a script, and whether a difference
in the results matters."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxgrad._explain import timing
from jaxgrad._explain.layout import Block, Table, counted, duration

if TYPE_CHECKING:
    from jaxgrad._explain.report import Difference, Report, Step

_MOST_FUNCTIONS = 8


def of_difference(gap: "Difference") -> str:
    if not gap.absolute:
        return "The results are equal."
    if gap.absolute == math.inf:
        return (
            f"The results disagree: {gap.where} is not finite in the same places. Please report it."
        )
    text = f"The result that differs most is {gap.where}: by {gap.absolute:.2g}, where its values "
    text += f"reach {gap.scale:.2g}"
    if gap.roundings is not None:
        text += f", which is {gap.roundings:.2g} roundings of {gap.dtype}"
    if gap.harmless is None:
        return f"{text}. The budget ran out before that could be judged."
    if not gap.harmless:
        return (
            f"{text}. That is more than rounding explains, so check the results that you rely on."
        )
    if gap.sensitivity is None or gap.sensitivity < gap.absolute / 10:
        return f"{text}. That is harmless."
    return (
        f"{text}. That is harmless: under jax.jit, one rounding of the arguments moves it by "
        f"{gap.sensitivity:.2g}."
    )


def of_report(report: "Report") -> str:
    changed = report.restated or any(row.rewritten for row in report.rows)
    step = report.step
    if step is None:
        text = "" if changed else "So jaxgrad.jit is as fast as jax.jit, and no faster. "
        if report.not_run:
            return f"{text}The step was not timed: {report.not_run}."
        if changed:
            return "To learn what that gains, pass measure=True."
        on_cpu = report.platform == "cpu"
        return (
            text + "jaxgrad.enable() may still gain by keeping memory: pass measure=True." * on_cpu
        )

    text = " ".join(
        _judged(name, _gain(step, name), name in step.beyond_noise, step.rounds)
        for name in list(step.seconds)[1:]
    )
    if step.gain_with_kernels:
        text += (
            " Run jaxgrad.tune: with kernels for the ops that were left to XLA for speed, the step "
            f"was another {step.gain_with_kernels:.2f}x as fast."
        )
    elif "jaxgrad.jit hurts" in text:
        text += " jaxgrad.tune finds the ops that lose."
    return text


def _gain(step: "Step", name: str) -> float:
    return step.seconds["jax.jit"] / step.seconds[name]


def _judged(name: str, gain: float, is_sure: bool, rounds: int) -> str:
    if is_sure:
        return f"{name} {'helps' if gain > 1 else 'hurts'}: it is {gain:.2f}x as fast as jax.jit."
    if timing.is_level(gain):
        return f"{name} makes no difference, at {gain:.2f}x."
    return (
        f"{name} seems {gain:.2f}x as fast as jax.jit, but {counted(rounds, 'round')} could not "
        "settle that. A larger budget may."
    )


class Outcome(NamedTuple):
    """One jitted function of a script."""

    name: str
    calls: int
    seconds: float  # In the script, which ran with jaxgrad.
    step: "Step | None"
    why_not: str  # Why there is no step.


def of_script(outcomes: Sequence[Outcome], seconds: float) -> list[Block]:
    """`outcomes` has the costliest first, and `seconds` is the whole script's time."""

    def enabled(step: "Step") -> str:
        return list(step.seconds)[-1]

    def line(o: Outcome) -> tuple[list[str], str | None]:
        function, _, place = o.name.partition(" at ")
        speed = f"{_gain(o.step, enabled(o.step)):.2f}x" if o.step else "-"
        cells = [function, os.path.basename(place), str(o.calls), duration(o.seconds), speed]
        return cells, o.why_not and f"Not timed: {o.why_not}."

    headings = "function", "source", "calls", "time", "speed"
    table = Table(
        "Jitted functions", headings, "<<>>>", list(map(line, outcomes[:_MOST_FUNCTIONS]))
    )
    timed = [(o.seconds, o.step) for o in outcomes if o.step]
    if not timed:
        return [table, "There is no verdict, since no function could be timed."]

    ours = sum(own for own, _ in timed)
    plain = sum(own * _gain(step, enabled(step)) for own, step in timed)
    costliest = timed[0][1]
    is_sure = enabled(costliest) in costliest.beyond_noise and not timing.is_level(plain / ours)
    text = (
        f"The script took {duration(seconds)}, of which {duration(ours)} was in the functions that "
        f"were timed. Without jaxgrad they would take about {duration(plain)}. On those, "
        + _judged("jaxgrad", plain / ours, is_sure, costliest.rounds)
    )
    if any(step.difference.harmless is False for _, step in timed):
        text += " Some results differ by more than rounding explains: see above."
    return [table, text]
