"""DistilGPT2 and DistilBERT with their real weights, through keras-hub. These download 600 MB.

keras-hub 0.32 does not import with Keras 3.16, so install `keras<3.16` beside it.
"""

import os
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from tests.support.harness import custom_calls

pytestmark = [
    pytest.mark.stress,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error:jaxgrad"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these rewrites are for the CPU"),
]

LAYERS, STEPS = 6, 3


@pytest.mark.parametrize("preset", ["distilbert/distilgpt2", "distilbert/distilbert-base-uncased"])
def test_logits_and_fine_tuning_agree_with_plain_jax(preset):
    os.environ["KERAS_BACKEND"] = "jax"
    model = pytest.importorskip("keras_hub").models.Backbone.from_preset(f"hf://{preset}")
    ids = np.random.default_rng(0).integers(1000, 3000, (2, 96), np.int32)
    inputs = {"token_ids": ids, "padding_mask": np.arange(96) < np.array([[96], [50]])}
    variables = model.trainable_variables
    [table] = (
        i for i, v in enumerate(variables) if v.path == model.token_embedding.embeddings.path
    )

    def loss(weights, state):
        hidden, state = model.stateless_call(weights, state, inputs, training=True)
        logits = hidden @ weights[table].T
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), np.roll(ids, -1, 1)[..., None], -1)
        return -chosen.mean(), (logits, state)

    def step(weights, state):
        (value, (logits, state)), gradients = jax.value_and_grad(loss, has_aux=True)(weights, state)
        return value, logits, [w - 1e-3 * g for w, g in zip(weights, gradients, strict=True)], state

    def trained(jit):
        carry = [[v.value for v in some] for some in (variables, model.non_trainable_variables)]
        program, history = jit(step).lower(*carry).compile(), []
        for _ in range(STEPS):
            value, logits, *carry = program(*carry)
            history.append((value, logits))
        return Counter(custom_calls(program)), history

    (calls, got), (_, want) = trained(jaxgrad.jit), trained(jax.jit)
    counts = {"attention": LAYERS, "norm": 2 * LAYERS + 1, "exp_sums": 1}
    assert {name: (calls[name], calls[f"{name}_grad"]) for name in counts} == {
        name: (n, n) for name, n in counts.items()
    }
    assert want[-1][0] < want[0][0]
    for (value, logits), (exact_value, exact) in zip(got, want, strict=True):
        np.testing.assert_allclose(value, exact_value, rtol=1e-4)
        np.testing.assert_allclose(logits, exact, atol=1e-4 * np.abs(exact).max())
