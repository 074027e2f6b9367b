"""Whole models that never call jaxgrad: a training step and an inference call of each, under
`jax.jit`, under `jaxgrad.jit`, under `enable()`, and in PyTorch."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from bench import arithmetic, timing
from bench.inputs import noise
from bench.models.sizes import KINDS, MODELS, RATE
from bench.torch_peer import TorchPeer
from jaxgrad._rewrite.program import rewrite

__all__ = ["MODELS", "measure"]

# For the loss, and for all the gradients as one vector.
_TOLERANCES = 1e-4, 2e-2
# Batch norm and ReLU magnify roundings, in some models past those. So a result may also differ by
# so many times as much as `jax.jit`'s own does when each weight moves by one rounding.
_ROUNDINGS = 2


def _training_step(loss: Callable[..., Any]) -> Callable[..., Any]:
    def step(weights: Any, *rest: Any) -> Any:
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(weights, *rest)
        return value, state, jax.tree.map(lambda w, g: w - RATE * g, weights, gradients)

    return step


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])


def _outcome(program: Any, training: bool, weights: Any, *rest: Any) -> list[np.ndarray]:
    """A prediction, or a step's loss and its change of the weights."""
    result = program(weights, *rest)
    return [_flat(result[0]), _flat(result[2]) - _flat(weights)] if training else [_flat(result)]


def _distance(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def _measure_call(
    name: str, training: bool, f: Any, args: Any, torch: TorchPeer | None, rounds: int
) -> Iterator[dict[str, Any]]:
    row: dict[str, Any] = {"case": name, "pass": "training" if training else "inference"}
    row["kind"] = next(kind for kind, models in KINDS.items() if name in models)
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

    rounding = float(jnp.finfo(jnp.bfloat16 if "bfloat16" in name else jnp.float32).eps) / 2
    nudged = jax.tree.map(lambda w: w * (1 + rounding * noise(w.shape)), args[0])
    want = _outcome(programs["jax.jit"], training, *args)
    if any(np.isnan(x).any() for x in want):  # XLA can miscompile bfloat16 convolutions.
        warnings.warn(f"{name} is not timed in {row['pass']}: jax.jit gives NaNs", stacklevel=1)
        return
    errors, own = (
        list(map(_distance, _outcome(programs[key], training, weights, *args[1:]), want))
        for key, weights in (("jaxgrad.jit", args[0]), ("jax.jit", nudged))
    )
    limits = (max(most, _ROUNDINGS * e) for most, e in zip(_TOLERANCES, own, strict=False))
    if not all(e <= most for e, most in zip(errors, limits, strict=True)):
        raise SystemExit(f"{name}: jaxgrad.jit gave a wrong result: off by {errors}")
    row["errors"], row["errors_of_one_rounding"] = errors, own
    del want, nudged

    others: dict[str, timing.Round] = {}
    if jax.default_backend() == "cpu":
        others["enable"] = timing.kept_round(programs["jaxgrad.jit"], args)
        row["flops"] = arithmetic.useful_flops(f, *args)
        others["peak"] = partial(arithmetic.peak_round, row["flops"])
    if torch and torch.prepare_model(name, training):
        others["torch"] = torch.round
    yield row | {"seconds": timing.best_of_programs(programs, args, others, rounds, enough=20)}


def measure(name: str, torch: TorchPeer | None, rounds: int) -> Iterator[dict[str, Any]]:
    from bench.models import in_jax

    if torch and "bfloat16" in name and not torch.has_bfloat16():
        torch = None
    model = in_jax.build(name)
    args = jax.tree.map(jnp.asarray, model.args)
    if model.loss:
        yield from _measure_call(name, True, _training_step(model.loss), args, torch, rounds)
    # A model that is not trained has no twin in PyTorch.
    yield from _measure_call(name, False, model.predict, args, model.loss and torch, rounds)
