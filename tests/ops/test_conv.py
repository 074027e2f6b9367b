import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from tests.support.convolutions import CALLS, Conv
from tests.support.draws import drawing
from tests.support.harness import REAL, dtype_name, kernels_only, noise, on_the_cpu, with_vjp

pytestmark = [
    pytest.mark.usefixtures("x64", "quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has these kernels"),
]

KINDS = {
    "depthwise": Conv(2, (9, 11), 3, 40),
    "strided": Conv(2, (12, 11), 5, 80, stride=2),
    "several tiles": Conv(1, (45, 50), 3, 64, stride=(1, 2)),
    "multiplier": Conv(2, (7, 8), 3, 24, 1, 2, dilation=2),
    "one channel": Conv(3, (70, 90), (4, 5), 1),
    "three channels": Conv(1, (60, 75), (1, 7), 3, spacing=(2, 1)),
    "one long row": Conv(1, (9000,), 6, 1, stride=2),
    "grouped": Conv(2, (6, 7), 3, 16, 4, 4),
    "few groups": Conv(2, (6, 7), 2, 2, 20, 18),
    "dense volume": Conv(2, (5, 6, 7), 3, 1, 19, 70),
    "first layer": Conv(1, (20, 21, 22), 3, 1, 1, 16, stride=2),
    "transposed": Conv(1, (3, 4, 5), 2, 1, 17, 16, spacing=2, pad=[(1, 1)] * 3),
    "pointwise": Conv(2, (7, 8), 1, 1, 5, 6, stride=2, pad=[(1, 2), (0, 0)]),
    "patches": Conv(2, (9, 13), (2, 3), 1, 3, 5, stride=(2, 3), pad=[(0, 0), (1, 0)]),
    "small maps together": Conv(37, (3, 4), 2, 1, 70, 20, stride=(1, 2)),
    "into few channels": Conv(2, (6, 5), 2, 1, 20, 2),
    "output phases": Conv(2, (5, 6), (4, 6), 1, 9, 2, spacing=(2, 3), pad=[(2, 1), (6, -1)]),
    "input phases": Conv(2, (7, 41), (2, 8), 1, 2, 9, stride=(1, 4), pad=[(0, 1), (3, -2)]),
    "cropped": Conv(2, (9, 9), 3, 16, pad=[(-2, 1), (0, -1)]),
}
EXTREMES = {
    "more taps than a stage holds": Conv(1, (2600,), 2000, 16, pad=[(0, 0)]),
    "a wide dilation": Conv(1, (30_000,), 3, 2, dilation=9000),
    "a wide stride": Conv(2, (30_000,), 3, 1, stride=9001),
    "a wide spacing": Conv(1, (4,), 3, 1, spacing=9001),
    "mostly padding": Conv(1, (3, 3), 2, 4, pad=[(70, 0), (0, 90)]),
    "a long sum": Conv(4, (50_000,), 2, 16),
}
layouts = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])


@on_the_cpu
@layouts
@pytest.mark.parametrize("name", KINDS)
def test_each_kind(run, name, channels_last):
    KINDS[name].check(run, channels_last)


@kernels_only
@layouts
@pytest.mark.parametrize("name", EXTREMES)
def test_extremes(run, name, channels_last):
    EXTREMES[name].check(run, channels_last)


@on_the_cpu
@pytest.mark.parametrize("dtype", [t for t in REAL if t != jnp.float32], ids=dtype_name)
@pytest.mark.parametrize(
    ("name", "channels_last"),
    [
        ("multiplier", True),
        ("three channels", True),
        ("transposed", False),
        ("small maps together", True),
    ],
)
def test_each_dtype_is_rounded_once(run, name, channels_last, dtype):
    KINDS[name].check(run, channels_last, dtype)


@kernels_only
@drawing(40)
def test_random_calls(run, for_examples):
    @for_examples
    def check(rng):
        rank = rng.integers(1, 4)
        steps = {
            name: [rng.choice((1, 1, 2, 3)) for _ in range(rank)]
            for name in ("stride", "dilation", "spacing")
        }
        conv = Conv(
            rng.integers(1, 4),
            rng.integers(1, (400, 40, 10)[rank - 1], rank).tolist(),
            rng.integers(1, 5, rank),
            *rng.choice(
                [(1, 1, 1), (3, 1, 1), (35, 1, 1), (17, 2, 1), (2, 3, 9), (1, 18, 33), (1, 2, 1)]
            ),
            pad=[tuple(rng.integers(-1, 5, 2).tolist()) for _ in range(rank)],
            **steps,
        )
        rng.assume(min(conv.counts) > 0)
        conv.check(run, rng.chance(0.5), rng.choice(REAL))


