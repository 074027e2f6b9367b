"""Programs in plain JAX that are no ordinary network, and so have no twin in PyTorch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates

import jaxgrad
from bench import timing
from bench.inputs import noise
from examples import deconvolution, ensemble

Program = tuple[Callable[..., Any], tuple[Any, ...]]

# Of each result's largest value. These programs take many steps, each of which rounds.
_TOLERANCE = 2e-3


def _conv(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def _filters(*widths: int) -> list[np.ndarray]:
    pairs = enumerate(itertools.pairwise(widths))
    return [noise((3, 3, m, n), seed=i) / (3 * m**0.5) for i, (m, n) in pairs]


def _per_example_gradients() -> Program:
    """Clipped and summed, as in differentially private training."""
    members, images, labels = ensemble.problem(False)

    def clipped(weights: Any, image: jax.Array, label: jax.Array) -> Any:
        gradients = jax.grad(ensemble.loss)(weights, image[None], label[None])
        norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(gradients)))
        return jax.tree.map(lambda g: g / jnp.maximum(norm, 1), gradients)

    def step(weights: Any, *batch: jax.Array) -> Any:
        return jax.tree.map(lambda g: g.sum(0), jax.vmap(clipped, (None, 0, 0))(weights, *batch))

    batch = jnp.tile(images, (4, 1, 1, 1)), jnp.tile(labels, 4)
    return step, (jax.tree.map(lambda w: w[0], members), *batch)


def _reinforcement_learning() -> Program:
    """The policy gradient of a rollout, in a `scan`, of 32 worlds that scroll."""

    def surrogate(weights: Any, worlds: jax.Array, actions: jax.Array) -> jax.Array:
        def act(worlds: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = worlds
            for w in weights[0]:
                h = jnp.tanh(_conv(h, w))
            policy = jax.nn.log_softmax(h.reshape(len(h), -1) @ weights[1])
            reward = worlds[jnp.arange(len(h)), 0, action, 0]
            return jnp.roll(worlds, 1, 1), reward * policy[jnp.arange(len(h)), action]

        return -lax.scan(act, worlds, actions)[1].mean()

    actions = np.random.default_rng(0).integers(0, 6, (16, 32))
    weights = _filters(4, 16, 32), noise((10 * 10 * 32, 6)) / 50
    return jax.value_and_grad(surrogate), (weights, noise((32, 10, 10, 4)), actions)


def _neural_ode() -> Program:
    """Eight steps of Runge–Kutta through a convolutional vector field, and their gradient."""

    def loss(filters: Any, x: jax.Array) -> jax.Array:
        def field(x: jax.Array) -> jax.Array:
            return _conv(jnp.tanh(_conv(x, filters[0])), filters[1]) / 8

        def advance(x: jax.Array, _: None) -> tuple[jax.Array, None]:
            a = field(x)
            b = field(x + a / 2)
            c = field(x + b / 2)
            return x + (a + 2 * b + 2 * c + field(x + c)) / 6, None

        return (lax.scan(advance, x, length=8)[0] ** 2).mean()

    return jax.value_and_grad(loss), (_filters(32, 32, 32), noise((4, 14, 14, 32)))


def _registration() -> Program:
    """The gradient of a displacement field, by local cross-correlation in windows of 9³."""

    def loss(coarse: jax.Array, moving: jax.Array, fixed: jax.Array) -> jax.Array:
        def mean(x: jax.Array) -> jax.Array:
            return lax.reduce_window(x, 0.0, lax.add, (9, 9, 9), (1, 1, 1), "SAME") / 9**3

        field = jax.image.resize(coarse, (3, *fixed.shape), "linear")
        warped = map_coordinates(moving, list(jnp.indices(fixed.shape) + field), 1, "nearest")
        a, b = mean(warped), mean(fixed)
        covariance = mean(warped * fixed) - a * b
        variances = (mean(warped**2) - a**2) * (mean(fixed**2) - b**2)
        return -(covariance**2 / (variances + 1e-5)).mean()

    volume = noise((48, 48, 48))
    start = 0.5 + noise((3, 6, 6, 6)) / 10
    return jax.value_and_grad(loss), (start, volume, volume + noise(volume.shape, seed=1))


def _hierarchical_mcmc() -> Program:
    """Sixteen leapfrog steps for a regression with its own coefficients in each of 100 groups."""

    def energy(q: Any, x: jax.Array, y: jax.Array, groups: jax.Array) -> jax.Array:
        shared, own = q
        misfit = ((shared + own)[groups] * x).sum(-1) - y
        return ((misfit**2).sum() + (shared**2).sum() + (own**2).sum()) / 2

    def trajectory(q: Any, *data: jax.Array) -> Any:
        def leap(state: Any, _: None) -> tuple[Any, None]:
            q, p = state
            p = jax.tree.map(lambda p, g: p - 1e-3 * g, p, jax.grad(energy)(q, *data))
            return (jax.tree.map(lambda q, p: q + 1e-3 * p, q, p), p), None

        return lax.scan(leap, (q, q), length=16)[0]

    groups = np.random.default_rng(0).integers(0, 100, 100_000)
    data = noise((len(groups), 4)), noise(groups.shape, seed=1), groups
    return trajectory, ((noise((4,)), noise((100, 4))), *data)


PROGRAMS: dict[str, Callable[[], Program]] = {
    "ensemble under vmap": lambda: (ensemble.step, ensemble.problem(False)),
    "per-example gradients": _per_example_gradients,
    "reinforcement learning in scan": _reinforcement_learning,
    "neural ODE with convolutions": _neural_ode,
    "deconvolution": lambda: (deconvolution.step, deconvolution.problem(False)),
    "3-D registration": _registration,
    "hierarchical MCMC": _hierarchical_mcmc,
}


def measure(name: str, rounds: int) -> Iterator[dict[str, Any]]:
    f, given = PROGRAMS[name]()
    args = jax.tree.map(jnp.asarray, given)
    plain, ours = (jit(f).lower(*args).compile() for jit in (jax.jit, jaxgrad.jit))
    timing.check(f"{name}: jaxgrad.jit", ours(*args), plain(*args), _TOLERANCE)
    contenders = {"jnp": timing.jax_round(plain, args), "enable": timing.kept_round(ours, args)}
    yield {"case": name, "seconds": timing.best_times(contenders, rounds)}
