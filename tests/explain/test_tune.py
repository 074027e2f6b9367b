"""`tune`, with a clock that the test sets, so that no result depends on a real time."""

import itertools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
import jaxgrad.__main__
from jaxgrad._explain import accuracy, steps, timing
from jaxgrad._explain.report import Difference
from jaxgrad._tune import thresholds
from tests.support.harness import custom_calls, noise

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU's rules")

X = jnp.asarray(noise((512, 512)))


def step(x):
    """By default, the flip fuses and the tile takes its kernel."""
    return jnp.sin(jnp.flip(jnp.sin(x))), jnp.tile(x, (2, 1))


def kernels(f, *args):
    return sorted(custom_calls(f.lower(*args).compile()))


@pytest.fixture
def clock(monkeypatch):
    """Sets a step's time from its kernels and its arguments."""
    last = []

    def waiting(program, arrays):
        return lambda: last.append((custom_calls(program), arrays))

    def use(seconds):
        monkeypatch.setattr(steps, "waiting", waiting)
        monkeypatch.setattr(timing, "turn", lambda call: call() or seconds(*last[-1]))

    return use


@pytest.mark.parametrize(
    ("reverse", "expand", "want"),
    [
        (0.8, 0.8, ["expand", "reverse"]),
        (0.8, 1.2, ["reverse"]),
        (1.2, 1.2, []),
        (1.2, 0.8, ["expand"]),
        (0.99, 1.01, ["expand"]),
    ],
)
def test_a_switch_is_kept_only_if_the_step_wins(clock, reverse, expand, want):
    clock(lambda calls, _: math.prod({"reverse": reverse, "expand": expand}[c] for c in calls))
    tuned = jaxgrad.jit(step, choices=jaxgrad.tune(step, X))
    assert kernels(tuned, X) == want
    assert kernels(jaxgrad.jit(step), X) == ["expand"]
    for got, expected in zip(tuned(X), step(X), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_kernels_that_win_only_together_are_found(clock):
    def f(x):
        return jnp.sin(jnp.flip(jnp.sin(x))), jnp.sin(jnp.tile(jnp.cos(x), (2, 1)))

    clock(lambda calls, _: (1, 1.1, 0.5)[len(calls)])
    assert kernels(jaxgrad.jit(f, choices=jaxgrad.tune(f, X)), X) == ["expand", "reverse"]


def test_a_kernel_that_came_in_with_the_others_can_be_taken_out_again(clock):
    def f(x):
        return jnp.sin(jnp.flip(jnp.sin(x))), jnp.sin(jnp.tile(jnp.cos(x), (2, 1)))

    clock(lambda calls, _: math.prod({"reverse": 0.5, "expand": 1.2}[c] for c in calls))
    assert kernels(jaxgrad.jit(f, choices=jaxgrad.tune(f, X)), X) == ["reverse"]


@pytest.mark.parametrize("seconds", [0.5, 1])
def test_explain_suggests_it_only_where_its_first_trial_wins(clock, monkeypatch, seconds):
    clock(lambda calls, _: seconds if "reverse" in calls else 1)
    monkeypatch.setattr(accuracy, "difference", lambda *_: Difference(0, 0, "", *[None] * 3, True))
    monkeypatch.setattr(timing, "time_alone", lambda *_: {})
    assert ("jaxgrad.tune" in str(jaxgrad.explain(step, X, measure=True))) == (seconds < 1)
    assert "tune" not in str(jaxgrad.explain(step, X)).replace("test_tune", "")


def test_a_win_that_does_not_repeat_is_noise(clock):
    times = itertools.chain([0.5] * timing.ROUNDS, itertools.repeat(1))
    clock(lambda calls, _: next(times) if "reverse" in calls else 1)
    assert jaxgrad.tune(step, X).entries == ()


def test_a_lead_that_comes_and_goes_is_noise(clock):
    times = itertools.cycle([0.5, 0.5, 0.5, 1.1])
    clock(lambda calls, _: next(times) if "reverse" in calls else 1)
    assert jaxgrad.tune(step, X).entries == ()


def test_direct_calls_and_their_gradients_are_tuned_too(clock):
    f = jax.value_and_grad(lambda x: jnp.sin(jaxgrad.avg_pool1d(x, 2)).sum())
    clock(lambda calls, _: 2 if "pool_grad" in calls else 1)
    choices = jaxgrad.tune(f, X)
    assert "avg_pool_grad in float32" in str(choices) and "xla gained 2.00x" in str(choices)
    assert kernels(jaxgrad.jit(f, choices=choices), X) == ["pool"]
    with jaxgrad.default_implementation(choices):
        assert kernels(jax.jit(f), X) == ["pool"]
        assert jaxgrad.explain(f, X)[1].reason == "it was measured to gain 2.00x"
        assert jaxgrad.tune(f, X) == choices
    with jaxgrad.default_implementation("kernel"):
        assert kernels(jaxgrad.jit(f, choices=choices), X).count("pool_grad") == 1


def test_a_pooling_that_loses_its_kernel_keeps_our_xla_version(clock):
    def f(x):
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, (3, 3), (2, 2), "SAME")

    clock(lambda calls, _: 1 + len(calls))
    [row] = jaxgrad.explain(jaxgrad.jit(f, choices=jaxgrad.tune(f, X)), X)
    assert (row.op, row.implementation) == ("avg_pool", "xla")


