"""`segment_sum`, and the primitives of message passing."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from jaxgrad._base.config import resolve
from jaxgrad.ops.edges.primitives import messages_p
from jaxgrad.ops.edges.spec import Edges, Outside
from jaxgrad.ops.primitive import bind
from tests.support import oracle, processes
from tests.support.harness import (
    INEXACT,
    REAL,
    assert_like_xla,
    assert_rounded,
    assert_same,
    dtype_name,
    noise,
    wide,
    with_vjp,
)

CALLS = ["edge_sum", "edge_take"]


def random_ids(count, segments, seed=0):
    """A few of them are out of range."""
    return np.random.default_rng(seed).integers(-1, segments + 1, count, np.int32)


def mostly(segment, ids):
    return np.where(np.arange(len(ids)) % 10, segment, ids).astype(np.int32)


KINDS = {
    "single elements": ((40000,), 300, random_ids(40000, 300)),
    "three channels": ((9000, 3), 2000, random_ids(9000, 2000)),
    "few segments": ((9000, 21), 9, random_ids(9000, 9)),
    "a graph's edges": ((34000, 20), 7000, random_ids(34000, 7000)),
    "sorted": ((3000, 2, 24), 700, np.sort(random_ids(3000, 700) % 701)),
    "an embedding's gradient": ((200, 72), 70000, random_ids(200, 70000)),
    "wide rows": ((40, 4200), 5, random_ids(40, 5)),
}


def check(run, shape, segments, ids, dtype, **options):
    data, dout = noise(shape, dtype), noise((segments, *shape[1:]), dtype, 1)
    exact, magnitude = (oracle.sum_by_ids(x, ids, segments) for x in (wide(data), abs(wide(data))))

    def both(dout, data, ids):
        return with_vjp(lambda x: jaxgrad.segment_sum(x, ids, segments, **options))(dout, data)

    for sums, gradient in run(both, dout, data, ids, calls=CALLS):
        assert_rounded(sums, exact, magnitude, dtype)
        assert_same(gradient, oracle.rows_at(dout, ids))
    return sums, data, magnitude


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_shape(run, kind):
    _, segments, ids = KINDS[kind]
    sums, data, magnitude = check(run, *KINDS[kind], jnp.float32)
    assert_like_xla(sums, jax.ops.segment_sum(data, ids, segments), magnitude)


@pytest.mark.parametrize("dtype", INEXACT, ids=dtype_name)
@pytest.mark.parametrize("width", [2, 19])
def test_each_dtype(run, x64, width, dtype):
    check(run, (900, width), 200, random_ids(900, 200), dtype)


@pytest.mark.parametrize(("width", "segments"), [(1, 5000), (40, 7), (40, 5000)])
def test_one_segment_that_holds_most_stays_accurate(kernels, width, segments):
    ids, data = mostly(3, random_ids(20000, segments)), np.full((20000, width), 0.1, np.float32)
    exact = oracle.sum_by_ids(wide(data), ids, segments)
    for sums in kernels(lambda *a: jaxgrad.segment_sum(*a, segments), data, ids, calls=CALLS[:1]):
        assert_rounded(sums, exact, exact, jnp.float32)


@pytest.mark.parametrize(("dtype", "count"), [(jnp.bfloat16, 1024), (jnp.float16, 4096)])
def test_a_half_precision_sum_does_not_stall(run, dtype, count):
    ones, ids = np.ones(count, dtype), np.zeros(count, np.int32)
    for sums in run(lambda *a: jaxgrad.segment_sum(*a, 2), ones, ids, calls=CALLS[:1]):
        assert sums.tolist() == [count, 0]


@pytest.mark.parametrize(
    "ids",
    [
        np.array([-(2**31), 2**31 - 1, -1, 3, 200], np.int32),
        np.array([2**32 - 1, 2**31, 1, 1, 199], np.uint32),
        np.array([2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63), 1]),
        np.array([2**64 - 1, 2**32, 0, 5, 5], np.uint64),
        np.array([-128, -1, 127, 0, -56], np.int8),
        np.array([255, 199, 200, 0, 0], np.uint8),
    ],
    ids=str,
)
def test_hostile_ids_are_dropped_or_clipped(run, x64, ids):
    check(run, (5, 6), 200, ids, jnp.float32)
    data, clipped = noise((5, 6)), np.array([min(max(i, 0), 199) for i in ids.tolist()])
    for sums in run(
        lambda *a: jaxgrad.segment_sum(*a, 200, mode="clip"), data, ids, calls=CALLS[:1]
    ):
        np.testing.assert_allclose(sums, oracle.sum_by_ids(data, clipped, 200), atol=1e-6)


def test_the_kernels_do_not_rely_on_a_promise(kernels):
    check(kernels, *KINDS["wide rows"], jnp.float32, indices_are_sorted=True, unique_indices=True)


def test_each_example_has_its_own_ids(run):
    data, ids = noise((3, 500, 7)), random_ids((3, 500), 40)
    op = jax.vmap(lambda *a: jaxgrad.segment_sum(*a, 40))
    for sums in run(op, data, ids, calls=CALLS[:1]):
        for got, x, own in zip(sums, wide(data), ids, strict=True):
            assert_rounded(got, *(oracle.sum_by_ids(t, own, 40) for t in (x, abs(x))), jnp.float32)


def test_scratch_is_a_few_words_for_each_id_and_segment():
    data, ids = jax.ShapeDtypeStruct((10**6, 256), "f4"), jax.ShapeDtypeStruct((10**6,), "i4")
    op = jax.jit(lambda *a: jaxgrad.segment_sum(*a, 10**5, implementation="kernel"))
    assert op.lower(data, ids).compile().memory_analysis().temp_size_in_bytes < 24 * 10**6


# ---- Messages


def check_messages(run, row, weighted_axes, dtype, outside=Outside.ZERO, edges=700):
    sources, segments, units = 90, 60, (1,) * len(row)
    senders, receivers = random_ids(edges, sources, 1), mostly(7, random_ids(edges, segments))
    x, dy = noise((sources, *row), dtype), noise((segments, *row), dtype, 1)
    w = noise((edges, *row[:weighted_axes], *units[weighted_axes:]), dtype, 2)
    spec = Edges(0, sources, segments, outside, weighted_axes)
    read = np.clip(senders, 0, sources - 1) if outside is Outside.NEAREST else senders

    def exactly(x, w, dy):
        sent, back = oracle.rows_at(x, read), oracle.rows_at(dy, receivers)
        dw = (sent * back).sum(tuple(range(1 + weighted_axes, x.ndim)), keepdims=True)
        y = oracle.sum_by_ids(sent * w, receivers, segments)
        return y, oracle.sum_by_ids(back * w, senders, sources), dw

    def f(dy, x, w, *ends):
        ends = [ids.reshape(-1, *units) for ids in ends]
        return with_vjp(lambda x, w: bind(messages_p, spec, resolve(None), x, *ends, w))(dy, x, w)

    exact = exactly(*map(wide, (x, w, dy)))
    magnitudes = exactly(*(abs(wide(a)) for a in (x, w, dy)))
    for results in run(f, dy, x, w, receivers, senders, calls=["edge_sum"] * 2 + ["edge_dots"]):
        for triple in zip(results, exact, magnitudes, strict=True):
            assert_rounded(*triple, dtype)


@pytest.mark.parametrize(
    ("row", "weighted_axes"),
    [((), 0), ((128,), 0), ((37,), 0), ((37,), 1), ((5, 16), 1), ((3, 7), 1), ((2, 1300), 1)],
    ids=str,
)
def test_messages_and_both_gradients(run, row, weighted_axes):
    check_messages(run, row, weighted_axes, jnp.float32, edges=300 if 1300 in row else 700)


@pytest.mark.parametrize("dtype", REAL, ids=dtype_name)
@pytest.mark.parametrize(("row", "weighted_axes"), [((3, 8), 1), ((24,), 1)], ids=str)
def test_messages_in_each_dtype(run, x64, row, weighted_axes, dtype):
    check_messages(run, row, weighted_axes, dtype, Outside.NEAREST)


# ---- Arguments

DATA, IDS = np.arange(8.0, dtype=np.float32).reshape(4, 2), np.int32([2, 0, 2, -1])


def test_the_signature_is_jaxs_and_an_implementation():
    ours, theirs = (inspect.signature(m.segment_sum).parameters for m in (jaxgrad, jax.ops))
    assert [(p.name, p.default) for p in ours.values()] == [
        *((p.name, p.default) for p in theirs.values()),
        ("implementation", None),
    ]


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((DATA, IDS), {}),
        ((DATA, IDS, np.int64(2)), {"bucket_size": 3}),
        ((DATA, IDS, 0), {}),
        ((DATA[:0], IDS[:0], 3), {}),
        ((DATA[:, :0], IDS, 3), {}),
        ((DATA.astype(np.int8), IDS, 3), {}),
        ((1.5, IDS, 3), {}),
        ((DATA[:1], IDS, 3), {}),
        ((DATA, np.stack([IDS, IDS[::-1]]), 3), {}),
        ((DATA, IDS, 2), {"mode": jax.lax.GatherScatterMode.CLIP}),
        ((DATA, np.sort(IDS), 3, True), {"mode": "drop"}),
    ],
)
def test_a_call_gives_what_jax_does(args, options):
    got, want = (m.segment_sum(*args, **options) for m in (jaxgrad, jax.ops))
    assert jax.typeof(got) == jax.typeof(want)
    assert_same(got, want)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        (([1.0], IDS), {}, TypeError, "data must be an array"),
        ((DATA > 2, IDS), {}, TypeError, "data must be numbers"),
        ((DATA, DATA[:, 0]), {}, TypeError, "segment_ids must be integers"),
        ((DATA, IDS[:3]), {}, ValueError, "an id for each row"),
        ((DATA, IDS, -1), {}, ValueError, "num_segments must be at least 0"),
        ((DATA, IDS, 2.0), {}, TypeError, "num_segments must be an integer"),
        ((DATA, IDS, 2**31), {}, ValueError, "needs x64"),
        ((DATA, IDS, 2**62), {}, ValueError, "num_segments is too large"),
        ((DATA, IDS), {"mode": "wrap"}, ValueError, "mode must be"),
        ((DATA, IDS), {"bucket_size": 0}, ValueError, "bucket_size"),
        ((DATA, IDS), {"indices_are_sorted": "yes"}, TypeError, "indices_are_sorted"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=f"segment_sum: .*{message}"):
        jaxgrad.segment_sum(*args, **options)


def test_traced_ids_need_num_segments():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="num_segments must be given"):
        jax.jit(jaxgrad.segment_sum)(DATA, IDS)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU sorts all ids")
def test_narrow_rows_take_no_scratch_for_each_id():
    ids = np.arange(10**6, dtype=np.int32) % 100
    f = jax.jit(lambda x, ids: jaxgrad.segment_sum(x, ids, 100, implementation="kernel"))
    program = f.lower(x := np.ones(ids.shape, np.float32), ids).compile()
    assert program.memory_analysis().temp_size_in_bytes < ids.size
    np.testing.assert_array_equal(program(x, ids), 10**4)


def test_each_of_many_devices_has_room_for_its_table():
    code = """
    import jax, numpy as np, jaxgrad
    jax.config.update("jax_num_cpu_devices", 32)
    mesh = jax.make_mesh((32,), ("d",), (jax.sharding.AxisType.Auto,))
    arrays = np.ones((32, 200), "f4"), np.tile(np.arange(200, dtype="i4") % 5, (32, 1))
    f = jax.vmap(lambda x, ids: jaxgrad.segment_sum(x, ids, 5, implementation="kernel"))
    print(np.unique(jax.jit(f)(*jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("d"))))))
    """
    assert processes.run(code) == "[40.]\n"
