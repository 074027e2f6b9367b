"""Small programs drawn at random around each pattern, to find where the default loses to `jax.jit`.

Extents are often degenerate, and an op may be differentiated, have neighbours, or be in a loop.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgrad
from bench import timing
from bench.inputs import noise

COUNT = 300

_MOST_ELEMENTS, _MOST_PRODUCTS = 4_000_000, 400_000_000
_DTYPES = (*["float32"] * 6, "bfloat16", "bfloat16", "float16", "float64", "complex64")

Shape = tuple[int, ...]


class Draw(NamedTuple):
    text: str
    f: Callable[..., jax.Array]
    shapes: list[Shape]  # Of the operands that are numbers. They come first.
    integers: tuple[np.ndarray, ...] = ()
    products: int = 0
    is_real: bool = False


def _extent(r: random.Random, most: int) -> int:
    """One in five is 1. The rest are spread evenly on a log scale, and half are powers of two."""
    if r.random() < 0.2:
        return 1
    power = r.uniform(1, math.log2(most))
    return int(2 ** (round(power) if r.random() < 0.5 else power))


def _shape(r: random.Random) -> Shape:
    rank = r.randint(1, 4)
    return tuple(_extent(r, (2**22, 2**13, 2**9, 2**7)[rank - 1]) for _ in range(rank))


def _maps(r: random.Random) -> tuple[int, Shape, int, bool]:
    """The batch, the extents, the channels, and whether those come last."""
    rank = r.choice([1, 2, 2, 2, 3])
    side = _extent(r, (2**20, 512, 64)[rank - 1])
    extents = tuple(side if r.random() < 0.7 else _extent(r, 64) for _ in range(rank))
    return _extent(r, 256), extents, _extent(r, 512), r.random() < 0.7


def _laid_out(batch: Any, extents: Any, channels: Any, last: bool) -> tuple[Any, ...]:
    return (batch, *extents, channels) if last else (batch, channels, *extents)


def _ids(r: random.Random, count: int, rows: int) -> np.ndarray:
    return np.random.default_rng(r.randrange(2**16)).integers(0, rows, count, np.int32)


def conv(r: random.Random) -> Draw:
    batch, extents, channels, last = _maps(r)
    rank, taps = len(extents), r.choice([1, 2, 3, 3, 3, 4, 5, 7, 16])
    stride, spacing = r.choice([(1, 1), (1, 1), (2, 1), (taps, 1), (1, 2)])
    groups = r.choice([1, 1, channels, math.gcd(channels, 4)])
    outputs = groups * (
        r.choice([1, 1, 2]) if groups == channels > 1 else _extent(r, 256 // groups)
    )
    low = r.choice([0, (taps - 1) // 2])
    padding = [(low, max(low, taps - low - (n - 1) * spacing - 1)) for n in extents]
    axes = "DHW"[-rank:]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C") if last else None
    inputs = channels // groups
    w = (*[taps] * rank, inputs, outputs) if last else (outputs, inputs, *[taps] * rank)

    def f(x: jax.Array, w: jax.Array) -> jax.Array:
        steps = [stride] * rank, padding, [spacing] * rank
        return lax.conv_general_dilated(x, w, *steps, None, layout, groups)

    # XLA's gradient of a grouped filter is that of a dense one.
    positions = math.prod(-(-n * spacing // stride) * taps for n in extents)
    text = f"{'last' if last else 'first'}, stride {stride}, spacing {spacing}, padding {low}"
    shapes = [_laid_out(batch, extents, channels, last), w]
    return Draw(text, f, shapes, products=batch * positions * channels * outputs, is_real=True)


def _pool(r: random.Random, start: float, op: Any) -> Draw:
    batch, extents, channels, last = _maps(r)
    size = r.choice([2, 2, 3, 3, 5, 13, max(extents)])
    window, stride = [min(size, n) for n in extents], r.choice([1, 2, size])
    padding = "VALID" if size == max(extents) else r.choice(["VALID", "SAME"])
    steps = (_laid_out(1, own, 1, last) for own in (window, [stride] * len(extents)))
    options = (*steps, padding)
    shape = _laid_out(batch, extents, channels, last)
    terms = math.prod(shape) * math.prod(window) * 10

    def f(x: jax.Array) -> jax.Array:
        return lax.reduce_window(x, np.array(start, x.dtype), op, *options) / 4

    return Draw(" ".join(map(str, options)), f, [shape], products=terms, is_real=True)


def max_pool(r: random.Random) -> Draw:
    return _pool(r, -np.inf, lax.max)


def avg_pool(r: random.Random) -> Draw:
    return _pool(r, 0, lax.add)


def mean_over_runs(r: random.Random) -> Draw:
    shape, run = list(_shape(r)), r.choice([2, 3, 4, 16, 64])
    axis = r.randrange(len(shape))
    split = (*shape[: axis + 1], run, *shape[axis + 1 :])
    shape[axis] *= run
    return Draw(f"of {run} along {axis}", lambda x: x.reshape(split).mean(axis + 1), [tuple(shape)])


def resize(r: random.Random) -> Draw:
    batch, extents, channels, last = _maps(r)
    factor, method = r.choice([0.25, 0.5, 1.5, 2, 2, 4]), r.choice(["nearest", "linear", "cubic"])
    extents = tuple(min(n, 1024) for n in extents)
    size = _laid_out(batch, [math.ceil(n * factor) for n in extents], channels, last)
    shape = _laid_out(batch, extents, channels, last)
    products = max(math.prod(shape), math.prod(size)) * max(extents)
    return Draw(
        f"{method} {size}", lambda x: jax.image.resize(x, size, method), [shape], (), products
    )


def segment_sum(r: random.Random) -> Draw:
    count, rows, width = _extent(r, 2**22), _extent(r, 2**17), _extent(r, 512)
    shape = (count,) if width == 1 else (count, width)
    ids = (_ids(r, count, rows),)
    return Draw(f"into {rows}", lambda x, ids: jax.ops.segment_sum(x, ids, rows), [shape], ids)


def histogram(r: random.Random) -> Draw:
    count, bins = _extent(r, 2**22), _extent(r, 2**14)

    def f(unit: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.zeros(bins, unit.dtype).at[ids].add(unit)

    return Draw(f"{count} ids into {bins}", f, [()], (_ids(r, count, bins),))


def messages(r: random.Random) -> Draw:
    edges, nodes, width = _extent(r, 2**19), _extent(r, 2**15), _extent(r, 256)

    def f(x: jax.Array, w: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x[senders] * w, receivers, nodes)

    ends = _ids(r, edges, nodes), _ids(r, edges, nodes)
    return Draw("", f, [(nodes, width), (edges, r.choice([1, 1, width]))], ends, 50 * edges * width)


def tile(r: random.Random) -> Draw:
    shape = _shape(r)
    reps = [r.choice([1, 1, 2, 3, 16]) for _ in shape]
    return Draw(str(reps), lambda x: jnp.tile(x, reps), [shape])


def repeat(r: random.Random) -> Draw:
    shape, count = _shape(r), r.choice([2, 3, 4, 32])
    axis = r.randrange(len(shape))
    return Draw(f"{count} along {axis}", lambda x: jnp.repeat(x, count, axis), [shape])


def repeat_by_counts(r: random.Random) -> Draw:
    shape, most = _shape(r), r.choice([2, 4, 40])
    axis = r.randrange(len(shape))
    counts = _ids(r, shape[axis], most) + (np.arange(shape[axis], dtype=np.int32) == 0)

    def f(x: jax.Array, own: jax.Array) -> jax.Array:
        return jnp.repeat(x, own, axis, total_repeat_length=int(counts.sum()))

    return Draw(f"under {most} along {axis}", f, [shape], (counts,))


def flip(r: random.Random) -> Draw:
    shape = _shape(r)
    axes = r.sample(range(len(shape)), r.randint(1, len(shape)))
    return Draw(str(axes), lambda x: jnp.flip(x, axes), [shape])


def multiply(r: random.Random) -> Draw:
    shape = _shape(r)
    factors = [tuple(1 if r.random() < p else n for n in shape) for p in (0.15, 0.5)]
    return Draw("", jnp.multiply, factors)


def dropout(r: random.Random) -> Draw:
    shape = _shape(r)
    drawn = tuple(r.choice([1, n, n]) for n in shape)

    def f(x: jax.Array, seed: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(jax.random.key(seed), 0.9, drawn), x, 0)

    return Draw(str(drawn), f, [shape], (np.array(0, np.int32),))


def weight_gradient(r: random.Random) -> Draw:
    *leading, m, n = (_extent(r, most) for most in (128, 1024, 512, 512))

    def f(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.dot_general(x, y, (((0, 1), (0, 1)), ((), ())))

    return Draw("", f, [(*leading, m), (*leading, n)], (), math.prod(leading) * m * n)


FAMILIES = (
    *(conv, conv, conv, max_pool, max_pool, avg_pool, mean_over_runs, resize, resize),
    *(segment_sum, histogram, messages, tile, repeat, repeat_by_counts, flip, multiply),
    *(dropout, weight_gradient),
)


# XLA adds these one row after another, so only its float64 is a fair check of another order.
_SERIAL_SUMS = segment_sum, histogram, messages


def _in_context(draw: Draw, context: set[str]) -> Callable[..., Any]:
    count = len(draw.shapes)

    def op(*args: jax.Array) -> jax.Array:
        if "between" in context:
            return jnp.abs(draw.f(args[0] * 2, *args[1:])) + 1
        return draw.f(*args)

    def step(*args: jax.Array) -> Any:
        if "gradient" not in context:
            return op(*args)
        y, pullback = jax.vjp(lambda *own: op(*own, *args[count:]), *args[:count])
        return y, pullback(y)

    def loop(x: jax.Array, *rest: jax.Array) -> Any:
        return lax.map(lambda sign: step(x * sign, *rest), jnp.array([1, -1, 1], x.dtype))

    return loop if "loop" in context else step


def drawn(seed: int, index: int) -> tuple[str, Callable[..., Any], list[np.ndarray]]:
    """A program's name, function and arguments."""
    r, family = random.Random(f"{seed} {index}"), FAMILIES[index % len(FAMILIES)]
    while True:
        draw, dtype = family(r), r.choice(_DTYPES)
        types: list[Any] = [jax.ShapeDtypeStruct(shape, np.float32) for shape in draw.shapes]
        largest = max(
            x.size for x in (*types, *draw.integers, jax.eval_shape(draw.f, *types, *draw.integers))
        )
        fits = (
            _MOST_ELEMENTS // 500 <= largest <= _MOST_ELEMENTS and draw.products <= _MOST_PRODUCTS
        )
        if fits and not (draw.is_real and dtype == "complex64"):
            break
    chances = {"gradient": 0.5, "between": 0.4, "loop": 0.15}
    context = [name for name, chance in chances.items() if r.random() < chance]
    name = " ".join(map(str, [family.__name__, dtype, *draw.shapes, draw.text, *context]))
    numbers = [noise(shape, jnp.dtype(dtype), i) for i, shape in enumerate(draw.shapes)]
    return name, _in_context(draw, set(context)), [*numbers, *draw.integers]


