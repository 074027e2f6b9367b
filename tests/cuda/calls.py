"""Custom calls as plain data, each with a float64 NumPy oracle, to drive the emulator directly.

Without XLA in between, a test chooses the scratch size, the alignment and the order of threads.
"""

import dataclasses
import math
import mmap
import sys
from collections.abc import Callable

import ml_dtypes
import numpy as np

from tests import emulator
from tests.support.oracle import Sparse, rows_at, sum_by_ids

F16, BF16, F32, F64, C64, C128 = map(
    np.dtype, ("float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128")
)
REAL = (F16, BF16, F32, F64)
INEXACT = (*REAL, C64, C128)
AMPLE_SCRATCH = 1 << 20
MAP_NORESERVE = 0x4000  # Lets a mapping be larger than the machine's memory.


@dataclasses.dataclass
class Call:
    kernel: str
    operands: list  # A (shape, dtype) to be filled at random, or an array.
    results: list  # Each a (shape, dtype).
    attributes: dict
    oracle: Callable  # From the operands to a list of results.
    scratch: int | None = None
    least_scratch: int = 0

    def with_scratch(self, size):
        size = None if self.scratch is None else self.least_scratch + size
        return dataclasses.replace(self, scratch=size)


def sum_to(x, shape):
    return x.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def conjugate_if(flag, x):
    return x.conj() if flag else x


def expand(small, full, dtype):
    def oracle(x):
        return [np.broadcast_to(x, full)]

    return Call("expand_v1", [(small, dtype)], [(full, dtype)], {}, oracle)


def reduce(small, full, dtype):
    def oracle(y):
        return [sum_to(y, small)]

    return Call("reduce_v1", [(full, dtype)], [(small, dtype)], {}, oracle, AMPLE_SCRATCH)


def reverse(shape, axes, dtype):
    def oracle(x):
        return [np.flip(x, axes)]

    return Call("reverse_v1", [(shape, dtype)], [(shape, dtype)], {"axes": axes}, oracle)


def multiply(x, y, dtype, conjugate=(0, 0), y_dtype=None):
    def oracle(x, y):
        return [conjugate_if(conjugate[0], x) * conjugate_if(conjugate[1], y)]

    operands = [(x, dtype), (y, y_dtype or dtype)]
    results = [(np.broadcast_shapes(x, y), dtype)]
    return Call("multiply_v1", operands, results, {"conjugate": conjugate}, oracle)


def multiply_terms(dout, factors, results, conjugate_dout, conjugate_factor):
    def oracle(dout, *factors):
        terms = zip(factors, results, conjugate_dout, conjugate_factor, strict=True)
        for factor, (shape, dtype), first, second in terms:
            total = sum_to(conjugate_if(first, dout) * conjugate_if(second, factor), shape)
            yield total if dtype.kind == "c" else total.real

    flags = {"conjugate_dout": conjugate_dout, "conjugate_factor": conjugate_factor}
    return Call("multiply_grad_v1", [dout, *factors], results, flags, oracle, AMPLE_SCRATCH)


def multiply_grad(x, y, dtype, wanted=(0, 1), y_dtype=None):
    """The gradients of x * y with respect to the `wanted` operands, as PyTorch conjugates them."""
    dout, both = (np.broadcast_shapes(x, y), dtype), [(x, dtype), (y, y_dtype or dtype)]
    factors, results = [both[1 - i] for i in wanted], [both[i] for i in wanted]
    return multiply_terms(dout, factors, results, [0] * len(wanted), [1] * len(wanted))


def _segment_of_rows(counts, rows):
    ends = np.cumsum(np.clip(counts, 0, rows).astype(np.int64))
    return np.searchsorted(ends[:-1], np.arange(rows), side="right")


def _by_counts(kernel, operands, results, oracle):
    batch, segments = operands[1].shape
    offsets = 8 * batch * (segments + 1)
    return Call(kernel, operands, results, {"axis": [2]}, oracle, offsets + AMPLE_SCRATCH, offsets)


