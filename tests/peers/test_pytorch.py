"""Random calls against PyTorch in float64: values and gradients."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxgrad
from tests.support.draws import drawing
from tests.support.harness import noise, with_vjp

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.usefixtures("x64", "quick_compiles")

each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def draw(rng, low, high, count):
    return tuple(rng.integers(low, np.add(high, 1), count).tolist())


def check(run, calls, kernels):
    """Each call is (ours, PyTorch's, operands). They run as one program, which compiles sooner."""
    wanted, inputs = [], []
    for _, theirs, args in calls:
        leaves = [torch.tensor(x, requires_grad=True) for x in args]
        y = theirs(*leaves)
        dout = noise(y.shape, y.detach().numpy().dtype, 1)
        gradients = torch.autograd.grad(y, leaves, torch.tensor(dout))
        # PyTorch's cotangents are the conjugates of JAX's.
        wanted.append([y.detach().numpy(), *(g.resolve_conj().numpy().conj() for g in gradients)])
        inputs.append((dout.conj(), *args))

    def everything(inputs):
        return [with_vjp(ours)(*args) for (ours, _, _), args in zip(calls, inputs, strict=True)]

    for results in run(everything, inputs, calls=kernels * len(calls)):
        for index, pair in enumerate(zip(results, wanted, strict=True)):
            for got, want in zip(*pair, strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape), f"call {index}"
                np.testing.assert_allclose(got, want, rtol=0, atol=1e-12, err_msg=f"call {index}")


def pooling_call(rng, name, sizes, *args):
    """The same call of `name` in both libraries, with or without a batch, and in either layout."""
    x = noise((*draw(rng, 1, 3, rng.integers(1, 3)), *sizes), np.float64)
    ours, theirs, channels = getattr(jaxgrad, name), getattr(F, name), -len(sizes) - 1
    if rng.chance(0.5):
        return lambda x: ours(x, *args), lambda x: theirs(x, *args), [x]
    return (
        lambda x: ours(x, *args, channels_last=True),
        lambda x: theirs(x.movedim(-1, channels), *args).movedim(channels, -1),
        [np.moveaxis(x, channels, -1)],
    )


@pytest.mark.parametrize("sizes", [(2, 2), (1, 7), (4, 1)])
def test_ceil_mode_takes_a_window_that_is_larger_than_the_map(run, sizes):
    rng = SimpleNamespace(
        integers=lambda low, high, count=None: np.full(count or (), 2),
        chance=lambda _: sizes[0] == 2,
    )
    windows = [(3, 3, 0), (5, 4, 1), (7, 5, 1)]
    means = [(*window, True, counts) for window in windows for counts in (True, False)]
    maxima = [(*window, 1, True) for window in windows] + [(3, 5, 0, 2, True)]
    for name, options, kernel in (("avg", means, "pool"), ("max", maxima, "max_pool")):
        calls = [pooling_call(rng, f"{name}_pool2d", sizes, *own) for own in options]
        check(run, calls, [kernel, f"{kernel}_grad"])


@each_rank
@drawing(2)
def test_max_pool(run, rank, for_examples):
    @for_examples
    def _(rng):
        window = (*draw(rng, 1, 3, rank - 1), *draw(rng, 2, 4, 1))
        stride = draw(rng, 1, 3, rank) if rng.chance(0.8) else None
        padding, dilation = draw(rng, 0, np.array(window) // 2, rank), draw(rng, 1, 2, rank)
        sizes, bins = draw(rng, 2 * np.array(window), 9, rank), draw(rng, 1, 5, rank)
        options = window, stride, padding, dilation, rng.chance(0.5)
        calls = [
            pooling_call(rng, f"max_pool{rank}d", sizes, *options),
            pooling_call(rng, f"adaptive_max_pool{rank}d", (*sizes[:-1], 9), bins),
        ]
        check(run, calls, ["max_pool", "max_pool_grad"])


@each_rank
@drawing(3)
def test_avg_pool(run, rank, for_examples):
    @for_examples
    def _(rng):
        def call():
            window = (*draw(rng, 1, 4, rank - 1), *draw(rng, 2, 5, 1))
            stride = draw(rng, 1, 4, rank) if rng.chance(0.8) else None
            padding = draw(rng, 0, np.array(window) // 2, rank)
            flags = rng.chance(0.5), rng.chance(0.5)
            # PyTorch's avg_pool1d has no divisor_override.
            divisor = [[None, None, 3, -2][rng.integers(4)]] if rank > 1 else []
            sizes = draw(rng, window, 9, rank)
            return pooling_call(
                rng, f"avg_pool{rank}d", sizes, window, stride, padding, *flags, *divisor
            )

        check(run, [call() for _ in range(3)], ["pool", "pool_grad"])


@each_rank
@drawing(3)
def test_adaptive_avg_pool(run, rank, for_examples):
    @for_examples
    def _(rng):
        def call():
            sizes, bins = draw(rng, 1, 9, rank), draw(rng, 1, 11, rank)
            kept = [None if rng.chance(0.2) else count for count in bins[:-1]]
            last = bins[-1] + (bins[-1] == sizes[-1])  # So that the call is never an identity.
            return pooling_call(rng, f"adaptive_avg_pool{rank}d", sizes, (*kept, last))

        check(run, [call() for _ in range(2)], ["pool", "pool_grad"])


@pytest.mark.parametrize(
    ("mode", "rank"),
    [
        *(("linear", 1), ("bilinear", 2), ("bicubic", 2), ("lanczos", 2), ("trilinear", 3)),
        *(("nearest", 1), ("nearest", 2), ("nearest-exact", 3)),
    ],
)
@drawing(2)
def test_interpolate(run, mode, rank, for_examples):
    @for_examples
    def _(rng):
        def call():
            sizes = draw(rng, 4, 12, rank)
            options = {"mode": mode, "antialias": mode == "lanczos"}
            if mode.endswith(("linear", "cubic")):
                options |= {
                    "align_corners": rng.chance(0.5),
                    "antialias": rank == 2 and rng.chance(0.5),
                }
            if rng.chance(0.5):
                options["size"] = tuple(
                    n + (n == m) for n, m in zip(draw(rng, 2, 15, rank), sizes, strict=True)
                )
            else:
                factors = [rng.choice((0.6, 0.75, 1.3, 1.7, 2, 3)) for _ in sizes]
                options |= {"scale_factor": factors, "recompute_scale_factor": rng.chance(0.5)}
            x, last = noise((*draw(rng, 1, 3, 2), *sizes), np.float64), rng.chance(0.5)

            def ours(x):
                y = jaxgrad.interpolate(
                    jax.numpy.moveaxis(x, 1, -1) if last else x, channels_last=last, **options
                )
                return jax.numpy.moveaxis(y, -1, 1) if last else y

            return ours, lambda x: F.interpolate(x, **options), [x]

        check(run, [call() for _ in range(3)], ["resize", "resize"])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_positions_along_a_long_axis_round_as_in_float32(mode):
    x = noise((1, 2, 267, 3))
    want = F.interpolate(torch.tensor(x), None, (2.83, 2.1), mode).numpy()
    np.testing.assert_allclose(jaxgrad.interpolate(x, None, (2.83, 2.1), mode), want, atol=3e-6)


@drawing(3)
def test_tile_repeat_and_flip(run, for_examples):
    @for_examples
    def _(rng):
        x = noise(draw(rng, 2, 4, 3), np.float64)
        reps, axis = draw(rng, 2, 3, rng.integers(1, 5)), int(rng.integers(-3, 3))
        counts = rng.permutation(x.shape[axis])
        calls = [
            (lambda x: jaxgrad.tile(x, reps), lambda x: torch.tile(x, reps), [x]),
            (lambda x: jaxgrad.repeat(x, 5, axis), lambda x: x.repeat_interleave(5, axis), [x]),
        ]
        check(run, calls, ["expand", "reduce"])
        ragged = (
            lambda x: jaxgrad.repeat(x, counts, axis),
            lambda x: x.repeat_interleave(torch.tensor(counts), axis),
            [x],
        )
        check(run, [ragged], ["ragged_expand", "segment_sum"])
        flip = lambda x: jaxgrad.flip(x, axis), lambda x: x.flip(axis), [x]
        check(run, [flip], ["reverse", "reverse"])


def factors(rng):
    shape = np.array(draw(rng, 2, 4, 3))
    dtypes = [(np.float64, np.complex128, np.complex128)[i] for i in rng.permutation(3)[:2]]
    return [
        noise([n if rng.chance(0.6) else 1 for n in shape], dtype, seed)
        for seed, dtype in enumerate(dtypes)
    ]


@drawing(3)
def test_products(run, for_examples):
    @for_examples
    def _(rng):
        pairs = [(jaxgrad.multiply, torch.mul), (jaxgrad.mul_conj, lambda x, y: x * y.conj())]
        check(run, [(*pair, factors(rng)) for pair in pairs], ["multiply", "multiply_grad"])


@drawing(3)
def test_mul_grad_with_conjugate_is_pytorchs_gradient(run, for_examples):
    @for_examples
    def _(rng):
        x, y = factors(rng)
        dout = noise(np.broadcast_shapes(x.shape, y.shape), np.complex128, 2)
        leaves = [torch.tensor(factor, requires_grad=True) for factor in (x, y)]
        wanted = torch.autograd.grad(torch.mul(*leaves), leaves, torch.tensor(dout))
        f = jax.tree_util.Partial(jaxgrad.mul_grad, conjugate=True)
        for gradients in run(f, x, y, dout, calls=["multiply_grad"]):
            for got, want in zip(gradients, wanted, strict=True):
                np.testing.assert_allclose(got, want.numpy(), rtol=0, atol=1e-12, strict=True)


@drawing(3)
def test_hermitian_complete_of_rfftn_is_fftn(run, for_examples):
    @for_examples
    def _(rng):
        def call(rank):
            x, axes = noise(draw(rng, 3, 6, 3), np.float64), rng.permutation(3)[:rank].tolist()

            def ours(x):
                half = jax.numpy.fft.rfftn(x, axes=axes)
                return jaxgrad.hermitian_complete(half, x.shape[axes[-1]], axes)

            return ours, lambda x: torch.fft.fftn(x, dim=axes).resolve_conj(), [x]

        check(run, [call(rank) for rank in (1, 2, 3)], ["mirror", "fold"])