def measure(seed: int, index: int, match: str, rounds: int) -> Iterator[dict[str, Any]]:
    name, f, operands = drawn(seed, index)
    if match not in name:
        return
    with jax.enable_x64(operands[0].dtype == np.float64):
        args = jax.device_put(operands)
        lowered = {"jax.jit": jax.jit(f).lower(*args), "jaxgrad.jit": jaxgrad.jit(f).lower(*args)}
        programs = {key: own.compile() for key, own in lowered.items()}
        got, want = programs["jaxgrad.jit"](*args), programs["jax.jit"](*args)
        seconds = timing.best_of_programs(programs, args, {}, rounds, enough=0.5)
    if operands[0].dtype.itemsize > 2:  # XLA's own half-precision sums stall.
        with jax.enable_x64(True):
            is_changed = len(set(map(timing.instructions, programs.values()))) > 1
            if is_changed and FAMILIES[index % len(FAMILIES)] in _SERIAL_SUMS:
                want = jax.jit(f)(
                    *(x if x.dtype.kind == "i" else x * np.float64(1) for x in operands)
                )
            timing.check(name, got, want, 2e-3)
    temporaries = {key: p.memory_analysis().temp_size_in_bytes for key, p in programs.items()}
    yield {"case": f"{index}: {name}", "seconds": seconds, "temporary_bytes": temporaries}
