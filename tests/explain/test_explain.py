import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from jaxgrad._core.rules import Runs
from jaxgrad._dispatch import decision
from jaxgrad._explain import rows, timing
from jaxgrad._native import backends
from tests.support.catalogue import compiled, each_case, gradient
from tests.support.harness import custom_calls, noise

X, ROW = noise((64, 48)), noise((48,))
ON_CPU = jax.default_backend() == "cpu"


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


@each_case
@pytest.mark.parametrize("implementation", ["auto", "kernel", "xla"])
def test_the_rows_are_the_calls_of_the_compiled_program(case, implementation):
    step = gradient(case.ours)
    with jaxgrad.default_implementation(implementation):
        report = jaxgrad.explain(step, *case.args)
    text = compiled(implementation, jaxgrad.jit(step), *case.args).as_text()
    called = re.findall(r"jaxgrad_(\w+)_kernel[.\d]* = .* custom-call\(", text)
    assert sorted(row.op for row in report if row.implementation == "kernel") == sorted(called)
    assert len(report) >= 2
    assert all((row.strategy is None) == (row.implementation == "xla") for row in report)


@each_case
def test_every_op_can_be_timed_beside_its_limit(case, monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)
    with jaxgrad.default_implementation("kernel" if case.has_cuda or ON_CPU else "xla"):
        listed = rows.listed(jax.jit(gradient(case.ours)).trace(*case.args))
    timed = [timing.time_alone(*alone) for _, alone in listed]
    assert len(timed) >= 2 and all(row["seconds"] > 0 for row in timed)
    assert not ON_CPU or all(row["limit_seconds"] > 0 for row in timed)


def test_it_follows_the_rule_that_lowering_uses(monkeypatch):
    monkeypatch.setattr(
        decision,
        "decide",
        lambda *given: decision.Route(given[4], Runs.AS_WRITTEN, "it is Tuesday"),
    )
    (row,) = jaxgrad.explain(lambda x: jaxgrad.avg_pool1d(x, 2), X)
    assert (row.implementation, row.reason) == ("xla", "it is Tuesday")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU's rule asks for origins")
def test_ops_of_one_shape_can_take_different_routes():
    def f(x, dout):
        return [jaxgrad.mul_grad(x, x, d) for d in (jnp.sin(dout), dout, jnp.cos(dout))]

    x = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    assert [row.implementation for row in jaxgrad.explain(f, x, x)] == ["xla", "kernel", "xla"]
    assert custom_calls(jax.jit(f).lower(x, x).compile()) == ["multiply_grad"]


def test_a_row_describes_its_op():
    dout = jax.ShapeDtypeStruct((64, 48), jnp.bfloat16)
    gain = jax.ShapeDtypeStruct((48,), jnp.bfloat16)
    (row,) = jaxgrad.explain(jaxgrad.mul_grad, dout, gain, dout, implementation="kernel")
    assert (row.op, row.dtype) == ("multiply_grad", jnp.bfloat16)
    assert (row.operands, row.results) == (((64, 48), (1, 48), (64, 48)), ((64, 48), (1, 48)))
    assert (row.bytes_read, row.bytes_written) == (2 * 129 * 48, 2 * 65 * 48)
    assert (row.implementation, row.reason) == ("kernel", "implementation='kernel'")
    assert row.seconds is row.gigabytes_per_second is row.share_of_limit is None


@pytest.mark.parametrize("ops", [jaxgrad, jnp], ids=["jaxgrad", "optimized jnp"])
def test_each_call_and_its_gradient_name_their_own_line(ops):
    lines = []

    def loss(x):
        lines.append(next_line())
        x = ops.flip(x)
        x = jnp.sin(x)
        lines.append(next_line())
        x = ops.flip(x)
        return jnp.sin(x).sum()

    step = jax.value_and_grad(loss)
    with jaxgrad.default_implementation("kernel"):
        report = jaxgrad.explain(jaxgrad.optimize(step) if ops is jnp else step, X)
    assert [row.source for row in report if "flip" in row.op] == lines + lines[::-1]


def test_a_library_is_not_blamed_for_the_users_line():
    nn = pytest.importorskip("flax.linen")
    line = next_line()
    f = jaxgrad.optimize(lambda x: nn.avg_pool(x, (2,)))
    assert [row.source for row in jaxgrad.explain(f, X)] == [line]


