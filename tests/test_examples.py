"""The examples, at their small sizes and with the kernels forced."""

import importlib
import re

import numpy as np
import pytest

import jaxgrad
from jaxgrad._native import call
from tests.support import processes

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def run_example(capsys, monkeypatch):
    """Gives what an example's `main` returns. It must use these kernels and time its steps."""
    used, emit = set(), call.KernelCall.emit

    def recording(call, *args):
        used.add(call.name.removesuffix("_v1"))
        return emit(call, *args)

    def run(name, kernels):
        monkeypatch.setattr(call.KernelCall, "emit", recording)
        with jaxgrad.default_implementation("kernel"):
            results = importlib.import_module(f"examples.{name}").main(small=True)
        assert used == set(kernels)
        assert len(re.findall(r"\d ms a step", capsys.readouterr().out)) == 2
        return results

    return run


def assert_learns_as_jnp_does(losses):
    assert losses["jaxgrad"][-1] < losses["jaxgrad"][0] / 10
    np.testing.assert_allclose(losses["jaxgrad"], losses["jnp"], atol=1e-5 * losses["jnp"][0])


def test_the_densenet_learns_in_bfloat16(run_example):
    pytest.importorskip("flax")
    pytest.importorskip("optax")
    assert run_example("densenet3d", ["pool", "pool_grad"])["jaxgrad"] > 0.9


def test_the_graph_network_learns(run_example):
    pytest.importorskip("equinox")
    pytest.importorskip("optax")
    assert_learns_as_jnp_does(run_example("graph_network", ["ragged_expand", "segment_sum"]))


def test_the_spectral_filter_learns_and_its_gradient_is_the_conjugate_of_pytorchs(run_example):
    losses, jaxs, pytorchs = run_example("spectral_filter", ["mirror", "multiply", "multiply_grad"])
    assert_learns_as_jnp_does(losses)
    assert np.abs(jaxs.imag).max() > 1
    np.testing.assert_allclose(jaxs, pytorchs.conj(), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("ensemble", {"conv_v2", "conv_filter_grad_v2"}), ("deconvolution", {"conv_v2"})],
)
def test_an_unedited_program_learns_alike_under_enable(monkeypatch, name, kernels):
    used, emit = set(), call.KernelCall.emit
    monkeypatch.setattr(call.KernelCall, "emit", lambda c, *a: used.add(c.name) or emit(c, *a))
    losses = importlib.import_module(f"examples.{name}").main(small=True)
    assert kernels <= used and losses["jaxgrad"][-1] < 0.8 * losses["jaxgrad"][0]
    np.testing.assert_allclose(losses["jaxgrad"], losses["jnp"], atol=1e-4 * losses["jnp"][0])


def test_an_example_runs_as_a_module():
    output = processes.output_of(processes.start("-m", "examples.spectral_filter", "--small"))
    assert re.search(r"jaxgrad: .* ms a step\n +jnp: .* ms a step", output)