def ragged_expand(counts, outer, rows, inner, dtype):
    """`counts` is (batch, segments)."""

    def oracle(x, counts):
        return [np.stack([x[b][:, _segment_of_rows(c, rows)] for b, c in enumerate(counts)])]

    batch, segments = counts.shape
    operands = [((batch, outer, segments, inner), dtype), counts]
    results = [((batch, outer, rows, inner), dtype)]
    return _by_counts("ragged_expand_v1", operands, results, oracle)


def segment_sum(counts, outer, rows, inner, dtype):
    batch, segments = counts.shape

    def oracle(y, counts):
        x = np.zeros((batch, outer, segments, inner), y.dtype)
        for b, c in enumerate(counts):
            np.add.at(x[b], (slice(None), _segment_of_rows(c, rows)), y[b])
        return [x]

    operands = [((batch, outer, rows, inner), dtype), counts]
    results = [((batch, outer, segments, inner), dtype)]
    return _by_counts("segment_sum_v1", operands, results, oracle)


def _rows_at(x, ids):
    return np.stack([rows_at(*pair) for pair in zip(x, ids, strict=True)])


def edge_sum(to, segments, row, dtype, sources=0, weighted=False, spare=4096):
    """`to` is (batch, count) and `row` is (groups, width). With `sources`, it gathers."""
    (batch, count), senders = to.shape, (to[:, ::-1] * 7 % (sources + 2) - 1).astype(np.int32)

    def sums(x, to, senders=None, weights=None):
        terms = _rows_at(x, senders) if sources else x
        terms = terms * weights[..., None] if weighted else terms
        return [np.stack([sum_by_ids(*pair, segments) for pair in zip(terms, to, strict=True)])]

    operands = [((batch, sources or count, *row), dtype), to, senders, ((*to.shape, row[0]), dtype)]
    given = operands[: 2 + bool(sources) + weighted]
    least = batch * (20 * count + 8 * segments + 256)
    results = [((batch, segments, *row), dtype)]
    return Call("edge_sum_v1", given, results, {"outside": [0]}, sums, least + spare, least)


def edge_take(to, segments, row, dtype):
    operands, results = [((len(to), segments, *row), dtype), to], [((*to.shape, *row), dtype)]
    return Call("edge_take_v1", operands, results, {}, lambda y, to: [_rows_at(y, to)])


def edge_dots(to, segments, row, dtype, sources):
    def dots(x, to, senders, y):
        return [(_rows_at(x, senders) * _rows_at(y, to)).sum(-1)]

    sums = edge_sum(to, segments, row, dtype, sources, True)
    operands = [*sums.operands[:3], *sums.results]
    return Call("edge_dots_v1", operands, sums.operands[3:], sums.attributes, dots)


