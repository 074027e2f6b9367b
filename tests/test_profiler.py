import re

import jax
import jax.numpy as jnp
import pytest

import jaxgrad
from jaxgrad._core.op import OPS
from tests.support.catalogue import CASES, compiled, gradient, real

X = real(64, 48)
ARGS = [case.args for case in CASES.values()]
NAMES = {op.name for op in OPS.values()} - {
    "conv_filter_and_bias_grad",
    "product",
}  # Only rewritten.


def compiled_step(implementation):
    def every_op(args):
        return [gradient(case.ours)(*own) for case, own in zip(CASES.values(), args, strict=True)]

    return compiled(implementation, every_op, ARGS)


def ops_in_trace(directory, f, *args):
    """The ops that have an event in a real trace, whose name is that of an HLO instruction."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(directory, profiler_options=options):
        jax.block_until_ready(f(*args))
    (path,) = directory.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = (event.name for plane in planes for line in plane.lines for event in line.events)
    return {found[1] for name in names if (found := re.match(r"jaxgrad_(\w+)_kernel", name))}


on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's events are launches")


@on_cpu
def test_each_kernel_has_its_own_event_forward_and_backward(tmp_path):
    assert ops_in_trace(tmp_path, compiled_step("kernel"), ARGS) == NAMES


@on_cpu
def test_ops_from_optimize_are_named_too(tmp_path):
    def both(x, dout):
        y, pullback = jax.vjp(jnp.flip, x)
        return y, pullback(dout)

    with jaxgrad.default_implementation("kernel"):
        assert ops_in_trace(tmp_path, jaxgrad.optimize(both), X, X) == {"flip"}


def test_an_op_that_xla_runs_keeps_its_name_in_the_metadata():
    scopes = re.findall(r'op_name="[^"]*[/(]jaxgrad_(\w+)[/)]', compiled_step("xla").as_text())
    transposed_by_jax = {"flip_grad", "conv_filter_grad", "messages_grad"}
    transposed_by_jax |= {case.backward for case in CASES.values() if case.is_smooth}
    assert set(scopes) >= NAMES - transposed_by_jax
