"""Fixtures for the drop-in tests."""

import jax
import pytest


@pytest.fixture(scope="module")
def quick_compiles():
    """Skips LLVM's optimiser, which is most of the time of a test on tiny arrays."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