def resize(batch, axes, channels, dtype):
    """Each of `axes` is (size, count, taps), and has runs of any length near its diagonal."""
    rng, tables, margins = np.random.default_rng(0), [], []
    for size, count, taps in axes:
        begin = np.maximum(np.arange(count) * size // count - rng.integers(0, taps, count), 0)
        length = np.minimum(rng.integers(taps // 2, taps + 1, count), size - begin)
        weights = rng.integers(-2, 3, (count, taps)).astype(F64 if dtype in (F64, C128) else F32)
        tables += [np.stack([begin, length], 1).astype(np.int32), weights]
        margins.append(min(taps, size))

    def resized(x, *tables):
        for axis, (runs, weights) in enumerate(zip(tables[::2], tables[1::2], strict=True), 1):
            rows, k = np.nonzero(np.arange(weights.shape[1]) < runs[:, 1:])
            shape = len(runs), x.shape[axis]
            x = Sparse(shape, rows, runs[rows, 0] + k, weights[rows, k]).along(axis, x)
        return [x]

    x, y = (((batch, *(axis[i] for axis in axes), channels), dtype) for i in (0, 1))
    attributes = {"axes": list(range(1, len(axes) + 1)), "before": margins, "after": margins}
    return Call("resize_v1", [x, *tables], [y], attributes, resized)


def _hermitian(full, axes, conjugate):
    last, n = axes[-1], full[axes[-1]]
    half = (*full[:last], n // 2 + 1, *full[last + 1 :])

    def partner(x):
        for axis in axes:
            x = x.take(-np.arange(full[axis]), axis)
        return conjugate_if(conjugate, x)

    low, high = ((slice(None),) * last + (s,) for s in (np.s_[: n // 2 + 1], np.s_[n // 2 + 1 :]))
    return half, partner, low, high, {"axes": axes, "conjugate": [conjugate]}


def mirror(full, axes, dtype, conjugate=1):
    half, partner, low, high, attributes = _hermitian(full, axes, conjugate)

    def oracle(x):
        y = np.zeros(full, x.dtype)
        y[low] = x
        y[high] = partner(y)[high]
        return [y]

    return Call("mirror_v1", [(half, dtype)], [(full, dtype)], attributes, oracle)


def fold(full, axes, dtype, conjugate=1):
    half, partner, low, _, attributes = _hermitian(full, axes, conjugate)

    def oracle(y):
        mirrored = y.copy()
        mirrored[low] = 0
        return [(y + partner(mirrored))[low]]

    return Call("fold_v1", [(full, dtype)], [(half, dtype)], attributes, oracle)


@dataclasses.dataclass
class Axis:
    """One pooled axis. With `bins`, it is adaptive."""

    size: int
    window: int = 0
    stride: int = 1
    low: int = 0
    high: int = 0
    ceil: bool = False
    bins: int = 0

    @property
    def count(self):
        padded = self.low + self.size + self.high
        steps = (math.ceil if self.ceil else math.floor)((padded - self.window) / self.stride)
        return self.bins or min(steps + 1, math.ceil(padded / self.stride))

    def matrix(self, count_padding, divides):
        """Row o holds the weights of window o."""
        o, i = np.arange(self.count)[:, None], np.arange(self.size)
        if self.bins:
            begin, end = o * self.size // self.bins, -(-(o + 1) * self.size // self.bins)
        else:
            begin = o * self.stride - self.low
            end = np.minimum(begin + self.window, self.size + self.high)
        held = (begin <= i) & (i < end)
        counted = end - begin if count_padding else held.sum(1, keepdims=True)
        return held / (counted if divides else 1)


def _pooling(batch, axes, channels, dtype, count_padding, divisor, forward):
    def oracle(x):
        for i, axis in enumerate(axes, 1):
            matrix = axis.matrix(count_padding, not divisor)
            x = np.moveaxis(np.tensordot(matrix if forward else matrix.T, x, (1, i)), 0, i)
        return [x / (divisor or 1)]

    fields = {"window": "window", "stride": "stride", "pad_low": "low", "pad_high": "high"}
    attributes = {name: [getattr(axis, field) for axis in axes] for name, field in fields.items()}
    attributes |= {"axis": [1], "count_padding": [count_padding], "divisor": [divisor]}
    full = (batch, *(axis.size for axis in axes), channels), dtype
    means = (batch, *(axis.count for axis in axes), channels), dtype
    if forward:
        return Call("pool_v1", [full], [means], attributes, oracle, AMPLE_SCRATCH)
    return Call("pool_grad_v1", [means], [full], attributes, oracle)


def pool(batch, axes, channels, dtype, count_padding=1, divisor=0):
    return _pooling(batch, axes, channels, dtype, count_padding, divisor, True)


def pool_grad(batch, axes, channels, dtype, count_padding=1, divisor=0):
    return _pooling(batch, axes, channels, dtype, count_padding, divisor, False)


def _maxima(x, axes):
    """For sliding windows with no dilation, or bins. Operands here hold no NaN."""
    x = np.moveaxis(x, -1, 1)
    indices = np.broadcast_to(np.arange(x[0, 0].size).reshape(x.shape[2:]), x.shape)
    for i, axis in reversed(list(enumerate(axes, 2))):
        spans = [np.flatnonzero(row) for row in axis.matrix(0, False)]
        at = [span[0] + x.take(span, i).argmax(i, keepdims=True) for span in spans]
        x, indices = (np.take_along_axis(a, np.concatenate(at, i), i) for a in (x, indices))
    return [np.moveaxis(a, 1, -1) for a in (x, indices)]


def max_pool(batch, axes, channels, dtype, as_xla=0):
    fields = {"window": "window", "stride": "stride", "pad_low": "low"}
    attributes = {name: [getattr(axis, field) for axis in axes] for name, field in fields.items()}
    attributes |= {"axis": [1], "dilation": [1] * len(axes), "as_xla": [as_xla]}
    full, pooled = ((batch, *(getattr(a, n) for a in axes), channels) for n in ("size", "count"))
    results = [(pooled, dtype), (pooled, np.dtype(np.int64 if dtype == F64 else np.int32))]
    return Call("max_pool_v1", [(full, dtype)], results, attributes, lambda x: _maxima(x, axes))


def maxima_alone(call):
    return dataclasses.replace(call, results=call.results[:1], oracle=lambda x: call.oracle(x)[:1])


def max_pool_grad(batch, axes, channels, dtype):
    forward = max_pool(batch, axes, channels, dtype)
    [(full, _)], (pooled, (_, index)) = forward.operands, forward.results
    indices = forward.oracle(np.random.default_rng(0).random(full))[1].astype(index, order="C")

    def oracle(dout, indices):
        dx, (example, *_, channel) = np.zeros(full), np.indices(dout.shape)
        np.add.at(dx.reshape(batch, -1, channels), (example, indices, channel), dout)
        return [dx]

    return Call("max_pool_grad_v1", [pooled, indices], [(full, dtype)], forward.attributes, oracle)


def allocate(shape, dtype, skew=0):
    """Zeros that begin `skew` elements after a page boundary, and take no memory until touched."""
    size = math.prod(shape)
    flags = mmap.MAP_PRIVATE | (MAP_NORESERVE if sys.platform == "linux" else 0)
    pages = mmap.mmap(-1, (skew + size) * np.dtype(dtype).itemsize or 1, flags)
    return np.frombuffer(pages, dtype, skew + size)[skew:].reshape(shape)


def filled(spec, rng, skew=0):
    if isinstance(spec, np.ndarray):
        return spec
    x = allocate(*spec, skew)
    # Small integers, so that every sum is exact in float32 whatever its order.
    x[...] = rng.integers(0 if x.dtype.kind == "u" else -9, 10, x.shape)
    if x.dtype.kind == "c":
        x.imag = rng.integers(-9, 10, x.shape)
    return x


def run(call, operands, *, skew=0, device=emulator, **options):
    """Returns the results, and what the emulator or the machine code's interpreter reports."""
    results = [allocate(*spec, skew) for spec in call.results]
    scratch = [] if call.scratch is None else [allocate((call.scratch,), np.uint8)]
    report = device.load().run(call.kernel, operands, results + scratch, call.attributes, **options)
    return results, report


def widened(x):
    return x.astype(C128 if x.dtype.kind == "c" else F64) if x.dtype in INEXACT else x


def compare(call, operands, results):
    for got, want in zip(results, call.oracle(*map(widened, operands)), strict=True):
        if call.kernel.startswith("pool"):
            # One rounding to the dtype, and a few in the wide type on terms that may cancel.
            wide = np.finfo(F64 if got.dtype in (F64, C128) else F32).eps
            terms = np.abs(call.oracle(np.abs(widened(operands[0])))[0])
            info = ml_dtypes.finfo(got.dtype)
            bound = float(info.eps) / 2 * np.abs(want) + 8 * wide * terms
            assert np.all(np.abs(widened(got) - want) <= bound + float(info.smallest_subnormal))
        else:
            with np.errstate(over="ignore"):
                np.testing.assert_array_equal(widened(got), widened(want.astype(got.dtype)))


def check(call, *, skew=0, **options):
    """Runs `call` on random operands, compares it with its oracle, and returns its strategy."""
    rng = np.random.default_rng(0)
    operands = [filled(spec, rng, skew) for spec in call.operands]
    results, report = run(call, operands, skew=skew, **options)
    compare(call, operands, results)
    return report["strategy"]
