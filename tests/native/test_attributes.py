"""Attributes of both types reach a planner, from Python and through XLA."""

import ctypes
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgrad._native import backends
from jaxgrad._native.call import Buffer, KernelCall, attributes

HERE = Path(__file__).parent


def test_a_float_stays_a_float():
    given = attributes(axes=(np.int8(1), True), scale=np.float32(0.5), epsilon=2.0)
    assert given == (("axes", (1, 1)), ("scale", 0.5), ("epsilon", 2.0))


def test_a_float_is_not_taken_for_an_integer():
    x = (Buffer((4,), np.dtype("f4")),)
    with pytest.raises(ValueError, match="the attribute axes is missing, or of another type"):
        KernelCall("reverse_v1", x, x, attributes(axes=0.0)).strategy(backends.backend_for("cpu"))


@pytest.mark.ci
def test_they_reach_the_planner_whole(tmp_path):
    folders = [f"-I{folder}" for folder in (HERE.parents[1], jax.ffi.include_dir())]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", *folders, HERE / "probe.cc"]
    subprocess.run([*command, "-o", tmp_path / "probe.so"], check=True)
    handler = ctypes.CDLL(tmp_path / "probe.so").probe
    jax.ffi.register_ffi_target("jaxgrad_probe", jax.ffi.pycapsule(handler), platform="cpu")

    def run(**values):
        x, backend = jnp.ones(4), backends.backend_for("cpu")
        call = KernelCall("probe", (Buffer.like(x),), (Buffer.like(x),), attributes(**values))
        with jax.default_device(jax.devices("cpu")[0]):
            jax.block_until_ready(jax.jit(lambda x: call.emit("probe", backend, [x]))(x))

    with pytest.raises(Exception, match=r"axis 3, scale -0\.125, epsilon 1\.0000000000000001e-05"):
        run(axis=3, epsilon=1e-5, scale=-0.125)
    with pytest.raises(Exception, match="the attribute scale must be a float64"):
        run(axis=3, epsilon=1e-5, scale=1)
