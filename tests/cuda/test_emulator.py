"""Planted faults show that the emulator can fail."""

import numpy as np
import pytest

from tests import emulator
from tests.cuda import calls

BLOCKS, THREADS = 3, 256


def reverse_rows(fault, order="SHUFFLED"):
    module = emulator.load()
    source, result = (calls.allocate((BLOCKS, THREADS), np.float32) for _ in range(2))
    source[...] = np.arange(source.size).reshape(source.shape)
    module.run_planted(fault, source, result, getattr(module.Order, order))
    return np.array_equal(result, source[:, ::-1])


@pytest.mark.parametrize("order", ["ASCENDING", "DESCENDING", "SHUFFLED"])
def test_the_kernel_is_right_without_a_fault(order):
    assert reverse_rows("none", order)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("read overrun", "a read out of bounds in block 2, thread 255"),
        ("write overrun", "a write out of bounds in block 2, thread 255"),
        ("shared overrun", "a write beyond shared memory"),
        ("misaligned vector", "a misaligned access of 16 bytes"),
        ("divergent barrier", "only part of a block reached a barrier"),
        ("missing wait", "a copy was never waited for"),
        ("unwritten result", "3068 bytes were written to a result of 3072"),
        ("oversized grid", "invalid configuration"),
        ("oversized block", "invalid configuration"),
        ("oversized shared memory", "invalid configuration"),
    ],
)
def test_a_fault_fails_the_launch(fault, message):
    with pytest.raises(RuntimeError, match=message):
        reverse_rows(fault)


@pytest.mark.parametrize("order", ["ASCENDING", "DESCENDING", "SHUFFLED"])
def test_a_missing_barrier_gives_a_wrong_result(order):
    assert not reverse_rows("missing barrier", order)


def assert_rounds_as_numpy_does(dtype, device):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for factor in (1, 1.5, 0.3, 2**-9, 700):
        y = np.array([factor], dtype)
        [got], _ = calls.run(calls.multiply(x.shape, y.shape, dtype), [x, y], device=device)
        with np.errstate(all="ignore"):
            want = (x.astype(np.float32) * y.astype(np.float32)).astype(dtype)
            np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize("dtype", [calls.F16, calls.BF16], ids=str)
def test_half_types_round_as_numpy_does(dtype):
    assert_rounds_as_numpy_does(dtype, emulator)


@pytest.mark.parametrize("shift", [0, 1, -63, 63])
def test_overlapping_bytes_are_refused(shift):
    buffer = np.arange(256, dtype=np.float32)

    def reverse(shift):
        x, y = buffer[64:128], buffer[64 + shift : 128 + shift]
        emulator.load().run("reverse_v1", [x], [y], {"axes": [0]})

    with pytest.raises(ValueError, match="result 0 must not alias operand 0"):
        reverse(shift)
    reverse(64)
    assert buffer[127:130].tolist() == [127, 127, 126]
