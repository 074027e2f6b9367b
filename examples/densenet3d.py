"""A 3-D DenseNet-style classifier in flax NNX, trained in bfloat16.

It learns along which axis a noisy volume is striped. The only change from the plain version is
`jaxgrad.avg_pool` for `nnx.avg_pool`, which also keeps the means from stalling in bfloat16.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxgrad
from examples.timing import report, small_flag, train

Pool = Callable[..., jax.Array]
CLASSES = 3


class DenseNet(nnx.Module):
    def __init__(self, pool: Pool, blocks: int, growth: int, rngs: nnx.Rngs) -> None:
        self.pool = pool
        linear = partial(nnx.Linear, dtype=jnp.bfloat16, rngs=rngs)
        self.stem = nnx.Conv(1, growth, (3, 3, 3), dtype=jnp.bfloat16, rngs=rngs)
        self.layers = nnx.List([linear(growth * (i + 1), growth) for i in range(blocks)])
        self.head = linear(growth * (blocks + 1), CLASSES)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(x))
        for layer in self.layers:
            x = jnp.concatenate([x, nnx.relu(layer(x))], axis=-1)  # Each layer sees all before it.
            x = self.pool(x, (3, 3, 3), (2, 2, 2), "SAME")
        return self.head(self.pool(x, x.shape[1:4]).reshape(len(x), -1))


def striped_volumes(count: int, size: int, seed: int) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % CLASSES
    phases = rng.uniform(0, 2 * np.pi, (count, 1, 1, 1))
    stripes = 2 * np.sin(2 * np.indices((size,) * 3)[labels] + phases)
    volumes = stripes + rng.standard_normal(stripes.shape)
    return jnp.asarray(volumes[..., None].astype(jnp.bfloat16)), jnp.asarray(labels)


@nnx.jit
def step(
    model: DenseNet, optimizer: nnx.Optimizer, volumes: jax.Array, labels: jax.Array
) -> jax.Array:
    def loss_of(model: DenseNet) -> jax.Array:
        logits = model(volumes).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main(small: bool) -> dict[str, float]:
    """Trains both versions, and gives each one's accuracy on volumes that it has not seen."""
    size, blocks, growth, steps = (6, 1, 8, 40) if small else (16, 2, 12, 30)
    batch, (unseen, answers) = (striped_volumes(12, size, seed) for seed in range(2))
    accuracies = {}
    for name, pool in (("jaxgrad", jaxgrad.avg_pool), ("flax", nnx.avg_pool)):
        model = DenseNet(pool, blocks, growth, nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
        report(name, *train(partial(step, model, optimizer, *batch), steps))
        logits = nnx.jit(DenseNet.__call__)(model, unseen)
        accuracies[name] = float(np.mean(np.argmax(logits, -1) == answers))
    print("accuracy:", ", ".join(f"{name} {value:.0%}" for name, value in accuracies.items()))
    return accuracies


if __name__ == "__main__":
    main(small_flag(__doc__))
