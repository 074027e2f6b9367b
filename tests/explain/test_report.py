"""What a report says of plain JAX code, and how it prints."""

import dataclasses
import functools
import json
import math
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from jaxgrad._base import tracing
from jaxgrad._explain import accuracy, profile, timing
from tests.support.harness import custom_calls, noise

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU's rules")

MAPS = jax.ShapeDtypeStruct((8, 32, 64, 64), jnp.float32)


def pool(x, window=2, reducer=lax.add, start=0.0, **options):
    sizes = (1, 1, window, window)
    return lax.reduce_window(x, start, reducer, sizes, sizes, "VALID", **options)


def network(filters, x):
    for w in filters:
        x = jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=16))
    return (pool(x) ** 2).mean()


STEP = jax.value_and_grad(network)
ARGS = [jnp.asarray(noise((16, 1, 3, 3)) / 4)] * 3, jnp.asarray(noise((2, 16, 32, 32)))


def flat(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jaxgrad.jit, jaxgrad.optimize])
def test_the_rows_are_those_of_jaxgrad_jit_whatever_the_function_has(wrap):
    report = jaxgrad.explain(wrap(STEP), *ARGS)
    calls = custom_calls(jaxgrad.jit(STEP).lower(*ARGS).compile())
    assert len(calls) == 10 == sum(row.implementation == "kernel" for row in report.rows)
    assert all(row.rewritten and "test_report.py" in row.source for row in report.rows)
    assert tuple(report) == report.rows
    assert "rewrites 10 ops: 10 to kernels" in flat(report)


def test_like_rows_share_a_line_and_the_costly_come_first():
    lines = [line.split() for line in str(jaxgrad.explain(STEP, *ARGS)).splitlines()[1:6]]
    assert lines[0] == ["op", "count", "largest", "moves", "runs", "as", "source"]
    assert lines[1][:6] == ["conv", "5", "float32[2,16,32,32]", "1.31", "MB", "kernel"]
    assert [line[:2] for line in lines[2:3]] == [["conv_filter_grad", "3"]]
    assert {line[0] for line in lines[3:]} == {"avg_pool", "avg_pool_grad"}


def test_direct_calls_and_plain_restatements_are_counted_apart():
    report = jaxgrad.explain(
        lambda x, key: jaxgrad.avg_pool2d(x, 2) + jax.random.normal(key, (8, 32, 32, 32)),
        MAPS,
        jax.random.key(0),
    )
    assert ([row.rewritten for row in report.rows], report.restated) == ([False], 1)
    assert "1 op: 0 to kernels, and 1 to other XLA ops. Kernels run 1 of 1 direct" in flat(report)


def test_the_reversals_in_a_convolutions_gradient_are_no_rows_and_no_near_misses():
    def dense(w, x):
        return jnp.tanh(lax.conv(jnp.tanh(lax.conv(x, w, (1, 1), "SAME")), w, (1, 1), "SAME")).sum()

    w = jax.ShapeDtypeStruct((32, 32, 3, 3), jnp.float32)
    report = jaxgrad.explain(jax.grad(dense), w, MAPS)
    assert sorted(row.op for row in report.rows) == ["conv"] * 3 + ["conv_filter_grad"] * 2
    assert not report.near_misses
    assert "flip" not in str(report)


def with_custom_rule(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (g(*primals), f(*tangents)))
    return g


IDS = np.arange(8) % 4
NEAR_MISSES = {
    "jnp.add": (lambda x: pool(x, reducer=jnp.add), "lax.add from 0.0", pool),
    "a minimum": (
        lambda x: pool(x, reducer=lax.min, start=np.inf),
        "negate the maximum",
        lambda x: -pool(-x, reducer=lax.max, start=-np.inf),
    ),
    "a custom rule": (
        with_custom_rule(lambda x: pool(x)),
        "put jaxgrad.jit on that function",
        with_custom_rule(jaxgrad.jit(lambda x: pool(x))),
    ),
    "four axes": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (2,) * 4, (2,) * 4, "VALID"),
        "a few neighbouring axes at a time",
        lambda x: lax.reduce_window(pool(x), 0.0, lax.add, (2, 2, 1, 1), (2, 2, 1, 1), "VALID"),
    ),
    "a scatter": (
        lambda x: x[:4].at[IDS].add(x),
        "add jax.ops.segment_sum's result",
        lambda x: x[:4] + jax.ops.segment_sum(x, IDS, 4),
    ),
}


