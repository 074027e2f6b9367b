"""Each kind of shape takes the strategy meant for it, and together they reach every kernel."""

# ruff: noqa: E501 (the table reads best with one case to a line)

import re
from functools import partial

import jax
import numpy as np
import pytest

from tests import emulator
from tests.cuda import calls
from tests.cuda.calls import BF16, C64, C128, F16, F32, F64, INEXACT, REAL, Axis
from tests.cuda.gpu_check import RUNS

WORDS = tuple(map(np.dtype, ("uint8", "uint16", "uint32", "uint64", "complex128")))
NARROW = (F16, BF16, F32)
FEW = np.array([[3, 0, 9, 1, 0, 0, 14, 2] * 5, [0, 7, 1, 1, 30, 2, 0, 5] * 5], np.int32)
MANY = np.random.default_rng(0).integers(0, 3, (1, 9000))
SKEWED = np.array([[2, 0, 70, 17000, 1, 600, 5] + [1] * 200], np.int32)
IDS = np.random.default_rng(0).integers(-1, 41, (2, 1500), np.int32)
CROWDED = np.where(np.arange(17000) % 9, 3, np.arange(17000) % 700)[None].astype(np.int32)
ROUND = "digit counts + offsets + digit sort + "


def cube(size, *window, **options):
    return [Axis(size, *window, **options)] * 3


