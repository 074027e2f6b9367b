"""What the examples share: their one flag, and a clock for a training step."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxgrad


def small_flag(description: str | None) -> bool:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="use sizes that take a few seconds")
    return parser.parse_args().small


def train(step: Callable[[], Any], steps: int) -> tuple[list[float], float]:
    """The loss at each step, and the median seconds that a step takes once it is compiled."""
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        losses.append(float(jax.block_until_ready(step())))
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds[1:])


def report(name: str, losses: list[float], seconds: float) -> None:
    print(f"{name:>8}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {1e3 * seconds:.2f} ms a step")


def both_ways(step: Callable[..., Any], start: Any, *data: Any) -> dict[str, list[float]]:
    """Runs `state, loss = step(state, *data)` without and with jaxgrad, and gives the losses."""

    def run(name: str) -> list[float]:
        state, compiled = start, jax.jit(step)

        def advance() -> jax.Array:
            nonlocal state
            state, loss = compiled(state, *data)
            return loss

        losses, seconds = train(advance, 10)
        report(name, losses, seconds)
        return losses

    plain = run("jnp")
    with jaxgrad.enable():
        return {"jnp": plain, "jaxgrad": run("jaxgrad")}
