"""Which nvcc, architectures and JAX the build picks, on machines made of small scripts."""

import importlib.util

import pytest

from tests.support.processes import ROOT

KNOWN = {12: (52, 75, 80, 86, 89, 90), 13: (75, 80, 86, 89, 90, 100, 103, 110, 120, 121)}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives cuda/toolkit.py, where the driver, the nvccs and the GPUs are these."""

    def script(path, body):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def make(driver=None, nvccs=(), gpus="", **variables):
        spec = importlib.util.spec_from_file_location("toolkit", ROOT / "cuda/toolkit.py")
        spec.loader.exec_module(toolkit := importlib.util.module_from_spec(spec))
        toolkit.driver_major, toolkit.SYSTEM_TOOLKITS = lambda: driver, tmp_path
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        for major in nvccs:
            codes = " ".join(f"sm_{n}" for n in KNOWN.get(major, ()))
            script(tmp_path / f"cuda-{major}/bin/nvcc", f"echo release {major}.0 {codes}")
        script(tmp_path / "bin/nvidia-smi", f"echo {gpus}")
        for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
            monkeypatch.delenv(name, raising=False)
        settings = {"JAXGRAD_CUDA": "", "JAXGRAD_CUDA_ARCHITECTURES": ""} | variables
        for name, value in (settings | {"PATH": str(tmp_path / "bin")}).items():
            monkeypatch.setenv(name, value)
        return toolkit

    return make


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, False),
        ({"driver": 13}, True),
        ({"JAXGRAD_CUDA": "on"}, True),
        ({"driver": 13, "nvccs": [11]}, True),
        ({"driver": 13, "nvccs": [12]}, False),
        ({"driver": 13, "JAXGRAD_CUDA": "OFF"}, False),
        ({"driver": 12}, False),
    ],
    ids=str,
)
def test_nvidias_wheels_are_required_only_where_they_help(machine, options, wanted):
    toolkit = machine(**options)
    assert toolkit.requirements() == [toolkit.WHEELS] * wanted


def test_a_driver_for_cuda_12_gets_the_nvcc_that_it_can_run(machine):
    _, nvcc, *architectures = machine(12, [12, 13], "8.6").for_cmake()
    assert (nvcc.split("/")[-3], architectures) == ("cuda-12", ["86"])


def test_a_driver_with_no_fitting_nvcc_is_told_why(machine):
    assert "that the driver can run (CUDA 12)" in machine(12, [13]).for_cmake()[1]


@pytest.mark.parametrize(
    ("nvcc", "gpus", "named", "want"),
    [
        (13, "", "", "75 80 90 100 110 120"),
        (12, "", "", "75 80 90"),
        (13, "", "native", "90"),
        (13, "8.9 9.0 9.0", "", "89 90"),
        (13, "8.9", "All", "75 80 90 100 110 120"),
        (12, "12.0", "", "90"),
        (13, "9.0", "SM_80; 12.0", "80 120"),
    ],
)
def test_the_architectures(machine, nvcc, gpus, named, want):
    toolkit = machine(None, [nvcc], gpus, JAXGRAD_CUDA="ON", JAXGRAD_CUDA_ARCHITECTURES=named)
    assert toolkit.for_cmake()[2:] == want.split()


def test_a_build_for_this_machine_alone_has_cuda_only_if_it_has_a_driver(machine):
    native = {"JAXGRAD_CUDA_ARCHITECTURES": "native"}
    assert "no NVIDIA driver" in machine(None, [13], **native).for_cmake()[1]
    assert machine(13, [13], "9.0", **native).for_cmake()[2:] == ["90"]


@pytest.mark.parametrize(("driver", "extra"), [(None, ""), (12, "[cuda12]"), (14, "[cuda13]")])
def test_jax_gets_the_plugin_for_the_driver(machine, driver, extra):
    assert machine(driver).jax_requirement() == f"jax{extra}>=0.10.2"


@pytest.mark.parametrize("variable", ["JAXGRAD_CUDA", "JAXGRAD_CUDA_ARCHITECTURES"])
def test_a_bad_setting_is_named(machine, variable):
    with pytest.raises(SystemExit, match=f"{variable} must be"):
        machine(**{variable: "hopper"}).for_cmake()
