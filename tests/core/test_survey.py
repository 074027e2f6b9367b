"""What the survey predicts of a program, against what XLA compiles it to.

Each program has one `concatenate`, which stands for an op that XLA can fuse on either side.
"""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxgrad._core.neighbours import Place
from jaxgrad._dispatch.faults import BARRIERS_HOLD
from jaxgrad._dispatch.survey import Survey
from jaxgrad._rewrite.inline import Level

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it predicts XLA:CPU")

ROWS, COLUMNS = 192, 320


def predicted(f, args, name):
    jaxpr = Level(jax.make_jaxpr(f)(*args).jaxpr).flat
    eqn = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == name][-1]
    return Survey(jaxpr, "cpu").neighbours(eqn.invars, eqn.outvars)


def compiled(f, args):
    return jax.jit(f).lower(*args).compile()


def is_built(program, size):
    """Whether an instruction outside any fusion gives so many floats."""
    entry = program.as_text().split("ENTRY")[1]
    shapes = re.findall(r"= [^=]*?f32\[([\d,]+)\]", entry)
    return any(math.prod(map(int, shape.split(","))) == size for shape in shapes)


def arrays(*shapes, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def doubled(x):
    return lax.concatenate([x, x], 0)


PRODUCERS = {
    "an outer sum": (lambda a, b: jnp.tanh(a[:, :1] + b[:1]), False),
    "a broadcast": (lambda a, b: jnp.broadcast_to(b[0], (ROWS, COLUMNS)), False),
    "a matrix product": (lambda a, b: a @ b, True),
    "a call": (jax.jit(lambda a, b: a @ b), True),
    "a sort": (lambda a, b: jnp.sort(a[:, :1] + b[:1]), True),
    "a barrier": (lambda a, b: lax.optimization_barrier(a[:, :1] + b[:1]), BARRIERS_HOLD),
    "a loop": (lambda a, b: lax.fori_loop(0, 3, lambda _, x: jnp.sin(x), a[:, :1] + b[:1]), True),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_an_operand_is_in_memory_where_xla_builds_it(name):
    producer, in_memory = PRODUCERS[name]
    f, args = lambda a, b: doubled(producer(a, b)), arrays((ROWS, 24), (24, COLUMNS))
    assert predicted(f, args, "concatenate").operands[0].in_memory == in_memory
    assert is_built(compiled(f, args), ROWS * COLUMNS) == in_memory


READERS = {
    "the caller": (lambda y, w: y, Place.MEMORY),
    "a matrix product": (lambda y, w: y @ w, Place.MEMORY),
    "an FFT": (lambda y, w: abs(jnp.fft.rfft(y))[:, :8], Place.MEMORY),
    "a loop": (lambda y, w: lax.fori_loop(0, 3, lambda _, x: jnp.sin(x), y)[0], Place.MEMORY),
    "a cast": (lambda y, w: (y + 1).astype(jnp.int8), Place.FUSABLE),
    "a slice": (lambda y, w: y[ROWS - 4 : ROWS + 4] + 1, Place.SLICED),
}


@pytest.mark.parametrize("name", READERS)
def test_a_result_is_in_memory_where_xla_builds_it(name):
    reader, place = READERS[name]
    f, args = lambda x, w: reader(doubled(x), w), arrays((ROWS, COLUMNS), (COLUMNS, 24))
    assert predicted(f, args, "concatenate").results == (place,)
    assert is_built(compiled(f, args), 2 * ROWS * COLUMNS) == place.in_memory


FACTORS = {
    "a cast": (lambda m: m.astype("f4"), True),
    "a cast in a call": (jax.jit(lambda m: m.astype("f4")), True),
    "a reshape of one": (lambda m: m.ravel().astype("f4").reshape(m.shape), True),
    "a function of one": (lambda m: jnp.exp(m.astype("f4")), False),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_is_a_mask_where_xla_selects_by_it(name):
    factor, is_mask = FACTORS[name]
    f, args = lambda x, m: x * factor(m), (*arrays((8, 8)), *arrays((8, 8), dtype=bool))
    assert predicted(f, args, "mul").masked == is_mask
    assert (" multiply(" not in compiled(f, args).as_text()) == is_mask


@pytest.mark.parametrize("is_read", [False, True])
def test_a_convolution_is_pipelined_where_xla_never_builds_its_result(is_read):
    def f(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        y = jnp.maximum(y + 1, 0)
        pooled = lax.reduce_window(y, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return pooled, jnp.sort(y)[0] if is_read else None

    args = arrays((16, 64, 64, 3), (3, 3, 3, 32))
    assert predicted(f, args, "reduce_window_sum").pipelined != is_read
    assert is_built(compiled(f, args), 16 * 64 * 64 * 32) == is_read
