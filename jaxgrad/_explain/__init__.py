"""`explain`: what jaxgrad does for a function, and whether that helps."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxgrad._base import arguments, config, tracing
from jaxgrad._explain import rows, steps, timing
from jaxgrad._explain.report import Report
from jaxgrad._rewrite.program import Rewrite, expected_platform

# The whole step has this much of the budget first, and the single ops have what is left.
_FOR_THE_STEP = 0.8


def explain(
    f: Callable[..., Any], /, *args: Any, measure: bool = False, budget: float = 60, **kwargs: Any
) -> Report:
    """Reports what `jaxgrad.jit` does for ``f``, what it leaves alone, and why.

    For training, explain the whole step or ``jax.grad(f)``, since most gains are in the backward
    pass. Any `jit` that ``f`` has already makes no difference, and its arguments are not donated.

    Args:
      f: a function of pytrees. Arrays are traced, and every other leaf is static.
      *args: its arguments. A `jax.ShapeDtypeStruct` may stand in for an array.
      measure: whether to time each op, and to run ``f`` under `jax.jit` and under `jaxgrad.jit`.
        A function with side effects, or with stand-ins for arguments, is never run.
      budget: the seconds to spend on measuring. ``f`` is always compiled and run once each way.
      **kwargs: its keyword arguments.

    Returns:
      A report that prints as tables and a summary, and has ``to_json()``. Its ``rows`` are the
      ops of ours under `jaxgrad.jit`, ``near_misses`` those that were left to XLA, and ``step``
      the measurements. It is also a sequence of its rows.

    Examples:
      >>> report = jaxgrad.explain(lambda x: jnp.tile(x, (4, 1)), jnp.ones((512, 512)))
      >>> [(row.op, row.implementation, row.bytes_written) for row in report.rows]
      [('tile', 'kernel', 4194304)]
    """
    if not callable(f):
        raise TypeError(f"explain: f must be a function, got {type(f)}")
    measure = arguments.flag(measure, "explain", "measure")
    clock = timing.Budget(timing.deadline_after(budget, "explain"))
    skeleton, arrays = tracing.split((args, kwargs))
    platform = steps.platform_of(arrays) or expected_platform()
    with config.listing_ops(True):
        given = ours = jax.jit(tracing.on_arrays(f, skeleton)).trace(*arrays)
        rewrite = Rewrite(given.jaxpr.jaxpr, platform, (), final=True)
        with config.rewriting(False):
            if rewrite.result is not given.jaxpr.jaxpr:
                rewritten = given.jaxpr.replace(jaxpr=rewrite.result)
                ours = jax.jit(jaxpr_as_fun(rewritten)).trace(*arrays)
            listed = rows.listed(ours)
        near_misses = tuple(rows.missed(rewrite))

    step, not_run = None, None
    timed: dict[Any, dict[str, Any]] = {}
    if measure:
        not_run = steps.why_not_run(given.jaxpr, arrays)
        if not not_run:
            deadline = time.monotonic() + _FOR_THE_STEP * (clock.deadline - time.monotonic())
            step = steps.compare(tracing.on_arrays(f, skeleton), arrays, platform, deadline)
        costly_first = sorted(listed, key=lambda op: -op.row.bytes_read - op.row.bytes_written)
        distinct = dict.fromkeys(alone for _, alone in costly_first if alone)
        for alone in timing.progress(list(distinct), "timing each op"):
            if clock.allows("op"):
                with clock.timing("op"):
                    timed[alone] = timing.time_alone(*alone)

    found = tuple(dataclasses.replace(row, **timed.get(alone, {})) for row, alone in listed)
    return Report(
        found,
        near_misses,
        rows.respelled(tracing.without_dead_code(rewrite.result)),
        platform,
        step,
        not_run,
    )
