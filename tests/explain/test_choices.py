"""The file of choices, and what becomes of one from elsewhere. The stored one has made-up times."""

import json
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from jaxgrad._base.choices import Choices, Entry, Group
from jaxgrad._core import decision, measured
from jaxgrad._core.neighbours import Neighbours, Place
from jaxgrad._core.op import OPS
from jaxgrad._native import backends, devices
from jaxgrad.ops.flip import Reversal, flip_p
from tests.support.harness import custom_calls, noise

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU's rules")

STORED = Path(__file__).with_name("choices_v1.json")
X = jnp.asarray(noise((8, 8)))
SMALL_FLIPS = Group("flip", "float32", True, "it is too small to gain from a kernel")
HERE = Choices((Entry(devices.name_of("cpu"), SMALL_FLIPS, 0, math.inf, True, 1.5),))


def kernels(choices):
    return custom_calls(jaxgrad.jit(lambda x: jnp.flip(x), choices=choices).lower(X).compile())


def test_the_first_format_opens_whole(tmp_path):
    choices = Choices.load(STORED)
    group = Group("flip", "float32", True, "XLA's plan is already close to the memory limit")
    assert choices.entries == (Entry("NVIDIA H100 80GB HBM3", group, 2**20, math.inf, True, 1.25),)
    choices.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_works_however_an_editor_saved_it(encoding, tmp_path):
    path = tmp_path / "choices.json"
    HERE.save(str(path))
    path.write_text(
        path.read_text().replace('kernel",\n   "gain', 'Kernel ","gain'), encoding, newline="\r\n"
    )
    assert Choices.load(path) == HERE
    assert (kernels(str(path)), kernels(None)) == (["reverse"], [])


def test_a_tuned_function_is_a_decorator_pickles_and_transforms():
    flip = jaxgrad.jit(choices=HERE)(lambda x: jnp.flip(x))
    assert jaxgrad.explain(pickle.loads(cloudpickle.dumps(flip)), X)[0].implementation == "kernel"
    np.testing.assert_array_equal(
        jax.vmap(jax.grad(lambda x: (flip(x) * X).sum()))(X[None])[0], X[::-1, ::-1]
    )
    assert "jaxgrad_reverse" not in jax.export.export(flip)(X).mlir_module()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.update(versions="jaxgrad 0.0.1"), "with another version: jaxgrad 0.0.1"),
        (lambda d: d["choices"][0].update(device="Z80"), "on another machine: Z80"),
        (lambda d: d.update(format=2, choices=None), "a later jaxgrad, whose files have format 2"),
    ],
)
def test_a_file_from_elsewhere_is_named_and_changes_nothing(change, words, tmp_path):
    HERE.save(path := tmp_path / "choices.json")
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.warns(RuntimeWarning, match=words) as warned:
        assert kernels(path) == kernels(path) == []
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (" ]\n}", "", "Expecting"),
        ('"format": 1', '"format": "1"', "'format' in the file must be an integer"),
        ('"format": 1', '"format": 0', "at least 1"),
        ('"choices"', '"rows"', "the file has no 'choices'"),
        ('"op": "flip",', "", "choice 1 has no 'op'"),
        ("true", "1", "'in_memory' in choice 1 must be true or false"),
        ('"kernel"', '"fast"', "must be 'kernel' or 'xla', got 'fast'"),
        ("null", "7.0", "must be a range"),
        ("1.25", "NaN", "'gain' in choice 1 must be a number"),
        ("1.25", "9" * 400, "too large"),
        ('"choices": [', '"choices": [3,', "choice 1 has no"),
        ("{", "[" * 100_000, "recursion"),
        ("{", " " * (5 << 20), "it has over"),
    ],
    ids=range(13),
)
def test_a_damaged_file_gets_a_clear_error(old, new, words, tmp_path):
    (path := tmp_path / "bad.json").write_text(STORED.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"bad.json is damaged.*{words}"):
        jaxgrad.jit(jnp.flip, choices=path)


def test_what_is_no_file_is_named():
    with pytest.raises(TypeError, match="jit: choices must name a file"):
        jaxgrad.jit(jnp.flip, choices={"flip": "kernel"})


def test_the_environment_gives_the_default(tmp_path):
    def run(path):
        code = (
            "import jaxgrad, numpy; print(jaxgrad.explain(jaxgrad.flip, numpy.ones(4))[0].reason)"
        )
        environment = os.environ | {"JAXGRAD_CHOICES": str(path)}
        return subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )

    HERE.save(tmp_path / "choices.json")
    assert "measured to gain 1.50" in run(tmp_path / "choices.json").stdout
    assert "JAXGRAD_CHOICES must name a file" in run(tmp_path / "missing.json").stderr


def test_a_gpus_threshold_overturns_its_rule(monkeypatch):
    monkeypatch.setattr(devices, "name_of", lambda *_: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(backends, "backend_for", lambda *_: backends._backends["cpu"])
    choices = Choices(Choices.load(STORED).entries)

    def route(size, choice):
        neighbours = Neighbours((Place.MEMORY,), (Place.MEMORY,))
        x = jax.core.ShapedArray((size,), np.dtype("float32"))
        site = decision.Site("cuda")
        return decision.decide(OPS[flip_p], Reversal((0,)), [x], choice, site, neighbours)

    assert [bool(route(n, choices).call) for n in (2**17 - 1, 2**17, 2**30)] == [False, True, True]
    assert route(2**30, "auto").call is None


def test_a_kernel_that_a_value_needs_is_not_tried_without():
    def f(x, ids):
        return jaxgrad.segment_sum(x, ids, 4)

    with backends.substituted("cuda", backends._backends["cpu"]), measured.noting() as seen:
        text = jax.jit(f).trace(X, np.arange(8)).lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxgrad_edge_sum" in text and not seen
