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
from jaxgrad._base import choices_v1
from jaxgrad._base.choices import Choices, Entry, Group
from jaxgrad._core.neighbours import Neighbours, Place
from jaxgrad._core.op import OPS
from jaxgrad._dispatch import decision, measured
from jaxgrad._native import backends, devices
from jaxgrad.ops.flip import Reversal, flip_p
from tests.support.harness import custom_calls, noise

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU's rules")

STORED = Path(__file__).with_name("choices_v1.json")
X = jnp.asarray(noise((8, 8)))
SMALL_FLIPS = Group("flip", "float32", True, "small")
HERE = Choices((Entry(devices.name_of("cpu"), SMALL_FLIPS, 0, math.inf, True, 1.5),))


def kernels(choices):
    return custom_calls(jaxgrad.jit(lambda x: jnp.flip(x), choices=choices).lower(X).compile())


def test_the_first_format_opens_whole(tmp_path):
    choices = Choices.load(STORED)
    group = Group("flip", "float32", True, "at_the_limit")
    assert choices.entries == (Entry("NVIDIA H100 80GB HBM3", group, 2**20, math.inf, True, 1.25),)
    choices.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["format"] == 2
    assert Choices.load(tmp_path / "again.json") == choices


def test_each_reason_of_the_first_format_leads_to_the_rules_that_gave_it(tmp_path):
    document = json.loads(STORED.read_text())
    rules = {(op.name, r.reason, r.id) for op in OPS.values() for r in (*op.on_cpu, *op.on_gpu)}
    old = {rule for rule in rules if rule[1] in choices_v1._IDS}
    assert {reason for _, reason, _ in old} == {
        r for r, id in choices_v1._IDS.items() if id != "dense"
    }
    for op, reason in {rule[:2] for rule in old}:
        document["choices"][0].update(op=op, default=reason)
        (tmp_path / "old.json").write_text(json.dumps(document))
        ids = {entry.group.rule for entry in Choices.load(tmp_path / "old.json").entries}
        assert ids == {rule[2] for rule in old if rule[:2] == (op, reason)}


def test_a_choice_for_a_rule_that_is_gone_is_kept(tmp_path):
    document = json.loads(STORED.read_text())
    reason = "XLA runs dense convolutions in one and two dimensions well"
    document["choices"][0].update(op="conv", default=reason)
    (tmp_path / "old.json").write_text(json.dumps(document))
    assert [entry.group.rule for entry in Choices.load(tmp_path / "old.json").entries] == ["dense"]


def test_a_choice_of_the_first_format_still_takes_effect(tmp_path):
    document = json.loads(STORED.read_text()) | {"versions": HERE.versions}
    document["choices"][0].update(
        device=devices.name_of("cpu"),
        default="it is too small to gain from a kernel",
        least_bytes=0,
    )
    (path := tmp_path / "old.json").write_text(json.dumps(document))
    assert (kernels(path), kernels(None)) == (["reverse"], [])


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
        (lambda d: d.update(format=3, choices=None), "a later jaxgrad, whose files have format 3"),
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