@pytest.mark.parametrize(("f", "hint", "mended"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_following_a_hint_gets_the_kernel(f, hint, mended):
    before, after = jaxgrad.explain(f, MAPS), jaxgrad.explain(mended, MAPS)
    [miss] = before.near_misses
    assert hint in miss.hint and "test_report.py" in miss.source and not before.rows
    assert miss.reason in flat(before) and hint in flat(before)
    assert not after.near_misses and {row.implementation for row in after.rows} == {"kernel"}


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (functools.partial(pool, window_dilation=(1, 1, 2, 2)), "its windows are dilated"),
        (functools.partial(pool, base_dilation=(1, 1, 2, 2)), "its input is dilated"),
        (lambda x: pool(x.astype(jnp.int32), start=0), "there is no kernel for int32"),
        (lambda x: lax.conv(x * 1j, x[:1] * 1j, (1, 1), "VALID"), "no kernel for complex64"),
        (lambda x: jnp.sin(jnp.flip(jnp.sin(x))), "XLA can fuse it"),
        (lambda x: lax.scan(lambda c, y: (c, jnp.flip(y[0])), 0, x)[1], "too small"),
    ],
)
def test_a_near_miss_says_what_kept_it(f, reason):
    [miss] = jaxgrad.explain(f, MAPS).near_misses
    assert reason in miss.reason


@pytest.mark.parametrize("wrap", [lambda f: f, jaxgrad.optimize])
def test_with_nothing_to_rewrite_it_says_so(wrap):
    text = flat(jaxgrad.explain(wrap(jnp.sin), MAPS))
    assert "rewrites 0 ops" in text and "no faster" in text and "optimize" not in text


@pytest.fixture(scope="module")
def measured():
    with jaxgrad.enable(keep_memory=False):
        return jaxgrad.explain(jaxgrad.jit(STEP, donate_argnums=0), *ARGS, measure=True)


def test_measuring_compares_the_programs_of_jax_jit_and_of_jaxgrad_jit(measured):
    programs = {
        name: jit(STEP).lower(*ARGS).compile()
        for name, jit in (("jax.jit", jax.jit), ("jaxgrad.jit", jaxgrad.jit))
    }
    sizes = {name: p.memory_analysis().temp_size_in_bytes for name, p in programs.items()}
    assert measured.step.temporary_bytes == sizes and len(set(sizes.values())) == 2
    pairs = zip(*(jax.tree.leaves(p(*ARGS)) for p in programs.values()), strict=True)
    gaps = [np.abs(np.float64(a) - np.float64(b)).max() for a, b in pairs]
    assert 0 < measured.step.difference.absolute in gaps
    assert measured.step.difference.harmless and "That is harmless" in flat(measured)
    assert list(measured.step.seconds) == ["jax.jit", "jaxgrad.jit", "jaxgrad.enable()"]
    assert {"jaxgrad conv", "jaxgrad avg_pool", "elementwise ops"} <= set(measured.step.shares)
    assert sum(measured.step.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("seconds", "beyond", "words"),
    [
        ((4, 2, 1), ("jaxgrad.jit",), "jaxgrad.jit helps: it is 2.00x as fast"),
        ((4, 5, 4), ("jaxgrad.jit",), "hurts: it is 0.80x as fast as jax.jit. jaxgrad.enable"),
        ((4, 3.9, 4), (), "jaxgrad.jit makes no difference, at 1.03x"),
        ((4, 2.9, 4), (), "jaxgrad.jit seems 1.38x as fast as jax.jit, but"),
    ],
)
def test_it_ends_with_whether_jaxgrad_helps(measured, seconds, beyond, words):
    report = pickle.loads(pickle.dumps(measured))
    seconds = dict(zip(measured.step.seconds, seconds, strict=True))
    step = dataclasses.replace(measured.step, seconds=seconds, beyond_noise=beyond)
    report = dataclasses.replace(report, step=step)
    assert words in " ".join(str(report).split("\n\n")[-1].split())


def test_it_fits_a_terminal_and_exports_whole(measured):
    assert max(map(len, str(measured).splitlines())) <= 100
    saved = json.loads(measured.to_json(), parse_constant=pytest.fail)
    assert (saved["format"], saved["step"]["seconds"]) == (2, measured.step.seconds)
    assert [(r["op"], r["dtype"], r["seconds"]) for r in saved["rows"]] == [
        (row.op, "float32", row.seconds) for row in measured.rows
    ]


def test_in_a_notebook_the_users_text_stays_text():
    scope = {"jnp": jnp}
    exec(compile("f = lambda x: {'<i>': jnp.tile(x, 9)}", "<img src=x>.py", "exec"), scope)
    page = jaxgrad.explain(scope["f"], ARGS[1], measure=True)._repr_html_()
    assert "&lt;img src=x&gt;.py:1" in page
    assert set(re.findall(r"<(\w+)", page)) == {
        "p",
        "b",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }


@pytest.mark.parametrize(
    ("a", "b", "gap"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], 0),
        ([1, 2], [1, np.nan], math.inf),
        ([1j], [2j], 1),
    ],
)
def test_a_nan_is_a_difference_only_on_one_side(a, b, gap):
    key = jax.random.key(0)
    results = (tracing.split({"key": key, "n": 3, "x": jnp.array(x)}) for x in (a, b))
    assert accuracy.difference(*results, None).absolute == gap