def test_choices_reach_enable_and_only_the_sizes_that_were_measured(clock):
    clock(lambda calls, _: 1 / (1 + len(calls)))
    choices = jaxgrad.tune(step, X)
    with jaxgrad.enable(keep_memory=False), jaxgrad.default_implementation(choices):
        assert kernels(jax.jit(step), X) == ["expand", "reverse"]
        assert kernels(jax.jit(step), noise((1024, 512))) == ["expand"]


def test_no_trial_starts_past_the_budget(clock):
    clock(lambda *_: pytest.fail("it timed a step"))
    choices = jaxgrad.tune(step, X, budget=np.float32(1e-6))
    assert (choices.entries, choices.untried) == ((), 2)
    assert "The budget ran out" in str(choices)


def test_a_duel_stops_at_the_deadline():
    assert timing.duel(pytest.fail, pytest.fail, time.monotonic() - 1) is None


def test_on_a_real_clock_it_takes_static_arguments_and_donates_nothing():
    f = jax.jit(lambda x, axis: jnp.flip(x, axis), static_argnames="axis", donate_argnums=0)
    x = X + 0
    choices = jaxgrad.tune(f, x, axis=1)
    assert choices.untried == 0 and not x.is_deleted()


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap, jax.make_jaxpr])
def test_it_never_times_inside_a_trace(transform):
    with pytest.raises(RuntimeError, match="tune: call it outside"):
        transform(lambda _: jaxgrad.tune(step, X))(jnp.ones(1))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((X,), {}, TypeError, "f must be a function"),
        ((step, X), {"budget": "1m"}, TypeError, "budget must be a number"),
        ((step, X), {"budget": math.nan}, ValueError, "budget must be more than 0"),
        ((step, X), {"budget": 0}, ValueError, "budget must be more than 0"),
        ((step, jax.ShapeDtypeStruct((4, 4), "float32")), {}, ValueError, "pass arrays"),
        ((lambda x: jax.debug.print("{}", x), X), {}, ValueError, "side effects"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, words):
    with pytest.raises(error, match=f"tune: .*{words}"):
        jaxgrad.tune(*arguments, **options)


def test_the_command_finds_the_size_from_which_a_kernel_wins(clock, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(thresholds, "_BATCHES", {"cpu": (1, 4, 64)})
    clock(lambda calls, xs: (0.9 if xs[0].nbytes >= 128 << 10 else 1.1) ** len(calls))
    path = tmp_path / "my choices.json"
    assert jaxgrad.__main__.main(["tune", "--op", "FLIP", "--out", str(path)]) == 0
    assert f"JAXGRAD_CHOICES='{path}'" in capsys.readouterr().out

    for f in (jnp.flip, lambda x: jnp.sin(jnp.flip(jnp.sin(x)))):
        tuned = jaxgrad.jit(f, choices=path)
        got = [kernels(tuned, noise((n, 1024))) for n in (16, 32, 4096)]
        assert got == [[], ["reverse"], ["reverse"]]


@pytest.mark.parametrize("family", thresholds.FAMILIES)
def test_each_familys_step_has_its_ops(family):
    ops = thresholds._FAMILIES[family]
    for setting in (thresholds._fused, thresholds._alone):
        report = jaxgrad.explain(setting, ops, *thresholds._arguments(ops, 1, jnp.bfloat16))
        name = family.replace("interpolate", "resize")
        assert sum(row.op.startswith(name) for row in report) >= 2


@pytest.mark.parametrize(
    "arguments", [["--budget", "-1"], ["--out", "/no/such/x"], ["--op", "sin"]]
)
def test_the_command_refuses_bad_arguments_before_it_measures(arguments, capsys):
    with pytest.raises(SystemExit):
        jaxgrad.__main__.main(["tune", *arguments])
    assert f"argument {arguments[0]}" in capsys.readouterr().err
