import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from tests.support import oracle
from tests.support.harness import (
    INEXACT,
    assert_like_xla,
    assert_rounded,
    assert_same,
    custom_calls,
    dtype_name,
    noise,
    wide,
    with_vjp,
)

CALLS = ["pool", "pool_grad"]
POOLS = {1: jaxgrad.avg_pool1d, 2: jaxgrad.avg_pool2d, 3: jaxgrad.avg_pool3d}
ADAPTIVE = {
    1: jaxgrad.adaptive_avg_pool1d,
    2: jaxgrad.adaptive_avg_pool2d,
    3: jaxgrad.adaptive_avg_pool3d,
}
LAST, CEIL, EXCLUDE = {"channels_last": True}, {"ceil_mode": True}, {"count_include_pad": False}

# The shape, then for each axis the window, the stride and the padding, then options.
KINDS = {
    "small maps": ((40, 3, 8, 8, 8), (3, 3, 3), (2, 2, 2), (0, 0, 0), {}),
    "a large map": ((1, 1, 21, 70, 131), (3, 3, 3), (2, 2, 2), (1, 1, 1), {}),
    "halving": ((2, 5, 12, 28, 28), (2, 2, 2), (2, 2, 2), (0, 0, 0), {}),
    "side by side, channels last": ((3, 6, 9, 14, 5), (2, 3, 2), (2, 3, 2), (0, 0, 0), LAST),
    "pairs that leave part of a vector": ((3, 7, 22), (2,), (2,), (0,), {"divisor_override": 3}),
    "many short rows in a tile": ((2, 4, 600, 5), (2, 3), (2, 2), (0, 1), LAST),
    "planes alone": ((2, 3, 5, 30, 34), (1, 2, 2), (1, 2, 2), (0, 0, 0), {}),
    "depth alone": ((2, 3, 9, 20, 21), (3, 1, 1), (2, 1, 1), (0, 0, 0), {}),
    "a box filter": ((1, 1, 14, 75, 90), (9, 9, 9), (1, 1, 1), (4, 4, 4), {}),
    "gaps between windows": ((3, 11, 23, 70), (2, 2, 3), (3, 5, 7), (0, 1, 1), {}),
    "global": ((3, 5, 7, 30, 31), (7, 30, 31), (1, 1, 1), (0, 0, 0), {}),
    "global, channels last": ((3, 7, 10, 11, 24), (7, 10, 11), (1, 1, 1), (0, 0, 0), LAST),
    "many channels last": ((2, 9, 12, 13, 70), (3, 3, 3), (2, 2, 2), (0, 0, 0), LAST),
    "whole vectors of channels": ((2, 9, 12, 13, 64), (3, 3, 3), (2, 2, 2), (1, 1, 1), LAST),
    "three channels last": ((2, 12, 31, 45, 3), (3, 3, 3), (2, 2, 2), (1, 1, 1), LAST),
    "a head of channels": ((2, 4, 7, 7, 1030), (2, 7, 7), (1, 1, 1), (0, 0, 0), LAST),
    "very many channels": ((3, 3, 4, 70001), (2, 2, 3), (1, 1, 1), (1, 1, 1), LAST | EXCLUDE),
    "overhangs": ((2, 3, 10, 11, 12), (3, 4, 5), (2, 3, 4), (1, 0, 2), CEIL),
    "padding left out": ((2, 1, 9, 70, 80), (3, 3, 3), (1, 2, 1), (1, 1, 1), EXCLUDE),
    "padding left out, channels last": (
        (9, 30, 90, 50),
        (3, 3, 3),
        (2, 2, 2),
        (1, 1, 1),
        LAST | CEIL | EXCLUDE,
    ),
    "a divisor": ((4, 6, 7, 8), (2, 3, 2), (2, 2, 1), (1, 1, 0), {"divisor_override": -5}),
    "uneven padding": ((2, 3, 33, 40), (4, 3), (2, 1), ((1, 3), (2, 0)), EXCLUDE),
    "images": ((30, 7, 14, 14), (2, 2), (2, 2), (0, 0), {}),
    "a long signal": ((1, 2, 6001), (5,), (3,), (2,), EXCLUDE),
    "a long signal, channels last": ((3001, 5), (4,), (2,), (1,), LAST),
    "stride 1 on short rows": ((70, 9, 9, 10), (3, 3, 3), (1, 1, 1), (1, 1, 1), {}),
    "stride 1, five wide": ((3, 12, 90, 7), (5, 5), (1, 1), (2, 0), LAST),
    "rows that no window holds": ((9, 11, 14, 13), (3, 3), (3, 3), (0, 0), LAST),
    "long windows": ((3, 2, 5000), (700,), (300,), (100,), {}),
    "a window that is mostly padding": ((2, 5, 3), (40, 9), (3, 1), (20, 4), EXCLUDE),
}


