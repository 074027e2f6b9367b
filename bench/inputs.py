"""Seeded inputs that every process can make for itself."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

# A prime, so that no axis lines up with the period of the values.
_PERIOD = 1_000_003


def token_ids(shape: tuple[int, ...], words: int) -> np.ndarray:
    """Sequences of half the length or more, padded with zeros."""
    ids = np.random.default_rng(0).integers(1, words, shape)
    lengths = np.linspace(shape[1], shape[1] / 2, shape[0])
    return ids * (np.arange(shape[1]) < lengths[:, None])


def noise(shape: tuple[int, ...], dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
    """Values of about 1. Large arrays repeat, since drawing them would take most of a run."""
    size = math.prod(shape)
    real, imag = np.random.default_rng(seed).standard_normal((2, min(size, _PERIOD)), np.float32)
    values = real + 1j * imag if jnp.issubdtype(dtype, jnp.complexfloating) else real
    if jnp.issubdtype(dtype, jnp.integer):
        values = (values * 50).astype(np.int32)
    return np.resize(values.astype(dtype), shape)
