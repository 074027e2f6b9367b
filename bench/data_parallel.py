"""A training step on two devices, beside the same step on one. Both have all the cores."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import AxisType

import jaxgrad
from bench import native, timing
from bench.inputs import noise

DEVICES = 2

_IMAGES, _WIDTH, _BLOCKS = (16, 48, 48, 3), 48, 3
# The filters of a block.
NETWORKS = {
    "depthwise": [(5, 5, 1, _WIDTH), (1, 1, _WIDTH, _WIDTH)],
    "dense": [(3, 3, _WIDTH, _WIDTH)],
}


def _loss(filters: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in filters:
        x = jax.nn.relu(native.conv_layer(x, w))
    return jnp.square(x).mean()


def _placed(mode: str, filters: Any, x: Any) -> tuple[Callable[..., Any], list[Any]]:
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((DEVICES,), ("batch",), (kind,), devices=jax.devices()[:DEVICES])
    specs, step = (P(), P("batch")), jax.grad(_loss)
    if mode == "shard_map":
        step = jax.grad(lambda *args: lax.pmean(_loss(*args), "batch"))
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P())
    places = [jax.NamedSharding(mesh, spec) for spec in specs]
    return step, jax.device_put([filters, x], places)


def measure(name: str, rounds: int) -> Iterator[dict[str, Any]]:
    shapes = [(3, 3, _IMAGES[-1], _WIDTH), *NETWORKS[name] * _BLOCKS]
    filters = [
        noise(shape, seed=i) * (2 * shape[-1] / math.prod(shape)) ** 0.5
        for i, shape in enumerate(shapes)
    ]
    whole = jax.device_put([filters, noise(_IMAGES)])
    alone = jaxgrad.jit(jax.grad(_loss)).lower(*whole).compile()
    want = jax.device_get(alone(*whole))
    for mode in ("automatic", "explicit", "shard_map"):
        step, args = _placed(mode, *whole)
        contenders = {"one device": timing.jax_round(alone, whole)}
        for key, jit in (("jax.jit", jax.jit), ("jaxgrad.jit", jaxgrad.jit)):
            program = jit(step).lower(*args).compile()
            timing.check(f"{name}, {mode}: {key}", jax.device_get(program(*args)), want, 2e-3)
            contenders[key] = timing.jax_round(program, args)
        yield {"case": f"{name}, {mode}", "seconds": timing.best_times(contenders, rounds)}