@pytest.mark.parametrize(
    ("error", "moved", "harmless"), [(1e-9, 0, True), (1e-5, 0, False), (1e-5, 1e-5, True)]
)
def test_a_small_result_is_judged_by_its_own_size_and_sensitivity(error, moved, harmless):
    def results(small, large):
        return tracing.split(
            {"small": jnp.float32(1e-3) + small, "large": jnp.full(99, 1e3) + large}
        )

    found = accuracy.difference(results(0, 0), results(error, 6e-5), lambda: results(moved, 0))
    assert (found.where, found.harmless) == ("result['small']", harmless)


def test_arguments_are_nudged_by_the_coarsest_rounding_and_labels_are_not():
    x = jnp.asarray([0.3, 1.0, 7.0, np.inf])
    jaxpr = jax.make_jaxpr(lambda x: x.astype(jnp.bfloat16))(x).jaxpr
    [moved] = accuracy.nudged([x], jaxpr)
    assert abs(moved[0] / x[0] - 1) == pytest.approx(2**-7, 1e-3) and (moved[1:] == x[1:]).all()


@pytest.mark.parametrize(
    ("ours", "rounds", "sure"),
    [([0.5], 3, True), ([0.8], 6, True), ([0.99, 1.01], 9, False), ([0.7, 0.7, 1.1], 38, True)],
)
def test_turns_go_on_until_the_verdict_is_settled(ours, rounds, sure):
    def times(count):
        return [1.0] * count, (ours * count)[:count]

    assert next(n for n in range(1, 99) if timing.is_settled(*times(n))) == rounds
    assert timing.differ(*times(rounds)) == sure


def test_with_no_budget_the_step_is_called_once_each_way():
    report = jaxgrad.explain(STEP, *ARGS, measure=True, budget=1e-9)
    assert report.step.rounds == 1 and not report.step.beyond_noise and not report.step.shares
    assert not any(row.seconds for row in report)
    with pytest.raises(ValueError, match="explain: budget must be more than 0"):
        jaxgrad.explain(STEP, *ARGS, budget=-1)


def test_a_dense_convolution_is_set_against_the_peak_and_named_by_its_layer():
    def f(x, w):
        with jax.named_scope("stem"):
            return pool(jnp.tanh(lax.conv(x, w, (1, 1), "SAME")))

    x, w = jnp.ones((2, 256, 16, 16)), jnp.ones((256, 256, 3, 3))
    conv = jaxgrad.explain(jax.grad(lambda w: f(x, w).sum()), w, measure=True, budget=20)[0]
    assert (conv.bound, conv.layer) == ("fma", "stem") and w.shape in conv.as_written


def test_a_call_that_a_gradient_repeats_has_one_row_and_each_layer_its_own():
    @jax.jit
    def layer(x):
        x = jax.nn.dot_product_attention(x, jnp.sin(x), jnp.cos(x))
        return pool(x, 2, lax.max, -jnp.inf)

    step = jax.value_and_grad(lambda x: (jax.nn.logsumexp(layer(layer(x)), (2, 3)) ** 2).sum())
    x = jax.ShapeDtypeStruct((4, 512, 4, 64), jnp.float32)
    with jaxgrad.default_implementation("kernel"):
        report, calls = jaxgrad.explain(step, x), custom_calls(jaxgrad.jit(step).lower(x).compile())
    for op in ("attention", "attention_grad", "max_pool"):
        assert [row.op for row in report].count(op) == calls.count(op) == 2
    assert {row.layer for row in report} == {"", "layer"}


def test_stand_ins_and_tracers_are_never_run():
    assert "pass arrays" in flat(jaxgrad.explain(jnp.sin, MAPS, measure=True))
    reports = []
    jax.jit(lambda x: reports.append(jaxgrad.explain(jnp.sin, x, measure=True)))(1.0)
    assert "inside a JAX transformation" in flat(reports[0])


def test_fusions_count_as_what_they_hold_and_loops_as_their_bodies():
    def f(x):
        return lax.scan(lambda c, _: (jnp.tanh(c @ c), None), x, length=3)[0].sum(0)

    kinds = profile.kinds_of_instructions(jax.jit(f).lower(noise((256, 256))).compile().as_text())
    assert {"matrix products", "elementwise ops", "sums and windows"} <= set(kinds.values())
    assert not [name for name in kinds if name.startswith("while")]


def test_an_op_on_xlas_threads_gets_the_time_until_the_next():
    events = [(0, 1, "a"), (10, 5, "b"), (15, 0, "end: b"), (90, 0, "PjitFunction"), (99, 1, "a")]
    assert profile._on_host(events, {"a": "A", "b": "B"}) == {"A": 11, "B": 5}


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_work_shows_progress_on_a_terminal_alone(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    list(timing.progress([1], "quick"))
    monkeypatch.setattr(timing, "_QUIET_SECONDS", 0)
    list(timing.progress([1], "slow"))
    out, err = capsys.readouterr()
    assert ("jaxgrad: slow" in err) == is_terminal and "quick" not in err and not out
