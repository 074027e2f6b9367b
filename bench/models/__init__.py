"""Whole models that never call jaxgrad: a training step and an inference call of each, under
`jax.jit`, under `jaxgrad.jit`, under `enable()`, and in PyTorch."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from bench import timing
from bench.models.sizes import MODELS, RATE
from bench.torch_peer import TorchPeer
from jaxgrad._optimize.enable import keeping_memory
from jaxgrad._rewrite.program import rewrite

__all__ = ["MODELS", "measure"]

# For the loss, and for all the gradients as one vector. Batch norm and ReLU magnify the roundings
# that a change in the order of a sum brings.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 2e-2


def _training_step(loss: Callable[..., Any]) -> Callable[..., Any]:
    def step(weights: Any, *rest: Any) -> Any:
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(weights, *rest)
        return value, state, jax.tree.map(lambda w, g: w - RATE * g, weights, gradients)

    return step


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])


def _distance(got: Any, want: Any, origin: Any = 0.0) -> float:
    return float(
        np.linalg.norm(_flat(got) - _flat(want)) / np.linalg.norm(_flat(want) - _flat(origin))
    )


def _measure_call(
    name: str, training: bool, f: Any, args: Any, torch: TorchPeer | None, rounds: int
) -> dict[str, Any]:
    row: dict[str, Any] = {"case": name, "pass": "training" if training else "inference"}
    programs: dict[str, Any] = {}
    row["compile_seconds"] = {}
    for key, jit in (("jax.jit", jax.jit), ("jaxgrad.jit", jaxgrad.jit)):
        jax.clear_caches()
        start = time.perf_counter()
        programs[key] = jit(f).lower(*args).compile()
        row["compile_seconds"][key] = time.perf_counter() - start
    row["temporary_bytes"] = {
        k: p.memory_analysis().temp_size_in_bytes for k, p in programs.items()
    }

    jax.clear_caches()
    jaxpr = jax.make_jaxpr(f)(*args).jaxpr
    start = time.perf_counter()
    rewrite(jaxpr)
    row["rewrite_seconds"] = time.perf_counter() - start

    want, got = (program(*args) for program in programs.values())
    errors = (
        [_distance(got[0], want[0]), _distance(got[2], want[2], args[0])]
        if training
        else [_distance(got, want)]
    )
    if not all(
        e <= most for e, most in zip(errors, (_LOSS_TOLERANCE, _GRADIENT_TOLERANCE), strict=False)
    ):
        raise SystemExit(f"{name}: jaxgrad.jit gave a wrong result: off by {errors}")
    row["errors"] = errors
    del want, got

    def enabled() -> float:
        run = timing.jax_round(programs["jaxgrad.jit"], args)
        with keeping_memory(True):
            run()  # Its first call maps the memory.
            return run()

    others: dict[str, timing.Round] = {}
    if jax.default_backend() == "cpu":
        others["enable"] = enabled
    if torch and torch.prepare_model(name, training):
        others["torch"] = torch.round
    return row | {"seconds": timing.best_of_programs(programs, args, others, rounds, enough=20)}


def measure(name: str, torch: TorchPeer | None, rounds: int) -> Iterator[dict[str, Any]]:
    from bench.models import in_jax

    model = in_jax.build(name)
    args = jax.tree.map(jnp.asarray, model.args)
    yield _measure_call(name, True, _training_step(model.loss), args, torch, rounds)
    yield _measure_call(name, False, model.predict, args, torch, rounds)
