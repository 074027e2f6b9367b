"""Whole training steps, each written once and run with plain JAX and with jaxgrad.

A step takes `ops`, which is `bench.native` or `jaxgrad`, and a batch size. It gives a loss and its
arguments, all of which get gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgrad
from bench import native, timing
from bench.inputs import noise

Problem = tuple[Callable[..., jax.Array], list[np.ndarray]]
C64 = np.complex64

# The batch size for each name. At "medium", a step's main arrays take 6 to 16 MB.
SIZES = {"small": 1, "medium": 16, "large": 64}


def _arrays(*shapes: tuple[int, ...], dtype: Any = np.float32) -> list[np.ndarray]:
    return [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def _energy(x: jax.Array) -> jax.Array:
    squares = x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x.astype(jnp.float32) ** 2
    return squares.mean()


def rms_norm(ops: Any, n: int, dtype: Any = np.float32) -> Problem:
    def loss(x: jax.Array, gain: jax.Array, w: jax.Array) -> jax.Array:
        scale = lax.rsqrt((x.astype(jnp.float32) ** 2).mean(-1, keepdims=True) + 1e-6)
        return _energy(ops.multiply(ops.multiply(x, scale.astype(dtype)), gain) @ w)

    return loss, _arrays((n, 256, 768), (768,), (768, 16), dtype=dtype)


def rms_norm_bfloat16(ops: Any, n: int) -> Problem:
    return rms_norm(ops, n, jnp.bfloat16)


def film(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
        return _energy(jax.nn.silu(ops.multiply(x, scale) + shift))

    return loss, _arrays((n, 64, 56, 56), (n, 64, 1, 1), (n, 64, 1, 1))


def squeeze_excite(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, down: jax.Array, up: jax.Array) -> jax.Array:
        means = ops.avg_pool3d(x, x.shape[2:], x.shape[2:]).reshape(n, -1)
        gates = jax.nn.sigmoid(jax.nn.relu(means @ down) @ up)
        return _energy(ops.multiply(x, gates[..., None, None, None]))

    return loss, _arrays((n, 32, 8, 28, 28), (32, 8), (8, 32))


def grouped_query_attention(ops: Any, n: int) -> Problem:
    def loss(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        k, v = ops.repeat(k, 4, 1), ops.repeat(v, 4, 1)
        weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 8)
        return _energy(jnp.einsum("bhqk,bhkd->bhqd", weights, v))

    return loss, _arrays((n, 8, 32, 64), (n, 2, 256, 64), (n, 2, 256, 64))


def complex_rope(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, angles: jax.Array, w: jax.Array) -> jax.Array:
        turned = ops.multiply(lax.complex(x[..., 0], x[..., 1]), jnp.exp(1j * angles))
        return _energy(jnp.stack([turned.real, turned.imag], -1).reshape(n, 256, -1) @ w)

    return loss, _arrays((n, 256, 8, 32, 2), (256, 1, 32), (512, 16))


def spectral_filter(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, response: jax.Array) -> jax.Array:
        return _energy(jnp.fft.irfft2(ops.multiply(jnp.fft.rfft2(x), response)))

    return loss, [noise((n, 8, 128, 128)), noise((8, 128, 65), C64)]


def coil_combination(ops: Any, n: int) -> Problem:
    def loss(image: jax.Array, maps: jax.Array) -> jax.Array:
        coils = jnp.fft.ifft2(jnp.fft.fft2(ops.multiply(maps, image))[..., ::-1])
        return _energy(ops.mul_conj(coils, maps).sum(1))

    return loss, _arrays((n, 1, 96, 96), (n, 8, 96, 96), dtype=C64)


def graph_network(ops: Any, n: int) -> Problem:
    counts = np.random.default_rng(0).integers(0, 16, 1000 * n).astype(np.int32)
    total = int(counts.sum())

    def loss(nodes: jax.Array, edges: jax.Array, w: jax.Array) -> jax.Array:
        traced = lax.optimization_barrier(jnp.asarray(counts))
        senders = ops.repeat(nodes @ w, traced, 0, total_repeat_length=total)
        return _energy(jax.nn.relu(senders + edges))

    return loss, _arrays((1000 * n, 32), (total, 32), (32, 32))


def densenet_transition(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, gain: jax.Array, w: jax.Array) -> jax.Array:
        mixed = jax.nn.relu(ops.multiply(x, gain)) @ w
        return _energy(ops.avg_pool3d(mixed, (2, 2, 2), (2, 2, 2), channels_last=True))

    return loss, _arrays((n, 8, 20, 20, 64), (64,), (64, 32))


def cross_correlation(ops: Any, n: int) -> Problem:
    def loss(moved: jax.Array, fixed: jax.Array) -> jax.Array:
        def mean(x: jax.Array) -> jax.Array:
            return ops.avg_pool3d(x, (9, 9, 9), (1, 1, 1), 4)

        a, b = mean(moved), mean(fixed)
        covariance = mean(moved * fixed) - a * b
        variances = (mean(moved * moved) - a * a) * (mean(fixed * fixed) - b * b)
        return -(covariance**2 / (variances + 1e-5)).mean()

    return loss, _arrays(*[(1, 1, 8 + 2 * n, 48, 56)] * 2)


def pooling_pyramid(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array) -> jax.Array:
        levels = [x := ops.avg_pool3d(x, (3, 3, 3), (2, 2, 2), 1) for _ in range(3)]
        return jnp.stack(list(map(_energy, levels))).sum()

    return loss, _arrays((n, 2, 47, 49, 51))


def local_contrast(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array) -> jax.Array:
        def mean(x: jax.Array) -> jax.Array:
            return ops.avg_pool3d(x, (1, 5, 5), (1, 1, 1), (0, 2, 2))

        centred = x - mean(x)
        return _energy(centred**2 / (mean(centred**2) + 1e-3))

    return loss, _arrays((n, 1, 24, 71, 73))


def nearest_upsampling(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, skip: jax.Array, w: jax.Array) -> jax.Array:
        return _energy((ops.repeat(x, (2, 2, 2), (1, 2, 3)) + skip) @ w)

    return loss, _arrays((n, 8, 12, 12, 16), (n, 16, 24, 24, 16), (16, 8))


def bidirectional_scan(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, decay: jax.Array) -> jax.Array:
        def run(inputs: jax.Array) -> jax.Array:
            return lax.scan(
                lambda h, u: (h := jnp.tanh(h * decay + u), h), jnp.zeros_like(x[0]), inputs
            )[1]

        return _energy(run(x) + ops.flip(run(ops.flip(x, 0)), 0))

    return loss, [noise((256, n, 512)), noise((512,)) / 4]


def fused_repeat(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, scale: jax.Array) -> jax.Array:
        return _energy(x * ops.repeat(scale, 32, -1) + 1)

    return loss, _arrays((64 * n, 4096), (64 * n, 128))


def fused_tile(ops: Any, n: int) -> Problem:
    def loss(x: jax.Array, w: jax.Array) -> jax.Array:
        return (jnp.sin(ops.tile(x, (16, 16))) * w).sum()

    return loss, _arrays((8 * n, 96), (128 * n, 1536))


STEPS: list[Callable[[Any, int], Problem]] = [
    rms_norm,
    rms_norm_bfloat16,
    film,
    squeeze_excite,
    grouped_query_attention,
    complex_rope,
    spectral_filter,
    coil_combination,
    graph_network,
    densenet_transition,
    cross_correlation,
    pooling_pyramid,
    local_contrast,
    nearest_upsampling,
    bidirectional_scan,
    fused_repeat,
    fused_tile,
]


def measure(
    step: Callable[[Any, int], Problem], size: str, contenders: Sequence[str], rounds: int
) -> Iterator[dict[str, Any]]:
    (plain, arrays), (ours, _) = (step(ops, SIZES[size]) for ops in (native, jaxgrad))
    args = list(map(jnp.asarray, arrays))

    def compiled(loss: Callable[..., jax.Array], implementation: Any = "auto") -> Any:
        return timing.compiled(jax.value_and_grad(loss, range(len(args))), args, implementation)

    programs = {"jnp": compiled(plain)}
    programs |= {name: compiled(ours, name) for name in ("auto", "kernel") if name in contenders}
    if "optimize" in contenders:
        programs["optimize"] = compiled(jaxgrad.optimize(plain))

    # jnp's half-precision sums stall, so the reference is the plain step in float32.
    wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in args]
    want = (
        programs["jnp"]
        if args[0].dtype == wide[0].dtype
        else jax.jit(jax.value_and_grad(plain, range(len(args))))
    )(*wide)
    for name, program in programs.items():
        if name != "jnp":
            timing.check(
                f"{step.__name__}: {name}",
                program(*args),
                want,
                8 * timing.tolerance_for(args[0].dtype),
            )
    seconds = timing.best_of_programs(programs, args, {}, rounds)
    yield {"case": step.__name__, "size": size, "seconds": seconds}
