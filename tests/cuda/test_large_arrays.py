"""Arrays past 32-bit indices, through every kernel.

The quick tests run only the blocks at the two ends of each grid, on memory that is otherwise never
touched. The stress tests run them all.
"""

import math

import numpy as np
import pytest

from tests.cuda import calls
from tests.cuda.calls import BF16, C128, F32, Axis

U8 = np.dtype("uint8")
COUNTS = np.array([[3, 0, 9, 4]], np.int32)

# The strategy, and the call with a leading extent of n, along which its parts are independent.
# fmt: off
PAST_INT32 = [
    ("vector copy", lambda n: calls.expand((n, 1, 32), (n, 4, 32), U8)),
    ("staged copy", lambda n: calls.reverse((n, 43, 3), [1], U8)),
    ("vector product", lambda n: calls.multiply((n, 128), (n, 1), BF16)),
    ("staged product", lambda n: calls.multiply((n, 43, 3), (n, 43, 1), BF16)),
    ("column sums", lambda n: calls.reduce((n, 1, 32), (n, 4, 32), BF16)),
    ("row sums", lambda n: calls.multiply_grad((n, 128), (n, 1), BF16)),
    ("row and column sums", lambda n: calls.multiply_grad((n, 16, 1), (n, 1, 64), BF16)),
    ("staged sums", lambda n: calls.multiply_grad((n, 43, 3), (n, 43, 1), BF16)),
    ("offsets + ragged copy", lambda n: calls.ragged_expand(COUNTS, n, 16, 48, U8)),
    ("offsets + segment sums", lambda n: calls.segment_sum(COUNTS, n, 16, 128, BF16)),
    ("paired rows", lambda n: calls.mirror((n, 8, 16), [1, 2], F32)),
    ("paired rows", lambda n: calls.fold((n, 8, 16), [1, 2], F32)),
    ("paired elements", lambda n: calls.mirror((n, 8, 16), [1, 2], U8)),
    ("paired elements", lambda n: calls.fold((n, 8, 16), [1, 2], BF16)),
    ("shrinking tiles", lambda n: calls.pool(n, [Axis(16, 3, 2)] * 2, 1, BF16)),
    ("growing tiles", lambda n: calls.pool_grad(n, [Axis(16, 3, 2)] * 2, 1, BF16)),
    ("window sums", lambda n: calls.pool(1, [Axis(2 * n, 2, 2), Axis(64, 3, 2)], 1, BF16)),
    ("window sums", lambda n: calls.pool_grad(1, [Axis(2 * n, 2, 2), Axis(64, 3, 2)], 1, BF16)),
]
# More than 2^31 vectors, where the vector kernels give way to the 64-bit ones.
PAST_INT32_VECTORS = [
    ("staged copy", lambda n: calls.expand((n, 1, 8), (n, 4, 8), C128)),
    ("staged product", lambda n: calls.multiply((n, 32), (n, 1), C128)),
    ("staged sums", lambda n: calls.multiply_grad((n, 32), (n, 1), C128)),
]
# fmt: on


def check_ends(make, elements, **options):
    """Runs a call of more than `elements`, with the operands of a small one at both ends."""
    small = make(3)
    specs = [x for x in small.operands + small.results if isinstance(x, tuple)]
    large = make(3 * elements // max(math.prod(shape) for shape, _ in specs) + 1001)
    rng = np.random.default_rng(0)
    pieces = [calls.filled(spec, rng) for spec in small.operands]
    operands = [x if isinstance(x, np.ndarray) else calls.allocate(*x) for x in large.operands]
    for operand, piece in zip(operands, pieces, strict=True):
        operand.reshape(-1)[: piece.size] = operand.reshape(-1)[-piece.size :] = piece.ravel()

    results, report = calls.run(large, operands, **options)
    for end in (lambda size: np.s_[:size], lambda size: np.s_[-size:]):
        ends = [
            result.reshape(-1)[end(math.prod(shape))].reshape(shape)
            for result, (shape, _) in zip(results, small.results, strict=True)
        ]
        calls.compare(small, pieces, ends)
    return report["strategy"]


@pytest.mark.parametrize(("strategy", "make"), PAST_INT32)
@pytest.mark.parametrize("elements", [2**31, 2**32])
def test_the_ends_of_a_large_array(strategy, make, elements):
    assert check_ends(make, elements, end_blocks=8) == strategy


@pytest.mark.parametrize(("strategy", "make"), PAST_INT32_VECTORS)
def test_the_ends_of_an_array_of_64_gigabytes(strategy, make):
    assert check_ends(make, 2**32, end_blocks=8) == strategy


def test_a_segment_of_more_than_2_to_the_32_rows():
    counts = np.array([[2, 2**32, 0, 5]])
    call = calls.ragged_expand(counts, 1, 2**32 + 7, 1, U8)
    x = np.array([1, 2, 3, 4], U8).reshape(1, 1, 4, 1)
    [y], _ = calls.run(call, [x, counts], end_blocks=2)
    assert y.reshape(-1)[:4].tolist() == [1, 1, 2, 2]
    assert y.reshape(-1)[-7:].tolist() == [2, 2, 4, 4, 4, 4, 4]


@pytest.mark.stress
@pytest.mark.parametrize(("strategy", "make"), PAST_INT32[:-2])
def test_all_of_a_large_array(strategy, make):
    assert check_ends(make, 2**31) == strategy


@pytest.mark.stress
@pytest.mark.parametrize(
    "call",
    [
        calls.reduce((1,), (2**31 + 8,), BF16),
        calls.reduce((1,), (2**31 + 7,), BF16),
        calls.segment_sum(np.array([[2**32]]), 1, 2**31 + 7, 1, BF16),
    ],
    ids=["vectors", "tiles", "segments"],
)
def test_one_sum_of_more_than_2_to_the_31_terms(call):
    y = calls.allocate(*call.operands[0])
    y.reshape(-1)[[0, 2**30, 2**31, -1]] = [1, 2, 4, 8]
    [total], _ = calls.run(call, [y, *call.operands[1:]])
    assert total.item() == 15


@pytest.mark.stress
@pytest.mark.parametrize("size", [10**8, 10**8 + 1])
def test_a_sum_of_10_to_the_8_terms_is_accurate(size):
    y = np.random.default_rng(0).random(size, F32)
    [total], _ = calls.run(calls.reduce((1,), (size,), F32), [y])
    assert total.item() == pytest.approx(y.sum(dtype=np.float64), rel=2.0**-22)
