"""The handlers, called directly through `jax.ffi.ffi_call`, refuse whatever is wrong."""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.harness import assert_rounded, noise, wide

pytestmark = pytest.mark.usefixtures("quick_compiles")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def retyped(array, dtype):
    return jax.ShapeDtypeStruct(array.shape, dtype)


def scratch(size=64):
    return jax.ShapeDtypeStruct((size,), jnp.uint8)


@dataclass(frozen=True)
class Call:
    name: str
    operands: tuple
    results: tuple
    attributes: dict = field(default_factory=dict)

    def but(self, *, operand=None, result=None, **attributes):
        """With one (position, type) replaced, or some attributes."""
        operands, results = list(self.operands), list(self.results)
        for arrays, change in ((operands, operand), (results, result)):
            if change:
                arrays[change[0]] = change[1]
        return Call(self.name, tuple(operands), tuple(results), self.attributes | attributes)

    def run(self, *operands, **options):
        operands = operands or [np.ones(x.shape, x.dtype) for x in self.operands]
        attributes = {
            k: np.array(v, np.int64) if isinstance(v, list) else v
            for k, v in self.attributes.items()
        }
        call = jax.ffi.ffi_call(f"jaxgrad_{self.name}_v1", self.results, **options)
        return jax.block_until_ready(
            jax.jit(lambda *operands: call(*operands, **attributes))(*operands)
        )


COUNTS = jax.ShapeDtypeStruct((4,), jnp.int32)
WINDOWS = {
    "axis": [1],
    "window": [3],
    "stride": [2],
    "pad_low": [0],
    "pad_high": [0],
    "count_padding": [1],
    "divisor": [0],
}
CONJUGATION = {"conjugate_dout": [0], "conjugate_factor": [0]}
SYMMETRY = {"axes": [0, 1], "conjugate": [1]}
MAXIMA = {name: WINDOWS[name] for name in ("axis", "window", "stride", "pad_low")}
MAXIMA |= {"dilation": [1], "as_xla": [0]}
INDICES = jax.ShapeDtypeStruct((4, 4), jnp.int32)
TAPS = {"stride": [2], "dilation": [1], "spacing": [1], "pad_low": [0]}
TAPS |= {"groups": [4], "channels_last": [0], "flipped": [0]}
ROWS, SUMS, IDS = f32(4, 1, 6), f32(3, 1, 6), COUNTS
BAND = {"axes": [1], "before": [1], "after": [2]}
RUNS = jax.ShapeDtypeStruct((4, 2), jnp.int32)
GOOD = {
    call.name: call
    for call in [
        Call("expand", (f32(4, 1),), (f32(4, 6),)),
        Call("reduce", (f32(4, 6),), (f32(4, 1), scratch())),
        Call("reverse", (f32(4, 6),), (f32(4, 6),), {"axes": [1]}),
        Call("multiply", (f32(4, 6), f32(1, 6)), (f32(4, 6),), {"conjugate": [0, 0]}),
        Call("multiply_grad", (f32(4, 6), f32(4, 6)), (f32(4, 1), scratch()), CONJUGATION),
        Call("ragged_expand", (f32(4, 6), COUNTS), (f32(9, 6), scratch()), {"axis": [0]}),
        Call("segment_sum", (f32(9, 6), COUNTS), (f32(4, 6), scratch()), {"axis": [0]}),
        Call("edge_sum", (ROWS, IDS), (SUMS, scratch(400)), {"outside": [0]}),
        Call("edge_take", (SUMS, IDS), (ROWS,)),
        Call("edge_dots", (ROWS, IDS, IDS, SUMS), (f32(4, 1),), {"outside": [0]}),
        Call("resize", (f32(4, 9), RUNS, f32(4, 3)), (f32(4, 4),), BAND),
        Call("mirror", (f32(4, 4),), (f32(4, 6),), SYMMETRY),
        Call("fold", (f32(4, 6),), (f32(4, 4),), SYMMETRY),
        Call("pool", (f32(4, 9),), (f32(4, 4), scratch()), WINDOWS),
        Call("pool_grad", (f32(4, 4),), (f32(4, 9),), WINDOWS),
        Call("max_pool", (f32(4, 9),), (f32(4, 4),), MAXIMA),
        Call("max_pool_grad", (f32(4, 4), INDICES), (f32(4, 9),), MAXIMA),
        Call("conv", (f32(4, 9), f32(4, 3)), (f32(4, 4),), TAPS),
        Call("conv_filter_grad", (f32(4, 9), f32(4, 4)), (f32(4, 3), scratch()), TAPS),
    ]
}


