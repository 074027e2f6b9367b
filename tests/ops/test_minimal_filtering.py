"""Dense convolutions by minimal filtering, and the cases in which they must not be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from jaxgrad.ops.conv import primitives
from tests.support.convolutions import CALLS, Conv
from tests.support.harness import assert_same, dtype_name, noise, wide, with_vjp

pytestmark = [
    pytest.mark.usefixtures("x64", "quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has these kernels"),
    pytest.mark.parametrize("run", ["kernel"], indirect=True),
]
layouts = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])

MOST_ERROR = 3e-6  # Of the result's norm, as docs/limits.md promises.
PLAIN = Conv(3, (11, 13), 3, 1, 35, 29)
KINDS = {
    "plain": PLAIN,
    "several slices and bands": Conv(4, (8, 8), 3, 1, 140, 150),
    "a filter that is kept": Conv(2, (40, 33), 3, 1, 70, 32, pad=[(0, 0), (2, -1)]),
    "tiles of two": Conv(40, (2, 2), 3, 1, 48, 48),
    "five taps and four": Conv(2, (12, 14), (5, 4), 1, 32, 48),
    "one axis of two": Conv(2, (24, 9), (3, 1), 1, 96, 80),
    "one dimension": Conv(2, (301,), 3, 1, 96, 80),
    "three dimensions": Conv(1, (5, 11, 12), 3, 1, 32, 30),
    "groups": Conv(2, (12, 12), 3, 2, 32, 30),
}


def results(run, conv, arrays, channels_last=True, precision=None):
    return run(with_vjp(conv.function(channels_last, precision=precision)), *arrays, calls=CALLS)


def error(got, want):
    return np.linalg.norm(wide(got) - want) / np.linalg.norm(want)


@layouts
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_is_within_the_promised_error(run, name, channels_last):
    conv = KINDS[name]
    dy, x, w = conv.arrays(np.float32)
    arrays = dy, np.maximum(x, 0), w
    exact = conv.exact(*map(wide, arrays))
    both = (results(run, conv, arrays, channels_last, p) for p in (None, "highest"))
    for fast, direct in zip(*map(list, both), strict=True):
        for got, summed, want in zip(fast, direct, exact, strict=True):
            assert error(got, want) <= MOST_ERROR
            assert (got != summed).mean() > 0.5, "it was summed directly"


def test_a_long_sum_with_no_room_for_parts(run, monkeypatch):
    monkeypatch.setattr(primitives, "scratch_for_sums", lambda *_: 0)
    conv = Conv(2, (150, 150), 3, 1, 16, 16)
    arrays = [np.abs(a) for a in conv.arrays(np.float32)]
    want = conv.exact(*map(wide, arrays))[2]
    for *_, dw in results(run, conv, arrays):
        assert error(dw, want) <= MOST_ERROR


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16], ids=dtype_name)
def test_half_precision_is_rounded_once(run, dtype):
    KINDS["several slices and bands"].check(run, True, dtype)


def test_float64_keeps_direct_sums(run):
    PLAIN.check(run, True, jnp.float64)


def test_the_highest_precision_keeps_a_huge_element_from_its_neighbours(run):
    dy, x, w = PLAIN.arrays(np.float32)
    apart = PLAIN.exact(dy, np.float32(x == x.flat[2000]), w)[0] == 0
    for (before, *_), (after, *_) in zip(
        list(results(run, PLAIN, (dy, x, w), precision="highest")),
        results(run, PLAIN, (dy, np.where(x == x.flat[2000], 1e30, x), w), precision="highest"),
        strict=True,
    ):
        assert_same(after[apart], before[apart])


@pytest.mark.parametrize("step", [1, 1 / 16])
def test_small_integers_and_their_halves_stay_exact(run, step):
    arrays = [np.round(3 * a) * np.float32(step) for a in PLAIN.arrays(np.float32)]
    for found in results(run, PLAIN, arrays):
        for got, want in zip(found, PLAIN.exact(*map(wide, arrays)), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [0, 1], ids=["dy", "x"])
def test_what_is_not_finite_reaches_only_what_depends_on_it(run, operand, value):
    arrays = PLAIN.arrays(np.float32)
    arrays[operand][1, 5, 6, 7] = value
    with np.errstate(invalid="ignore"):
        exact = PLAIN.exact(*map(wide, arrays))
    for found in results(run, PLAIN, arrays):
        for got, want in zip(found, exact, strict=True):
            np.testing.assert_allclose(got, want, 0, 1e-3)


def test_large_inputs_overflow_no_sooner_than_their_sums(run):
    dy, x, w = PLAIN.arrays(np.float32)
    arrays = dy / 1e4, np.sign(x) * np.float32(3e38), w / 1e3
    for found in results(run, PLAIN, arrays):
        for got, want in zip(found, PLAIN.exact(*map(wide, arrays)), strict=True):
            assert error(got, want) <= MOST_ERROR


def test_each_filter_of_an_ensemble_has_its_own_examples(run):
    dy, x, w = (noise((2, *shape)) for shape in (PLAIN.y_shape, PLAIN.x_shape, PLAIN.w_shape))
    f = jax.vmap(with_vjp(PLAIN.function(True)))
    for found in run(f, dy, x, w, calls=CALLS):
        for i in range(2):
            for got, want in zip(
                found, PLAIN.exact(*(wide(a[i]) for a in (dy, x, w))), strict=True
            ):
                assert error(got[i], want) <= MOST_ERROR


def test_explain_names_it(run):
    with jaxgrad.default_implementation(run.implementation):
        report = jaxgrad.explain(with_vjp(PLAIN.function(True)), *PLAIN.arrays(np.float32))
    assert [row.strategy for row in report.rows] == ["minimal filtering"] * 3
