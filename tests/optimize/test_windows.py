"""The rewrite of convolutions and max pooling, and those that give plain XLA."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from tests.optimize.checks import assert_equivalent, kernels, ours, primitives, rewritten
from tests.support.harness import assert_same, custom_calls, noise, with_vjp

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these rewrites are for the CPU"),
]

BOTH_PASSES = ["conv", "conv", "conv_filter_grad"]


def convolution(x, w, stride=1, spacing=1, groups=1, layout=None):
    """Gives the function with its pullback, and the arguments. Channels are last by default."""
    rank = len(x) - 2
    axes = "DHW"[-rank:]
    layout = layout or (f"N{axes}C", f"{axes}IO", f"N{axes}C")

    def f(x, w):
        pad = (w.shape[layout[1].index("W")] - stride + 1) // 2
        steps = [stride] * rank, [(pad, pad)] * rank, [spacing] * rank, None
        return lax.conv_general_dilated(x, w, *steps, layout, groups)

    x, w = noise(x), noise(w)
    return with_vjp(f), noise(jax.eval_shape(f, x, w).shape), x, w


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (((2, 9, 8, 6), (3, 3, 1, 12), 2, 1, 6), BOTH_PASSES),
        (((2, 6, 9, 8), (6, 1, 3, 3), 1, 1, 6, ("NCHW", "OIHW", "NCHW")), BOTH_PASSES),
        (((2, 9, 8, 6), (6, 3, 3, 2), 1, 1, 3, ("NHWC", "OHWI", "NCHW")), BOTH_PASSES),
        (((3, 20, 1), (5, 1, 1)), BOTH_PASSES),
        (((1, 5, 6, 7, 2), (3, 3, 3, 2, 4), 2), BOTH_PASSES),
        (((2, 9, 8, 3), (3, 3, 3, 4)), BOTH_PASSES),
        (((2, 9, 8, 3), (3, 3, 3, 8), 1, 2), BOTH_PASSES),
        (((2, 9, 8, 3), (1, 1, 3, 5)), BOTH_PASSES),
    ],
    ids=[
        "depthwise",
        "channels first",
        "grouped",
        "one channel",
        "3-D",
        "dense",
        "transposed",
        "one tap",
    ],
)
def test_a_convolution_gets_its_kernels_by_default(call, wanted):
    f, *args = convolution(*call)
    assert kernels(jaxgrad.jit(f), *args) == wanted
    assert_equivalent(jaxgrad.jit(f)(*args), jax.jit(f)(*args))


@pytest.mark.parametrize("window", [1, 4])
def test_one_window_is_a_matrix_product(window):
    f, args = with_vjp(valid(1)), [(2, 1, 1, 5), (2, window, window, 3), (window, window, 3, 5)]
    program = jaxgrad.jit(f).lower(*(args := list(map(noise, args)))).compile()
    assert " convolution(" not in program.as_text()
    assert custom_calls(program) == []
    assert_equivalent(program(*args), jax.jit(f)(*args))


@pytest.mark.parametrize(("channels", "side", "calls"), [(1, 32, []), (4, 16, ["conv"])])
def test_xlas_convolution_is_not_left_in_a_loop(channels, side, calls):
    def f(x, w):
        return lax.fori_loop(0, 3, lambda _, x: lax.conv(x, w / 9, (1, 1), "SAME"), x)

    args = noise((1, channels, side, side)), noise((channels, channels, 3, 3))
    lowered = jaxgrad.jit(f).lower(*args)
    assert "stablehlo.convolution" not in lowered.as_text()
    program = lowered.compile()
    assert custom_calls(program) == calls
    assert_equivalent(program(*args), jax.jit(f)(*args))


@pytest.mark.parametrize(
    ("layout", "channels"), [(None, 3), (None, 1), (("NHWC", "HWIO", "NCHW"), 3)], ids=str
)
def test_patches_side_by_side_are_only_moved_and_lose_what_jaxs_lose(layout, channels):
    def f(x):
        return lax.conv_general_dilated_patches(
            x, (3, 4), (3, 4), [(1, 0), (0, 2)], None, None, layout
        )

    x = noise((2, 9, 11, channels) if layout else (2, channels, 9, 11))
    x.flat[::37], x.flat[::41] = np.inf, np.nan
    assert not {"conv_general_dilated", "jaxgrad_conv"} & set(primitives(jaxgrad.jit(f), x))
    np.testing.assert_array_equal(jaxgrad.jit(f)(x), jax.jit(f)(x), strict=True)


def test_a_filter_that_only_looks_like_that_of_patches_is_convolved_with():
    def f(x):
        return lax.conv(x, jnp.eye(4, k=1).reshape(4, 1, 2, 2), (2, 2), "VALID")

    assert rewritten(f, noise((2, 1, 8, 8))) == ["conv"]


def test_a_convolution_is_left_alone_on_a_gpu():
    f, *args = convolution((2, 9, 8, 6), (3, 3, 1, 6), groups=6)
    lowered = jaxgrad.jit(f).trace(*args).lower(lowering_platforms=("cuda",))
    assert "custom_call" not in lowered.as_text()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_filter_between_transposes_moves_nothing(axis):
    def blur(x, w):
        rows = jnp.moveaxis(x, axis, -1)
        y = lax.conv(rows.reshape(-1, 1, rows.shape[-1]), w.reshape(1, 1, -1), (1,), "VALID")
        return jnp.moveaxis(y.reshape(*rows.shape[:-1], -1), -1, axis)

    args = noise((9, 7, 8, 3)), noise((3,))
    assert rewritten(blur, *args, implementation="auto") == ["conv"]
    assert " transpose(" not in jaxgrad.jit(blur).lower(*args).compile().as_text()


@pytest.mark.parametrize("shape", [(1, 3, 2, 1), (1, 1, 3, 2), (2, 2, 2, 1)], ids=str)
def test_max_pooling_keeps_xlas_ties_and_nans_and_pools_once(shape):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, shape, (1, 2, 1, 1), "SAME")

    x = np.round(noise((2, 7, 6, 5)))
    x.flat[::17], x.flat[::5] = np.nan, -np.inf
    dout = np.round(9 * noise(jax.eval_shape(pool, x).shape))
    f = with_vjp(pool)
    assert kernels(jaxgrad.jit(f), dout, x) == ["max_pool", "max_pool_grad"]
    (_, dx), (y, _) = jaxgrad.jit(f)(dout, x), jaxgrad.jit(f)(dout, finite := np.nan_to_num(x))
    np.testing.assert_array_equal(dx, jax.jit(f)(dout, x)[1])
    np.testing.assert_array_equal(y, jax.jit(pool)(finite))


@pytest.mark.parametrize(("dtype", "is_flat"), [(jnp.float32, False), (jnp.float16, True)])
def test_a_thin_weight_gradient_is_flattened_only_in_half_precision(dtype, is_flat):
    def f(x, dout):
        return lax.dot_general(x, dout, (((0, 1), (0, 1)), ((), ())))

    args = noise((3, 5, 4, 16), dtype), noise((3, 5, 2, 3), dtype)
    assert rewritten(f, *args, implementation="auto") == []
    assert ("contracting_dims = [0] x [0]" in jaxgrad.jit(f).lower(*args).as_text()) == is_flat


def test_a_weight_gradient_is_a_product_of_two_matrices():
    def f(x, dout):
        return lax.dot_general(x, dout, (((0, 1), (0, 1)), ((), ())))

    args = noise((3, 5, 4)), noise((3, 5, 2, 6))
    assert rewritten(f, *args, implementation="auto") == []
    assert "contracting_dims = [0] x [0]" in jaxgrad.jit(f).lower(*args).as_text()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("keys", [(), (2, 3)], ids=str)
def test_random_bits_are_jaxs(dtype, keys):
    def bits(key):
        draw = jnp.vectorize(lambda k: jax.random.bits(k, (3, 1400), dtype), signature="()->(m,n)")
        return draw(key)

    key = jax.random.split(jax.random.key(2**32 - 5), keys) if keys else jax.random.key(7)
    assert "random_bits" not in primitives(jaxgrad.jit(bits), key)
    assert_same(jaxgrad.jit(bits)(key), jax.jit(bits)(key))


@pytest.mark.parametrize(("generator", "partitionable"), [("rbg", True), ("threefry2x32", False)])
def test_other_generators_are_left_alone(generator, partitionable):
    def mask(key):
        with jax.threefry_partitionable(partitionable):
            return jax.random.bernoulli(key, 0.5, (5000,))

    key = jax.random.key(1, impl=generator)
    assert "random_bits" in primitives(jaxgrad.jit(mask), key)
    assert_same(jaxgrad.jit(mask)(key), jax.jit(mask)(key))


def test_the_rewrite_may_be_differentiated_and_batched():
    def loss(x, w):
        h = lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=4)
        return (
            lax.reduce_window(h, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID") ** 2
        ).sum()

    def each_gradient(f):
        return jax.jit(jax.vmap(jax.grad(f, (0, 1)), (0, None)))

    args = noise((3, 2, 4, 8, 8)), noise((4, 1, 3, 3))
    assert ours(jaxgrad.jit(loss), args[0][0], args[1]) == ["conv", "max_pool"]
    assert_equivalent(each_gradient(jaxgrad.jit(loss))(*args), each_gradient(loss)(*args))


def plain_network(pool, activation=jax.nn.relu):
    def f(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return pool(activation(y + 1), (2, 2), (2, 2))

    return f


def lax_pool(identity, operator):
    return lambda x, *windows: lax.reduce_window(
        x, identity, operator, *((1, *sizes, 1) for sizes in windows), "VALID"
    )


POOLS = {"max_pool": lax_pool(-np.inf, lax.max), "pool": lax_pool(0.0, lax.add)}


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jax.nn.silu])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kernel", POOLS)
def test_pooling_that_xla_pipelines_with_a_convolution_is_taken_only_in_training(
    kernel, channels, activation
):
    f = plain_network(POOLS[kernel], activation)
    x, w = noise((4, 32, 32, channels)), noise((3, 3, channels, 16))
    assert kernels(jaxgrad.jit(f), x, w) == []
    assert kernel in kernels(jaxgrad.jit(with_vjp(f)), noise((4, 16, 16, 16)), x, w)


@pytest.mark.parametrize("size", [32, 33])
def test_our_average_pooling_is_pipelined_with_a_convolution_too(size):
    f, x, w = plain_network(jaxgrad.avg_pool), noise((16, size, 32, 3)), noise((3, 3, 3, 32))
    assert kernels(f, x, w) == []
    assert_equivalent(jax.jit(f)(x, w), plain_network(POOLS["pool"])(x, w) / 4)


def test_our_max_pooling_keeps_the_nans_of_a_convolution():
    x, w = np.ones((16, 32, 32, 3), np.float32), np.ones((1, 1, 3, 32), np.float32)
    x[:, ::2, ::2] = np.nan
    assert np.isnan(jax.jit(plain_network(jaxgrad.max_pool, jnp.negative))(x, w)).all()


@pytest.mark.parametrize(
    "call",
    [
        ((6, 1, 1, 1, 5), (3, 3, 3, 5, 4)),
        ((6, 2, 1, 4), (5, 5, 1, 8), 1, 1, 4),
        ((6, 4, 1, 2), (8, 1, 5, 5), 2, 2, 4, ("NCHW", "OIHW", "NCHW")),
    ],
    ids=["one voxel", "depthwise", "spaced"],
)
def test_taps_that_meet_only_padding_are_left_out(call):
    f, *args = convolution(*call)
    assert sorted(rewritten(f, *args)) == BOTH_PASSES
    with jaxgrad.default_implementation("kernel"):
        [filters] = {
            math.prod(row.results[0])
            for row in jaxgrad.explain(f, *args).rows
            if row.op == "conv_filter_grad"
        }
    assert filters < args[-1].size


def valid(stride):
    layout = "NHWC", "HWIO", "NHWC"
    return lambda x, w: lax.conv_general_dilated(x, w, (stride,) * 2, "VALID", None, None, layout)


LEFT_TO_XLA = {
    "one window": (valid(1), (8, 4, 4, 32), (4, 4, 32, 1)),
    "small overlapping windows": (
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "SAME"),
        (8, 9, 9, 16),
    ),
    "one signal": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), "VALID"), (9000,)),
    "short rows": (lambda x: jax.image.resize(x, (900, 16), "cubic"), (900, 8)),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_what_xla_runs_faster_gets_no_kernel(name):
    f, args = LEFT_TO_XLA[name][0], [noise(shape) for shape in LEFT_TO_XLA[name][1:]]
    assert kernels(jaxgrad.jit(f), *args) == []
    assert_equivalent(jaxgrad.jit(f)(*args), jax.jit(f)(*args))


@pytest.mark.parametrize(("shape", "is_rewritten"), [((32, 1, 128), False), ((32, 4, 128), True)])
def test_random_bits_that_are_broadcast_are_left_alone(shape, is_rewritten):
    def f(x, key):
        return x * jax.random.normal(key, shape)

    left = primitives(jaxgrad.jit(f), noise((32, 4, 128)), jax.random.key(0))
    assert ("random_bits" not in left) == is_rewritten


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the rules are the CPU's")
@pytest.mark.parametrize(
    ("shape", "dtype", "padding", "wanted"),
    [
        ((4, 16, 500), "f4", 0, []),
        ((4, 16, 500), "f4", 1, ["max_pool"]),
        ((1, 2, 9000), "f4", 1, ["max_pool"]),
        ((1, 2, 9000), "f2", 1, []),
    ],
)
def test_the_default_for_the_maxima_of_signals(shape, dtype, padding, wanted):
    f = jaxgrad.jit(lambda x: jaxgrad.max_pool1d(x, 3, 2, padding))
    assert kernels(f, jax.ShapeDtypeStruct(shape, dtype)) == wanted
