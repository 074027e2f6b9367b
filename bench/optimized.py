"""`optimize` on an unmodified flax network, and what the rewrite adds to compile time."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgrad
from bench import native, timing
from bench.inputs import noise

# name: (window, strides, padding)
_POOLS = {"2/2": ((2, 2, 2), (2, 2, 2), "VALID"), "3/2": ((3, 3, 3), (2, 2, 2), "SAME")}
_VOLUMES = (2, 32, 32, 32, 4)
# name: (layer, the shape of its input, that of its weights). The rewrite takes every depthwise one.
_LAYERS: dict[str, tuple[Callable[..., jax.Array], tuple[int, ...], tuple[int, ...]]] = {
    "dense": (jnp.matmul, (64, 64), (64, 64)),
    "depthwise": (native.conv_layer, (4, 32, 32, 32), (3, 3, 1, 32)),
}


def _flax_loss(avg_pool: Callable[..., Any], pooling: Any, x: jax.Array) -> tuple[Any, Any]:
    """The loss of a 3-D classifier with DenseNet's transitions, and its parameters."""
    nn = importlib.import_module("flax.linen")

    class Network(nn.Module):  # type: ignore[name-defined]
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            for features, kernel in ((16, 1), (32, 1), (32, 3)):
                x = nn.relu(nn.LayerNorm()(nn.Conv(features, (kernel,) * 3)(x)))
                x = avg_pool(x, *pooling)
            return nn.Dense(10)(x.mean((1, 2, 3)))

    def loss(variables: Any, x: jax.Array) -> jax.Array:
        return -jax.nn.log_softmax(Network().apply(variables, x))[:, 0].mean()

    return loss, jax.jit(Network().init)(jax.random.key(0), x)


def _networks(rounds: int) -> Iterator[dict[str, Any]]:
    x, step = jnp.asarray(noise(_VOLUMES)), jax.value_and_grad
    for name, pooling in _POOLS.items():
        plain, variables = _flax_loss(importlib.import_module("flax.linen").avg_pool, pooling, x)
        ported, _ = _flax_loss(jaxgrad.avg_pool, pooling, x)
        steps = {
            "jnp": step(plain),
            "auto": step(ported),
            "optimize(grad)": jaxgrad.optimize(step(plain)),
            "grad(optimize)": step(jaxgrad.optimize(plain)),
        }
        args = [variables, x]
        programs = {key: timing.compiled(f, args) for key, f in steps.items()}
        want = programs["jnp"](*args)
        for key, program in programs.items():
            tolerance = 8 * timing.tolerance_for(x.dtype)
            timing.check(f"flax network {name}: {key}", program(*args), want, tolerance)
        rounds_of = {key: timing.jax_round(program, args) for key, program in programs.items()}
        yield {"case": f"flax 3-D network, {name}", "seconds": timing.best_times(rounds_of, rounds)}


def _compiling(kind: str, depth: int, rounds: int, *, gradient: bool) -> dict[str, Any]:
    layer, shape, weight = _LAYERS[kind]
    x, w = (jax.ShapeDtypeStruct(s, jnp.float32) for s in (shape, weight))

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in weights:
            x = jnp.tanh(layer(x, w))
        return x.sum()

    def run(setting: Callable[[], contextlib.AbstractContextManager[object]]) -> float:
        with setting():
            return timing.trace_and_compile(jax.grad(loss) if gradient else loss, [w] * depth, x)

    runs = {"jnp": partial(run, jaxgrad.disable), "enable": partial(run, jaxgrad.enable)}
    case = f"trace and compile {'the gradient of ' * gradient}{depth} {kind} layers"
    return {"case": case, "seconds": timing.best_times(runs, rounds, enough=30)}


def measure(rounds: int) -> Iterator[dict[str, Any]]:
    if importlib.util.find_spec("flax"):
        yield from _networks(rounds)
    else:
        print("Install flax to time its network.")
    for kind in _LAYERS:
        yield _compiling(kind, 2000, rounds, gradient=False)
        yield _compiling(kind, 200, rounds, gradient=True)