# The kind of shape, its strategy, its dtypes, and the call for one of them.
# fmt: off
KINDS = [
    ("tile of aligned rows", "vector copy", [F32], lambda t: calls.expand((1, 9, 1, 8), (5, 9, 7, 8), t)),
    ("large tile", "vector copy", [F32], lambda t: calls.expand((1, 1 << 14), (300, 1 << 14), t)),
    ("large tile of odd rows", "staged copy", [F32], lambda t: calls.expand((1, 50001), (90, 50001), t)),
    ("flip of an outer axis", "vector copy", [F32], lambda t: calls.reverse((33, 5, 12), [0], t)),
    ("flip of three channels", "staged copy", WORDS[:4], lambda t: calls.reverse((9, 700, 3), [1], t)),
    ("flip of one long row", "staged copy", WORDS[:4], lambda t: calls.reverse((40001,), [0], t)),
    ("repeat of the last axis", "staged copy", WORDS[:4], lambda t: calls.expand((9001, 1), (9001, 2), t)),
    ("product by a row", "vector product", INEXACT, lambda t: calls.multiply((70, 40), (1, 40), t, (0, 1))),
    ("outer product", "vector product", INEXACT, lambda t: calls.multiply((70, 1), (1, 40), t, (1, 0))),
    ("large product by a row", "vector product", [F32], lambda t: calls.multiply((300, 1 << 14), (1, 1 << 14), t)),
    ("product of three channels", "staged product", INEXACT[:-1], lambda t: calls.multiply((3001, 3), (3001, 1), t)),
    ("complex by real", "staged product", [C64], lambda t: calls.multiply((70, 41), (1, 41), t, (1, 0), F32)),
    ("column sums, few rows", "column sums", REAL, lambda t: calls.reduce((9, 1, 64), (9, 4, 64), t)),
    ("column sums, few results", "column sums + parts", REAL, lambda t: calls.reduce((1, 24), (9000, 24), t)),
    ("row sums", "row sums", REAL, lambda t: calls.reduce((70, 1), (70, 264), t)),
    ("one long sum", "row sums + parts", REAL, lambda t: calls.reduce((1,), (90000,), t)),
    ("sums of pairs", "staged sums", REAL, lambda t: calls.reduce((9001, 1), (9001, 2), t)),
    ("sums of three channels", "staged sums + parts", REAL, lambda t: calls.reduce((1, 3), (9001, 3), t)),
    ("gradient of equal shapes", "vector products", INEXACT, lambda t: calls.multiply_grad((4000,), (4000,), t)),
    ("gradient of a row alone", "column sums + parts", INEXACT, lambda t: calls.multiply_grad((2100, 32), (1, 32), t, [1])),
    ("gradient of the array alone", "vector product", [F32], lambda t: calls.multiply_grad((70, 32), (1, 32), t, [0])),
    ("gradients by a column", "row sums", INEXACT, lambda t: calls.multiply_grad((70, 264), (70, 1), t)),
    ("gradients of an outer product", "row and column sums + parts", INEXACT, lambda t: calls.multiply_grad((301, 1), (1, 520), t)),
    ("gradients of an odd outer product", "staged sums + parts", INEXACT[:-1], lambda t: calls.multiply_grad((301, 1), (1, 131), t)),
    ("gradients of pairwise products", "staged sums + parts", [F32, C128], lambda t: calls.multiply_grad((40, 1, 19), (1, 100, 19), t)),
    ("two sums without scratch", "column sums + column sums", [F32], lambda t: calls.multiply_grad((41, 1, 36), (1, 299, 36), t).with_scratch(0)),
    ("gradients of three channels", "staged sums", INEXACT, lambda t: calls.multiply_grad((3001, 3), (3001, 1), t)),
    ("few counts", "offsets + ragged copy", WORDS, lambda t: calls.ragged_expand(FEW, 2, 190, 5, t)),
    ("many counts", "count totals + offsets + ragged copy", [F32], lambda t: calls.ragged_expand(MANY, 1, 9100, 1, t)),
    ("long ragged rows", "offsets + ragged copy", [F32], lambda t: calls.ragged_expand(FEW[:1, :4], 1, 15, 5001, t)),
    ("short segments", "offsets + segment sums", REAL, lambda t: calls.segment_sum(FEW, 2, 190, 6, t)),
    ("many short segments", "count totals + offsets + chunk sums + segment sums", [F32, BF16], lambda t: calls.segment_sum(np.tile(MANY, 8), 1, 73000, 5, t)),
    ("one segment holds most, odd rows", "offsets + chunk sums + segment sums", REAL, lambda t: calls.segment_sum(SKEWED, 2, 18000, 3, t)),
    ("one segment holds most, even rows", "offsets + chunk sums + segment sums", [F16, BF16], lambda t: calls.segment_sum(SKEWED, 1, 18000, 18, t)),
    ("one segment holds most, wide rows", "offsets + chunk sums + segment sums", REAL, lambda t: calls.segment_sum(SKEWED // 9, 1, 2000, 136, t)),
    ("sums by ids", ROUND + "segment search + segment sums", REAL, lambda t: calls.edge_sum(IDS[:, :200].copy(), 40, (1, 40), t)),
    ("sums by ids, one holds most", 2 * ROUND + "segment search + chunk sums + segment sums", REAL, lambda t: calls.edge_sum(CROWDED, 700, (1, 3), t)),
    ("weighted messages", ROUND + "segment search + chunk sums + segment sums", REAL, lambda t: calls.edge_sum(IDS % 2, 40, (2, 64), t, 30, True)),
    ("a weight for each element", ROUND + "segment search + segment sums", [F32, BF16], lambda t: calls.edge_sum(IDS[:, :200].copy(), 40, (24, 1), t, 30, True)),
    ("ids with the least scratch", 2 * ROUND + "segment search + segment sums", [F32], lambda t: calls.edge_sum(IDS[:1, :9], 40, (1, 5), t, spare=0)),
    ("rows by ids", "taken rows", WORDS, lambda t: calls.edge_take(IDS, 40, (1, 3), t)),
    ("dots of whole vectors", "edge dots", REAL, lambda t: calls.edge_dots(IDS[:, :200].copy(), 40, (2, 72), t, 30)),
    ("dots of odd rows", "edge dots", REAL, lambda t: calls.edge_dots(IDS[:, :200].copy(), 40, (1, 301), t, 30)),
    ("resize of images", "banded tiles", REAL, lambda t: calls.resize(3, [(20, 44, 2), (36, 80, 2)], 1, t)),
    ("resize of one axis", "banded tiles", REAL, lambda t: calls.resize(3, [(500, 170, 7)], 8, t)),
    ("resize of an odd volume", "banded tiles", REAL, lambda t: calls.resize(2, [(9, 5, 4), (7, 19, 2), (30, 11, 5)], 3, t)),
    ("completion to even rows", "paired rows", [F32, C64, C128], lambda t: calls.mirror((9, 30, 32), [1, 2], t)),
    ("completion to odd rows", "paired rows", [F32, C64], lambda t: calls.mirror((9, 31, 33), [0, 1, 2], t)),
    ("completion of a long row", "paired elements", WORDS, lambda t: calls.mirror((2, 20001), [1], t)),
    ("folding of even rows", "paired rows", [F32, F64, C64, C128], lambda t: calls.fold((9, 30, 32), [1, 2], t)),
    ("folding of odd rows", "paired rows", [F32, F64, C64], lambda t: calls.fold((9, 31, 33), [0, 1, 2], t)),
    ("folding an outer axis", "paired elements", INEXACT, lambda t: calls.fold((12, 3, 7), [2, 0], t)),
    ("overlapping windows", "shrinking strips", NARROW, lambda t: calls.pool(3, cube(24, 3, 2, 1, 1), 1, t)),
    ("windows that overhang", "shrinking strips", [F32], lambda t: calls.pool(3, cube(14, 3, 2, 0, 1), 1, t)),
    ("rows of 28", "shrinking strips", [F32], lambda t: calls.pool(3, cube(28, 2, 2), 1, t)),
    ("small windows, channels last", "shrinking strips", NARROW, lambda t: calls.pool(2, cube(9, 3, 2), 200, t)),
    ("small windows at stride 1", "shrinking strips", NARROW, lambda t: calls.pool(3, [Axis(37, 3, 1, 1, 1)] * 2, 1, t)),
    ("their gradient, channels last", "shrinking strips", NARROW, lambda t: calls.pool_grad(2, cube(7, 3, 1, 0, 2), 16, t)),
    ("gradient of overlapping windows", "growing strips", NARROW, lambda t: calls.pool_grad(3, cube(24, 3, 2, 1, 1), 1, t)),
    ("gradient of rows of 28", "growing strips", [F32], lambda t: calls.pool_grad(3, cube(28, 2, 2), 1, t)),
    ("gradient of small windows, channels last", "growing strips", NARROW, lambda t: calls.pool_grad(2, cube(10, 3, 2), 24, t)),
    ("windows of 4", "shrinking tiles", REAL, lambda t: calls.pool(3, cube(24, 4, 2, 1, 1), 1, t)),
    ("windows of 4 on rows of 28", "shrinking tiles", [F16, BF16], lambda t: calls.pool(3, cube(28, 4, 3), 1, t)),
    ("large windows on an odd map", "shrinking tiles", REAL, lambda t: calls.pool(1, cube(37, 9, 2, 4, 4), 1, t)),
    ("large windows at stride 1", "sliding tiles", NARROW, lambda t: calls.pool(1, cube(37, 9, 1, 4, 4), 1, t)),
    ("the same in float64", "shrinking tiles", [F64], lambda t: calls.pool(1, cube(17, 9, 1, 4, 4), 1, t)),
    ("channels last", "shrinking tiles", [F32], lambda t: calls.pool(2, cube(9, 4, 2), 200, t)),
    ("adaptive bins", "shrinking tiles", [F32], lambda t: calls.pool(5, [Axis(57, bins=7)] * 2, 3, t)),
    ("gradient at stride 1", "sliding tiles", [F32], lambda t: calls.pool_grad(1, cube(40, 9, 1, 4, 4), 1, t)),
    ("gradient of windows of 4", "growing tiles", REAL, lambda t: calls.pool_grad(3, cube(24, 4, 2, 1, 1), 1, t)),
    ("gradient of windows of 4 on rows of 28", "growing tiles", [F16, BF16], lambda t: calls.pool_grad(3, cube(28, 4, 3), 1, t)),
    ("gradient with uneven divisors", "growing tiles", REAL, lambda t: calls.pool_grad(1, cube(27, 5, 1, 2, 2), 1, t, 0)),
    ("more bins than elements", "growing tiles", [F32], lambda t: calls.pool(5, [Axis(7, bins=50)] * 2, 3, t)),
    ("windows that partition", "column sums", [F32], lambda t: calls.pool(2, cube(8, 2, 2), 64, t)),
    ("gradient of global pooling", "vector product", REAL, lambda t: calls.pool_grad(5, cube(12, bins=1), 1, t)),
    ("gradient of odd global pooling", "staged product", REAL, lambda t: calls.pool_grad(5, cube(11, bins=1), 1, t)),
    ("huge windows", "window sums + parts", REAL, lambda t: calls.pool(1, [Axis(30, 29), Axis(1501, bins=2)], 1, t)),
    ("gradient of huge windows", "window sums", [F32], lambda t: calls.pool_grad(2, [Axis(900, 700, 1, 350, 350)], 3, t, 0)),
    ("maxima of overlapping windows", "window maxima", REAL, lambda t: calls.max_pool(2, cube(9, 3, 2, 1, 1), 5, t)),
    ("maxima of whole vectors", "window maxima", REAL, lambda t: calls.max_pool(2, cube(9, 3, 2, 1, 1), 8, t)),
    ("maxima alone", "window maxima", REAL, lambda t: calls.maxima_alone(calls.max_pool(11, cube(8, 2, 2), 1, t))),
    ("maxima alone of whole vectors", "window maxima", REAL, lambda t: calls.maxima_alone(calls.max_pool(2, cube(8, 2, 2), 4, t))),
    ("gradient of maxima of whole vectors", "compared indices", REAL, lambda t: calls.max_pool_grad(2, cube(9, 3, 2, 1, 1), 8, t)),
    ("maxima by XLA's rule", "window maxima", [F32], lambda t: calls.max_pool(3, [Axis(40, 3, 2, 1, 1)] * 2, 1, t, 1)),
    ("maxima at stride 1", "sliding tiles", NARROW, lambda t: calls.max_pool(2, [Axis(21, 13, 1, 6, 6)] * 2, 20, t)),
    ("maxima alone at stride 1", "sliding tiles", NARROW, lambda t: calls.maxima_alone(calls.max_pool(3, cube(19, 3, 1, 1, 1), 1, t))),
    ("maxima of whole maps", "sliding tiles", [F32], lambda t: calls.max_pool(23, [Axis(28, 28, 28)] * 2, 1, t)),
    ("gradient of maxima at stride 1", "placed terms", NARROW, lambda t: calls.max_pool_grad(2, [Axis(70, 5, 1, 2, 2)] * 2, 3, t)),
    ("maxima of mostly padding", "window maxima", [F32], lambda t: calls.max_pool(2, [Axis(20, 900, 1, 450, 450)], 3, t)),
    ("maxima of bins", "window maxima", [F32], lambda t: calls.max_pool(2, [Axis(23, bins=7)] * 2, 3, t)),
    ("gradient of maxima", "compared indices", REAL, lambda t: calls.max_pool_grad(2, cube(9, 3, 2, 1, 1), 5, t)),
    ("gradient of the maxima of bins", "compared indices", [F32], lambda t: calls.max_pool_grad(2, [Axis(23, bins=7)] * 2, 3, t)),
]
# fmt: on

# Elements of 16 bytes need tiles only past 2^31 of them, as in test_large_arrays.py.
UNREACHED = "copy_tiles<.*uint4>|multiply_tiles<.*Complex<double>|::limit|::planted"


@pytest.mark.parametrize("order", ["DESCENDING", "SHUFFLED"])
@pytest.mark.parametrize(
    ("strategy", "dtypes", "make"), [pytest.param(*rest, id=kind) for kind, *rest in KINDS]
)
def test_each_kind_of_shape(strategy, dtypes, make, order):
    for dtype in dtypes:
        assert calls.check(make(dtype), order=getattr(emulator.load().Order, order)) == strategy


@pytest.mark.parametrize(
    ("dtypes", "make"), [pytest.param(dtypes, make, id=kind) for kind, _, dtypes, make in KINDS]
)
def test_each_kind_of_shape_on_the_device(x64, dtypes, make):
    """The same calls through XLA. On a GPU, this runs every kernel on the hardware."""
    for call in map(make, dtypes):
        scratch = [] if call.scratch is None else [((call.scratch,), np.uint8)]
        types = [jax.ShapeDtypeStruct(*spec) for spec in call.results + scratch]
        attributes = {name: np.array(value, np.int64) for name, value in call.attributes.items()}
        program = jax.jit(partial(jax.ffi.ffi_call(f"jaxgrad_{call.kernel}", types), **attributes))
        kept = []  # So that each run's buffers lie elsewhere.
        for rng in map(np.random.default_rng, range(RUNS)):
            operands = [calls.filled(spec, rng) for spec in call.operands]
            placed = jax.device_put(operands)
            kept += [placed, results := program(*placed)]
            calls.compare(call, operands, jax.device_get(results[: len(call.results)]))


def test_the_kinds_reach_every_kernel():
    before = emulator.load().launches()
    for _, _, dtypes, make in KINDS:
        for dtype in dtypes:
            call = make(dtype)
            arrays = [x if isinstance(x, np.ndarray) else calls.allocate(*x) for x in call.operands]
            calls.run(call, arrays, end_blocks=1)
    unreached = [
        name for name, count in emulator.load().launches().items() if count == before[name]
    ]
    assert len(before) > 100
    assert [name for name in unreached if not re.search(UNREACHED, name)] == []


@pytest.mark.parametrize(
    "make",
    [
        lambda n: calls.pool(n, [Axis(3, 2)], 1, F32),
        lambda n: calls.ragged_expand(np.tile([[1, 2]], (n, 1)), 1, 3, 1, F32).with_scratch(0),
    ],
)
def test_more_batches_than_a_grid_has_rows(make):
    calls.check(make(65537))


@pytest.mark.parametrize("make", [calls.ragged_expand, calls.segment_sum])
def test_a_call_with_no_room_for_its_offsets_is_refused(make):
    with pytest.raises(Exception, match="the scratch must hold an int64 for each count"):
        calls.check(make(FEW, 2, 190, 5, F32).with_scratch(-8))


def test_the_order_of_threads_never_changes_a_sum():
    module, rng = emulator.load(), np.random.default_rng(0)
    for call in (
        calls.reduce((1, 24), (9000, 24), F32),
        calls.reduce((1, 3), (9001, 3), F32),
        calls.multiply_grad((301, 1), (1, 520), F32),
        calls.segment_sum(SKEWED, 2, 18000, 3, F32),
    ):
        operands = [
            x if isinstance(x, np.ndarray) else rng.standard_normal(*x) for x in call.operands
        ]
        outcomes = {
            b"".join(map(np.ndarray.tobytes, calls.run(call, operands, order=order)[0]))
            for order in module.Order.__members__.values()
        }
        assert len(outcomes) == 1