@pytest.mark.parametrize(
    ("x", "reason"),
    [(X[:0], "an array is empty"), (X.astype(jnp.int4), "there is no kernel for int4")],
    ids=["empty", "int4"],
)
def test_it_says_why_there_is_no_kernel(x, reason):
    (row,) = jaxgrad.explain(jaxgrad.flip, x, 1, measure=x.size == 0)
    assert (row.implementation, row.reason, row.strategy, row.seconds) == (
        "xla",
        reason,
        None,
        None,
    )


def test_it_looks_inside_control_flow_and_skips_what_never_runs():
    def f(x):
        jaxgrad.tile(x, 2)
        x = lax.platform_dependent(x, tpu=lambda x: jaxgrad.multiply(x, x), default=jnp.sin)
        return lax.scan(jax.checkpoint(lambda c, _: (jaxgrad.flip(c), None)), x, length=2)[0]

    assert [row.op for row in jaxgrad.explain(f, X)] == ["flip"]


def test_a_products_tangent_is_two_products():
    def tangent(x, y):
        return jax.jvp(jaxgrad.multiply, (x, y), (x, y))[1]

    assert [row.op for row in jaxgrad.explain(tangent, X, ROW)] == ["multiply"] * 2


@pytest.mark.parametrize(
    ("kind", "mapped", "expected"),
    [
        ("Auto", False, ("kernel", (2048, 48))),
        ("Explicit", False, ("kernel", (512, 48))),
        ("Auto", True, ("kernel", (512, 48))),
    ],
)
def test_it_knows_how_the_program_is_partitioned(kind, mapped, expected):
    kinds = (getattr(jax.sharding.AxisType, kind),)

    def f(x):
        return jaxgrad.avg_pool1d(x, 3)

    with jax.set_mesh(jax.make_mesh((4,), ("i",), kinds, devices=jax.devices("cpu"))):
        g = jax.shard_map(f, in_specs=jax.P("i"), out_specs=jax.P("i")) if mapped else f
        (row,) = jaxgrad.explain(g, jax.device_put(noise((2048, 48)), jax.P("i")), measure=True)
    assert (row.implementation, *row.operands) == expected
    assert row.seconds > 0


def test_measuring_times_each_row_and_never_runs_a_function_with_effects(monkeypatch):
    ran, results = [], []

    def clock(call, seconds, patience):
        """Each op takes 4 ms and its limit 1 ms, since they take turns."""
        results.append(call())
        return 0.004 if len(results) % 2 else 0.001

    monkeypatch.setattr(timing, "best_time", clock)

    def loss(x, counts):
        jax.debug.callback(ran.append, counts)
        return jaxgrad.repeat(x, counts, 0, total_repeat_length=100).sum()

    report = jaxgrad.explain(jax.value_and_grad(loss), X, np.ones(64, np.int32), measure=True)
    jax.effects_barrier()
    assert (len(report), ran, report.step) == (2, [], None)
    assert "it has side effects" in report.not_run
    assert [row.share_of_limit for row in report] == [0.25, 0.25]
    moved = 4 * (64 * 48 + 64 + 100 * 48)
    assert [row.gigabytes_per_second for row in report] == pytest.approx([moved / 4e6] * 2)
    assert str(report).count("25%") == 2
    # What was timed is the op: a repeat of ones, and then the sums of its copies.
    assert results[0].shape == (100, 48)
    assert (results[-2].shape, results[-2].sum()) == ((64, 48), 100 * 48)


def test_without_kernels_there_is_a_time_but_no_limit():
    with backends.substituted(jax.default_backend().replace("gpu", "cuda"), "none were built"):
        (row,) = jaxgrad.explain(jaxgrad.flip, X, measure=True)
    assert (row.reason, row.share_of_limit) == ("none were built", None)
    assert row.seconds > 0


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="explain: f must be a function"):
        jaxgrad.explain(X)
    with pytest.raises(TypeError, match="explain: measure must be True or False"):
        jaxgrad.explain(jaxgrad.flip, X, measure="yes")


def test_a_max_pools_dtype_is_not_that_of_its_indices():
    x = jnp.ones((1, 1, 2**17), jnp.bfloat16)
    rows = jaxgrad.explain(jax.grad(lambda x: jaxgrad.max_pool1d(x, 2).sum()), x).rows
    assert {row.dtype for row in rows} == {x.dtype}