@kernels_only
@layouts
@pytest.mark.parametrize(
    "name",
    [
        "strided",
        "one channel",
        "three channels",
        "few groups",
        "into few channels",
        "output phases",
    ],
)
def test_a_nan_reaches_only_what_depends_on_it(run, name, channels_last):
    conv = KINDS[name]
    dy, x, w = conv.arrays(np.float32)
    x[-1, -1, -1, -1] = x[0, 0, 0, 0] = np.nan
    for results in run(with_vjp(conv.function(channels_last)), dy, x, w, calls=CALLS):
        for got, want in zip(results, conv.exact(dy, x, w), strict=True):
            np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


@kernels_only
@pytest.mark.parametrize(
    ("numbers", "lhs", "rhs", "options"),
    [
        (("NHWC", "OIHW", "NCHW"), (2, 6, 7, 4), (8, 1, 3, 2), {"feature_group_count": 4}),
        (("WCHN", "IWOH", "HNCW"), (6, 4, 7, 2), (2, 3, 6, 2), {"feature_group_count": 2}),
        (None, (6, 2, 7, 8), (9, 2, 4, 5), {"batch_group_count": 3, "rhs_dilation": (2, 1)}),
        (None, (2, 3, 9, 9), (4, 3, 8, 8), {"precision": "highest"}),
    ],
)
@pytest.mark.parametrize("padding", ["same", [[1, 0], [np.int64(2), 1]]], ids=["name", "lists"])
def test_any_layout_agrees_with_lax(run, numbers, lhs, rhs, options, padding):
    def f(library):
        return lambda x, w: library.conv_general_dilated(
            x, w, [2, 3], padding, dimension_numbers=numbers, **options
        )

    args = noise(lhs, np.float64), noise(rhs, np.float64)
    dy = noise(jax.eval_shape(f(lax), *args).shape, np.float64)
    for results in run(with_vjp(f(jaxgrad)), dy, *args, calls=CALLS):
        for got, want in zip(results, jax.jit(with_vjp(f(lax)))(dy, *args), strict=True):
            np.testing.assert_allclose(got, want, 0, 1e-12, strict=True)


@pytest.mark.parametrize(
    ("dtype", "rank", "options", "reason"),
    [
        (np.int32, 1, {}, "no kernel for int32"),
        (np.complex64, 1, {}, "no kernel for complex64"),
        (np.float32, 4, {}, "one, two and three"),
        (jnp.bfloat16, 1, {"preferred_element_type": np.float32}, "dtype of their operands"),
    ],
)
def test_what_has_no_kernel_is_laxs(dtype, rank, options, reason):
    args = (
        noise((1, 1, *[4] * rank), dtype),
        noise((1, 1, *[2] * rank), dtype),
        (1,) * rank,
        "VALID",
    )
    want = lax.conv_general_dilated(*args, **options)
    np.testing.assert_array_equal(jaxgrad.conv_general_dilated(*args, **options), want, strict=True)
    with pytest.raises(ValueError, match=reason):
        jaxgrad.conv_general_dilated(*args, **options, implementation="kernel")


def test_an_empty_result():
    y = jaxgrad.conv_general_dilated(
        jnp.ones((2, 1, 3)), jnp.ones((1, 1, 5)), (1,), "VALID", implementation="kernel"
    )
    assert y.shape == (2, 1, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lhs", [1.0]),
        ("window_strides", (0,)),
        ("window_strides", (1, 1)),
        ("padding", [1]),
        ("padding", [(1, 2**62)]),
        ("padding", "FULL"),
        ("rhs_dilation", (1.5,)),
        ("lhs_dilation", (-1,)),
        ("feature_group_count", 3),
        ("dimension_numbers", ("NCW", "OIW")),
    ],
)
def test_a_bad_argument_is_named(name, value):
    good = {
        "lhs": jnp.ones((1, 2, 5)),
        "rhs": jnp.ones((2, 2, 3)),
        "window_strides": (1,),
        "padding": "VALID",
    }
    with pytest.raises((TypeError, ValueError), match=name):
        jaxgrad.conv_general_dilated(**good | {name: value})


def test_it_fits_flaxs_hook():
    linen = pytest.importorskip("flax.linen")
    x, options = noise((2, 8, 8, 6)), {"feature_group_count": 6, "strides": 2}
    ours = linen.Conv(12, (3, 3), **options, conv_general_dilated=jaxgrad.conv_general_dilated)
    variables = jax.jit(ours.init)(jax.random.key(0), x)
    assert [row.implementation for row in jaxgrad.explain(ours.apply, variables, x)] == ["kernel"]
    want = linen.Conv(12, (3, 3), **options).apply(variables, x)
    np.testing.assert_allclose(ours.apply(variables, x), want, 0, 1e-5)