def check(run, op, x, matrices, first_axis):
    def apply(x, transposed):
        signed = [m.T if transposed else m for m in matrices]
        exact = oracle.apply_matrices(wide(x), signed, first_axis)
        return exact, oracle.apply_matrices(abs(wide(x)), map(abs, signed), first_axis)

    means = apply(x, False)
    dout = noise(means[0].shape, x.dtype, 1)
    shares = apply(dout, True)
    for y, dx in run(with_vjp(op), dout, x, calls=CALLS):
        assert_rounded(y, *means, x.dtype)
        assert_rounded(dx, *shares, x.dtype)
    return (y, dx), (means[1], shares[1]), dout


def check_sliding(run, kind, dtype):
    shape, windows, strides, pads, options = KINDS[kind]
    first = len(shape) - len(windows) - options.get("channels_last", False)
    matrices = []
    for size, window, stride, pad in zip(shape[first:], windows, strides, pads, strict=False):
        flags = options.get("ceil_mode", False), options.get("count_include_pad", True)
        means, sums = oracle.sliding_matrix(size, window, stride, *np.broadcast_to(pad, 2), *flags)
        matrices.append(sums if "divisor_override" in options else means)
    matrices[0] = matrices[0] / options.get("divisor_override", 1)
    x = noise(shape, dtype)
    return x, *check(
        run, lambda x: POOLS[len(windows)](x, windows, strides, pads, **options), x, matrices, first
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_shape(run, kind):
    check_sliding(run, kind, jnp.float32)


@pytest.mark.parametrize("dtype", INEXACT, ids=dtype_name)
@pytest.mark.parametrize("kind", ["small maps", "three channels last", "padding left out"])
def test_each_dtype(run, x64, kind, dtype):
    check_sliding(run, kind, dtype)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("window", [4, 5, 8, 11, 16])
def test_runs_side_by_side_keep_an_infinity_to_themselves(kernels, window, dtype):
    x = (np.arange(3 * 37 * window).reshape(3, -1) // window * window % 128).astype(dtype)
    x[1, 5 * window] = np.inf
    for y in kernels(lambda x: jaxgrad.avg_pool1d(x, window), x, calls=["pool"]):
        assert_same(y, x[:, ::window])


@pytest.mark.parametrize("kernels", ["kernel"], indirect=True)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("divisor", [1, 3, -7, 8, 27, 729, 2**20 - 1])
def test_on_a_cpu_the_quotient_is_rounded_as_a_division_rounds_it(kernels, x64, divisor, dtype):
    if jax.default_backend() != "cpu":
        pytest.skip("this is of the CPU's kernels")
    x = noise((1, 1, 20000), dtype) * 2.0 ** np.arange(-40, 60).repeat(200).astype(dtype)
    x[..., :3] = np.inf, -np.inf, np.finfo(dtype).max
    spaced = np.stack([x, np.zeros_like(x)], -1).reshape(1, 1, -1)
    for y in kernels(
        lambda x: jaxgrad.avg_pool1d(x, 2, divisor_override=divisor), spaced, calls=["pool"]
    ):
        assert_same(y, x / dtype(divisor))


@pytest.mark.parametrize("kind", ["small maps", "a large map", "halving"])
def test_it_agrees_with_reduce_window(run, kind):
    x, results, magnitudes, dout = check_sliding(run, kind, jnp.float32)
    _, windows, strides, pads, _ = KINDS[kind]

    def native(x):
        padding = [(p, p) for p in (0, 0, *pads)]
        return lax.reduce_window(
            x, 0.0, lax.add, (1, 1, *windows), (1, 1, *strides), padding
        ) / np.prod(windows)

    for got, want, magnitude in zip(
        results, jax.jit(with_vjp(native))(dout, x), magnitudes, strict=True
    ):
        assert_like_xla(got, want, magnitude)


@pytest.mark.parametrize(
    ("shape", "size", "last"),
    [
        ((2, 3, 10, 17, 23), (4, 7, 5), False),
        ((2, 3, 5, 6, 7), (9, None, 20), False),
        ((2, 30, 41, 20), (7, 7), True),
        ((4, 3, 90, 100), (1, 33), False),
        ((2, 2, 5003), (1000,), False),
        ((2, 2, 5003), (3,), False),
        ((2, 7, 3), (4000,), True),
    ],
    ids=str,
)
def test_adaptive_bins(run, shape, size, last):
    first = len(shape) - len(size) - last
    matrices = [
        oracle.adaptive_matrix(n, m or n) for n, m in zip(shape[first:], size, strict=False)
    ]
    check(
        run,
        lambda x: ADAPTIVE[len(size)](x, size, channels_last=last),
        noise(shape),
        matrices,
        first,
    )


@pytest.mark.parametrize(
    ("values", "args", "options", "want"),
    [
        ([2, 4, 6, 8], (3, 2, 1), CEIL, [2, 6, 4]),  # The overhang is not counted as padding.
        (
            [1, 2, 3, 4, 5],
            (2, 2, 1),
            CEIL | EXCLUDE,
            [1, 2.5, 4.5],
        ),  # No window starts in the padding.
        ([6, 12, 18], (3, 1, 1), EXCLUDE, [9, 12, 15]),
        ([1, 5], (2,), {"divisor_override": -3}, [-2]),
        ([1, 5], (1,), {"divisor_override": 2}, [0.5, 2.5]),
        ([2, 4, 6], (2, 2, "SAME"), {}, [3, 3]),
        ([2, 4, 6], (2, 2, "SAME_LOWER"), {}, [1, 5]),
        ([2, 4, 6], (2, 2, "valid"), {}, [3]),
    ],
)
def test_pytorchs_semantics(run, values, args, options, want):
    for y in run(
        lambda x: jaxgrad.avg_pool1d(x, *args, **options), np.float32([values]), calls=["pool"]
    ):
        assert y[0].tolist() == want


@pytest.mark.parametrize(
    ("dtype", "window", "value"),
    [(jnp.bfloat16, 8, 1), (jnp.float16, 16, 1), (jnp.float16, 2, 1e4)],
)
def test_half_precision_sums_neither_stall_nor_overflow(run, dtype, window, value):
    x = np.full((1, 2 * window, window, window), value, dtype)
    for y in run(lambda x: jaxgrad.avg_pool3d(x, window), x, calls=["pool"]):
        assert_same(y, np.full((1, 2, 1, 1), value, dtype))


@pytest.mark.parametrize("batch", [(), (3, 2)], ids=str)
def test_channels_last_with_any_number_of_batch_axes(run, batch):
    halves = [oracle.sliding_matrix(size, 2, 2, 0, 0)[0] for size in (4, 2, 6)]
    x = noise((*batch, 4, 2, 6, 5))
    check(run, lambda x: jaxgrad.avg_pool3d(x, 2, channels_last=True), x, halves, len(batch))


def test_the_gradient_of_overlapping_windows_has_the_same_bits_on_every_run():
    x, dout = (noise((2, 4, 20, 30, 40), seed=seed) for seed in range(2))
    f = jax.jit(with_vjp(lambda x: jaxgrad.avg_pool3d(x, 3, 1, 1, implementation="kernel")))
    program = f.lower(dout, x).compile()
    assert sorted(custom_calls(program)) == CALLS
    first, *others = (program(dout, x)[1] for _ in range(8))
    for other in others:
        assert_same(other, first)


def test_flaxs_stride_is_one_and_pytorchs_is_the_window():
    x = jnp.ones((2, 3, 6, 6, 4))
    assert jaxgrad.avg_pool(x, (2, 2)).shape == (2, 3, 5, 5, 4)
    assert jaxgrad.avg_pool2d(x, 2, channels_last=True).shape == (2, 3, 3, 3, 4)


def test_four_window_axes_go_through_xla():
    x = noise((2, 2, 2, 2, 3))
    np.testing.assert_allclose(
        jaxgrad.avg_pool(x, (2,) * 4, implementation="auto").ravel(),
        x.mean((0, 1, 2, 3)),
        atol=1e-6,
    )
    with pytest.raises(ValueError, match="1 to 3"):
        jaxgrad.avg_pool(x, (2,) * 4, implementation="kernel")


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((0,), {}, ValueError, "kernel_size must be at least 1"),
        (((2, 2),), {}, ValueError, "kernel_size must be one integer or 3"),
        ((2.0,), {}, TypeError, "kernel_size must be an integer"),
        ((3,), {}, ValueError, "kernel_size 3 does not fit an axis of 2"),
        ((4, 2), {"ceil_mode": True}, ValueError, "kernel_size 4 does not fit an axis of 2"),
        ((10**9,), {}, ValueError, "kernel_size 1000000000 does not fit"),
        ((2, 0), {}, ValueError, "stride must be at least 1"),
        ((2, 1, 2), {}, ValueError, "padding must be at most half"),
        ((2, 1, -1), {}, ValueError, "padding must be at least 0"),
        ((2, 1, [(0, 2)] * 3), {}, ValueError, "padding must be less than kernel_size"),
        ((2, 1, "FULL"), {}, ValueError, "padding must be 'SAME'"),
        ((2,), {"divisor_override": 0}, ValueError, "divisor_override must be nonzero"),
        ((2,), {"ceil_mode": "yes"}, TypeError, "ceil_mode must be True or False"),
    ],
)
def test_bad_arguments_are_refused(args, options, error, message):
    with pytest.raises(error, match=f"avg_pool3d: {message}"):
        jaxgrad.avg_pool3d(jnp.ones((1, 1, 2, 5, 5)), *args, **options)


def test_a_channel_axis_is_needed():
    with pytest.raises(ValueError, match="x must have a channel axis and 3 to pool"):
        jaxgrad.avg_pool3d(jnp.ones((4, 4, 4)), 2)
