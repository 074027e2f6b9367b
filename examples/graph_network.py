"""A graph network in equinox, whose graphs change at every step without a new compilation.

Edges are sorted by sender, so a node's features reach its edges by a repeat with traced counts.
The network learns the mean of the features that each node receives.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgrad
from examples.timing import report, small_flag, train

Repeat = Callable[..., jax.Array]
FEATURES = 4


class Graph(NamedTuple):
    nodes: jax.Array
    degrees: jax.Array  # How many edges leave each node.
    receivers: jax.Array  # Where each edge ends.
    targets: jax.Array


class Network(eqx.Module):
    encode: jax.Array
    decode: jax.Array
    repeat: Repeat = eqx.field(static=True)

    def __call__(self, graph: Graph) -> jax.Array:
        count, edges = len(graph.nodes), len(graph.receivers)
        hidden = jnp.tanh(graph.nodes @ self.encode)
        messages = self.repeat(hidden, graph.degrees, axis=0, total_repeat_length=edges)
        inbox = jax.ops.segment_sum(messages, graph.receivers, count)
        return inbox @ self.decode * (count / edges)


def random_graph(rng: np.random.Generator, count: int, degree: int) -> Graph:
    """Every node receives `degree` edges, and sends any number."""
    nodes = rng.standard_normal((count, FEATURES), np.float32)
    degrees = rng.multinomial(count * degree, rng.dirichlet(np.ones(count)))
    receivers = rng.permutation(count * degree) % count
    targets = np.zeros_like(nodes)
    np.add.at(targets, receivers, np.repeat(nodes, degrees, axis=0) / degree)
    return jax.device_put(Graph(nodes, degrees, receivers, targets))


def fit(repeat: Repeat, graphs: list[Graph], width: int, steps: int) -> tuple[list[float], float]:
    weights = np.random.default_rng(0).standard_normal((2, FEATURES, width), np.float32)
    model = Network(jnp.asarray(weights[0] / 4), jnp.asarray(weights[1].T / width), repeat)
    optimizer = optax.sgd(20 / width, momentum=0.5)
    state, stream = optimizer.init(model), itertools.cycle(graphs)

    @eqx.filter_jit
    def update(
        model: Network, state: optax.OptState, graph: Graph
    ) -> tuple[jax.Array, Network, optax.OptState]:
        def loss_of(model: Network) -> jax.Array:
            return jnp.mean((model(graph) - graph.targets) ** 2)

        loss, gradients = eqx.filter_value_and_grad(loss_of)(model)
        updates, state = optimizer.update(gradients, state)
        return loss, eqx.apply_updates(model, updates), state

    def step() -> jax.Array:
        nonlocal model, state
        loss, model, state = update(model, state, next(stream))
        return loss

    return train(step, steps)


def main(small: bool) -> dict[str, list[float]]:
    """Trains both versions, and gives each one's losses."""
    count, degree, width, steps = (64, 4, 16, 40) if small else (10_000, 16, 128, 40)
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, count, degree) for _ in range(4)]
    losses = {}
    for name, repeat in (("jaxgrad", jaxgrad.repeat), ("jnp", jnp.repeat)):
        losses[name], seconds = fit(repeat, graphs, width, steps)
        report(name, losses[name], seconds)
    return losses


if __name__ == "__main__":
    main(small_flag(__doc__))