def common_mistakes(call):
    """What is wrong for every kernel."""
    first, result = call.operands[0], call.results[0]
    yield "dtype", call.but(operand=(0, retyped(first, jnp.float16)))
    yield (
        "sub-byte dtype",
        call.but(operand=(0, retyped(first, jnp.int4)), result=(0, retyped(result, jnp.int4))),
    )
    yield "rank", call.but(result=(0, f32(1, *result.shape)))
    yield "scalar", call.but(operand=(0, f32()))
    yield "result shape", call.but(result=(0, f32(result.shape[0] + 1, result.shape[1] + 1)))
    yield "empty operand", call.but(operand=(0, f32(0, first.shape[1])))
    yield "no operands", dataclasses.replace(call, operands=())
    yield "many operands", dataclasses.replace(call, operands=call.operands * 5)
    yield "another result", dataclasses.replace(call, results=(*call.results, result))
    yield "unknown attribute", call.but(colour=[1])
    if len(call.results) == 2:
        yield "scratch dtype", call.but(result=(1, f32(16)))
        yield "no scratch", dataclasses.replace(call, results=call.results[:1])
    for name in list(call.attributes)[:1]:
        yield "attribute type", call.but(**{name: "text"})
        yield "attribute value", call.but(**{name: [-(2**63)] * len(call.attributes[name])})
        yield "no attributes", dataclasses.replace(call, attributes={})


def assert_refused(call, message="", **options):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxgrad_{call.name}_v1: .*{message}"):
        call.run(**options)


@pytest.mark.parametrize("name", GOOD)
def test_a_call_is_refused_for_any_one_mistake(name):
    GOOD[name].run()
    for mistake, call in common_mistakes(GOOD[name]):
        print(mistake)
        assert_refused(call)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("reduce", {"operand": (0, retyped(f32(4, 6), jnp.int32))}, "must be float16"),
        ("reverse", {"axes": [1, 1]}, "distinct"),
        ("reverse", {"axes": [2**32 + 1]}, "distinct"),
        ("multiply", {"conjugate": [0]}, "two flags"),
        ("multiply", {"operand": (1, f32(2, 6))}, "broadcast"),
        ("multiply_grad", {"conjugate_factor": []}, "a flag for each factor"),
        ("ragged_expand", {"operand": (1, f32(4))}, "counts must be int32"),
        ("ragged_expand", {"operand": (1, retyped(f32(3), jnp.int32))}, "counts"),
        ("segment_sum", {"operand": (1, retyped(f32(), jnp.int32))}, "counts"),
        ("segment_sum", {"axis": [0, 0]}, "one number"),
        ("edge_sum", {"result": (1, scratch())}, "scratch must"),
        ("edge_sum", {"operand": (1, f32(4))}, "ids must be int32"),
        ("edge_take", {"operand": (1, retyped(f32(5), jnp.int32))}, "do not fit the ids"),
        ("edge_dots", {"operand": (2, retyped(f32(5), jnp.int32))}, "both ends"),
        ("edge_dots", {"result": (0, f32(4, 2))}, "weights"),
        ("resize", {"operand": (1, INDICES)}, "runs must be"),
        ("resize", {"operand": (2, f32(3, 3))}, "must have 4 rows"),
        ("resize", {"after": [0]}, "after in"),
        ("mirror", {"axes": []}, "must not be empty"),
        ("fold", {"operand": (0, f32(4, 9))}, "does not fit"),
        ("pool", {"stride": [0]}, "stride"),
        ("pool", {"window": [11]}, "larger than"),
        ("pool", {"window": [3, 3]}, "as long as"),
        ("pool", {"pad_low": [2**63 - 1]}, "padding"),
        ("pool_grad", {"stride": [2**59]}, "does not have 4 windows"),
        ("pool_grad", {"window": [0]}, "adaptive"),
        ("max_pool", {"dilation": [0]}, "dilation"),
        ("max_pool", {"window": [2**29]}, "window"),
        ("max_pool_grad", {"operand": (1, f32(4, 4))}, "indices must be int32"),
        ("max_pool_grad", {"operand": (1, retyped(f32(4, 3), jnp.int32))}, "indices"),
        ("conv", {"groups": [3]}, "groups must divide"),
        ("conv", {"spacing": [2**59]}, "spacing"),
        ("conv", {"operand": (1, f32(5, 3))}, "weights for each"),
        ("conv_filter_grad", {"pad_low": [0, 0]}, "as long as"),
    ],
)
def test_a_kernels_own_checks(name, change, message):
    assert_refused(GOOD[name].but(**change), message)


def test_a_result_may_not_alias_an_operand():
    assert_refused(GOOD["reverse"], "must not alias", input_output_aliases={0: 0})


@pytest.mark.parametrize("size", [0, 1, 100, 5000])
def test_too_little_scratch_is_only_slower(size):
    x = noise((3000, 100))
    sums, _ = Call("reduce", (x,), (f32(1, 100), scratch(size))).run(x)
    exact, magnitude = (terms.sum(0, keepdims=True) for terms in (wide(x), abs(wide(x))))
    assert_rounded(np.asarray(sums), exact, magnitude, jnp.float32)
