"""Attention, norms, cross-entropy and products on drawn shapes, forward with backward: what people
write as `enable()` runs it, beside PyTorch with and without `torch.compile`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgrad
from bench import arithmetic, ops, timing
from bench.cases import Shape
from bench.drawn import Draw
from bench.inputs import noise
from jaxgrad._optimize.enable import keeping_memory

_ROUNDS = {"attention": 16, "norm": 16, "cross-entropy": 8, "product": 16}
# Past so many scores, plain JAX takes gigabytes and seconds, and is left out.
_MOST_SCORES = 1 << 26


@dataclass(frozen=True)
class Layer:
    kind: str
    label: str
    shapes: tuple[Shape, ...]  # Of the operands that have gradients.
    native: Callable[..., Any]
    torch: Callable[..., Any]  # Takes `torch.nn.functional` first.
    rest: tuple[np.ndarray, ...] = ()
    flops: float = 0  # For attention, seven products without the scores that a mask hides.
    scores: int = 0
    dtype: Any = np.float32

    def operands(self) -> list[np.ndarray]:
        return [
            *(noise(shape, self.dtype, seed) for seed, shape in enumerate(self.shapes)),
            *self.rest,
        ]


def _attention(draw: Draw) -> Layer:
    tokens, depth = draw.between(128, 8192), draw.choice([32, 48, 64, 64, 64, 80, 128])
    is_causal, sharers = draw.random() < 0.5, draw.choice([1, 1, 1, 4])
    wanted = max(2, draw.between(30, 300) * 1e8 / (14 * tokens**2 * depth))
    groups = math.ceil(min(wanted, draw.choice([4, 8, 12])) / sharers)
    batch = max(1, round(wanted / groups / sharers))
    q, k = ((batch, tokens, heads, depth) for heads in (groups * sharers, groups))

    def in_torch(functional: Any, *arrays: Any) -> Any:
        heads_first = (x.transpose(1, 2) for x in arrays)
        options = {"is_causal": is_causal, "enable_gqa": sharers > 1}
        return functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)

    scores = math.prod(q[:3]) * tokens
    return Layer(
        "attention",
        f"{q} with {groups} key heads" + ", causal" * is_causal,
        (q, k, k),
        partial(jax.nn.dot_product_attention, is_causal=is_causal),
        in_torch,
        flops=14 * scores * depth / (1 + is_causal),
        scores=scores,
    )


def _normalized(x: jax.Array, axes: Any) -> jax.Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def _norm(draw: Draw) -> Layer:
    kind = draw.choice(["layer", "layer", "RMS", "group", "batch"])
    width, last = draw.between(64, 4096), draw.random() < 0.6
    if kind == "layer":
        return Layer(
            "norm",
            f"layer {(shape := draw.batched(width))}",
            (shape, (width,), (width,)),
            lambda x, w, b: _normalized(x, -1) * w + b,
            lambda functional, x, w, b: functional.layer_norm(x, w.shape, w, b),
        )
    if kind == "RMS":
        return Layer(
            "norm",
            f"RMS {(shape := draw.batched(width))}",
            (shape, (width,)),
            lambda x, w: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
            lambda functional, x, w: functional.rms_norm(x, w.shape, w, 1e-5),
        )
    groups = draw.choice([8, 32])
    channels, side = groups * draw.between(2, 16), draw.between(7, 56)
    shape = draw.batched(*((side, side, channels) if last else (channels, side, side)))
    axis = 3 if last else 1

    def native(x: jax.Array, *weights: jax.Array) -> jax.Array:
        w, b = (y if last else y[:, None, None] for y in weights)
        if kind == "batch":
            return _normalized(x, tuple({0, 1, 2, 3} - {axis})) * w + b
        split = x.reshape(*shape[:axis], groups, -1, *shape[axis + 1 :])
        return _normalized(split, tuple({1, 2, 3, 4} - {axis})).reshape(shape) * w + b

    def in_torch(functional: Any, x: Any, w: Any, b: Any) -> Any:
        x = x.movedim(axis, 1)
        if kind == "batch":
            return functional.batch_norm(x, None, None, w, b, True).movedim(1, axis)
        return functional.group_norm(x, groups, w, b).movedim(1, axis)

    label = f"{kind} {shape}, channels {'last' if last else 'first'}"
    return Layer("norm", label, (shape, (channels,), (channels,)), native, in_torch)


def _cross_entropy(draw: Draw) -> Layer:
    shape = rows, classes = draw.batched(draw.between(100, 60_000))
    ids = np.random.default_rng(0).integers(0, classes, rows, np.int32)
    if draw.random() < 0.25:
        return Layer(
            "cross-entropy",
            f"{shape}, dense labels",
            (shape,),
            lambda x, labels: -(labels * jax.nn.log_softmax(x)).sum(-1),
            lambda functional, x, labels: functional.cross_entropy(x, labels, reduction="none"),
            (np.abs(noise(shape, seed=3)) / classes,),
        )
    return Layer(
        "cross-entropy",
        f"{shape}",
        (shape,),
        lambda x, ids: -jnp.take_along_axis(jax.nn.log_softmax(x), ids[:, None], -1)[:, 0],
        lambda functional, x, ids: functional.cross_entropy(x, ids.long(), reduction="none"),
        (ids,),
    )


def _product(draw: Draw) -> Layer:
    """A dense layer whose weights are stored as (out, in). One row is not differentiated."""
    kinds = {
        "one row": (1, 1, 512, 4096),
        "recurrent": (8, 64, 128, 768),
        "tall": (10_000, 50_000, 32, 128),
        "bfloat16": (256, 2048, 256, 1024),
    }
    kind = draw.choice(list(kinds))
    rows, inputs, outputs = (draw.between(*kinds[kind][at : at + 2]) for at in (0, 2, 2))
    shapes = (rows, inputs), (outputs, inputs)
    return Layer(
        "product",
        f"{kind} {rows} x {inputs} x {outputs}",
        shapes * (rows > 1),
        lambda x, w: x @ w.T,
        lambda functional, x, w: functional.linear(x, w),
        tuple(map(noise, shapes)) * (rows == 1),
        flops=6 * rows * inputs * outputs * (rows > 1),
        dtype=jnp.bfloat16 if kind == "bfloat16" else np.float32,
    )


def drawn_layers(seed: int) -> list[Layer]:
    kinds = {
        "attention": _attention,
        "norm": _norm,
        "cross-entropy": _cross_entropy,
        "product": _product,
    }
    return [
        kinds[kind](Draw(f"{seed} {kind} {i}", np.float32))
        for kind, count in _ROUNDS.items()
        for i in range(count)
    ]


def measure(seed: int, index: int, torch: Any, rounds: int) -> Iterator[dict[str, Any]]:
    layer = drawn_layers(seed)[index]
    operands, count = list(map(jnp.asarray, layer.operands())), len(layer.shapes)
    args = [
        jnp.asarray(noise(jax.eval_shape(layer.native, *operands).shape, layer.dtype, 9)),
        *operands,
    ]

    def both(dout: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        y, pullback = jax.vjp(lambda *own: layer.native(*own, *arrays[count:]), *arrays[:count])
        return [y, *pullback(dout)]

    ours = jaxgrad.jit(both).lower(*args).compile()
    want, name = ours(*args), f"{layer.kind} {layer.label}"
    tolerance, timed = timing.tolerance_for(layer.dtype), {"enable": timing.jax_round(ours, args)}
    if layer.scores <= _MOST_SCORES:
        plain = jax.jit(both).lower(*args).compile()
        timing.check(f"{name}: jax.jit", plain(*args), want, tolerance)
        timed["jnp"] = timing.jax_round(plain, args)
    if torch and (layer.dtype != jnp.bfloat16 or torch.has_bfloat16()):
        samples = torch.prepare_layer(seed, index)
        timing.check(f"{name}: torch", samples, ops.sampled(want), tolerance)
        timed["torch"] = torch.round
    if layer.flops:
        timed["peak"] = partial(arithmetic.peak_round, layer.flops)
    elif not count:
        timed["limit"] = timing.jax_round(jax.jit(ops.limit(want)), operands)
    else:  # The forward pass and the backward pass each read the operands.
        passes = jax.jit(lambda *xs: (ops.limit(want[:1])(*xs[1:]), ops.limit(want[1:])(*xs)))
        timed["limit"] = timing.jax_round(passes, args)
    with keeping_memory(True):
        seconds = timing.best_times(timed, rounds)
    temporaries = ours.memory_analysis().temp_size_in_bytes / sum(x.nbytes for x in operands)
    yield {"kind": layer.kind, "case": name, "seconds": seconds, "temporaries": temporaries}
